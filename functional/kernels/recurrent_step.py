"""GatedDeltaNet for 1 to K + 1 tokens in one kernel. `ops/recurrent.py` describes the cache.

A program holds one value head's state in registers, so a step reads it once and writes it once. Heads that share a key
head read the same rows of the convolution's window, and this step's inputs go to other rows, so none of them race.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..ops.delta_net import DeltaHeads
from ..ops.linear import Params
from ..ops.placement import Placement
from .dependent_launch import admit_next, await_previous, overlapped
from .launch import launch, power_of_two

WARPS, REGISTERS = 8, 128


@triton.jit
def _convolve(
    inputs, window, taps, channel, tokens, start,
    DIM: tl.constexpr, TILE: tl.constexpr, TOKEN_TILE: tl.constexpr,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr,
):  # fmt: skip
    """DIM channels from `channel` on, for all the step's tokens: the outputs, the inputs, and their window cells."""
    t, j = tl.arange(0, TOKEN_TILE)[:, None], tl.arange(0, TILE)[None, :]
    live, own = (t < tokens) & (j < DIM), channel + j
    current = tl.load(inputs + t * STRIDE + own, live, 0.0)
    total = current.to(tl.float32) * tl.load(taps + own * TAPS + TAPS - 1, j < DIM, 0.0).to(tl.float32)
    for lag in tl.static_range(1, TAPS):
        new = tl.load(inputs + (t - lag) * STRIDE + own, live & (t >= lag), 0.0)
        cell = (start + RING - lag + t) % RING
        old = tl.load(window + cell * CHANNELS + own, live & (t < lag) & (t >= lag - start), 0.0)
        tap = tl.load(taps + own * TAPS + TAPS - 1 - lag, j < DIM, 0.0)
        total += (new.to(tl.float32) + old.to(tl.float32)) * tap.to(tl.float32)
    return total * tl.sigmoid(total), current, window + (start + t) % RING * CHANNELS + own


@triton.jit
def _prepare(
    inputs, window, taps, queries, keys, values, head, tokens, start,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, TOKEN_TILE: tl.constexpr,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr,
):  # fmt: skip
    """Write one head's `queries`, `keys` and `values` for the step's tokens, and their inputs into the window."""
    q_at, k_at, v_at = head // GROUP * DK, (KEY_HEADS + head // GROUP) * DK, 2 * KEY_HEADS * DK + head * DV
    q, q_in, q_cells = _convolve(
        inputs, window, taps, q_at, tokens, start, DK, KEY_TILE, TOKEN_TILE, STRIDE, CHANNELS, TAPS, RING
    )
    k, k_in, k_cells = _convolve(
        inputs, window, taps, k_at, tokens, start, DK, KEY_TILE, TOKEN_TILE, STRIDE, CHANNELS, TAPS, RING
    )
    v, v_in, v_cells = _convolve(
        inputs, window, taps, v_at, tokens, start, DV, VALUE_TILE, TOKEN_TILE, STRIDE, CHANNELS, TAPS, RING
    )
    t, i, j = tl.arange(0, TOKEN_TILE)[:, None], tl.arange(0, KEY_TILE)[None, :], tl.arange(0, VALUE_TILE)[None, :]
    is_key, is_value = (t < tokens) & (i < DK), (t < tokens) & (j < DV)
    tl.store(queries + t * DK + i, q * tl.rsqrt((tl.sum(q * q, 1) + 1e-6) * DK)[:, None], is_key)
    tl.store(keys + t * DK + i, k * tl.rsqrt(tl.sum(k * k, 1) + 1e-6)[:, None], is_key)
    tl.store(values + t * DV + j, v, is_value)
    tl.store(v_cells, v_in, is_value)
    if head % GROUP == 0:
        tl.store(q_cells, q_in, is_key)
        tl.store(k_cells, k_in, is_key)


