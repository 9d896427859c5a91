"""The gated activation of the feed-forward layers."""

from torch import Tensor
from torch.nn.functional import silu

from ..backends import operator
from ..run import Run
from .linear import Params, then_linear


@operator()
def swiglu(x: Tensor, row_scale: Tensor | None = None, *, then: Params | None = None, run: Run = Run()) -> Tensor:
    """`silu(gate) * up` for `x = [gate | up]`: [..., 2I] -> [..., I], times `row_scale` [...], through `then`."""
    gate, up = x.chunk(2, -1)
    y = silu(gate) * up
    return then_linear(y if row_scale is None else (y * row_scale[..., None]).to(x.dtype), then, run)
