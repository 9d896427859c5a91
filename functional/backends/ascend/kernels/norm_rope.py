"""The norm of each query or key head on Ascend, and its rotation. Heads are read by stride, inside their projection.

A head is three tiles: the two halves that rotate with each other, and the rest. Picking each channel's partner out of
one tile would be a gather, which this device does one value at a time.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton.launch import ceil_div
from .addressing import PROGRAMS, launch_tasks, load_floats, padded, store_tile

ELEMENTS = 2048  # in the tiles of one task
WIDEST_ROTATED_HEAD = 1024


@triton.jit
def _load_parts(
    At, stride, rows, HALF: tl.constexpr, REST: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr, BR: tl.constexpr
):
    first, second = load_floats(At, stride, rows, HALF, BT, BH), load_floats(At + HALF, stride, rows, HALF, BT, BH)
    rest = tl.zeros((BT, BR), tl.float32)
    if REST > 0:
        rest = load_floats(At + 2 * HALF, stride, rows, REST, BT, BR)
    return first, second, rest


@triton.jit
def _store_parts(At, stride, rows, first, second, rest, HALF: tl.constexpr, REST: tl.constexpr):
    store_tile(At, stride, rows, HALF, first)
    store_tile(At + HALF, stride, rows, HALF, second)
    if REST > 0:
        store_tile(At + 2 * HALF, stride, rows, REST, rest)


@triton.jit
def _mean(first, second, rest, D: tl.constexpr):
    return ((tl.sum(first + second, 1) + tl.sum(rest, 1)) / D)[:, None]


@triton.jit(do_not_specialize=["tokens", "heads", "tasks"])
def rope_forward(
    X, Weight, Cos, Sin, Y, token_stride, head_stride, tokens, heads, tasks, eps, offset,
    HALF: tl.constexpr, REST: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr, BR: tl.constexpr,
):  # fmt: skip
    D: tl.constexpr = 2 * HALF + REST
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        start, rows, head = tl.cast(task // heads, tl.int64) * BT, tokens - task // heads * BT, task % heads
        source = X + start * token_stride + tl.cast(head, tl.int64) * head_stride
        x1, x2, x3 = _load_parts(source, token_stride, rows, HALF, REST, BT, BH, BR)
        if Weight is not None:
            w1, w2, w3 = _load_parts(Weight, D, 1, HALF, REST, 1, BH, BR)
            inverse = tl.rsqrt(_mean(x1 * x1, x2 * x2, x3 * x3, D) + eps)
            x1, x2, x3 = x1 * inverse * (w1 + offset), x2 * inverse * (w2 + offset), x3 * inverse * (w3 + offset)
        cos = load_floats(Cos + start * HALF, HALF, rows, HALF, BT, BH)
        sin = load_floats(Sin + start * HALF, HALF, rows, HALF, BT, BH)
        target = Y + (start * heads + head) * D
        _store_parts(target, heads * D, rows, x1 * cos - x2 * sin, x2 * cos + x1 * sin, x3, HALF, REST)


@triton.jit(do_not_specialize=["tokens", "heads", "tasks"])
def rope_backward(
    X, Weight, Cos, Sin, DY, DX, DWeight, token_stride, head_stride, tokens, heads, tasks, eps, offset,
    HALF: tl.constexpr, REST: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr, BR: tl.constexpr,
):  # fmt: skip
    D: tl.constexpr = 2 * HALF + REST
    sum1, sum2, sum3 = tl.zeros((1, BH), tl.float32), tl.zeros((1, BH), tl.float32), tl.zeros((1, BR), tl.float32)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        start, rows, head = tl.cast(task // heads, tl.int64) * BT, tokens - task // heads * BT, task % heads
        at = (start * heads + head) * D
        y1, y2, d3 = _load_parts(DY + at, heads * D, rows, HALF, REST, BT, BH, BR)
        cos = load_floats(Cos + start * HALF, HALF, rows, HALF, BT, BH)
        sin = load_floats(Sin + start * HALF, HALF, rows, HALF, BT, BH)
        d1, d2 = y1 * cos + y2 * sin, y2 * cos - y1 * sin
        if Weight is not None:
            source = X + start * token_stride + tl.cast(head, tl.int64) * head_stride
            x1, x2, x3 = _load_parts(source, token_stride, rows, HALF, REST, BT, BH, BR)
            w1, w2, w3 = _load_parts(Weight, D, 1, HALF, REST, 1, BH, BR)
            inverse = tl.rsqrt(_mean(x1 * x1, x2 * x2, x3 * x3, D) + eps)
            x1, x2, x3 = x1 * inverse, x2 * inverse, x3 * inverse
            if DWeight is not None:
                sum1 += tl.sum(d1 * x1, 0)[None, :]
                sum2 += tl.sum(d2 * x2, 0)[None, :]
                sum3 += tl.sum(d3 * x3, 0)[None, :]
            d1, d2, d3 = d1 * (w1 + offset), d2 * (w2 + offset), d3 * (w3 + offset)
            along = _mean(d1 * x1, d2 * x2, d3 * x3, D)
            d1, d2, d3 = (d1 - x1 * along) * inverse, (d2 - x2 * along) * inverse, (d3 - x3 * along) * inverse
        _store_parts(DX + at, heads * D, rows, d1, d2, d3, HALF, REST)
    if DWeight is not None:
        _store_parts(DWeight + tl.program_id(0) * D, D, 1, sum1, sum2, sum3, HALF, REST)


def forward(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, offset: float) -> Tensor:
    """`x` is [N, H, D] with any strides for N and H; `cos` and `sin` are contiguous [N, R/2]."""
    y = x.new_empty(x.shape)
    _launch(rope_forward, x, weight, cos, sin, eps, offset, y)
    return y


def backward(
    x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, offset: float, d_y: Tensor, trains: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradient of `x`, and if the weight `trains`, its own. `d_y` is contiguous."""
    d_x = x.new_empty(x.shape)
    sums = x.new_empty(min(_tasks(x), PROGRAMS), x.shape[2], dtype=torch.float32) if trains else None
    _launch(rope_backward, x, weight, cos, sin, eps, offset, d_y, d_x, sums)
    return d_x, None if sums is None or weight is None else sums.sum(0).to(weight.dtype)


def _rows(x: Tensor) -> int:
    return min(32, ELEMENTS // padded(x.shape[2]))


def _tasks(x: Tensor) -> int:
    return ceil_div(len(x), _rows(x)) * x.shape[1]


def _launch(
    kernel: Any, x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, offset: float, *rest: Any
) -> None:
    (tokens, heads, dim), half, tasks = x.shape, cos.shape[1], _tasks(x)
    launch_tasks(
        kernel, tasks, x, weight, cos, sin, *rest, *x.stride()[:2], tokens, heads, tasks, float(eps), float(offset),
        HALF=half, REST=dim - 2 * half, BT=_rows(x), BH=padded(half), BR=padded(dim - 2 * half),
    )  # fmt: skip
