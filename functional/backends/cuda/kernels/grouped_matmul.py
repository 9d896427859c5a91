"""The products of stacked experts, for the GPUs and dtypes that torch's grouped matmul serves only in a loop.

Expert e has the rows up to `ends[e]`. The grids depend on shapes alone, so the host never waits, and a graph can
hold every launch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....core.errors import InputError
from ...triton.launch import ceil_div, launch, power_of_two
from ...triton.tiling import wide

# A tile of the result, and the depth of one step along the summed axis. They fit 99 KiB of shared memory.
PRODUCT = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 64, "STAGES": 3, "num_warps": 4}
WEIGHT_GRAD = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 32, "STAGES": 4, "num_warps": 4}
FLOAT32 = {"ROWS": 64, "COLUMNS": 64, "DEPTH": 32, "STAGES": 2, "num_warps": 4}


@triton.jit
def _rows_of(Ends, expert, live):
    """Where the rows of `expert` start and end."""
    return tl.load(Ends + expert - 1, mask=live & (expert > 0), other=0), tl.load(Ends + expert, mask=live, other=0)


@triton.jit
def _inside(index, SIZE: tl.constexpr, TILE: tl.constexpr):
    """`index < SIZE`, which costs nothing where tiles divide the axis."""
    return (index < SIZE) | (SIZE % TILE == 0)


@triton.jit
def grouped_product(
    X, Weight, Ends, Out,
    EXPERTS: tl.constexpr, EXPERT_TILE: tl.constexpr, INNER: tl.constexpr, WIDTH: tl.constexpr,
    INNER_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One tile of `Out`. Each expert's rows start a new tile, and the programs beyond the last tile do nothing."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile, experts = tl.program_id(0) // ACROSS, tl.arange(0, EXPERT_TILE)
    starts, ends = _rows_of(Ends, experts, experts < EXPERTS)
    tiles = tl.cdiv(ends - starts, ROWS)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    start, end = _rows_of(Ends, expert, True)
    first = start + (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS

    rows, inner = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)
    columns = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_row, is_column = rows < end - first, _inside(columns, WIDTH, COLUMNS)
    X += wide(first) * INNER + (rows * INNER + inner[None, :])
    Weight += wide(expert) * (INNER * WIDTH) + (inner[:, None] * INNER_STRIDE + columns * COLUMN_STRIDE)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in tl.range(0, INNER, DEPTH, num_stages=STAGES):
        is_inner = _inside(done + inner, INNER, DEPTH)
        x = tl.load(X + done, mask=is_row & is_inner[None, :], other=0.0)
        weight = tl.load(Weight + done * INNER_STRIDE, mask=is_inner[:, None] & is_column, other=0.0)
        total = tl.dot(x, weight, total, input_precision=PRECISION)
    Out += wide(first) * WIDTH + (rows * WIDTH + columns)
    tl.store(Out, total.to(Out.dtype.element_ty), mask=is_row & is_column)


@triton.jit
def grouped_weight_grad(
    DY, X, Ends, Out, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One tile of one expert's gradient, summed over its tokens. An expert without tokens gets zeros."""
    ACROSS: tl.constexpr = (INPUTS + COLUMNS - 1) // COLUMNS
    expert, tokens = tl.program_id(1), tl.arange(0, DEPTH)
    start, end = _rows_of(Ends, expert, True)
    rows = tl.program_id(0) // ACROSS * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_row, is_column = _inside(rows, OUTPUTS, ROWS), _inside(columns, INPUTS, COLUMNS)
    dy_offsets, x_offsets = rows + tokens[None, :] * OUTPUTS, tokens[:, None] * INPUTS + columns
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in tl.range(start, end, DEPTH, num_stages=STAGES):
        is_token = tokens < end - first
        dy = tl.load(DY + wide(first) * OUTPUTS + dy_offsets, mask=is_row & is_token[None, :], other=0.0)
        x = tl.load(X + wide(first) * INPUTS + x_offsets, mask=is_token[:, None] & is_column, other=0.0)
        total = tl.dot(dy, x, total, input_precision=PRECISION)
    Out += wide(expert) * (OUTPUTS * INPUTS) + (rows * INPUTS + columns)
    tl.store(Out, total.to(Out.dtype.element_ty), mask=is_row & is_column)


def _tiles(tuned: dict[str, int], dtype: torch.dtype, **sizes: int) -> dict[str, int]:
    """`tuned`, narrowed to the `sizes` of small matrices such as LoRA's."""
    tiles = FLOAT32 if dtype == torch.float32 else tuned
    return tiles | {name: min(tiles[name], max(16, power_of_two(size))) for name, size in sizes.items()}


def _precision(dtype: torch.dtype) -> str:
    return "tf32x3" if dtype == torch.float32 else "tf32"  # three TF32 products keep float32's precision


def product(x: Tensor, weight: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    """Each expert's rows of `x` [M, inner] times its matrix of `weight` [E, inner, width], or [E, width, inner]."""
    (count, inner), experts, width = x.shape, len(weight), weight.shape[1 if transposed else 2]
    if (len(ends), inner, x.dtype) != (experts, weight.shape[2 if transposed else 1], weight.dtype):
        raise InputError(
            f"{x.dtype} rows of {inner} channels for {len(ends)} experts do not fit {weight.dtype} weights of shape "
            f"{tuple(weight.shape)}"
        )
    out, tiles = x.new_empty((count, width)), _tiles(PRODUCT, x.dtype, COLUMNS=width, DEPTH=inner)
    most_row_tiles = count // tiles["ROWS"] + min(experts, count)
    launch(
        grouped_product, (most_row_tiles * ceil_div(width, tiles["COLUMNS"]),),
        x.contiguous(), weight.contiguous(), ends, out,
        EXPERTS=experts, EXPERT_TILE=power_of_two(experts), INNER=inner, WIDTH=width,
        INNER_STRIDE=1 if transposed else width, COLUMN_STRIDE=inner if transposed else 1,
        PRECISION=_precision(x.dtype), **tiles,
    )  # fmt: skip
    return out


def weight_grad(dy: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """`dy.T @ x` over each expert's rows: [M, out] and [M, in] -> [E, out, in]."""
    outputs, inputs = dy.shape[1], x.shape[1]
    out, tiles = x.new_empty((len(ends), outputs, inputs)), _tiles(WEIGHT_GRAD, x.dtype, ROWS=outputs, COLUMNS=inputs)
    launch(
        grouped_weight_grad, (ceil_div(outputs, tiles["ROWS"]) * ceil_div(inputs, tiles["COLUMNS"]), len(ends)),
        dy.contiguous(), x.contiguous(), ends, out,
        OUTPUTS=outputs, INPUTS=inputs, PRECISION=_precision(x.dtype), **tiles,
    )  # fmt: skip
    return out
