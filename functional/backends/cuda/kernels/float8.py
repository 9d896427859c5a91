"""Casts to FP8 (E4M3) with a power of two as each row's scale, and Hopper's matmul of such rows.

Scaling by a power of two changes no mantissa. So codes can be brought to another scale, as a transposed copy needs,
without being rounded twice.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....ops import fp8
from ...triton.launch import ceil_div, launch, power_of_two
from ...triton.tiling import multiprocessors, wide
from .dependent_launch import admit_next, await_previous, overlapped
from .hopper_matmul import halves, tiled

MATMUL = {"ROWS": 128, "COLUMNS": 256, "DEPTH": 128, "GROUP": 16, "num_warps": 8, "num_stages": 3}
TRANSPOSED = 128  # the side of a tile, which is also the width of a weight's block
WIDEST_PART, HIGHEST_RANK = 1 << 15, 64
LARGEST, LEAST_SCALE = tl.constexpr(fp8.LARGEST), tl.constexpr(fp8.LEAST_SCALE)


@triton.jit
def scale_for(peak):
    """The least power of two that brings `peak` within the range of E4M3."""
    bits = tl.maximum(tl.div_rn(peak, LARGEST), LEAST_SCALE).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def _values(X, BlockScales, row, cols, stride, WIDTH: tl.constexpr):
    x = tl.load(X + row * stride + cols, cols < WIDTH, 0.0).to(tl.float32)
    if BlockScales is not None:
        x *= tl.load(BlockScales + row * ((WIDTH + 127) // 128) + cols // 128, cols < WIDTH, 0.0)
    return x


@triton.jit
def _store(Codes, values, cols, WIDTH: tl.constexpr, TERMS: tl.constexpr):
    codes = values.to(Codes.dtype.element_ty)
    tl.store(Codes + cols, codes, cols < WIDTH)
    if TERMS == 2:
        rest = (values - codes.to(tl.float32)).to(codes.dtype)
        tl.store(Codes + wide(tl.num_programs(0)) * WIDTH + cols, rest, cols < WIDTH)


@triton.jit
def cast_each_row(
    X, BlockScales, Codes, Scales, stride,
    WIDTH: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr, TERMS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A row is held in two tiles, since few widths are powers of two. One that they cannot hold is read twice."""
    await_previous(OVERLAP)
    admit_next(OVERLAP)
    row, head, tail = wide(tl.program_id(0)), tl.arange(0, HEAD), HEAD + tl.arange(0, TAIL)
    x, y = _values(X, BlockScales, row, head, stride, WIDTH), _values(X, BlockScales, row, tail, stride, WIDTH)
    peak = tl.maximum(tl.max(tl.abs(x)), tl.max(tl.abs(y)))
    for first in range(TAIL, WIDTH - HEAD, TAIL):
        peak = tl.maximum(peak, tl.max(tl.abs(_values(X, BlockScales, row, first + tail, stride, WIDTH))))
    scale = scale_for(peak)
    inverse, Codes = 1.0 / scale, Codes + row * WIDTH
    tl.store(Scales + row, scale)
    _store(Codes, x * inverse, head, WIDTH, TERMS)
    _store(Codes, y * inverse, tail, WIDTH, TERMS)
    for first in range(TAIL, WIDTH - HEAD, TAIL):
        z = _values(X, BlockScales, row, first + tail, stride, WIDTH)
        _store(Codes, z * inverse, first + tail, WIDTH, TERMS)


