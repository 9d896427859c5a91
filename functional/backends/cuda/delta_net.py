"""The convolution and the delta rule on their Triton kernels, alone and fused into GatedDeltaNet."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core.autodiff import Grads, Kernel, Needs, Saved
from ...core.context import Context
from ...core.dispatch import Declined
from ...core.numerics import matmul_dtype
from ...core.run import Run
from ...ops.cache_place import CachePlace
from ...ops.linear import Params
from ..triton.kernels.sums import sum_rows
from ..triton.layer_shapes import Config, DeltaHeads
from ..triton.tiling import ALIGNMENT, by_token, whole_units
from .kernels import conv, delta_gates, delta_rule, delta_rule_backward, gated_norm
from .linear_pair import linear_pair
from .projection import Replaying

Runs = tuple[Tensor, ...]


def _check_conv(weight: Tensor, channels: int) -> None:
    if weight.ndim != 2 or len(weight) != channels or weight.shape[1] > conv.WIDEST:
        raise Declined(f"it needs one row of at most {conv.WIDEST} taps for each channel")


def _check_heads(key_dim: int, value_dim: int, dtype: torch.dtype) -> None:
    if not (whole_units(key_dim, dtype) and whole_units(value_dim, dtype)):
        raise Declined(f"heads of {key_dim} and {value_dim} channels in {dtype} are not multiples of {ALIGNMENT} bytes")
    if key_dim * dtype.itemsize > delta_rule.LARGEST_KEY_BYTES:
        raise Declined(f"keys of {key_dim} channels in {dtype} do not fit shared memory")


def _conv_forward(x: Tensor, weight: Tensor, positions: Tensor) -> tuple[Tensor, Saved]:
    saved = (by_token(x), weight.contiguous(), positions.contiguous())
    return conv.forward(*saved).view(x.shape), saved


def _conv_backward(saved: Saved, needs: Needs, dy: Tensor) -> Grads:
    x, weight, positions = saved
    dx = x.new_empty(x.shape)
    return dx.view(dy.shape), conv.taps_gradient(conv.backward(x, weight, positions, by_token(dy), dx), weight)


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
    """[B, T, H, D] as [N, H, D], copied only if TMA could not address it."""
    x = by_token(x, 2)
    if not all(size and whole_units(size, x.dtype) for size in x.stride()[:2]) or x.data_ptr() % ALIGNMENT:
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


def prefill_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cache: Params, place: CachePlace, *, run: Run = Run()
) -> Tensor:
    """The scan reads and writes the states in their slots, since copying them out and back takes longer than a scan."""
    states = cache["state"]
    is_as_declared = states.is_contiguous() and states.shape[1:] == (v.shape[2], k.shape[3], v.shape[3])
    if place.context is None or place.logged is not None or not (is_as_declared and q.dtype == k.dtype == v.dtype):
        return NotImplemented
    _check_heads(k.shape[-1], v.shape[-1], v.dtype)
    out = v.new_empty(v.shape)
    q, k, v, g, beta = _aligned(q), _aligned(k), _aligned(v), g.float().contiguous(), beta.float().contiguous()
    chunks = delta_rule.prepare(q, k, v, g, beta, place.context, half_inverse=False)
    delta_rule.scan(q, k, v, chunks, place.context, out[0], states, states, slots=place.slots, starts=place.starts)
    return out


def _runs(joined: Tensor, heads: DeltaHeads, dim: int = 1) -> tuple[Tensor, ...]:
    """Views of `[q k | v | z]`, or of the convolution's `[q k | v]`."""
    return joined.tensor_split((2 * heads.key_heads * heads.key_dim, heads.channels), dim)


def _convolved(runs: Runs, taps: Runs, context: Context, heads: DeltaHeads) -> tuple[Tensor, ...]:
    qk, v = (
        conv.forward(runs[0], taps[0], context.positions, heads.key_dim),
        conv.forward(runs[1], taps[1], context.positions),
    )
    return *qk.view(-1, 2, heads.key_heads, heads.key_dim).unbind(1), v.view(-1, heads.value_heads, heads.value_dim)


