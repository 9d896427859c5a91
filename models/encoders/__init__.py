"""The encoders, which turn a batch's media into the vectors that stand in for their placeholder tokens.

Their leaves are named as checkpoints name them, except that a convolution's weight is a matrix.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import functional as F
from ...functional.batches.media import places_of
from ...functional.ops.linear import Params
from ..config import Config
from . import time_series, vision

_MODULES: dict[str, Any] = {"vision": vision, "time_series": time_series}
VECTORS, IS_MEDIA = "media_vectors", "is_media"  # the side data of a batch whose media are encoded already


def spec(config: Config) -> Params:
    """The abstract parameters of the config's encoders, under their names."""
    encoders = {name: _MODULES[name].spec(config, sizes) for name, sizes in config.encoders.items()}
    return F.tree.map(lambda param: dataclasses.replace(param, optional=True), encoders)


def require_encoders(config: Config, params: Params, media: Sequence[F.Media]) -> list[str]:
    """The names of the encoders that the model has, which must be all that `media` need."""
    held = [name for name in config.encoders if name in params]
    if missing := [item.encoder for item in media if item.encoder not in held]:
        raise F.InputError(
            f"there are media for the {missing[0]} encoder, which this model's config or parameters lack. "
            "Load it with runtime.load(..., encoders=True)."
        )
    return held


def vectors_of(config: Config, params: Params, items: Sequence[F.Media], run: F.Run) -> list[Tensor]:
    """Each item's vectors [tokens, D], in decoding. Every rank has the encoders whole."""
    like = params["embed"]["weight"]
    found: dict[int, Tensor] = {}
    for name in {item.encoder: None for item in items}:
        chosen = {number: item.to(like.device) for number, item in enumerate(items) if item.encoder == name}
        vectors = _encode(
            config, name, params[name], list(chosen.values()), like, F.Run(run.backend, adapters=run.adapters)
        )
        found.update(zip(chosen, vectors.split([item.token_count for item in chosen.values()]), strict=True))
    return [found[number] for number in range(len(items))]


def merge(config: Config, params: Params, x: Tensor, media: Sequence[F.Media], run: F.Run) -> Tensor:
    """The embeddings `x` [B, T, D] with the vectors of the packed `media` in place of their placeholders'."""
    held = require_encoders(config, params, media)
    for name in held:
        weights, items = run.exchange.fetch(params[name]), [item for item in media if item.encoder == name]
        if items:
            vectors = _encode(config, name, weights, items, x, run.precise())
            # Not every device has the backward of index_copy for bfloat16.
            x = x.masked_fill(_is_media(x, items)[..., None], 0)
            x = x.flatten(0, 1).index_add(0, places_of(items), vectors).view(x.shape)
        else:
            x = _tied_to(weights, x)
    return x


def encoded(config: Config, params: Params, batch: F.Batch, run: F.Run) -> F.Batch:
    """`batch` with vectors in place of its media, as side data whose shape is the same for any media or none."""
    like = params[next(iter(config.encoders))]
    zeros = F.tree.leaves(like)[0].new_zeros(*batch.tokens.shape, config.hidden_size)
    vectors = {VECTORS: merge(config, params, zeros, batch.media, run), IS_MEDIA: _is_media(zeros, batch.media)}
    return dataclasses.replace(batch, media=(), per_token=batch.per_token | vectors)


def _is_media(x: Tensor, items: Sequence[F.Media]) -> Tensor:
    """[B, T], for embeddings `x`."""
    mask = torch.zeros(x.shape[:2], dtype=torch.bool, device=x.device)
    if items:
        mask.view(-1).index_fill_(0, places_of(items), True)
    return mask


def _encode(config: Config, name: str, weights: Params, items: list[F.Media], like: Tensor, run: F.Run) -> Tensor:
    """[tokens, D]. The ranks that share a batch each encode some of its images, slices and series."""
    module = _MODULES[name]
    parts = [part for item in items for part in module.independent_parts(item)]
    own = run.exchange.own_rows(torch.arange(len(parts))).tolist()
    if own:
        vectors = module.encode(config.encoders[name], weights, [parts[n] for n in own], run).to(like.dtype)
    else:
        vectors = _tied_to(weights, like.new_zeros(0, config.hidden_size))
    before = sum(part.token_count for part in parts[: own[0]]) if own else 0
    after = sum(part.token_count for part in parts) - before - len(vectors)
    return run.exchange.sum_rows(pad(vectors, (0, 0, before, after)) if before or after else vectors)


def _tied_to(weights: Params, x: Tensor) -> Tensor:
    """`x`, made to depend on an encoder that trains but has nothing to encode here.

    This rank's backward then goes as far as that of the ranks with media, and meets them in every collective.
    """
    trained = next((leaf for leaf in F.tree.leaves(weights) if leaf.requires_grad), None)
    return x if trained is None else x + trained[:0].sum().to(x.dtype)
