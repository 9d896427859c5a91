"""Both gradients of `thin @ b.T` in one pass over the wide cotangent, which two thin matmuls would each read. For CUDA.

The updates of a joined projection share the launch: `b` stacks theirs by rows, and `thin` holds theirs side by side.
"""

from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton.kernels.sums import sum_block, summing_tile
from ...triton.launch import ceil_div, launch, power_of_two
from ...triton.tiling import summing_spans, wide

COLUMNS = 256
HIGHEST_RANK = 32  # at 64 the partial sums are a quarter of the cotangent, and two plain matmuls are faster
ROWS, SUMMED_ROWS, PROGRAMS = 64, 16, 528
STAGES = 3


@triton.jit(do_not_specialize=["count", "span"])
def low_rank_partials(
    DY, B, Thin, DThin, DB, count, span, scale, thin_stride: tl.constexpr,
    ENDS: tl.constexpr, RANK: tl.constexpr, BR: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """One block of columns over `span` rows. ENDS are the blocks at which the updates end."""
    WIDTH: tl.constexpr = ENDS[len(ENDS) - 1] * COLUMNS
    block, first, update = tl.program_id(0), tl.program_id(1) * span, 0
    for index in tl.static_range(len(ENDS) - 1):
        update += (block >= ENDS[index]).to(tl.int32)
    rows, ranks, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, BR)[None, :], block * COLUMNS + tl.arange(0, COLUMNS)
    b = tl.load(B + cols[:, None] * RANK + ranks, mask=ranks < RANK, other=0.0)
    d_b, Thin = tl.zeros((COLUMNS, BR), tl.float32), Thin + update * RANK
    for start in tl.range(first, tl.minimum(first + span, count), ROWS, num_stages=STAGES):
        live, token = rows < count - start, wide(start)
        dy = tl.load(DY + token * WIDTH + (rows * WIDTH + cols[None, :]), mask=live, other=0.0)
        thin = tl.load(Thin + (token + rows) * thin_stride + ranks, mask=live & (ranks < RANK), other=0.0)
        d_thin = (tl.dot(dy, b) * scale).to(DThin.dtype.element_ty)
        tl.store(DThin + (wide(block) * count + token + rows) * RANK + ranks, d_thin, mask=live & (ranks < RANK))
        d_b = tl.dot(tl.trans(dy), thin, d_b)
    tl.store(DB + (wide(tl.program_id(1)) * WIDTH + cols[:, None]) * RANK + ranks, d_b * scale, mask=ranks < RANK)


@triton.jit
def _sum_thin(
    Partials, DThin, count, tile, ENDS: tl.constexpr, RANK: tl.constexpr, BR: tl.constexpr, ROWS: tl.constexpr
):
    """Add each update's blocks, eight at a time."""
    rows = (wide(tile) * ROWS + tl.arange(0, ROWS))[:, None]
    ranks, blocks = tl.arange(0, BR)[None, :], tl.arange(0, 8)[:, None, None]
    live, begin = (rows < count) & (ranks < RANK), 0
    for update in tl.static_range(len(ENDS)):
        total = tl.zeros((8, ROWS, BR), tl.float32)
        for first in range(begin, ENDS[update], 8):
            at = (wide(first + blocks) * count + rows[None]) * RANK + ranks[None]
            total += tl.load(Partials + at, mask=live[None] & (first + blocks < ENDS[update]), other=0.0).to(tl.float32)
        Target = DThin + rows * (len(ENDS) * RANK) + update * RANK + ranks
        tl.store(Target, tl.sum(total, 0).to(DThin.dtype.element_ty), mask=live)
        begin = ENDS[update]


@triton.jit(do_not_specialize=["count", "splits"])
def low_rank_sums(
    ThinPartials, DThin, BPartials, DB, count, splits,
    ENDS: tl.constexpr, RANK: tl.constexpr, BR: tl.constexpr, ROWS: tl.constexpr,
    B_SIZE: tl.constexpr, B_ROWS: tl.constexpr, B_BLOCK: tl.constexpr,
):  # fmt: skip
    """The first programs finish the gradient of `b`, and the others that of `thin`."""
    B_PROGRAMS: tl.constexpr = (B_SIZE + B_BLOCK - 1) // B_BLOCK
    if tl.program_id(0) < B_PROGRAMS:
        sum_block(BPartials, DB, splits, tl.program_id(0), B_SIZE, B_ROWS, B_BLOCK)
    else:
        _sum_thin(ThinPartials, DThin, count, tl.program_id(0) - B_PROGRAMS, ENDS, RANK, BR, ROWS)


def backward(dy: Tensor, b: tuple[Tensor, ...], thin: Tensor, scale: float) -> tuple[Tensor, list[Tensor]]:
    """The gradients of `thin` and of each `b` [rows, r], for a 16-bit `dy` [N, sum(rows)]; rows come in COLUMNS.

    `thin` may have any row stride.
    """
    (count, width), rank, sizes = dy.shape, b[0].shape[1], [factor.shape[0] for factor in b]
    blocks = width // COLUMNS
    span, splits = summing_spans(count, ROWS, PROGRAMS // blocks)
    d_thin, thin_partials = dy.new_empty(thin.shape), dy.new_empty((blocks, count, rank))
    d_b, b_partials = dy.new_empty((width, rank)), dy.new_empty((splits, width * rank), dtype=torch.float32)
    shape = {
        "ENDS": tuple([end // COLUMNS for end in accumulate(sizes)]),
        "RANK": rank,
        "BR": max(16, power_of_two(rank)),
    }
    launch(
        low_rank_partials, (blocks, splits),
        dy.contiguous(), b[0].contiguous() if len(b) == 1 else torch.cat(b), thin, thin_partials, b_partials,
        count, span, float(scale), thin.stride(0), ROWS=ROWS, COLUMNS=COLUMNS, STAGES=STAGES, **shape,
    )  # fmt: skip
    b_rows, b_block = summing_tile(width * rank)
    launch(
        low_rank_sums, (ceil_div(width * rank, b_block) + ceil_div(count, SUMMED_ROWS),),
        thin_partials, d_thin, b_partials, d_b, count, splits,
        ROWS=SUMMED_ROWS, B_SIZE=width * rank, B_ROWS=b_rows, B_BLOCK=b_block, **shape,
    )  # fmt: skip
    return d_thin, [d_b] if len(b) == 1 else list(d_b.split_with_sizes(sizes))
