"""The pass over a chunk of logits between the head's matmuls: each row's loss, and its gradient in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import ASCEND, launch, power_of_two
from .tiling import ON_ASCEND, comparable, wide

WIDEST_BLOCK = 4096 if ASCEND else 16384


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
