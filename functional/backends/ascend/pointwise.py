"""Norms, SwiGLU, rotary positions and AdamW on torch_npu's operators."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.dispatch import Declined
from ...core.run import Run
from ...ops.adamw import AdamLeaf, AdamStep
from ...ops.adamw import adamw_update as any_adamw_update
from ...ops.norms import rms_norm as any_rms_norm
from .vendor import looped, require_dtype, vendor


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, offset: float = 0.0, *, run: Run = Run()) -> Tensor:
    norm = vendor("npu_rms_norm")
    require_dtype(x)
    # The operator wants one type for both, and 1 + weight in bfloat16 would lose most of the weight's bits.
    dtype = x.dtype if not offset and weight.dtype == x.dtype else torch.float32

    def apply(x: Tensor, weight: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(dtype)
        y: Tensor = norm(rows, weight.to(dtype) + offset, eps)[0]
        return y.to(x.dtype).view(x.shape)

    return looped(apply, x, weight)


def silu_gate(x: Tensor, row_scale: Tensor | None, *, run: Run = Run()) -> Tensor:
    activation = vendor("npu_swiglu")
    require_dtype(x)
    y = looped(activation, x)
    return y if row_scale is None else (y * row_scale[..., None]).to(x.dtype)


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
    rotate, rotated = vendor("npu_rotary_mul"), 2 * cos.shape[-1]
    require_dtype(x)
    if not 0 < rotated < 896 or x.shape[2] >= 1000:
        raise Declined(f"npu_rotary_mul cannot rotate {rotated} channels of {x.shape[2]} heads")
    wide = x.float() if weight is None else any_rms_norm(x.float(), weight, eps, offset, run=run)

    def apply(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        # All tokens as one row, since the operator limits the rows but not their length.
        cos, sin = (t.float().expand(*x.shape[:2], -1).repeat(1, 1, 2).view(1, -1, 1, rotated) for t in (cos, sin))
        return rotate(x.flatten(0, 1)[None].contiguous(), cos, sin).view(x.shape)

    front, rest = wide.split([rotated, x.shape[-1] - rotated], -1)
    return torch.cat([looped(apply, front, cos, sin).to(x.dtype), rest.to(x.dtype)], -1)


def adamw_update(
    param: Tensor,
    grad: Tensor,
    mu: Tensor,
    nu: Tensor,
    master: Tensor | None,
    step: "AdamStep | _OnHost",
    decay: float,
    salt: int,
    *,
    run: Run = Run(),
) -> None:
    update = vendor("npu_apply_adam_w")
    weights = param if master is None else master
    require_dtype(weights, mu, nu, among=(torch.float32,))  # it would round small updates of 16-bit leaves away
    if not step.b1 or not step.b2:
        raise Declined("npu_apply_adam_w cannot take a beta of 0")
    scale, rate, first_correction, second_correction, live = (
        step.values() if isinstance(step, _OnHost) else step.scalars.tolist()
    )
    if not live or not param.numel():
        return
    # The operator multiplies each power by its beta once more.
    powers = (1 - first_correction) / step.b1, (1 - second_correction) / step.b2
    scaled = grad.float() if scale == 1 else grad.float() * scale
    update(*powers, rate, decay, step.b1, step.b2, step.eps, scaled, None, False, False, out=(weights, mu, nu))
    if master is not None:
        param.copy_(master)


class _OnHost(NamedTuple):
    """An `AdamStep` whose scalars the host reads at most once."""

    scalars: Tensor
    key: Tensor
    b1: float
    b2: float
    eps: float
    values: Callable[[], list[float]]


def adamw_update_all(scalars: Tensor, leaves: list[AdamLeaf], step: AdamStep, *, run: Run = Run()) -> None:
    """The operator takes Python numbers. Reading them here makes the host wait once a step, not once a leaf."""
    shared: Any = _OnHost(*step, cache(scalars.tolist))
    for param, grad, mu, nu, master, decay, salt in leaves:
        any_adamw_update(param, grad, mu, nu, master, shared, decay, salt, run=run)


OPERATORS = {f.__name__: f for f in (rms_norm, silu_gate, norm_rope, adamw_update, adamw_update_all)}
