"""The operators whose Triton source serves Ascend as it serves CUDA: each is a plain pass over rows."""

from torch import Tensor

from ...core.autodiff import Kernel
from ...core.run import Run
from ..triton import losses
from ..triton.kernels import random_bits
from .vendor import require_dtype


def dropout(x: Tensor, rate: float, key: int | Tensor, first_row: int | Tensor, *, run: Run = Run()) -> Tensor:
    def drop(x: Tensor) -> Tensor:
        return random_bits.dropout(x, rate, key, first_row)

    require_dtype(x)
    return Kernel(lambda x: (drop(x), ()), lambda saved, needs, d_y: (drop(d_y),))(x)


OPERATORS = losses.OPERATORS | {"dropout": dropout}
