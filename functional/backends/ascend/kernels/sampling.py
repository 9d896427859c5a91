"""The random keys and the exponential race of `ops/sampling.py` on Ascend, where torch would hash in 30 passes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton.kernels.random_bits import scramble
from ...triton.launch import ceil_div
from .addressing import launch_tasks

BLOCK, SPAN = 1024, 8192  # the tokens of one tile, and of one task


@triton.jit(do_not_specialize=["tokens", "uses", "tasks"])
def hash_positions(Seeds, Positions, Keys, tokens, uses, tasks):
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        seed, position = tl.load(Seeds + task // tokens), tl.load(Positions + task).to(tl.int32)
        for use in range(uses):
            tl.store(Keys + task * uses + use, scramble(seed ^ scramble(uses * position + use)))


@triton.jit(do_not_specialize=["vocabulary", "spans", "tasks"])
def race_spans(Weights, Keys, Scores, Winners, vocabulary, spans, tasks, SPAN: tl.constexpr, BLOCK: tl.constexpr):
    """The first of the best tokens in one span of a row. Each lane keeps its own best, and the lanes meet once."""
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, start = task // spans, task % spans * SPAN
        key, best, winner = tl.load(Keys + row), tl.full((BLOCK,), -1.0, tl.float32), tl.zeros((BLOCK,), tl.float32)
        for first in range(start, tl.minimum(start + SPAN, vocabulary), BLOCK):
            runner = first + tl.arange(0, BLOCK)
            Row = Weights + tl.cast(row, tl.int64) * vocabulary
            weight = tl.load(Row + runner, mask=runner < vocabulary, other=0.0).to(tl.float32)
            u = tl.minimum(((scramble(key + runner) & 0x7FFFFFFF).to(tl.float32) + 0.5) / 2**31, 1.0 - 2.0**-24)
            # The winners have the smallest u, whose digits 1 - u would lose. For them a series gives -log(1 - u).
            series = u * (1.0 + u * (0.5 + u * (1.0 / 3 + u * 0.25)))
            score = weight / tl.where(u < 0.03, series, tl.log(1.0 - u) * -1.0)
            winner = tl.where(score > best, runner.to(tl.float32), winner)
            best = tl.where(score > best, score, best)
        top = tl.max(best, 0)
        tl.store(Scores + task, top)
        tl.store(Winners + task, tl.min(tl.where(best == top, winner, 2.0**24), 0).to(tl.int32).to(tl.int64))


def position_keys(seeds: Tensor, positions: Tensor, uses: int) -> Tensor:
    keys, tasks = seeds.new_empty(*positions.shape, uses), positions.numel()
    launch_tasks(
        hash_positions, tasks, seeds.contiguous(), positions.contiguous(), keys, positions.shape[1], uses, tasks
    )
    return keys


def draw(weights: Tensor, keys: Tensor) -> Tensor:
    spans = ceil_div(weights.shape[-1], SPAN)
    scores, winners = (keys.new_empty(*keys.shape, spans, dtype=dtype) for dtype in (torch.float32, torch.int64))
    launch_tasks(
        race_spans, scores.numel(), weights.contiguous(), keys.contiguous(), scores, winners, weights.shape[-1], spans,
        scores.numel(), SPAN=SPAN, BLOCK=BLOCK,
    )  # fmt: skip
    return winners.gather(-1, scores.argmax(-1, keepdim=True))[..., 0]
