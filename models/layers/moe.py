"""The mixture-of-experts layer: a router, routed experts and a gated shared expert."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import functional as F
from ...functional.core.numerics import full_precision, widen
from ...functional.ops.cache_place import CachePlace
from ...functional.ops.experts import Dispatch, decoding_dispatch, routed_experts, top_experts
from ...functional.ops.linear import Params
from ...functional.ops.lora import drops_out
from ..config import Config, Layer
from .dense import mlp, mlp_spec, projection


class Routing(NamedTuple):
    """One router's statistics, summed over the real tokens of each packed row."""

    picks: Tensor  # [B, E]: how often each expert was chosen
    probabilities: Tensor  # [B, E]
    squared_normalizers: Tensor  # [B]: logsumexp(logits) ** 2


def _spec(config: Config) -> Params:
    hidden, size, experts = config.hidden_size, config.expert_size, config.experts

    def stacked(inputs: int, axes: tuple[str, str], *parts: F.Part) -> Params:
        shape = (experts, sum(part.size for part in parts), inputs)
        return {"weight": F.Param(shape, ("experts", *axes), F.normal(config.init_std), parts=parts)}

    return {
        "router": projection(config, hidden, (None, "embed"), F.Part("gate", experts)),
        "experts": {
            "gate_up": stacked(hidden, ("mlp", "embed"), F.Part("gate_proj", size), F.Part("up_proj", size)),
            "down": stacked(size, ("embed", "mlp"), F.Part("down_proj", hidden)),
        },
        "shared": mlp_spec(config, config.shared_expert_size),
        "shared_gate": projection(config, hidden, (None, "embed"), F.Part("shared_expert_gate", 1)),
    }


def route(config: Config, params: Params, tokens: Tensor, run: F.Run) -> tuple[Tensor, Tensor, Tensor]:
    """The router's logits [n, E] for `tokens` [n, D], and each token's experts and their weights [n, k]."""
    logits = widen(F.linear(params["router"], tokens, run=run))
    return logits, *top_experts(logits, config.experts_per_token)


def _routed(params: Params, tokens: Tensor, weights: Tensor, dispatch: Dispatch, run: F.Run) -> Tensor:
    return run.exchange.sum_features(routed_experts(tokens, params["experts"], weights, dispatch, run=run))


def shared_expert(config: Config, params: Params, x: Tensor, run: F.Run) -> Tensor:
    return F.linear(params["shared_gate"], x, run=run).sigmoid() * mlp(config, params["shared"], x, None, run)


def _moe(config: Config, params: Params, x: Tensor, context: F.Context, run: F.Run) -> tuple[Tensor, Routing]:
    flat, real = x.flatten(0, 1), run.exchange.real_tokens(context)
    padded = len(real) < len(flat)

    def spread(rows: Tensor) -> Tensor:
        return rows.new_zeros(flat.shape).index_copy(0, real, rows)

    tokens = flat.index_select(0, real) if padded else flat
    logits, picks, weights = route(config, params, tokens, run)
    routed = _routed(params, tokens, weights, Dispatch.of(picks, config.experts), run)
    if padded and any(drops_out(own, run) for own in (params["shared_gate"], *params["shared"].values())):
        # Dropout's masks go by place, so the real tokens keep theirs, with zeros between them.
        shared = shared_expert(config, params, spread(tokens), run).index_select(0, real)
    else:
        shared = shared_expert(config, params, tokens, run)
    out = spread(shared + routed) if padded else shared + routed
    return out.view_as(x), _statistics(logits, picks, real, context, run)


def _moe_step(config: Config, params: Params, x: Tensor, cache: Params, place: CachePlace, run: F.Run) -> Tensor:
    tokens = x.flatten(0, 1)
    logits = F.linear(params["router"], tokens, run=run)
    routed = _routed(params, tokens, *decoding_dispatch(logits, config.experts_per_token, run=run), run)
    return shared_expert(config, params, x, run) + routed.view_as(x)


def _statistics(logits: Tensor, picks: Tensor, real: Tensor, context: F.Context, run: F.Run) -> Routing:
    rows = torch.arange(context.rows, device=real.device)[:, None]
    row_of_token = run.exchange.own_tokens(rows.expand(-1, context.length)).flatten()[real]
    in_row = (row_of_token == rows).to(logits.dtype)  # [B, n]; a matmul sums in a fixed order, where atomics would not
    chosen = torch.zeros_like(logits).scatter(1, picks, 1.0)
    with full_precision(logits.device):
        sums = [in_row @ chosen, in_row @ logits.softmax(-1), in_row @ logits.logsumexp(-1, keepdim=True).square()]
    counts, probabilities, squares = run.exchange.sum_tokens(torch.cat(sums, 1)).split([x.shape[1] for x in sums], 1)
    return Routing(counts.detach(), probabilities, squares[:, 0])


def router_losses(
    config: Config, routings: list[Routing], step_tokens: Tensor, pooled: bool, run: F.Run
) -> dict[str, Tensor]:
    """The balancing loss and the z-loss, summed over routers, and `expert_load` [routers, E].

    Each packed row is balanced by itself and weighs as its share of the step's real tokens, so no split of a step
    changes the result. `pooled` balances all ranks' rows of a micro-batch together instead.
    """
    picks, probabilities, squares = (torch.stack(column) for column in zip(*routings, strict=True))
    step_picks = step_tokens.clamp(min=1) * config.experts_per_token
    basis = run.exchange.sum_batches(picks.sum(1, keepdim=True)) if pooled else picks
    fractions = basis / basis.sum(-1, keepdim=True).clamp(min=1)
    return {
        "balance": config.experts * (fractions * probabilities).sum() / step_tokens.clamp(min=1),
        "router_z": squares.sum() / step_tokens.clamp(min=1),
        "expert_load": picks.sum(1) / step_picks,
    }


MOE = Layer("moe", _spec, _moe, _moe_step, per_token=True)
