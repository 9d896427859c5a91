"""The three products of LoRA's A with dropout. Each draws the mask again, so no dropped copy of `x` is ever written."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....ops.dropout import RESOLUTION
from ...triton.kernels.random_bits import LOW_BITS, scramble
from ...triton.kernels.sums import sum_rows
from ...triton.launch import ceil_div, launch, power_of_two
from ...triton.tiling import SUMMING_PROGRAMS, summing_spans, wide

HIGHEST_RANK = 128
FORWARD = {"ROWS": 32, "COLUMNS": 64, "num_warps": 4, "num_stages": 3}
INPUT_GRAD = {"ROWS": 64, "COLUMNS": 64, "num_warps": 4}
FACTOR_GRAD = {"ROWS": 64, "COLUMNS": 64, "num_warps": 4, "num_stages": 3}
_CHANGING = ["count", "key", "first_row", "first_column", "threshold"]


class Mask(NamedTuple):
    """The mask of `ops/dropout.py`, for a matrix whose first value has this place in the whole step's."""

    rate: float
    key: int | Tensor
    first_row: int | Tensor
    first_column: int

    def arguments(self) -> tuple[int | Tensor | float, ...]:
        return self.key, self.first_row, self.first_column, round(self.rate * RESOLUTION), 1 / (1 - self.rate)

    def constants(self) -> dict[str, bool]:
        return {"LOAD_KEY": isinstance(self.key, Tensor), "LOAD_FIRST_ROW": isinstance(self.first_row, Tensor)}


@triton.jit
def _row_keys(rows, key, first_row, LOAD_KEY: tl.constexpr, LOAD_FIRST_ROW: tl.constexpr):
    if LOAD_KEY:
        key = tl.load(key)
    if LOAD_FIRST_ROW:
        first_row = tl.load(first_row)
    return scramble((first_row + rows).to(tl.int32) ^ key)


@triton.jit
def _kept(row_keys, columns, threshold):
    return (scramble(row_keys[:, None] + columns[None, :]) & LOW_BITS) >= threshold


