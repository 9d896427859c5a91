"""All that comes before the delta rule, for tokens that continue from a cache: convolution, l2 norms and gates.

A program takes one head of q, k or v. In a prefill its rows are a tile of one sequence's tokens; only the first tile
reads the window, and it is also the one that writes the sequence's last inputs there, so no two programs race. In a
step its rows are sequences, which then share the loading of the taps.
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

TOKENS, SEQUENCES = 32, 4  # the rows of a tile


@triton.jit
def _channels(head, KEY_HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, TILE: tl.constexpr):
    """The heads of q and k count up to -1, and those of v from 0. A constant width lets the loads be vectors."""
    j = tl.arange(0, TILE)[None, :]
    if DK == DV:
        return (2 * KEY_HEADS + head) * DK + j, j < DK
    else:
        dim = tl.where(head < 0, DK, DV)
        return 2 * KEY_HEADS * DK + head * dim + j, j < dim


@triton.jit
def _finish(total, head, token, is_token, gates, a_log, dt_bias, g, beta, HEADS: tl.constexpr):
    """Store the gates of the rows `token`, and return their convolution activated and normalised."""
    if head >= 0:
        pair = gates + token * (2 * HEADS) + head
        b = tl.load(pair, is_token, 0.0).to(tl.float32)
        a = tl.load(pair + HEADS, is_token, 0.0).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
        softplus = tl.maximum(a, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(a)))
        tl.store(g + token * HEADS + head, -tl.exp(tl.load(a_log + head).to(tl.float32)) * softplus, is_token)
        tl.store(beta + token * HEADS + head, sigmoid(b), is_token)
    total *= sigmoid(total)
    return total * tl.where(head < 0, tl.rsqrt(tl.sum(total * total, 1) + L2_EPS), 1.0)[:, None]


@triton.jit
def _prefill_inputs(
    projected, gates, taps, a_log, dt_bias, windows, slots, starts, mixed, g, beta, bounds,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, TAPS: tl.constexpr,
    RING: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    STRIDE: tl.constexpr = CHANNELS + HEADS * DV
    await_previous(OVERLAP)
    admit_next(OVERLAP)
    offset, head, sequence = tl.program_id(0) * ROWS, tl.program_id(1) - 2 * KEY_HEADS, tl.program_id(2)
    first = tl.load(bounds + sequence)
    count = tl.load(bounds + sequence + 1) - first
    if offset >= count:
        return
    start, window = tl.load(starts + sequence).to(tl.int32), windows + wide(tl.load(slots + sequence)) * RING * CHANNELS
    channel, inside = _channels(head, KEY_HEADS, DK, DV, TILE)
    each, token = tl.arange(0, ROWS), wide(first + offset)
    row, t = each[:, None], offset + each[:, None]
    live, inputs = (t < count) & inside, projected + token * STRIDE
    total = tl.zeros((ROWS, TILE), tl.float32)
    for lag in tl.static_range(TAPS):
        x = tl.load(inputs + ((row - lag) * STRIDE + channel), live & (t >= lag), 0.0).to(tl.float32)
        if offset < lag:
            cells = window + (start + RING - lag + t) % RING * CHANNELS + channel
            x += tl.load(cells, live & (t < lag) & (t >= lag - start), 0.0).to(tl.float32)
        total += x * tl.load(taps + channel * TAPS + (TAPS - 1 - lag), inside, 0.0).to(tl.float32)
    total = _finish(total, head, token + each, each < count - offset, gates, a_log, dt_bias, g, beta, HEADS)
    tl.store(mixed + token * CHANNELS + (row * CHANNELS + channel), total.to(mixed.dtype.element_ty), live)
    if offset == 0:
        tail = tl.maximum(count - TAPS + 1, 0)
        is_kept = (row < count - tail) & inside
        kept = tl.load(inputs + wide(tail) * STRIDE + (row * STRIDE + channel), is_kept)
        tl.debug_barrier()
        tl.store(window + (start + tail + row) % RING * CHANNELS + channel, kept, is_kept)


@triton.jit(do_not_specialize=["sequences", "tokens"])
def _step_inputs(
    projected, gates, taps, a_log, dt_bias, windows, slots, starts, mixed, g, beta, sequences, tokens,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, TAPS: tl.constexpr,
    RING: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The ring has room for a step's inputs beside those that it reads, so nothing here overwrites what is needed."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    STRIDE: tl.constexpr = CHANNELS + HEADS * DV
    sequence, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) - 2 * KEY_HEADS
    channel, inside = _channels(head, KEY_HEADS, DK, DV, TILE)
    is_row = sequence < sequences
    live = is_row[:, None] & inside
    window = windows + wide(tl.load(slots + sequence, is_row, 0, cache_modifier=".cg"))[:, None] * RING * CHANNELS
    if OVERLAP:  # each of these would otherwise be a trip to memory, and one after the other
        near = tl.minimum((2 * KEY_HEADS + head) * DK + 32 * tl.arange(0, 4)[None, :], CHANNELS - 1)
        for place in tl.static_range(min(RING, 8)):
            prefetch(window + place * CHANNELS + near, OVERLAP)
        prefetch(taps + tl.minimum(near + 8 * tl.arange(0, 4)[:, None], CHANNELS - 1) * TAPS, OVERLAP)
        prefetch(a_log + tl.maximum(head, 0), OVERLAP)
        prefetch(dt_bias + tl.maximum(head, 0), OVERLAP)
    await_previous(OVERLAP)
    admit_next(OVERLAP)
    start = tl.load(starts + sequence, is_row, 0).to(tl.int32)[:, None]
    for t in range(tokens):
        token = wide(sequence) * tokens + t
        inputs, total = projected + token[:, None] * STRIDE + channel, tl.zeros((ROWS, TILE), tl.float32)
        new = tl.load(inputs, live, 0.0)
        for lag in tl.static_range(TAPS):
            x = new
            if lag > 0:
                cells = window + (start + RING - lag + t) % RING * CHANNELS + channel
                x = tl.load(inputs - lag * STRIDE, live & (t >= lag), 0.0)
                x += tl.load(cells, live & (t < lag) & (t >= lag - start), 0.0)
            total += x.to(tl.float32) * tl.load(taps + channel * TAPS + (TAPS - 1 - lag), inside, 0.0).to(tl.float32)
        total = _finish(total, head, token, is_row, gates, a_log, dt_bias, g, beta, HEADS)
        tl.store(mixed + token[:, None] * CHANNELS + channel, total, live)
        tl.store(window + (start + t) % RING * CHANNELS + channel, new, live)


def recurrent_inputs(
    projected: Tensor, gates: Tensor, params: Params, cache: Params, place: CachePlace
) -> tuple[Tensor, Tensor, Tensor]:
    """`[q | k | v]`, which for a step is float32, the log decay and beta."""
    heads, window = DeltaHeads.of(params, cache["state"].shape[2]), cache["window"]
    taps, sequences, is_step = params["conv"].shape[1], len(place.slots), place.context is None
    mixed = projected.new_empty(*projected.shape[:2], heads.channels, dtype=torch.float32 if is_step else None)
    g, beta = (gates.new_empty(*gates.shape[:2], heads.value_heads, dtype=torch.float32) for _ in range(2))
    tensors = (
        projected.contiguous(), gates.contiguous(),
        *(params[name].contiguous() for name in ("conv", "a_log", "dt_bias")),
        window, place.slots, place.starts, mixed, g, beta,
    )  # fmt: skip
    sizes = {
        "KEY_HEADS": heads.key_heads, "HEADS": heads.value_heads, "DK": heads.key_dim, "DV": heads.value_dim,
        "TAPS": taps, "RING": window.shape[1], "TILE": power_of_two(max(heads.key_dim, heads.value_dim)),
        **overlapped(projected.device),
    }  # fmt: skip
    all_heads = 2 * heads.key_heads + heads.value_heads
    if is_step:
        grid = ceil_div(sequences, SEQUENCES), all_heads
        launch(
            _step_inputs, grid, *tensors, sequences, place.longest, ROWS=SEQUENCES, num_warps=1, num_stages=1, **sizes
        )
    else:
        rows = power_of_two(max(taps - 1, TOKENS))
        launch(
            _prefill_inputs,
            (ceil_div(place.longest, rows), all_heads, sequences),
            *tensors,
            place.bounds,
            ROWS=rows,
            num_warps=4,
            **sizes,
        )
    return mixed, g, beta
