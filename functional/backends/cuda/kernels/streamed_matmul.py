"""`x @ weight.T` for few rows, at the speed at which the weight can be read: 16-bit, float32 or block-scaled FP8.

A program owns a few output columns, so that even a narrow projection fills the device and no sum crosses programs.
Each of its warps multiplies another block of 128 inputs, which is also the width of an FP8 scale.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....ops.fp8 import BLOCK
from ...triton.launch import ceil_div, launch, power_of_two
from .dependent_launch import admit_next, await_previous, overlapped, prefetch, takes_hopper_ptx

NARROW = 256  # outputs


class Tiles(NamedTuple):
    rows: int
    columns: int
    blocks: int  # 0 for the kernel that takes one block at a time, with all its warps
    stages: int
    ahead: int = 8  # lines of 128 bytes of each weight row that are fetched while the previous kernel ends


def tiles_for(rows: int, outputs: int, dtype: torch.dtype, fp8: bool) -> Tiles:
    """Timed on an H100 at the 4B's shapes. A wide projection has programs enough, so each can be smaller."""
    if dtype == torch.float32:
        return Tiles(16, 16, 2, 2)
    if outputs <= NARROW and not fp8:
        return Tiles(8, 16, 4, 3)
    if outputs <= 8192:
        return Tiles(8, 16, 4, 4 if fp8 else 3) if rows <= 8 else Tiles(16 if rows <= 16 else 32, 32, 4, 3)
    if rows <= 8:
        return Tiles(8, 16, 2, 3 if outputs > 16384 else 4, ahead=2) if fp8 else Tiles(8, 16, 1, 4, ahead=4)
    if fp8 and rows > 32:
        return Tiles(64 if rows <= 64 else 128, 64, 0, 4 if rows <= 64 else 3)
    return Tiles(16 if rows <= 16 else 32, 32, 2, 4)


def expert_tiles(rows: int, experts: int, inputs: int, outputs: int, dtype: torch.dtype, fp8: bool) -> Tiles:
    """Timed at the 35B-A3B's shapes. Every program must find its rows first, so FP8's are made as wide as fit."""
    if dtype == torch.float32 or not fp8:
        return tiles_for(min(ceil_div(rows, experts), 16), outputs, dtype, fp8)
    if rows > 8 * experts:
        return Tiles(64, 64, 0, 3)
    return Tiles(8, 32, 4, 3) if inputs > 512 else Tiles(8, 64, 2, 3)


