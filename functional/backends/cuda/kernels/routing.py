"""Moving tokens to their experts and back. Each direction is the other's gradient, and neither needs atomics."""

import triton
import triton.language as tl
from torch import Tensor

from ...triton.launch import launch, power_of_two
from ...triton.tiling import programs, wide


@triton.jit(do_not_specialize=["count"])
def permute_rows(X, Slots, Rows, count, PICKS: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr):
    for token in range(tl.program_id(0), count, tl.num_programs(0)):
        for start in range(0, D, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            x = tl.load(X + wide(token) * D + cols, mask=cols < D)
            for pick in tl.static_range(PICKS):
                tl.store(Rows + tl.load(Slots + wide(token) * PICKS + pick) * D + cols, x, mask=cols < D)


@triton.jit(do_not_specialize=["count"])
def combine_rows(Rows, Slots, Y, count, PICKS: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr):
    for token in range(tl.program_id(0), count, tl.num_programs(0)):
        for start in range(0, D, BLOCK):
            cols, total = start + tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
            for pick in tl.static_range(PICKS):
                slot = tl.load(Slots + wide(token) * PICKS + pick)
                total += tl.load(Rows + slot * D + cols, mask=cols < D, other=0.0).to(tl.float32)
            tl.store(Y + wide(token) * D + cols, total.to(Y.dtype.element_ty), mask=cols < D)


def _move(kernel: triton.JITFunction, source: Tensor, slots: Tensor, rows: int) -> Tensor:
    (count, picks), width = slots.shape, source.shape[1]
    target = source.new_empty((rows, width))
    tiles = {"PICKS": picks, "D": width, "BLOCK": min(power_of_two(width), 2048)}
    launch(kernel, (programs(count, 1),), source.contiguous(), slots.contiguous(), target, count, **tiles)
    return target


def permute(x: Tensor, slots: Tensor) -> Tensor:
    """Copy each row of `x` [n, D] to the k rows that `slots` [n, k] name."""
    return _move(permute_rows, x, slots, slots.numel())


def combine(rows: Tensor, slots: Tensor) -> Tensor:
    """Sum the k rows of `rows` [n * k, D] that `slots` [n, k] name for each token."""
    return _move(combine_rows, rows, slots, len(slots))
