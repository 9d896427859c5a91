"""What an optimizer is: a pair of pure functions, as in optax, whose state is dicts and lists of tensors.

Any function will do as the `update` of the pair. An `Update` is one that is also told about the step and its leaves.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import tree
from ..core.errors import InputError
from ..core.tree import Tree
from .buffers import Buffers, Norm, Rounded, is_16_bit
from .shards import find_shards
from .step_info import StepInfo

Commit = Callable[[], Tree]  # overwrites the buffers of a step, and returns the new state


class Optimizer(NamedTuple):
    """`init(params) -> state` and `update(grads, state, params) -> (updates, state)`."""

    init: Callable[..., Tree]
    update: Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]


# Set while a plain function runs, so that an `Update` that it calls still learns of the step.
_enclosing: ContextVar[StepInfo | None] = ContextVar("enclosing_step", default=None)


class Update:
    """Base class for an optimizer's `update` that reports its rate, or needs a leaf's parts or all of a shard.

    Define `updates`, and pair an instance with an `init` function in `F.Optimizer`.
    """

    handles_shards = False  # True promises that the result does not depend on the mesh, and turns off the check
    # The members with an underscore are shared by the modules of this folder, and are not part of the public API.
    _fused = False  # whether working in place is so much faster that a step without donation copies its buffers first
    _norm: Norm | None = None  # what it clips the incoming gradients by, unless that is the L2 norm

    def updates(self, grads: Tree, state: Tree, params: Tree, info: StepInfo) -> tuple[Tree, Tree]:
        """What to add to each parameter, and the new state. It must change none of its tensors.

        Args:
            grads: the gradients, or the updates of the optimizer before it in a chain.
            state: what `init` or the last step returned.
            params: the parameters. Under `F.master_weights` they are the float32 copies.
            info: the leaves' parts and shards, and the place to report the rate.
        """
        raise InputError(f"{type(self).__name__} must define updates(self, grads, state, params, info)")

    def __call__(self, grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        return self._checked(grads, state, params, _enclosing.get() or StepInfo(find_shards(params, grads)))

    def _checked(self, grads: Tree, state: Tree, params: Tree, info: StepInfo) -> tuple[Tree, Tree]:
        """`updates`, which is watched the first time that it meets shards."""
        if self.handles_shards:
            result = self.updates(grads, state, params, info)
        else:
            with info.watching(self._identity, grads):
                result = self.updates(grads, state, params, info)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InputError(f"an optimizer's update must return (updates, state), not a {type(result).__name__}")
        return result[0], result[1]

    @property
    def _identity(self) -> object:
        return self

    def _in_place(self, buffers: Buffers, state: Tree, info: StepInfo) -> Commit:
        """Prepare the step on donated buffers. Mistakes are raised here, before the result overwrites anything.

        This form holds all updates and the new state at once. The built-in optimizers go leaf by leaf instead.
        """
        updates, new_state = self._checked(buffers.as_tree(buffers.grad), state, buffers.as_tree(buffers.value), info)
        by_path = checked_updates(buffers.params, buffers.structure, updates)
        check_new_state(state, new_state)
        buffers.check_precision({path for path, update in by_path.items() if isinstance(update, Rounded)})

        def commit() -> Tree:
            written = buffers.write_state(state, new_state, updates)
            for path, update in by_path.items():
                buffers.add(path, update)
            return written

        return commit


class Wrapper(Update):
    """Hands the gradients to another optimizer unchanged, and does something with its updates."""

    handles_shards = True  # the inner one is checked by itself

    def __init__(self, inner: Update) -> None:
        self.inner = inner
        self._fused = inner._fused
        self._norm = inner._norm


def checked_updates(params: Mapping[str, Tensor], structure: tree.Structure, updates: Tree) -> dict[str, Any]:
    """`updates` by path. They must fit the parameters, which are given by path and by their `structure`."""
    try:
        by_path = dict(zip(params, tree.leaves_like(structure, updates), strict=True))
    except InputError as error:
        raise InputError(
            f"an optimizer's update must return (updates, state), with updates like `params`, but {error}"
        ) from None
    for path, update in by_path.items():
        shape = params[path].shape
        if update is None or (isinstance(update, Tensor) and not broadcasts(update.shape, shape)):
            given = tuple(update.shape) if update is not None else None
            raise InputError(f"the optimizer's update of {path!r} is {given}, but the leaf is {tuple(shape)}")
    return by_path


def check_new_state(old: Tree, new: Tree) -> None:
    try:
        tree.leaves_like(tree.flatten(new)[1], old)
    except InputError as error:
        raise InputError(
            f"an optimizer's update must return a state like the one that `init` made, so that a step can be skipped "
            f"and resumed, but {error}"
        ) from None


def broadcasts(shape: torch.Size, to: torch.Size) -> bool:
    sizes = zip(reversed(shape), reversed(to), strict=False)
    return shape == to or (len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in sizes))


@dataclass(frozen=True, eq=False)
class _Function(Update):
    """A plain `update(grads, state, params)`."""

    function: Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]

    def updates(self, grads: Tree, state: Tree, params: Tree, info: StepInfo) -> tuple[Tree, Tree]:
        token = _enclosing.set(info)
        try:
            return self.function(grads, state, params)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # raised inside the function, not by calling it
                raise
            raise InputError(f"an optimizer's update must take (grads, state, params): {error}") from None
        finally:
            _enclosing.reset(token)

    @property
    def _identity(self) -> object:
        return self.function


def unpack_optimizer(optimizer: Any, argument: str = "`optimizer`") -> tuple[Callable[..., Tree], Update]:
    """The two functions of an optimizer. `argument` is what an error calls it."""
    is_pair = isinstance(optimizer, tuple | list) and len(optimizer) == 2
    if not is_pair or not callable(optimizer[1]):
        hint = ""
        if isinstance(optimizer, torch.optim.Optimizer):
            hint = " Those of torch.optim keep their state inside, so they cannot be used here."
        elif callable(optimizer):
            hint = " Call it with its settings first."
        raise InputError(
            f"{argument} must be a pair of functions (init, update), such as F.adamw(1e-3), "
            f"not a {type(optimizer).__name__}.{hint}"
        )
    init, update = optimizer
    return init, update if isinstance(update, Update) else _Function(update)


def check_state(state: Tree, owner: str, *keys: str) -> None:
    if not isinstance(state, dict) or not all(key in state for key in keys):
        raise InputError(
            f"`state` does not belong to this optimizer: {owner} keeps a dict of {', '.join(keys)}. "
            "Make it with optimizer.init(params)."
        )


def zero_count(params: Tree) -> Tensor:
    """A count of steps, on the parameters' device."""
    leaves = tree.leaves(params)
    if not leaves:
        raise InputError("there is nothing to optimize: the tree of trainable parameters is empty")
    return torch.zeros((), dtype=torch.int32, device=leaves[0].device)


def zero_moments(params: Tree, dtype: torch.dtype = torch.float32) -> Tree:
    """Zeros in `dtype` for 16-bit leaves, and in its own dtype for any other."""
    return tree.map(lambda leaf: torch.zeros_like(leaf, dtype=dtype if is_16_bit(leaf) else leaf.dtype), params)


def check_moment_dtype(dtype: torch.dtype) -> None:
    if dtype not in (torch.float32, torch.bfloat16):
        raise InputError(f"moments are kept in float32 or bfloat16, not {dtype}")
