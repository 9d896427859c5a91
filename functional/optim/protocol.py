"""What an optimizer is: a pair of pure functions, as in optax, whose state is dicts and lists of tensors.

Any function will do as the `update` of the pair. An `Update` is one that is also told about the step and its leaves.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..core import tree
from ..core.compat import foreach_norm, transforming
from ..core.errors import InputError
from ..core.params import Param
from ..core.run import Run
from ..core.tree import Tree
from .buffers import Buffers, Norm, Rounded, is_16_bit
from .shards import ElementwiseCheck, MatrixMap, Shard, Sharding, find_shards

Commit = Callable[[], Tree]  # overwrites the buffers of a step, and returns the new state
_passed_on_shards = WeakIdKeyDictionary()  # the functions that `ElementwiseCheck` need not slow down again


class Optimizer(NamedTuple):
    """`init(params) -> state` and `update(grads, state, params) -> (updates, state)`."""

    init: Callable[..., Tree]
    update: Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]


def global_norm(grads: Tree) -> Tensor:
    """The L2 norm of all leaves together, in at least float32. For a sharded tree, use `plan.norm`."""
    leaves = tree.leaves(grads)
    if not leaves:
        raise InputError("there are no gradients: the tree of trainable parameters is empty")
    dtypes = [leaf.dtype for leaf in leaves]
    dtype = torch.float64 if torch.float64 in dtypes else torch.float32
    if transforming():
        norms = [torch.linalg.vector_norm(leaf, dtype=dtype) for leaf in leaves]
    else:
        # Only contiguous leaves of one dtype share a launch.
        groups: dict[torch.dtype, list[Tensor]] = {kind: [] for kind in dtypes}
        for leaf, kind in zip(leaves, dtypes, strict=True):
            groups[kind].append(leaf.contiguous())
        norms = [norm for group in groups.values() for norm in foreach_norm(group, dtype)]
    return torch.linalg.vector_norm(torch.stack(norms))


class StepInfo:
    """What an `Update` can ask about the leaves of one step, by path. It reports its learning rate by setting `rate`.

    On a mesh, all ranks must call `norm` and `whole` together.
    """

    def __init__(self, shards: Mapping[str, Shard | None], spec: Tree = None, run: Run = Run()) -> None:
        self._shards = shards
        self.plan: Sharding | None = next((shard.plan for shard in shards.values() if shard), None)
        self.run = run
        self.rate: Tensor | float | None = None
        self._spec = spec

    @cached_property
    def _params(self) -> dict[str, Param]:
        return {} if self._spec is None else params_by_path(self._spec)

    def param(self, path: str) -> Param | None:
        """The leaf's `F.Param`, with its whole shape, axes and parts, if `F.step` was given a `spec` that has it."""
        return self._params.get(path)

    def shard(self, path: str) -> Shard | None:
        if self.plan is not None and path not in self._shards:
            raise InputError(
                f"an optimizer asks about {path!r}, which is not the path of a parameter, so it may or may not be a "
                "shard. On a mesh, keep the leaves under their paths, as F.tree.map and F.partition do."
            )
        return self._shards.get(path)

    def is_shard(self, path: str) -> bool:
        """Whether this rank holds only a part of the leaf."""
        return self.shard(path) is not None

    def whole_shape(self, path: str, x: Tensor) -> tuple[int, ...]:
        shard = self.shard(path)
        return shard.plan.whole_shape(shard.path, x) if shard else tuple(x.shape)

    def whole(self, path: str, x: Tensor) -> Tensor:
        """All of a tensor that is laid out like the leaf, such as its gradient."""
        shard = self.shard(path)
        return shard.plan.whole(shard.path, x) if shard else x

    def shard_of(self, path: str, whole: Tensor) -> Tensor:
        """The inverse of `whole`."""
        shard = self.shard(path)
        return shard.plan.shard_of(shard.path, whole) if shard else whole

    def norm(self, values: Tree) -> Tensor:
        """The L2 norm of a tree with the parameters' paths, or some of them, as if it were whole."""
        if self.plan is None:
            return global_norm(values)
        return self.plan.joint_norm((self.shard(path), leaf) for path, leaf in tree.paths(values).items())

    def measure(self, norm: Norm | None, values: Tree) -> Tensor:
        """`norm(values)` for a norm that the user chose. None stands for the L2 norm."""
        if norm is None:
            return self.norm(values)
        with self.watching(getattr(norm, "__func__", norm), values):  # each lookup makes a new bound method
            return norm(values)

    @contextmanager
    def watching(self, function: object, grads: Tree) -> Iterator[None]:
        """Run `ElementwiseCheck` on a user's `function`, the first time that it meets shards."""
        if self.plan is None or function in _passed_on_shards:
            yield
            return
        # A leaf under an unknown path may be a shard too.
        with ElementwiseCheck(
            {path: x for path, x in tree.paths(grads).items() if self._shards.get(path, True)}
        ) as check:
            yield
        check.finish()
        with suppress(TypeError):  # without weak references, it is watched every time
            _passed_on_shards[function] = True

    def map_matrices(self, f: MatrixMap, leaves: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """`f(path, x)` for each leaf, where `x` [..., rows, columns] holds whole matrices. Ranks share the work."""
        if self.plan is None:
            return ((path, f(path, x)) for path, x in leaves)
        return self.plan.map_matrices(f, ((path, self.shard(path), x) for path, x in leaves))


def params_by_path(spec: Tree) -> dict[str, Param]:
    params = tree.paths(spec)
    for param in params.values():
        if not isinstance(param, Param):
            raise InputError(f"`spec` must hold F.Param leaves, not a {type(param).__name__}. Use models.spec(config).")
    return params


# Set while a plain function runs, so that an `Update` that it calls still learns of the step.
_enclosing: ContextVar[StepInfo | None] = ContextVar("enclosing_step", default=None)


class Update:
    """Base class for an optimizer's `update` that reports its rate, or needs a leaf's parts or all of a shard.

    Define `updates`, and pair an instance with an `init` function in `F.Optimizer`.
    """

    handles_shards = False  # True promises that the result does not depend on the mesh, and turns off the check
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
        by_path = buffers.by_path(updates)
        check_updates(buffers.params, by_path)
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


def check_updates(params: Mapping[str, Tensor], updates: Mapping[str, Any]) -> None:
    for path, update in updates.items():
        shape = params[path].shape
        if update is None or (isinstance(update, Tensor) and not _broadcasts(update.shape, shape)):
            given = tuple(update.shape) if update is not None else None
            raise InputError(f"the optimizer's update of {path!r} is {given}, but the leaf is {tuple(shape)}")


def _broadcasts(shape: torch.Size, to: torch.Size) -> bool:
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
