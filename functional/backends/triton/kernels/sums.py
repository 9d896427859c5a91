"""The last pass over a float32 gradient: add up its partial sums, or scale it, and round it to the leaf's dtype."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import ceil_div, launch, power_of_two
from ..tiling import TILE, programs, wide


@triton.jit
def sum_block(X, Y, count, block, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Add up the `count` rows of one block of columns."""
    rows, cols = tl.arange(0, ROWS)[:, None], block * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, count, ROWS):
        live = (rows < count - start) & (cols[None, :] < WIDTH)
        total += tl.load(X + wide(start) * WIDTH + (rows * WIDTH + cols[None, :]), mask=live, other=0.0)
    tl.store(Y + cols, tl.sum(total, 0).to(Y.dtype.element_ty), mask=cols < WIDTH)


@triton.jit(do_not_specialize=["count"])
def column_sums(X, Y, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    sum_block(X, Y, count, tl.program_id(0), WIDTH, ROWS, BLOCK)


@triton.jit(do_not_specialize=["count"])
def scale_rows(X, Factor, Y, count, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    factor, size = tl.load(Factor).to(tl.float32), wide(count) * WIDTH
    for block in range(tl.program_id(0), tl.cdiv(size, BLOCK).to(tl.int32), tl.num_programs(0)):
        at = wide(block) * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(X + at, mask=at < size, other=0.0).to(tl.float32)
        tl.store(Y + at, (x * factor).to(Y.dtype.element_ty), mask=at < size)


def summing_tile(width: int) -> tuple[int, int]:
    """The ROWS and BLOCK of `sum_block`. A narrow block keeps all multiprocessors busy."""
    block = min(256, max(8, power_of_two(width) // 512))
    return TILE // block, block


def sum_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.sum(0)` as `dtype`, for a contiguous float32 [n, width]."""
    count, width = x.shape
    y, (rows, block) = x.new_empty(width, dtype=dtype), summing_tile(width)
    launch(column_sums, (ceil_div(width, block),), x, y, count, WIDTH=width, ROWS=rows, BLOCK=block)
    return y


def scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """`x * factor` as `dtype`, for a contiguous [n, width] and a scalar on the device."""
    y, block = x.new_empty(x.shape, dtype=dtype), TILE // 2
    launch(scale_rows, (programs(x.numel(), block),), x.contiguous(), factor, y, len(x), WIDTH=x.shape[1], BLOCK=block)
    return y
