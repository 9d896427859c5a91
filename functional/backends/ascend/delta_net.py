"""GatedDeltaNet on Ascend, from our Triton kernels: the vendor's operators for it have no derivative."""

from typing import Any

import torch
from torch import Tensor

from ...core.autodiff import Grads, Kernel, Needs, Saved
from ...core.context import CHUNK, Context
from ...core.dispatch import Declined
from ...core.run import Run
from ...ops.cache_place import CachePlace
from ...ops.linear import Params, linear
from ..triton.layer_shapes import Config, DeltaHeads
from .kernels import conv, gated_norm
from .kernels import recurrent_step as recurrent
from .kernels.addressing import WIDEST_HEAD, token_rows
from .kernels.delta_gates import Gates
from .kernels.delta_rule import DeltaRule, Kept
from .vendor import require_dtype, require_host_lengths


def _require_fit(*head_sizes: int, taps: int = 1) -> None:
    if max(head_sizes, default=0) > WIDEST_HEAD:
        raise Declined(f"a head of {max(head_sizes)} does not fit the unified buffer; the most is {WIDEST_HEAD}")
    if taps > CHUNK:
        raise Declined(f"a convolution of {taps} taps is wider than {CHUNK}")


def causal_conv(x: Tensor, weight: Tensor, context: Context, *, run: Run = Run()) -> Tensor:
    require_dtype(x)
    _require_fit(taps=weight.shape[1])
    require_host_lengths(context)
    return Kernel(_conv_forward, _conv_backward)(x, weight, context)


def _conv_forward(x: Tensor, weight: Tensor, context: Context) -> tuple[Tensor, Saved]:
    taps = conv.by_lag(weight)
    return conv.forward(token_rows(x), taps, context).view(x.shape), (x, taps, context)


def _conv_backward(saved: Saved, needs: Needs, d_y: Tensor) -> Grads:
    x, taps, context = saved
    d_x, shares = x.new_empty(x.shape), conv.tap_shares(taps, context) if needs[1] else None
    conv.backward(token_rows(x), taps, context, token_rows(d_y), token_rows(d_x), shares)
    return d_x, _weight_gradient(shares, taps)


def _weight_gradient(shares: Tensor | None, taps: Tensor) -> Tensor | None:
    return None if shares is None else taps.new_empty(taps.T.shape).copy_(shares.sum(0).T)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6, *, run: Run = Run()) -> Tensor:
    require_dtype(x, gate)
    _require_fit(len(weight))
    if x.ndim < 3 or gate.shape != x.shape:
        raise Declined("x and gate are not both [B, T, H, D]")
    return Kernel(_norm_forward, _norm_backward)(x, gate, weight, eps)


def _norm_forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Saved]:
    return gated_norm.forward(token_rows(x), token_rows(gate), weight, eps).view(x.shape), (x, gate, weight, eps)


def _norm_backward(saved: Saved, needs: Needs, d_y: Tensor) -> Grads:
    x, gate, weight, eps = saved
    d_gate = gate.new_empty(gate.shape)
    d_x, d_weight = gated_norm.backward(
        token_rows(x), token_rows(gate), weight, eps, token_rows(d_y), token_rows(d_gate), needs[2]
    )
    return d_x.view(x.shape), d_gate, d_weight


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
    require_dtype(q, k, v)
    _require_fit(k.shape[-1], v.shape[-1])
    require_host_lengths(context)
    if initial_state is not None:  # the kernels count a row's padding as one more document
        blank = q.new_zeros(len(context.lengths), *initial_state.shape[1:], dtype=torch.float32)
        initial_state = blank.index_copy(0, context.document_index, initial_state.float())
    out, final = Kernel(_rule_forward, _rule_backward)(q, k, v, g.float(), beta.float(), initial_state, context)
    return out, final.index_select(0, context.document_index)


def _rule_forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Tensor | None, context: Context
) -> tuple[tuple[Tensor, Tensor], Saved]:
    rule = DeltaRule(DeltaHeads(k.shape[2], v.shape[2], k.shape[3], v.shape[3]), context)
    gates = Gates(g.flatten(0, 1).contiguous(), beta.flatten(0, 1).contiguous())
    out, final, kept = rule.forward(token_rows(q), token_rows(k), token_rows(v), gates, initial)
    return (out.view(v.shape), final), (rule, q, k, v, gates.g, gates.beta, initial, *kept)


def _rule_backward(saved: Saved, needs: Needs, d_out: Tensor | None, d_final: Tensor | None) -> Grads:
    rule, q, k, v, g, beta, initial, *kept = saved
    d_out = v.new_zeros(v.shape) if d_out is None else d_out.contiguous()
    d_final = None if d_final is None else d_final.contiguous()
    grads = rule.backward(tuple(map(token_rows, (q, k, v))), Gates(g, beta), Kept(*kept), initial, d_out, d_final)
    (d_q, d_k), (d_beta, d_g) = grads.qk.chunk(2, 1), grads.gates.unflatten(0, v.shape[:2]).chunk(2, 2)
    return d_q.view(q.shape), d_k.view(k.shape), grads.v.view(v.shape), d_g, d_beta, grads.initial


