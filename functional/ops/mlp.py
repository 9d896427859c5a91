"""The feed-forward network and its gated activation."""

from torch import Tensor
from torch.nn.functional import silu

from ..core.dispatch import operator
from ..core.run import Run
from .linear import Params, linear, then_linear


@operator()
def swiglu(x: Tensor, row_scale: Tensor | None = None, *, then: Params | None = None, run: Run = Run()) -> Tensor:
    """`silu(gate) * up` for `x = [gate | up]`: [..., 2I] -> [..., I], times `row_scale` [...], through `then`."""
    gate, up = x.chunk(2, -1)
    y = silu(gate) * up
    return then_linear(y if row_scale is None else (y * row_scale[..., None]).to(x.dtype), then, run)


@operator()
def feed_forward(x: Tensor, gate_up: Params, down: Params, *, run: Run = Run()) -> Tensor:
    """[..., D] -> [..., D]."""
    return swiglu(linear(gate_up, x, run=run), then=down, run=run)
