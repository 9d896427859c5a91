"""Prefill and decode: the training layers, continued from an explicit cache.

A cache is a tree with a slot for each sequence:

    sizes      CacheSizes
    table      [slots, pages a sequence]: the pages that hold each slot's keys and values
    lengths    [slots]: the tokens that each slot has read
    unapplied  [slots]: how many of those `rollback` can still take back
    layers     for each block, a dict of its layers' own caches
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ... import functional as F
from ...functional.batches.packing import Ids
from ...functional.core.context import send
from ...functional.core.numerics import full_precision
from ...functional.ops.cache_place import CachePlace
from ...functional.ops.linear import Params, check_ids
from ..config import CacheSizes, Config, Layer
from ..layers.dense import attention_heads
from ..transformer import head, residual_layers

PAGE_MULTIPLE = 16  # the fewest keys that a matrix unit takes at once


def init_cache(
    config: Config,
    params: Params,
    sequences: int,
    length: int,
    *,
    drafts: int = 0,
    page_size: int = 64,
    pages: int | None = None,
    run: F.Run = F.Run(),
) -> Params:
    """An empty cache for `sequences` of up to `length` tokens, which `decode` extends by up to `drafts + 1` at once.

    Each sequence gets pages of its own. With `pages`, they share that many, and the caller fills `cache["table"]`.
    """
    if min(sequences, length, page_size) < 1 or drafts < 0 or page_size % PAGE_MULTIPLE:
        raise F.InputError(
            f"a cache needs at least one sequence and one token, no negative drafts, and a page size that is a "
            f"multiple of {PAGE_MULTIPLE}; got {sequences=}, {length=}, {drafts=} and {page_size=}"
        )
    embedding, width = params["embed"]["weight"], -(-length // page_size)
    sizes = CacheSizes(sequences, sequences * width if pages is None else pages, page_size, drafts, embedding.dtype)
    table = torch.arange(sequences * width, dtype=torch.int32, device=embedding.device).view(sequences, width)
    return {
        "sizes": sizes,
        "table": table if pages is None else torch.zeros_like(table),
        "lengths": embedding.new_zeros(sequences, dtype=torch.int64),
        "unapplied": embedding.new_zeros(sequences, dtype=torch.int64),
        "layers": [block_cache(config, block, sizes, run) for block in params["layers"]],
    }


def block_cache(config: Config, params: Params, sizes: CacheSizes, run: F.Run) -> Params:
    layers = config.block_with(params)
    if missing := [layer.name for layer in layers if layer.step is None]:
        raise F.InputError(f"the layer {missing[0]!r} cannot decode. Give its models.Layer a `step` function.")
    return {
        layer.name: {} if layer.cache is None else layer.cache(config, params[layer.name], sizes, run)
        for layer in layers
    }


def _rotation(config: Config, cache: Params, positions: Tensor, run: F.Run) -> tuple[Tensor, Tensor]:
    return attention_heads(config, run).rotation(positions, torch.promote_types(cache["sizes"].dtype, torch.float32))


def place_step(config: Config, cache: Params, slots: Tensor, starts: Tensor, count: int, run: F.Run) -> CachePlace:
    """`count` more tokens for each of `slots`, from the positions `starts`. The host reads nothing."""
    positions = starts[:, None] if count == 1 else starts[:, None] + torch.arange(count, device=slots.device)
    bounds = torch.arange(0, positions.numel() + 1, count, dtype=torch.int32, device=slots.device)
    token_slots, rotation = slots[:, None].expand(-1, count).contiguous(), _rotation(config, cache, positions, run)
    return CachePlace(slots, starts, bounds, token_slots, positions, *rotation, cache["table"], cache["unapplied"])


def place_prefill(
    config: Config, cache: Params, documents: Sequence[Ids], slots: Sequence[int], starts: Sequence[int], run: F.Run
) -> tuple[Tensor, CachePlace]:
    """The packed tokens [1, T] of `documents`, and their place in `slots` from the positions `starts`."""
    batch, device = F.pack(documents), cache["table"].device
    check_ids(batch.tokens, config.vocab_size, "token id")
    lengths, offsets = batch.context.lengths, batch.context.positions[0].numpy()
    _check_room(cache, int(np.add(starts, lengths).max()))

    def sent(values: Sequence[int] | np.ndarray) -> Tensor:
        return send(torch.as_tensor(values, dtype=torch.int64), device)

    context, positions = batch.context.to(device), sent(np.repeat(starts, lengths) + offsets)[None]
    return send(batch.tokens, device), CachePlace(
        sent(slots),
        sent(starts),
        context.cu_seqlens,
        sent(np.repeat(slots, lengths))[None],
        positions,
        *_rotation(config, cache, positions, run),
        cache["table"],
        cache["unapplied"],
        context,
        sent(np.flatnonzero(offsets < config.conv_width - 1)) if any(starts) else None,
    )


def run_blocks(
    config: Config, blocks: list[Params], caches: list[Params], norm: Tensor, x: Tensor, place: CachePlace, run: F.Run
) -> Tensor:
    """The stream `x` [B, T, D] through `blocks` and a last `norm`. The layers overwrite their `caches`."""
    update = None
    for params, cache in zip(blocks, caches, strict=True):

        def branch(layer: Layer, normed: Tensor, params: Params = params, cache: Params = cache) -> Tensor:
            assert layer.step is not None
            return layer.step(config, params[layer.name], normed, cache[layer.name], place, run)

        x, update = residual_layers(config, params, x, update, branch, run)
    return F.add_rms_norm(x, update, norm, config.norm_eps, config.norm_offset, run=run)[1]


def extend(config: Config, params: Params, cache: Params, tokens: Tensor, place: CachePlace, run: F.Run) -> Tensor:
    """The normed hidden states [B, T, D] of `tokens`, which go into `cache`. `commit` says how many of them stay."""
    x = F.embed(params["embed"], tokens)
    return run_blocks(config, params["layers"], cache["layers"], params["norm"], x, place, run)


def commit(cache: Params, place: CachePlace, accepted: Tensor | None = None) -> None:
    """Keep all tokens of a prefill, or the first token of a step and `accepted` [n] more."""
    if accepted is None:
        cache["lengths"].index_copy_(0, place.slots, place.starts + (1 if place.longest == 1 else place.bounds.diff()))
        cache["unapplied"].index_fill_(0, place.slots, 0)
    else:
        cache["lengths"].index_copy_(0, place.slots, place.starts + accepted + 1)
        cache["unapplied"].index_copy_(0, place.slots, accepted)


def for_decoding(run: F.Run) -> F.Run:
    return dataclasses.replace(run, key=None, decoding=True)


@torch.no_grad()
def prefill(
    config: Config,
    params: Params,
    cache: Params,
    documents: Sequence[Ids],
    slots: Sequence[int] | None = None,
    *,
    resume: bool = False,
    donate: bool = False,
    run: F.Run = F.Run(),
) -> tuple[Tensor, Params]:
    """Read `documents` into `slots` (default 0, 1, ...). Returns the logits [n, V] after each, and the new cache.

    A slot starts afresh, unless `resume` appends to what it holds. `donate` lets the result reuse `cache`'s memory.
    """
    slots, run = _checked_slots(cache, slots, len(documents)), for_decoding(run)
    starts = cache["lengths"][slots].tolist() if resume else [0] * len(slots)
    cache = _writable(cache, donate)
    tokens, place = place_prefill(config, cache, documents, slots, starts, run)
    with full_precision(tokens.device):  # the cache has the parameters' dtype
        hidden = extend(config, params, cache, tokens, place, run)
        commit(cache, place)
        return F.linear(head(config, params), hidden[0, place.bounds[1:] - 1], run=run), cache


@torch.no_grad()
def decode(
    config: Config,
    params: Params,
    cache: Params,
    tokens: Tensor,
    slots: Sequence[int] | None = None,
    *,
    donate: bool = False,
    run: F.Run = F.Run(),
) -> tuple[Tensor, Params]:
    """Append `tokens` [n, T] to prefilled `slots`. Returns the logits [n, T, V] after each, and the new cache."""
    most = cache["sizes"].drafts + 1
    if not isinstance(tokens, Tensor) or tokens.dtype not in (torch.int32, torch.int64):
        raise F.InputError(f"tokens must be an int32 or int64 tensor, not {getattr(tokens, 'dtype', type(tokens))}")
    if tokens.ndim != 2 or not 1 <= tokens.shape[1] <= most:
        raise F.InputError(
            f"this cache decodes tokens of shape [sequences, 1 to {most}], not {tuple(tokens.shape)}. "
            "Use prefill with resume=True, or a cache with more drafts."
        )
    index = torch.tensor(_checked_slots(cache, slots, len(tokens)), device=tokens.device)
    starts, count, run = cache["lengths"][index], tokens.shape[1], for_decoding(run)
    if not starts.all():
        raise F.InputError(f"slot {int(index[starts.argmin()])} is empty. Prefill it first.")
    _check_room(cache, int(starts.max()) + count)
    if outside := [token for token in tokens.flatten().tolist() if not 0 <= token < config.vocab_size]:
        raise F.InputError(f"token id {outside[0]} is outside the model's vocabulary of {config.vocab_size}")
    cache = _writable(cache, donate)
    place = place_step(config, cache, index, starts, count, run)
    with full_precision(tokens.device):
        hidden = extend(config, params, cache, tokens, place, run)
        commit(cache, place, torch.full_like(starts, count - 1))
        return F.linear(head(config, params), hidden, run=run), cache


def rollback(cache: Params, counts: Sequence[int], slots: Sequence[int] | None = None) -> Params:
    """The cache without the last `counts[i]` tokens of each slot's last `decode`, whose first token always stays.

    The result shares the layers' tensors with `cache`, so donating one of them spends both.
    """
    chosen, taken = _checked_slots(cache, slots, len(counts)), torch.zeros_like(cache["lengths"])
    taken[chosen] = torch.as_tensor(counts, device=taken.device)
    if ((taken < 0) | (taken > cache["unapplied"])).any():
        raise F.InputError(
            f"cannot take back {taken[chosen].tolist()} tokens; the most is {cache['unapplied'][chosen].tolist()}"
        )
    return {**cache, "lengths": cache["lengths"] - taken, "unapplied": cache["unapplied"] - taken}


def _writable(cache: Params, donate: bool) -> Params:
    return cache if donate else F.tree.map(torch.clone, cache)


def _checked_slots(cache: Params, slots: Sequence[int] | None, count: int) -> list[int]:
    chosen, total = [int(slot) for slot in (range(count) if slots is None else slots)], cache["sizes"].slots
    if not count or len(set(chosen)) != count or len(chosen) != count or not all(0 <= s < total for s in chosen):
        raise F.InputError(f"{count} sequences need one slot each, of the cache's {total}; got {chosen}")
    return chosen


def _check_room(cache: Params, length: int) -> None:
    if length > (room := cache["table"].shape[1] * cache["sizes"].page_size):
        raise F.InputError(f"a sequence of {length} tokens does not fit a cache of length {room}. Make a longer one.")
