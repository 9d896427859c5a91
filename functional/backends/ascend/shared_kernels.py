"""The operators whose Triton source serves Ascend as it serves CUDA: each is a plain pass over rows."""

from typing import Any

import torch
from torch import Tensor

from ...core.autodiff import Kernel
from ...core.dispatch import Declined
from ...core.run import Run
from ..triton import losses
from ..triton.kernels import adamw, random_bits
from . import pointwise
from .vendor import require_dtype


def dropout(x: Tensor, rate: float, key: int | Tensor, first_row: int | Tensor, *, run: Run = Run()) -> Tensor:
    def drop(x: Tensor) -> Tensor:
        return random_bits.dropout(x, rate, key, first_row)

    require_dtype(x)
    return Kernel(lambda x: (drop(x), ()), lambda saved, needs, d_y: (drop(d_y),))(x)


def adamw_update(
    param: Tensor, grad: Tensor, mu: Tensor, nu: Tensor, master: Tensor | None, *settings: Any, run: Run = Run()
) -> None:
    """torch_npu's operator where all state is float32; it cannot round stochastically, as 16-bit state needs."""
    state = mu, nu, param if master is None else master
    if all(x.dtype == torch.float32 for x in state):
        pointwise.adamw_update(param, grad, mu, nu, master, *settings)
    elif all(x.is_contiguous() for x in (param, *state)):
        adamw.update(param, grad.contiguous(), mu, nu, master, *settings)
    else:
        raise Declined("a leaf is not contiguous")


OPERATORS = losses.OPERATORS | {"dropout": dropout, "adamw_update": adamw_update}
