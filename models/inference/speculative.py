"""One prefill or one round of generation, with every choice made on the device, so that a graph can hold a round.

Both overwrite a cache of `cache.py` that has these entries too:

    next         [slots]: the token that was chosen last, which the model has not read yet
    adapter      with several adapters: [slots], each one's number
    mtp          with drafts: the MTP head's block cache. Position t pairs hidden state t with token t + 1
    draft_state  with drafts: [slots, D], the MTP head's output for its last pair, which predicts the token after `next`
"""

import dataclasses

import torch
from torch import Tensor

from ... import functional as F
from ...functional.ops.cache_place import CachePlace
from ...functional.ops.linear import Params
from .. import mtp
from ..config import Config
from ..transformer import embed_tokens, head
from .cache import Pieces, block_cache, commit, extend, place_prefill, place_step, run_blocks
from .choosing import NO_TOKEN, Chooser, Chosen, Proposal, flagged
from .prompt_media import Merged

MOST_PRECISE_ROWS = 32  # A step with this many rows or fewer gains nothing from FP8 activations.


def with_generation(config: Config, params: Params, cache: Params, run: F.Run) -> Params:
    sizes = cache["sizes"]
    cache = {**cache, "next": torch.zeros_like(cache["lengths"])}
    if sizes.drafts:
        cache["mtp"] = block_cache(
            config, mtp.block_for(config, params, 1), mtp.head_for(params, 1)["block"], sizes, run
        )
        cache["draft_state"] = cache["next"].new_zeros(sizes.slots, config.hidden_size, dtype=sizes.dtype)
    return cache


def _run_for(cache: Params, place: CachePlace, run: F.Run) -> F.Run:
    if place.context is None and place.positions.numel() <= MOST_PRECISE_ROWS:
        run = run.precise()
    return dataclasses.replace(run, adapters=cache["adapter"][place.token_slots]) if "adapter" in cache else run


def _predict_ahead(
    config: Config, params: Params, cache: Params, states: Tensor, following: Tensor, place: CachePlace, run: F.Run
) -> Tensor:
    """The MTP head's normed output [B, T, D], for normed `states` and the embeddings of the tokens `following` them."""
    mtp_head = mtp.head_for(params, 1)
    block = mtp.block_for(config, params, 1), mtp_head["block"], cache["mtp"]
    return run_blocks(config, [block], mtp_head["norm"], mtp.join(config, mtp_head, following, states, run), place, run)


def read_prompts(
    config: Config,
    params: Params,
    cache: Params,
    pieces: Pieces,
    following: Tensor,
    chooser: Chooser,
    media: Merged | None = None,
) -> tuple[Chosen, Tensor]:
    """Prefill pieces of n prompts. The token after each is `following` [n], or where that is NO_TOKEN, a new one.

    Returns the choices [n, 1], which count only where they were asked for, and the hidden states [T, D].
    """
    place = place_prefill(config, cache, pieces, media)
    run, last = _run_for(cache, place, chooser.run), place.bounds[1:].long() - 1
    hidden = extend(config, params, cache, pieces.tokens, place, run, media)
    logits = F.linear(head(config, params), hidden[0, last, None], run=run.precise())
    chosen, _ = chooser.choose(logits, place.positions[0, last, None], Proposal(following[:, None][:, :0], None))
    is_new = following == NO_TOKEN
    chooser.count(torch.where(is_new[:, None], chosen.tokens, NO_TOKEN))
    following = torch.where(is_new, chosen.tokens[:, 0], following)
    if "mtp" in cache:
        x = embed_tokens(params["embed"], pieces.tokens.roll(-1, 1).index_copy(1, last, following[None]), None, run)
        ahead = _predict_ahead(
            config, params, cache, hidden, x if media is None else media.into(x, media.following), place, run
        )
        cache["draft_state"].index_copy_(0, place.slots, ahead[0, last])
    commit(cache, place)
    cache["next"].index_copy_(0, place.slots, following)
    return flagged(chosen), hidden[0]


def propose(config: Config, params: Params, cache: Params, slots: Tensor, chooser: Chooser) -> Proposal:
    """The next round's K drafts for `slots` [n]. It changes nothing that the round would notice."""
    proposal = Proposal(slots[:, None][:, :0], None)
    if "mtp" not in cache:
        return proposal
    state, starts = cache["draft_state"].index_select(0, slots)[:, None], cache["lengths"].index_select(0, slots)
    for depth in range(cache["sizes"].drafts):
        if depth:
            place = place_step(config, cache, slots, starts + (depth - 1), 1)
            run = _run_for(cache, place, chooser.run)
            embedded = embed_tokens(params["embed"], proposal.drafts[:, -1:], None, run)
            state = _predict_ahead(config, params, cache, state, embedded, place, run)
        logits = F.linear(head(config, params), state, run=chooser.run.precise())
        proposal = chooser.draft(logits, starts[:, None] + depth, proposal)
    return proposal


def advance(config: Config, params: Params, cache: Params, slots: Tensor, chooser: Chooser) -> Chosen:
    """One round for `slots` [n]: draft, verify and commit. Each gets from 1 to K + 1 tokens."""
    proposal = propose(config, params, cache, slots, chooser)
    place = place_step(config, cache, slots, cache["lengths"].index_select(0, slots), cache["sizes"].drafts + 1)
    run, tokens = _run_for(cache, place, chooser.run), cache["next"].index_select(0, slots)[:, None]
    hidden = extend(
        config, params, cache, torch.cat([tokens, proposal.drafts], 1) if "mtp" in cache else tokens, place, run
    )
    logits = F.linear(head(config, params), hidden, run=run.precise())
    chosen, accepted = chooser.choose(logits, place.positions, proposal)
    if "mtp" not in cache:
        commit(cache, place)
        cache["next"].index_copy_(0, slots, chosen.tokens[:, 0])
        chooser.count(chosen.tokens)
        return flagged(chosen)

    # The MTP head's speculative pairs came from its own states. Pairs of the model's true states replace them.
    embedded, last = embed_tokens(params["embed"], chosen.tokens, None, run), accepted[:, None]
    ahead = _predict_ahead(config, params, cache, hidden, embedded, place, run)
    cache["draft_state"].index_copy_(0, slots, ahead.gather(1, last[..., None].expand(-1, 1, ahead.shape[2]))[:, 0])
    commit(cache, place, accepted)
    cache["next"].index_copy_(0, slots, chosen.tokens.gather(1, last)[:, 0])
    tokens = torch.where(torch.arange(place.longest, device=slots.device) > last, NO_TOKEN, flagged(chosen).tokens)
    chooser.count(tokens)
    return chosen._replace(tokens=tokens)
