"""Large float32 projections through oneDNN. torch gives them to MKL, which is up to 2x slower on AMD's AVX-512."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn.functional import linear, pad

from ...core.autodiff import observed, transforming
from ...core.run import Run
from ...ops.linear import Params, add_low_rank, dense_weight

# On Intel's CPUs, MKL is the faster. Older releases of torch do not tell the maker.
_CPU: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
SUITS_THIS_CPU = torch.backends.mkldnn.is_available() and "AMD" in _CPU.get("cpu_name", "") and _CPU.get("avx512_f")
FEWEST_PRODUCTS, FEWEST_ROWS = 1 << 24, 16  # below these, a call's fixed costs take the gain


def _padded(x: Tensor) -> Tensor:
    """oneDNN compiles for each shape and keeps over a megabyte for it, so tokens come in four counts an octave."""
    extra = -len(x) % (1 << max(len(x).bit_length() - 3, 0))
    return pad(x, (0, 0, 0, extra)) if extra else x


def _product(x: Tensor, weight: Tensor, by_token: bool = False) -> Tensor:
    return linear(x, weight) if transforming() or observed() else _Product.apply(x, weight, by_token)


class _Product(Function):
    """`x @ weight.T` for matrices. Its derivatives are such products too, so it has those of every order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, by_token: bool) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None)
        ctx.save_for_forward(x, weight)
        rows, dense = _padded(x) if by_token else x, weight if weight.T.is_contiguous() else weight.contiguous()
        y = torch.ops.mkldnn._linear_pointwise(rows.contiguous(), dense, None, "none", [], "")
        return y.resize_(len(x), len(weight))  # as a view, it could not be changed in place

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), padded = ctx.saved_tensors, _padded(dy)
        dx = None if weight is None else _product(padded, weight.T)[: len(dy)]
        return dx, None if x is None else _weight_grad(padded, _padded(x)), None

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, d_weight: Tensor, _: None) -> Tensor:
        x, weight = ctx.saved_tensors
        return linear(dx, weight) + linear(x, d_weight)


def _weight_grad(dy: Tensor, x: Tensor) -> Tensor:
    """`dy.T @ x`, in the order that copies less: a left operand is copied, and so is a transposed result."""
    if dy.numel() <= x.numel() + dy.shape[1] * x.shape[1]:
        return _product(dy.T, x.T)
    return _product(x.T, dy.T).T.contiguous()


def _is_plain(x: Tensor) -> bool:
    dense = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_nested
    return dense and x.is_cpu and x.dtype == torch.float32


def _gains(x: Tensor, weight: Tensor) -> bool:
    if not SUITS_THIS_CPU or observed() or not (torch.backends.mkldnn.enabled and _is_plain(x) and _is_plain(weight)):
        return False
    rows = x.shape[:-1].numel()
    return weight.shape[1:] == x.shape[-1:] and rows >= FEWEST_ROWS and rows * weight.numel() >= FEWEST_PRODUCTS


def matmul(x: Tensor, params: Params, *, run: Run = Run()) -> Tensor:
    weight = dense_weight(params, x.dtype, run)
    if _gains(x, weight):
        y = _product(x.flatten(0, -2), weight, by_token=True).unflatten(0, x.shape[:-1])
    else:
        y = linear(x, weight)
    return add_low_rank(y, x, params, run)
