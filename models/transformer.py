"""The transformer: embed, run the blocks, norm, and read out. Every architecture is this with other blocks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import functional as F
from ..functional.core.autodiff import refuse_whole_graph
from ..functional.core.tree import Tree
from ..functional.ops.linear import Params
from ..functional.optim.protocol import broadcasts
from . import encoders
from .auxiliary import Statistics, statistics_of
from .config import Block, Config, Layer
from .layers.moe import ROUTES, with_routes
from .layers.specs import norm_weight, projection

# The residual stream, the layers' statistics so far, and the earlier streams that were asked for.
_Carry = tuple[Tensor, list[Statistics], dict[int, Tensor]]


class Sharding(Protocol):
    """The part of a `parallel.Plan` that initialisation needs."""

    def init(self, spec: Tree, seed: int, dtype: torch.dtype) -> Tree: ...


def _layer_spec(config: Config, layer: Layer) -> Params:
    declared = layer.spec(config.for_layer(layer))
    if not isinstance(declared, dict) or not all(isinstance(leaf, F.Param) for leaf in F.tree.leaves(declared)):
        raise F.InputError(f"the spec of the layer {layer.name!r} must return a dict whose leaves are F.Param")
    declared = {"input_norm": norm_weight(config, config.hidden_size), **declared}
    if getattr(declared["input_norm"], "shape", None) != (config.hidden_size,):
        raise F.InputError(f"input_norm is the model's norm before the layer {layer.name!r}. Rename its own leaf.")
    return declared


def _block_spec(config: Config, block: Block) -> Params:
    return {layer.name: _layer_spec(config, layer) for layer in block}


def spec(config: Config) -> Params:
    """The abstract parameters: a tree of `F.Param` with every leaf's shape, logical axes and initializer."""
    hidden = config.hidden_size
    norm = norm_weight(config, hidden)
    embedding = {"weight": F.Param((config.vocab_size, hidden), ("vocab", "embed"), F.normal(config.init_std))}
    join = projection(config, 2 * hidden, ("embed", None), F.Part("fc", hidden))
    mtp = [
        {"embed_norm": norm, "hidden_norm": norm, "join": join, "block": _block_spec(config, block), "norm": norm}
        for block in config.mtp_blocks
    ]
    return {
        "embed": embedding,
        "layers": [_block_spec(config, block) for block in config.blocks],
        "norm": norm,
        **({} if config.tied_head else {"head": embedding}),
        **({"mtp": mtp} if mtp else {}),
        **encoders.spec(config),
    }


def init(
    config: Config,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    plan: Sharding | None = None,
) -> Params:
    """Random parameters.

    Args:
        config: The model.
        seed: With a leaf's path, it decides that leaf's values on every device and mesh.
        dtype: Of every leaf whose `F.Param` does not pin its own.
        device: Where they go. On `meta`, nothing is drawn.
        plan: With one, only this rank's shards are made, on the mesh's device.
    """
    return F.init(spec(config), seed, dtype, device) if plan is None else plan.init(spec(config), seed, dtype)


def norm(config: Config, weight: Tensor, x: Tensor, run: F.Run) -> Tensor:
    return F.rms_norm(x, weight, config.norm_eps, config.norm_offset, run=run)


def embed_tokens(embedding: Params, tokens: Tensor, given: Tensor | None, run: F.Run) -> Tensor:
    """The vectors of this rank's share of `tokens` [B, T], or of the vectors [B, T, D] that are `given` for them.

    Every input of the model comes through here: in training, in the MTP heads and in decoding.
    """
    if given is not None:
        return run.exchange.own_tokens(given)
    return F.embed(embedding, run.exchange.own_tokens(tokens))


