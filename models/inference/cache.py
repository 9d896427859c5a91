"""Prefill and decode: the training layers, continued from an explicit cache.

A cache is a tree with a slot for each sequence:

    sizes      CacheSizes
    table      [slots, pages a sequence]: the pages that hold each slot's keys and values
    lengths    [slots]: the tokens that each slot has read
    unapplied  [slots]: how many of those `rollback` can still take back
    logged     [slots]: how many of them the delta rule's states do not hold yet, but their logs
    offsets    [slots], with encoders: what each adds to a token's index for its rotary position
    layers     for each block, a dict of its layers' own caches
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import functional as F
from ...functional.batches.packing import Ids, MediaLists
from ...functional.batches.padding import padded_context
from ...functional.core.context import send
from ...functional.core.numerics import full_precision
from ...functional.ops.cache_place import CachePlace
from ...functional.ops.cached_recurrence import entries_kept
from ...functional.ops.linear import Params, check_ids
from ..config import Block, CacheSizes, Config, Layer
from ..encoders import require_encoders
from ..transformer import checked_blocks, embed_tokens, head, residual_layers
from .layer_caches import allocate, step_layer
from .prompt_media import Merged, Piece, PromptMedia, merged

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
    """An empty cache.

    Args:
        config: The model.
        params: Its parameters, whose device and dtype the cache takes.
        sequences: The number of slots.
        length: The most tokens of one sequence.
        drafts: `decode` takes up to `drafts + 1` tokens at once, and `rollback` takes back up to `drafts`.
        page_size: The tokens in a page of keys and values, a multiple of 16.
        pages: By default each sequence gets pages of its own. With a number, they share that many, and the caller
            fills `cache["table"]`.
        run: On a mesh, the one from `plan.local`.
    """
    if min(sequences, length, page_size) < 1 or drafts < 0 or page_size % PAGE_MULTIPLE:
        raise F.InputError(
            f"a cache needs at least one sequence and one token, no negative drafts, and a page size that is a "
            f"multiple of {PAGE_MULTIPLE}; got {sequences=}, {length=}, {drafts=} and {page_size=}"
        )
    width, dtype = math.ceil(length / page_size), params["embed"]["weight"].dtype
    sizes = CacheSizes(sequences, sequences * width if pages is None else pages, page_size, drafts, dtype)
    cache = empty_cache(config, params, sizes, width, run)
    if pages is None:
        in_order = torch.arange(sequences * width, dtype=torch.int32, device=cache["table"].device)
        cache["table"] += in_order.view(sequences, width)
    return cache


def empty_cache(config: Config, params: Params, sizes: CacheSizes, width: int, run: F.Run) -> Params:
    """A cache whose table, of `width` pages a slot, is still to be filled."""
    blocks, embedding = checked_blocks(config, params["layers"]), params["embed"]["weight"]
    counters = ["lengths", "unapplied", "logged", *(["offsets"] if config.encoders else [])]
    return {
        "sizes": sizes,
        "table": embedding.new_zeros(sizes.slots, width, dtype=torch.int32),
        **{name: embedding.new_zeros(sizes.slots, dtype=torch.int64) for name in counters},
        "layers": [
            block_cache(config, block, held, sizes, run) for block, held in zip(blocks, params["layers"], strict=True)
        ],
    }


def block_cache(config: Config, block: Block, params: Params, sizes: CacheSizes, run: F.Run) -> Params:
    return {layer.name: allocate(config, layer, params[layer.name], sizes, run) for layer in block}


def _place(config: Config, cache: Params, positions: Tensor, token_slots: Tensor, **fields: Any) -> CachePlace:
    return CachePlace(
        positions=positions,
        token_slots=token_slots,
        rotary_positions=positions + cache["offsets"][token_slots] if "offsets" in cache else positions,
        rope_scaling=config.rope_scaling,
        rotation=(config.rotary_dim, config.rope_theta, cache["sizes"].dtype),
        table=cache["table"],
        unapplied=cache["unapplied"],
        **fields,
    )


def place_step(config: Config, cache: Params, slots: Tensor, starts: Tensor, count: int) -> CachePlace:
    """`count` more tokens for each of `slots`, from the positions `starts`. The host reads nothing."""
    positions = starts[:, None] if count == 1 else starts[:, None] + torch.arange(count, device=slots.device)
    bounds = torch.arange(0, positions.numel() + 1, count, dtype=torch.int32, device=slots.device)
    token_slots = slots[:, None].expand(-1, count).contiguous()
    return _place(
        config, cache, positions, token_slots, slots=slots, starts=starts, bounds=bounds, logged=cache["logged"]
    )


@F.tree.record("tokens", "positions", "token_slots", "slots", "starts", "context")
@dataclasses.dataclass(frozen=True, eq=False)
class Pieces:
    """Pieces of n prompts in one row, with their places in a cache. They are made on the host."""

    tokens: Tensor  # [1, T], as are the next two
    positions: Tensor
    token_slots: Tensor
    slots: Tensor  # [n]
    starts: Tensor
    context: F.Context
    continues: bool

    @classmethod
    def of(
        cls, documents: Sequence[Ids], slots: Sequence[int], starts: Sequence[int], padded: bool = False
    ) -> "Pieces":
        """If `padded`, their shapes depend only on n and T, so that a graph can take them."""
        batch = F.pack(documents)
        lengths, offsets = batch.context.lengths, batch.context.positions[0].numpy()
        tables = (np.repeat(starts, lengths) + offsets)[None], np.repeat(slots, lengths)[None], slots, starts
        positions, token_slots, its_slots, its_starts = (torch.as_tensor(table, dtype=torch.int64) for table in tables)
        context = padded_context(batch.context, len(documents), 0) if padded else batch.context
        return cls(batch.tokens, positions, token_slots, its_slots, its_starts, context, padded or any(starts))

    def to(self, device: torch.device) -> "Pieces":
        return F.tree.map(lambda tensor: send(tensor, device), self)


def place_prefill(config: Config, cache: Params, pieces: Pieces, media: Merged | None = None) -> CachePlace:
    """The place of `pieces` that are on the cache's device, and whose slots have empty logs."""
    place = _place(
        config, cache, pieces.positions, pieces.token_slots, slots=pieces.slots, starts=pieces.starts,
        bounds=pieces.context.cu_seqlens[: len(pieces.slots) + 1], context=pieces.context, continues=pieces.continues,
    )  # fmt: skip
    if media is None:
        return place
    return dataclasses.replace(place, rotary_positions=place.rotary_positions + media.corrections)


