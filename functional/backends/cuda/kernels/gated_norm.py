"""Gated RMSNorm for each head. The gate and its gradient stay inside the joined projection."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton.launch import launch, power_of_two
from ...triton.tiling import MOST_PROGRAMS, SUMMING_PROGRAMS, TILE, programs, rows_per_tile, sigmoid, silu_slope, wide


@triton.jit(do_not_specialize=["count"])
def gated_norm_forward(
    X, Gate, Weight, Y, count, gate_stride, eps,
    HEADS: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    head = tl.program_id(0) % HEADS * D
    weight = tl.load(Weight + cols, mask=cols < D, other=0.0).to(tl.float32)
    for start in range(tl.program_id(0) // HEADS * ROWS, count, tl.num_programs(0) // HEADS * ROWS):
        live = (rows < count - start) & (cols < D)
        at = wide(start) * (HEADS * D) + head + (rows * (HEADS * D) + cols)
        x = tl.load(X + at, mask=live, other=0.0).to(tl.float32)
        gate = tl.load(Gate + wide(start) * gate_stride + head + (rows * gate_stride + cols), mask=live, other=0.0)
        gate = gate.to(tl.float32)
        inverse = tl.rsqrt(tl.sum(x * x, 1) / D + eps)[:, None]
        tl.store(Y + at, (x * inverse * weight * gate * sigmoid(gate)).to(Y.dtype.element_ty), mask=live)


@triton.jit(do_not_specialize=["count"])
def gated_norm_backward(
    X, Gate, Weight, DY, DX, DGate, DWeight, Y, count, gate_stride, d_gate_stride, eps,
    REPLAY: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    head = tl.program_id(0) % HEADS * D
    weight = tl.load(Weight + cols, mask=cols < D, other=0.0).to(tl.float32)
    d_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(tl.program_id(0) // HEADS * ROWS, count, tl.num_programs(0) // HEADS * ROWS):
        live = (rows < count - start) & (cols < D)
        at = wide(start) * (HEADS * D) + head + (rows * (HEADS * D) + cols)
        x = tl.load(X + at, mask=live, other=0.0).to(tl.float32)
        dy = tl.load(DY + at, mask=live, other=0.0).to(tl.float32)
        gate = tl.load(Gate + wide(start) * gate_stride + head + (rows * gate_stride + cols), mask=live, other=0.0)
        gate = gate.to(tl.float32)
        opening = sigmoid(gate)
        inverse = tl.rsqrt(tl.sum(x * x, 1) / D + eps)[:, None]
        unit = x * inverse
        if REPLAY:
            tl.store(Y + at, (unit * weight * gate * opening).to(Y.dtype.element_ty), mask=live)
        d_gate = (dy * unit * weight * silu_slope(gate, opening)).to(DGate.dtype.element_ty)
        tl.store(DGate + wide(start) * d_gate_stride + head + (rows * d_gate_stride + cols), d_gate, mask=live)
        d_normed = dy * gate * opening
        d_weight += d_normed * unit
        d_unit = d_normed * weight
        dx = (d_unit - unit * (tl.sum(d_unit * unit, 1) / D)[:, None]) * inverse
        tl.store(DX + at, dx.to(DX.dtype.element_ty), mask=live)
    flat = tl.arange(0, BLOCK)
    tl.store(DWeight + tl.program_id(0) * D + flat, tl.sum(d_weight, 0), mask=flat < D)


def _plan(x: Tensor, most: int, tile: int) -> tuple[int, dict[str, int]]:
    count, heads, dim = x.shape
    rows = rows_per_tile(dim, tile)
    grid = heads * programs(count, rows, max(1, most // heads))
    return grid, {"HEADS": heads, "D": dim, "ROWS": rows, "BLOCK": power_of_two(dim), "num_warps": 4}


def forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`x` is contiguous [N, H, D], and `gate` is [N, H * D] with any row stride."""
    y, (grid, tiles) = torch.empty_like(x), _plan(x, MOST_PROGRAMS, TILE // 2)
    launch(gated_norm_forward, (grid,), x, gate, weight, y, x.shape[0], gate.stride(0), float(eps), **tiles)
    return y


def backward(
    x: Tensor, gate: Tensor, weight: Tensor, dy: Tensor, d_gate: Tensor, eps: float, replay: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Fills `d_gate`. Returns the gradient of `x`, partial sums of the weight's, and with `replay` the result again."""
    grid, tiles = _plan(x, 4 * SUMMING_PROGRAMS, TILE // 4)
    dx, y = torch.empty_like(x), torch.empty_like(x) if replay else None
    d_weight = x.new_empty((grid, x.shape[-1]), dtype=torch.float32)
    launch(
        gated_norm_backward, (grid,),
        x, gate, weight, dy, dx, d_gate, d_weight, dx if y is None else y,
        x.shape[0], gate.stride(0), d_gate.stride(0), float(eps), REPLAY=replay, **tiles,
    )  # fmt: skip
    return dx, d_weight, y
