"""`x @ weight.T` for few rows, at the speed at which the weight can be read: 16-bit, float32 or block-scaled FP8.

A program owns a few output columns, so that even a narrow projection fills the device and no sum crosses programs.
Each of its warps multiplies another block of 128 inputs, which is also the width of an FP8 scale.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..ops.fp8 import BLOCK
from .dependent_launch import admit_next, await_previous, overlapped
from .launch import ceil_div, launch, power_of_two


class Tiles(NamedTuple):
    rows: int
    columns: int
    blocks: int
    stages: int
    prefetch: int = 0
    early: bool = False
    bits: bool = True


def tiles_for(rows: int, outputs: int, dtype: torch.dtype, fp8: bool) -> Tiles:
    if dtype == torch.float32:
        return Tiles(16, 16, 2, 2)
    if rows <= 16:
        return Tiles(8 if rows <= 8 else 16, 16, 4, 3)
    return Tiles(32, 32, 4, 3)


@triton.jit
def _to_float16(values):
    """The bytes of E4M3 values to 1/256 of them in float16, by moving bits, so the device needs no FP8 support."""
    return ((values.to(tl.int16) << 7) & -0x4080).to(tl.float16, bitcast=True)


@triton.jit
def _to_bfloat16(values):
    """To their true values in bfloat16, four at a time. Hopper's conversions cannot keep up with its memory."""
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


@triton.jit(do_not_specialize=["rows"])
def _streamed_matmul(
    x, weight, scale, counts, out, rows, outputs, width,
    EXPERTS: tl.constexpr, EXPERT_TILE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr, STAGES: tl.constexpr, BLOCK: tl.constexpr,
    PREFETCH: tl.constexpr, EARLY: tl.constexpr, BITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    first_column = tl.program_id(0) * COLUMNS
    first_line = tl.cast(first_column, tl.int64)
    if OVERLAP and PREFETCH > 0:
        sector = tl.minimum(tl.arange(0, PREFETCH) * (1024 // weight.dtype.element_ty.primitive_bitwidth), width - 1)
        line = tl.minimum(first_line + tl.arange(0, COLUMNS), outputs - 1)
        soon = weight + line[:, None] * width + sector[None, :]
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [soon], tl.int32, False, 1)
    await_previous(OVERLAP)
    if EARLY:
        admit_next(OVERLAP)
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
            own = block[:, None] + start // BLOCK
            scales = scale + first_line * scale_width + column[None, :] * scale_width + own
            factor = tl.load(scales, is_column[None, :] & (own < scale_width), 0.0).to(tl.float32)
            wide = _to_bfloat16(w) if BITS else (_to_float16(w) * 256.0).to(a.dtype)
            total += tl.dot(wide, a, input_precision="ieee") * factor[:, :, None]
    if not EARLY:
        admit_next(OVERLAP)
    target = out + row[None, :] * outputs + first_column + column[:, None]
    tl.store(target, tl.sum(total, 0).to(out.dtype.element_ty), is_column[:, None] & is_row[None, :])


def streamed_matmul(x: Tensor, weight: Tensor, scale: Tensor | None = None, counts: Tensor | None = None) -> Tensor:
    """[..., in] -> [..., out]. With `counts`, `weight` is [E, out, in], and expert e has the next `counts[e]` rows."""
    (outputs, inputs), rows = weight.shape[-2:], x.shape[:-1].numel()
    experts = 0 if counts is None else len(counts)
    tiles = tiles_for(ceil_div(rows, max(experts, 1)), outputs, x.dtype, scale is not None)
    out, options = x.new_empty(*x.shape[:-1], outputs), overlapped(x.device)
    if scale is not None:
        weight, scale = weight.view(torch.int8), scale.contiguous()
    launch(
        _streamed_matmul,
        (ceil_div(outputs, tiles.columns), rows if experts else ceil_div(rows, tiles.rows)),
        x.contiguous(), weight.contiguous(), scale, counts, out, rows, outputs, inputs,
        EXPERTS=experts, EXPERT_TILE=power_of_two(experts),
        ROWS=tiles.rows, COLUMNS=tiles.columns, BLOCKS=tiles.blocks, STAGES=tiles.stages, BLOCK=BLOCK,
        PREFETCH=0 if experts else tiles.prefetch, EARLY=tiles.early,
        BITS=tiles.bits and options["OVERLAP"] and x.dtype == torch.bfloat16,
        num_warps=tiles.blocks, **options,
    )  # fmt: skip
    return out
