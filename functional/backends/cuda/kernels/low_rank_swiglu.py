"""SwiGLU between two adapted projections, with every low-rank product that touches its wide tensors. For CUDA.

    gate = base_gate + scale * thin_gate @ b_gate.T          and the same for `up`
    y = silu(gate) * up                                      thin_down = y @ a_down.T

Each of these products, and each of their gradients, would otherwise be a pass of its own over [N, F] values.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton.kernels.sums import sum_rows
from ...triton.launch import ceil_div, launch
from ...triton.tiling import sigmoid, silu_slope, summing_spans, wide

TILES = {"ROWS": 64, "COLUMNS": 64, "STAGES": 3, "num_warps": 4}
MOST_SPLITS, PROGRAMS = 16, 1056
HIGHEST_RANK = 16  # beyond it, the backward's sums outgrow the registers
BR = tl.constexpr(HIGHEST_RANK)


@triton.jit
def _tall(Base, rows, live, stride: tl.constexpr, RANK: tl.constexpr):
    """[rows, BR] of a matrix with RANK columns."""
    ranks = tl.arange(0, BR)[None, :]
    return tl.load(Base + rows[:, None] * stride + ranks, mask=live & (ranks < RANK), other=0.0)


@triton.jit
def _flat(Base, cols, stride: tl.constexpr, RANK: tl.constexpr):
    """[BR, cols] of a matrix with RANK rows."""
    ranks = tl.arange(0, BR)[:, None]
    return tl.load(Base + ranks * stride + cols[None, :], mask=ranks < RANK, other=0.0)


@triton.jit(do_not_specialize=["count"])
def low_rank_swiglu_forward(
    Base, Thin, BGate, BUp, ADown, Y, ThinDown, count, scale,
    F: tl.constexpr, SPAN: tl.constexpr, RANK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One tile of rows over SPAN columns. `ThinDown` gets a partial sum from each span."""
    SPLITS: tl.constexpr = F // SPAN
    split, token, rows = tl.program_id(0) % SPLITS, wide(tl.program_id(0) // SPLITS) * ROWS, tl.arange(0, ROWS)
    live, ranks = rows[:, None] < count - token, tl.arange(0, BR)[None, :]
    Base, Thin, Y = Base + token * (2 * F), Thin + token * (2 * RANK), Y + token * F
    thin_gate, thin_up = _tall(Thin, rows, live, 2 * RANK, RANK), _tall(Thin + RANK, rows, live, 2 * RANK, RANK)
    thin_down = tl.zeros((ROWS, BR), tl.float32)
    for first in tl.range(0, SPAN, COLUMNS, num_stages=STAGES):
        cols = split * SPAN + first + tl.arange(0, COLUMNS)
        at = rows[:, None] * (2 * F) + cols[None, :]
        gate, up = tl.load(Base + at, mask=live, other=0.0), tl.load(Base + F + at, mask=live, other=0.0)
        gate = gate + scale * tl.dot(thin_gate, tl.trans(_tall(BGate, cols, True, RANK, RANK)))
        up = up + scale * tl.dot(thin_up, tl.trans(_tall(BUp, cols, True, RANK, RANK)))
        y = (gate * sigmoid(gate) * up).to(Y.dtype.element_ty)
        tl.store(Y + (rows[:, None] * F + cols[None, :]), y, mask=live)
        thin_down = tl.dot(y, tl.trans(_flat(ADown, cols, F, RANK)), thin_down)
    ThinDown += (wide(split) * count + token + rows[:, None]) * RANK + ranks
    tl.store(ThinDown, thin_down.to(ThinDown.dtype.element_ty), mask=live & (ranks < RANK))


@triton.jit(do_not_specialize=["count", "span"])
def low_rank_swiglu_backward(
    Base, Thin, BGate, BUp, ADown, DY, DThinDown, DBase, DThin, DFactors, count, span, scale,
    F: tl.constexpr, RANK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One block of columns over `span` rows. `DThin` gets a partial sum from each block, `DFactors` from each span."""
    kind: tl.constexpr = DBase.dtype.element_ty
    block, first = tl.program_id(0), tl.program_id(1) * span
    rows, cols, ranks = tl.arange(0, ROWS), block * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, BR)
    b_gate, b_up = _tall(BGate, cols, True, RANK, RANK), _tall(BUp, cols, True, RANK, RANK)
    a_down = _flat(ADown, cols, F, RANK)
    zeros = tl.zeros((BR, COLUMNS), tl.float32)  # ranks are rows, so that only loaded tiles need be transposed
    d_b_gate, d_b_up, d_a_down = zeros, zeros, zeros
    for start in tl.range(first, tl.minimum(first + span, count), ROWS, num_stages=STAGES):
        live, token = rows[:, None] < count - start, wide(start)
        at = token * (2 * F) + (rows[:, None] * (2 * F) + cols[None, :])
        gate, up = tl.load(Base + at, mask=live, other=0.0), tl.load(Base + F + at, mask=live, other=0.0)
        dy = tl.load(DY + token * F + (rows[:, None] * F + cols[None, :]), mask=live, other=0.0)
        thin_gate = _tall(Thin + token * (2 * RANK), rows, live, 2 * RANK, RANK)
        thin_up = _tall(Thin + token * (2 * RANK) + RANK, rows, live, 2 * RANK, RANK)
        d_thin_down = _tall(DThinDown + token * RANK, rows, live, RANK, RANK)
        gate, up = gate + scale * tl.dot(thin_gate, tl.trans(b_gate)), up + scale * tl.dot(thin_up, tl.trans(b_up))
        dy = dy + tl.dot(d_thin_down, a_down)
        opening = sigmoid(gate)
        d_gate, d_up = (dy * up * silu_slope(gate, opening)).to(kind), (dy * gate * opening).to(kind)
        y = (gate * opening * up).to(kind)
        tl.store(DBase + at, d_gate, mask=live)
        tl.store(DBase + F + at, d_up, mask=live)
        Own = DThin + (wide(block) * count + token + rows[:, None]) * (2 * RANK) + ranks[None, :]
        tl.store(Own, (tl.dot(d_gate, b_gate) * scale).to(kind), mask=live & (ranks[None, :] < RANK))
        tl.store(Own + RANK, (tl.dot(d_up, b_up) * scale).to(kind), mask=live & (ranks[None, :] < RANK))
        d_b_gate, d_b_up = tl.dot(tl.trans(thin_gate), d_gate, d_b_gate), tl.dot(tl.trans(thin_up), d_up, d_b_up)
        d_a_down = tl.dot(tl.trans(d_thin_down), y, d_a_down)
    DFactors += wide(tl.program_id(1)) * (3 * F * RANK)
    tall, live = cols[None, :] * RANK + ranks[:, None], ranks[:, None] < RANK
    tl.store(DFactors + tall, d_b_gate * scale, mask=live)
    tl.store(DFactors + F * RANK + tall, d_b_up * scale, mask=live)
    tl.store(DFactors + 2 * F * RANK + ranks[:, None] * F + cols[None, :], d_a_down, mask=live)


class Factors(NamedTuple):
    """The factors that are as wide as the activation, all contiguous."""

    b_gate: Tensor  # [F, r]
    b_up: Tensor  # [F, r]
    a_down: Tensor  # [r, F]


def fits(width: int, rank: int) -> bool:
    return rank <= HIGHEST_RANK and width % TILES["COLUMNS"] == 0


def forward(base: Tensor, thin: Tensor, factors: Factors, scale: float) -> tuple[Tensor, Tensor]:
    """`y` [N, F] and `thin_down` [N, r], from a contiguous 16-bit `base` [N, 2 F] and `thin` [N, 2 r]."""
    count, (rank, width) = base.shape[0], factors.a_down.shape
    splits = next(n for n in range(MOST_SPLITS, 0, -1) if width % (n * TILES["COLUMNS"]) == 0)
    y, partials = base.new_empty((count, width)), base.new_empty((splits, count, rank))
    launch(
        low_rank_swiglu_forward, (ceil_div(count, TILES["ROWS"]) * splits,),
        base, thin, *factors, y, partials, count, float(scale), F=width, SPAN=width // splits, RANK=rank, **TILES,
    )  # fmt: skip
    return y, partials.sum(0, dtype=y.dtype)  # autocast would widen it


def backward(
    base: Tensor, thin: Tensor, factors: Factors, scale: float, dy: Tensor, d_thin_down: Tensor
) -> tuple[Tensor, Tensor, Factors]:
    """The gradients of `base`, `thin` and `factors`, from contiguous ones of `y` and `thin_down`."""
    count, (rank, width) = base.shape[0], factors.a_down.shape
    blocks = width // TILES["COLUMNS"]
    span, splits = summing_spans(count, TILES["ROWS"], PROGRAMS // blocks)
    d_base, partials = torch.empty_like(base), base.new_empty((blocks, count, 2 * rank))
    d_factors = base.new_empty((splits, 3 * width * rank), dtype=torch.float32)
    launch(
        low_rank_swiglu_backward, (blocks, splits),
        base, thin, *factors, dy, d_thin_down, d_base, partials, d_factors, count, span, float(scale),
        F=width, RANK=rank, **TILES,
    )  # fmt: skip
    d_b_gate, d_b_up, d_a_down = sum_rows(d_factors, base.dtype).view(3, width, rank).unbind()
    return d_base, partials.sum(0, dtype=thin.dtype), Factors(d_b_gate, d_b_up, d_a_down.view(rank, width))
