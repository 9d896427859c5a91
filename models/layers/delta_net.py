"""GatedDeltaNet: linear attention whose state decays, and is corrected by the delta rule."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ... import functional as F
from ...functional.core.dispatch import Fusable
from ...functional.ops.cache_place import CachePlace
from ...functional.ops.linear import Params
from ..config import CacheSizes, Config, Layer, Logged
from .specs import projection


def delta_net(config: Config, params: Params, x: Tensor, context: F.Context, run: F.Run) -> Tensor:
    """[B, T, D] -> [B, T, D]. For each head: `S = exp(g) S;  S += k (beta (v - k S));  out = q S`."""
    key_dim, value_dim = config.delta_key_dim, config.delta_value_dim
    keys = run.exchange.heads(config.delta_key_heads) * key_dim  # on a mesh, a rank has only some of the heads
    values = run.exchange.heads(config.delta_value_heads) * value_dim
    precise = torch.promote_types(x.dtype, torch.float32)

    qkv, z = F.linear(params["qkvz"], x, run=run).split([2 * keys + values, values], -1)
    b, a = F.linear(params["gates"], x, run=run).to(precise).chunk(2, -1)
    q, k, v = F.causal_conv(qkv, params["conv"], context, run=run).split([keys, keys, values], -1)
    q, k = (F.l2_norm(part.unflatten(-1, (-1, key_dim)), run=run) for part in (q, k))
    v, z = (part.unflatten(-1, (-1, value_dim)) for part in (v, z))
    g = -params["a_log"].to(precise).exp() * softplus(a + params["dt_bias"])
    out, _ = F.gated_delta_rule(q, k, v, g, b.sigmoid(), context, run=run)
    out = F.gated_rms_norm(out, z, params["norm"], config.norm_eps, run=run)
    return F.linear(params["out"], out.flatten(2), run=run)


def delta_net_step(config: Config, params: Params, x: Tensor, cache: Params, place: CachePlace, run: F.Run) -> Tensor:
    """`delta_net` for tokens that follow those in `cache`. Only the convolution and the delta rule differ."""
    key_dim, value_dim = config.delta_key_dim, config.delta_value_dim
    keys = run.exchange.heads(config.delta_key_heads) * key_dim
    values = run.exchange.heads(config.delta_value_heads) * value_dim
    precise = torch.promote_types(x.dtype, torch.float32)

    qkv, z = F.linear(params["qkvz"], x, run=run).split([2 * keys + values, values], -1)
    b, a = F.linear(params["gates"], x, run=run).to(precise).chunk(2, -1)
    q, k, v = F.cached_conv(qkv, params["conv"], cache, place, run=run).split([keys, keys, values], -1)
    q, k = (F.l2_norm(part.unflatten(-1, (-1, key_dim)), run=run) for part in (q, k))
    v, z = (part.unflatten(-1, (-1, value_dim)) for part in (v, z))
    g = -params["a_log"].to(precise).exp() * softplus(a + params["dt_bias"])
    out = F.cached_delta_rule(q, k, v, g, b.sigmoid(), cache, place, run=run)
    out = F.gated_rms_norm(out, z, params["norm"], config.norm_eps, run=run)
    return F.linear(params["out"], out.flatten(2), run=run)


def _spec(config: Config) -> Params:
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


def _log_uniform_decay(generator: torch.Generator, shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, dtype=torch.float32).uniform_(0.01, 16.0, generator=generator).log()


def _cache(config: Config, params: Params, sizes: CacheSizes, run: F.Run) -> Params:
    """What `F.cached_conv` and `F.cached_delta_rule` keep. `functional/ops/cached_recurrence.py` describes it."""
    heads, key_dim, value_dim = len(params["a_log"]), config.delta_key_dim, config.delta_value_dim
    channels, width = params["conv"].shape
    entries, precise = sizes.log_entries, torch.promote_types(sizes.dtype, torch.float32)
    return {
        "state": Logged((heads, key_dim, value_dim), precise),
        "log_keys": Logged((heads, entries, key_dim), precise),
        "log_updates": Logged((heads, entries, value_dim), precise),
        "log_decays": Logged((heads, entries), precise),
        "window": Logged((width + max(sizes.drafts, 1), channels)),
    }


DELTA_NET = Layer(
    "delta_net", _spec, Fusable("gated_delta_net", delta_net), Fusable("gated_delta_net_step", delta_net_step), _cache
)
