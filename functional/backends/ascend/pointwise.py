"""Norms, rotary positions and SwiGLU. They are our own kernels wherever torch_npu's would need casts around them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core.autodiff import Grads, Kernel, Needs, Saved
from ...core.dispatch import Declined
from ...core.run import Run
from ..triton.tiling import by_token
from .kernels import norm_rope as rope
from .kernels import rms_norm as norm
from .kernels import scaled_swiglu
from .vendor import require_dtype, vendor


def _contiguous(x: Tensor | None) -> Any:
    return None if x is None else x.contiguous()


def _norm_forward(x: Tensor, update: Any, weight: Tensor, eps: float, offset: float) -> tuple[Any, Saved]:
    weight = weight.contiguous()
    stream, y = norm.forward(x.contiguous(), _contiguous(update), weight, eps, offset)
    stream = stream.view_as(stream)  # a result even without an update, so that its gradient is added in the same pass
    return (stream, y), (stream, weight, eps, offset)


def _norm_backward(saved: Saved, needs: Needs, d_stream: Tensor | None, d_y: Tensor | None) -> Grads:
    if d_y is None:
        return d_stream, d_stream, None
    stream, weight, eps, offset = saved
    d_x, d_weight = norm.backward(stream, weight, eps, offset, d_y.contiguous(), _contiguous(d_stream), needs[2])
    return d_x, d_x, d_weight


def add_rms_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, eps: float = 1e-6, offset: float = 0.0, *, run: Run = Run()
) -> tuple[Tensor, Tensor]:
    if update is not None and (update.shape, update.dtype) != (x.shape, x.dtype):
        return NotImplemented  # torch adds them, and the norm comes back here
    require_dtype(x)
    if x.shape[-1] > norm.WIDEST_ROW or weight.shape != x.shape[-1:]:
        raise Declined(f"it takes rows of up to {norm.WIDEST_ROW} channels, and one weight a channel")
    return Kernel(_norm_forward, _norm_backward)(x, update, weight, eps, offset)


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, offset: float = 0.0, *, run: Run = Run()) -> Tensor:
    return add_rms_norm(x, None, weight, eps, offset, run=run)[1]


def _rope_forward(x: Tensor, weight: Any, cos: Tensor, sin: Tensor, eps: float, offset: float) -> tuple[Tensor, Saved]:
    angles = (by_token(table.expand(*x.shape[:-2], -1)).contiguous() for table in (cos, sin))
    saved: Any = (by_token(x, 2), _contiguous(weight), *angles, eps, offset)
    return rope.forward(*saved).view(x.shape), saved


def _rope_backward(saved: Any, needs: Needs, d_y: Tensor) -> Grads:
    d_x, d_weight = rope.backward(*saved, d_y=d_y.contiguous(), trains=needs[1])  # type: ignore[misc]
    return d_x.view(d_y.shape), d_weight


def norm_rope(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    offset: float = 0.0,
    *,
    run: Run = Run(),
) -> Tensor:
    require_dtype(x)
    if not 0 < 2 * cos.shape[-1] <= x.shape[-1] <= rope.WIDEST_ROTATED_HEAD:
        raise Declined(f"it cannot rotate {2 * cos.shape[-1]} of a head's {x.shape[-1]} channels")
    if (weight is not None and weight.shape != x.shape[-1:]) or cos.requires_grad or sin.requires_grad:
        raise Declined("it needs one weight a channel, and angles that are not learned")
    return Kernel(_rope_forward, _rope_backward)(x, weight, cos, sin, eps, offset)


def _swiglu_forward(x: Tensor, row_scale: Tensor) -> tuple[Tensor, Saved]:
    saved = x.contiguous(), row_scale.contiguous()
    return scaled_swiglu.forward(*saved), saved


def _swiglu_backward(saved: Saved, needs: Needs, d_y: Tensor) -> Grads:
    x, row_scale = saved
    return scaled_swiglu.backward(x, row_scale, d_y.contiguous())


def _vendor_swiglu_forward(x: Tensor) -> tuple[Tensor, Saved]:
    x = x.contiguous()  # the operator takes no strides, and its own derivative would hand it those of the cotangent
    return torch.ops.npu.npu_swiglu(x), (x,)


def _vendor_swiglu_backward(saved: Saved, needs: Needs, d_y: Tensor) -> Grads:
    return (torch.ops.npu.npu_swiglu_backward(d_y.contiguous(), *saved),)


def silu_gate(x: Tensor, row_scale: Tensor | None, *, run: Run = Run()) -> Tensor:
    require_dtype(x)
    if x.shape[-1] % 2 or (row_scale is not None and row_scale.shape != x.shape[:-1]):
        raise Declined("it needs rows of two equal halves, and one scale a row")
    if row_scale is not None:
        return Kernel(_swiglu_forward, _swiglu_backward)(x, row_scale)
    vendor("npu_swiglu")
    if x.shape[-1] * x.itemsize % 64:
        raise Declined("npu_swiglu's derivative needs rows of a multiple of 64 bytes")
    # The operator excludes an empty tensor, which on a mesh a rank may have. The reference then has nothing to do.
    return Kernel(_vendor_swiglu_forward, _vendor_swiglu_backward)(x) if x.numel() else NotImplemented


OPERATORS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (rms_norm, add_rms_norm, norm_rope, silu_gate)}
