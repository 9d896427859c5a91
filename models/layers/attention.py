"""Softmax attention with grouped key heads, normed queries and keys, rotary positions and an output gate."""

from torch import Tensor

from ... import functional as F
from ...functional.core.dispatch import Fusable
from ...functional.ops.cache_place import CachePlace
from ...functional.ops.linear import Params
from ..config import CacheSizes, Config, Layer, Paged
from .specs import norm_weight, projection


def attention(config: Config, params: Params, x: Tensor, context: F.Context, run: F.Run) -> Tensor:
    """[B, T, D] -> [B, T, D]."""
    cos, sin = F.rotary_angles(
        context.rotary_positions, config.rotary_dim, config.rope_theta, dtype=x.dtype, scaling=config.rope_scaling
    )
    q, k, v, gate = project_heads(config, params, x, cos, sin, run)
    out = F.attention(q, k, v, context, window=config.attention_window or None, run=run)
    out = out if gate is None else out * gate.sigmoid()
    return F.linear(params["out"], out.flatten(2), run=run)


def project_heads(
    config: Config, params: Params, x: Tensor, cos: Tensor, sin: Tensor, run: F.Run
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Queries, keys, values and the gate, each [B, T, heads, head_dim]."""
    kv_heads = run.exchange.heads(config.kv_heads)  # on a mesh, a rank has only some of the heads
    heads = F.linear(params["qkv"], x, run=run).unflatten(-1, (-1, config.head_dim))
    q, k, v = heads.split([heads.shape[-2] - 2 * kv_heads, kv_heads, kv_heads], -2)
    q, gate = (q[..., ::2, :], q[..., 1::2, :]) if config.attention_gate else (q, None)  # a gate follows its query
    q = F.norm_rope(q, params.get("q_norm"), cos, sin, config.norm_eps, config.norm_offset, run=run)
    k = F.norm_rope(k, params.get("k_norm"), cos, sin, config.norm_eps, config.norm_offset, run=run)
    return q, k, v, gate


def attention_step(config: Config, params: Params, x: Tensor, cache: Params, place: CachePlace, run: F.Run) -> Tensor:
    """`attention` for tokens that follow those in `cache`."""
    cos, sin = place.rotary_angles(config.rotary_dim, config.rope_theta, config.rope_scaling)
    q, k, v, gate = project_heads(config, params, x, cos, sin, run)
    out = F.cached_attention(q, k, v, cache, place, window=config.attention_window or None, run=run)
    out = out if gate is None else out * gate.sigmoid()
    return F.linear(params["out"], out.flatten(2), run=run)


def _spec(config: Config) -> Params:
    hidden, dim = config.hidden_size, config.head_dim
    queries = F.Part("q_proj", config.heads * dim * (2 if config.attention_gate else 1), config.heads)
    keys, values = (F.Part(name, config.kv_heads * dim, config.kv_heads) for name in ("k_proj", "v_proj"))
    return {
        "qkv": projection(config, hidden, ("heads", "embed"), queries, keys, values),
        **{name: norm_weight(config, dim, None) for name in ("q_norm", "k_norm") if config.qk_norm},
        "out": projection(config, config.heads * dim, ("embed", "heads"), F.Part("o_proj", hidden)),
    }


def _cache(config: Config, params: Params, sizes: CacheSizes, run: F.Run) -> Params:
    return dict.fromkeys(("keys", "values"), Paged((run.exchange.heads(config.kv_heads), config.head_dim)))


ATTENTION = Layer(
    "attention", _spec, Fusable("gated_attention", attention), Fusable("gated_attention_step", attention_step), _cache
)
