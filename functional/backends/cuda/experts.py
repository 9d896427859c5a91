"""Routed experts on torch's grouped matmul, between Triton kernels that move the tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...core.autodiff import Grads, Kernel, Needs, Saved
from ...core.dispatch import REFERENCES, Declined
from ...core.run import Run
from ...ops.experts import Dispatch
from ...ops.linear import Params
from .kernels import routing
from .pointwise import swiglu_backward, swiglu_forward
from .projection import expanded

ALIGNMENT = 8  # torch's grouped matmul reads rows in pieces of 16 bytes

_permute = Kernel(
    lambda x, slots: (routing.permute(x, slots), (slots,)), lambda saved, needs, dy: (routing.combine(dy, *saved),)
)
_combine = Kernel(
    lambda x, slots: (routing.combine(x, slots), (slots,)), lambda saved, needs, dy: (routing.permute(dy, *saved),)
)


def permute(x: Tensor, dispatch: Dispatch, *, run: Run = Run()) -> Tensor:
    return _permute(x, dispatch.slots)


def combine(rows: Tensor, dispatch: Dispatch, *, run: Run = Run()) -> Tensor:
    return _combine(rows, dispatch.slots)


def _can_group(rows: Tensor) -> bool:
    hopper = rows.is_cuda and torch.cuda.get_device_capability(rows.device) >= (9, 0)
    return hopper and rows.dtype == torch.bfloat16 and hasattr(torch, "_grouped_mm")


def _grouped(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return torch._grouped_mm(left, right, offs=ends)


def _matmul_forward(rows: Tensor, weight: Tensor, ends: Tensor) -> tuple[Tensor, Saved]:
    rows, weight = rows.contiguous(), weight.contiguous()
    return _grouped(rows, weight.mT, ends), (rows, weight, ends)


def _matmul_backward(saved: Saved, needs: Needs, dy: Tensor) -> Grads:
    (rows, weight, ends), dy = saved, dy.contiguous()
    return _grouped(dy, weight, ends) if needs[0] else None, _grouped(dy.T, rows, ends) if needs[1] else None


_matmul = Kernel(_matmul_forward, _matmul_backward)


def grouped_matmul(rows: Tensor, weight: Tensor, counts: Tensor, *, run: Run = Run()) -> Tensor:
    if not _can_group(rows):
        raise Declined("torch's grouped matmul needs bfloat16 on a Hopper GPU or a newer one")
    if not len(rows):
        return rows @ weight[0].T  # empty, but still joined to both in the backward
    outputs, inputs = weight.shape[1:]
    if inputs % ALIGNMENT or outputs % ALIGNMENT:  # as a small LoRA rank is
        rows = pad(rows, (0, -inputs % ALIGNMENT))
        weight = pad(weight, (0, -inputs % ALIGNMENT, 0, -outputs % ALIGNMENT))
    return _matmul(rows, weight, counts.cumsum(0, dtype=torch.int32))[:, :outputs]


def _experts_forward(
    x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, gate_up_scale: Any, down_scale: Any, dispatch: Dispatch
) -> tuple[Tensor, Saved]:
    """Keeps only the narrow pre-activations: the permuted tokens are as large as all of a layer's other activations."""
    ends, slots = dispatch.counts.cumsum(0, dtype=torch.int32), dispatch.slots
    hidden = _grouped(routing.permute(x, slots), expanded(gate_up, gate_up_scale, x.dtype).mT, ends)
    active, kept = swiglu_forward(hidden, weights.flatten().index_select(0, dispatch.order))
    y = routing.combine(_grouped(active, expanded(down, down_scale, x.dtype).mT, ends), slots)
    return y, (x, gate_up, down, gate_up_scale, down_scale, slots, ends, *kept)


def _experts_backward(saved: Saved, needs: Needs, dy: Tensor) -> Grads:
    x, gate_up, down, gate_up_scale, down_scale, slots, ends, *kept = saved
    d_rows = routing.permute(dy, slots)
    d_active = _grouped(d_rows, expanded(down, down_scale, x.dtype), ends)
    (d_hidden, d_weights), active = swiglu_backward(tuple(kept), needs, d_active, needs[3])
    assert d_hidden is not None and d_weights is not None
    d_down = None if active is None else _grouped(d_rows.T, active, ends)
    del d_rows, d_active, active
    dx = routing.combine(_grouped(d_hidden, expanded(gate_up, gate_up_scale, x.dtype), ends), slots)
    return dx, d_weights[slots], _grouped(d_hidden.T, routing.permute(x, slots), ends) if needs[2] else None, d_down


_experts = Kernel(_experts_forward, _experts_backward)


def routed_experts(x: Tensor, params: Params, weights: Tensor, dispatch: Dispatch, *, run: Run = Run()) -> Tensor:
    gate_up, down = params["gate_up"], params["down"]
    plain = gate_up.keys() | down.keys() <= {"weight", "scale"} and len(down["weight"]) == len(dispatch.counts)
    aligned = not any(size % ALIGNMENT for size in down["weight"].shape[1:])
    if run.decoding or not (plain and aligned and len(x) and _can_group(x)):
        return REFERENCES["routed_experts"](x, params, weights, dispatch, run=run)  # the same operators, one by one
    return _experts(x, weights, gate_up["weight"], down["weight"], gate_up.get("scale"), down.get("scale"), dispatch)


OPERATORS: dict[str, Callable[..., Any]] = {
    "permute": permute,
    "combine": combine,
    "grouped_matmul": grouped_matmul,
    "routed_experts": routed_experts,
}
