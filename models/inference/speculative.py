"""One prefill or one round of generation, with every choice made on the device, so that a graph can hold a round.

Both overwrite a cache of `cache.py` that has these entries too:

    next         [slots]: the token that was chosen last, which the model has not read yet
    mtp          with drafts: the MTP head's block cache. Position t pairs hidden state t with token t + 1
    draft_state  with drafts: [slots, D], the MTP head's output for its last pair, which predicts the token after `next`
"""

import torch
from torch import Tensor

from ... import functional as F
from ...functional.ops.cache_place import CachePlace
from ...functional.ops.linear import Params
from ...functional.ops.sampling import DRAFT, TOKEN, Sampling, count_leading, draw, reject_drafts
from .. import mtp
from ..config import Config
from ..transformer import embed_tokens, head
from .cache import block_cache, commit, extend, place_step, run_blocks

NO_TOKEN, NOT_A_NUMBER = -1, -2  # what stands in a result where there is no choice, or where its logits were NaN


def with_generation(config: Config, params: Params, cache: Params, run: F.Run) -> Params:
    sizes = cache["sizes"]
    cache = {**cache, "next": torch.zeros_like(cache["lengths"])}
    if sizes.drafts:
        cache["mtp"] = block_cache(
            config, mtp.block_for(config, params, 1), mtp.head_for(params, 1)["block"], sizes, run
        )
        cache["draft_state"] = cache["next"].new_zeros(sizes.slots, config.hidden_size, dtype=sizes.dtype)
    return cache


def _predict_ahead(
    config: Config, params: Params, cache: Params, states: Tensor, following: Tensor, place: CachePlace, run: F.Run
) -> Tensor:
    """The MTP head's normed output [B, T, D], for normed `states` and the tokens `following` them."""
    mtp_head = mtp.head_for(params, 1)
    x = mtp.join(config, mtp_head, embed_tokens(params["embed"], following, None, run), states, run)
    block = mtp.block_for(config, params, 1), mtp_head["block"], cache["mtp"]
    return run_blocks(config, [block], mtp_head["norm"], x, place, run)


def _choose(logits: Tensor, sampling: Sampling | None, positions: Tensor, run: F.Run) -> Tensor:
    if sampling is None:
        return logits.argmax(-1)
    return draw(sampling.probabilities(logits), sampling.keys(positions, run)[..., TOKEN], run=run)


def _flagged(chosen: Tensor, logits: Tensor) -> Tensor:
    return torch.where(logits[..., 0].isnan(), NOT_A_NUMBER, chosen)  # one NaN in a hidden state reaches every logit


def read_prompts(
    config: Config,
    params: Params,
    cache: Params,
    tokens: Tensor,
    place: CachePlace,
    following: Tensor,
    sampling: Sampling | None,
    run: F.Run,
) -> Tensor:
    """Prefill pieces of n prompts, and return the token [n] after each: `following`, or a choice for NO_TOKEN."""
    hidden, last = extend(config, params, cache, tokens, place, run), place.bounds[1:].long() - 1
    logits = F.linear(head(config, params), hidden[0, last, None], run=run)
    chosen = _choose(logits, sampling, place.positions[0, last, None], run)[:, 0]
    chosen = torch.where(following == NO_TOKEN, chosen, following)
    if "mtp" in cache:
        shifted = tokens.roll(-1, 1).index_copy(1, last, chosen[None])
        ahead = _predict_ahead(config, params, cache, hidden, shifted, place, run)
        cache["draft_state"].index_copy_(0, place.slots, ahead[0, last])
    commit(cache, place)
    cache["next"].index_copy_(0, place.slots, chosen)
    return _flagged(chosen, logits[:, 0])


def _draft(
    config: Config, params: Params, cache: Params, place: CachePlace, sampling: Sampling | None, run: F.Run
) -> tuple[list[Tensor], list[Tensor]]:
    """K drafts [n, 1] and, when sampling, the distributions [n, 1, V] that they came from."""
    state = cache["draft_state"].index_select(0, place.slots)[:, None]
    keys = None if sampling is None else sampling.keys(place.positions, run)[..., DRAFT]
    drafts: list[Tensor] = []
    proposals: list[Tensor] = []
    for depth in range(cache["sizes"].drafts):
        if depth:
            draft_place = place_step(config, cache, place.slots, place.starts + (depth - 1), 1, run)
            state = _predict_ahead(config, params, cache, state, drafts[-1], draft_place, run)
        logits = F.linear(head(config, params), state, run=run)
        if sampling is None or keys is None:
            drafts.append(logits.argmax(-1))
        else:
            proposals.append(sampling.probabilities(logits))
            drafts.append(draw(proposals[-1], keys[:, depth, None], run=run))
    return drafts, proposals


def advance(
    config: Config, params: Params, cache: Params, slots: Tensor, sampling: Sampling | None, run: F.Run
) -> Tensor:
    """One round for `slots` [n]: draft, verify and commit. Returns [n, K + 1]: new tokens, then NO_TOKEN."""
    place = place_step(config, cache, slots, cache["lengths"].index_select(0, slots), cache["sizes"].drafts + 1, run)
    tokens = cache["next"].index_select(0, slots)[:, None]
    if "mtp" not in cache:
        logits = F.linear(head(config, params), extend(config, params, cache, tokens, place, run), run=run)
        chosen = _choose(logits, sampling, place.positions, run)
        commit(cache, place)
        cache["next"].index_copy_(0, slots, chosen[:, 0])
        return _flagged(chosen, logits)

    drafts, proposals = _draft(config, params, cache, place, sampling, run)
    tokens = torch.cat([tokens, *drafts], 1)
    hidden = extend(config, params, cache, tokens, place, run)
    logits = F.linear(head(config, params), hidden, run=run)
    if sampling is None:
        chosen = logits.argmax(-1)
        accepted = count_leading(chosen[:, :-1] == tokens[:, 1:])
    else:
        targets, keys = sampling.probabilities(logits), sampling.keys(place.positions, run)
        chosen, accepted = reject_drafts(targets, torch.cat(proposals, 1), tokens[:, 1:], keys, run)

    # The MTP head's speculative pairs came from its own states. Pairs of the model's true states replace them.
    ahead, last = _predict_ahead(config, params, cache, hidden, chosen, place, run), accepted[:, None]
    cache["draft_state"].index_copy_(0, slots, ahead.gather(1, last[..., None].expand(-1, 1, ahead.shape[2]))[:, 0])
    commit(cache, place, accepted)
    cache["next"].index_copy_(0, slots, chosen.gather(1, last)[:, 0])
    return torch.where(torch.arange(chosen.shape[1], device=slots.device) > last, NO_TOKEN, _flagged(chosen, logits))
