"""The three matrix products of a projection. Fused nodes call these, so that another way to multiply has one home."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...core.run import Run
from ...ops.weight_formats import PLAIN, Params, WeightFormat, format_of

_TRITON = Run("triton")
_MIXED_MATMUL = hasattr(torch.ops.aten.addmm, "dtype_out")


class Weight(NamedTuple):
    """A projection's weight as it is held."""

    held: Tensor
    held_as: WeightFormat = PLAIN
    side: tuple[Tensor, ...] = ()

    @classmethod
    def of(cls, projection: Params) -> "Weight":
        held_as = format_of(projection)
        return cls(projection["weight"], held_as, tuple([projection[name] for name in held_as.side_leaves]))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.held_as.shape(self.held)

    def dense(self, dtype: torch.dtype) -> Tensor:
        """A quantised weight is multiplied out once in each direction, and never kept."""
        if self.held_as is PLAIN:
            return self.held
        return self.held_as.decode(self.held, *self.side, dtype=dtype, run=_TRITON)


class Matmuls:
    """torch's own products, for rows `x` [N, in] and `dy` [N, out]. With `add_to`, each adds to it in place."""

    def in_fp8(self, weight: Weight) -> bool:
        return False

    def adds_low_rank(self, weight: Weight, rank: int) -> bool:
        """Whether `forward_plus` and `input_grad_plus` spare a pass over their result."""
        return False

    def forward_plus(self, x: Tensor, weight: Weight, thin: Tensor, b: Tensor) -> Tensor:
        """`x @ weight.T + thin @ b.T`."""
        return self.forward(x, weight, thin @ b.T)

    def input_grad_plus(self, dy: Tensor, weight: Weight, d_thin: Tensor, a: Tensor) -> Tensor:
        """`dy @ weight + d_thin @ a`."""
        return self.input_grad(dy, weight, d_thin @ a)

    def forward(self, x: Tensor, weight: Weight, add_to: Tensor | None = None) -> Tensor:
        """`x @ weight.T`."""
        matrix = weight.dense(x.dtype)
        return linear(x, matrix) if add_to is None else add_to.addmm_(x, matrix.T)

    def input_grad(self, dy: Tensor, weight: Weight, add_to: Tensor | None = None) -> Tensor:
        """`dy @ weight`."""
        matrix = weight.dense(dy.dtype)
        return dy @ matrix if add_to is None else add_to.addmm_(dy, matrix)

    def weight_grad(self, dy: Tensor, x: Tensor) -> Tensor:
        """`dy.T @ x`."""
        return dy.T @ x

    def summed_weight_grad(self, dy: Tensor, x: Tensor, add_to: Tensor | None) -> Tensor:
        """`weight_grad` of some of the rows, in float32, so that the sum over many such chunks loses nothing."""
        if not (_MIXED_MATMUL and x.is_cuda and x.element_size() == 2):
            return self.weight_grad(dy, x).float() if add_to is None else add_to.add_(self.weight_grad(dy, x))
        if add_to is None:
            return torch.mm(dy.T, x, out_dtype=torch.float32)
        return torch.addmm(add_to, dy.T, x, out_dtype=torch.float32, out=add_to)


TORCH = Matmuls()
