"""The delta rule's gates on Ascend, between [N, Hv] by token and [chunks, Hv, C] by chunk.

The rule's kernels want each head's gates contiguous, because a strided load of single values is very slow here. A task
is one chunk, so no table of indices is needed. Running sums are products with a triangular matrix of ones.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....core.context import CHUNK, Context
from ...triton.launch import ceil_div
from .addressing import launch_tasks, load_floats, locate, padded, store_tile
from .delta_rule_forward import row_minus_column

WIDEST_TILE = 32  # of heads


class Gates(NamedTuple):
    """The log decay and the write strength, each [N, Hv], with the same row stride.

    If `a_log` and `dt_bias` are given, `g` and `beta` are the layer's `a` and `b`, and the kernels activate them.
    """

    g: Tensor
    beta: Tensor
    a_log: Tensor | None = None
    dt_bias: Tensor | None = None


@triton.jit
def _activate(a, b, ALog, DtBias, columns):
    """The log decay, its slope in `a`, and the write strength."""
    a += load_floats(DtBias, 0, 1, columns, 1, a.shape[1])
    rate, small = tl.exp(load_floats(ALog, 0, 1, columns, 1, a.shape[1])) * -1.0, tl.exp(tl.abs(a) * -1.0)
    log1p = tl.where(small < 0.01, small * (1.0 - small * (0.5 - small / 3.0)), tl.log(1.0 + small))
    return rate * (tl.where(a < 0.0, 0.0, a) + log1p), rate * tl.sigmoid(a), tl.sigmoid(b)


@triton.jit(do_not_specialize=["stride", "heads", "tiles", "tasks"])
def gates_forward(
    A, B, ALog, DtBias, Decay, Beta, Chunks, stride, heads, tiles, tasks, C: tl.constexpr, BH: tl.constexpr
):
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        chunk, head = task // tiles, task % tiles * BH
        start, rows = locate(Chunks, chunk)
        g = load_floats(A + start * stride + head, stride, rows, heads - head, C, BH)
        beta = load_floats(B + start * stride + head, stride, rows, heads - head, C, BH)
        if ALog is not None:
            g, _, beta = _activate(g, beta, ALog + head, DtBias + head, heads - head)
            is_token = tl.where(tl.arange(0, C).to(tl.float32) < rows.to(tl.float32), 1.0, 0.0)[:, None]
            g, beta = g * is_token, beta * is_token
        g = tl.where(g < -104.0, -104.0, g)  # exp is 0 below this in float32, and the running sum keeps its digits
        at = (tl.cast(chunk, tl.int64) * heads + head) * C
        store_tile(Decay + at, C, heads - head, C, tl.dot(tl.trans(g), tl.where(row_minus_column(C) <= 0.0, 1.0, 0.0)))
        store_tile(Beta + at, C, heads - head, C, tl.trans(beta))


@triton.jit
def _add_partials(At, size, rows, COUNT: tl.constexpr, C: tl.constexpr, BH: tl.constexpr):
    total = load_floats(At, C, rows, C, BH, C)
    for index in tl.static_range(1, COUNT):
        total += load_floats(At + index * size, C, rows, C, BH, C)
    return total


@triton.jit(do_not_specialize=["stride", "heads", "tiles", "tasks"])
def gates_backward(
    A, B, ALog, DtBias, DDecay, DLater, DBeta, DA, DB, Sums, Chunks, stride, heads, tiles, tasks,
    DECAYS: tl.constexpr, LATERS: tl.constexpr, BETAS: tl.constexpr, C: tl.constexpr, BH: tl.constexpr,
):  # fmt: skip
    size = tl.cast(tasks // tiles, tl.int64) * heads * C
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        chunk, head = task // tiles, task % tiles * BH
        start, rows = locate(Chunks, chunk)
        at, columns, gap = (tl.cast(chunk, tl.int64) * heads + head) * C, heads - head, row_minus_column(C)
        from_sums = tl.dot(_add_partials(DDecay + at, size, columns, DECAYS, C, BH), tl.where(gap >= 0.0, 1.0, 0.0))
        from_earlier = tl.dot(_add_partials(DLater + at, size, columns, LATERS, C, BH), tl.where(gap < 0.0, 1.0, 0.0))
        d_a, d_b = tl.trans(from_sums + from_earlier), tl.trans(_add_partials(DBeta + at, size, columns, BETAS, C, BH))
        if ALog is not None:
            a = load_floats(A + start * stride + head, stride, rows, columns, C, BH)
            b = load_floats(B + start * stride + head, stride, rows, columns, C, BH)
            g, slope, beta = _activate(a, b, ALog + head, DtBias + head, columns)
            d_g = d_a * tl.where(tl.arange(0, C).to(tl.float32) < rows.to(tl.float32), 1.0, 0.0)[:, None]
            d_a, d_b = d_g * slope, d_b * beta * (1.0 - beta)
            if Sums is not None:
                store_tile(Sums + chunk * 2 * heads + head, 0, 1, columns, tl.sum(d_g * g, 0)[None, :])
                store_tile(Sums + (chunk * 2 + 1) * heads + head, 0, 1, columns, tl.sum(d_a, 0)[None, :])
        store_tile(DA + start * 2 * heads + head, 2 * heads, rows, columns, d_a)
        store_tile(DB + start * 2 * heads + head, 2 * heads, rows, columns, d_b)


def forward(gates: Gates, context: Context) -> tuple[Tensor, Tensor]:
    """The running sum of the log decay inside each chunk, and the write strength, as float32 [chunks, Hv, C]."""
    shape = len(context.chunk_bounds) - 1, gates.g.shape[1], CHUNK
    decay, beta = (gates.g.new_empty(shape, dtype=torch.float32) for _ in range(2))
    _launch(gates_forward, gates, context, decay, beta)
    return decay, beta


def backward(
    gates: Gates, context: Context, d_decay: Tensor, d_later: Tensor, d_beta: Tensor, trains: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradient [N, 2 Hv] of `[beta | g]`, from the partial sums [n, chunks, Hv, C] that the rule's kernels wrote.

    If `a_log` or `dt_bias` `trains`, the second result has their gradients, as float32 [2, Hv].
    """
    tokens, heads = gates.g.shape
    d_gates = gates.g.new_empty(tokens, 2 * heads)
    sums = d_decay.new_empty(d_decay.shape[1], 2, heads) if trains else None
    _launch(
        gates_backward, gates, context, d_decay, d_later, d_beta, d_gates[:, heads:], d_gates, sums,
        DECAYS=len(d_decay), LATERS=len(d_later), BETAS=len(d_beta),
    )  # fmt: skip
    return d_gates, None if sums is None else sums.sum(0)


def _launch(kernel: Any, gates: Gates, context: Context, *rest: Tensor | None, **counts: int) -> None:
    heads = gates.g.shape[1]
    width = min(padded(heads), WIDEST_TILE)
    tiles = ceil_div(heads, width)
    tasks = tiles * (len(context.chunk_bounds) - 1)
    launch_tasks(
        kernel, tasks, *gates, *rest, context.chunk_bounds, gates.g.stride(0), heads, tiles, tasks,
        C=CHUNK, BH=width, **counts,
    )  # fmt: skip
