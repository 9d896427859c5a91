"""The norm of each query or key head, and partial rotary positions after it. Heads are read and written by stride."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton.kernels.sums import sum_rows
from ...triton.launch import ASCEND, launch, power_of_two
from ...triton.tiling import MOST_PROGRAMS, ON_ASCEND, SUMMING_PROGRAMS, TILE, programs, rows_per_tile, wide

# On CUDA, many programs of one warp, whose sums need no shared memory.
ELEMENTS, MOST_SUMMING = (TILE // 4, 4 * SUMMING_PROGRAMS) if ASCEND else (512, 16 * SUMMING_PROGRAMS)


@triton.jit
def _read(At, live):
    return tl.load(At, mask=live, other=0.0).to(tl.float32)


@triton.jit
def _halves(First, Second, live, cols, HALF: tl.constexpr):
    """What lies at `First` for the first HALF channels, and at `Second` for the next HALF; zeros elsewhere."""
    return _read(First, live & (cols < HALF)), _read(Second, live & (cols >= HALF) & (cols < 2 * HALF))


@triton.jit
def _partners(At, live, cols, HALF: tl.constexpr):
    """For each channel, the one that it rotates with."""
    Earlier = At - tl.minimum(cols, HALF) if ON_ASCEND else At - HALF  # it refuses a fixed negative offset
    above, below = _halves(At + HALF, Earlier, live, cols, HALF)
    return above + below


@triton.jit
def _rotation(Cos, Sin, at, live, cols, HALF: tl.constexpr):
    """What multiplies each channel, and what multiplies its partner."""
    cos_first, cos_second = _halves(Cos + at, Cos + at - HALF, live, cols, HALF)
    sin_first, sin_second = _halves(Sin + at, Sin + at - HALF, live, cols, HALF)
    return tl.where(cols < 2 * HALF, cos_first + cos_second, 1.0), sin_second - sin_first


@triton.jit(do_not_specialize=["count"])
def norm_rope_forward(
    X, Weight, Cos, Sin, Y, count, x_row, x_head, eps, offset,
    NORM: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, cols, head = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :], tl.program_id(0) % HEADS
    for start in range(tl.program_id(0) // HEADS * ROWS, count, tl.num_programs(0) // HEADS * ROWS):
        live, token = (rows < count - start) & (cols < D), wide(start)
        Source = X + token * x_row + head * x_head + (rows * x_row + cols)
        x, partner = _read(Source, live), _partners(Source, live, cols, HALF)
        cos, sin = _rotation(Cos, Sin, token * HALF + (rows * HALF + cols), live, cols, HALF)
        if NORM:
            inverse = tl.rsqrt(tl.sum(x * x, 1) / D + eps)[:, None]
            x *= inverse * (_read(Weight + cols, cols < D) + offset)
            partner *= inverse * (_partners(Weight + cols, cols < D, cols, HALF) + offset)
        y = (x * cos + partner * sin).to(Y.dtype.element_ty)
        tl.store(Y + (token * HEADS + head) * D + (rows * (HEADS * D) + cols), y, mask=live)


@triton.jit(do_not_specialize=["count"])
def norm_rope_backward(
    X, Weight, Cos, Sin, DY, DX, DWeight, count, x_row, x_head, dy_row, dy_head, dx_row, dx_head, eps, offset,
    NORM: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, cols, head = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :], tl.program_id(0) % HEADS
    d_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(tl.program_id(0) // HEADS * ROWS, count, tl.num_programs(0) // HEADS * ROWS):
        live, token = (rows < count - start) & (cols < D), wide(start)
        Grad = DY + token * dy_row + wide(head) * dy_head + (rows * dy_row + cols)
        cos, sin = _rotation(Cos, Sin, token * HALF + (rows * HALF + cols), live, cols, HALF)
        dx = _read(Grad, live) * cos - _partners(Grad, live, cols, HALF) * sin
        if NORM:
            x = _read(X + token * x_row + head * x_head + (rows * x_row + cols), live)
            inverse = tl.rsqrt(tl.sum(x * x, 1) / D + eps)[:, None]
            unit = x * inverse
            d_weight += dx * unit
            dx *= _read(Weight + cols, cols < D) + offset
            dx = (dx - unit * (tl.sum(dx * unit, 1) / D)[:, None]) * inverse
        tl.store(DX + token * dx_row + head * dx_head + (rows * dx_row + cols), dx.to(DX.dtype.element_ty), mask=live)
    if NORM:
        flat = tl.arange(0, BLOCK)
        tl.store(DWeight + tl.program_id(0) * D + flat, tl.sum(d_weight, 0), mask=flat < D)


def _plan(x: Tensor, weight: Tensor | None, half: int, most: int) -> tuple[int, dict[str, int]]:
    count, heads, dim = x.shape
    rows = rows_per_tile(dim, ELEMENTS)
    tiles = {"NORM": weight is not None, "HEADS": heads, "D": dim, "HALF": half, "ROWS": rows, "num_warps": 1}
    return heads * programs(count, rows, max(1, most // heads)), {**tiles, "BLOCK": power_of_two(dim)}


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
    grid, tiles = _plan(x, weight, cos.shape[-1], MOST_SUMMING)
    d_weight = x.new_empty((grid, x.shape[-1]), dtype=torch.float32)
    launch(
        norm_rope_backward, (grid,),
        x, x if weight is None else weight, cos, sin, dy, dx, d_weight,
        len(x), *x.stride()[:2], *dy.stride()[:2], *dx.stride()[:2], float(eps), float(offset), **tiles,
    )  # fmt: skip
    return None if weight is None else sum_rows(d_weight, weight.dtype)
