"""Multi-token prediction: depth k reads the state of depth k - 1 and token t + k, and predicts token t + k + 1."""

import dataclasses
from functools import partial

import torch
from torch import Tensor

from .. import functional as F
from ..functional.core.context import shift_left
from ..functional.ops.linear import Params
from .config import Config
from .layers.moe import Routing
from .transformer import Sharding, block, norm, spec


def head_for(params: Params, depth: int) -> Params:
    """The weights of depth 1, 2, ...: its own head, or the one that all depths share."""
    heads = params.get("mtp", [])
    if not heads:
        raise F.InputError("this model has no multi-token prediction head")
    if 1 < len(heads) < depth:
        raise F.InputError(f"this model has {len(heads)} separate prediction heads, too few for depth {depth}")
    return heads[min(depth, len(heads)) - 1]


def join(config: Config, params: Params, embedded: Tensor, state: Tensor, run: F.Run) -> Tensor:
    """The input of a head's block, from the next token's embedding and the previous depth's state."""
    pair = [norm(config, params["embed_norm"], embedded, run), norm(config, params["hidden_norm"], state, run)]
    return F.linear(params["join"], torch.cat(pair, -1), run=run)


def _depth(
    config: Config, run: F.Run, params: Params, carry: tuple[Tensor, Tensor], context: F.Context
) -> tuple[Tensor, list[Routing]]:
    x, routings = block(config, run, params["block"], (join(config, params, *carry, run), []), context)
    return norm(config, params["norm"], x, run), routings


def states(
    config: Config, params: Params, batch: F.Batch, state: Tensor, depth: int, detach: bool, run: F.Run
) -> tuple[list[Tensor], list[Routing]]:
    """The normed state of each depth for this rank's tokens, starting from the backbone's `state`.

    With `detach`, no gradient reaches the backbone or the embedding through them. The heads are always recomputed.
    """
    state, results, routings = state.detach() if detach else state, [], []
    table = run.exchange.fetch(params["embed"]) if depth else {}
    for ahead in range(1, depth + 1):
        embedded = F.embed(table, run.exchange.own_tokens(shift_left(batch.tokens, ahead, batch.context)))
        own = dataclasses.replace(run, remat=True, key=None if run.key is None else run.key + (ahead << 40))
        carry = (embedded.detach() if detach else embedded, state)
        state, routed = F.scan(partial(_depth, config, own), carry, [head_for(params, ahead)], batch.context, run=own)
        results.append(state)
        routings += routed
    return results, routings


def add_mtp(
    config: Config, params: Params, heads: int = 1, seed: int = 0, plan: Sharding | None = None
) -> tuple[Config, Params]:
    """The model with at least `heads` prediction heads. New ones copy its last head, or are random if it has none.

    A `plan` must cover the new heads: make it from `config.with_mtp_heads(heads)`.
    """
    own = params.get("mtp", [])
    if heads <= len(own):
        return config, params
    config, embedding = config.with_mtp_heads(heads), params["embed"]["weight"]
    if own:
        return config, {**params, "mtp": own + [F.tree.map(torch.clone, own[-1]) for _ in range(heads - len(own))]}
    abstract, dtype = {"mtp": spec(config)["mtp"]}, embedding.dtype
    new = F.init(abstract, seed, dtype, embedding.device) if plan is None else plan.init(abstract, seed, dtype)
    return config, {**params, **new}
