"""Routed experts: sort the tokens by expert, multiply in groups, and add up each token's results."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.autodiff import on_plain_tensors
from ..core.compat import transforming, vmapping
from ..core.dispatch import operator
from ..core.native import on_ascend
from ..core.numerics import widen
from ..core.run import Run
from .linear import Params
from .lora import low_rank_updates
from .swiglu import swiglu
from .weight_formats import dense_weight


class Dispatch(NamedTuple):
    """Where each of the n x k picks goes. Every shape is known without reading the picks."""

    order: Tensor  # [n * k]: the pick that fills each sorted row
    slots: Tensor  # [n, k]: the sorted row of each pick
    counts: Tensor  # [E] int64: rows for each expert

    @classmethod
    def of(cls, picks: Tensor, experts: int) -> "Dispatch":
        if on_ascend(picks):
            return cls._without_ai_cpu(picks, experts)
        ids, order = picks.flatten().int().sort(stable=True)
        slots = torch.scatter(order, 0, order, torch.arange(len(order), device=order.device))
        search = partial(on_plain_tensors, torch.searchsorted) if _mapped() else torch.searchsorted
        edges = search(ids, torch.arange(experts + 1, dtype=ids.dtype, device=ids.device))
        return cls(order, slots.view(picks.shape), edges.diff())

    @classmethod
    def _without_ai_cpu(cls, picks: Tensor, experts: int) -> "Dispatch":
        """An NPU leaves integer sorts and `searchsorted` to its slow AI CPU. Float32 is exact up to 2 ** 24."""
        ids, order = picks.flatten().float().sort(stable=True)
        slots = order.index_copy(0, order, torch.arange(len(order), device=order.device))
        counts = ids.new_zeros(experts).index_add(0, picks.flatten(), torch.ones_like(ids))
        return cls(order, slots.view(picks.shape), counts.long())


class Routes(NamedTuple):
    picks: Tensor  # [n, k] int64: each token's experts
    weights: Tensor  # [n, k] float32
    dispatch: Dispatch


def _mapped() -> bool:
    return transforming() and vmapping()


@operator()
def route(logits: Tensor, count: int, normalize: bool = True, *, run: Run = Run()) -> Routes:
    """Each token's `count` best experts, weighted by the softmax of `logits` [n, E]: over those alone, or over all."""
    logits = widen(logits)
    return _weighted(logits, *logits.topk(count), normalize)


def route_to(logits: Tensor, picks: Tensor, normalize: bool = True) -> Routes:
    """`route` for experts `picks` [n, k] that are chosen already. Their weights still come from `logits`."""
    logits, picks = widen(logits), picks.long()
    return _weighted(logits, logits.gather(-1, picks), picks, normalize)


def _weighted(logits: Tensor, best: Tensor, picks: Tensor, normalize: bool) -> Routes:
    weights = best.softmax(-1) if normalize else (best - logits.logsumexp(-1, keepdim=True)).exp()
    return Routes(picks, weights, Dispatch.of(picks, logits.shape[1]))


@operator()
def permute(x: Tensor, dispatch: Dispatch, *, run: Run = Run()) -> Tensor:
    """One copy of each token for each of its picks, sorted by expert: [n, D] -> [n * k, D]."""
    return x.index_select(0, dispatch.order // dispatch.slots.shape[1])


@operator()
def combine(rows: Tensor, dispatch: Dispatch, *, run: Run = Run()) -> Tensor:
    """The transpose of `permute`, which sums each token's rows: [n * k, D] -> [n, D]."""
    return rows.index_select(0, dispatch.slots.flatten()).unflatten(0, dispatch.slots.shape).sum(1)


@operator()
def grouped_matmul(rows: Tensor, weight: Tensor, counts: Tensor, *, run: Run = Run()) -> Tensor:
    """`rows @ weight[e].T` for each expert's run of `counts[e]` rows: [m, in] and [E, out, in] -> [m, out]."""

    def by_expert(rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        sizes = [int(count) for count in counts] if transforming() else counts.tolist()
        return torch.cat([part @ matrix.T for part, matrix in zip(rows.split(sizes), weight, strict=True)])

    if run.backend == "reference" and not _mapped():
        return by_expert(rows, weight, counts)
    return on_plain_tensors(by_expert, rows, weight, counts)


@operator()
def grouped_linear(rows: Tensor, params: Params, counts: Tensor, *, run: Run = Run()) -> Tensor:
    """`F.linear` for stacked experts: every tensor in `params` has the experts as its first axis."""
    y = grouped_matmul(rows, dense_weight(params, rows.dtype, run), counts, run=run)
    return add_grouped_low_rank(y, rows, params, counts, run)


def add_grouped_low_rank(y: Tensor, rows: Tensor, params: Params, counts: Tensor, run: Run) -> Tensor:
    for update in low_rank_updates(params):
        thin = grouped_matmul(rows, update["a"].to(rows.dtype), counts, run=run) * update["spec"].scale
        y = y + grouped_matmul(thin, update["b"].to(rows.dtype), counts, run=run)
    return y


def _feed_forward(params: Params, run: Run, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    # The routing weight goes in where rows are narrowest, and so the experts' outputs need not be kept for it.
    hidden = swiglu(grouped_linear(rows, params["gate_up"], counts, run=run), weights, run=run)
    return grouped_linear(hidden, params["down"], counts, run=run)


@operator()
def routed_experts(x: Tensor, params: Params, weights: Tensor, dispatch: Dispatch, *, run: Run = Run()) -> Tensor:
    """`sum(weights[:, j] * expert[picks[:, j]](x))`: [n, D] -> [n, D], for routing `weights` [n, k].

    `params` holds the projections `gate_up` [E, 2I, D] and `down` [E, D, I].
    """
    rows, row_weights = permute(x, dispatch, run=run), weights.flatten().index_select(0, dispatch.order)
    rows = run.exchange.experts(partial(_feed_forward, params, run), rows, row_weights, dispatch.counts)
    return combine(rows, dispatch, run=run)
