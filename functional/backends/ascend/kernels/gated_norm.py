"""Gated RMSNorm on Ascend. Tokens are rows [N, H * D]; the gate and its gradient may be columns of a wider tensor."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton.launch import ceil_div
from .addressing import PROGRAMS, launch_tasks, load_floats, padded, store_tile

ROWS = 32


@triton.jit
def gated_norm_forward(
    X, Gate, Weight, Y, x_stride, gate_stride, tokens, heads, tasks, eps,
    D: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    weight = load_floats(Weight, D, 1, D, 1, BD)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        start, rows, column = tl.cast(task // heads, tl.int64) * BT, tokens - task // heads * BT, task % heads * D
        x = load_floats(X + start * x_stride + column, x_stride, rows, D, BT, BD)
        gate = load_floats(Gate + start * gate_stride + column, gate_stride, rows, D, BT, BD)
        y = x * tl.rsqrt(tl.sum(x * x, 1) / D + eps)[:, None] * weight * gate * tl.sigmoid(gate)
        store_tile(Y + start * heads * D + column, heads * D, rows, D, y)


@triton.jit
def gated_norm_backward(
    X, Gate, Weight, DY, DX, DGate, DWeight, d_gate_stride, x_stride, gate_stride, tokens, heads, tasks, eps,
    D: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    weight = load_floats(Weight, D, 1, D, 1, BD)
    d_weight = tl.zeros((1, BD), tl.float32)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        start, rows, column = tl.cast(task // heads, tl.int64) * BT, tokens - task // heads * BT, task % heads * D
        x = load_floats(X + start * x_stride + column, x_stride, rows, D, BT, BD)
        gate = load_floats(Gate + start * gate_stride + column, gate_stride, rows, D, BT, BD)
        d_y = load_floats(DY + start * heads * D + column, heads * D, rows, D, BT, BD)
        inverse = tl.rsqrt(tl.sum(x * x, 1) / D + eps)[:, None]
        unit, sigmoid = x * inverse, tl.sigmoid(gate)
        d_gate = d_y * unit * weight * sigmoid * (1.0 + gate * (1.0 - sigmoid))
        store_tile(DGate + start * d_gate_stride + column, d_gate_stride, rows, D, d_gate)

        d_scaled = d_y * gate * sigmoid
        d_weight += tl.sum(d_scaled * unit, 0)[None, :]
        d_unit = d_scaled * weight
        d_x = (d_unit - unit * (tl.sum(d_unit * unit, 1) / D)[:, None]) * inverse
        store_tile(DX + start * heads * D + column, heads * D, rows, D, d_x)
    store_tile(DWeight + tl.program_id(0) * D, D, 1, D, d_weight)


def forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    y = x.new_empty(x.shape)
    _launch(gated_norm_forward, x, gate, weight, eps, y)
    return y


def backward(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, d_y: Tensor, d_gate: Tensor, trains: bool
) -> tuple[Tensor, Tensor | None]:
    """Fill `d_gate`, and return the gradient of `x`, and if the weight `trains`, its own."""
    d_x, sums = x.new_empty(x.shape), x.new_empty(min(_tasks(x, weight), PROGRAMS), len(weight), dtype=torch.float32)
    _launch(gated_norm_backward, x, gate, weight, eps, d_y.contiguous(), d_x, d_gate, sums, d_gate.stride(0))
    return d_x, sums.sum(0).to(weight.dtype) if trains else None


def _tasks(x: Tensor, weight: Tensor) -> int:
    return ceil_div(len(x), ROWS) * (x.shape[1] // len(weight))


def _launch(kernel: Any, x: Tensor, gate: Tensor, weight: Tensor, eps: float, *rest: Any) -> None:
    heads, tasks = x.shape[1] // len(weight), _tasks(x, weight)
    launch_tasks(
        kernel, tasks, x, gate, weight.contiguous(), *rest, x.stride(0), gate.stride(0), len(x), heads, tasks,
        float(eps), D=len(weight), BT=ROWS, BD=padded(len(weight)),
    )  # fmt: skip
