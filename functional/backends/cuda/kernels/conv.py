"""The causal convolution with SiLU, and optionally the l2 norm of each head after it. For CUDA.

A tile's rows are separate stretches of tokens. They are walked in step, with the last three inputs in registers and
the next two on their way, so each is read once. Inputs and their gradients stay inside the joined projection.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton.kernels.sums import sum_rows
from ...triton.launch import INTERPRETED, ceil_div, launch, power_of_two
from ...triton.tiling import L2_EPS, sigmoid, silu_slope, wide

WIDEST = 4
FORWARD = {"ROWS": 4, "STEPS": 16, "num_warps": 4}
BACKWARD = {"ROWS": 2, "STEPS": 32, "num_warps": 2}


@triton.jit
def _tap(Weight, channels, valid, lag: tl.constexpr, WIDTH: tl.constexpr):
    return tl.load(Weight + channels * WIDTH + (WIDTH - 1 - lag), mask=valid & (lag < WIDTH), other=0.0).to(tl.float32)


@triton.jit
def _read(Row, stride: tl.constexpr, step, live):
    return tl.load(Row + step * stride, mask=live, other=0.0)


@triton.jit
def _read_sum(Row, stride: tl.constexpr, step, live, COPIES: tl.constexpr, D: tl.constexpr):
    total = _read(Row, stride, step, live)
    for copy in tl.static_range(1, COPIES):
        total += _read(Row + copy * D, stride, step, live)
    return total


@triton.jit(do_not_specialize=["count"])
def conv_forward(
    X, Weight, Positions, Y, count, x_stride: tl.constexpr,
    CHANNELS: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, NORM: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = (CHANNELS + D - 1) // D
    cols = tl.arange(0, BLOCK)[None, :]
    channels = tl.program_id(0) % HEADS * D + cols
    valid = (cols < D) & ((CHANNELS % D == 0) | (channels < CHANNELS))
    first = (tl.program_id(0) // HEADS * ROWS + tl.arange(0, ROWS)[:, None]) * STEPS
    left = tl.minimum(count - first, STEPS)
    X, Y, Positions = X + wide(first) * x_stride + channels, Y + wide(first) * CHANNELS + channels, Positions + first
    w0, w1 = _tap(Weight, channels, valid, 0, WIDTH), _tap(Weight, channels, valid, 1, WIDTH)
    w2, w3 = _tap(Weight, channels, valid, 2, WIDTH), _tap(Weight, channels, valid, 3, WIDTH)
    position = tl.load(Positions, mask=left > 0, other=0)
    next_x, later_x = _read(X, x_stride, 0, valid & (left > 0)), _read(X, x_stride, 1, valid & (left > 1))
    x1 = _read(X, x_stride, -1, valid & (position > 0)).to(tl.float32)
    x2 = _read(X, x_stride, -2, valid & (position > 1)).to(tl.float32)
    x3 = _read(X, x_stride, -3, valid & (position > 2)).to(tl.float32)
    for step in tl.range(STEPS, loop_unroll_factor=4):
        x0, next_x, later_x = next_x.to(tl.float32), later_x, _read(X, x_stride, step + 2, valid & (left > step + 2))
        inside = tl.load(Positions + step, mask=left > step, other=0) > 0
        x1, x2, x3 = tl.where(inside, x1, 0.0), tl.where(inside, x2, 0.0), tl.where(inside, x3, 0.0)
        mixed = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        y = mixed * sigmoid(mixed)
        if NORM:
            y *= tl.rsqrt(tl.sum(y * y, 1) + L2_EPS)[:, None]
        tl.store(Y + step * CHANNELS, y.to(Y.dtype.element_ty), mask=valid & (left > step))
        x1, x2, x3 = x0, x1, x2


@triton.jit(do_not_specialize=["count"])
def conv_backward(
    X, Weight, Positions, DY, DX, DWeight, count, x_stride: tl.constexpr, dy_stride: tl.constexpr,
    dx_stride: tl.constexpr, COPIES: tl.constexpr, CHANNELS: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    NORM: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = (CHANNELS + D - 1) // D
    head, tile, cols = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS, tl.arange(0, BLOCK)[None, :]
    channels = head * D + cols
    valid = (cols < D) & ((CHANNELS % D == 0) | (channels < CHANNELS))
    first = (tile * ROWS + tl.arange(0, ROWS)[:, None]) * STEPS
    # A token's gradient is whole three steps later, so the walk runs that far into the next stretch.
    left = tl.minimum(count - first, STEPS + 3)
    X, DX, Positions = X + wide(first) * x_stride + channels, DX + wide(first) * dx_stride + channels, Positions + first
    DY += wide(first) * dy_stride + head * (COPIES * D) + cols
    w0, w1 = _tap(Weight, channels, valid, 0, WIDTH), _tap(Weight, channels, valid, 1, WIDTH)
    w2, w3 = _tap(Weight, channels, valid, 2, WIDTH), _tap(Weight, channels, valid, 3, WIDTH)
    position = tl.load(Positions, mask=left > 0, other=0)
    next_x, later_x = _read(X, x_stride, 0, valid & (left > 0)), _read(X, x_stride, 1, valid & (left > 1))
    next_dy = _read_sum(DY, dy_stride, 0, valid & (left > 0), COPIES, D)
    later_dy = _read_sum(DY, dy_stride, 1, valid & (left > 1), COPIES, D)
    x1 = _read(X, x_stride, -1, valid & (position > 0)).to(tl.float32)
    x2 = _read(X, x_stride, -2, valid & (position > 1)).to(tl.float32)
    x3 = _read(X, x_stride, -3, valid & (position > 2)).to(tl.float32)
    zeros = tl.zeros((ROWS, BLOCK), tl.float32)
    dw0, dw1, dw2, dw3, dx1, dx2, dx3 = zeros, zeros, zeros, zeros, zeros, zeros, zeros
    for step in tl.range(STEPS + 4, loop_unroll_factor=4):
        ahead = valid & (left > step + 2)
        x0, next_x, later_x = next_x.to(tl.float32), later_x, _read(X, x_stride, step + 2, ahead)
        dy, next_dy, later_dy = next_dy.to(tl.float32), later_dy, _read_sum(DY, dy_stride, step + 2, ahead, COPIES, D)
        position = tl.load(Positions + step, mask=left > step, other=0)
        x1, x2, x3 = tl.where(position > 0, x1, 0.0), tl.where(position > 0, x2, 0.0), tl.where(position > 0, x3, 0.0)
        mixed = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        gate = sigmoid(mixed)
        if NORM:
            y = mixed * gate
            inverse = tl.rsqrt(tl.sum(y * y, 1) + L2_EPS)
            dy = (dy - y * (tl.sum(dy * y, 1) * inverse * inverse)[:, None]) * inverse[:, None]
        d_mixed = dy * silu_slope(mixed, gate)
        counted = tl.where(step < STEPS, d_mixed, 0.0)
        dw0, dw1, dw2, dw3 = dw0 + counted * x0, dw1 + counted * x1, dw2 + counted * x2, dw3 + counted * x3
        whole = tl.where(position > 2, dx3 + w3 * d_mixed, dx3).to(DX.dtype.element_ty)
        tl.store(DX + (step - 3) * dx_stride, whole, mask=valid & (step >= 3) & (step - 3 < tl.minimum(left, STEPS)))
        dx3, dx2 = tl.where(position > 1, dx2 + w2 * d_mixed, dx2), tl.where(position > 0, dx1 + w1 * d_mixed, dx1)
        dx1 = w0 * d_mixed
        x1, x2, x3 = x0, x1, x2
    partial = DWeight + wide(tile) * (4 * CHANNELS) + channels
    tl.store(partial, tl.sum(dw3, 0)[None, :], mask=valid)
    tl.store(partial + CHANNELS, tl.sum(dw2, 0)[None, :], mask=valid)
    tl.store(partial + 2 * CHANNELS, tl.sum(dw1, 0)[None, :], mask=valid)
    tl.store(partial + 3 * CHANNELS, tl.sum(dw0, 0)[None, :], mask=valid)


def _plan(x: Tensor, weight: Tensor, norm_dim: int | None, tuned: dict[str, int]) -> tuple[int, int, dict[str, int]]:
    count, channels = x.shape
    dim = norm_dim or min(power_of_two(channels), 128)
    walk = {**tuned, "ROWS": 32, "STEPS": 4} if INTERPRETED else tuned  # the interpreter pays for steps, not for rows
    shape = {"CHANNELS": channels, "D": dim, "WIDTH": weight.shape[1], "BLOCK": power_of_two(dim)}
    tiles, heads = ceil_div(count, walk["ROWS"] * walk["STEPS"]), ceil_div(channels, dim)
    return tiles, heads, {**shape, **walk, "NORM": bool(norm_dim)}


def forward(x: Tensor, weight: Tensor, positions: Tensor, norm_dim: int | None = None) -> Tensor:
    """`x` is [N, C] with any row stride. With `norm_dim`, each run of that many channels leaves with unit length."""
    y, (tiles, heads, constants) = x.new_empty(x.shape), _plan(x, weight, norm_dim, FORWARD)
    launch(conv_forward, (tiles * heads,), x, weight, positions, y, x.shape[0], x.stride(0), **constants)
    return y


def backward(
    x: Tensor, weight: Tensor, positions: Tensor, dy: Tensor, dx: Tensor, norm_dim: int | None = None
) -> Tensor:
    """Fills `dx`, and returns partial sums for `taps_gradient`.

    With `norm_dim`, `dy` may hold several gradients for each head, side by side; they are summed as they are read.
    """
    tiles, heads, constants = _plan(x, weight, norm_dim, BACKWARD)
    d_weight = x.new_empty((tiles, WIDEST, x.shape[1]), dtype=torch.float32)
    launch(
        conv_backward, (tiles * heads,),
        x, weight, positions, dy, dx, d_weight, x.shape[0], x.stride(0), dy.stride(0), dx.stride(0),
        COPIES=dy.shape[1] // x.shape[1], **constants,
    )  # fmt: skip
    return d_weight


def taps_gradient(partial_sums: Tensor, weight: Tensor) -> Tensor:
    return sum_rows(partial_sums.flatten(1), weight.dtype).view(WIDEST, -1)[WIDEST - weight.shape[1] :].T
