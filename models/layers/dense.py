"""The dense layers: GatedDeltaNet, gated attention and the feed-forward network."""

import torch
from torch import Tensor

from ... import functional as F
from ...functional.ops.attention import AttentionHeads, gated_attention
from ...functional.ops.cache_place import CachePlace
from ...functional.ops.delta_net import gated_delta_net
from ...functional.ops.linear import Params, linear_pair
from ...functional.ops.mlp import feed_forward
from ...functional.ops.paged_attention import paged_attention, store_heads
from ...functional.ops.recurrent import empty_recurrent_cache, recurrent_prefill, recurrent_step
from ..config import CacheSizes, Config, Layer


def projection(config: Config, inputs: int, axes: tuple[str | None, str | None], *parts: F.Part) -> Params:
    """The spec of one `F.linear`, which joins the projections `parts` that read the same input."""
    shape = (sum(part.size for part in parts), inputs)
    return {"weight": F.Param(shape, axes, F.normal(config.init_std), parts=parts)}


def norm_weight(config: Config, size: int, axis: str | None = "embed") -> F.Param:
    return F.Param((size,), (axis,), F.constant(1.0 - config.norm_offset))


def _log_uniform_decay(generator: torch.Generator, shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, dtype=torch.float32).uniform_(0.01, 16.0, generator=generator).log()


def _delta_net_spec(config: Config) -> Params:
    hidden, key_heads, heads = config.hidden_size, config.delta_key_heads, config.delta_value_heads
    keys, values = key_heads * config.delta_key_dim, heads * config.delta_value_dim
    qkv = [F.Part("in_proj_qkv", *run) for run in ((keys, key_heads), (keys, key_heads), (values, heads))]
    gates = [F.Part(name, heads, heads) for name in ("in_proj_b", "in_proj_a")]
    taps = (2 * keys + values, config.conv_width)
    return {
        "qkvz": projection(config, hidden, ("heads", "embed"), *qkv, F.Part("in_proj_z", values, heads)),
        # Apart from qkvz, because FP8 checkpoints leave these two in 16 bits.
        "gates": projection(config, hidden, ("heads", "embed"), *gates),
        "conv": F.Param(taps, ("heads", None), F.normal(config.init_std), parts=tuple(qkv)),
        "a_log": F.Param((heads,), ("heads",), _log_uniform_decay, torch.float32),
        "dt_bias": F.Param((heads,), ("heads",), F.constant(1.0)),
        "norm": F.Param((config.delta_value_dim,), (None,), F.constant(1.0), torch.float32),
        "out": projection(config, values, ("embed", "heads"), F.Part("out_proj", hidden)),
    }


def _delta_net(config: Config, params: Params, x: Tensor, context: F.Context, run: F.Run) -> Tensor:
    qkvz, gates = linear_pair(x, params["qkvz"], params["gates"], run=run)
    return gated_delta_net(
        qkvz, gates, params, context, config.delta_key_dim, config.norm_eps, then=params["out"], run=run
    )


def _delta_net_cache(config: Config, params: Params, sizes: CacheSizes, run: F.Run) -> Params:
    return empty_recurrent_cache(params, config.delta_key_dim, sizes.slots, sizes.drafts, sizes.dtype)


def _delta_net_step(config: Config, params: Params, x: Tensor, cache: Params, place: CachePlace, run: F.Run) -> Tensor:
    qkvz, gates = F.linear(params["qkvz"], x, run=run), F.linear(params["gates"], x, run=run)
    mix = recurrent_step if place.context is None else recurrent_prefill
    return F.linear(params["out"], mix(qkvz, gates, params, cache, place, config.norm_eps, run=run), run=run)


def _attention_spec(config: Config) -> Params:
    hidden, dim, heads, kv_heads = config.hidden_size, config.head_dim, config.heads, config.kv_heads
    queries = F.Part("q_proj", heads * dim * (1 + config.attention_gate), heads)
    keys, values = (F.Part(name, kv_heads * dim, kv_heads) for name in ("k_proj", "v_proj"))
    return {
        "qkv": projection(config, hidden, ("heads", "embed"), queries, keys, values),
        **{name: norm_weight(config, dim, None) for name in ("q_norm", "k_norm") if config.qk_norm},
        "out": projection(config, heads * dim, ("embed", "heads"), F.Part("o_proj", hidden)),
    }


def attention_heads(config: Config, run: F.Run) -> AttentionHeads:
    return AttentionHeads(
        heads=run.exchange.heads(config.heads),
        kv_heads=run.exchange.heads(config.kv_heads),
        dim=config.head_dim,
        rotary_dim=config.rotary_dim,
        theta=config.rope_theta,
        gated=config.attention_gate,
        eps=config.norm_eps,
        norm_offset=config.norm_offset,
    )


def _attention(config: Config, params: Params, x: Tensor, context: F.Context, run: F.Run) -> Tensor:
    qkv = F.linear(params["qkv"], x, run=run)
    return gated_attention(qkv, params, context, attention_heads(config, run), then=params["out"], run=run)


def _attention_cache(config: Config, params: Params, sizes: CacheSizes, run: F.Run) -> Params:
    shape = (sizes.pages, sizes.page_size, run.exchange.heads(config.kv_heads), config.head_dim)
    return {name: params["input_norm"].new_zeros(shape, dtype=sizes.dtype) for name in ("keys", "values")}


def _attention_step(config: Config, params: Params, x: Tensor, cache: Params, place: CachePlace, run: F.Run) -> Tensor:
    qkv, heads = F.linear(params["qkv"], x, run=run), attention_heads(config, run)
    q = store_heads(qkv, params, cache["keys"], cache["values"], place, heads, run=run)
    out = paged_attention(q, cache["keys"], cache["values"], heads.split(qkv)[3], place, run=run)
    return F.linear(params["out"], out.flatten(2), run=run)


def mlp_spec(config: Config, size: int | None = None) -> Params:
    hidden, size = config.hidden_size, config.mlp_size if size is None else size
    return {
        "gate_up": projection(config, hidden, ("mlp", "embed"), F.Part("gate_proj", size), F.Part("up_proj", size)),
        "down": projection(config, size, ("embed", "mlp"), F.Part("down_proj", hidden)),
    }


def mlp(config: Config, params: Params, x: Tensor, context: F.Context | None, run: F.Run) -> Tensor:
    return feed_forward(x, params["gate_up"], params["down"], run=run)


def _mlp_step(config: Config, params: Params, x: Tensor, cache: Params, place: CachePlace, run: F.Run) -> Tensor:
    return mlp(config, params, x, None, run)


DELTA_NET = Layer("delta_net", _delta_net_spec, _delta_net, _delta_net_step, _delta_net_cache)
ATTENTION = Layer("attention", _attention_spec, _attention, _attention_step, _attention_cache)
MLP = Layer("mlp", mlp_spec, mlp, _mlp_step, per_token=True)
