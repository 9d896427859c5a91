"""The decoder: embed, run the blocks, norm, and read out. Every architecture is this with other blocks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import functional as F
from ..functional.core.tree import Tree
from ..functional.ops.linear import Params
from .config import Block, Config, Layer
from .layers.dense import norm_weight, projection
from .layers.moe import Routing

Carry = tuple[Tensor, list[Routing]]


class Sharding(Protocol):
    """The part of a `parallel.Plan` that initialisation needs."""

    def init(self, spec: Tree, seed: int, dtype: torch.dtype) -> Tree: ...


def _block_spec(config: Config, block: Block) -> Params:
    return {
        layer.name: {"input_norm": norm_weight(config, config.hidden_size), **layer.spec(config)} for layer in block
    }


def spec(config: Config) -> Params:
    """The abstract parameters: a tree of `F.Param` with every leaf's shape, logical axes and initializer."""
    hidden = config.hidden_size
    norm = norm_weight(config, hidden)
    table = {"weight": F.Param((config.vocab_size, hidden), ("vocab", "embed"), F.normal(config.init_std))}
    join = projection(config, 2 * hidden, ("embed", None), F.Part("fc", hidden))
    mtp = [
        {"embed_norm": norm, "hidden_norm": norm, "join": join, "block": _block_spec(config, block), "norm": norm}
        for block in config.mtp_blocks
    ]
    return {
        "embed": table,
        "layers": [_block_spec(config, block) for block in config.blocks],
        "norm": norm,
        **({} if config.tied_head else {"head": table}),
        **({"mtp": mtp} if mtp else {}),
    }


def init(
    config: Config,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    plan: Sharding | None = None,
) -> Params:
    """Random parameters. With a `plan`, only this rank's shards of those same values, on the mesh's device."""
    return F.init(spec(config), seed, dtype, device) if plan is None else plan.init(spec(config), seed, dtype)


def norm(config: Config, weight: Tensor, x: Tensor, run: F.Run) -> Tensor:
    return F.rms_norm(x, weight, config.norm_eps, config.norm_offset, run=run)


def residual_layers(
    config: Config,
    params: Params,
    x: Tensor,
    update: Tensor | None,
    branch: Callable[[Layer, Tensor], Tensor],
    run: F.Run,
) -> tuple[Tensor, Tensor | None]:
    """`x += branch(layer, norm(x))` for each layer of a block.

    Each addition is fused with the next norm, so the stream comes and goes as `x` and an `update` still to be added.
    """
    for layer in config.block_with(params):
        weight = params[layer.name]["input_norm"]
        x, normed = F.add_rms_norm(x, update, weight, config.norm_eps, config.norm_offset, run=run)
        update = branch(layer, normed)
    return x, update


def block(config: Config, run: F.Run, params: Params, carry: Carry, context: F.Context) -> Carry:
    """One block over packed documents. The carry is the residual stream, and the statistics of the routers so far."""
    x, routings, unsplit = carry[0], list(carry[1]), run.exchange.unsplit()

    def apply(layer: Layer, normed: Tensor, run: F.Run) -> Tensor:
        result: Any = layer.apply(config, params[layer.name], normed, context, run)
        if isinstance(result, tuple):
            routings.append(result[1])
            return result[0]
        return result

    def branch(layer: Layer, normed: Tensor) -> Tensor:
        if unsplit is run.exchange or layer not in config.whole_batch_layers:
            return apply(layer, normed, run)
        whole = replace(run, exchange=unsplit).at(context)
        return run.exchange.own_tokens(apply(layer, run.exchange.all_tokens(normed, context), whole))

    x, update = residual_layers(config, params, x, None, branch, run)
    return x if update is None else x + update, routings


def backbone(config: Config, params: Params, batch: F.Batch, run: F.Run) -> Carry:
    """The residual stream of this rank's tokens before the final norm, and the routers' statistics."""
    if len(params["layers"]) != len(config.blocks):
        raise F.InputError(
            f"the parameters have {len(params['layers'])} blocks, but the config has {len(config.blocks)}"
        )
    batch.context.check(batch.tokens)
    x = F.embed(run.exchange.fetch(params["embed"]), run.exchange.own_tokens(batch.tokens))
    return F.scan(partial(block, config, run), (x, []), params["layers"], batch.context, run=run)


def head(config: Config, params: Params) -> Params:
    return params["embed" if config.tied_head else "head"]


def hidden(config: Config, params: Params, batch: F.Batch, *, run: F.Run = F.Run()) -> Tensor:
    """The final, normed hidden states: [B, T, D]."""
    run = run.at(batch.context)
    x, _ = backbone(config, params, batch, run)
    return run.exchange.all_tokens(norm(config, params["norm"], x, run), batch.context)


def logits(config: Config, params: Params, batch: F.Batch, *, run: F.Run = F.Run()) -> Tensor:
    """[B, T, V]: row t scores the token after t."""
    state = hidden(config, params, batch, run=run)
    return F.linear(run.exchange.fetch(head(config, params)), state, run=run)
