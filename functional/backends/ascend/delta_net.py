"""GatedDeltaNet on Ascend, from our Triton kernels: the vendor's operators for it have no derivative."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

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
    return conv.forward(token_rows(x), weight, context).view(x.shape), (x, weight, context)


def _conv_backward(saved: Saved, needs: Needs, d_y: Tensor) -> Grads:
    x, weight, context = saved
    d_x = x.new_empty(x.shape)
    return d_x, conv.backward(token_rows(x), weight, context, token_rows(d_y), token_rows(d_x))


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
        token_rows(x), token_rows(gate), weight, eps, token_rows(d_y), token_rows(d_gate)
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
    out, final, kept = rule.forward(
        token_rows(q), token_rows(k), token_rows(v), token_rows(g), token_rows(beta), initial
    )
    return (out.view(v.shape), final), (rule, q, k, v, initial, *kept)


def _rule_backward(saved: Saved, needs: Needs, d_out: Tensor | None, d_final: Tensor | None) -> Grads:
    rule, q, k, v, initial, *kept = saved
    d_out = v.new_zeros(v.shape) if d_out is None else d_out.contiguous()
    d_final = None if d_final is None else d_final.contiguous()
    *grads, d_initial = rule.backward(tuple(map(token_rows, (q, k, v))), Kept(*kept), initial, d_out, d_final)
    shapes = q.shape, k.shape, v.shape, v.shape[:3], v.shape[:3]
    return *(grad.view(shape) for grad, shape in zip(grads, shapes, strict=True)), d_initial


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
    b, a = gates.float().chunk(2, -1)
    g = -params["a_log"].float().exp() * softplus(a + params["dt_bias"])
    return Kernel(_net_forward, _net_backward)(
        projected, g, b.sigmoid(), params["conv"], params["norm"], context, key_dim, eps
    )


def _columns(projected: Tensor, taps: Tensor, heads: DeltaHeads) -> tuple[list[Tensor], Tensor, list[Tensor]]:
    """Views of the rows of q, k and v, of z's, and of the taps for the first three."""
    keys, values = heads.key_heads * heads.key_dim, heads.value_heads * heads.value_dim
    *qkv, z = token_rows(projected).split([keys, keys, values, values], 1)
    return qkv, z, list(taps.split([keys, keys, values]))


def _net_forward(
    projected: Tensor, g: Tensor, beta: Tensor, taps: Tensor, norm: Tensor, context: Context, key_dim: int, eps: float
) -> tuple[Tensor, Saved]:
    rule = DeltaRule(DeltaHeads.of({"a_log": g[0, 0], "conv": taps, "norm": norm}, key_dim), context)
    inputs, z, weights = _columns(projected, taps, rule.heads)
    parts = zip(inputs, weights, (key_dim, key_dim, None), strict=True)
    q, k, v = (conv.forward(x, weight, context, unit_head) for x, weight, unit_head in parts)
    out, _, kept = rule.forward(q, k, v, token_rows(g), token_rows(beta), None)
    y = gated_norm.forward(out, z, norm, eps).unflatten(0, projected.shape[:2])
    return y, (rule, projected, taps, norm, eps, q, k, v, out, *kept)


def _net_backward(saved: Saved, needs: Needs, d_y: Tensor) -> Grads:
    rule, projected, taps, norm, eps, q, k, v, out, *kept = saved
    d_projected, key_dim = projected.new_empty(projected.shape), rule.heads.key_dim
    inputs, z, weights = _columns(projected, taps, rule.heads)
    d_inputs, d_z, _ = _columns(d_projected, taps, rule.heads)
    d_out, d_norm = gated_norm.backward(out, z, norm, eps, token_rows(d_y), d_z)
    d_q, d_k, d_v, d_g, d_beta, _ = rule.backward((q, k, v), Kept(*kept), None, d_out, None)
    parts = zip(inputs, weights, (d_q, d_k, d_v), d_inputs, (key_dim, key_dim, None), strict=True)
    d_taps = torch.cat([conv.backward(x, w, rule.context, d_mixed, d_x, unit) for x, w, d_mixed, d_x, unit in parts])
    return d_projected, d_g.unflatten(0, d_y.shape[:2]), d_beta.unflatten(0, d_y.shape[:2]), d_taps, d_norm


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
