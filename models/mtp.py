"""Multi-token prediction: depth k reads the state of depth k - 1 and token t + k, and predicts token t + k + 1."""

import dataclasses
from functools import partial

import torch
from torch import Tensor

from .. import functional as F
from ..functional.core.context import shift_left
from ..functional.ops.linear import Params
from .auxiliary import Statistics
from .config import Block, Config
from .transformer import Sharding, embed_tokens, norm, run_block, spec


def head_for(params: Params, depth: int) -> Params:
    """The weights of depth 1, 2, ...: its own head, or the one that all depths share."""
    heads = params.get("mtp", [])
    if not heads:
        raise F.InputError("this model has no multi-token prediction head")
    if 1 < len(heads) < depth:
        raise F.InputError(f"this model has {len(heads)} separate MTP heads, too few for depth {depth}")
    return heads[min(depth, len(heads)) - 1]


def join(config: Config, params: Params, embedded: Tensor, state: Tensor, run: F.Run) -> Tensor:
    """The input of a head's block, from the next token's embedding and the previous depth's state."""
    pair = [norm(config, params["embed_norm"], embedded, run), norm(config, params["hidden_norm"], state, run)]
    return F.linear(params["join"], torch.cat(pair, -1), run=run)


def block_for(config: Config, params: Params, depth: int) -> Block:
    """The layers of `head_for(params, depth)`."""
    names, index = head_for(params, depth)["block"].keys(), min(depth, len(params["mtp"])) - 1
    if index < len(config.mtp_blocks) and {layer.name for layer in config.mtp_blocks[index]} == set(names):
        return config.mtp_blocks[index]
    return config.block_with(names)  # parameters may have heads that their config does not list


def _depth(
    config: Config, block: Block, run: F.Run, params: Params, carry: tuple[Tensor, Tensor], context: F.Context
) -> tuple[Tensor, list[Statistics]]:
    x, statistics = run_block(config, block, params["block"], join(config, params, *carry, run), context, run)
    return norm(config, params["norm"], x, run), statistics


def states(
    config: Config,
    params: Params,
    batch: F.Batch,
    state: Tensor,
    depth: int,
    detach: bool,
    run: F.Run,
    embeddings: Tensor | None = None,
) -> tuple[list[Tensor], list[Statistics]]:
    """The normed state of each depth for this rank's tokens, starting from the backbone's `state`.

    With `detach`, no gradient reaches the backbone or the embedding through them. The heads are recomputed in the
    backward, except on the reference, which stays plain torch.
    """
    context, remat = batch.context, run.remat or run.backend != "reference"
    state = state.detach() if detach else state
    embedding = run.exchange.fetch(params["embed"]) if depth and embeddings is None else {}
    results, statistics = [], []
    for ahead in range(1, depth + 1):
        given = None if embeddings is None else shift_left(embeddings, ahead, context)
        embedded = embed_tokens(embedding, shift_left(batch.tokens, ahead, context), given, run)
        head_run = dataclasses.replace(run, remat=remat, key=None if run.key is None else run.key + (ahead << 40))
        step = partial(_depth, config, block_for(config, params, ahead), head_run)
        carry = (embedded.detach() if detach else embedded, state)
        state, reported = F.scan(step, carry, [head_for(params, ahead)], context, run=head_run)
        results.append(state)
        statistics += reported
    return results, statistics


def add_mtp(
    config: Config, params: Params, heads: int = 1, seed: int = 0, plan: Sharding | None = None
) -> tuple[Config, Params]:
    """The model with at least `heads` MTP heads. New ones copy its last head, or are random if it has none.

    A `plan` must cover the new heads: make it from `config.with_mtp_heads(heads)`.
    """
    held = params.get("mtp", [])
    if heads <= len(held):
        return config, params
    config, embedding = config.with_mtp_heads(heads), params["embed"]["weight"]
    if held:
        return config, {**params, "mtp": held + [F.tree.map(torch.clone, held[-1]) for _ in range(heads - len(held))]}
    abstract, dtype = {"mtp": spec(config)["mtp"]}, embedding.dtype
    new = F.init(abstract, seed, dtype, embedding.device) if plan is None else plan.init(abstract, seed, dtype)
    return config, {**params, **new}
