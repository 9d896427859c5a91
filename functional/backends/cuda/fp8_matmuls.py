"""The products of `ops/fp8_matmul.py`: on Hopper in a kernel that also adds LoRA's, and elsewhere in torch's."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from ...core import compat
from ...ops.fp8 import BLOCK
from ...ops.fp8_matmul import gains
from ...ops.weight_formats import FP8, PLAIN
from ..triton.gpus import HOPPER, gpu_of, require_fp8_matmuls
from ..triton.matmuls import Matmuls, Weight
from .kernels import float8

Cast = tuple[Tensor, Tensor]  # codes and their scales
Factors = tuple[Tensor, Tensor] | None  # `thin` [N, r] and `wide` [M, r], whose product is added
LEAST_BLOCK_SCALED_ROWS = 1024  # On an H100, cuBLAS and `split_matmul` are about equally fast at this many rows.
_CUBLAS_SCALES_BLOCKS = TorchVersion(torch.version.cuda or "0") >= "12.9"


class Fp8Matmuls(Matmuls):
    def __init__(self) -> None:
        self._latest: dict[Any, Cast] = {}  # the cast of the last `dy`, for as long as that lives

    def in_fp8(self, weight: Weight) -> bool:
        return gains(*weight.shape)

    def adds_low_rank(self, weight: Weight, rank: int) -> bool:
        return self.in_fp8(weight) and _gains_from_adding(rank, *weight.shape)

    def forward(self, x: Tensor, weight: Weight, add_to: Tensor | None = None, low_rank: Factors = None) -> Tensor:
        if not (self.in_fp8(weight) and x.numel()):
            return super().forward(x, weight, add_to)
        require_fp8_matmuls(x.device)
        rows = float8.cast_rows(x.reshape(-1, x.shape[-1]))
        y = _product(rows, _by_row(weight, x.dtype), x.dtype, add_to, low_rank)
        return y.view(*x.shape[:-1], -1)

    def input_grad(self, dy: Tensor, weight: Weight, add_to: Tensor | None = None, low_rank: Factors = None) -> Tensor:
        if not (self.in_fp8(weight) and dy.numel()):
            return super().input_grad(dy, weight, add_to)
        is_held = weight.held_as is FP8
        transposed = float8.transposed(*((weight.held, *weight.side) if is_held else _by_row(weight, dy.dtype)))
        return _product(self._cotangent(dy, keep=not is_held), transposed, dy.dtype, add_to, low_rank)

    def forward_plus(self, x: Tensor, weight: Weight, thin: Tensor, b: Tensor) -> Tensor:
        return self.forward(x, weight, low_rank=(thin, b))

    def input_grad_plus(self, dy: Tensor, weight: Weight, d_thin: Tensor, a: Tensor) -> Tensor:
        if not (self.in_fp8(weight) and _gains_from_adding(len(a), *weight.shape[::-1])):
            return super().input_grad_plus(dy, weight, d_thin, a)
        return self.input_grad(dy, weight, low_rank=(d_thin, a.T))

    def weight_grad(self, dy: Tensor, x: Tensor) -> Tensor:
        if not (gains(dy.shape[1], x.shape[1]) and dy.numel()):
            return super().weight_grad(dy, x)
        (left, left_scale), (right, right_scale) = (
            float8.transposed(*cast) for cast in (self._cotangent(dy, keep=False), float8.cast_rows(x))
        )
        return compat.scaled_mm(left, right.T, left_scale, right_scale, dy.dtype)

    def _cotangent(self, dy: Tensor, keep: bool) -> Cast:
        """Both products of a backward read `dy`, and the first may `keep` its cast for the second."""
        latest, self._latest = self._latest, {}
        cast = next((cast for held, cast in latest.items() if held() is dy), None) or float8.cast_rows(dy)
        if keep:
            kept = self._latest
            kept[weakref.ref(dy, kept.pop)] = cast
        return cast


def gains_from_block_scaling(x: Tensor) -> bool:
    """Whether, on Hopper, cuBLAS multiplies the rows `x` by a block-FP8 weight faster than `split_matmul` does."""
    return _CUBLAS_SCALES_BLOCKS and len(x) >= LEAST_BLOCK_SCALED_ROWS and x.shape[1] % BLOCK == 0


def block_scaled_product(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """[N, in] -> [N, out], with `x` rounded to FP8.

    cuBLAS needs the number of rows to be a multiple of four, and the scales of both operands in block-major order.
    """
    codes, scales = float8.cast_rows(x, spare=-len(x) % 4)
    by_block = scales.repeat(scale.shape[1], 1).T
    return compat.scaled_mm(codes, weight.T, by_block, scale.T.contiguous(), x.dtype)[: len(x)]


def _gains_from_adding(rank: int, outputs: int, inputs: int) -> bool:
    """A second product slows the kernel's main loop by a fifth. It pays where the result is the wider side."""
    return rank <= float8.HIGHEST_RANK and outputs > inputs


def _by_row(weight: Weight, dtype: torch.dtype) -> Cast:
    if weight.held_as is FP8:
        return float8.cast_rows(weight.held, weight.side[0])
    return float8.cast_rows(weight.held if weight.held_as is PLAIN else weight.dense(dtype))


def _product(x: Cast, weight: Cast, dtype: torch.dtype, add_to: Tensor | None, low_rank: Factors) -> Tensor:
    rows, columns = len(x[0]), len(weight[0])
    if gpu_of(x[0].device).capability == HOPPER and dtype.itemsize == 2:
        out = x[0].new_empty((rows, columns), dtype=dtype) if add_to is None else add_to
        return float8.product(*x, *weight, out, add_to is not None, low_rank)
    scales = x[1][:, None], weight[1].expand(1, columns).contiguous()
    y = compat.scaled_mm(x[0], weight[0].T, *scales, torch.bfloat16).to(dtype)
    if low_rank is not None:
        y.addmm_(low_rank[0], low_rank[1].T)
    return y if add_to is None else add_to.add_(y)
