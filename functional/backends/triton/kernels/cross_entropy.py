"""The pass over a chunk of logits between the head's matmuls: each row's loss, and its gradient in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import ASCEND, launch, power_of_two
from ..tiling import ON_ASCEND, comparable, wide

WIDEST_BLOCK = 4096 if ASCEND else 16384
HEADROOM = tl.constexpr(30.0)  # how far a logit may rise above the base of its row's exponentials


@triton.jit
def log_normalizer(Row, V: tl.constexpr, BLOCK: tl.constexpr):
    """logsumexp of one row, in one pass."""
    peak, total = tl.full((), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, V, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        logits = tl.load(Row + cols, mask=cols < V, other=-float("inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(logits, 0))
        total = total * tl.exp(peak - higher) + tl.exp(logits - higher)
        peak = higher
    return peak + tl.log(tl.sum(total, 0))


@triton.jit
def cross_entropy_rows(Logits, Labels, Weights, LogProbs, GRADIENT: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    Row, label = Logits + wide(row) * V, tl.load(Labels + row).to(tl.int32)
    # A label outside the vocabulary gives NaN, and reads nothing.
    known = (label >= 0) & (label < V)
    if ON_ASCEND:  # where a mask does not stop a scalar load
        chosen = tl.where(known, tl.load(Row + tl.where(known, label, 0)).to(tl.float32), float("nan"))
    else:
        chosen = tl.load(Row + label, mask=known, other=float("nan")).to(tl.float32)
    normalizer = log_normalizer(Row, V, BLOCK)
    tl.store(LogProbs + row, chosen - normalizer)
    if GRADIENT:
        weight = tl.load(Weights + row).to(tl.float32)
        BLOCKS: tl.constexpr = (V + BLOCK - 1) // BLOCK
        for step in range(BLOCKS):  # from the end, which the cache still holds
            cols = (BLOCKS - 1 - step) * BLOCK + tl.arange(0, BLOCK)
            share = tl.exp(tl.load(Row + cols, mask=cols < V, other=0.0).to(tl.float32) - normalizer)
            gradient = weight * tl.where(comparable(cols) == comparable(label), share - 1.0, share)
            tl.store(Row + cols, gradient.to(Logits.dtype.element_ty), mask=cols < V)


@triton.jit
def exponentiate_rows(Logits, Labels, LogProbs, Totals, V: tl.constexpr, BLOCK: tl.constexpr):
    """Overwrite each row with `total * (softmax - one_hot)`, reading it once. The caller divides by the total."""
    row = tl.program_id(0)
    Row, label = Logits + wide(row) * V, tl.load(Labels + row).to(tl.int32)
    known = (label >= 0) & (label < V)
    chosen = tl.load(Row + label, mask=known, other=float("nan")).to(tl.float32)
    base, sums = chosen, tl.zeros((BLOCK,), tl.float32)
    for start in range(0, V, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        logits = tl.load(Row + cols, mask=cols < V, other=-float("inf")).to(tl.float32)
        peak = tl.max(logits, 0)
        if peak > base + HEADROOM:  # rare: only a label that is far less likely than some other token
            shrink = tl.exp(base - peak)
            for earlier in range(0, start, BLOCK):
                At = Row + earlier + tl.arange(0, BLOCK)
                tl.store(At, (tl.load(At).to(tl.float32) * shrink).to(Logits.dtype.element_ty))
            base, sums = peak, sums * shrink
        weights = tl.exp(logits - base)
        sums += weights
        tl.store(Row + cols, weights.to(Logits.dtype.element_ty), mask=cols < V)
    total = tl.sum(sums, 0)
    tl.debug_barrier()  # another thread may have written the label's place
    tl.store(Row + label, (tl.exp(chosen - base) - total).to(Logits.dtype.element_ty), mask=known)
    tl.store(LogProbs + row, chosen - base - tl.log(total))
    tl.store(Totals + row, total)


def row_tiles(vocabulary: int, widest: int = WIDEST_BLOCK) -> dict[str, int]:
    block = min(power_of_two(vocabulary), widest)
    return {"V": vocabulary, "BLOCK": block, "num_warps": max(1, block // 512)}


def score(logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    """Each label's log-probability [n]. With `weights`, `logits` [n, V] become `weights * (softmax - one_hot)`."""
    logprobs = logits.new_empty(len(logits), dtype=torch.float32)
    launch(
        cross_entropy_rows, (len(logits),),
        logits, labels, logprobs if weights is None else weights, logprobs,
        GRADIENT=weights is not None, **row_tiles(logits.shape[1]),
    )  # fmt: skip
    return logprobs


def score_in_one_pass(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The log-probabilities and totals [n]. `logits` become `totals * (softmax - one_hot)`, up to 1e19 in size."""
    logprobs, totals = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
    launch(exponentiate_rows, (len(logits),), logits, labels, logprobs, totals, **row_tiles(logits.shape[1], 4096))
    return logprobs, totals