@triton.jit(do_not_specialize=_CHANGING)
def dropped_times_a(
    X, A, Thin, x_stride, thin_stride, count, key, first_row, first_column, threshold, gain,
    D: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    LOAD_KEY: tl.constexpr, LOAD_FIRST_ROW: tl.constexpr,
):  # fmt: skip
    rows, ranks = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, RANKS)
    row_keys = _row_keys(rows, key, first_row, LOAD_KEY, LOAD_FIRST_ROW) + first_column
    is_row, total = (rows < count)[:, None], tl.zeros((ROWS, RANKS), tl.float32)
    for start in range(0, D, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        is_column = (columns < D)[None, :]
        x = tl.load(X + wide(rows)[:, None] * x_stride + columns[None, :], is_row & is_column, 0.0)
        a = tl.load(A + ranks[:, None] * D + columns[None, :], (ranks < RANK)[:, None] & is_column, 0.0)
        total = tl.dot(tl.where(_kept(row_keys, columns, threshold), x, 0.0).to(x.dtype), tl.trans(a), total)
    target = Thin + wide(rows)[:, None] * thin_stride + ranks[None, :]
    tl.store(target, (total * gain).to(Thin.dtype.element_ty), is_row & (ranks < RANK)[None, :])


@triton.jit(do_not_specialize=_CHANGING)
def dropped_input_grad(
    DThin, A, DX, thin_stride, count, key, first_row, first_column, threshold, gain,
    D: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    LOAD_KEY: tl.constexpr, LOAD_FIRST_ROW: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = (D + COLUMNS - 1) // COLUMNS
    rows, ranks = tl.program_id(0) // TILES * ROWS + tl.arange(0, ROWS), tl.arange(0, RANKS)
    columns = tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = (rows < count)[:, None], (columns < D)[None, :]
    d_thin = tl.load(DThin + wide(rows)[:, None] * thin_stride + ranks[None, :], is_row & (ranks < RANK)[None, :], 0.0)
    a = tl.load(A + ranks[:, None] * D + columns[None, :], (ranks < RANK)[:, None] & is_column, 0.0)
    row_keys = _row_keys(rows, key, first_row, LOAD_KEY, LOAD_FIRST_ROW) + first_column
    dx = tl.where(_kept(row_keys, columns, threshold), tl.dot(d_thin, a) * gain, 0.0).to(DX.dtype.element_ty)
    target = DX + wide(rows)[:, None] * D + columns[None, :]
    if ADD:
        dx = (dx.to(tl.float32) + tl.load(target, is_row & is_column, 0.0).to(tl.float32)).to(DX.dtype.element_ty)
    tl.store(target, dx, is_row & is_column)


@triton.jit(do_not_specialize=[*_CHANGING, "span"])
def dropped_factor_grad(
    DThin, X, Sums, thin_stride, x_stride, count, span, key, first_row, first_column, threshold, gain,
    D: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    LOAD_KEY: tl.constexpr, LOAD_FIRST_ROW: tl.constexpr,
):  # fmt: skip
    columns, ranks = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, RANKS)
    is_column, first = (columns < D)[None, :], tl.program_id(1) * span
    total = tl.zeros((RANKS, COLUMNS), tl.float32)
    for start in range(first, tl.minimum(first + span, count), ROWS):
        rows = start + tl.arange(0, ROWS)
        is_row, line = (rows < count)[:, None], wide(rows)[:, None]
        x = tl.load(X + line * x_stride + columns[None, :], is_row & is_column, 0.0)
        d_thin = tl.load(DThin + line * thin_stride + ranks[None, :], is_row & (ranks < RANK)[None, :], 0.0)
        row_keys = _row_keys(rows, key, first_row, LOAD_KEY, LOAD_FIRST_ROW) + first_column
        total = tl.dot(tl.trans(d_thin), tl.where(_kept(row_keys, columns, threshold), x, 0.0).to(x.dtype), total)
    target = Sums + (wide(tl.program_id(1)) * RANK + ranks)[:, None] * D + columns[None, :]
    tl.store(target, total * gain, (ranks < RANK)[:, None] & is_column)


def _sizes(shape: tuple[int, ...], mask: Mask) -> dict[str, int]:
    rank, width = shape
    return {"D": width, "RANK": rank, "RANKS": max(power_of_two(rank), 16), **mask.constants()}


def forward(x: Tensor, a: Tensor, mask: Mask, thin: Tensor) -> None:
    """Fill `thin` [N, r] with `dropout(x) @ a.T`, for 16-bit `x` [N, D] and a contiguous `a` [r, D]."""
    launch(
        dropped_times_a, (ceil_div(len(x), FORWARD["ROWS"]),),
        x, a, thin, x.stride(0), thin.stride(0), len(x), *mask.arguments(), **_sizes(a.shape, mask), **FORWARD,
    )  # fmt: skip


def input_grad(d_thin: Tensor, a: Tensor, mask: Mask, dx: Tensor, add: bool) -> None:
    """Write the gradient of `x` to the contiguous `dx` [N, D], or `add` it there."""
    tiles = ceil_div(len(dx), INPUT_GRAD["ROWS"]) * ceil_div(dx.shape[1], INPUT_GRAD["COLUMNS"])
    launch(
        dropped_input_grad, (tiles,),
        d_thin, a, dx, d_thin.stride(0), len(dx), *mask.arguments(), ADD=add, **_sizes(a.shape, mask), **INPUT_GRAD,
    )  # fmt: skip


def factor_grad(d_thin: Tensor, x: Tensor, mask: Mask) -> Tensor:
    """The gradient [r, D] of `a`."""
    (count, width), rank = x.shape, d_thin.shape[1]
    columns = ceil_div(width, FACTOR_GRAD["COLUMNS"])
    span, spans = summing_spans(count, FACTOR_GRAD["ROWS"], SUMMING_PROGRAMS // columns)
    sums = x.new_empty((spans, rank * width), dtype=torch.float32)
    launch(
        dropped_factor_grad, (columns, spans),
        d_thin, x, sums, d_thin.stride(0), x.stride(0), count, span, *mask.arguments(),
        **_sizes((rank, width), mask), **FACTOR_GRAD,
    )  # fmt: skip
    return sum_rows(sums, x.dtype).view(rank, width)
