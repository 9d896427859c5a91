"""The causal convolution with SiLU on Ascend, and the l2 norm of each head where that follows.

Tokens are rows with a stride, so a run of a joined projection's columns is read, and its gradient written, in place.
A task is one chunk of a document by one head's columns; the document's edges then become bounds on the rows.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....core.context import Context
from ...triton.launch import ceil_div, power_of_two
from ...triton.tiling import L2_EPS
from .addressing import launch_tasks, load_floats, locate, padded, store_tile

ROWS, COLUMNS = 32, 128


@triton.jit
def _earlier(X, stride, lag, position, rows, columns, BT: tl.constexpr, BC: tl.constexpr):
    """x[t - lag] for a tile whose first token lies at `position` in its document, with zeros before that document."""
    i, j = tl.arange(0, BT)[:, None], tl.arange(0, BC)[None, :]
    inside = (i >= tl.minimum(tl.maximum(lag - position, 0), rows)) & (i < rows) & (j < columns)
    return tl.load(X - lag * stride + i * stride + j, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _tap(Taps, stride, lag, columns, WIDTH: tl.constexpr, BC: tl.constexpr):
    return load_floats(Taps + (WIDTH - 1 - lag) * stride, stride, 1, columns, 1, BC)


@triton.jit
def _convolve(
    X, Taps, stride, tap_stride, position, rows, columns, WIDTH: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr
):
    total = tl.zeros((BT, BC), tl.float32)
    for lag in range(WIDTH):
        total += _earlier(X, stride, lag, position, rows, columns, BT, BC) * _tap(
            Taps, tap_stride, lag, columns, WIDTH, BC
        )
    return total


@triton.jit
def conv_forward(
    X, Taps, Y, Chunks, Positions, x_stride, tap_stride, channels, tiles, tasks,
    HEAD: tl.constexpr, NORM: tl.constexpr, WIDTH: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        start, length = locate(Chunks, task // tiles)
        column = task % tiles * HEAD
        columns, position = tl.minimum(HEAD, channels - column), tl.load(Positions + start)
        for row in range(0, length, BT):
            corner = X + (start + row) * x_stride + column
            y = _convolve(
                corner, Taps + column, x_stride, tap_stride, position + row, length - row, columns, WIDTH, BT, BC
            )
            y *= tl.sigmoid(y)
            if NORM:
                y *= tl.rsqrt(tl.sum(y * y, 1) + L2_EPS)[:, None]
            store_tile(Y + (start + row) * channels + column, channels, length - row, columns, y)


@triton.jit
def conv_activation_grads(
    X, Taps, DY, DSum, Chunks, Positions, x_stride, tap_stride, channels, tiles, tasks,
    HEAD: tl.constexpr, NORM: tl.constexpr, WIDTH: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """The gradient of the convolution's sum, from that of the result."""
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        start, length = locate(Chunks, task // tiles)
        column = task % tiles * HEAD
        columns, position = tl.minimum(HEAD, channels - column), tl.load(Positions + start)
        for row in range(0, length, BT):
            corner, at = X + (start + row) * x_stride + column, (start + row) * channels + column
            pre = _convolve(
                corner, Taps + column, x_stride, tap_stride, position + row, length - row, columns, WIDTH, BT, BC
            )
            gate = tl.sigmoid(pre)
            d_y = load_floats(DY + at, channels, length - row, columns, BT, BC)
            if NORM:
                y = pre * gate
                inverse = tl.rsqrt(tl.sum(y * y, 1) + L2_EPS)
                d_y = (d_y - y * (tl.sum(d_y * y, 1) * inverse * inverse)[:, None]) * inverse[:, None]
            store_tile(DSum + at, channels, length - row, columns, d_y * gate * (1.0 + pre * (1.0 - gate)))


@triton.jit
def conv_input_grads(
    X, Taps, DSum, DX, DTaps, Chunks, Positions, x_stride, dx_stride, tap_stride, tokens, channels, tiles, tasks,
    HEAD: tl.constexpr, WIDTH: tl.constexpr, LAGS: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """dx, and each chunk's share of the taps' gradient: both pair x[t] with the gradient of the sum at t + lag."""
    lags = tl.arange(0, LAGS).to(tl.float32)[:, None]
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        chunk, column = task // tiles, task % tiles * HEAD
        start, length = locate(Chunks, chunk)
        columns = tl.minimum(HEAD, channels - column)
        # The document goes on into the next chunk unless that one starts at position 0.
        follows = start + length < tokens
        next_start, next_length = locate(Chunks, chunk + follows.to(tl.int32))
        reach = length + tl.where(follows & (tl.load(Positions + next_start) > 0), next_length, 0)
        d_taps = tl.zeros((LAGS, BC), tl.float32)
        for row in range(0, length, BT):
            x = load_floats(X + (start + row) * x_stride + column, x_stride, length - row, columns, BT, BC)
            d_x = tl.zeros((BT, BC), tl.float32)
            for lag in range(WIDTH):
                corner, rows = DSum + (start + row + lag) * channels + column, tl.maximum(reach - row - lag, 0)
                later = load_floats(corner, channels, rows, columns, BT, BC)
                d_x += later * _tap(Taps + column, tap_stride, lag, columns, WIDTH, BC)
                d_taps += tl.where(lags == tl.cast(WIDTH - 1 - lag, tl.float32), tl.sum(later * x, 0)[None, :], 0.0)
            store_tile(DX + (start + row) * dx_stride + column, dx_stride, length - row, columns, d_x)
        if DTaps is not None:
            shares = DTaps + tl.cast(chunk, tl.int64) * WIDTH * tap_stride + column
            store_tile(shares, tap_stride, WIDTH, columns, d_taps)


def forward(x: Tensor, taps: Tensor, context: Context, unit_head: int | None = None) -> Tensor:
    """`silu(conv(x))` for `x` [N, C] and `taps` [W, C]. `unit_head` is the width of heads to normalise."""
    y = x.new_empty(x.shape)
    _launch(conv_forward, x, taps, (y,), context, unit_head)
    return y


def backward(
    x: Tensor,
    taps: Tensor,
    context: Context,
    d_y: Tensor,
    d_x: Tensor,
    d_taps: Tensor | None,
    unit_head: int | None = None,
) -> None:
    """Fill `d_x` and `d_taps`, which are the columns of `tap_shares` that belong to these taps."""
    d_sum = d_y.new_empty(d_y.shape)
    _launch(conv_activation_grads, x, taps, (d_y.contiguous(), d_sum), context, unit_head)
    _launch(conv_input_grads, x, taps, (d_sum, d_x, d_taps), context, None, dx_stride=d_x.stride(0), tokens=len(x))


def tap_shares(taps: Tensor, context: Context) -> Tensor:
    """Room for each chunk's share of the gradient of the contiguous `taps`: [chunks, W, C]."""
    return taps.new_empty(len(context.chunk_bounds) - 1, *taps.shape, dtype=torch.float32)


def _launch(
    kernel: Any,
    x: Tensor,
    taps: Tensor,
    rest: tuple[Tensor | None, ...],
    context: Context,
    unit_head: int | None,
    **more: int,
) -> None:
    (width, channels), head = taps.shape, unit_head or COLUMNS
    tiles = ceil_div(channels, head)
    tasks = tiles * (len(context.chunk_bounds) - 1)
    launch_tasks(
        kernel, tasks, x, taps, *rest, context.chunk_bounds, context.positions,
        x_stride=x.stride(0), tap_stride=taps.stride(0), channels=channels, tiles=tiles, tasks=tasks, **more,
        HEAD=head, NORM=unit_head is not None, WIDTH=width, LAGS=power_of_two(width), BT=ROWS, BC=padded(head),
    )  # fmt: skip


def by_lag(weight: Tensor) -> Tensor:
    """The layer's `weight` [C, W] as contiguous taps [W, C], since a short last axis is slow to load."""
    return weight.new_empty(weight.T.shape).copy_(weight.T)
