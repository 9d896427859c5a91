"""`x @ weight.T` on Hopper for dozens or hundreds of rows, as in a round of many requests: bfloat16 or FP8 weights.

The product is over in microseconds, so all its programs should run at once, and start before the previous kernel ends.
A projection with few outputs has too few tiles to fill the GPU, so its inputs are split among programs too.

Widening FP8 weights would take longer than multiplying them. So `x` is narrowed instead, into two FP8 terms whose sum
keeps bfloat16's eight significant bits. Two FP8 products take as long as one in bfloat16.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....ops import fp8
from ....ops.fp8 import BLOCK
from ...triton.gpus import gpu_of
from ...triton.launch import ceil_div, launch
from ...triton.tiling import multiprocessors, whole_units, wide
from . import float8, hopper_matmul
from .dependent_launch import admit_next, await_previous, overlapped, prefetch

COLUMNS, SUMMED = 64, 1024  # of a program that multiplies, and of one that adds
MOST_SPLITS, LEAST_STEPS = 8, 4
MOST_RESIDENT, LEAST_STAGES, MOST_STAGES = 3, 3, 6  # programs on a multiprocessor, and tiles that each loads ahead
RESERVED = 2048  # bytes of a program's shared memory that hold no tile
# A smaller weight does not repay the launches of the cast and the sum. With more rows, dequantising for cuBLAS wins.
LEAST_WEIGHTS, MOST_FP8_ROWS = 1 << 23, 256


class Tiles(NamedTuple):
    rows: int
    splits: int
    stages: int
    all_at_once: bool


def tiles_for(x: Tensor, weight: Tensor, terms: int) -> Tiles:
    """Timed at the 4B's shapes. `x` is [N, in], and is read as so many FP8 `terms`, or for 0 as it is."""
    (count, inputs), room = x.shape, multiprocessors(x.device)
    rows = 32 if count <= 32 else 128 if count > 64 and terms == 1 else 64
    tiles = ceil_div(count, rows) * ceil_div(len(weight), COLUMNS)
    # FP8's programs pause to scale each block, so two on a multiprocessor gain where one would leave half of them idle.
    wanted = room // tiles if 2 * tiles <= room or not terms else 2 * room // tiles
    splits = max(min(wanted, MOST_SPLITS, inputs // (LEAST_STEPS * BLOCK)), 1)
    resident = ceil_div(tiles * splits, room)
    stage = BLOCK * (rows * (terms or x.itemsize) + COLUMNS * weight.itemsize)
    stages = (gpu_of(x.device).shared_memory // min(resident, MOST_RESIDENT) - RESERVED) // stage
    all_at_once = resident <= (MOST_RESIDENT if count <= rows else 1) and stages >= LEAST_STAGES
    return Tiles(rows, splits, min(stages, MOST_STAGES), all_at_once)


def suits(x: Tensor, weight: Tensor) -> bool:
    return x.dtype in hopper_matmul.dtypes_served(x.device) and len(x) > 0 and whole_units(x.shape[1], weight.dtype)


def gains(x: Tensor, weight: Tensor) -> bool:
    """Whether this is the fastest way to the product, given more rows than a streamed matmul serves best."""
    if not suits(x, weight) or weight.numel() < LEAST_WEIGHTS:
        return False
    if weight.dtype == fp8.DTYPE:
        return len(x) <= MOST_FP8_ROWS
    return weight.dtype == x.dtype and tiles_for(x, weight, 0).all_at_once


@triton.jit(do_not_specialize=["count"])
def split_product(
    Out, X, Weight, WeightStart, BlockScales, RowScales, count, outputs, inputs,
    TERMS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """`Out` is [splits, count, outputs]. The second term of `X` lies `count` rows after its first."""
    row, column, split = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS, tl.program_id(2)
    blocks = tl.cdiv(inputs, BLOCK)
    first, end = split * blocks // tl.num_programs(2), (split + 1) * blocks // tl.num_programs(2)
    rows, columns = row + tl.arange(0, ROWS), column + tl.arange(0, COLUMNS)
    lines = wide(tl.minimum(columns, outputs - 1))
    ahead = first * BLOCK + tl.arange(0, 4) * (1024 // WeightStart.dtype.element_ty.primitive_bitwidth)
    prefetch(WeightStart + lines[:, None] * inputs + tl.minimum(ahead, inputs - 1)[None, :], OVERLAP)
    if TERMS:
        scales = BlockScales + lines * blocks
        prefetch(scales + first, OVERLAP)
    await_previous(OVERLAP)
    admit_next(OVERLAP)

    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    if TERMS:
        following = tl.load(scales + first)
    for block in tl.range(first, end, num_stages=STAGES):
        weight, x = Weight.load([column, block * BLOCK]), X.load([row, block * BLOCK]).T
        if TERMS:
            scale, following = following, tl.load(scales + tl.minimum(block + 1, end - 1))
            product = tl.dot(weight, x)
            if TERMS == 2:
                product = tl.dot(weight, X.load([count + row, block * BLOCK]).T, product)
            total += product * scale.to(tl.float32)[:, None]
        else:
            total = tl.dot(weight, x, total)
    if TERMS:
        total *= tl.load(RowScales + rows, rows < count, 0.0)[None, :]
    target = Out + wide(split * count + rows)[None, :] * outputs + columns[:, None]
    tl.store(target, total.to(Out.dtype.element_ty), (columns < outputs)[:, None] & (rows < count)[None, :])


@triton.jit(do_not_specialize=["splits"])
def add_splits(Parts, Out, size, splits, SUMMED: tl.constexpr, MOST_SPLITS: tl.constexpr, OVERLAP: tl.constexpr):
    await_previous(OVERLAP)
    admit_next(OVERLAP)
    at, total = tl.program_id(0) * SUMMED + tl.arange(0, SUMMED), tl.zeros((SUMMED,), tl.float32)
    for split in tl.static_range(MOST_SPLITS):
        total += tl.load(Parts + split * size + at, (at < size) & (split < splits), 0.0)
    tl.store(Out + at, total.to(Out.dtype.element_ty), at < size)


def split_matmul(x: Tensor, weight: Tensor, scale: Tensor | None = None, *, rounded: bool = False) -> Tensor:
    """[N, in] -> [N, out]. With an FP8 weight and its `scale`, `rounded` reads only the first term of `x`."""
    (count, inputs), outputs = x.shape, len(weight)
    terms = 0 if scale is None else 1 if rounded else 2
    tiles, out = tiles_for(x, weight, terms), x.new_empty(count, outputs)
    parts = x.new_empty(tiles.splits, count, outputs, dtype=torch.float32) if tiles.splits > 1 else out
    spare = -count % tiles.rows  # TMA is slow to load a tile that reaches beyond its matrix
    read, row_scales = float8.cast_rows(x, terms=terms, overlap=True, spare=spare) if terms else (x, None)
    weight, early = hopper_matmul.aligned(weight), overlapped(x.device)
    launch(
        split_product, (ceil_div(count, tiles.rows), ceil_div(outputs, COLUMNS), tiles.splits),
        parts, hopper_matmul.tiled(read, tiles.rows, BLOCK), hopper_matmul.tiled(weight, COLUMNS, BLOCK), weight,
        None if scale is None else scale.contiguous(), row_scales, count, outputs, inputs,
        TERMS=terms, ROWS=tiles.rows, COLUMNS=COLUMNS, BLOCK=BLOCK, STAGES=tiles.stages, num_warps=4, **early,
    )  # fmt: skip
    if tiles.splits > 1:
        launch(
            add_splits, (ceil_div(out.numel(), SUMMED),), parts, out, out.numel(), tiles.splits,
            SUMMED=SUMMED, MOST_SPLITS=MOST_SPLITS, num_warps=4, **early,
        )  # fmt: skip
    return out
