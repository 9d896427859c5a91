"""RMSNorm on Ascend, with the addition to the residual stream before it. Tensors are contiguous [N, D]."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton.launch import ceil_div
from .addressing import PROGRAMS, launch_tasks, load_floats, store_tile

ELEMENTS = 4096  # in a tile of several rows
WIDEST_ROW = 5120  # the backward holds about nine float32 copies of a row


@triton.jit(do_not_specialize=["tokens", "tasks"])
def norm_forward(
    X, Update, Weight, Stream, Y, tokens, tasks, eps, offset, D: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr
):
    weight = load_floats(Weight, D, 1, D, 1, BD) + offset
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        at, rows = tl.cast(task, tl.int64) * BT * D, tokens - task * BT
        x = load_floats(X + at, D, rows, D, BT, BD)
        if Update is not None:
            stream = (x + load_floats(Update + at, D, rows, D, BT, BD)).to(Stream.dtype.element_ty)
            store_tile(Stream + at, D, rows, D, stream)
            x = stream.to(tl.float32)
        store_tile(Y + at, D, rows, D, x * tl.rsqrt(tl.sum(x * x, 1) / D + eps)[:, None] * weight)


@triton.jit(do_not_specialize=["tokens", "tasks"])
def norm_backward(
    X, Weight, DY, DStream, DX, DWeight, tokens, tasks, eps, offset,
    D: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    weight = load_floats(Weight, D, 1, D, 1, BD) + offset
    d_weight = tl.zeros((1, BD), tl.float32)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        at, rows = tl.cast(task, tl.int64) * BT * D, tokens - task * BT
        x, d_y = load_floats(X + at, D, rows, D, BT, BD), load_floats(DY + at, D, rows, D, BT, BD)
        inverse = tl.rsqrt(tl.sum(x * x, 1) / D + eps)[:, None]
        unit, d_unit = x * inverse, d_y * weight
        if DWeight is not None:
            d_weight += tl.sum(d_y * unit, 0)[None, :]
        d_x = (d_unit - unit * (tl.sum(d_unit * unit, 1) / D)[:, None]) * inverse
        if DStream is not None:
            d_x += load_floats(DStream + at, D, rows, D, BT, BD)
        store_tile(DX + at, D, rows, D, d_x)
    if DWeight is not None:
        store_tile(DWeight + tl.program_id(0) * D, D, 1, D, d_weight)


def forward(x: Tensor, update: Tensor | None, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    """The new stream, and its norm."""
    stream, y = None if update is None else torch.empty_like(x), torch.empty_like(x)
    _launch(norm_forward, eps, offset, x, update, weight, stream, y)
    return x if stream is None else stream, y


def backward(
    stream: Tensor, weight: Tensor, eps: float, offset: float, d_y: Tensor, d_stream: Tensor | None, trains: bool
) -> tuple[Tensor, Tensor | None]:
    """The stream's whole gradient, and if the weight `trains`, its own."""
    d_x, programs = torch.empty_like(stream), min(_tasks(stream), PROGRAMS)
    sums = stream.new_empty(programs, len(weight), dtype=torch.float32) if trains else None
    _launch(norm_backward, eps, offset, stream, weight, d_y, d_stream, d_x, sums)
    return d_x, None if sums is None else sums.sum(0).to(weight.dtype)


def _tile(width: int) -> tuple[int, int]:
    columns = 64 * ceil_div(width, 64)  # Ascend takes any length, and a power of two would waste the buffer
    return max(1, ELEMENTS // columns), columns


def _tasks(x: Tensor) -> int:
    return ceil_div(x.shape[:-1].numel(), _tile(x.shape[-1])[0])


def _launch(kernel: Any, eps: float, offset: float, x: Tensor, *rest: Tensor | None) -> None:
    (rows, columns), tasks = _tile(x.shape[-1]), _tasks(x)
    launch_tasks(
        kernel, tasks, x, *rest, x.shape[:-1].numel(), tasks, float(eps), float(offset),
        D=x.shape[-1], BT=rows, BD=columns,
    )  # fmt: skip
