"""The convolution and the delta rule on their Triton kernels, alone and fused into GatedDeltaNet."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..context import Context
from ..kernel import Grads, Kernel, Needs, Saved
from ..kernels import conv, delta_rule, delta_rule_backward, gated_norm
from ..kernels.tiling import by_token
from ..ops.delta_net import DeltaHeads, decay_and_beta
from ..ops.linear import Params
from ..run import Run
from . import Declined
from .cuda_projection import Replaying

ALIGNMENT = 16  # the copy engine's unit, in bytes


def _check_conv(weight: Tensor, channels: int) -> None:
    if weight.ndim != 2 or len(weight) != channels or weight.shape[1] > conv.WIDEST:
        raise Declined(f"it needs one row of at most {conv.WIDEST} taps for each channel")


def _check_heads(key_dim: int, value_dim: int, dtype: torch.dtype) -> None:
    if any(dim * dtype.itemsize % ALIGNMENT for dim in (key_dim, value_dim)):
        raise Declined(f"heads of {key_dim} and {value_dim} channels in {dtype} are not multiples of {ALIGNMENT} bytes")
    if key_dim * dtype.itemsize > delta_rule.LARGEST_KEY_BYTES:
        raise Declined(f"keys of {key_dim} channels in {dtype} do not fit shared memory")


def _conv_forward(x: Tensor, weight: Tensor, positions: Tensor) -> tuple[Tensor, Saved]:
    saved = (by_token(x), weight.contiguous(), positions.contiguous())
    return conv.forward(*saved).view(x.shape), saved


def _conv_backward(saved: Saved, needs: Needs, dy: Tensor) -> Grads:
    x, weight, positions = saved
    dx = x.new_empty(x.shape)
    return dx.view(dy.shape), conv.backward(x, weight, positions, by_token(dy), dx)


_conv = Kernel(_conv_forward, _conv_backward)


def causal_conv(x: Tensor, weight: Tensor, context: Context, *, run: Run = Run()) -> Tensor:
    _check_conv(weight, x.shape[-1])
    return _conv(x, weight, context.positions)


def _by_segment(states: Tensor | None, context: Context) -> Tensor | None:
    """Documents' states as float32 [segments, ...]. Padding starts from zeros."""
    if states is None:
        return None
    zeros = states.new_zeros((len(context.boundaries) - 1, *states.shape[1:]), dtype=torch.float32)
    return zeros.index_copy_(0, context.document_index, states.float())


def _aligned(x: Tensor) -> Tensor:
    """[B, T, H, D] as [N, H, D], copied only if the copy engine could not address it."""
    x = by_token(x, 2)
    if any(size * x.element_size() % ALIGNMENT or not size for size in x.stride()[:2]) or x.data_ptr() % ALIGNMENT:
        return x.clone(memory_format=torch.contiguous_format)
    return x


def _rule_forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Tensor | None, context: Context
) -> tuple[tuple[Tensor, Tensor], Saved]:
    shape, initial = v.shape, _by_segment(initial, context)
    q, k, v = _aligned(q), _aligned(k), _aligned(v)
    chunks = delta_rule.prepare(q, k, v, g.contiguous(), beta.contiguous(), context, half_inverse=False)
    final = g.new_empty((len(context.boundaries) - 1, v.shape[1], k.shape[2], v.shape[2]))
    out = delta_rule.scan(q, k, v, chunks, context, v.new_empty(v.shape), initial, final)
    return (out.view(shape), final.index_select(0, context.document_index)), (q, k, v, initial, context, *chunks)


def _rule_backward(saved: Saved, needs: Needs, d_out: Tensor | None, d_final: Tensor | None) -> Grads:
    q, k, v, initial, context, *chunks = saved
    d_out = v.new_zeros(v.shape) if d_out is None else _aligned(d_out.contiguous())
    grads = delta_rule_backward.backward(
        q, k, v, delta_rule.Chunks(*chunks), context, d_out, initial, _by_segment(d_final, context)
    )
    qk = grads.qk if k.shape[1] == v.shape[1] else grads.qk.unflatten(2, (k.shape[1], -1)).sum(3)
    by_row = (x.unflatten(0, (context.rows, context.length)) for x in (*qk.unbind(1), grads.v, grads.g, grads.beta))
    return *by_row, None if grads.initial is None else grads.initial.index_select(0, context.document_index)


