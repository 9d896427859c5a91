"""AdamW. In place it is one operator, which also clips and keeps master weights or rounds."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core import tree
from ..core.errors import InputError
from ..core.numerics import scramble, widen
from ..core.tree import Tree
from ..ops.adamw import MU_KEY, NU_KEY, AdamLeaf, AdamStep, adam_direction, adamw_update_all, stored
from .buffers import Buffers, salt
from .protocol import Commit, Optimizer, Update, check_moment_dtype, check_state, zero_count, zero_moments
from .schedules import Rate, check_rate, rate_at
from .step_info import StepInfo

Mask = Tree | Callable[[Tree], Tree]


@dataclass(frozen=True, eq=False)
class AdamW(Update):
    rate: Rate
    b1: float
    b2: float
    eps: float
    weight_decay: float
    mask: Mask
    handles_shards = True
    _fused = True

    def _decays(self, paths: Collection[str], params: Callable[[], Tree]) -> list[float]:
        """Each leaf's weight decay. The mask is read by path, so that one of the whole model serves in a partition."""
        if self.mask is None:
            return [self.weight_decay] * len(paths)
        mask = tree.paths(self.mask(params()) if callable(self.mask) else self.mask)
        try:
            return [self.weight_decay if mask[path] else 0.0 for path in paths]
        except KeyError as error:
            raise InputError(f"the `mask` of F.adamw has no leaf {error}. Give it the parameters' structure.") from None

    def _corrections(self, count: Tensor, dtype: torch.dtype) -> Tensor:
        """`1 - b ** step` for both moments. expm1 keeps its digits when b is near 1."""
        steps = (count + 1).to(dtype)
        logs = [math.log(b) if b else -math.inf for b in (self.b1, self.b2)]
        return -torch.stack([steps * log for log in logs]).expm1()

    def updates(self, grads: Tree, state: Tree, params: Tree, info: StepInfo) -> tuple[Tree, Tree]:
        check_state(state, "F.adamw", "count", "mu", "nu")
        count = state["count"]
        rate = info.rate = rate_at(self.rate, count)
        step_key = scramble(count)
        paths = tree.paths(params)
        decays = dict(zip(paths, self._decays(paths, lambda: params), strict=True))

        def leaf(path: str, param: Tensor, grad: Tensor, mu: Tensor, nu: Tensor) -> tuple[Tensor, ...]:
            corrections = self._corrections(count, widen(grad).dtype)
            direction, new_mu, new_nu = adam_direction(widen(grad), mu, nu, corrections, self.b1, self.b2, self.eps)
            update = -rate * (direction + decays[path] * widen(param))
            key = step_key ^ salt(path)
            return update, stored(new_mu, mu.dtype, key ^ MU_KEY), stored(new_nu, nu.dtype, key ^ NU_KEY)

        results = tree.map_with_path(leaf, params, grads, state["mu"], state["nu"])
        updates, mu, nu = (tree.map(lambda _, result, i=i: result[i], params, results) for i in range(3))
        return updates, {"count": count + 1, "mu": mu, "nu": nu}

    def _in_place(self, buffers: Buffers, state: Tree, info: StepInfo) -> Commit:
        check_state(state, "F.adamw", "count", "mu", "nu")
        buffers.check_precision()
        count = state["count"]
        scale = torch.ones_like(buffers.live, dtype=buffers.dtype) if buffers.scale is None else buffers.scale
        rate = info.rate = torch.ones_like(scale) * rate_at(self.rate, count)
        scalars = torch.stack([scale, rate, *self._corrections(count, scale.dtype), buffers.live.to(scale.dtype)])
        shared = AdamStep(scalars, scramble(count), self.b1, self.b2, self.eps)
        paths = buffers.params
        columns = (
            paths.values(),
            buffers.grads.values(),
            tree.leaves_like(buffers.structure, state["mu"]),
            tree.leaves_like(buffers.structure, state["nu"]),
            map(buffers.masters.get, paths),
            self._decays(paths, lambda: buffers.as_tree(buffers.value)),
            map(salt, paths),
        )
        leaves = list(map(AdamLeaf._make, zip(*columns, strict=True)))

        def commit() -> Tree:
            adamw_update_all(scalars, leaves, shared, run=info.run)
            count.add_(buffers.live)
            return state

        return commit


def adamw(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 1e-4,
    mask: Mask = None,
    moment_dtype: torch.dtype = torch.float32,
) -> Optimizer:
    """AdamW, with optax's defaults.

    Args:
        learning_rate: a number, or a function of the steps taken, such as `F.schedule` returns.
        b1: the decay of the gradients' running mean.
        b2: the decay of the running mean of their squares.
        eps: added to the root of the latter.
        weight_decay: the share of each weight that a step removes, times the rate.
        mask: the leaves that decay, as a tree of booleans or a function from the parameters to one. None means all.
        moment_dtype: `torch.bfloat16` halves the state of 16-bit leaves. Such moments are rounded stochastically.
    """
    check_rate(learning_rate)
    check_moment_dtype(moment_dtype)
    if not (0 <= b1 < 1 and 0 <= b2 < 1):
        raise InputError(f"b1 and b2 must be at least 0 and below 1, not {b1} and {b2}")

    def init(params: Tree) -> Tree:
        mu, nu = (zero_moments(params, moment_dtype) for _ in range(2))
        return {"count": zero_count(params), "mu": mu, "nu": nu}

    return Optimizer(init, AdamW(learning_rate, b1, b2, eps, weight_decay, mask))
