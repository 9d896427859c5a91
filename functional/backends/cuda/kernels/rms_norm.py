"""RMSNorm, with the addition to the residual stream before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton.launch import launch, power_of_two
from ...triton.tiling import SUMMING_PROGRAMS, programs, rows_per_tile, wide
from .dependent_launch import admit_next, await_previous, overlapped, prefetch


@triton.jit(do_not_specialize=["count"])
def rms_norm_forward(
    X, Update, Weight, Stream, Y, count, eps, offset,
    D: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    cols = tl.arange(0, BLOCK)
    prefetch(Weight + tl.minimum(tl.arange(0, (BLOCK + 31) // 32) * 32, D - 1), OVERLAP)
    await_previous(OVERLAP)
    admit_next(OVERLAP)
    weight = tl.load(Weight + cols, mask=cols < D, other=0.0).to(tl.float32) + offset
    for start in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = tl.arange(0, ROWS)
        at = wide(start) * D + (rows[:, None] * D + cols[None, :])
        live = (rows[:, None] < count - start) & (cols[None, :] < D)
        x = tl.load(X + at, mask=live, other=0.0).to(tl.float32)
        if ADD:
            stream = (x + tl.load(Update + at, mask=live, other=0.0).to(tl.float32)).to(Stream.dtype.element_ty)
            tl.store(Stream + at, stream, mask=live)
            x = stream.to(tl.float32)
        inverse = tl.rsqrt(tl.sum(x * x, 1) / D + eps)
        tl.store(Y + at, (x * inverse[:, None] * weight[None, :]).to(Y.dtype.element_ty), mask=live)


@triton.jit(do_not_specialize=["count"])
def rms_norm_backward(
    X, Weight, DY, DStream, DX, DWeight, count, eps, offset,
    D: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    cols = tl.arange(0, BLOCK)
    weight = tl.load(Weight + cols, mask=cols < D, other=0.0).to(tl.float32) + offset
    d_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = tl.arange(0, ROWS)
        at = wide(start) * D + (rows[:, None] * D + cols[None, :])
        live = (rows[:, None] < count - start) & (cols[None, :] < D)
        x = tl.load(X + at, mask=live, other=0.0).to(tl.float32)
        dy = tl.load(DY + at, mask=live, other=0.0).to(tl.float32)
        if ADD:
            d_stream = tl.load(DStream + at, mask=live, other=0.0)
        inverse = tl.rsqrt(tl.sum(x * x, 1) / D + eps)[:, None]
        unit = x * inverse
        d_weight += dy * unit
        d_unit = dy * weight[None, :]
        dx = (d_unit - unit * (tl.sum(d_unit * unit, 1) / D)[:, None]) * inverse
        if ADD:
            dx += d_stream.to(tl.float32)
        tl.store(DX + at, dx.to(DX.dtype.element_ty), mask=live)
    tl.store(DWeight + tl.program_id(0) * D + cols, tl.sum(d_weight, 0), mask=cols < D)


def _tiles(width: int) -> dict[str, int]:
    return {"D": width, "ROWS": rows_per_tile(width), "BLOCK": power_of_two(width), "num_warps": 8}


def forward(
    x: Tensor, update: Tensor | None, weight: Tensor, eps: float, offset: float, decoding: bool
) -> tuple[Tensor, Tensor]:
    """The new stream and its norm, for contiguous [..., D]. Only decoding's kernels are short enough to overlap."""
    count, tiles = x.shape[:-1].numel(), _tiles(x.shape[-1])
    stream, y = x if update is None else torch.empty_like(x), torch.empty_like(x)
    launch(
        rms_norm_forward, (programs(count, tiles["ROWS"]),),
        x, x if update is None else update, weight, stream, y, count, float(eps), float(offset),
        ADD=update is not None, **tiles, **overlapped(x.device, decoding),
    )  # fmt: skip
    return stream, y


def backward(
    stream: Tensor, weight: Tensor, dy: Tensor, d_stream: Tensor | None, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    """The stream's whole gradient, and partial sums [programs, D] of the weight's."""
    count, tiles = stream.shape[:-1].numel(), _tiles(stream.shape[-1])
    grid = programs(count, tiles["ROWS"], SUMMING_PROGRAMS)
    dx, d_weight = torch.empty_like(stream), stream.new_empty((grid, stream.shape[-1]), dtype=torch.float32)
    launch(
        rms_norm_backward, (grid,),
        stream, weight, dy, dy if d_stream is None else d_stream, dx, d_weight, count, float(eps), float(offset),
        ADD=d_stream is not None, **tiles,
    )  # fmt: skip
    return dx, d_weight
