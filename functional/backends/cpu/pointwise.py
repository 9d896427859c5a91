"""The convolution, norms, SwiGLU and AdamW for the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from ...core.autodiff import Grads, Needs, Saved
from ...core.context import Context
from ...core.dispatch import Declined
from ...core.numerics import widen
from ...core.run import Run
from ...ops.adamw import AdamStep
from ...ops.norms import L2_EPS
from . import cpu_kernel

_silu_backward = torch.ops.aten.silu_backward


def _conv_forward(x: Tensor, taps: Tensor, positions: Tensor) -> tuple[Tensor, Saved]:
    """`x` is [N, C], and `taps` [W, C] are by lag."""
    mixed = x * taps[0]
    for lag in range(1, len(taps)):
        starts = (positions < lag).nonzero()[:, 0]  # the few tokens whose document is younger than this lag
        kept = mixed[starts]
        mixed[lag:].addcmul_(x[:-lag], taps[lag])
        mixed[starts] = kept
    return silu(mixed), (x if taps.requires_grad else None, taps, positions, mixed)


def _conv_backward(saved: Saved, needs: Needs, dy: Tensor) -> Grads:
    x, taps, positions, mixed = saved
    d_mixed = _silu_backward(dy, mixed)
    dx = d_mixed * taps[0]
    if needs[1]:
        products = d_mixed * x
        d_taps = [products.sum(0)]
    for lag in range(1, len(taps)):
        d_mixed[(positions < lag).nonzero()[:, 0]] = 0
        dx[:-lag].addcmul_(d_mixed[lag:], taps[lag])
        if needs[1]:
            d_taps.append(torch.mul(d_mixed[lag:], x[:-lag], out=products[lag:]).sum(0))
    return dx, torch.stack(d_taps) if needs[1] else None


_conv = cpu_kernel(_conv_forward, _conv_backward)


def causal_conv(x: Tensor, weight: Tensor, context: Context, *, run: Run = Run()) -> Tensor:
    wide = widen(x).flatten(0, 1)
    taps = weight.to(wide.dtype).flip(1).T.expand(-1, x.shape[-1]).contiguous()
    return _conv(wide, taps, context.positions.flatten()).view(x.shape).to(x.dtype)


def _norm_forward(x: Tensor, scale: Tensor, eps: float) -> tuple[Tensor, Saved]:
    inverse = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + eps).rsqrt()
    unit = x * inverse
    return unit * scale, (unit, inverse, scale)


def _norm_backward(saved: Saved, needs: Needs, dy: Tensor) -> Grads:
    unit, inverse, scale = saved
    products = dy * unit
    d_scale = products[None].sum_to_size(scale.shape)  # with no axis to sum, it would be `products`, which is reused
    along = (products @ scale)[..., None] / len(scale)
    return torch.mul(dy, scale, out=products).addcmul_(unit, along, value=-1).mul_(inverse), d_scale


_norm = cpu_kernel(_norm_forward, _norm_backward)


def _normed(x: Tensor, scale: Tensor, eps: float) -> Tensor:
    if scale.shape != x.shape[-1:]:
        raise Declined("its weight would have to be broadcast")
    x = widen(x)
    return _norm(x, scale.to(x.dtype), eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, offset: float = 0.0, *, run: Run = Run()) -> Tensor:
    return _normed(x, offset + widen(weight), eps).to(x.dtype)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6, *, run: Run = Run()) -> Tensor:
    return (_normed(x, weight, eps) * silu(widen(gate))).to(x.dtype)


def _unit_forward(x: Tensor) -> tuple[Tensor, Saved]:
    inverse = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() + L2_EPS).rsqrt()
    unit = x * inverse
    return unit, (unit, inverse)


def _unit_backward(saved: Saved, needs: Needs, dy: Tensor) -> Grads:
    unit, inverse = saved
    products = dy * unit
    return (torch.addcmul(dy, unit, products.sum(-1, keepdim=True), value=-1, out=products).mul_(inverse),)


_unit = cpu_kernel(_unit_forward, _unit_backward)


def l2_norm(x: Tensor, *, run: Run = Run()) -> Tensor:
    # The backward reads the kernel's result, and the caller may change its own in place.
    return _unit(widen(x)).to(x.dtype, copy=x.requires_grad)


def _swiglu_forward(x: Tensor) -> tuple[Tensor, Saved]:
    gate, up = x.chunk(2, -1)
    active = silu(gate)
    return active * up, (x, active)


def _swiglu_backward(saved: Saved, needs: Needs, dy: Tensor) -> Grads:
    x, active = saved
    dx = torch.empty_like(x)
    (gate, up), (d_gate, d_up) = x.chunk(2, -1), dx.chunk(2, -1)
    _silu_backward.grad_input(torch.mul(dy, up, out=d_gate), gate, grad_input=d_gate)
    torch.mul(dy, active, out=d_up)
    return (dx,)


_swiglu = cpu_kernel(_swiglu_forward, _swiglu_backward)


def silu_gate(x: Tensor, row_scale: Tensor | None, *, run: Run = Run()) -> Tensor:
    y = _swiglu(x)
    return y if row_scale is None else (y * row_scale[..., None]).to(x.dtype)


def adamw_update(
    param: Tensor,
    grad: Tensor,
    mu: Tensor,
    nu: Tensor,
    master: Tensor | None,
    step: AdamStep,
    decay: float,
    salt: int,
    *,
    run: Run = Run(),
) -> Any:
    """Reading the step's scalars costs nothing here. 16-bit state needs the reference's stochastic rounding."""
    weight = param if master is None else master
    if weight.element_size() == 2 or mu.dtype != weight.dtype:
        return NotImplemented
    scale, rate, mu_correction, nu_correction, live = step.scalars.tolist()
    if live:
        grad = widen(grad)
        if scale < 1e-10:  # its square could underflow
            grad, scale = grad * scale, 1.0
        mu.mul_(step.b1).add_(grad, alpha=(1 - step.b1) * scale)
        nu.mul_(step.b2).addcmul_(grad, grad, value=(1 - step.b2) * scale**2)
        # Rounded to the leaf's dtype first, so that an overflow gives infinite weights as elsewhere, not an exception.
        shrink, size = weight.new_tensor([rate * decay, -rate / mu_correction]).tolist()
        weight.sub_(weight, alpha=shrink)
        weight.addcdiv_(mu, (nu / nu_correction).sqrt_().add_(step.eps), value=size)
        param.copy_(weight)


TUNED: tuple[Callable[..., Any], ...] = (causal_conv, rms_norm, gated_rms_norm, l2_norm, silu_gate, adamw_update)
