"""Optimizers as pairs of pure functions, as in optax. States are dicts and lists of tensors.

Each `update` is an object rather than a closure so that `step` can recognise a chain and fuse it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import tree
from ..core.autodiff import transforming
from ..core.errors import InputError
from ..core.numerics import fold, scramble, widen
from ..core.tree import Tree
from ..ops.adamw import MU_KEY, NU_KEY, adam_direction, stored
from .schedules import RateSchedule

Rate = float | Tensor | RateSchedule
Mask = Tree | Callable[[Tree], Tree]


class Optimizer(NamedTuple):
    """`init(params) -> state` and `update(grads, state, params) -> (updates, state)`."""

    init: Callable[[Tree], Tree]
    update: Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]


def global_norm(grads: Tree) -> Tensor:
    """The L2 norm of all leaves together, in at least float32."""
    leaves = tree.leaves(grads)
    if not leaves:
        raise InputError("there are no gradients: the tree of trainable parameters is empty")
    dtype = torch.float64 if any(leaf.dtype == torch.float64 for leaf in leaves) else torch.float32
    if transforming():
        norms = [torch.linalg.vector_norm(leaf, dtype=dtype) for leaf in leaves]
    else:
        # Only contiguous leaves of one dtype share a launch.
        kinds = dict.fromkeys(leaf.dtype for leaf in leaves)
        groups = [[leaf.contiguous() for leaf in leaves if leaf.dtype == kind] for kind in kinds]
        norms = [norm for group in groups for norm in torch._foreach_norm(group, 2, dtype=dtype)]
    return torch.linalg.vector_norm(torch.stack(norms))


def is_16_bit(leaf: Tensor) -> bool:
    return leaf.dtype in (torch.bfloat16, torch.float16)


def _counter(params: Tree) -> Tensor:
    leaves = tree.leaves(params)
    if not leaves:
        raise InputError("there is nothing to optimize: the tree of trainable parameters is empty")
    return torch.zeros((), dtype=torch.int32, device=leaves[0].device)


def _zeros(params: Tree, dtype: torch.dtype = torch.float32) -> Tree:
    """Zeros in `dtype` for 16-bit leaves, and in its own dtype for any other."""
    return tree.map(lambda leaf: torch.zeros_like(leaf, dtype=dtype if is_16_bit(leaf) else leaf.dtype), params)


def rate_at(rate: Rate, count: Tensor) -> Tensor | float:
    return rate(count) if callable(rate) else rate


@dataclass(frozen=True)
class Clip:
    limit: float
    norm: Callable[[Tree], Tensor]

    def factor(self, norm: Tensor) -> Tensor:
        return self.limit / norm.clamp(min=self.limit)

    def __call__(self, grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        factor = self.factor(self.norm(grads))
        return tree.map(lambda grad: widen(grad) * factor, grads), state


def clip_by_global_norm(limit: float, norm: Callable[[Tree], Tensor] = global_norm) -> Optimizer:
    """Scale the gradients down when their joint norm is above `limit`. On a mesh, pass `norm=plan.norm`."""
    if not limit > 0:
        raise InputError(f"the clipping limit must be positive, not {limit}")
    return Optimizer(lambda params: {}, Clip(limit, norm))


@dataclass(frozen=True)
class AdamW:
    rate: Rate
    b1: float
    b2: float
    eps: float
    weight_decay: float
    mask: Mask

    def decayed(self, params: Tree) -> Tree:
        """For each leaf, whether it decays."""
        if self.mask is None:
            return tree.map(lambda _: True, params)
        return self.mask(params) if callable(self.mask) else self.mask

    def corrections(self, count: Tensor, dtype: torch.dtype) -> Tensor:
        """`1 - b ** step` for both moments. expm1 keeps its digits when b is near 1."""
        steps = (count + 1).to(dtype)
        logs = [math.log(b) if b else -math.inf for b in (self.b1, self.b2)]
        return -torch.stack([steps * log for log in logs]).expm1()

    def __call__(self, grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        count, rate = state["count"], rate_at(self.rate, state["count"])
        key = scramble(count)

        def leaf(path: str, param: Tensor, grad: Tensor, mu: Tensor, nu: Tensor, decays: bool) -> tuple[Tensor, ...]:
            corrections, own_key = self.corrections(count, widen(grad).dtype), key ^ fold(path)
            direction, new_mu, new_nu = adam_direction(widen(grad), mu, nu, corrections, self.b1, self.b2, self.eps)
            update = -rate * (direction + (self.weight_decay if decays else 0.0) * widen(param))
            return update, stored(new_mu, mu.dtype, own_key ^ MU_KEY), stored(new_nu, nu.dtype, own_key ^ NU_KEY)

        results = tree.map_with_path(leaf, params, grads, state["mu"], state["nu"], self.decayed(params))
        updates, mu, nu = (tree.map(lambda _, result, i=i: result[i], params, results) for i in range(3))
        return updates, {"count": count + 1, "mu": mu, "nu": nu}


def adamw(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 1e-4,
    mask: Mask = None,
    moment_dtype: torch.dtype = torch.float32,
) -> Optimizer:
    """AdamW, with optax's defaults. `mask` is a tree of booleans, or a function giving one: the leaves that decay.

    `moment_dtype=torch.bfloat16` halves the state of 16-bit leaves; such moments are rounded stochastically.
    """
    if moment_dtype not in (torch.float32, torch.bfloat16):
        raise InputError(f"moments are kept in float32 or bfloat16, not {moment_dtype}")
    if not (0 <= b1 < 1 and 0 <= b2 < 1):
        raise InputError(f"b1 and b2 must be at least 0 and below 1, not {b1} and {b2}")

    def init(params: Tree) -> Tree:
        return {"count": _counter(params), "mu": _zeros(params, moment_dtype), "nu": _zeros(params, moment_dtype)}

    return Optimizer(init, AdamW(learning_rate, b1, b2, eps, weight_decay, mask))


@dataclass(frozen=True)
class SGD:
    rate: Rate
    momentum: float

    def __call__(self, grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        rate, new_state = rate_at(self.rate, state["count"]), {"count": state["count"] + 1}
        if self.momentum:
            grads = new_state["trace"] = tree.map(lambda old, grad: self.momentum * old + grad, state["trace"], grads)
        return tree.map(lambda grad: -rate * widen(grad), grads), new_state


def sgd(learning_rate: Rate, momentum: float = 0.0) -> Optimizer:
    """Gradient descent, with heavy-ball momentum if asked for."""

    def init(params: Tree) -> Tree:
        return {"count": _counter(params), **({"trace": _zeros(params)} if momentum else {})}

    return Optimizer(init, SGD(learning_rate, momentum))


@dataclass(frozen=True)
class Chain:
    stages: tuple[Callable[..., tuple[Tree, Tree]], ...]

    def __call__(self, grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        states = []
        for update, own in zip(self.stages, state, strict=True):
            grads, own = update(grads, own, params)
            states.append(own)
        return grads, states


def chain(*optimizers: Optimizer) -> Optimizer:
    """Feed each optimizer's updates to the next. The state is a list of theirs."""
    if not optimizers:
        raise InputError("chain needs at least one optimizer")
    return Optimizer(
        lambda params: [init(params) for init, _ in optimizers], Chain(tuple(update for _, update in optimizers))
    )


