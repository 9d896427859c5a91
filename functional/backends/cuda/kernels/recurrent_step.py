"""GatedDeltaNet for 1 to K + 1 tokens, reading and writing the state once, on the cache of `ops/cached_recurrence.py`.

Value columns are independent, so a single warp holds a few of them in registers and needs no barrier. What concerns a
whole head, its norm and the keys in its log, is left to a second kernel.
"""

import triton
import triton.language as tl
from torch import Tensor

from ....ops.cache_place import CachePlace
from ....ops.linear import Params
from ...triton.launch import ASCEND, ceil_div, launch, power_of_two
from ...triton.layer_shapes import DeltaHeads
from ...triton.tiling import sigmoid, wide
from .dependent_launch import admit_next, await_previous, overlapped, prefetch
from .recurrent_inputs import recurrent_inputs

COLUMNS = 16 if ASCEND else 32


@triton.jit(do_not_specialize=["tokens"])
def _recurrent_step(
    mixed, g, beta, states, log_keys, log_updates, log_decays, slots, unapplied, reads, tokens,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, ENTRIES: tl.constexpr,
    KEY_TILE: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    head, sequence = tl.program_id(1), tl.program_id(2)
    i, j = tl.arange(0, KEY_TILE), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    is_key, is_value = i < DK, j < DV
    # The kernel before this one is `recurrent_inputs`. It has waited for all earlier ones, and leaves these alone.
    slot = wide(tl.load(slots + sequence, cache_modifier=".cg"))
    head_slot = slot * HEADS + head
    cells, is_cell = states + head_slot * DK * DV + (i[:, None] * DV + j[None, :]), is_key[:, None] & is_value[None, :]
    state = tl.load(cells, is_cell, 0.0, cache_modifier=".cg")
    for entry in range(tl.load(unapplied + slot, cache_modifier=".cg").to(tl.int32)):
        old = head_slot * ENTRIES + entry
        key = tl.load(log_keys + old * DK + i, is_key, 0.0, cache_modifier=".cg")
        update = tl.load(log_updates + old * DV + j, is_value, 0.0, cache_modifier=".cg")
        state = tl.load(log_decays + old, cache_modifier=".cg") * state + key[:, None] * update[None, :]
    await_previous(OVERLAP)
    admit_next(OVERLAP)

    for t in range(tokens):
        token = wide(sequence * tokens + t)
        queries = mixed + token * CHANNELS + head // (HEADS // KEY_HEADS) * DK
        query, key = tl.load(queries + i, is_key, 0.0), tl.load(queries + KEY_HEADS * DK + i, is_key, 0.0)
        value = tl.load(mixed + token * CHANNELS + 2 * KEY_HEADS * DK + head * DV + j, is_value, 0.0)
        strength, decay = tl.load(beta + token * HEADS + head), tl.exp(tl.load(g + token * HEADS + head))
        update = strength * (value - decay * tl.sum(state * key[:, None], 0))
        state = decay * state + key[:, None] * update[None, :]
        if t == 0:
            tl.store(cells, state, is_cell)
        else:
            tl.store(log_updates + (head_slot * ENTRIES + t - 1) * DV + j, update, is_value)
        tl.store(reads + (token * HEADS + head) * DV + j, tl.sum(state * query[:, None], 0) * DK**-0.5, is_value)


@triton.jit
def _finish_step(
    reads, projected, mixed, g, norm, log_keys, log_decays, slots, out, eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, ENTRIES: tl.constexpr,
    KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    head, t, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    token, i, j = wide(sequence * tl.num_programs(1) + t), tl.arange(0, KEY_TILE), tl.arange(0, VALUE_TILE)
    prefetch(norm + tl.minimum(j, DV - 1), OVERLAP)
    await_previous(OVERLAP)
    admit_next(OVERLAP)
    read, weight = tl.load(reads + (token * HEADS + head) * DV + j, j < DV, 0.0), tl.load(norm + j, j < DV, 0.0)
    z = tl.load(projected + token * (CHANNELS + HEADS * DV) + CHANNELS + head * DV + j, j < DV, 0.0).to(tl.float32)
    if t > 0:
        new = (wide(tl.load(slots + sequence)) * HEADS + head) * ENTRIES + t - 1
        key = tl.load(mixed + token * CHANNELS + (KEY_HEADS + head // (HEADS // KEY_HEADS)) * DK + i, i < DK)
        tl.store(log_decays + new, tl.exp(tl.load(g + token * HEADS + head)))
        tl.store(log_keys + new * DK + i, key, i < DK)
    gated = read * tl.rsqrt(tl.sum(read * read) / DV + eps) * weight.to(tl.float32) * z * sigmoid(z)
    tl.store(out + (token * HEADS + head) * DV + j, gated.to(out.dtype.element_ty), j < DV)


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
        mixed, g, beta, cache["state"], keys, updates, decays, place.slots, place.unapplied, reads, tokens,
        COLUMNS=COLUMNS, num_warps=1, num_stages=1, **sizes,
    )  # fmt: skip
    launch(
        _finish_step, (heads.value_heads, tokens, sequences),
        reads, projected, mixed, g, norm, keys, decays, place.slots, out, eps,
        VALUE_TILE=power_of_two(heads.value_dim), num_warps=1, **sizes,
    )  # fmt: skip
    return out
