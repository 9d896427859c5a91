"""How the row-wise kernels cut up their work."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...ops import norms
from .launch import ASCEND, INTERPRETED, ceil_div, power_of_two

# Elements in one tile. Ascend holds several float32 copies of a tile, twice over, in 192 KiB.
TILE = 1024 if ASCEND else 4096
MOST_PROGRAMS = 65535 if ASCEND else 2**31 - 1
# A kernel that sums a weight's gradient keeps one partial sum for each program, so it launches few.
SUMMING_PROGRAMS = 48 if ASCEND else 528
ALIGNMENT = 16  # the unit of TMA, in bytes
ON_ASCEND = tl.constexpr(ASCEND)
NATIVE_CUDA = tl.constexpr(not (ASCEND or INTERPRETED))
L2_EPS = tl.constexpr(norms.L2_EPS)


@cache
def multiprocessors(device: torch.device) -> int:
    """Meta tensors stand in for an H100. Triton's interpreter gets few, so that each program takes several tiles."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return 132 if device.type == "meta" else 3


def whole_units(count: int, dtype: torch.dtype) -> bool:
    """Whether TMA can step over `count` values."""
    return count * dtype.itemsize % ALIGNMENT == 0


def rows_per_tile(width: int, tile: int = TILE) -> int:
    return max(1, tile // power_of_two(width))


def programs(rows: int, per_tile: int, most: int = MOST_PROGRAMS) -> int:
    """How many programs share `rows`. Each loops over its tiles, so any number is right."""
    return min(ceil_div(rows, per_tile), most)


def summing_spans(count: int, per_tile: int, most: int) -> tuple[int, int]:
    """Cut `count` rows into at most `most` spans of four or more whole tiles. Returns their length and their number."""
    span = per_tile * max(4, ceil_div(count, per_tile * max(1, most)))
    return span, ceil_div(count, span)


def by_token(x: Tensor, inner_dims: int = 1) -> Tensor:
    """`x` with its leading axes joined, and neighbours on the last axis. A slice of a wider tensor is not copied."""
    if (leading := x.ndim - inner_dims) != 1:
        x = x.flatten(0, leading - 1) if leading else x[None]
    return x if x.stride(-1) == 1 else x.contiguous()


@triton.jit
def wide(index):
    """An index as int64, before it is multiplied by a stride: long sequences pass 2 ** 31 elements."""
    return tl.cast(index, tl.int64)


@triton.jit
def comparable(index):
    """An integer below 2 ** 24, as the type that compares fastest: Ascend compares integers one at a time."""
    if ON_ASCEND:
        index = tl.cast(index, tl.float32)
    return index


@triton.jit
def sigmoid(x):
    """On CUDA, two approximate instructions good to 1e-7; the exact division would take a dozen."""
    if NATIVE_CUDA:
        return tl.inline_asm_elementwise(
            "{ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;}",
            "=f,f", [x * -1.4426950408889634], tl.float32, True, 1,
        )  # fmt: skip
    else:
        return 1.0 / (1.0 + tl.exp(-x))  # triton-ascend would confuse `tl.sigmoid` with this function


@triton.jit
def silu_slope(x, gate):
    """The derivative of SiLU at `x`, given `gate = sigmoid(x)`."""
    return gate * (1.0 + x * (1.0 - gate))
