"""The convolution and the delta rule over a cache, which writes its states rarely and takes drafts back without copies.

The cache, for steps of at most K + 1 tokens and a log of L entries:

    state        [slots, Hv, Dk, Dv]  float32, as it was before the tokens in the log
    log_keys     [slots, Hv, L, Dk]   what each of those tokens does to it:
    log_updates  [slots, Hv, L, Dv]       state = exp(decay) * state + outer(key, update)
    log_decays   [slots, Hv, L]
    window       [slots, W + K, C]    the convolution's latest inputs; position p is in row p % (W + K)

A step adds its tokens to the `CachePlace.logged` entries. If they would not fit, it first moves those into the state.
So to roll back is to lower some counters.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import silu

from ..core.context import send
from ..core.dispatch import operator
from ..core.numerics import widen
from ..core.run import Run
from .cache_place import CachePlace
from .convolution import causal_conv
from .delta_rule import gated_delta_rule
from .linear import Params


def cached_conv(x: Tensor, weight: Tensor, cache: Params, place: CachePlace, *, run: Run = Run()) -> Tensor:
    """`F.causal_conv` for tokens that follow those in a cache: -> [B, T, C].

    Args:
        x: The new tokens' inputs, [B, T, C].
        weight: [C, W].
        cache: What `models.DELTA_NET.cache` declares. Its `window` is overwritten.
        place: What the layer's `step` was given.
        run: Chooses the back end.
    """
    window, width = cache["window"], weight.shape[1]
    if place.context is None:
        every = torch.arange(place.positions.numel(), device=x.device)
        mixed = _convolve_after(window, x, weight, place, every).view(x.shape)
        window[place.token_slots, place.positions % window.shape[1]] = x
        return mixed
    mixed = causal_conv(x, weight, place.context, run=run)
    if place.continues:
        firsts = place.once(("first tokens", width), lambda: _first_tokens(place, width - 1))
        mixed[0, firsts] = _convolve_after(window, x, weight, place, firsts)
    lasts = (place.bounds[1:, None] - torch.arange(1, width, device=x.device)).maximum(place.bounds[:-1, None])
    window[place.slots[:, None], place.positions[0, lasts] % window.shape[1]] = x[0, lasts]
    return mixed


def _first_tokens(place: CachePlace, count: int) -> Tensor:
    """The flat indices of each sequence's first `count` new tokens in a prefill."""
    assert place.context is not None
    spans = pairwise(place.context.boundaries)
    index = [token for start, end in spans for token in range(start, min(start + count, end))]
    return send(torch.tensor(index, dtype=torch.int64), place.slots.device)


def _convolve_after(window: Tensor, x: Tensor, weight: Tensor, place: CachePlace, index: Tensor) -> Tensor:
    """The convolution of the flat tokens `index` of `x` [B, T, C], whose earlier inputs may lie in `window`."""
    lags = torch.arange(weight.shape[1] - 1, -1, -1, device=x.device)
    sequence = torch.searchsorted(place.bounds, index.int(), right=True) - 1
    positions = place.positions.flatten()[index, None] - lags
    new = x.flatten(0, 1)[(index[:, None] - lags).clamp(min=0)]
    old = window[place.slots[sequence, None], positions % window.shape[1]]
    inputs = torch.where((positions >= place.starts[sequence, None])[..., None], new, old)
    inputs = torch.where((positions >= 0)[..., None], inputs, 0)
    return silu((widen(inputs) * widen(weight).T).sum(1)).to(x.dtype)


def cached_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cache: Params, place: CachePlace, *, run: Run = Run()
) -> Tensor:
    """The output [B, T, Hv, Dv] of `F.gated_delta_rule` for tokens that follow those in a cache.

    Args:
        q: The new tokens' normalised queries, [B, T, Hk, Dk].
        k: Their normalised keys, [B, T, Hk, Dk].
        v: Their values, [B, T, Hv, Dv].
        g: Their log decays, [B, T, Hv].
        beta: Their write strengths, [B, T, Hv].
        cache: What `models.DELTA_NET.cache` declares. Its state and its log are overwritten.
        place: What the layer's `step` was given.
        run: Chooses the back end.
    """
    if place.context is None:
        return _step(widen(q), widen(k), widen(v), g, beta, cache, place).to(v.dtype)
    return prefill_delta_rule(q, k, v, g, beta, cache, place, run=run)


@operator()
def prefill_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cache: Params, place: CachePlace, *, run: Run = Run()
) -> Tensor:
    """`cached_delta_rule` for the pieces of a prefill. It leaves each one's last state in its slot."""
    assert place.context is not None
    initial = None
    if place.continues:
        begun = (place.starts > 0)[:, None, None, None]
        initial = torch.where(begun, current_state(cache, place.slots, place.logged), 0.0)
    out, final = gated_delta_rule(q, k, v, g, beta, place.context, initial, run=run)
    cache["state"].index_copy_(0, place.slots, final)
    return out


def _step(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cache: Params, place: CachePlace) -> Tensor:
    """The recurrence for the next 1 to K + 1 tokens [n, T, ...] of n sequences."""
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    assert place.logged is not None
    state, logged = current_state(cache, place.slots, place.logged), place.logged[place.slots]
    first = entries_kept(logged, q.shape[1], cache["log_decays"].shape[2])
    cache["state"][place.slots] = torch.where((first < logged)[:, None, None, None], state, cache["state"][place.slots])
    outputs = []
    for t, decay in enumerate(g.exp().unbind(1)):
        state = decay[..., None, None] * state
        update = beta[:, t, :, None] * (v[:, t] - (k[:, t, :, None] @ state)[:, :, 0])
        state = torch.addcmul(state, k[:, t, :, :, None], update[:, :, None])
        outputs.append((q[:, t, :, None] @ state)[:, :, 0] * q.shape[-1] ** -0.5)
        for name, entry in ("log_keys", k[:, t]), ("log_updates", update), ("log_decays", g[:, t]):
            cache[name][place.slots, :, first + t] = entry.to(state.dtype)
    return torch.stack(outputs, 1)


def entries_kept(logged: Tensor, tokens: int, capacity: int) -> Tensor:
    """How many of a log's entries stay in it, when a step of `tokens` comes."""
    return logged * (logged <= capacity - tokens)


def current_state(cache: Params, slots: Tensor, logged: Tensor | None) -> Tensor:
    """[n, Hv, Dk, Dv]: the states of `slots` after every token that they have accepted."""
    state = cache["state"][slots]
    if logged is None:
        return state
    entries = torch.arange(cache["log_decays"].shape[2], device=slots.device)
    is_logged = (entries < logged[slots, None])[:, None, :, None]  # the other entries may hold anything
    keys, updates = (torch.where(is_logged, cache[name][slots], 0.0) for name in ("log_keys", "log_updates"))
    decays = torch.where(is_logged[..., 0], cache["log_decays"][slots], 0.0)
    since = torch.where(entries[:, None] < entries, decays[..., None, :], 0.0).sum(-1, keepdim=True)
    return torch.addcmul((keys * since.exp()).mT @ updates, state, decays.sum(-1).exp()[..., None, None])