@triton.jit(do_not_specialize=["count"])
def transpose_codes(
    Codes, Scales, Largest, Scale, Out, count, padded,
    WIDTH: tl.constexpr, SCALE_WIDTH: tl.constexpr, SIDE: tl.constexpr,
):  # fmt: skip
    """`Scales` has one for each row, or for each of its blocks. The result has just the one `Scale`."""
    across: tl.constexpr = (WIDTH + SIDE - 1) // SIDE
    block = tl.program_id(0) % across
    rows, cols = wide(tl.program_id(0) // across) * SIDE + tl.arange(0, SIDE), block * SIDE + tl.arange(0, SIDE)
    codes = tl.load(
        Codes + rows[:, None] * WIDTH + cols[None, :], (rows < count)[:, None] & (cols < WIDTH)[None, :], 0.0
    )
    scale = scale_for(tl.load(Largest) * LARGEST)
    tl.store(Scale, scale, tl.program_id(0) == 0)
    factors = tl.load(Scales + rows * SCALE_WIDTH + block % SCALE_WIDTH, rows < count, 0.0) / scale
    codes = (codes.to(tl.float32) * factors[:, None]).to(Out.dtype.element_ty)
    tl.store(
        Out + wide(cols)[None, :] * padded + rows[:, None], codes, (rows < padded)[:, None] & (cols < WIDTH)[None, :]
    )


@triton.jit
def _finish(
    Out, Added, ColumnScales, Wide, total, row_scales, thin, row, column,
    WIDTH: tl.constexpr, SCALE_STEP: tl.constexpr, RANK: tl.constexpr, WIDE_STEPS: tl.constexpr,
):  # fmt: skip
    cols = column + tl.arange(0, total.shape[1])
    total *= row_scales[:, None] * tl.load(ColumnScales + cols * SCALE_STEP, cols < WIDTH, 0.0)[None, :]
    if RANK:
        ranks = tl.arange(0, thin.shape[1])[:, None]
        at = cols[None, :] * WIDE_STEPS[0] + ranks * WIDE_STEPS[1]
        total = tl.dot(thin, tl.load(Wide + at, (ranks < RANK) & (cols < WIDTH)[None, :], 0.0), total)
    if Added is not None:
        total += Added.load([row, column]).to(tl.float32)
    Out.store([row, column], total.to(Out.dtype))


@triton.jit(do_not_specialize=["count"])
def scaled_product(
    RowScales, ColumnScales, X, Weight, Out, Added, Thin, Wide, count,
    INNER: tl.constexpr, WIDTH: tl.constexpr, SCALE_STEP: tl.constexpr,
    RANK: tl.constexpr, RANK_TILE: tl.constexpr, THIN_STRIDE: tl.constexpr, WIDE_STEPS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """`(X @ Weight.T) * scales + Thin @ Wide.T + Added`. Tiles go in groups of rows, so that operands stay in L2."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    down = tl.cdiv(count, ROWS)
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=True):
        first, within = tile // (GROUP * ACROSS) * GROUP, tile % (GROUP * ACROSS)
        height = tl.minimum(down - first, GROUP)
        row, column = (first + within % height) * ROWS, within // height * COLUMNS
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range((INNER + DEPTH - 1) // DEPTH):
            weight = Weight.load([column, step * DEPTH])
            total = tl.dot(X.load([row, step * DEPTH]), tl.trans(weight), total)
        rows, ranks = row + tl.arange(0, ROWS), tl.arange(0, RANK_TILE)[None, :]
        row_scales, thin = tl.load(RowScales + rows, rows < count, 0.0), 0.0
        if RANK:
            thin = tl.load(
                Thin + wide(rows)[:, None] * THIN_STRIDE + ranks, (rows < count)[:, None] & (ranks < RANK), 0.0
            )
        left, right = halves(total)
        _finish(
            Out, Added, ColumnScales, Wide, left, row_scales, thin, row, column, WIDTH, SCALE_STEP, RANK, WIDE_STEPS
        )
        column += COLUMNS // 2
        _finish(
            Out, Added, ColumnScales, Wide, right, row_scales, thin, row, column, WIDTH, SCALE_STEP, RANK, WIDE_STEPS
        )


def cast_rows(
    x: Tensor, block_scales: Tensor | None = None, terms: int = 1, overlap: bool = False, spare: int = 0
) -> tuple[Tensor, Tensor]:
    """Codes [N, D] and scales [N] for the rows of `x`, which with `block_scales` is a block-FP8 weight.

    With two `terms`, N more rows of codes follow. They hold what rounding left out of the first, at the same scales.
    Both results end with `spare` rows that may hold anything.
    """
    (count, width), x = x.shape, x if x.stride(1) == 1 else x.contiguous()
    codes = x.new_empty(terms * count + spare, width, dtype=fp8.DTYPE)
    scales = x.new_empty(count + spare, dtype=torch.float32)
    head = min(1 << width.bit_length() - 1, WIDEST_PART)
    tail = min(power_of_two(max(width - head, 16)), WIDEST_PART // 2)
    launch(
        cast_each_row, (count,), x, None if block_scales is None else block_scales.contiguous(),
        codes, scales, x.stride(0),
        WIDTH=width, HEAD=head, TAIL=tail, TERMS=terms, num_warps=min(max(head // 1024, 2), 16),
        **overlapped(x.device, overlap),
    )  # fmt: skip
    return codes, scales


def transposed(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """[N, D] with `scales` [N] or [N, D / 128] -> [D, N] with one scale. N is filled up to a multiple of 16."""
    (count, width), scale = codes.shape, scales.new_empty((), dtype=torch.float32)
    out = codes.new_empty(width, count + -count % 16)
    launch(
        transpose_codes, (ceil_div(count, TRANSPOSED) * ceil_div(width, TRANSPOSED),),
        codes.contiguous(), scales.contiguous(), scales.amax(), scale, out, count, out.shape[1],
        WIDTH=width, SCALE_WIDTH=scales[0].numel(), SIDE=TRANSPOSED, num_warps=4,
    )  # fmt: skip
    return out, scale


def product(
    x: Tensor, row_scales: Tensor, weight: Tensor, column_scales: Tensor, out: Tensor, add: bool,
    low_rank: tuple[Tensor, Tensor] | None = None,
) -> Tensor:  # fmt: skip
    """Codes [N, K] times codes [M, K], with their scales, into `out`. `low_rank` is `thin` [N, r] and `wide` [M, r]."""
    (count, inner), (thin, wide_factor) = x.shape, low_rank or (None, None)
    rank, tiles = 0 if thin is None else thin.shape[1], MATMUL
    rows, columns, depth = tiles["ROWS"], tiles["COLUMNS"], tiles["DEPTH"]
    target = tiled(out, rows, columns // 2)
    launch(
        scaled_product, (multiprocessors(x.device),),
        row_scales, column_scales, tiled(x, rows, depth), tiled(weight, columns, depth),
        target, target if add else None, thin, wide_factor, count,
        INNER=inner, WIDTH=len(weight), SCALE_STEP=column_scales.ndim,
        RANK=rank, RANK_TILE=max(power_of_two(rank), 16), THIN_STRIDE=0 if thin is None else thin.stride(0),
        WIDE_STEPS=(0, 0) if wide_factor is None else wide_factor.stride(), **tiles,
    )  # fmt: skip
    return out
