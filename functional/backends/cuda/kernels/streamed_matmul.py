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
from .dependent_launch import admit_next, await_previous, is_hopper, overlapped, prefetch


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
    if outputs <= 8192:
        return Tiles(8, 16, 4, 4 if fp8 else 3) if rows <= 8 else Tiles(16 if rows <= 16 else 32, 32, 4, 3)
    if rows <= 8:
        return Tiles(8, 16, 2, 3 if outputs > 16384 else 4, ahead=2) if fp8 else Tiles(8, 16, 1, 4, ahead=4)
    return Tiles(128, 64, 0, 3) if fp8 and rows > 64 else Tiles(16 if rows <= 16 else 32, 32, 2, 4)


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
        # There is a program for each row. The one at the start of a tile of its expert's rows does the whole tile.
        first_row, experts = tl.program_id(1), tl.arange(0, EXPERT_TILE)
        sizes = tl.load(counts + experts, experts < EXPERTS, 0).to(tl.int32)
        before = tl.cumsum(sizes, 0) <= first_row
        expert, begin = tl.sum(before.to(tl.int32)), tl.sum(tl.where(before, sizes, 0))
        if (first_row - begin) % ROWS != 0:
            return
        end = begin + tl.sum(tl.where(experts == expert, sizes, 0))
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
    x, weight, scale, out, rows, outputs, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr, BLOCK: tl.constexpr,
    AHEAD: tl.constexpr, BITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """For dozens of rows, where arithmetic begins to count. Programs that share a weight tile are neighbours."""
    first_column = tl.program_id(1) * COLUMNS
    _begin(weight, first_column, outputs, width, COLUMNS, AHEAD, OVERLAP)
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
    inner, line, is_row, is_column = tl.arange(0, BLOCK), column.to(tl.int64), row < rows, column < outputs
    weights, inputs = weight + line[:, None] * width + inner[None, :], x + row[None, :] * width + inner[:, None]
    scales, total = scale + line * tl.cdiv(width, BLOCK), tl.zeros((COLUMNS, ROWS), tl.float32)
    for start in tl.range(0, width, BLOCK, num_stages=STAGES):
        is_inner = inner < width - start
        w = tl.load(weights + start, is_column[:, None] & is_inner[None, :], 0)
        a = tl.load(inputs + start, is_row[None, :] & is_inner[:, None], 0.0)
        factor = tl.load(scales + start // BLOCK, is_column, 0.0).to(tl.float32)
        total += tl.dot(_widen(w, a.dtype, BITS), a) * factor[:, None]
    target = out + row[None, :] * outputs + column[:, None]
    tl.store(target, total.to(out.dtype.element_ty), is_column[:, None] & is_row[None, :])


def streamed_matmul(x: Tensor, weight: Tensor, scale: Tensor | None = None, counts: Tensor | None = None) -> Tensor:
    """[..., in] -> [..., out]. With `counts`, `weight` is [E, out, in], and expert e has the next `counts[e]` rows."""
    (outputs, inputs), rows = weight.shape[-2:], x.shape[:-1].numel()
    experts = 0 if counts is None else len(counts)
    tiles = tiles_for(min(ceil_div(rows, experts), 16) if experts else rows, outputs, x.dtype, scale is not None)
    x, weight, out = x.contiguous(), weight.contiguous(), x.new_empty(*x.shape[:-1], outputs)
    if scale is not None:
        weight, scale = weight.view(torch.int8), scale.contiguous()
    column_tiles, row_tiles = ceil_div(outputs, tiles.columns), ceil_div(rows, tiles.rows)
    shared = {
        "ROWS": tiles.rows, "COLUMNS": tiles.columns, "STAGES": tiles.stages, "BLOCK": BLOCK,
        "AHEAD": 0 if experts else tiles.ahead, "BITS": is_hopper(x.device) and x.dtype == torch.bfloat16,
        "num_warps": tiles.blocks or tiles.columns // 16, **overlapped(x.device),
    }  # fmt: skip
    if tiles.blocks:
        launch(
            _streamed_matmul, (column_tiles, rows if experts else row_tiles),
            x, weight, scale, counts, out, rows, outputs, inputs,
            EXPERTS=experts, EXPERT_TILE=power_of_two(experts), BLOCKS=tiles.blocks, **shared,
        )  # fmt: skip
    else:
        launch(_tiled_fp8_matmul, (row_tiles, column_tiles), x, weight, scale, out, rows, outputs, inputs, **shared)
    return out
