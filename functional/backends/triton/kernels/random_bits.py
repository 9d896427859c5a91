"""The counter-based randomness of `numerics.py`, bit for bit, and the dropout kernel that uses it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....core.numerics import MIX_FIRST, MIX_SECOND
from ....ops.dropout import RESOLUTION
from ..launch import launch, power_of_two
from ..tiling import TILE, comparable, programs, wide

FIRST, SECOND, LOW_BITS = tl.constexpr(MIX_FIRST), tl.constexpr(MIX_SECOND), tl.constexpr(RESOLUTION - 1)


@triton.jit
def scramble(counter):
    x = (counter ^ ((counter >> 16) & 0xFFFF)) * FIRST
    x = (x ^ ((x >> 15) & 0x1FFFF)) * SECOND
    return x ^ ((x >> 16) & 0xFFFF)


@triton.jit(do_not_specialize=["count", "key", "first_row", "threshold"])
def dropout_rows(
    X, Y, count, key, first_row, threshold, gain,
    D: tl.constexpr, BLOCK: tl.constexpr, LOAD_KEY: tl.constexpr, LOAD_FIRST_ROW: tl.constexpr,
):  # fmt: skip
    if LOAD_KEY:  # a graph cannot change a kernel's arguments, but it can change what they point to
        key = tl.load(key)
    if LOAD_FIRST_ROW:
        first_row = tl.load(first_row)
    for row in range(tl.program_id(0), count, tl.num_programs(0)):
        row_key = scramble(tl.cast(first_row + row, tl.int32) ^ key)
        for start in range(0, D, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            x = tl.load(X + wide(row) * D + cols, mask=cols < D, other=0.0).to(tl.float32)
            y = tl.where(comparable(scramble(row_key + cols) & LOW_BITS) >= comparable(threshold), x * gain, 0.0)
            tl.store(Y + wide(row) * D + cols, y.to(Y.dtype.element_ty), mask=cols < D)


def dropout(x: Tensor, rate: float, key: int | Tensor, first_row: int | Tensor) -> Tensor:
    x, count, width = x.contiguous(), x.shape[:-1].numel(), x.shape[-1]
    y = torch.empty_like(x)
    launch(
        dropout_rows, (programs(count, 1),),
        x, y, count, key, first_row, round(rate * RESOLUTION), 1 / (1 - rate),
        D=width, BLOCK=min(power_of_two(width), TILE // 4),
        LOAD_KEY=isinstance(key, Tensor), LOAD_FIRST_ROW=isinstance(first_row, Tensor),
    )  # fmt: skip
    return y
