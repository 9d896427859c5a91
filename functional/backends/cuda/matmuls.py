"""CUDA's ways to multiply by a weight, and which of them a run gets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ...core import compat
from ...core.run import Run
from ...ops.weight_formats import FP8, PLAIN
from ..triton.gpus import gpu_of
from ..triton.matmuls import TORCH, Matmuls, Weight
from .kernels import grouped_matmul
from .kernels.streamed_matmul import NARROW, streamed_matmul

# Beyond these numbers of rows, cuBLAS is faster, for FP8 even though the weight must be dequantised for it.
MOST_STREAMED_ROWS = {PLAIN: 16, FP8: 128}
MOST_NARROW_ROWS = 256  # a gate or a router is over so soon that starting it early matters most


class _Streamed(Matmuls):
    """For decoding. With few rows, the time of a product is that of reading its weight."""

    def forward(self, x: Tensor, weight: Weight, add_to: Tensor | None = None) -> Tensor:
        most = MOST_STREAMED_ROWS.get(weight.held_as, -1)
        if weight.held_as is PLAIN and weight.shape[0] <= NARROW:
            most = MOST_NARROW_ROWS
        if add_to is None and x.shape[:-1].numel() <= most:
            return streamed_matmul(x, weight.held, *weight.side)
        return super().forward(x, weight, add_to)


_STREAMED = _Streamed()


@cache
def _in_fp8() -> Matmuls:
    from .fp8_matmuls import Fp8Matmuls  # whose kernels cannot be imported with Ascend's Triton

    return Fp8Matmuls()


def chosen_by(run: Run) -> Matmuls:
    return _in_fp8() if run.matmul else _STREAMED if run.decoding else TORCH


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