def run_blocks(
    config: Config,
    blocks: Iterable[tuple[Block, Params, Params]],
    norm: Tensor,
    x: Tensor,
    place: CachePlace,
    run: F.Run,
) -> Tensor:
    """The stream `x` [B, T, D] through `blocks`, each with its parameters and its cache, and through a last `norm`."""

    def branch(params: Params, cache: Params, layer: Layer, normed: Tensor) -> Tensor:
        return step_layer(config, layer, params[layer.name], normed, cache[layer.name], place, run)

    update = None
    for block, params, cache in blocks:
        x, update = residual_layers(config, block, params, x, update, partial(branch, params, cache), run)
    return F.add_rms_norm(x, update, norm, config.norm_eps, config.norm_offset, run=run)[1]


def extend(
    config: Config,
    params: Params,
    cache: Params,
    tokens: Tensor,
    place: CachePlace,
    run: F.Run,
    media: Merged | None = None,
) -> Tensor:
    """The normed hidden states [B, T, D] of `tokens`, which go into `cache`. `commit` says how many of them stay."""
    blocks = zip(checked_blocks(config, params["layers"]), params["layers"], cache["layers"], strict=True)
    x = embed_tokens(params["embed"], tokens, None, run)
    return run_blocks(config, blocks, params["norm"], x if media is None else media.into(x, media.own), place, run)


