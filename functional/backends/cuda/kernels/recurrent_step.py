"""GatedDeltaNet for 1 to K + 1 tokens, mostly only reading the state, on the cache of `ops/cached_recurrence.py`.

The logged tokens are added to the state only when the log is full. Until then, a read of the true state is a read of
the stored one, plus each logged update times its key's product with the query.

Value columns are independent, so a single warp holds a few of them in registers: sums across warps would take as long
as reading the state. What concerns a whole head, its norm and the keys in its log, is left to a second kernel.
"""

import triton
import triton.language as tl
from torch import Tensor

from ....ops.cache_place import CachePlace
from ....ops.linear import Params
from ...triton.launch import ceil_div, launch, power_of_two
from ...triton.layer_shapes import DeltaHeads
from ...triton.tiling import sigmoid, wide
from .dependent_launch import admit_next, await_previous, overlapped, prefetch
from .recurrent_inputs import recurrent_inputs

COLUMNS = 32


@triton.jit
def _read(vector, state, decay, keys, updates, decays):
    """`vector @ (decay * state + sum(decays * outer(keys, updates)))`."""
    shares = decays * tl.sum(keys * vector[None, :], 1)
    return decay * tl.sum(state * vector[:, None], 0) + tl.sum(updates * shares[:, None], 0)


