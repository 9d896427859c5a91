"""The short causal convolution in front of the delta rule."""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from ..backends import operator
from ..context import Context
from ..numerics import widen
from ..run import Run


@operator()
def causal_conv(x: Tensor, weight: Tensor, context: Context, *, run: Run = Run()) -> Tensor:
    """`silu(sum(weight[:, -1 - lag] * x[t - lag]))` for each channel, with zeros before each document.

    `x` is [B, T, C], and may be a slice of a wider tensor; `weight` is [C, W].
    """
    taps = widen(weight).T.contiguous()
    width = len(taps)
    padded = pad(widen(x), (0, 0, width - 1, 0))
    y = widen(x) * taps[-1]
    for lag in range(1, width):
        earlier = padded[:, width - 1 - lag : -lag] * (context.positions >= lag)[..., None]
        y = torch.addcmul(y, earlier, taps[-1 - lag])
    return silu(y).to(x.dtype)
