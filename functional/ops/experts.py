"""Routed experts: sort the tokens by expert, multiply in groups, and add up each token's results."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.autodiff import on_plain_tensors
from ..core.dispatch import operator
from ..core.numerics import widen
from ..core.run import Run
from .linear import Params
from .lora import low_rank_updates
from .mlp import swiglu
from .weight_formats import dense_weight


class Dispatch(NamedTuple):
    """Where each of the n x k picks goes. Every shape is known without reading the picks."""

    order: Tensor  # [n * k]: the pick that fills each sorted row
    slots: Tensor  # [n, k]: the sorted row of each pick
    counts: Tensor  # [E] int64: rows for each expert

    @classmethod
    def of(cls, picks: Tensor, experts: int) -> "Dispatch":
        ids, order = picks.flatten().int().sort(stable=True)
        slots = torch.scatter(order, 0, order, torch.arange(len(order), device=order.device))
        edges = on_plain_tensors(torch.searchsorted, ids, torch.arange(experts + 1, dtype=ids.dtype, device=ids.device))
        return cls(order, slots.view(picks.shape), edges.diff())


def top_experts(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights [n, k]: the softmax of `logits` [n, E], renormalised over the best."""
    best, picks = widen(logits).topk(count)
    return picks, best.softmax(-1)


@operator()
def decoding_dispatch(logits: Tensor, count: int, *, run: Run = Run()) -> tuple[Tensor, Dispatch]:
    """The weights of `top_experts`, and the dispatch of its picks, without a gradient."""
    picks, weights = top_experts(logits, count)
    return weights, Dispatch.of(picks, logits.shape[1])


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
        return torch.cat([part @ matrix.T for part, matrix in zip(rows.split(counts.tolist()), weight, strict=True)])

    return on_plain_tensors(by_expert, rows, weight, counts)


@operator()
def decoding_grouped_matmul(rows: Tensor, params: Params, counts: Tensor, *, run: Run = Run()) -> Tensor:
    """`grouped_matmul` with a plain or FP8 weight and no gradient. With few rows, most experts need not be read."""
    return grouped_matmul(rows, dense_weight(params, rows.dtype, run), counts, run=run)


def grouped_linear(params: Params, rows: Tensor, counts: Tensor, run: Run) -> Tensor:
    """`F.linear` for stacked experts: every tensor in `params` has the experts as its first axis."""
    if run.decoding:
        y = decoding_grouped_matmul(rows, params, counts, run=run)
    else:
        y = grouped_matmul(rows, dense_weight(params, rows.dtype, run), counts, run=run)
    for pair in low_rank_updates(params):
        thin = grouped_matmul(rows, pair["a"].to(rows.dtype), counts, run=run) * pair["spec"].scale
        y = y + grouped_matmul(thin, pair["b"].to(rows.dtype), counts, run=run)
    return y


def _feed_forward(params: Params, run: Run, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    # The routing weight goes in where rows are narrowest, and so the experts' outputs need not be kept for it.
    hidden = swiglu(grouped_linear(params["gate_up"], rows, counts, run), weights, run=run)
    return grouped_linear(params["down"], hidden, counts, run)


@operator()
def routed_experts(x: Tensor, params: Params, weights: Tensor, dispatch: Dispatch, *, run: Run = Run()) -> Tensor:
    """`sum(weights[:, j] * expert[picks[:, j]](x))`: [n, D] -> [n, D], for routing `weights` [n, k].

    `params` holds the projections `gate_up` [E, 2I, D] and `down` [E, D, I].
    """
    rows, row_weights = permute(x, dispatch, run=run), weights.flatten().index_select(0, dispatch.order)
    rows = run.exchange.experts(partial(_feed_forward, params, run), rows, row_weights, dispatch.counts)
    return combine(rows, dispatch, run=run)