@triton.jit(do_not_specialize=["tokens"])
def _recurrent_step(
    mixed, g, beta, states, log_keys, log_updates, log_decays, slots, logged, reads, tokens,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, ENTRIES: tl.constexpr,
    KEY_TILE: tl.constexpr, LOG_TILE: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    head, sequence, entry = tl.program_id(1), tl.program_id(2), tl.arange(0, LOG_TILE)
    i, j = tl.arange(0, KEY_TILE), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    is_key, is_value = i < DK, (j < DV) | (DV % COLUMNS == 0)
    # The kernel before this one is `recurrent_inputs`. It has waited for all earlier ones, and leaves these alone.
    slot = wide(tl.load(slots + sequence, cache_modifier=".cg"))
    head_slot, count = slot * HEADS + head, tl.load(logged + slot, cache_modifier=".cg").to(tl.int32)
    cells, is_cell = states + head_slot * DK * DV + (i[:, None] * DV + j[None, :]), is_key[:, None] & is_value[None, :]
    state = tl.load(cells, is_cell, 0.0, cache_modifier=".cg")
    log_keys += head_slot * ENTRIES * DK
    log_updates += head_slot * ENTRIES * DV
    log_decays += head_slot * ENTRIES
    is_entry = entry[:, None] < count
    keys = tl.load(log_keys + entry[:, None] * DK + i[None, :], is_entry & is_key[None, :], 0.0, cache_modifier=".cg")
    updates = tl.load(
        log_updates + entry[:, None] * DV + j[None, :], is_entry & is_value[None, :], 0.0, cache_modifier=".cg"
    )
    logs = tl.load(log_decays + entry, entry < count, 0.0, cache_modifier=".cg")
    decay, decays = (
        tl.exp(tl.sum(logs)),
        tl.exp(tl.sum(tl.where(entry[:, None] < entry[None, :], logs[None, :], 0.0), 1)),
    )
    if count + tokens > ENTRIES:
        state *= decay
        for old in range(count):
            old_update = tl.sum(tl.where(entry[:, None] == old, updates * decays[:, None], 0.0), 0)
            state += tl.load(log_keys + old * DK + i, is_key, 0.0, cache_modifier=".cg")[:, None] * old_update[None, :]
        tl.store(cells, state, is_cell)
        count, decay, updates = 0, 1.0, tl.zeros_like(updates)
        keys = tl.zeros_like(keys)
    await_previous(OVERLAP)
    admit_next(OVERLAP)

    for t in range(tokens):
        token = wide(sequence * tokens + t)
        queries = mixed + token * CHANNELS + head // (HEADS // KEY_HEADS) * DK
        query, key = tl.load(queries + i, is_key, 0.0), tl.load(queries + KEY_HEADS * DK + i, is_key, 0.0)
        value = tl.load(mixed + token * CHANNELS + 2 * KEY_HEADS * DK + head * DV + j, is_value, 0.0)
        strength, factor = tl.load(beta + token * HEADS + head), tl.exp(tl.load(g + token * HEADS + head))
        decay, decays = decay * factor, decays * factor
        update = strength * (value - _read(key, state, decay, keys, updates, decays))
        is_new = entry == count + t
        keys, decays = tl.where(is_new[:, None], key[None, :], keys), tl.where(is_new, 1.0, decays)
        updates = tl.where(is_new[:, None], update[None, :], updates)
        tl.store(log_updates + (count + t) * DV + j, update, is_value)
        tl.store(
            reads + (token * HEADS + head) * DV + j,
            _read(query, state, decay, keys, updates, decays) * DK**-0.5,
            is_value,
        )


@triton.jit
def _finish_step(
    reads, projected, mixed, g, norm, log_keys, log_decays, slots, logged, out, eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, ENTRIES: tl.constexpr,
    KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    head, t, sequence, tokens = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(1)
    token, i, j = wide(sequence * tokens + t), tl.arange(0, KEY_TILE), tl.arange(0, VALUE_TILE)
    prefetch(norm + tl.minimum(j, DV - 1), OVERLAP)
    slot = wide(tl.load(slots + sequence, cache_modifier=".cg"))
    count = tl.load(logged + slot, cache_modifier=".cg")
    new = (slot * HEADS + head) * ENTRIES + tl.where(count + tokens > ENTRIES, 0, count) + t
    await_previous(OVERLAP)
    admit_next(OVERLAP)
    read, weight = tl.load(reads + (token * HEADS + head) * DV + j, j < DV, 0.0), tl.load(norm + j, j < DV, 0.0)
    z = tl.load(projected + token * (CHANNELS + HEADS * DV) + CHANNELS + head * DV + j, j < DV, 0.0).to(tl.float32)
    key = tl.load(mixed + token * CHANNELS + (KEY_HEADS + head // (HEADS // KEY_HEADS)) * DK + i, i < DK)
    log_decay = tl.load(g + token * HEADS + head)
    gated = read * tl.rsqrt(tl.sum(read * read) / DV + eps) * weight.to(tl.float32) * z * sigmoid(z)
    tl.store(out + (token * HEADS + head) * DV + j, gated.to(out.dtype.element_ty), j < DV)
    tl.store(log_decays + new, log_decay)
    tl.store(log_keys + new * DK + i, key, i < DK)


def recurrent_step(
    projected: Tensor, gates: Tensor, params: Params, cache: Params, place: CachePlace, eps: float
) -> Tensor:
    heads, (sequences, tokens) = DeltaHeads.of(params, cache["state"].shape[2]), projected.shape[:2]
    projected, norm, width = projected.contiguous(), params["norm"].contiguous(), heads.value_heads * heads.value_dim
    reads, out = cache["state"].new_empty(sequences, tokens, width), projected.new_empty(sequences, tokens, width)
    keys, updates, decays = cache["log_keys"], cache["log_updates"], cache["log_decays"]
    sizes = {
        "KEY_HEADS": heads.key_heads, "HEADS": heads.value_heads, "DK": heads.key_dim, "DV": heads.value_dim,
        "ENTRIES": decays.shape[2], "KEY_TILE": power_of_two(heads.key_dim), **overlapped(projected.device),
    }  # fmt: skip
    mixed, g, beta = recurrent_inputs(projected, gates, params, cache, place)
    launch(
        _recurrent_step, (ceil_div(heads.value_dim, COLUMNS), heads.value_heads, sequences),
        mixed, g, beta, cache["state"], keys, updates, decays, place.slots, place.logged, reads, tokens,
        LOG_TILE=power_of_two(decays.shape[2]), COLUMNS=COLUMNS, num_warps=1, num_stages=1, **sizes,
    )  # fmt: skip
    launch(
        _finish_step, (heads.value_heads, tokens, sequences),
        reads, projected, mixed, g, norm, keys, decays, place.slots, place.logged, out, eps,
        VALUE_TILE=power_of_two(heads.value_dim), num_warps=1, **sizes,
    )  # fmt: skip
    return out
