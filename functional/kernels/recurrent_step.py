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

WARPS = 8


@triton.jit
def _convolve(
    row, window, taps, channel, inside, t, position,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr,
):  # fmt: skip
    """The convolution's output for `channel` of the step's token `t`, whose projection is at `row`, and its input."""
    current = tl.load(row + channel, inside, 0.0)
    total = current.to(tl.float32) * tl.load(taps + channel * TAPS + TAPS - 1, inside, 0.0).to(tl.float32)
    for lag in tl.static_range(1, TAPS):
        new = tl.load(row - lag * STRIDE + channel, inside & (t >= lag), 0.0)
        cell = (position + RING - lag) % RING
        old = tl.load(window + cell * CHANNELS + channel, inside & (t < lag) & (position >= lag), 0.0)
        tap = tl.load(taps + channel * TAPS + TAPS - 1 - lag, inside, 0.0)
        total += (new.to(tl.float32) + old.to(tl.float32)) * tap.to(tl.float32)
    return total * tl.sigmoid(total), current


@triton.jit(do_not_specialize=["tokens"])
def _recurrent_step(
    projected, gates, taps, a_log, dt_bias, norm, states, log_keys, log_updates, log_decays, windows,
    slots, starts, unapplied, out, tokens, eps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, TAPS: tl.constexpr,
    ENTRIES: tl.constexpr, KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    STRIDE: tl.constexpr = CHANNELS + HEADS * DV
    RING: tl.constexpr = TAPS + ENTRIES
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    await_previous(OVERLAP)
    admit_next(OVERLAP)
    head, sequence = tl.program_id(0), tl.program_id(1)
    slot, start = tl.load(slots + sequence).to(tl.int64), tl.load(starts + sequence).to(tl.int32)
    i, j = tl.arange(0, KEY_TILE), tl.arange(0, VALUE_TILE)
    is_key, is_value = i < DK, j < DV
    own, window = slot * HEADS + head, windows + slot * RING * CHANNELS
    cells, is_cell = states + own * DK * DV + i[:, None] * DV + j[None, :], is_key[:, None] & is_value[None, :]
    state = tl.load(cells, is_cell, 0.0)
    rate, bias = tl.exp(tl.load(a_log + head).to(tl.float32)), tl.load(dt_bias + head).to(tl.float32)
    weight = tl.load(norm + j, is_value, 0.0).to(tl.float32)
    for entry in range(tl.load(unapplied + slot).to(tl.int32)):
        at = own * ENTRIES + entry
        key, update = tl.load(log_keys + at * DK + i, is_key, 0.0), tl.load(log_updates + at * DV + j, is_value, 0.0)
        state = tl.load(log_decays + at) * state + key[:, None] * update[None, :]

    q_channel = head // GROUP * DK + i
    k_channel, v_channel = q_channel + KEY_HEADS * DK, 2 * KEY_HEADS * DK + head * DV + j
    for t in range(tokens):
        token, position = tl.cast(sequence * tokens + t, tl.int64), start + t
        row = projected + token * STRIDE
        q, q_in = _convolve(row, window, taps, q_channel, is_key, t, position, STRIDE, CHANNELS, TAPS, RING)
        k, k_in = _convolve(row, window, taps, k_channel, is_key, t, position, STRIDE, CHANNELS, TAPS, RING)
        v, v_in = _convolve(row, window, taps, v_channel, is_value, t, position, STRIDE, CHANNELS, TAPS, RING)
        z = tl.load(row + CHANNELS + head * DV + j, is_value, 0.0).to(tl.float32)
        beta = tl.sigmoid(tl.load(gates + token * 2 * HEADS + head).to(tl.float32))
        a = tl.load(gates + token * 2 * HEADS + HEADS + head).to(tl.float32) + bias
        decay = tl.exp(-rate * (tl.maximum(a, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(a)))))
        q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * DK)
        k *= tl.rsqrt(tl.sum(k * k) + 1e-6)

        state *= decay
        update = beta * (v - tl.sum(state * k[:, None], 0))
        state += k[:, None] * update[None, :]
        if t == 0:
            tl.store(cells, state, is_cell)
        else:
            at = own * ENTRIES + t - 1
            tl.store(log_keys + at * DK + i, k, is_key)
            tl.store(log_updates + at * DV + j, update, is_value)
            tl.store(log_decays + at, decay)
        read = tl.sum(state * q[:, None], 0)
        gated = read * tl.rsqrt(tl.sum(read * read) / DV + eps) * weight * z * tl.sigmoid(z)
        tl.store(out + (token * HEADS + head) * DV + j, gated.to(out.dtype.element_ty), is_value)

        latest = window + position % RING * CHANNELS
        tl.store(latest + v_channel, v_in, is_value)
        tl.store(latest + q_channel, q_in, is_key & (head % GROUP == 0))
        tl.store(latest + k_channel, k_in, is_key & (head % GROUP == 0))


def recurrent_step(
    projected: Tensor, gates: Tensor, params: Params, cache: Params, place: Placement, eps: float
) -> Tensor:
    heads, (sequences, tokens) = DeltaHeads.of(params, cache["state"].shape[2]), projected.shape[:2]
    out = projected.new_empty(sequences, tokens, heads.value_heads * heads.value_dim)
    launch(
        _recurrent_step,
        (heads.value_heads, sequences),
        projected.contiguous(), gates.contiguous(),
        *(params[name].contiguous() for name in ("conv", "a_log", "dt_bias", "norm")),
        *(cache[name] for name in ("state", "log_keys", "log_updates", "log_decays", "window")),
        place.slots, place.starts, place.unapplied, out, tokens, eps,
        KEY_HEADS=heads.key_heads, HEADS=heads.value_heads, DK=heads.key_dim, DV=heads.value_dim,
        TAPS=params["conv"].shape[1], ENTRIES=cache["log_decays"].shape[2],
        KEY_TILE=power_of_two(heads.key_dim), VALUE_TILE=power_of_two(heads.value_dim),
        num_warps=WARPS, num_stages=1, **overlapped(projected.device),
    )  # fmt: skip
    return out
