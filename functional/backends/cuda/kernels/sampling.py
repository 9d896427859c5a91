"""The random keys and the exponential race of `ops/sampling.py`, which in torch take dozens of kernels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton.kernels.random_bits import scramble
from ...triton.launch import ceil_div, launch
from ...triton.tiling import TILE, wide


@triton.jit(do_not_specialize=["count", "tokens"])
def _position_keys(seeds, positions, keys, count, tokens, USES: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    seed, position = tl.load(seeds + at // (tokens * USES), at < count), tl.load(positions + at // USES, at < count)
    tl.store(keys + at, scramble(seed ^ scramble(USES * position.to(tl.int32) + at % USES)), at < count)


@triton.jit
def _race(weights, keys, scores, winners, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """The winner among one block of a row's tokens."""
    row, first = wide(tl.program_id(0)), tl.program_id(1) * BLOCK
    runner = first + tl.arange(0, BLOCK)
    weight = tl.load(weights + row * VOCABULARY + runner, runner < VOCABULARY, -1.0)
    bits = scramble(tl.load(keys + row) + runner) & 0x7FFFFFFF
    u = tl.minimum((bits.to(tl.float32) + 0.5) / 2147483648.0, 1.0 - 2.0**-24)
    # -log(1 - u), by its series where 1 - u would round u away. Those are the runners that win.
    wait = tl.where(u < 0.03, u * (1.0 + u * (1.0 / 2 + u * (1.0 / 3 + u * (1.0 / 4)))), -tl.log(1.0 - u))
    score, at = weight / wait, row * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores + at, tl.max(score))
    tl.store(winners + at, tl.minimum(first + tl.argmax(score, 0), VOCABULARY - 1))


def position_keys(seeds: Tensor, positions: Tensor, uses: int) -> Tensor:
    keys, block = seeds.new_empty(*positions.shape, uses), 128
    launch(
        _position_keys, (ceil_div(keys.numel(), block),),
        seeds.contiguous(), positions.contiguous(), keys, keys.numel(), positions.shape[1], USES=uses, BLOCK=block,
    )  # fmt: skip
    return keys


def draw(weights: Tensor, keys: Tensor) -> Tensor:
    vocabulary, block = weights.shape[-1], TILE // 2
    scores = weights.new_empty(*keys.shape, ceil_div(vocabulary, block))
    winners = torch.empty_like(scores, dtype=torch.int64)
    launch(
        _race, (keys.numel(), scores.shape[-1]),
        weights.contiguous(), keys.contiguous(), scores, winners, VOCABULARY=vocabulary, BLOCK=block,
    )  # fmt: skip
    return winners.gather(-1, scores.argmax(-1, keepdim=True))[..., 0]
