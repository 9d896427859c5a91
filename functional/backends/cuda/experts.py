"""Routed experts on grouped matmuls, between Triton kernels that move the tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...core.autodiff import Grads, Kernel, Needs, Saved
from ...core.dispatch import note_unfused
from ...core.numerics import autocasting, matmul_dtype
from ...core.run import Run
from ...ops.experts import Dispatch
from ...ops.linear import Params
from ...ops.lora import is_adapted
from ...ops.weight_formats import PLAIN
from ..triton.matmuls import Weight
from .kernels import routing
from .matmuls import GroupedMatmuls
from .pointwise import swiglu_backward, swiglu_forward
from .projection import Projection

ALIGNMENT = 8  # the grouped matmuls read rows in pieces of 16 bytes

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


def _matmul_forward(rows: Tensor, weight: Tensor, ends: Tensor) -> tuple[Tensor, Saved]:
    rows, weight = rows.contiguous(), weight.contiguous()
    return GroupedMatmuls(ends).forward(rows, Weight(weight)), (rows, weight, ends)


def _matmul_backward(saved: Saved, needs: Needs, dy: Tensor) -> Grads:
    rows, weight, ends = saved
    products, dy = GroupedMatmuls(ends), dy.contiguous()
    d_rows = products.input_grad(dy, Weight(weight)) if needs[0] else None
    return d_rows, products.weight_grad(dy, rows) if needs[1] else None


_matmul = Kernel(_matmul_forward, _matmul_backward)


def grouped_matmul(rows: Tensor, weight: Tensor, counts: Tensor, *, run: Run = Run()) -> Tensor:
    if autocasting(rows.device):
        rows, weight = rows.to(matmul_dtype(rows)), weight.to(matmul_dtype(rows))
    if not len(rows):
        return rows @ weight[0].T  # empty, but still joined to both in the backward
    outputs, inputs = weight.shape[1:]
    if inputs % ALIGNMENT or outputs % ALIGNMENT:  # as a small LoRA rank is
        rows = pad(rows, (0, -inputs % ALIGNMENT))
        weight = pad(weight, (0, -inputs % ALIGNMENT, 0, -outputs % ALIGNMENT))
    return _matmul(rows, weight, counts.cumsum(0, dtype=torch.int32))[:, :outputs]


def _experts_forward(*args: Any) -> tuple[Tensor, Saved]:
    """Keeps only the narrow pre-activations: the permuted tokens are as large as all of a layer's other activations."""
    gate_up = Projection(args)
    down = Projection(gate_up.rest)
    x, weights, dispatch = down.rest
    products, slots = GroupedMatmuls(dispatch.counts.cumsum(0, dtype=torch.int32)), dispatch.slots
    hidden = products.forward(routing.permute(x, slots), gate_up.weight)
    active, kept = swiglu_forward(hidden, weights.flatten().index_select(0, dispatch.order))
    y = routing.combine(products.forward(active, down.weight), slots)
    return y, (*gate_up.args, *down.args, x, slots, products.ends, *kept)


def _experts_backward(saved: Saved, needs: Needs, dy: Tensor) -> Grads:
    gate_up = Projection(saved)
    down = Projection(gate_up.rest)
    x, slots, ends, *kept = down.rest
    products, d_rows = GroupedMatmuls(ends), routing.permute(dy, slots)
    d_active = products.input_grad(d_rows, down.weight)
    trains_down = down.trains_weight(needs[gate_up.count :])
    (d_hidden, d_weights), active = swiglu_backward(tuple(kept), needs, d_active, replay=trains_down)
    assert d_hidden is not None and d_weights is not None
    d_down = None if active is None else products.weight_grad(d_rows, active)
    del d_rows, d_active, active
    dx = routing.combine(products.input_grad(d_hidden, gate_up.weight), slots)
    d_gate_up = products.weight_grad(d_hidden, routing.permute(x, slots)) if gate_up.trains_weight(needs) else None
    return *gate_up.as_arguments(d_gate_up, (), ()), *down.as_arguments(d_down, (), ()), dx, d_weights[slots]


_experts = Kernel(_experts_forward, _experts_backward)


def _obstacle(x: Tensor, gate_up: Params, down: Params, experts: int) -> str | None:
    if is_adapted(gate_up) or is_adapted(down):
        return "they have LoRA"
    held, *sizes = Weight.of(down).shape
    if held != experts:
        return "they are spread over ranks"
    if any(size % ALIGNMENT for size in sizes):
        return f"their sizes are not multiples of {ALIGNMENT}"
    dtypes = {weight.held.dtype for weight in map(Weight.of, (gate_up, down)) if weight.held_as is PLAIN}
    return None if dtypes | {matmul_dtype(x)} == {x.dtype} else "their inputs or weights would have to change dtype"


def routed_experts(x: Tensor, params: Params, weights: Tensor, dispatch: Dispatch, *, run: Run = Run()) -> Tensor:
    gate_up, down = params["gate_up"], params["down"]
    if run.decoding or not len(x):
        return NotImplemented
    if reason := _obstacle(x, gate_up, down, len(dispatch.counts)):
        note_unfused("the layer of routed experts", reason)
        return NotImplemented
    arguments = *Projection.arguments(gate_up, x.dtype, run), *Projection.arguments(down, x.dtype, run)
    return _experts(*arguments, x, weights, dispatch)


OPERATORS: dict[str, Callable[..., Any]] = {
    "permute": permute,
    "combine": combine,
    "grouped_matmul": grouped_matmul,
    "routed_experts": routed_experts,
}
