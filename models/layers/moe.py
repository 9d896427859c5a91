"""The mixture-of-experts layer: a router, routed experts, and optionally a gated shared expert."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ... import functional as F
from ...functional.core.numerics import full_precision, widen
from ...functional.ops.cache_place import CachePlace
from ...functional.ops.experts import Routes, route, route_to, routed_experts
from ...functional.ops.linear import Params
from ...functional.ops.lora import drops_out
from ..auxiliary import Summary
from ..config import CacheSizes, Config, Layer, Paged
from .mlp import MLP, mlp_spec
from .specs import projection

# In `Batch.per_token`: [B, T, layers with experts, k], the experts to use in place of the routers' choice.
ROUTES = "routes"


class _RouterOptions(Protocol):
    """What routers read of `models.LossOptions`."""

    balance_weight: float | None
    balance_pooled: bool
    router_z_weight: float


class Routing(NamedTuple):
    """One router's statistics, summed over the real tokens of each packed row."""

    picks: Tensor  # [B, E]: how often each expert was chosen
    probabilities: Tensor  # [B, E]
    squared_normalizers: Tensor  # [B]: logsumexp(logits) ** 2

    @staticmethod
    def summarize(
        config: Config, routings: Sequence["Routing"], step_tokens: Tensor, options: _RouterOptions, run: F.Run
    ) -> Summary:
        """The balancing loss and the z-loss, summed over routers, and `expert_load` [routers, E].

        Each packed row is balanced by itself and weighs as its share of the step's real tokens, so no split of a step
        changes the result. `balance_pooled` balances all ranks' rows of a micro-batch together instead.
        """
        picks, probabilities, squares = (torch.stack(column) for column in zip(*routings, strict=True))
        tokens = step_tokens.clamp(min=1)
        basis = run.exchange.sum_batches(picks.sum(1, keepdim=True)) if options.balance_pooled else picks
        fractions = basis / basis.sum(-1, keepdim=True).clamp(min=1)
        metrics = {
            "balance": config.experts * (fractions * probabilities).sum() / tokens,
            "router_z": squares.sum() / tokens,
            "expert_load": picks.sum(1) / (tokens * config.experts_per_token),
        }
        weight = config.balance_weight if options.balance_weight is None else options.balance_weight
        terms = [weight * metrics["balance"]]
        if options.router_z_weight:
            terms.append(options.router_z_weight * metrics["router_z"])
        return terms, metrics


def _spec(config: Config) -> Params:
    hidden, size, experts = config.hidden_size, config.expert_size, config.experts

    def stacked(inputs: int, axes: tuple[str, str], *parts: F.Part) -> Params:
        shape = (experts, sum(part.size for part in parts), inputs)
        return {"weight": F.Param(shape, ("experts", *axes), F.normal(config.init_std), parts=parts)}

    routed = {
        "router": projection(config, hidden, (None, "embed"), F.Part("gate", experts)),
        "experts": {
            "gate_up": stacked(hidden, ("mlp", "embed"), F.Part("gate_proj", size), F.Part("up_proj", size)),
            "down": stacked(size, ("embed", "mlp"), F.Part("down_proj", hidden)),
        },
    }
    if not config.shared_expert_size:
        return routed
    return routed | {
        "shared": mlp_spec(config, config.shared_expert_size),
        "shared_gate": projection(config, hidden, (None, "embed"), F.Part("shared_expert_gate", 1)),
    }


def _routed(
    config: Config, params: Params, tokens: Tensor, logits: Tensor, run: F.Run, picks: Tensor | None = None
) -> tuple[Tensor, Routes]:
    """The weighted sum of each token's experts [n, D], given the router's `logits` [n, E]."""
    if picks is None:
        routes = route(logits, config.experts_per_token, config.normalize_top_k, run=run)
    else:
        routes = route_to(logits, picks, config.normalize_top_k)
    out = routed_experts(tokens, params["experts"], routes.weights, routes.dispatch, run=run)
    return run.exchange.sum_features(out), routes


