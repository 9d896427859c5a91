"""Large float32 projections through oneDNN. torch gives them to MKL, which on AMD's CPUs takes twice as long."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn.functional import linear, pad

from ..node import transforming
from ..ops.linear import Params, add_low_rank, dense_weight
from ..run import Run

SUITS_THIS_CPU = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
FEWEST_PRODUCTS, FEWEST_ROWS = 1 << 24, 16  # below these, a call's fixed costs take the gain


def _product(x: Tensor, weight: Tensor) -> Tensor:
    return linear(x, weight) if transforming() else _Product.apply(x, weight)


class _Product(Function):
    """`x @ weight.T` for matrices. Its derivatives are such products too, so it has those of every order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None)
        ctx.save_for_forward(x, weight)
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), dense, None, "none", [], "")

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        return None if weight is None else _product(dy, weight.T), None if x is None else _weight_grad(dy, x)

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, d_weight: Tensor) -> Tensor:
        x, weight = ctx.saved_tensors
        return _product(dx, weight) + _product(x, d_weight)


def _weight_grad(dy: Tensor, x: Tensor) -> Tensor:
    """`dy.T @ x`, in the order that copies less: a left operand is copied, and so is a transposed result."""
    if dy.numel() <= x.numel() + dy.shape[1] * x.shape[1]:
        return _product(dy.T, x.T)
    return _product(x.T, dy.T).T.contiguous()


def _gains(x: Tensor, weight: Tensor) -> bool:
    rows = x.shape[:-1].numel()
    large = rows >= FEWEST_ROWS and rows * weight.numel() >= FEWEST_PRODUCTS
    matched = x.dtype == weight.dtype == torch.float32 and weight.is_cpu and weight.shape[1:] == x.shape[-1:]
    return SUITS_THIS_CPU and large and matched and bool(torch.backends.mkldnn.enabled)


def _in_few_shapes(x: Tensor, weight: Tensor) -> Tensor:
    """oneDNN compiles for each shape and keeps over a megabyte for it, so rows are padded to four counts an octave."""
    rows = len(x)
    if extra := -rows % (1 << max(rows.bit_length() - 3, 0)):
        return _product(pad(x, (0, 0, 0, extra)), weight)[:rows]
    return _product(x, weight)


def matmul(x: Tensor, params: Params, *, run: Run = Run()) -> Tensor:
    weight = dense_weight(params, x.dtype, run)
    if not _gains(x, weight):
        return add_low_rank(linear(x, weight), x, params, run)
    return add_low_rank(_in_few_shapes(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1]), x, params, run)
