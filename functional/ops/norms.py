"""Root-mean-square norms."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from ..core.dispatch import operator
from ..core.numerics import widen
from ..core.run import Run

L2_EPS = 1e-6


def _rms(x: Tensor, eps: float) -> Tensor:
    x = widen(x)
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) / x.shape[-1] + eps)


@operator()
def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, offset: float = 0.0, *, run: Run = Run()) -> Tensor:
    """`rms(x) * (offset + weight)` over the last axis, computed in float32. Qwen3.5's weights have `offset=1`."""
    return (_rms(x, eps) * (offset + widen(weight))).to(x.dtype)


@operator()
def add_rms_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, eps: float = 1e-6, offset: float = 0.0, *, run: Run = Run()
) -> tuple[Tensor, Tensor]:
    """Add `update` to the residual stream `x`. Returns the new stream, and its `rms_norm`."""
    stream = x if update is None else x + update
    return stream, rms_norm(stream, weight, eps, offset, run=run)


@operator()
def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6, *, run: Run = Run()) -> Tensor:
    """`rms(x) * weight * silu(gate)` for each head: `x` and `gate` are [B, T, H, D], and `weight` is [D]."""
    return (_rms(x, eps) * widen(weight) * silu(widen(gate))).to(x.dtype)


@operator()
def l2_norm(x: Tensor, *, run: Run = Run()) -> Tensor:
    """Unit length along the last axis."""
    wide = widen(x)
    return (wide * torch.rsqrt((wide * wide).sum(-1, keepdim=True) + L2_EPS)).to(x.dtype)