def embed_media(config: Config, params: Params, batch: F.Batch, given: Tensor | None, run: F.Run) -> Tensor | None:
    """What `embed_tokens` is `given` for a batch: all its vectors [B, T, D] with the media's merged in.

    Vectors that the caller gave are taken as they are, and a model without encoders needs none.
    """
    if given is not None or not (config.encoders or batch.media):
        return given
    x = F.embed(run.exchange.fetch(params["embed"]), batch.tokens)
    if encoders.VECTORS in batch.per_token:
        return torch.where(
            batch.per_token[encoders.IS_MEDIA][..., None], batch.per_token[encoders.VECTORS].to(x.dtype), x
        )
    return encoders.merge(config, params, x, batch.media, run)


def embed(config: Config, params: Params, batch: F.Batch, *, run: F.Run = F.Run()) -> Tensor:
    """The vectors [B, T, D] of tokens and media. Change them, and pass them to a model function as `embeddings=`."""
    run = run.at(batch.context)
    if (merged := embed_media(config, params, batch, None, run)) is not None:
        return merged
    x = embed_tokens(run.exchange.fetch(params["embed"]), batch.tokens, None, run)
    return run.exchange.all_tokens(x, batch.context)


def checked_blocks(config: Config, blocks: Sequence[Params]) -> tuple[Block, ...]:
    """The config's blocks, once the parameters `blocks` are known to be theirs."""
    if len(blocks) != len(config.blocks):
        raise F.InputError(f"the parameters have {len(blocks)} blocks, but the config has {len(config.blocks)}")
    for number, (params, block) in enumerate(zip(blocks, config.blocks, strict=True)):
        names = [layer.name for layer in block]
        if len(params) != len(names) or not all(name in params for name in names):
            raise F.InputError(f"block {number} holds {sorted(params)} in the parameters, but {names} in the config")
    return config.blocks


def residual_layers(
    config: Config,
    block: Block,
    params: Params,
    x: Tensor,
    update: Tensor | None,
    branch: Callable[[Layer, Tensor], Tensor],
    run: F.Run,
) -> tuple[Tensor, Tensor | None]:
    """`x += branch(layer, norm(x))` for each layer of a block.

    Each addition is fused with the next norm, so the stream comes and goes as `x` and an `update` still to be added.
    """
    for layer in block:
        weight = params[layer.name]["input_norm"]
        x, normed = F.add_rms_norm(x, update, weight, config.norm_eps, config.norm_offset, run=run)
        update = branch(layer, normed)
    return x, update


def checked_output(layer: Layer, function: str, y: Any, x: Tensor) -> Tensor:
    """What a layer returned for `x`, fit to be added to the residual stream, whose shape and dtype must stay."""
    if not isinstance(y, Tensor) or y.shape[-1:] != x.shape[-1:] or not broadcasts(y.shape, x.shape):
        found = f"the shape {tuple(y.shape)}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
        raise F.InputError(
            f"the `{function}` of the layer {layer.name!r} must return a tensor of shape {tuple(x.shape)}, not {found}"
        )
    return y.to(x.dtype) if y.dtype.itemsize > x.dtype.itemsize else y


def run_block(
    config: Config, block: Block, params: Params, x: Tensor, context: F.Context, run: F.Run
) -> tuple[Tensor, list[Statistics]]:
    """One block over packed documents: the new residual stream, and the statistics that its layers report."""
    statistics, unsplit = [], run.exchange.unsplit()

    def apply(layer: Layer, normed: Tensor, run: F.Run) -> Tensor:
        y: Any = layer.apply(config.for_layer(layer), params[layer.name], normed, context, run)
        if isinstance(y, tuple) and len(y) == 2:
            statistics.append(statistics_of(layer.name, y[1], normed, context, run))
            y = y[0]
        return checked_output(layer, "apply", y, normed)

    def branch(layer: Layer, normed: Tensor) -> Tensor:
        if unsplit is run.exchange or layer not in config.whole_batch_layers:
            return apply(layer, normed, run)
        whole = replace(run, exchange=unsplit).at(context)
        return run.exchange.own_tokens(apply(layer, run.exchange.all_tokens(normed, context), whole))

    x, update = residual_layers(config, block, params, x, None, branch, run)
    return x if update is None else x + update, statistics


