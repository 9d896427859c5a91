"""GatedDeltaNet's log decay and write strength from `[b | a]`: one launch each way in place of twenty small ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton.launch import ceil_div, launch, power_of_two
from ...triton.tiling import TILE, rows_per_tile, wide


@triton.jit
def _gates(Gates, ALog, Bias, count, HEADS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's places and mask, beta, the argument of the softplus, the rate that multiplies it, and g."""
    tokens, heads = wide(tl.program_id(0)) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    live = (tokens < count) & (heads < HEADS)
    b = tl.load(Gates + tokens * (2 * HEADS) + heads, mask=live, other=0.0).to(tl.float32)
    a = tl.load(Gates + tokens * (2 * HEADS) + HEADS + heads, mask=live, other=0.0).to(tl.float32)
    a += tl.load(Bias + heads, mask=heads < HEADS, other=0.0).to(tl.float32)
    rate = -tl.exp(tl.load(ALog + heads, mask=heads < HEADS, other=0.0).to(tl.float32))
    small = tl.exp(-tl.abs(a))
    log1p = tl.where(small < 0.01, small * (1.0 - small * (0.5 - small / 3.0)), tl.log(1.0 + small))
    return tokens, heads, live, tl.sigmoid(b), a, rate, rate * (tl.where(a < 0.0, 0.0, a) + log1p)


@triton.jit(do_not_specialize=["count"])
def delta_gates_forward(
    Gates, ALog, Bias, G, Beta, count, HEADS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    tokens, heads, live, beta, _, _, g = _gates(Gates, ALog, Bias, count, HEADS, ROWS, BLOCK)
    tl.store(G + tokens * HEADS + heads, g, mask=live)
    tl.store(Beta + tokens * HEADS + heads, beta, mask=live)


@triton.jit(do_not_specialize=["count"])
def delta_gates_backward(
    Gates, ALog, Bias, DG, DBeta, DGates, Sums, count, HEADS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    tokens, heads, live, beta, a, rate, g = _gates(Gates, ALog, Bias, count, HEADS, ROWS, BLOCK)
    dg = tl.load(DG + tokens * HEADS + heads, mask=live, other=0.0)
    db = tl.load(DBeta + tokens * HEADS + heads, mask=live, other=0.0) * beta * (1.0 - beta)
    da = dg * rate * tl.sigmoid(a)
    tl.store(DGates + tokens * (2 * HEADS) + heads, db.to(DGates.dtype.element_ty), mask=live)
    tl.store(DGates + tokens * (2 * HEADS) + HEADS + heads, da.to(DGates.dtype.element_ty), mask=live)
    flat = tl.arange(0, BLOCK)
    tl.store(Sums + tl.program_id(0) * (2 * HEADS) + flat, tl.sum(dg * g, 0), mask=flat < HEADS)
    tl.store(Sums + tl.program_id(0) * (2 * HEADS) + HEADS + flat, tl.sum(da, 0), mask=flat < HEADS)


def _plan(gates: Tensor) -> tuple[int, dict[str, int]]:
    heads = gates.shape[1] // 2
    rows = rows_per_tile(heads, TILE // 4)
    return ceil_div(gates.shape[0], rows), {"HEADS": heads, "ROWS": rows, "BLOCK": power_of_two(heads)}


def forward(gates: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """g and beta [N, Hv] in float32, from contiguous `gates` [N, 2 Hv]."""
    grid, tiles = _plan(gates)
    g, beta = (gates.new_empty((gates.shape[0], tiles["HEADS"]), dtype=torch.float32) for _ in range(2))
    launch(delta_gates_forward, (grid,), gates, a_log, dt_bias, g, beta, gates.shape[0], **tiles)
    return g, beta


def backward(gates: Tensor, a_log: Tensor, dt_bias: Tensor, dg: Tensor, d_beta: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of `gates`, and partial sums [n, 2 Hv] of those of `a_log` and `dt_bias`."""
    grid, tiles = _plan(gates)
    d_gates, sums = torch.empty_like(gates), dg.new_empty((grid, gates.shape[1]))
    launch(delta_gates_backward, (grid,), gates, a_log, dt_bias, dg, d_beta, d_gates, sums, gates.shape[0], **tiles)
    return d_gates, sums
