"""One decoding step of GatedDeltaNet on Ascend's vector cores, on the cache of `ops/cached_recurrence.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....ops.cache_place import CachePlace
from ....ops.linear import Params
from ...triton.layer_shapes import DeltaHeads
from ...triton.tiling import L2_EPS
from .addressing import launch_tasks, load_row, load_tile, padded, store_row, store_tile

VALUE_TILE = 64


@triton.jit(do_not_specialize=["tasks", "count"])
def step_convolve(
    X, Taps, Window, Mixed, Slots, Starts, x_stride, window_rows, tasks, count,
    HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One head of q, k or v for a sequence's `count` new tokens, whose inputs then go into the window."""
    CHANNELS: tl.constexpr = 2 * HK * DK + HV * DV
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        sequence, head = task // (2 * HK + HV), task % (2 * HK + HV)
        is_key = head < 2 * HK
        column, width = tl.where(is_key, head * DK, 2 * HK * DK + (head - 2 * HK) * DV), tl.where(is_key, DK, DV)
        start, first = tl.load(Starts + sequence).to(tl.int32), tl.cast(sequence, tl.int64) * count
        window = tl.load(Slots + sequence).to(tl.int64) * window_rows
        for token in range(count):
            y = tl.zeros((BLOCK,), tl.float32)
            for lag in range(WIDTH):
                # An input is either new, or in the window, or before the sequence. A width of 0 reads nothing.
                position, is_new = start + token - lag, token >= lag
                new = load_row(X + (first + token - lag) * x_stride + column, tl.where(is_new, width, 0), BLOCK)
                row, is_old = window + tl.maximum(position, 0) % window_rows, (token < lag) & (position >= 0)
                old = load_row(Window + row * CHANNELS + column, tl.where(is_old, width, 0), BLOCK)
                y += (new + old) * load_row(Taps + (WIDTH - 1 - lag) * CHANNELS + column, width, BLOCK)
            y *= tl.sigmoid(y)
            y *= tl.where(is_key, tl.rsqrt(tl.sum(y * y, 0) + L2_EPS), 1.0)
            store_row(Mixed + (first + token) * CHANNELS + column, width, y)
            x = load_row(X + (first + token) * x_stride + column, width, BLOCK)
            store_row(Window + (window + (start + token) % window_rows) * CHANNELS + column, width, x)


@triton.jit
def _gates(Gates, ALog, DtBias, head, HV: tl.constexpr):
    """The log decay and the write strength of one token and head."""
    a = tl.load(Gates + HV + head).to(tl.float32) + tl.load(DtBias + head).to(tl.float32)
    softplus = tl.maximum(a, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(a)))
    beta = 1.0 / (1.0 + tl.exp(-tl.load(Gates + head).to(tl.float32)))
    return -tl.exp(tl.load(ALog + head).to(tl.float32)) * softplus, beta


@triton.jit(do_not_specialize=["tasks", "count", "entries"])
def step_recur(
    Mixed, Gates, ALog, DtBias, State, LogKeys, LogUpdates, LogDecays, Out, Slots, Logged,
    gates_stride, entries, tasks, count, scale,
    HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, PK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    """A task is a whole head, since all its value tiles must read the old log before the new one replaces it."""
    CHANNELS: tl.constexpr = 2 * HK * DK + HV * DV
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        first, head, slot = tl.cast(task // HV, tl.int64) * count, task % HV, tl.load(Slots + task // HV).to(tl.int64)
        owner, query = slot * HV + head, head // (HV // HK) * DK
        filled = tl.load(Logged + slot).to(tl.int32)
        kept = tl.where(filled + count > entries, 0, filled)
        for column in range(0, DV, BV):
            state = load_tile(State + owner * DK * DV + column, DV, DK, DV - column, PK, BV)
            for entry in range(filled):
                logged = owner * entries + entry
                old_key = load_row(LogKeys + logged * DK, DK, PK)
                old_update = load_row(LogUpdates + logged * DV + column, DV - column, BV)
                state = state * tl.exp(tl.load(LogDecays + logged)) + old_key[:, None] * old_update[None, :]
            if kept < filled:
                store_tile(State + owner * DK * DV + column, DV, DK, DV - column, state)
            for token in range(count):
                row = (first + token) * CHANNELS
                q, k = load_row(Mixed + row + query, DK, PK), load_row(Mixed + row + HK * DK + query, DK, PK)
                v = load_row(Mixed + row + 2 * HK * DK + head * DV + column, DV - column, BV)
                log_decay, beta = _gates(Gates + (first + token) * gates_stride, ALog, DtBias, head, HV)
                decay = tl.exp(log_decay)
                update = (v - tl.sum(state * k[:, None], 0) * decay) * beta
                state = state * decay + k[:, None] * update[None, :]
                out = tl.sum(state * q[:, None], 0) * scale
                store_row(Out + ((first + token) * HV + head) * DV + column, DV - column, out)
                store_row(LogUpdates + (owner * entries + kept + token) * DV + column, DV - column, update)
        for token in range(count):
            new_key = load_row(Mixed + (first + token) * CHANNELS + HK * DK + query, DK, PK)
            store_row(LogKeys + (owner * entries + kept + token) * DK, DK, new_key)
            new_decay, _ = _gates(Gates + (first + token) * gates_stride, ALog, DtBias, head, HV)
            tl.store(LogDecays + owner * entries + kept + token, new_decay)


def step(qkv: Tensor, gates: Tensor, params: Params, cache: Params, place: CachePlace, heads: DeltaHeads) -> Tensor:
    """The rule's output [n * T, Hv * Dv] for the rows `qkv` and `gates` of n sequences' T new tokens."""
    (sequences, count), (key_heads, value_heads, key_dim, value_dim) = place.positions.shape, heads
    sizes = {"HK": key_heads, "HV": value_heads, "DK": key_dim, "DV": value_dim, "count": count}
    window, slots, taps = cache["window"], place.slots.contiguous(), params["conv"].T.contiguous()
    mixed, out = qkv.new_empty(qkv.shape, dtype=torch.float32), qkv.new_empty(len(qkv), value_heads * value_dim)

    tasks = sequences * (2 * key_heads + value_heads)
    launch_tasks(
        step_convolve, tasks, qkv, taps, window, mixed, slots, place.starts.contiguous(), qkv.stride(0),
        window.shape[1], tasks, WIDTH=len(taps), BLOCK=padded(max(key_dim, value_dim)), **sizes,
    )  # fmt: skip
    tasks, log = sequences * value_heads, [cache[name] for name in ("log_keys", "log_updates", "log_decays")]
    launch_tasks(
        step_recur, tasks, mixed, gates, params["a_log"], params["dt_bias"], cache["state"], *log, out, slots,
        place.logged, gates.stride(0), log[0].shape[2], tasks,
        scale=key_dim**-0.5, PK=padded(key_dim), BV=min(VALUE_TILE, padded(value_dim)), **sizes,
    )  # fmt: skip
    return out
