"""The norm of each query or key head, and partial rotary positions after it. Heads are read and written by stride."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch, power_of_two
from .tiling import MOST_PROGRAMS, SUMMING_PROGRAMS, TILE, programs, rows_per_tile, wide


@triton.jit
def _gather(Base, rows, row_stride, cols, live):
    return tl.load(Base + (rows * row_stride + cols), mask=live, other=0.0).to(tl.float32)


@triton.jit
def _scales(Weight, cols, width: tl.constexpr, offset):
    return tl.load(Weight + cols, mask=cols < width, other=0.0).to(tl.float32) + offset


@triton.jit(do_not_specialize=["count"])
def norm_rope_forward(
    X, Weight, Cos, Sin, Y, count, x_row, x_head, eps, offset,
    NORM: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
):  # fmt: skip
    REST: tl.constexpr = D - 2 * HALF
    kind: tl.constexpr = X.dtype.element_ty
    rows, pairs, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, HALF_BLOCK)[None, :], tl.arange(0, BLOCK)[None, :]
    head = tl.program_id(0) % HEADS
    for start in range(tl.program_id(0) // HEADS * ROWS, count, tl.num_programs(0) // HEADS * ROWS):
        turning, still = (rows < count - start) & (pairs < HALF), (rows < count - start) & (cols < REST)
        source, target = X + wide(start) * x_row + head * x_head, Y + (wide(start) * HEADS + head) * D
        first = _gather(source, rows, x_row, pairs, turning)
        second = _gather(source + HALF, rows, x_row, pairs, turning)
        rest = _gather(source + 2 * HALF, rows, x_row, cols, still)
        cos = _gather(Cos + wide(start) * HALF, rows, HALF, pairs, turning)
        sin = _gather(Sin + wide(start) * HALF, rows, HALF, pairs, turning)
        if NORM:
            inverse = tl.rsqrt((tl.sum(first * first + second * second, 1) + tl.sum(rest * rest, 1)) / D + eps)[:, None]
            first *= inverse * _scales(Weight, pairs, HALF, offset)
            second *= inverse * _scales(Weight + HALF, pairs, HALF, offset)
            rest *= inverse * _scales(Weight + 2 * HALF, cols, REST, offset)
        tl.store(target + (rows * (HEADS * D) + pairs), (first * cos - second * sin).to(kind), mask=turning)
        tl.store(target + HALF + (rows * (HEADS * D) + pairs), (second * cos + first * sin).to(kind), mask=turning)
        tl.store(target + 2 * HALF + (rows * (HEADS * D) + cols), rest.to(kind), mask=still)


@triton.jit(do_not_specialize=["count"])
def norm_rope_backward(
    X, Weight, Cos, Sin, DY, DX, DWeight, count, x_row, x_head, dy_row, dy_head, dx_row, dx_head, eps, offset,
    NORM: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
):  # fmt: skip
    REST: tl.constexpr = D - 2 * HALF
    kind: tl.constexpr = X.dtype.element_ty
    rows, pairs, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, HALF_BLOCK)[None, :], tl.arange(0, BLOCK)[None, :]
    head = tl.program_id(0) % HEADS
    sum_first, sum_second = tl.zeros((ROWS, HALF_BLOCK), tl.float32), tl.zeros((ROWS, HALF_BLOCK), tl.float32)
    sum_rest = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(tl.program_id(0) // HEADS * ROWS, count, tl.num_programs(0) // HEADS * ROWS):
        turning, still = (rows < count - start) & (pairs < HALF), (rows < count - start) & (cols < REST)
        grad = DY + wide(start) * dy_row + wide(head) * dy_head
        dy_first = _gather(grad, rows, dy_row, pairs, turning)
        dy_second = _gather(grad + HALF, rows, dy_row, pairs, turning)
        d_rest = _gather(grad + 2 * HALF, rows, dy_row, cols, still)
        cos = _gather(Cos + wide(start) * HALF, rows, HALF, pairs, turning)
        sin = _gather(Sin + wide(start) * HALF, rows, HALF, pairs, turning)
        d_first, d_second = dy_first * cos + dy_second * sin, dy_second * cos - dy_first * sin
        if NORM:
            source = X + wide(start) * x_row + head * x_head
            first = _gather(source, rows, x_row, pairs, turning)
            second = _gather(source + HALF, rows, x_row, pairs, turning)
            rest = _gather(source + 2 * HALF, rows, x_row, cols, still)
            inverse = tl.rsqrt((tl.sum(first * first + second * second, 1) + tl.sum(rest * rest, 1)) / D + eps)[:, None]
            first, second, rest = first * inverse, second * inverse, rest * inverse
            sum_first += d_first * first
            sum_second += d_second * second
            sum_rest += d_rest * rest
            d_first *= _scales(Weight, pairs, HALF, offset)
            d_second *= _scales(Weight + HALF, pairs, HALF, offset)
            d_rest *= _scales(Weight + 2 * HALF, cols, REST, offset)
            along = ((tl.sum(d_first * first + d_second * second, 1) + tl.sum(d_rest * rest, 1)) / D)[:, None]
            d_first, d_second = (d_first - first * along) * inverse, (d_second - second * along) * inverse
            d_rest = (d_rest - rest * along) * inverse
        target = DX + wide(start) * dx_row + head * dx_head
        tl.store(target + (rows * dx_row + pairs), d_first.to(kind), mask=turning)
        tl.store(target + HALF + (rows * dx_row + pairs), d_second.to(kind), mask=turning)
        tl.store(target + 2 * HALF + (rows * dx_row + cols), d_rest.to(kind), mask=still)
    if NORM:
        partial, few, many = DWeight + tl.program_id(0) * D, tl.arange(0, HALF_BLOCK), tl.arange(0, BLOCK)
        tl.store(partial + few, tl.sum(sum_first, 0), mask=few < HALF)
        tl.store(partial + HALF + few, tl.sum(sum_second, 0), mask=few < HALF)
        tl.store(partial + 2 * HALF + many, tl.sum(sum_rest, 0), mask=many < REST)


def _plan(x: Tensor, weight: Tensor | None, half: int, most: int) -> tuple[int, dict[str, int]]:
    count, heads, dim = x.shape
    rows = rows_per_tile(dim, TILE // 2)
    blocks = {"BLOCK": power_of_two(max(dim - 2 * half, 8)), "HALF_BLOCK": power_of_two(half)}
    tiles = {"NORM": weight is not None, "HEADS": heads, "D": dim, "HALF": half, "ROWS": rows, **blocks}
    return heads * programs(count, rows, max(1, most // heads)), tiles


def forward(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, offset: float) -> Tensor:
    """`x` is [N, H, D] with any strides for N and H; `cos` and `sin` are contiguous [N, R/2]."""
    y, (grid, tiles) = x.new_empty(x.shape), _plan(x, weight, cos.shape[-1], MOST_PROGRAMS)
    launch(
        norm_rope_forward, (grid,),
        x, x if weight is None else weight, cos, sin, y, len(x), *x.stride()[:2], float(eps), float(offset), **tiles,
    )  # fmt: skip
    return y


def backward(
    x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, offset: float, dy: Tensor, dx: Tensor
) -> Tensor | None:
    """Fills `dx`, and returns the weight's gradient."""
    grid, tiles = _plan(x, weight, cos.shape[-1], 2 * SUMMING_PROGRAMS)
    d_weight = x.new_empty((grid, x.shape[-1]), dtype=torch.float32)
    launch(
        norm_rope_backward, (grid,),
        x, x if weight is None else weight, cos, sin, dy, dx, d_weight,
        len(x), *x.stride()[:2], *dy.stride()[:2], *dx.stride()[:2], float(eps), float(offset), **tiles,
    )  # fmt: skip
    return None if weight is None else d_weight.sum(0).to(weight.dtype)
