"""The head's first matmul, writing exponentials in place of logits, which spares a pass over them. For Hopper.

A row's exponentials are taken relative to its label's logit, the one value that is known before the matmul. Where some
logit lies too far above that, the row's base moves up to its largest logit, and its tile of rows is written again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton.kernels.cross_entropy import HEADROOM
from ...triton.launch import ceil_div, launch, power_of_two
from ...triton.tiling import multiprocessors, whole_units, wide
from .hopper_matmul import DEPTH, aligned, halves, suits, tiled

TILES = {"ROWS": 128, "COLUMNS": 256, "num_warps": 8, "num_stages": 3}
WIDEST = 2560  # the widest rows for which the gain was measured
NEEDS = f"it needs bfloat16 on an H100 or H200, a width up to {WIDEST}, and sizes that are multiples of 8"
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def label_logits(X, Head, Labels, Chosen, Bases, V: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr):
    """A label outside the vocabulary gives NaN, and reads nothing."""
    row, cols = wide(tl.program_id(0)), tl.arange(0, BLOCK)
    label = wide(tl.load(Labels + row))
    known = (label >= 0) & (label < V)
    x = tl.load(X + row * D + cols, mask=cols < D, other=0.0).to(tl.float32)
    weight = tl.load(Head + label * D + cols, mask=known & (cols < D), other=0.0).to(tl.float32)
    chosen = tl.where(known, tl.sum(x * weight, 0), float("nan"))
    tl.store(Chosen + row, chosen)
    tl.store(Bases + row, chosen)


@triton.jit
def _write_half(Out, logits, base, label, row, column):
    """Returns each row's sum, which leaves out the label."""
    skipped = tl.arange(0, logits.shape[1])[None, :] == (label - column)[:, None]
    weights = tl.where(skipped, 0.0, tl.exp2(logits * LOG2_E - (base * LOG2_E)[:, None]))
    Out.store([row, column], weights.to(Out.dtype))
    return tl.sum(weights, 1)


@triton.jit
def _write_tile(
    Sums, X, Head, Out, Labels, Subtracted, count, row, block,
    V: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Returns each row's largest logit, and its base from `Subtracted`."""
    logits, column = tl.zeros((ROWS, COLUMNS), tl.float32), block * COLUMNS
    rows = row + tl.arange(0, ROWS)
    live = rows < count
    base, label = tl.load(Subtracted + rows, mask=live), tl.load(Labels + rows, mask=live).to(tl.int32)
    for step in range((D + DEPTH - 1) // DEPTH):
        logits = tl.dot(X.load([row, step * DEPTH]), tl.trans(Head.load([column, step * DEPTH])), logits)
    if V % COLUMNS:
        logits = tl.where(tl.arange(0, COLUMNS)[None, :] < V - column, logits, -float("inf"))
    peak = tl.max(logits, 1)
    left, right = halves(logits)
    sums = _write_half(Out, left, base, label, row, column)
    sums += _write_half(Out, right, base, label, row, column + COLUMNS // 2)
    tl.store(Sums + wide(block) * count + rows, sums, mask=live)
    return peak, base


@triton.jit(do_not_specialize=["count"])
def head_exponentials(
    Sums, X, Head, Out, Labels, Chosen, Bases, count,
    V: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Programs that run together share their columns, so the head is read once. `Bases` is only written."""
    row_tiles = tl.cdiv(count, ROWS)
    for tile in tl.range(tl.program_id(0), row_tiles * tl.cdiv(V, COLUMNS), tl.num_programs(0), flatten=True):
        row = tile % row_tiles * ROWS
        peak, base = _write_tile(
            Sums, X, Head, Out, Labels, Chosen, count, row, tile // row_tiles, V, D, ROWS, COLUMNS, DEPTH
        )
        rows = row + tl.arange(0, ROWS)
        tl.atomic_max(Bases + rows, peak, mask=(rows < count) & (peak > base + HEADROOM), sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def head_exponentials_again(
    Sums, X, Head, Out, Labels, Chosen, Bases, count,
    V: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """For the rare tiles of rows in which a base has moved."""
    for row in tl.range(0, count, ROWS, num_stages=1):
        rows = row + tl.arange(0, ROWS)
        live = rows < count
        moved = tl.load(Bases + rows, mask=live, other=0.0) > tl.load(Chosen + rows, mask=live, other=0.0)
        if tl.max(moved.to(tl.int32), 0) > 0:
            for block in range(tl.program_id(0), tl.cdiv(V, COLUMNS), tl.num_programs(0)):
                _write_tile(Sums, X, Head, Out, Labels, Bases, count, row, block, V, D, ROWS, COLUMNS, DEPTH)


@triton.jit(do_not_specialize=["count"])
def head_totals(
    Sums, Out, Labels, Chosen, Bases, LogProbs, Totals, count,
    V: tl.constexpr, BLOCKS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The label's place gets minus the others' sum, which keeps its digits where `softmax - 1` would cancel."""
    rows = wide(tl.program_id(0)) * ROWS + tl.arange(0, ROWS)
    live, sums = rows < count, tl.zeros((STEP, ROWS), tl.float32)
    for first in range(0, BLOCKS, STEP):
        blocks = first + tl.arange(0, STEP)[:, None]
        sums += tl.load(Sums + wide(blocks) * count + rows[None, :], mask=(blocks < BLOCKS) & live[None, :], other=0.0)
    others, label = tl.sum(sums, 0), tl.load(Labels + rows, mask=live, other=0)
    below_base = tl.load(Chosen + rows, mask=live, other=0.0) - tl.load(Bases + rows, mask=live, other=0.0)
    total = others + tl.exp(below_base)
    tl.store(Out + rows * V + label, (-others).to(Out.dtype.element_ty), mask=live & (label >= 0) & (label < V))
    tl.store(LogProbs + rows, below_base - tl.log(total), mask=live)
    tl.store(Totals + rows, total, mask=live)


def fits(x: Tensor, head: Tensor) -> bool:
    return suits(x, head) and x.shape[1] == head.shape[1] <= WIDEST and whole_units(head.shape[0], head.dtype)


def score(x: Tensor, head: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probabilities and totals [n], and `totals * (softmax - one_hot)` [n, V], which is up to 1e19 in size."""
    (count, width), vocabulary, x, head = x.shape, head.shape[0], aligned(x), aligned(head)
    rows, columns = TILES["ROWS"], TILES["COLUMNS"]
    blocks, programs = ceil_div(vocabulary, columns), multiprocessors(x.device)
    chosen, bases, logprobs, totals = (x.new_empty(count, dtype=torch.float32) for _ in range(4))
    out, sums = x.new_empty((count, vocabulary)), x.new_empty((blocks, count), dtype=torch.float32)
    launch(label_logits, (count,), x, head, labels, chosen, bases, V=vocabulary, D=width, BLOCK=power_of_two(width))
    matrices = tiled(x, rows, DEPTH), tiled(head, columns, DEPTH), tiled(out, rows, columns // 2)
    args = sums, *matrices, labels, chosen, bases, count
    sizes = {"V": vocabulary, "D": width, "DEPTH": DEPTH, **TILES}
    launch(head_exponentials, (programs,), *args, **sizes)
    launch(head_exponentials_again, (programs,), *args, **sizes)
    launch(
        head_totals, (ceil_div(count, 32),),
        sums, out, labels, chosen, bases, logprobs, totals, count, V=vocabulary, BLOCKS=blocks, ROWS=32, STEP=128,
    )  # fmt: skip
    return logprobs, totals, out