def shared_expert(config: Config, params: Params, x: Tensor, run: F.Run) -> Tensor:
    return F.linear(params["shared_gate"], x, run=run).sigmoid() * MLP.apply(config, params["shared"], x, None, run)


def _moe(config: Config, params: Params, x: Tensor, context: F.Context, run: F.Run) -> tuple[Tensor, Routing]:
    flat, real = x.flatten(0, 1), run.exchange.real_tokens(context)
    padded = len(real) < len(flat)

    def spread(rows: Tensor) -> Tensor:
        return rows.new_zeros(flat.shape).index_copy(0, real, rows)

    tokens = flat.index_select(0, real) if padded else flat
    logits = widen(F.linear(params["router"], tokens, run=run.precise()))
    picks = run.exchange.own_tokens(params[ROUTES]).flatten(0, 1).index_select(0, real) if ROUTES in params else None
    out, routes = _routed(config, params, tokens, logits, run, picks)
    if config.shared_expert_size:
        if padded and any(drops_out(part, run) for part in (params["shared_gate"], *params["shared"].values())):
            # Dropout's masks go by place, so the real tokens keep theirs, with zeros between them.
            out = shared_expert(config, params, spread(tokens), run).index_select(0, real) + out
        else:
            out = shared_expert(config, params, tokens, run) + out
    return (spread(out) if padded else out).view_as(x), _statistics(logits, routes.picks, real, context, run)


def _moe_step(config: Config, params: Params, x: Tensor, cache: Params, place: CachePlace, run: F.Run) -> Tensor:
    tokens = x.flatten(0, 1)
    out, routes = _routed(config, params, tokens, F.linear(params["router"], tokens, run=run.precise()), run)
    if "picks" in cache:
        cache["picks"][place.cells(cache["picks"].shape[1])] = routes.picks.int().view(*x.shape[:2], -1)
    return shared_expert(config, params, x, run) + out.view_as(x) if config.shared_expert_size else out.view_as(x)


def _cache(config: Config, params: Params, sizes: CacheSizes, run: F.Run) -> Params:
    return {"picks": Paged((config.experts_per_token,), torch.int32)} if sizes.keeps_routes else {}


def _statistics(logits: Tensor, picks: Tensor, real: Tensor, context: F.Context, run: F.Run) -> Routing:
    rows = torch.arange(context.rows, device=real.device)[:, None]
    row_of_token = run.exchange.own_tokens(rows.expand(-1, context.length)).flatten()[real]
    in_row = (row_of_token == rows).to(logits.dtype)  # [B, n]; a matmul sums in a fixed order, where atomics would not
    if context.padding is not None:
        in_row = in_row * context.padding.is_real.flatten()
    chosen = torch.zeros_like(logits).scatter(1, picks, 1.0)
    with full_precision(logits.device):
        sums = [in_row @ chosen, in_row @ logits.softmax(-1), in_row @ logits.logsumexp(-1, keepdim=True).square()]
    counts, probabilities, squares = run.exchange.sum_tokens(torch.cat(sums, 1)).split([x.shape[1] for x in sums], 1)
    return Routing(counts.detach(), probabilities, squares[:, 0])


def with_routes(config: Config, number: int, params: Params, routes: Tensor) -> Params:
    """The parameters of block `number`, where each layer with experts has its own part of a batch's `routes`."""
    routed = [(at, layer.name) for at, block in enumerate(config.blocks) for layer in block if layer.apply is _moe]
    if routes.shape[2:] != (wanted := (len(routed), config.experts_per_token)) or routes.is_floating_point():
        raise F.InputError(
            f"per_token[{ROUTES!r}] must hold {wanted} integers for each token, the experts of each layer that has "
            f"them, not {tuple(routes.shape[2:])} of {routes.dtype}"
        )
    return params | {
        name: params[name] | {ROUTES: routes[:, :, place]} for place, (at, name) in enumerate(routed) if at == number
    }


def unrouted(batch: F.Batch) -> F.Batch:
    """`batch` for another model, whose routers make their own choices."""
    return replace(batch, per_token={name: values for name, values in batch.per_token.items() if name != ROUTES})


MOE = Layer("moe", _spec, _moe, _moe_step, _cache, per_token=True)
