"""The Triton back end's decoding. Nothing here has a gradient, and nothing makes the host wait."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...core.run import Run
from ...ops.cache_place import CachePlace
from ...ops.cached_recurrence import cached_delta_rule
from ...ops.experts import Routes, add_grouped_low_rank
from ...ops.linear import Params, linear
from ...ops.norms import gated_rms_norm
from ...ops.weight_formats import FP8, PLAIN
from ..triton.layer_shapes import AttentionHeads, Config, DeltaHeads
from ..triton.matmuls import Weight
from .kernels import choose_experts, paged_attention, sampling
from .kernels.recurrent_inputs import recurrent_inputs
from .kernels.recurrent_step import recurrent_step
from .kernels.store_heads import store_heads
from .kernels.streamed_matmul import streamed_matmul

MOST_EXPERT_ROWS = 2048  # beyond this, torch's grouped matmul is faster, for weights that it need not dequantise


def _delta_net_step(config: Config, params: Params, x: Tensor, cache: Params, place: CachePlace, run: Run) -> Tensor:
    projected, gates = linear(params["qkvz"], x, run=run), linear(params["gates"], x, run=run)
    if place.context is None:
        return linear(params["out"], recurrent_step(projected, gates, params, cache, place, config.norm_eps), run=run)
    heads = DeltaHeads.of(params, config.delta_key_dim)
    mixed, g, beta = recurrent_inputs(projected, gates, params, cache, place)
    out = cached_delta_rule(*heads.split(mixed), g, beta, cache, place, run=run)
    z = projected[..., heads.channels :].unflatten(-1, (-1, heads.value_dim))
    return linear(params["out"], gated_rms_norm(out, z, params["norm"], config.norm_eps, run=run).flatten(2), run=run)


def _attention_step(config: Config, params: Params, x: Tensor, cache: Params, place: CachePlace, run: Run) -> Tensor:
    projected, heads = linear(params["qkv"], x, run=run), AttentionHeads.of(config, run)
    pages = cache["keys"], cache["values"]
    angles = place.rotary_angles(config.rotary_dim, config.rope_theta, config.rope_scaling)
    q = store_heads(projected, params, *angles, *pages, place, heads)
    gate = heads.split(projected)[3]
    out = paged_attention.paged_attention(q, *pages, gate, place, config.attention_window)
    return linear(params["out"], out.flatten(2), run=run)


def _paged_attention(
    q: Tensor, keys: Tensor, values: Tensor, place: CachePlace, *, run: Run = Run(), window: int | None = None
) -> Tensor:
    return paged_attention.paged_attention(q, keys, values, None, place, window or 0)


def _grouped_linear(rows: Tensor, params: Params, counts: Tensor, *, run: Run = Run()) -> Tensor:
    """With few rows, most experts need not be read."""
    weight = Weight.of(params)
    if not run.decoding or not (weight.held_as is FP8 or (weight.held_as is PLAIN and len(rows) <= MOST_EXPERT_ROWS)):
        return NotImplemented
    y = streamed_matmul(rows, weight.held, weight.side[0] if weight.side else None, counts)
    return add_grouped_low_rank(y, rows, params, counts, run)


def _route(logits: Tensor, count: int, normalize: bool = True, *, run: Run = Run()) -> Routes:
    if not run.decoding or len(logits) > choose_experts.MOST_TOKENS:
        return NotImplemented
    return choose_experts.choose_experts(logits, count, normalize)


def _without_run(kernel: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, run=Run(), **kwargs: kernel(*args, **kwargs)


OPERATORS: dict[str, Callable[..., Any]] = {
    "gated_delta_net_step": _delta_net_step,
    "gated_attention_step": _attention_step,
    "paged_attention": _paged_attention,
    "grouped_linear": _grouped_linear,
    "route": _route,
    **{
        kernel.__name__: _without_run(kernel)
        for kernel in (
            sampling.best_and_normalizer,
            sampling.adjusted_logits,
            sampling.distribution,
            sampling.sample,
            sampling.position_keys,
        )
    },
}
