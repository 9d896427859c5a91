"""CUDA's ways to multiply by a weight, and which of them a run gets."""

from dataclasses import dataclass

from torch import Tensor

from ...core import compat
from ...core.run import Run
from ...ops.weight_formats import FP8, PLAIN
from ..triton.matmuls import TORCH, Matmuls, Weight
from .kernels.streamed_matmul import streamed_matmul

# Beyond these numbers of rows, cuBLAS is faster, for FP8 even though the weight must be dequantised for it.
MOST_STREAMED_ROWS = {PLAIN: 16, FP8: 128}


class _Streamed(Matmuls):
    """For decoding. With few rows, the time of a product is that of reading its weight."""

    def forward(self, x: Tensor, weight: Weight, add_to: Tensor | None = None) -> Tensor:
        if add_to is None and x.shape[:-1].numel() <= MOST_STREAMED_ROWS.get(weight.held_as, -1):
            return streamed_matmul(x, weight.held, *weight.side)
        return super().forward(x, weight, add_to)


_STREAMED = _Streamed()


def chosen_by(run: Run) -> Matmuls:
    return _STREAMED if run.decoding else TORCH


@dataclass(frozen=True)
class GroupedMatmuls:
    """The same three products for stacked experts [E, out, in]. Expert e has the rows up to `ends[e]`."""

    ends: Tensor

    def _multiply(self, left: Tensor, right: Tensor) -> Tensor:
        assert compat.grouped_mm is not None
        return compat.grouped_mm(left, right, offs=self.ends)

    def forward(self, rows: Tensor, weight: Weight) -> Tensor:
        return self._multiply(rows, weight.dense(rows.dtype).mT)

    def input_grad(self, dy: Tensor, weight: Weight) -> Tensor:
        return self._multiply(dy, weight.dense(dy.dtype))

    def weight_grad(self, dy: Tensor, rows: Tensor) -> Tensor:
        return self._multiply(dy.T, rows)
