"""Top-k routing and the sort by expert for a step's few tokens, in two kernels instead of some twenty.

Each has a program for each token. A pick's sorted row is the number of picks that come before it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....ops.experts import Dispatch, Routes
from ...triton.launch import launch, power_of_two
from .dependent_launch import admit_next, await_previous, overlapped

MOST_TOKENS = 256
PICKS_AT_ONCE = 256


@triton.jit
def _choose_experts(
    logits, picks, weights,
    EXPERTS: tl.constexpr, PICKS: tl.constexpr, TILE: tl.constexpr, NORMALIZE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_previous(OVERLAP)
    admit_next(OVERLAP)
    token, expert = tl.program_id(0), tl.arange(0, TILE)
    scores = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, 0.0).to(tl.float32)
    # Even NaN logits must give distinct experts, or later kernels would read rows that nothing has named.
    left = tl.where(expert < EXPERTS, tl.where(scores > -1e38, scores, -1e38), float("-inf"))
    shares, rank = tl.where(expert < EXPERTS, tl.exp(scores - tl.max(left)), 0.0), tl.full((TILE,), -1, tl.int32)
    for place in range(PICKS):
        is_best = expert == tl.argmax(left, 0)
        rank, left = tl.where(is_best, place, rank), tl.where(is_best, float("-inf"), left)
    total = tl.sum(tl.where(rank >= 0, shares, 0.0) if NORMALIZE else shares)
    tl.store(weights + token * PICKS + rank, shares / tl.maximum(total, 1.0), rank >= 0)
    tl.store(picks + token * PICKS + rank, expert, rank >= 0)


@triton.jit
def _sort_picks(
    picks, order, slots, counts,
    EXPERTS: tl.constexpr, PICKS: tl.constexpr, PICK_TILE: tl.constexpr, TILE: tl.constexpr, AT_ONCE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    await_previous(OVERLAP)
    admit_next(OVERLAP)
    token, every, rank = tl.program_id(0), tl.num_programs(0) * PICKS, tl.arange(0, PICK_TILE)
    pick = token * PICKS + rank
    key = tl.load(picks + pick, rank < PICKS, 0).to(tl.int32) * every + pick
    row, sizes = tl.zeros((PICK_TILE,), tl.int32), tl.zeros((TILE,), tl.int32)
    for first in range(0, every, AT_ONCE):
        other = first + tl.arange(0, AT_ONCE)
        experts = tl.load(picks + other, other < every, EXPERTS).to(tl.int32)
        row += tl.sum(((experts * every + other)[None, :] < key[:, None]).to(tl.int32), 1)
        if token == 0:
            sizes += tl.histogram(tl.minimum(experts, EXPERTS - 1), TILE)
    tl.store(slots + pick, row, rank < PICKS)
    tl.store(order + row, pick, rank < PICKS)
    expert, padding = tl.arange(0, TILE), tl.cdiv(every, AT_ONCE) * AT_ONCE - every
    tl.store(counts + expert, sizes - tl.where(expert == EXPERTS - 1, padding, 0), (expert < EXPERTS) & (token == 0))


def choose_experts(logits: Tensor, count: int, normalize: bool) -> Routes:
    tokens, experts = logits.shape
    weights = logits.new_empty(tokens, count, dtype=torch.float32)
    shapes = (tokens, count), (tokens * count,), (tokens, count), (experts,)
    picks, *dispatch = (logits.new_empty(shape, dtype=torch.int64) for shape in shapes)
    sizes = {"EXPERTS": experts, "PICKS": count, "TILE": max(power_of_two(experts), 32), **overlapped(logits.device)}
    launch(_choose_experts, (tokens,), logits.contiguous(), picks, weights, NORMALIZE=normalize, num_warps=1, **sizes)
    launch(
        _sort_picks,
        (tokens,),
        picks,
        *dispatch,
        PICK_TILE=power_of_two(count),
        AT_ONCE=PICKS_AT_ONCE,
        num_warps=1,
        **sizes,
    )
    return Routes(picks, weights, Dispatch(*dispatch))
