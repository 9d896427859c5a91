"""Top-k routing and the sort by expert for a step's few tokens, in one program instead of some twenty kernels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....ops.experts import Dispatch, Routes
from ...triton.launch import launch, power_of_two
from .dependent_launch import admit_next, await_previous, overlapped

MOST_TOKENS = 32


@triton.jit(do_not_specialize=["tokens"])
def _choose_experts(
    logits, picks, weights, order, slots, counts, tokens,
    EXPERTS: tl.constexpr, PICKS: tl.constexpr, TOKEN_TILE: tl.constexpr, TILE: tl.constexpr,
    NORMALIZE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_previous(OVERLAP)
    admit_next(OVERLAP)
    token, each = tl.arange(0, TOKEN_TILE)[:, None], tl.arange(0, TILE)
    expert = each[None, :]
    scores = tl.load(logits + token * EXPERTS + expert, (token < tokens) & (expert < EXPERTS), 0.0).to(tl.float32)
    # Even NaN logits must give distinct experts, or later kernels would read rows that nothing has named.
    left = tl.where(expert < EXPERTS, tl.where(scores > -1e38, scores, -1e38), float("-inf"))
    peak, rank = tl.max(left, 1)[:, None], tl.full((TOKEN_TILE, TILE), -1, tl.int32)
    for place in range(PICKS):
        is_best = expert == tl.argmax(left, 1)[:, None]
        rank, left = tl.where(is_best, place, rank), tl.where(is_best, float("-inf"), left)
    chosen = (rank >= 0) & (token < tokens)
    ones, shares = chosen.to(tl.int32), tl.where(chosen, tl.exp(scores - peak), 0.0)
    sizes = tl.sum(ones, 0)
    pick, row = token * PICKS + rank, (tl.cumsum(sizes, 0) - sizes)[None, :] + tl.cumsum(ones, 0) - ones
    summed = shares if NORMALIZE else tl.where(expert < EXPERTS, tl.exp(scores - peak), 0.0)
    tl.store(weights + pick, shares / tl.maximum(tl.sum(summed, 1), 1.0)[:, None], chosen)
    tl.store(picks + pick, tl.broadcast_to(expert, (TOKEN_TILE, TILE)), chosen)
    tl.store(slots + pick, row, chosen)
    tl.store(order + row, pick, chosen)
    tl.store(counts + each, sizes, each < EXPERTS)


def choose_experts(logits: Tensor, count: int, normalize: bool) -> Routes:
    tokens, experts = logits.shape
    weights = logits.new_empty(tokens, count, dtype=torch.float32)
    shapes = (tokens, count), (tokens * count,), (tokens, count), (experts,)
    picks, *dispatch = (logits.new_empty(shape, dtype=torch.int64) for shape in shapes)
    tile, warps = (4, 4) if tokens <= 4 else (MOST_TOKENS, 16)
    launch(
        _choose_experts, (1,), logits.contiguous(), picks, weights, *dispatch, tokens,
        EXPERTS=experts, PICKS=count, TOKEN_TILE=tile, TILE=power_of_two(experts), NORMALIZE=normalize,
        num_warps=warps, **overlapped(logits.device),
    )  # fmt: skip
    return Routes(picks, weights, Dispatch(*dispatch))
