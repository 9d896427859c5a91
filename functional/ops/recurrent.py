"""GatedDeltaNet over a cache, so that rejected drafts can be taken back without copies of the state.

A layer's cache, for steps of at most K + 1 tokens:

    state        [slots, Hv, Dk, Dv]  float32, as it was after the first token of the last step
    log_keys     [slots, Hv, K, Dk]   what each later token of that step would do to it:
    log_updates  [slots, Hv, K, Dv]       state = decay * state + outer(key, update)
    log_decays   [slots, Hv, K]
    window       [slots, W + K, C]    the convolution's latest inputs; position p is in row p % (W + K)

The next call first applies `CachePlace.unapplied` entries of the log. So to roll back is to lower two counters.
"""

import torch
from torch import Tensor
from torch.nn.functional import silu

from ..core.dispatch import operator
from ..core.numerics import widen
from ..core.run import Run
from .cache_place import CachePlace
from .convolution import causal_conv
from .delta_net import DeltaHeads, decay_and_beta
from .delta_rule import gated_delta_rule
from .linear import Params
from .norms import gated_rms_norm, l2_norm


def empty_recurrent_cache(params: Params, key_dim: int, slots: int, drafts: int, dtype: torch.dtype) -> Params:
    heads, taps, entries = DeltaHeads.of(params, key_dim), params["conv"], max(drafts, 1)

    def by_head(*shape: int) -> Tensor:
        return taps.new_zeros(slots, heads.value_heads, *shape, dtype=torch.promote_types(dtype, torch.float32))

    return {
        "state": by_head(key_dim, heads.value_dim),
        "log_keys": by_head(entries, key_dim),
        "log_updates": by_head(entries, heads.value_dim),
        "log_decays": by_head(entries),
        "window": taps.new_zeros(slots, taps.shape[1] + entries, heads.channels, dtype=dtype),
    }


def current_state(cache: Params, slots: Tensor, unapplied: Tensor) -> Tensor:
    """[n, Hv, Dk, Dv]: the states of `slots` after every token that they have accepted."""
    state, counts = cache["state"][slots], unapplied[slots, None, None, None]
    keys, updates, decays = (cache[name][slots] for name in ("log_keys", "log_updates", "log_decays"))
    for entry in range(decays.shape[-1]):
        later = decays[:, :, entry, None, None] * state + keys[:, :, entry, :, None] * updates[:, :, entry, None, :]
        state = torch.where(entry < counts, later, state)
    return state


def _convolve_after(window: Tensor, qkv: Tensor, weight: Tensor, place: CachePlace, index: Tensor) -> Tensor:
    """The convolution of the flat tokens `index` of `qkv` [B, T, C], whose earlier inputs may lie in `window`."""
    lags = torch.arange(weight.shape[1] - 1, -1, -1, device=qkv.device)
    sequence = torch.searchsorted(place.bounds, index.int(), right=True) - 1
    positions = place.positions.flatten()[index, None] - lags
    new = qkv.flatten(0, 1)[(index[:, None] - lags).clamp(min=0)]
    old = window[place.slots[sequence, None], positions % window.shape[1]]
    inputs = torch.where((positions >= place.starts[sequence, None])[..., None], new, old)
    inputs = torch.where((positions >= 0)[..., None], inputs, 0)
    return silu((widen(inputs) * widen(weight).T).sum(1)).to(qkv.dtype)


@operator()
def prefill_inputs(
    projected: Tensor, gates: Tensor, params: Params, cache: Params, place: CachePlace, *, run: Run = Run()
) -> tuple[Tensor, Tensor, Tensor]:
    """The delta rule's `[q | k | v]`, log decay and beta for packed tokens [1, T, ...]. Overwrites the window."""
    assert place.context is not None
    heads, window = DeltaHeads.of(params, cache["state"].shape[2]), cache["window"]
    qkv = projected[..., : heads.channels]
    mixed = causal_conv(qkv, params["conv"], place.context, run=run)
    if place.edges is not None:
        mixed[0, place.edges] = _convolve_after(window, qkv, params["conv"], place, place.edges)
    for part in heads.split(mixed)[:2]:
        part.copy_(l2_norm(part, run=run))
    back = torch.arange(1, params["conv"].shape[1], device=qkv.device)
    tails = (place.bounds[1:, None] - back).maximum(place.bounds[:-1, None])
    window[place.slots[:, None], place.positions[0, tails] % window.shape[1]] = qkv[0, tails]
    return mixed, *decay_and_beta(gates, params["a_log"], params["dt_bias"])


def recurrent_prefill(
    projected: Tensor, gates: Tensor, params: Params, cache: Params, place: CachePlace, eps: float, *, run: Run
) -> Tensor:
    """`gated_delta_net` for packed tokens [1, T, ...] that continue from `cache`, which it overwrites."""
    assert place.context is not None
    heads, initial = DeltaHeads.of(params, cache["state"].shape[2]), None
    if place.edges is not None:
        begun = (place.starts > 0)[:, None, None, None]
        initial = torch.where(begun, current_state(cache, place.slots, place.unapplied), 0.0)
    mixed, g, beta = prefill_inputs(projected, gates, params, cache, place, run=run)
    out, final = gated_delta_rule(*heads.split(mixed), g, beta, place.context, initial, run=run)
    cache["state"].index_copy_(0, place.slots, final)
    z = projected[..., heads.channels :].unflatten(-1, (-1, heads.value_dim))
    return gated_rms_norm(out, z, params["norm"], eps, run=run).flatten(2)


@operator()
def recurrent_step(
    projected: Tensor, gates: Tensor, params: Params, cache: Params, place: CachePlace, eps: float, *, run: Run = Run()
) -> Tensor:
    """`gated_delta_net` for the next 1 to K + 1 tokens [n, T, ...] of n sequences. Overwrites `cache`."""
    heads, window, slots = DeltaHeads.of(params, cache["state"].shape[2]), cache["window"], place.slots
    qkv, z = projected.split([heads.channels, heads.value_heads * heads.value_dim], -1)
    every = torch.arange(place.positions.numel(), device=qkv.device)
    q, k, v = heads.split(widen(_convolve_after(window, qkv, params["conv"], place, every)).view(qkv.shape))
    window[place.token_slots, place.positions % window.shape[1]] = qkv
    q, k = (l2_norm(x, run=run).repeat_interleave(heads.value_heads // heads.key_heads, 2) for x in (q, k))
    g, beta = decay_and_beta(gates, params["a_log"], params["dt_bias"])

    state, outputs = current_state(cache, slots, place.unapplied), []
    for t, decay in enumerate(g.exp().unbind(1)):
        state = decay[..., None, None] * state
        update = beta[:, t, :, None] * (v[:, t] - (k[:, t, :, None] @ state)[:, :, 0])
        state = torch.addcmul(state, k[:, t, :, :, None], update[:, :, None])
        outputs.append((q[:, t, :, None] @ state)[:, :, 0] * heads.key_dim**-0.5)
        if t == 0:
            cache["state"][slots] = state
        else:
            for name, entry in ("log_keys", k[:, t]), ("log_updates", update), ("log_decays", decay):
                cache[name][slots, :, t - 1] = entry
    out = torch.stack(outputs, 1).to(z.dtype)
    return gated_rms_norm(out, z.unflatten(-1, (-1, heads.value_dim)), params["norm"], eps, run=run).flatten(2)
