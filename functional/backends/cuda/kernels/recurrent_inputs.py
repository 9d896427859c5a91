"""All that comes before the delta rule, for tokens that continue from a cache: convolution, l2 norms and gates.

A program takes one head of q, k or v and a tile of one sequence's tokens. Only the first tile reads the window, and it
is also the one that writes the sequence's last inputs there, so no two programs race.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....ops.cache_place import CachePlace
from ....ops.linear import Params
from ...triton.launch import ceil_div, launch, power_of_two
from ...triton.layer_shapes import DeltaHeads
from ...triton.tiling import L2_EPS, sigmoid, wide
from .dependent_launch import admit_next, await_previous, overlapped, prefetch


@triton.jit
def _recurrent_inputs(
    projected, gates, taps, a_log, dt_bias, windows, slots, starts, bounds, mixed, g, beta,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, TAPS: tl.constexpr,
    RING: tl.constexpr, KEPT: tl.constexpr, TOKENS: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    STRIDE: tl.constexpr = CHANNELS + HEADS * DV
    offset, head, sequence = tl.program_id(0) * TOKENS, tl.program_id(1) - 2 * KEY_HEADS, tl.program_id(2)
    dim = tl.where(head < 0, DK, DV)  # the heads of q and k count up to -1, and those of v from 0
    row, j = tl.arange(0, TOKENS)[:, None], tl.arange(0, TILE)[None, :]
    channel = 2 * KEY_HEADS * DK + head * dim + j
    if OVERLAP:  # each of these would otherwise be a trip to memory, and one after the other
        near = tl.minimum(channel, CHANNELS - 1)
        prefetch(taps + near * TAPS, OVERLAP)
        prefetch(a_log + tl.maximum(head, 0), OVERLAP)
        prefetch(dt_bias + tl.maximum(head, 0), OVERLAP)
        ring = windows + wide(tl.load(slots + sequence, cache_modifier=".cg")) * RING * CHANNELS
        prefetch(ring + tl.minimum(tl.arange(0, 8), RING - 1)[:, None] * CHANNELS + near, OVERLAP and TOKENS < 16)
    await_previous(OVERLAP)
    admit_next(OVERLAP)
    first, start = tl.load(bounds + sequence), tl.load(starts + sequence).to(tl.int32)
    count, window = tl.load(bounds + sequence + 1) - first, windows + wide(tl.load(slots + sequence)) * RING * CHANNELS
    if offset >= count:
        return
    t, token = offset + row, wide(first + offset)
    live, inputs = (t < count) & (j < dim), projected + token * STRIDE
    total = tl.zeros((TOKENS, TILE), tl.float32)
    for lag in tl.static_range(TAPS):
        x = tl.load(inputs + ((row - lag) * STRIDE + channel), live & (t >= lag), 0.0).to(tl.float32)
        if lag > 0:
            cells = window + (start + RING - lag + t) % RING * CHANNELS + channel
            x += tl.load(cells, live & (t < lag) & (t >= lag - start), 0.0).to(tl.float32)
        total += x * tl.load(taps + channel * TAPS + (TAPS - 1 - lag), j < dim, 0.0).to(tl.float32)
    tail = tl.maximum(count - KEPT, 0)
    is_kept = (row < count - tail) & (j < dim) & (offset == 0)
    kept = tl.load(inputs + wide(tail) * STRIDE + (row * STRIDE + channel), is_kept)

    if head >= 0:
        each = tl.arange(0, TOKENS)
        is_token, pair = each < count - offset, gates + (token + each) * (2 * HEADS) + head
        b = tl.load(pair, is_token, 0.0).to(tl.float32)
        a = tl.load(pair + HEADS, is_token, 0.0).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
        softplus = tl.maximum(a, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(a)))
        tl.store(g + (token + each) * HEADS + head, -tl.exp(tl.load(a_log + head).to(tl.float32)) * softplus, is_token)
        tl.store(beta + (token + each) * HEADS + head, sigmoid(b), is_token)
    total *= sigmoid(total)
    total *= tl.where(head < 0, tl.rsqrt(tl.sum(total * total, 1) + L2_EPS), 1.0)[:, None]
    tl.store(mixed + token * CHANNELS + (row * CHANNELS + channel), total.to(mixed.dtype.element_ty), live)
    tl.debug_barrier()
    tl.store(window + (start + tail + row) % RING * CHANNELS + channel, kept, is_kept)


def recurrent_inputs(
    projected: Tensor, gates: Tensor, params: Params, cache: Params, place: CachePlace
) -> tuple[Tensor, Tensor, Tensor]:
    """`[q | k | v]`, which for a step is float32, the log decay and beta."""
    heads, window = DeltaHeads.of(params, cache["state"].shape[2]), cache["window"]
    taps, ring, is_step = params["conv"].shape[1], window.shape[1], place.context is None
    kept = ring - taps + 1 if is_step else taps - 1
    tile = power_of_two(kept if is_step else max(kept, 16))
    mixed = projected.new_empty(*projected.shape[:2], heads.channels, dtype=torch.float32 if is_step else None)
    g, beta = (gates.new_empty(*gates.shape[:2], heads.value_heads, dtype=torch.float32) for _ in range(2))
    launch(
        _recurrent_inputs,
        (ceil_div(place.longest, tile), 2 * heads.key_heads + heads.value_heads, len(place.slots)),
        projected.contiguous(), gates.contiguous(),
        *(params[name].contiguous() for name in ("conv", "a_log", "dt_bias")),
        window, place.slots, place.starts, place.bounds, mixed, g, beta,
        KEY_HEADS=heads.key_heads, HEADS=heads.value_heads, DK=heads.key_dim, DV=heads.value_dim, TAPS=taps,
        RING=ring, KEPT=kept, TOKENS=tile, TILE=power_of_two(max(heads.key_dim, heads.value_dim)),
        num_warps=min(tile, 4), **overlapped(projected.device),
    )  # fmt: skip
    return mixed, g, beta