_rule = Kernel(_rule_forward, _rule_backward)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    context: Context,
    initial_state: Tensor | None = None,
    *,
    run: Run = Run(),
) -> tuple[Tensor, Tensor]:
    # float16 has too little range for beta's gradient, which is found as a multiple of beta squared.
    widened = not q.dtype == k.dtype == v.dtype or (v.dtype == torch.float16 and torch.is_grad_enabled())
    dtype = torch.float32 if widened else v.dtype
    _check_heads(k.shape[-1], v.shape[-1], dtype)
    out, final = _rule(q.to(dtype), k.to(dtype), v.to(dtype), g.float(), beta.float(), initial_state, context)
    return out.to(v.dtype), final


def _runs(joined: Tensor, heads: DeltaHeads, dim: int = 1) -> tuple[Tensor, ...]:
    """Views of `[q k | v | z]`, or of the convolution's `[q k | v]`."""
    keys = 2 * heads.key_heads * heads.key_dim
    return joined.tensor_split((keys, heads.channels), dim)


def _convolved(projected: Tensor, taps: Tensor, context: Context, heads: DeltaHeads) -> tuple[Tensor, Tensor, Tensor]:
    (qk, v, _), (qk_taps, v_taps, _) = _runs(projected, heads), _runs(taps, heads, 0)
    qk = conv.forward(qk, qk_taps, context.positions, heads.key_dim).unflatten(1, (2, heads.key_heads, heads.key_dim))
    return qk[:, 0], qk[:, 1], conv.forward(v, v_taps, context.positions).unflatten(1, (-1, heads.value_dim))


def _net_forward(
    projected: Tensor,
    g: Tensor,
    beta: Tensor,
    taps: Tensor,
    norm: Tensor,
    context: Context,
    heads: DeltaHeads,
    eps: float,
) -> tuple[Tensor, Saved]:
    projected, taps, norm = by_token(projected), taps.contiguous(), norm.contiguous()
    q, k, v = _convolved(projected, taps, context, heads)
    chunks = delta_rule.prepare(q, k, v, g.contiguous(), beta.contiguous(), context, half_inverse=True)
    out = delta_rule.scan(q, k, v, chunks, context, v.new_empty(v.shape))
    y = gated_norm.forward(out, _runs(projected, heads)[2], norm, eps)
    return y.flatten(1), (projected, taps, norm, out, chunks.mixing, chunks.scalars, context, heads, eps)


def _net_backward(saved: Saved, needs: Needs, dy: Tensor, replay: bool) -> tuple[Grads, Tensor | None]:
    projected, taps, norm, out, mixing, scalars, context, heads, eps = saved
    d_projected = projected.new_empty(projected.shape)
    (qk, values, z), (d_qk, d_values, d_z) = _runs(projected, heads), _runs(d_projected, heads)
    d_out, d_norm, y = gated_norm.backward(out, z, norm, dy, d_z, eps, replay)
    q, k, v = _convolved(projected, taps, context, heads)
    chunks = delta_rule.prepare_again(q, k, v, mixing, scalars, context)
    grads = delta_rule_backward.backward(q, k, v, chunks, context, d_out)
    qk_taps, v_taps, _ = _runs(taps, heads, 0)
    d_taps = [
        conv.backward(qk, qk_taps, context.positions, grads.qk.flatten(1), d_qk, heads.key_dim),
        conv.backward(values, v_taps, context.positions, grads.v.flatten(1), d_values),
    ]
    return (d_projected, grads.g, grads.beta, torch.cat(d_taps), d_norm), None if y is None else y.flatten(1)


_net = Replaying(_net_forward, _net_backward)


def gated_delta_net(
    projected: Tensor,
    gates: Tensor,
    params: Params,
    context: Context,
    key_dim: int,
    eps: float = 1e-6,
    *,
    then: Params | None = None,
    run: Run = Run(),
) -> Tensor:
    heads = DeltaHeads.of(params, key_dim)
    _check_conv(params["conv"], projected.shape[-1] - heads.value_heads * heads.value_dim)
    _check_heads(key_dim, heads.value_dim, projected.dtype)
    g, beta = decay_and_beta(gates.flatten(0, 1), params["a_log"], params["dt_bias"])
    inputs = (projected.flatten(0, 1), g, beta, params["conv"], params["norm"], context, heads, eps)
    return _net(projected, *inputs, then=then, run=run)


OPERATORS: dict[str, Callable[..., Any]] = {
    "causal_conv": causal_conv,
    "gated_delta_rule": gated_delta_rule,
    "gated_delta_net": gated_delta_net,
}