def _require_servable(config: Config, params: Params, x: Tensor) -> None:
    """Declining must come before the projections, which on a mesh exchange data with other ranks."""
    require_dtype(x)
    _require_fit(config.delta_key_dim, config.delta_value_dim, taps=params["conv"].shape[1])


def gated_delta_net(config: Config, params: Params, x: Tensor, context: Context, run: Run) -> Tensor:
    require_host_lengths(context)
    _require_servable(config, params, x)
    projected, gates = linear(params["qkvz"], x, run=run), linear(params["gates"], x, run=run)
    out = mixer(projected, gates, params, context, config.delta_key_dim, config.norm_eps)
    return linear(params["out"], out, run=run)


def mixer(
    projected: Tensor, gates: Tensor, params: Params, context: Context, key_dim: int, eps: float = 1e-6
) -> Tensor:
    """GatedDeltaNet between its projections.

    It is one node, so that each kernel writes its columns of the joined projection's gradient where they belong.
    """
    context.check(projected)
    small = (params[name].contiguous() for name in ("conv", "norm", "a_log", "dt_bias"))
    return Kernel(_net_forward, _net_backward)(projected, gates, *small, context, key_dim, eps)


def _split_columns(joined: Tensor, heads: DeltaHeads) -> tuple[Tensor, ...]:
    """Views of the columns `[q k | v | z]`. The convolution's taps have no z."""
    return joined.tensor_split((2 * heads.key_heads * heads.key_dim, heads.channels), -1)


def _gates(gates: Tensor, a_log: Tensor, dt_bias: Tensor) -> Gates:
    b, a = token_rows(gates).chunk(2, 1)
    return Gates(a, b, a_log, dt_bias)


def _net_forward(*args: Any) -> tuple[Tensor, Saved]:
    projected, gates, weight, norm, a_log, dt_bias, context, key_dim, eps = args
    heads, taps = DeltaHeads.of({"a_log": a_log, "conv": weight, "norm": norm}, key_dim), conv.by_lag(weight)
    (*inputs, z), (qk_taps, v_taps, _) = _split_columns(token_rows(projected), heads), _split_columns(taps, heads)
    qk, v = conv.forward(inputs[0], qk_taps, context, key_dim), conv.forward(inputs[1], v_taps, context)
    rule, (q, k) = DeltaRule(heads, context), qk.chunk(2, 1)
    out, _, kept = rule.forward(q, k, v, _gates(gates, a_log, dt_bias), None)
    y = gated_norm.forward(out, z, norm, eps).unflatten(0, projected.shape[:2])
    return y, (rule, projected, gates, taps, norm, a_log, dt_bias, eps, q, k, v, out, *kept)


def _net_backward(saved: Saved, needs: Needs, d_y: Tensor) -> Grads:
    rule, projected, gates, taps, norm, a_log, dt_bias, eps, q, k, v, out, *kept = saved
    heads, context, (_, _, trains_taps, trains_norm, *trains_decay) = rule.heads, rule.context, needs[:6]
    d_projected, shares = projected.new_empty(projected.shape), conv.tap_shares(taps, context) if trains_taps else None
    (*inputs, z), (*d_inputs, d_z) = (_split_columns(token_rows(x), heads) for x in (projected, d_projected))
    d_out, d_norm = gated_norm.backward(out, z, norm, eps, token_rows(d_y), d_z, trains_norm)
    grads = rule.backward((q, k, v), _gates(gates, a_log, dt_bias), Kept(*kept), None, d_out, None, any(trains_decay))
    for part, (d_mixed, unit_head) in enumerate([(grads.qk, heads.key_dim), (grads.v, None)]):
        d_taps = None if shares is None else _split_columns(shares, heads)[part]
        conv.backward(
            inputs[part], _split_columns(taps, heads)[part], context, d_mixed, d_inputs[part], d_taps, unit_head
        )
    d_decay = () if grads.decay_weights is None else grads.decay_weights.unbind()
    return d_projected, grads.gates.view(gates.shape), _weight_gradient(shares, taps), d_norm, *d_decay


def gated_delta_net_step(
    config: Config, params: Params, x: Tensor, cache: Params, place: CachePlace, run: Run
) -> Tensor:
    if place.context is not None:  # a prefill, which the training kernels serve
        return NotImplemented
    _require_servable(config, params, x)
    projected, gates = linear(params["qkvz"], x, run=run), linear(params["gates"], x, run=run)
    heads = DeltaHeads.of(params, config.delta_key_dim)
    qkv, z = token_rows(projected).tensor_split([heads.channels], 1)
    out = recurrent.step(qkv, token_rows(gates), params, cache, place, heads)
    out = gated_norm.forward(out, z, params["norm"], config.norm_eps)
    return linear(params["out"], out.unflatten(0, projected.shape[:2]), run=run)


OPERATORS = {
    f.__name__: f for f in (causal_conv, gated_rms_norm, gated_delta_rule, gated_delta_net, gated_delta_net_step)
}