def _numbered_block(
    config: Config,
    after: Sequence[int],
    run: F.Run,
    numbered: tuple[int, Params],
    carry: _Carry,
    shared: tuple[F.Context, Tensor | None],
) -> _Carry:
    (number, params), (x, statistics, kept), (context, routes) = numbered, carry, shared
    if routes is not None:
        params = with_routes(config, number, params, routes)
    kept = {**kept, number: x} if number in after else kept
    x, reported = run_block(config, config.blocks[number], params, x, context, run)
    return x, [*statistics, *reported], kept


def backbone(
    config: Config,
    params: Params,
    batch: F.Batch,
    run: F.Run,
    embeddings: Tensor | None = None,
    after: Sequence[int] | None = None,
) -> tuple[list[Tensor], list[Statistics]]:
    """The residual stream of this rank's tokens after the last block, and the layers' statistics.

    `after` asks instead for the stream after each of these numbers of blocks.
    """
    refuse_whole_graph(run)
    blocks, context = checked_blocks(config, params["layers"]), batch.context
    context.check(batch.tokens)
    shape = (*batch.tokens.shape, config.hidden_size)
    if embeddings is not None and embeddings.shape != shape:
        raise F.InputError(f"embeddings must be {shape} for this batch, not {tuple(embeddings.shape)}")
    after = [len(blocks)] if after is None else after
    last = max(after)

    embeddings = embed_media(config, params, batch, embeddings, run)
    embedding = run.exchange.fetch(params["embed"]) if embeddings is None else {}
    x = embed_tokens(embedding, batch.tokens, embeddings, run)
    step, shared = partial(_numbered_block, config, after, run), (context, batch.per_token.get(ROUTES))
    x, statistics, kept = F.scan(step, (x, [], {}), list(enumerate(params["layers"][:last])), shared, run=run)
    return [x if count == last else kept[count] for count in after], statistics


def head(config: Config, params: Params) -> Params:
    """The LM head."""
    return params["embed" if config.tied_head else "head"]


def hidden(
    config: Config, params: Params, batch: F.Batch, *, run: F.Run = F.Run(), embeddings: Tensor | None = None
) -> Tensor:
    """The final, normed hidden states: [B, T, D]. The arguments are those of `logits`."""
    run = run.at(batch.context)
    (x,), _ = backbone(config, params, batch, run, embeddings)
    return run.exchange.all_tokens(norm(config, params["norm"], x, run), batch.context)


def hidden_states(
    config: Config,
    params: Params,
    batch: F.Batch,
    blocks: Sequence[int],
    *,
    run: F.Run = F.Run(),
    embeddings: Tensor | None = None,
) -> list[Tensor]:
    """The residual stream [B, T, D] after each of the chosen blocks, before any norm. Later blocks do not run.

    `blocks` are indices into `config.blocks`, so -1 is the last. The other arguments are those of `logits`.
    """
    count = len(config.blocks)
    if not len(blocks) or not all(isinstance(index, int) and -count <= index < count for index in blocks):
        raise F.InputError(f"blocks must be indices from {-count} to {count - 1}, not {blocks!r}")
    run = run.at(batch.context)
    streams, _ = backbone(config, params, batch, run, embeddings, [index % count + 1 for index in blocks])
    return [run.exchange.all_tokens(x, batch.context) for x in streams]


def logits(
    config: Config, params: Params, batch: F.Batch, *, run: F.Run = F.Run(), embeddings: Tensor | None = None
) -> Tensor:
    """[B, T, V]: row t scores the token after t.

    Args:
        config: The model.
        params: Its parameters.
        batch: Packed documents, from `F.pack`.
        run: The back end, recomputation, dropout's key and the mesh's exchanges.
        embeddings: Vectors [B, T, D] to start from, in place of those of the batch's tokens.
    """
    state = hidden(config, params, batch, run=run, embeddings=embeddings)
    return F.linear(run.exchange.fetch(head(config, params)), state, run=run.precise())