@triton.jit
def _to_bfloat16(values):
    """Move the bits, and multiply by 2^120, four at a time: Hopper's conversions cannot keep up with its memory."""
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 a, b, s, k;
        mov.b32 k, 0x7B807B80;
        prmt.b32 a, $2, 0, 0x9180;
        prmt.b32 b, $2, 0, 0xB3A2;
        shl.b32 a, a, 4;
        shl.b32 b, b, 4;
        and.b32 a, a, 0x87F087F0;
        and.b32 b, b, 0x87F087F0;
        mul.bf16x2 $0, a, k;
        mul.bf16x2 $1, b, k;
        }""",
        "=r,=r,r",
        [values],
        tl.bfloat16,
        True,
        4,
    )


@triton.jit
def _widen(values, DTYPE: tl.constexpr, BITS: tl.constexpr):
    """E4M3 values from their bytes. The device needs no FP8 support: shifted, they are 1/256 of a float16."""
    if BITS:
        return _to_bfloat16(values)
    else:
        return (((values.to(tl.int16) << 7) & -0x4080).to(tl.float16, bitcast=True) * 256.0).to(DTYPE)


@triton.jit
def _begin(weight, first_column, outputs, width, COLUMNS: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr):
    if AHEAD > 0:
        inner = tl.minimum(tl.arange(0, AHEAD) * (1024 // weight.dtype.element_ty.primitive_bitwidth), width - 1)
        line = tl.minimum(first_column + tl.arange(0, COLUMNS), outputs - 1).to(tl.int64)
        prefetch(weight + line[:, None] * width + inner[None, :], OVERLAP)
    await_previous(OVERLAP)
    admit_next(OVERLAP)


@triton.jit
def _tile_of_expert(counts, tile, EXPERTS: tl.constexpr, EXPERT_TILE: tl.constexpr, ROWS: tl.constexpr):
    """A tile's expert, its first row, and where that expert's rows end. Beyond the last tile, there is no expert."""
    experts = tl.arange(0, EXPERT_TILE)
    sizes = tl.load(counts + experts, experts < EXPERTS, 0).to(tl.int32)
    tiles = tl.cdiv(sizes, ROWS)
    ends = tl.cumsum(tiles, 0)
    expert = tl.sum((ends <= tile).to(tl.int32))
    first_row = tile * ROWS + tl.sum(tl.where(ends <= tile, sizes - tiles * ROWS, 0))
    return expert, first_row, tl.sum(tl.where(ends - tiles <= tile, sizes, 0))


@triton.jit(do_not_specialize=["rows"])
def _streamed_matmul(
    x, weight, scale, counts, out, rows, outputs, width,
    EXPERTS: tl.constexpr, EXPERT_TILE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr, STAGES: tl.constexpr, BLOCK: tl.constexpr,
    AHEAD: tl.constexpr, BITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    first_column = tl.program_id(0) * COLUMNS
    first_line = tl.cast(first_column, tl.int64)
    _begin(weight, first_column, outputs, width, COLUMNS, AHEAD, OVERLAP)
    if EXPERTS > 0:
        expert, first_row, end = _tile_of_expert(counts, tl.program_id(1), EXPERTS, EXPERT_TILE, ROWS)
        if expert >= EXPERTS:
            return
        first_line += tl.cast(expert, tl.int64) * outputs
    else:
        first_row, end = tl.program_id(1) * ROWS, rows

    scale_width = tl.cdiv(width, BLOCK)
    row, column, block = first_row + tl.arange(0, ROWS), tl.arange(0, COLUMNS), tl.arange(0, BLOCKS)
    inner = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    weights = weight + first_line * width + column[None, :, None] * width + inner[:, None, :]
    inputs = x + row[None, None, :] * width + inner[:, :, None]
    is_row, is_column = row < end, column < outputs - first_column
    total = tl.zeros((BLOCKS, COLUMNS, ROWS), tl.float32)
    for start in tl.range(0, width, BLOCKS * BLOCK, num_stages=STAGES):
        is_inner = inner < width - start
        w = tl.load(weights + start, is_column[None, :, None] & is_inner[:, None, :], 0)
        a = tl.load(inputs + start, is_row[None, None, :] & is_inner[:, :, None], 0.0)
        if scale is None:
            total = tl.dot(w, a, total, input_precision="ieee")
        else:
            scale_column = block[:, None] + start // BLOCK
            scales = scale + first_line * scale_width + column[None, :] * scale_width + scale_column
            factor = tl.load(scales, is_column[None, :] & (scale_column < scale_width), 0.0).to(tl.float32)
            total += tl.dot(_widen(w, a.dtype, BITS), a, input_precision="ieee") * factor[:, :, None]
    target = out + row[None, :] * outputs + first_column + column[:, None]
    tl.store(target, tl.sum(total, 0).to(out.dtype.element_ty), is_column[:, None] & is_row[None, :])


@triton.jit(do_not_specialize=["rows"])
def _tiled_fp8_matmul(
    x, weight, scale, counts, out, rows, outputs, width,
    EXPERTS: tl.constexpr, EXPERT_TILE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr, BLOCK: tl.constexpr,
    AHEAD: tl.constexpr, BITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """For dozens of rows, where arithmetic begins to count. Programs that share a weight tile are neighbours."""
    if EXPERTS > 0:
        tile, first_column = tl.program_id(1), tl.program_id(0) * COLUMNS
    else:
        tile, first_column = tl.program_id(0), tl.program_id(1) * COLUMNS
    _begin(weight, first_column, outputs, width, COLUMNS, AHEAD, OVERLAP)
    column = first_column + tl.arange(0, COLUMNS)
    inner, line, is_column = tl.arange(0, BLOCK), column.to(tl.int64), column < outputs
    if EXPERTS > 0:
        expert, first_row, end = _tile_of_expert(counts, tile, EXPERTS, EXPERT_TILE, ROWS)
        if expert >= EXPERTS:
            return
        line += tl.cast(expert, tl.int64) * outputs
    else:
        first_row, end = tile * ROWS, rows
    row = first_row + tl.arange(0, ROWS)
    is_row, row = row < end, row.to(tl.int64)
    weights, inputs = weight + line[:, None] * width + inner[None, :], x + row[None, :] * width + inner[:, None]
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for start in tl.range(0, width, BLOCK, num_stages=STAGES):
        is_inner = inner < width - start
        w = tl.load(weights + start, is_column[:, None] & is_inner[None, :], 0)
        a = tl.load(inputs + start, is_row[None, :] & is_inner[:, None], 0.0)
        factor = tl.load(scale + line * tl.cdiv(width, BLOCK) + start // BLOCK, is_column, 0.0).to(tl.float32)
        total += tl.dot(_widen(w, a.dtype, BITS), a) * factor[:, None]
    target = out + row[None, :] * outputs + column[:, None]
    tl.store(target, total.to(out.dtype.element_ty), is_column[:, None] & is_row[None, :])


def streamed_matmul(x: Tensor, weight: Tensor, scale: Tensor | None = None, counts: Tensor | None = None) -> Tensor:
    """[..., in] -> [..., out]. With `counts`, `weight` is [E, out, in], and expert e has the next `counts[e]` rows."""
    (outputs, inputs), rows = weight.shape[-2:], x.shape[:-1].numel()
    experts = 0 if counts is None else len(counts)
    kind = x.dtype, scale is not None
    tiles = expert_tiles(rows, experts, inputs, outputs, *kind) if experts else tiles_for(rows, outputs, *kind)
    x, weight, out = x.contiguous(), weight.contiguous(), x.new_empty(*x.shape[:-1], outputs)
    if scale is not None:
        weight, scale = weight.view(torch.int8), scale.contiguous()
    column_tiles = ceil_div(outputs, tiles.columns)
    row_tiles = min(rows // tiles.rows + experts, rows) if experts else ceil_div(rows, tiles.rows)
    shared = {
        "ROWS": tiles.rows, "COLUMNS": tiles.columns, "STAGES": tiles.stages, "BLOCK": BLOCK,
        "EXPERTS": experts, "EXPERT_TILE": power_of_two(experts),
        "AHEAD": 0 if experts else tiles.ahead, "BITS": takes_hopper_ptx(x.device) and x.dtype == torch.bfloat16,
        "num_warps": tiles.blocks or 4, **overlapped(x.device),
    }  # fmt: skip
    arguments = x, weight, scale, counts, out, rows, outputs, inputs
    if tiles.blocks:
        launch(_streamed_matmul, (column_tiles, row_tiles), *arguments, BLOCKS=tiles.blocks, **shared)
    else:
        launch(
            _tiled_fp8_matmul, (column_tiles, row_tiles) if experts else (row_tiles, column_tiles), *arguments, **shared
        )
    return out