def commit(cache: Params, place: CachePlace, accepted: Tensor | None = None) -> None:
    """Keep all tokens of a prefill, or the first token of a step and `accepted` [n] more."""
    slots = place.slots
    if place.context is not None:
        cache["lengths"].index_copy_(0, slots, place.starts + place.bounds.diff())
        cache["unapplied"].index_fill_(0, slots, 0)
        cache["logged"].index_fill_(0, slots, 0)
        return
    kept = 1 if accepted is None else accepted + 1
    logged = entries_kept(cache["logged"].index_select(0, slots), place.longest, cache["sizes"].log_entries)
    cache["lengths"].index_copy_(0, slots, place.starts + kept)
    cache["logged"].index_copy_(0, slots, logged + kept)
    if accepted is not None:
        cache["unapplied"].index_copy_(0, slots, accepted)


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
    media: MediaLists | None = None,
) -> tuple[Tensor, Params]:
    """Read prompts into a cache. Returns the logits [n, V] after each, and the new cache.

    Args:
        config: The model.
        params: Its parameters.
        cache: From `init_cache`, or from an earlier call.
        documents: The token ids of n prompts.
        slots: Where each goes. By default 0, 1, ...
        resume: Append to what each slot holds, instead of starting it afresh.
        donate: Let the result reuse the memory of `cache`, which must not be read again.
        run: Chooses the back end.
        media: For each prompt, the `F.Media` that its placeholders stand for, as in `F.pack`.
    """
    slots, run = _checked_slots(cache, slots, len(documents)), for_decoding(run)
    starts = cache["lengths"][slots].tolist() if resume else [0] * len(slots)
    cache = _writable(cache, donate)
    pieces = Pieces.of(documents, slots, starts)
    check_ids(pieces.tokens, config.vocab_size, "token id")
    _check_room(cache, int(pieces.positions.max()) + 1)
    prompts = _with_media(config, params, documents, media)
    pieces = pieces.to(cache["table"].device)
    if "offsets" in cache:
        offsets = [prompt.media.offset if prompt.media else 0 for prompt in prompts]
        added = send(torch.tensor(offsets), pieces.slots.device)
        cache["offsets"].index_copy_(0, pieces.slots, cache["offsets"][pieces.slots] * resume + added)
    with full_precision(pieces.tokens.device):  # the cache has the parameters' dtype
        vectors = merged(config, params, prompts, run)
        place = dataclasses.replace(place_prefill(config, cache, pieces, vectors), logged=cache["logged"])
        hidden = extend(config, params, cache, pieces.tokens, place, run, vectors)
        commit(cache, place)
        return F.linear(head(config, params), hidden[0, place.bounds[1:] - 1], run=run.precise()), cache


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
    """Append `tokens` [n, T] to prefilled `slots`. Returns the logits [n, T, V] after each, and the new cache.

    T is at most the cache's `drafts + 1`. The other arguments are those of `prefill`.
    """
    most = cache["sizes"].drafts + 1
    if not isinstance(tokens, Tensor) or tokens.dtype not in (torch.int32, torch.int64):
        raise F.InputError(f"tokens must be an int32 or int64 tensor, not {getattr(tokens, 'dtype', type(tokens))}")
    if tokens.ndim != 2 or not 1 <= tokens.shape[1] <= most:
        raise F.InputError(
            f"this cache decodes tokens of shape [sequences, 1 to {most}], not {tuple(tokens.shape)}. "
            "Use prefill with resume=True, or a cache with more drafts."
        )
    index = torch.tensor(_checked_slots(cache, slots, len(tokens)), device=tokens.device)
    starts, count, run = cache["lengths"][index], tokens.shape[1], for_decoding(run).precise()
    if not starts.all():
        raise F.InputError(f"slot {int(index[starts.argmin()])} is empty. Prefill it first.")
    _check_room(cache, int(starts.max()) + count)
    if outside := [token for token in tokens.flatten().tolist() if not 0 <= token < config.vocab_size]:
        raise F.InputError(f"token id {outside[0]} is outside the model's vocabulary of {config.vocab_size}")
    cache = _writable(cache, donate)
    place = place_step(config, cache, index, starts, count)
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
    return cache | {name: cache[name] - taken for name in ("lengths", "unapplied", "logged")}


def _with_media(config: Config, params: Params, documents: Sequence[Ids], media: MediaLists | None) -> list[Piece]:
    if media is None:
        return [Piece(None, 0, len(ids)) for ids in documents]
    if not isinstance(media, list | tuple) or len(media) != len(documents):
        raise F.InputError(f"`media` must hold a list of items for each of the {len(documents)} prompts")
    prompts = [PromptMedia(ids, items) if items else None for ids, items in zip(documents, media, strict=True)]
    require_encoders(config, params, [item for items in media for item in items])
    return [Piece(prompt, 0, len(ids)) for prompt, ids in zip(prompts, documents, strict=True)]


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
