"""The operators whose Triton source serves Ascend as it serves CUDA: each is a plain pass over rows."""

from typing import Any

import torch
from torch import Tensor

from . import ascend_layers, cuda_losses, cuda_pointwise


def adamw_update(
    param: Tensor, grad: Tensor, mu: Tensor, nu: Tensor, master: Tensor | None, *args: Any, **kwargs: Any
) -> None:
    """torch_npu's operator cannot round stochastically, which 16-bit moments and weights need."""
    all_wide = all(x.dtype == torch.float32 for x in (mu, nu, param if master is None else master))
    (ascend_layers if all_wide else cuda_pointwise).adamw_update(param, grad, mu, nu, master, *args, **kwargs)


OPERATORS = cuda_losses.OPERATORS | {"dropout": cuda_pointwise.dropout, "adamw_update": adamw_update}
