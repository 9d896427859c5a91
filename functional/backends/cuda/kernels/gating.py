"""`activation(gate) * value`: SwiGLU with SiLU, and attention's output gate with a sigmoid.

Tensors are [N, H, D] with any strides for N and H, so both halves stay inside the projection that made them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton.launch import ceil_div, launch, power_of_two
from ...triton.tiling import MOST_PROGRAMS, TILE, programs, rows_per_tile, sigmoid, silu_slope, wide
from .dependent_launch import admit_next, await_previous, overlapped


@triton.jit
def _place(D: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's head and block of columns, its first row, and the distance to its next."""
    BLOCKS: tl.constexpr = (D + BLOCK - 1) // BLOCK
    program = tl.program_id(0)
    step = tl.num_programs(0) // (BLOCKS * HEADS) * ROWS
    return program // BLOCKS % HEADS, program % BLOCKS, program // (BLOCKS * HEADS) * ROWS, step


@triton.jit(do_not_specialize=["count"])
def gating_forward(
    Gate, Value, Scale, Y, count, gate_row, gate_head, value_row, value_head,
    SILU: tl.constexpr, SCALED: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_previous(OVERLAP)
    admit_next(OVERLAP)
    head, block, first, step = _place(D, HEADS, ROWS, BLOCK)
    rows, cols = tl.arange(0, ROWS)[:, None], block * BLOCK + tl.arange(0, BLOCK)[None, :]
    for start in range(first, count, step):
        live, token = (rows < count - start) & (cols < D), wide(start)
        gate = tl.load(Gate + token * gate_row + head * gate_head + (rows * gate_row + cols), mask=live, other=0.0)
        value = tl.load(Value + token * value_row + head * value_head + (rows * value_row + cols), mask=live, other=0.0)
        gate = gate.to(tl.float32)
        y = sigmoid(gate) * value.to(tl.float32)
        if SILU:
            y *= gate
        if SCALED:
            y *= tl.load(Scale + start + rows, mask=rows < count - start, other=0.0).to(tl.float32)
        tl.store(Y + (token * HEADS + head) * D + (rows * (HEADS * D) + cols), y.to(Y.dtype.element_ty), mask=live)


@triton.jit(do_not_specialize=["count"])
def gating_backward(
    Gate, Value, Scale, DY, DGate, DValue, DScale, Y, count, gate_row, gate_head, value_row, value_head, d_row,
    REPLAY: tl.constexpr, SILU: tl.constexpr, SCALED: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    head, block, first, step = _place(D, HEADS, ROWS, BLOCK)
    rows, cols = tl.arange(0, ROWS)[:, None], block * BLOCK + tl.arange(0, BLOCK)[None, :]
    for start in range(first, count, step):
        live, token = (rows < count - start) & (cols < D), wide(start)
        gate = tl.load(Gate + token * gate_row + head * gate_head + (rows * gate_row + cols), mask=live, other=0.0)
        value = tl.load(Value + token * value_row + head * value_head + (rows * value_row + cols), mask=live, other=0.0)
        at = (token * HEADS + head) * D + (rows * (HEADS * D) + cols)
        dy = tl.load(DY + at, mask=live, other=0.0).to(tl.float32)
        gate, value = gate.to(tl.float32), value.to(tl.float32)
        opening = sigmoid(gate)
        if SILU:
            active, slope = gate * opening, silu_slope(gate, opening)
        else:
            active, slope = opening, opening * (1.0 - opening)
        y = active * value
        if SCALED:
            flat = tl.arange(0, ROWS)
            tl.store(DScale + wide(block) * count + start + flat, tl.sum(dy * y, 1), mask=flat < count - start)
            scale = tl.load(Scale + start + rows, mask=rows < count - start, other=0.0).to(tl.float32)
            y, dy = y * scale, dy * scale
        if REPLAY:
            tl.store(Y + at, y.to(Y.dtype.element_ty), mask=live)
        at = token * d_row + head * D + (rows * d_row + cols)
        tl.store(DGate + at, (dy * value * slope).to(DGate.dtype.element_ty), mask=live)
        tl.store(DValue + at, (dy * active).to(DValue.dtype.element_ty), mask=live)


def _plan(gate: Tensor, scale: Tensor | None, silu: bool) -> tuple[int, int, dict[str, int]]:
    count, heads, dim = gate.shape
    block = min(power_of_two(dim), 512)
    rows, blocks = rows_per_tile(block, TILE // 2), ceil_div(dim, block)
    grid = heads * blocks * programs(count, rows, MOST_PROGRAMS // (heads * blocks))
    return (
        grid,
        blocks,
        {"SILU": silu, "SCALED": scale is not None, "HEADS": heads, "D": dim, "ROWS": rows, "BLOCK": block},
    )


def forward(gate: Tensor, value: Tensor, scale: Tensor | None, silu: bool) -> Tensor:
    """The product as [N, H * D]. `scale` [N] needs H = 1."""
    y, (grid, _, tiles) = gate.new_empty((len(gate), gate.shape[1:].numel())), _plan(gate, scale, silu)
    launch(
        gating_forward, (grid,),
        gate, value, y if scale is None else scale, y, len(y), *gate.stride()[:2], *value.stride()[:2], **tiles,
        **overlapped(y.device),
    )  # fmt: skip
    return y


def backward(
    gate: Tensor, value: Tensor, scale: Tensor | None, silu: bool, dy: Tensor, into: tuple[Tensor, Tensor], replay: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Writes the gradients of gate and value `into` two [N, H * D] tensors of equal strides.

    Returns the gradient of `scale`, and with `replay` the forward's result again.
    """
    grid, blocks, tiles = _plan(gate, scale, silu)
    y = torch.empty_like(dy) if replay else None
    d_scale = dy if scale is None else dy.new_empty((blocks, len(dy)), dtype=torch.float32)
    launch(
        gating_backward, (grid,),
        gate, value, dy if scale is None else scale, dy, *into, d_scale, dy if y is None else y,
        len(dy), *gate.stride()[:2], *value.stride()[:2], into[0].stride(0), REPLAY=replay, **tiles,
    )  # fmt: skip
    return None if scale is None else d_scale.sum(0).to(scale.dtype), y
