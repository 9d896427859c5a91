"""CUDA's ways to multiply by a weight, and which of them a run gets."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...core import compat
from ...core.run import Run
from ...ops import fp8_matmul
from ...ops.weight_formats import FP8, PLAIN
from ..triton.gpus import gpu_of
from ..triton.matmuls import TORCH, Matmuls, Weight
from ..triton.tiling import by_token
from .fp8_matmuls import Fp8Matmuls, block_scaled_product, gains_from_block_scaling
from .kernels import grouped_matmul, split_matmul
from .kernels.streamed_matmul import NARROW, streamed_matmul

FEW_ROWS = 16
# Beyond these numbers of rows, cuBLAS is faster, for FP8 even though the weight must be dequantised for it.
MOST_STREAMED_ROWS = {PLAIN: FEW_ROWS, FP8: 128}
MOST_NARROW_ROWS = 256  # a gate or a router is over so soon that starting it early matters most
LEAST_ROWS_TO_CAST_WEIGHTS = 1024  # with fewer, the cast takes longer than an FP8 product saves


class _Decoding(Matmuls):
    """With few rows, the time of a product is that of reading its weight."""

    def forward(self, x: Tensor, weight: Weight, add_to: Tensor | None = None) -> Tensor:
        if add_to is not None or weight.held_as not in MOST_STREAMED_ROWS:
            return super().forward(x, weight, add_to)
        count = x.shape[:-1].numel()
        if count > FEW_ROWS and split_matmul.gains(rows := by_token(x), weight.held):
            return split_matmul.split_matmul(rows, weight.held, *weight.side).view(*x.shape[:-1], -1)
        is_narrow = weight.held_as is PLAIN and weight.shape[0] <= NARROW
        if count <= (MOST_NARROW_ROWS if is_narrow else MOST_STREAMED_ROWS[weight.held_as]):
            return streamed_matmul(x, weight.held, *weight.side)
        return super().forward(x, weight)


class _DecodingInFp8(_Decoding):
    """On Hopper an FP8 weight is multiplied as it is held. Otherwise only long prefills cast it, as training does."""

    def forward(self, x: Tensor, weight: Weight, add_to: Tensor | None = None) -> Tensor:
        if not fp8_matmul.gains(*weight.shape):
            return super().forward(x, weight, add_to)
        if add_to is None and weight.held_as is FP8 and split_matmul.suits(rows := by_token(x), weight.held):
            if gains_from_block_scaling(rows):
                return block_scaled_product(rows, weight.held, *weight.side).view(*x.shape[:-1], -1)
            return split_matmul.split_matmul(rows, weight.held, *weight.side, rounded=True).view(*x.shape[:-1], -1)
        if x.shape[:-1].numel() < LEAST_ROWS_TO_CAST_WEIGHTS:
            return super().forward(x, weight, add_to)
        return _IN_FP8.forward(x, weight, add_to)


_IN_FP8, _DECODING, _DECODING_IN_FP8 = Fp8Matmuls(), _Decoding(), _DecodingInFp8()


def chosen_by(run: Run) -> Matmuls:
    if run.decoding:
        return _DECODING_IN_FP8 if run.matmul else _DECODING
    return _IN_FP8 if run.matmul else TORCH


@dataclass(frozen=True)
class GroupedMatmuls:
    """The same three products for stacked experts [E, out, in]. Expert e has the rows up to `ends[e]`."""

    ends: Tensor

    def _by_torch(self, rows: Tensor) -> Callable[..., Tensor] | None:
        """torch's grouped matmul, where it is one kernel. Elsewhere it loops over the experts and waits for `ends`."""
        tuned = rows.is_cuda and rows.dtype == torch.bfloat16 and gpu_of(rows.device).has_large_matmuls
        return compat.grouped_mm if tuned else None

    def forward(self, rows: Tensor, weight: Weight) -> Tensor:
        if multiply := self._by_torch(rows):
            return multiply(rows, weight.dense(rows.dtype).mT, offs=self.ends)
        return grouped_matmul.product(rows, weight.dense(rows.dtype), self.ends, transposed=True)

    def input_grad(self, dy: Tensor, weight: Weight) -> Tensor:
        if multiply := self._by_torch(dy):
            return multiply(dy, weight.dense(dy.dtype), offs=self.ends)
        return grouped_matmul.product(dy, weight.dense(dy.dtype), self.ends, transposed=False)

    def weight_grad(self, dy: Tensor, rows: Tensor) -> Tensor:
        if multiply := self._by_torch(dy):
            return multiply(dy.T, rows, offs=self.ends)
        return grouped_matmul.weight_grad(dy, rows, self.ends)
