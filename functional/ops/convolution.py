"""The short causal convolution in front of the delta rule."""

from torch import Tensor
from torch.nn.functional import silu

from ..core.context import Context
from ..core.dispatch import operator
from ..core.numerics import widen
from ..core.run import Run


@operator()
def causal_conv(x: Tensor, weight: Tensor, context: Context, *, run: Run = Run()) -> Tensor:
    """`silu(sum(weight[:, -1 - lag] * x[t - lag]))` for each channel, with zeros before each document.

    `x` is [B, T, C], and may be a slice of a wider tensor; `weight` is [C, W].
    """
    wide, (oldest, *later) = widen(x), widen(weight).T.contiguous()
    continues = (context.positions > 0)[..., None].to(wide.dtype)
    y = wide * oldest
    for tap in later:  # Horner's rule: the sum so far moves on one token, unless a document starts there
        y = y.roll(1, 1) * continues + wide * tap
    return silu(y).to(x.dtype)
