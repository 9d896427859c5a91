"""The feed-forward network's gated activation."""

from torch import Tensor
from torch.nn.functional import silu

from ..core.dispatch import operator
from ..core.run import Run
from .linear import Params, linear


def swiglu(x: Tensor, row_scale: Tensor | None = None, *, then: Params | None = None, run: Run = Run()) -> Tensor:
    """`silu(gate) * up`: [..., 2I] -> [..., I].

    Args:
        x: `[gate | up]`.
        row_scale: [...], which multiplies each row of the result.
        then: A projection to apply afterwards. `F.linear(then, F.swiglu(x))` gives the same, but on a GPU keeps the
            result of SwiGLU for the backward.
        run: Chooses the back end.
    """
    return silu_gate(x, row_scale, run=run) if then is None else swiglu_linear(x, row_scale, then, run=run)


@operator()
def silu_gate(x: Tensor, row_scale: Tensor | None, *, run: Run = Run()) -> Tensor:
    gate, up = x.chunk(2, -1)
    y = silu(gate) * up
    return y if row_scale is None else (y * row_scale[..., None]).to(x.dtype)


@operator()
def swiglu_linear(x: Tensor, row_scale: Tensor | None, projection: Params, *, run: Run = Run()) -> Tensor:
    return linear(projection, silu_gate(x, row_scale, run=run), run=run)
