"""Dropout whose mask is a function of a key and of each element's place in the step."""

import torch
from torch import Tensor

from ..core.dispatch import operator
from ..core.numerics import scramble
from ..core.run import Run

RESOLUTION = 1 << 24


@operator()
def dropout(x: Tensor, rate: float, key: int | Tensor, first_row: int | Tensor, *, run: Run = Run()) -> Tensor:
    """Zero a share `rate` of `x` [..., D], and scale the rest up. The rows of `x` are numbered from `first_row`."""
    rows = first_row + torch.arange(x.shape[:-1].numel(), dtype=torch.int32, device=x.device)
    columns = torch.arange(x.shape[-1], dtype=torch.int32, device=x.device)
    bits = scramble(scramble(rows ^ key)[:, None] + columns) & (RESOLUTION - 1)
    return torch.where(bits.view(x.shape) >= round(rate * RESOLUTION), x / (1 - rate), 0.0)
