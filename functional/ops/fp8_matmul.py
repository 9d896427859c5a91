"""A projection's three products in FP8 (E4M3), for `Run(matmul="float8")`.

Each token and each row of the weight has a scale of its own, the least power of two that brings it within range. A
transposed operand has one scale for the whole matrix. FP8 is a floating-point format, so that changes only values
which are over 2 ** 14 times smaller than the largest.
"""

import logging

import torch
from torch import Tensor

from ..core.autodiff import Grads, Kernel, Needs, Saved
from ..core.dispatch import say_once
from ..core.numerics import widen
from .fp8 import DTYPE, LARGEST, power_of_two_scale

# Casts cost in proportion to a projection's inputs plus outputs, and its products to their product.
LEAST_GAINFUL_WIDTH = 1000
MULTIPLE = 16


def gains(outputs: int, inputs: int) -> bool:
    """Whether a projection of this shape runs in FP8. One that does not is logged once."""
    is_aligned = outputs % MULTIPLE == 0 and inputs % MULTIPLE == 0
    if is_aligned and outputs * inputs >= LEAST_GAINFUL_WIDTH * (outputs + inputs):
        return True
    say_once(
        f"projections of {inputs:,} inputs and {outputs:,} outputs would not gain from FP8, and do not use it",
        logging.INFO,
    )
    return False


def rounded(x: Tensor, dims: tuple[int, ...] = (-1,)) -> Tensor:
    """The values that FP8 keeps of `x`, with one scale along `dims`."""
    scale = power_of_two_scale(x.abs().amax(dims, keepdim=True).float())
    return ((widen(x) / scale).clamp(-LARGEST, LARGEST).to(DTYPE).float() * scale).to(x.dtype)


def _transposable(x: Tensor) -> Tensor:
    return rounded(rounded(x), (0, 1))


def _forward(x: Tensor, weight: Tensor) -> tuple[Tensor, Saved]:
    return rounded(x) @ rounded(weight).T, (x, weight)


def _backward(saved: Saved, needs: Needs, dy: Tensor) -> Grads:
    x, weight = saved
    dx = rounded(dy) @ _transposable(weight) if needs[0] else None
    return dx, _transposable(dy).T @ _transposable(x) if needs[1] else None


_product = Kernel(_forward, _backward)


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`: [..., in] -> [..., out]."""
    if not x.numel():
        return torch.nn.functional.linear(x, weight)
    return _product(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], -1)