@triton.jit(do_not_specialize=["tokens"])
def _recurrent_step(
    projected, gates, taps, a_log, dt_bias, norm, states, log_keys, log_updates, log_decays, windows,
    slots, starts, unapplied, scratch, out, tokens, eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, TAPS: tl.constexpr,
    ENTRIES: tl.constexpr, KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, TOKEN_TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    STRIDE: tl.constexpr = CHANNELS + HEADS * DV
    RING: tl.constexpr = TAPS + ENTRIES
    await_previous(OVERLAP)
    admit_next(OVERLAP)
    head, sequence = tl.program_id(0), tl.program_id(1)
    slot, start = tl.load(slots + sequence).to(tl.int64), tl.load(starts + sequence).to(tl.int32)
    i, j = tl.arange(0, KEY_TILE), tl.arange(0, VALUE_TILE)
    is_key, is_value = i < DK, j < DV
    own, first = slot * HEADS + head, tl.cast(sequence * tokens, tl.int64)
    cells, is_cell = states + own * DK * DV + (i[:, None] * DV + j[None, :]), is_key[:, None] & is_value[None, :]
    state, entries = tl.load(cells, is_cell, 0.0), tl.load(unapplied + slot).to(tl.int32)
    rate, bias = tl.exp(tl.load(a_log + head).to(tl.float32)), tl.load(dt_bias + head).to(tl.float32)
    weight = tl.load(norm + j, is_value, 0.0).to(tl.float32)

    # This runs while the state arrives. Going through memory keeps the compiler from holding it in two layouts.
    queries = scratch + (first * HEADS + head * tokens) * (2 * DK + DV)
    keys, values = queries + tokens * DK, queries + tokens * (2 * DK)
    _prepare(
        projected + first * STRIDE, windows + slot * RING * CHANNELS, taps, queries, keys, values, head, tokens, start,
        KEY_HEADS, HEADS // KEY_HEADS, DK, DV, KEY_TILE, VALUE_TILE, TOKEN_TILE, STRIDE, CHANNELS, TAPS, RING,
    )  # fmt: skip
    for entry in range(entries):
        old = own * ENTRIES + entry
        key, update = tl.load(log_keys + old * DK + i, is_key, 0.0), tl.load(log_updates + old * DV + j, is_value, 0.0)
        state = tl.load(log_decays + old) * state + key[:, None] * update[None, :]
    tl.debug_barrier()
    for t in range(tokens):
        token = first + t
        query, key = tl.load(queries + t * DK + i, is_key, 0.0), tl.load(keys + t * DK + i, is_key, 0.0)
        value = tl.load(values + t * DV + j, is_value, 0.0)
        z = tl.load(projected + token * STRIDE + CHANNELS + head * DV + j, is_value, 0.0).to(tl.float32)
        beta = tl.sigmoid(tl.load(gates + token * 2 * HEADS + head).to(tl.float32))
        a = tl.load(gates + token * 2 * HEADS + HEADS + head).to(tl.float32) + bias
        decay = tl.exp(-rate * (tl.maximum(a, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(a)))))
        state *= decay
        update = beta * (value - tl.sum(state * key[:, None], 0))
        state += key[:, None] * update[None, :]
        if t == 0:
            tl.store(cells, state, is_cell)
        else:
            new = own * ENTRIES + t - 1
            tl.store(log_keys + new * DK + i, key, is_key)
            tl.store(log_updates + new * DV + j, update, is_value)
            tl.store(log_decays + new, decay)
        read = tl.sum(state * query[:, None], 0)
        gated = read * tl.rsqrt(tl.sum(read * read) / DV + eps) * weight * z * tl.sigmoid(z)
        tl.store(out + (token * HEADS + head) * DV + j, gated.to(out.dtype.element_ty), is_value)


def recurrent_step(
    projected: Tensor, gates: Tensor, params: Params, cache: Params, place: Placement, eps: float
) -> Tensor:
    heads, (sequences, tokens) = DeltaHeads.of(params, cache["state"].shape[2]), projected.shape[:2]
    out = projected.new_empty(sequences, tokens, heads.value_heads * heads.value_dim)
    entries = cache["log_decays"].shape[2]
    scratch = cache["state"].new_empty(sequences, heads.value_heads, tokens * (2 * heads.key_dim + heads.value_dim))
    launch(
        _recurrent_step,
        (heads.value_heads, sequences),
        projected.contiguous(), gates.contiguous(),
        *(params[name].contiguous() for name in ("conv", "a_log", "dt_bias", "norm")),
        *(cache[name] for name in ("state", "log_keys", "log_updates", "log_decays", "window")),
        place.slots, place.starts, place.unapplied, scratch, out, tokens, eps,
        KEY_HEADS=heads.key_heads, HEADS=heads.value_heads, DK=heads.key_dim, DV=heads.value_dim,
        TAPS=params["conv"].shape[1], ENTRIES=entries, TOKEN_TILE=power_of_two(entries + 1),
        KEY_TILE=power_of_two(heads.key_dim), VALUE_TILE=power_of_two(heads.value_dim),
        num_warps=WARPS, num_stages=1, maxnreg=REGISTERS, **overlapped(projected.device),
    )  # fmt: skip
    return out