@tree.record("value")
@dataclass(frozen=True)
class Rounded:
    """An update that is a 16-bit leaf's new value, already rounded in a way that loses nothing on average."""

    value: Tensor


@dataclass(frozen=True)
class MasterWeights:
    inner: Callable[..., tuple[Tree, Tree]]

    def __call__(self, grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        old = state["master"]
        updates, inner = self.inner(grads, state["inner"], tree.map_with_path(old.get, params))
        new = {path: old[path] + update for path, update in tree.paths(updates).items() if path in old}

        def leaf(path: str, param: Tensor, update: Tensor) -> Tensor | Rounded:
            return Rounded(new[path].to(param.dtype)) if path in new else update

        return tree.map_with_path(leaf, params, updates), {"master": {path: new[path] for path in old}, "inner": inner}


def master_weights(optimizer: Optimizer) -> Optimizer:
    """Train a float32 copy of each 16-bit leaf, and round it for the model after every step."""
    inner_init, inner_update = optimizer

    def init(params: Tree) -> Tree:
        master = {path: leaf.float() for path, leaf in tree.paths(params).items() if is_16_bit(leaf)}
        return {"master": master, "inner": inner_init(tree.map_with_path(master.get, params))}

    return Optimizer(init, MasterWeights(inner_update))


@dataclass(frozen=True)
class StochasticRounding:
    inner: Callable[..., tuple[Tree, Tree]]

    def __call__(self, grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        updates, inner = self.inner(grads, state["inner"], params)
        key = scramble(state["count"])

        def leaf(path: str, param: Tensor, update: Tensor) -> Tensor | Rounded:
            if param.dtype != torch.bfloat16:
                return update
            return Rounded(stored(widen(param) + update, param.dtype, key ^ fold(path)))

        return tree.map_with_path(leaf, params, updates), {"count": state["count"] + 1, "inner": inner}


def stochastic_rounding(optimizer: Optimizer) -> Optimizer:
    """Update bfloat16 leaves with no master copy, rounding at random so that small updates survive on average."""
    inner_init, inner_update = optimizer
    return Optimizer(
        lambda params: {"count": _counter(params), "inner": inner_init(params)}, StochasticRounding(inner_update)
    )


def refuse_rounding_away(path: str, param: Tensor) -> None:
    if is_16_bit(param):
        raise InputError(
            f"adding an update to the {param.dtype} leaf {path!r} would round most of it away. Wrap the optimizer in "
            "F.master_weights, or for bfloat16 in F.stochastic_rounding."
        )


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """`params + updates`. A 16-bit leaf needs `master_weights` or `stochastic_rounding`."""

    def leaf(path: str, param: Tensor, update: Tensor | Rounded) -> Tensor:
        if isinstance(update, Rounded):
            return update.value
        refuse_rounding_away(path, param)
        return (param + update).to(param.dtype)

    return tree.map_with_path(leaf, params, updates)
