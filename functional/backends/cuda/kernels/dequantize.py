"""Expand block-scaled E4M3 weights. The codes are moved into float16's fields, so the chip needs no FP8 support."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....ops.fp8 import BLOCK
from ...triton.launch import ceil_div, launch
from ...triton.tiling import MOST_PROGRAMS, programs, rows_per_tile, wide


@triton.jit
def dequantize_blocks(Codes, Scale, Y, count, D: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    BLOCKS: tl.constexpr = (D + BLOCK - 1) // BLOCK
    block = tl.program_id(0) % BLOCKS
    rows, cols = tl.arange(0, ROWS)[:, None], block * BLOCK + tl.arange(0, BLOCK)[None, :]
    for start in range(tl.program_id(0) // BLOCKS * ROWS, count, tl.num_programs(0) // BLOCKS * ROWS):
        at, live = wide(start) * D + (rows * D + cols), (rows < count - start) & (cols < D)
        code = tl.load(Codes + at, mask=live, other=0).to(tl.int16)
        value = ((code << 7) & -0x4080).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
        value = tl.where((code & 0x7F) == 0x7F, float("nan"), value)
        scale = tl.load(Scale + wide(start) * BLOCKS + block + rows * BLOCKS, mask=rows < count - start, other=0.0)
        tl.store(Y + at, (value * scale.to(tl.float32)).to(Y.dtype.element_ty), mask=live)


def dequantize(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    y, count, width = weight.new_empty(weight.shape, dtype=dtype), weight.shape[:-1].numel(), weight.shape[-1]
    rows, blocks = rows_per_tile(BLOCK), ceil_div(width, BLOCK)
    launch(
        dequantize_blocks, (blocks * programs(count, rows, MOST_PROGRAMS // blocks),),
        weight.view(torch.int8).contiguous(), scale.contiguous(), y, count, D=width, ROWS=rows, BLOCK=BLOCK,
    )  # fmt: skip
    return y
