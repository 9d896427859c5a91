"""Norms, SwiGLU, dropout and AdamW on their Triton kernels."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core.autodiff import Grads, Kernel, Needs, Saved
from ...core.dispatch import REFERENCES, Declined
from ...core.run import Run
from ...ops.adamw import AdamLeaf, AdamStep
from ...ops.linear import Params
from ..triton.kernels import adamw, random_bits
from ..triton.kernels.sums import sum_rows
from ..triton.tiling import by_token
from .kernels import gated_norm, gating
from .kernels import rms_norm as norm
from .projection import Replaying

WIDEST_NORM = 16384
SMALL_LEAF = 1 << 20  # below this many values, launching a kernel takes longer than running it
MOST_LEAVES = 65535  # a grid's second axis


def _norm_forward(
    x: Tensor, update: Any, weight: Tensor, eps: float, offset: float, decoding: bool
) -> tuple[Any, Saved]:
    update, weight = None if update is None else update.contiguous(), weight.contiguous()
    stream, y = norm.forward(x.contiguous(), update, weight, eps, offset, decoding)
    # The stream is a result even when nothing was added, so that the backward adds its gradient in the same pass.
    stream = stream.view_as(stream)
    return (stream, y), (stream, weight, eps, offset)


def _norm_backward(saved: Saved, needs: Needs, d_stream: Tensor | None, dy: Tensor | None) -> Grads:
    stream, weight, eps, offset = saved
    if dy is None:
        return d_stream, d_stream, None
    d_stream = None if d_stream is None else d_stream.contiguous()
    dx, partial_sums = norm.backward(stream, weight, dy.contiguous(), d_stream, eps, offset)
    return dx, dx, sum_rows(partial_sums, weight.dtype) if needs[2] else None


_norm = Kernel(_norm_forward, _norm_backward)


def add_rms_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, eps: float = 1e-6, offset: float = 0.0, *, run: Run = Run()
) -> tuple[Tensor, Tensor]:
    if x.shape[-1] > WIDEST_NORM:
        raise Declined(f"a row is wider than {WIDEST_NORM}")
    if weight.shape != x.shape[-1:] or (update is not None and (update.shape, update.dtype) != (x.shape, x.dtype)):
        raise Declined("its arguments would have to be broadcast or cast")
    return _norm(x, update, weight, eps, offset, run.decoding)


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, offset: float = 0.0, *, run: Run = Run()) -> Tensor:
    return add_rms_norm(x, None, weight, eps, offset, run=run)[1]


def _gated_norm_forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Saved]:
    saved = (by_token(x, 2).contiguous(), by_token(gate.flatten(-2)), weight.contiguous(), eps)
    return gated_norm.forward(*saved).view(x.shape), saved


def _gated_norm_backward(saved: Saved, needs: Needs, dy: Tensor) -> Grads:
    x, gate, weight, eps = saved
    d_gate = gate.new_empty(gate.shape)
    dx, partial_sums, _ = gated_norm.backward(x, gate, weight, dy.contiguous(), d_gate, eps, replay=False)
    return dx.view(dy.shape), d_gate.view(dy.shape), sum_rows(partial_sums, weight.dtype)


_gated_norm = Kernel(_gated_norm_forward, _gated_norm_backward)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6, *, run: Run = Run()) -> Tensor:
    if gate.shape != x.shape or weight.shape != x.shape[-1:]:
        raise Declined("its arguments would have to be broadcast")
    if not x.numel():
        return (x * gate * weight).to(x.dtype)  # empty, but still joined to all three in the backward
    return _gated_norm(*torch.atleast_2d(x, gate), weight, eps).view(x.shape)


def swiglu_forward(x: Tensor, row_scale: Tensor | None) -> tuple[Tensor, Saved]:
    x, row_scale = by_token(x), None if row_scale is None else row_scale.contiguous()
    gate, up = x[:, None].chunk(2, -1)
    return gating.forward(gate, up, row_scale, silu=True), (x, row_scale)


def swiglu_backward(saved: Saved, needs: Needs, dy: Tensor, replay: bool) -> tuple[Grads, Tensor | None]:
    x, row_scale = saved
    dx = x.new_empty(x.shape)
    (gate, up), (d_gate, d_up) = x[:, None].chunk(2, -1), dx.chunk(2, -1)
    d_scale, y = gating.backward(gate, up, row_scale, True, dy, (d_gate, d_up), replay)
    return (dx, d_scale), y


_swiglu = Replaying("SwiGLU", swiglu_forward, swiglu_backward)


def swiglu(x: Tensor, row_scale: Tensor | None, projection: Params | None = None, *, run: Run = Run()) -> Tensor:
    if x.shape[-1] % 2 or x.ndim < 2 or (row_scale is not None and row_scale.shape != x.shape[:-1]):
        raise Declined("it needs rows of two equal halves, and one scale a row")
    return _swiglu(x, x.flatten(0, -2), None if row_scale is None else row_scale.flatten(), then=projection, run=run)


_dropout = Kernel(
    lambda x, *settings: (random_bits.dropout(x, *settings), settings),
    lambda settings, needs, dy: (random_bits.dropout(dy, *settings),),
)


def dropout(x: Tensor, rate: float, key: int | Tensor, first_row: int | Tensor, *, run: Run = Run()) -> Tensor:
    return _dropout(x, rate, key, first_row)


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
) -> None:
    if not all(tensor is None or tensor.is_contiguous() for tensor in (param, mu, nu, master)):
        raise Declined("a leaf is not contiguous")
    if step.scalars.dtype != torch.float32:
        raise Declined("some gradients are float64")
    adamw.update(param, grad.contiguous(), mu, nu, master, step, decay, salt)


def adamw_update_all(scalars: Tensor, leaves: list[AdamLeaf], step: AdamStep, *, run: Run = Run()) -> None:
    alone, together = [], defaultdict(list)
    for leaf in leaves:
        if leaf.param.numel() < SMALL_LEAF and all(map(Tensor.is_contiguous, tensors := leaf.tensors())):
            together[(leaf.master is None, *[tensor.dtype for tensor in tensors])].append(leaf)
        else:
            alone.append(leaf)
    REFERENCES["adamw_update_all"](scalars, alone, step, run=run)
    for alike in together.values():
        for first in range(0, len(alike), MOST_LEAVES):
            adamw.update_together(alike[first : first + MOST_LEAVES], step)


OPERATORS: dict[str, Callable[..., Any]] = {
    "rms_norm": rms_norm,
    "add_rms_norm": add_rms_norm,
    "gated_rms_norm": gated_rms_norm,
    "silu_gate": swiglu,
    "swiglu_linear": swiglu,
    "dropout": dropout,
    "adamw_update": adamw_update,
    "adamw_update_all": adamw_update_all,
}
