"""SwiGLU times one scale a row, as routed experts need it. Tensors are contiguous: `x` [N, 2I], and `scale` [N]."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...triton.launch import ceil_div
from .addressing import launch_tasks, load_floats, load_row, store_row, store_tile

ROWS, COLUMNS = 8, 256


@triton.jit(do_not_specialize=["tokens", "tasks", "width"])
def swiglu_forward(X, Scale, Y, tokens, tasks, width, BT: tl.constexpr, BC: tl.constexpr):
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        start, rows = tl.cast(task, tl.int64) * BT, tokens - task * BT
        scale = load_row(Scale + start, rows, BT)[:, None]
        for column in range(0, width, BC):
            at, columns = start * 2 * width + column, width - column
            gate = load_floats(X + at, 2 * width, rows, columns, BT, BC)
            up = load_floats(X + at + width, 2 * width, rows, columns, BT, BC)
            store_tile(Y + start * width + column, width, rows, columns, gate * tl.sigmoid(gate) * up * scale)


@triton.jit(do_not_specialize=["tokens", "tasks", "width"])
def swiglu_backward(X, Scale, DY, DX, DScale, tokens, tasks, width, BT: tl.constexpr, BC: tl.constexpr):
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        start, rows = tl.cast(task, tl.int64) * BT, tokens - task * BT
        scale, d_scale = load_row(Scale + start, rows, BT)[:, None], tl.zeros((BT,), tl.float32)
        for column in range(0, width, BC):
            at, columns = start * 2 * width + column, width - column
            gate = load_floats(X + at, 2 * width, rows, columns, BT, BC)
            up = load_floats(X + at + width, 2 * width, rows, columns, BT, BC)
            opening = tl.sigmoid(gate)
            d_opened = load_floats(DY + start * width + column, width, rows, columns, BT, BC) * opening
            d_scale += tl.sum(d_opened * gate * up, 1)
            store_tile(DX + at, 2 * width, rows, columns, d_opened * scale * up * (1.0 + gate * (1.0 - opening)))
            store_tile(DX + at + width, 2 * width, rows, columns, d_opened * scale * gate)
        store_row(DScale + start, rows, d_scale)


def forward(x: Tensor, scale: Tensor) -> Tensor:
    y = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
    _launch(swiglu_forward, x, scale, y)
    return y


def backward(x: Tensor, scale: Tensor, d_y: Tensor) -> tuple[Tensor, Tensor]:
    d_x, d_scale = x.new_empty(x.shape), scale.new_empty(scale.shape)
    _launch(swiglu_backward, x, scale, d_y, d_x, d_scale)
    return d_x, d_scale


def _launch(kernel: Any, x: Tensor, scale: Tensor, *rest: Tensor) -> None:
    tasks = ceil_div(scale.numel(), ROWS)
    launch_tasks(kernel, tasks, x, scale, *rest, scale.numel(), tasks, x.shape[-1] // 2, BT=ROWS, BC=COLUMNS)