def _net_forward(*args: Any) -> tuple[Tensor, Saved]:
    projected, *small, context, heads, eps = args
    projected, (taps, norm, *gates) = by_token(projected), (tensor.contiguous() for tensor in small)
    runs = _runs(projected, heads)
    q, k, v = _convolved(runs, _runs(taps, heads, 0), context, heads)
    chunks = delta_rule.prepare(q, k, v, *delta_gates.forward(*gates), context, half_inverse=True)
    out = delta_rule.scan(q, k, v, chunks, context, torch.empty_like(v))
    y = gated_norm.forward(out, runs[2], norm, eps)
    return y.flatten(1), (projected, taps, norm, out, chunks.mixing, chunks.scalars, context, heads, eps, *gates)


def _net_backward(saved: Saved, needs: Needs, dy: Tensor, replay: bool) -> tuple[Grads, Tensor | None]:
    projected, taps, norm, out, mixing, scalars, context, heads, eps, gates, a_log, dt_bias = saved
    d_projected = projected.new_empty(projected.shape)
    runs, (d_qk, d_v, d_z), taps = _runs(projected, heads), _runs(d_projected, heads), _runs(taps, heads, 0)
    d_out, norm_sums, y = gated_norm.backward(out, runs[2], norm, dy, d_z, eps, replay)
    q, k, v = _convolved(runs, taps, context, heads)
    chunks = delta_rule.prepare_again(q, k, v, mixing, scalars, context)
    grads = delta_rule_backward.backward(q, k, v, chunks, context, d_out)
    tap_sums = [
        conv.backward(runs[0], taps[0], context.positions, grads.qk.flatten(1), d_qk, heads.key_dim),
        conv.backward(runs[1], taps[1], context.positions, grads.v.flatten(1), d_v),
    ]
    _, trains_taps, trains_norm, _, trains_a_log, trains_dt_bias, *_ = needs
    d_taps = torch.cat([conv.taps_gradient(sums, taps[0]) for sums in tap_sums]) if trains_taps else None
    d_norm = sum_rows(norm_sums, norm.dtype) if trains_norm else None
    d_gates, decay_sums = delta_gates.backward(gates, a_log, dt_bias, grads.g, grads.beta)
    d_decay = sum_rows(decay_sums, torch.float32).chunk(2) if trains_a_log or trains_dt_bias else ()
    return (d_projected, d_taps, d_norm, d_gates, *d_decay), None if y is None else y.flatten(1)


_net = Replaying("GatedDeltaNet", _net_forward, _net_backward)


def mixer(
    projected: Tensor,
    gates: Tensor,
    params: Params,
    context: Context,
    key_dim: int,
    eps: float = 1e-6,
    then: Params | None = None,
    run: Run = Run(),
) -> Tensor:
    """GatedDeltaNet from `[q | k | v | z]` and `[b | a]` to its gated norm, and on through the projection `then`."""
    context.check(projected)
    heads = DeltaHeads.of(params, key_dim)
    _check_conv(params["conv"], projected.shape[-1] - heads.value_heads * heads.value_dim)
    _check_heads(key_dim, heads.value_dim, projected.dtype)
    small = (params["conv"], params["norm"], gates.flatten(0, 1), params["a_log"], params["dt_bias"])
    return _net(projected, projected.flatten(0, 1), *small, context, heads, eps, then=then, run=run)


def gated_delta_net(config: Config, params: Params, x: Tensor, context: Context, run: Run) -> Tensor:
    # Declining must come before the projections, which on a mesh exchange data with other ranks.
    _check_conv(params["conv"], len(params["conv"]))
    _check_heads(config.delta_key_dim, config.delta_value_dim, matmul_dtype(x))
    projected, gates = linear_pair(x, params["qkvz"], params["gates"], run)
    return mixer(projected, gates, params, context, config.delta_key_dim, config.norm_eps, params["out"], run)


OPERATORS: dict[str, Callable[..., Any]] = {
    "causal_conv": causal_conv,
    "gated_delta_rule": gated_delta_rule,
    "prefill_delta_rule": prefill_delta_rule,
    "gated_delta_net": gated_delta_net,
}
