"""Causal attention over paged keys and values, for prefill and for decoding.

The rows of a tile are (token, query head) pairs of one key head, so its keys are read once whatever the group's size.
A few requests, or a short prefill, have too few tiles to fill the device. Their keys are split among a fixed number of
programs, which suits a graph, and a second kernel merges the results.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....ops.cache_place import CachePlace
from ...triton.gpus import AMPERE, HOPPER, SHARED_MEMORY, gpu_of
from ...triton.launch import ASCEND, ceil_div, launch, power_of_two
from ...triton.tiling import multiprocessors, sigmoid
from .dependent_launch import admit_next, await_previous, overlapped

MAX_SPLITS = 32


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    programs: int  # split the keys until there are about this many


def tiles_for(step_rows: int | None, dim: int, dtype: torch.dtype, device: torch.device) -> Tiles:
    """`step_rows` are the tokens times the group's heads of a step, and None for a prefill."""
    if ASCEND or dtype == torch.float32:
        return Tiles(16, 16, 4, 1, 0 if step_rows is None else 64)
    gpu = gpu_of(device)
    if step_rows is None and gpu.capability == HOPPER:
        return Tiles(128, 64, 8, 2, multiprocessors(device))
    if step_rows is None:
        return Tiles(64, 64 if dim <= 128 or gpu.shared_memory >= SHARED_MEMORY[AMPERE] else 32, 4, 2, 0)
    return Tiles(16 if step_rows <= 16 else 32, 32, 4, 3 if gpu.capability == HOPPER else 2, 256)


@triton.jit
def _load_tile(keys, values, page, base, kv_head, mask, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr):
    cell = ((page.to(tl.int64) * PAGE + base % PAGE) * KV_HEADS + kv_head) * DIM
    within = tl.arange(0, mask.shape[0])[:, None] * (KV_HEADS * DIM) + tl.arange(0, mask.shape[1])[None, :]
    return tl.load(keys + cell + within, mask, 0.0), tl.load(values + cell + within, mask, 0.0)


@triton.jit
def _absorb(scores, v, scale, peak, mass, total):
    """One step of the online softmax: each row's maximum, denominator and weighted values after one more tile."""
    higher = tl.maximum(peak, tl.max(scores, 1) * scale)
    shares, kept = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
    total = tl.dot(shares.to(v.dtype), v, total * kept[:, None], input_precision="ieee")
    return higher, mass * kept + tl.sum(shares, 1), total


@triton.jit(do_not_specialize=["table_width", "splits"])
def _paged_attention(
    q, keys, values, gate, table, slots, starts, bounds, order, out, partial, weights,
    table_width, splits, gate_token_stride, gate_head_stride, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, PREFILL: tl.constexpr,
    WINDOW: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_previous(OVERLAP)
    admit_next(OVERLAP)
    # The last tiles of a prompt see the most keys, so they start first.
    tile, split = (tl.num_programs(0) - 1 - tl.program_id(0)) // splits, tl.program_id(0) % splits
    kv_head, sequence = tl.program_id(1), tl.program_id(2)
    if order is not None:
        sequence = tl.load(order + sequence)
    first, start = tl.load(bounds + sequence), tl.load(starts + sequence).to(tl.int32)
    pages = table + tl.load(slots + sequence) * table_width
    rows = (tl.load(bounds + sequence + 1) - first) * GROUP
    if tile * ROWS >= rows:
        return
    row, j, key = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, TILE), tl.arange(0, KEYS)
    token, head = (first + row // GROUP).to(tl.int64), kv_head * GROUP + row % GROUP
    line, inside = token * (KV_HEADS * GROUP) + head, (row < rows)[:, None] & (j < DIM)[None, :]
    queries = tl.load(q + line[:, None] * DIM + j[None, :], inside, 0.0)

    end = start + (tl.minimum(tile * ROWS + ROWS, rows) - 1) // GROUP + 1
    oldest = tl.maximum(start + tile * ROWS // GROUP - WINDOW + 1, 0) // KEYS * KEYS if WINDOW else 0
    share = tl.cdiv(tl.cdiv(end - oldest, KEYS), splits) * KEYS
    begin, stop = oldest + split * share, tl.minimum(oldest + split * share + share, end)
    position, is_channel = start + row // GROUP, tl.broadcast_to((j < DIM)[None, :], (KEYS, TILE))
    peak = tl.full((ROWS,), -1e30, tl.float32)  # finite, because a row may see none of a split's keys
    mass, total = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, TILE), tl.float32)
    if PREFILL and not WINDOW:  # every row sees the keys before the tile's first token, so those need no mask
        seen = tl.maximum(tl.minimum((start + tile * ROWS // GROUP + 1) // KEYS * KEYS, stop), begin)
        for base in range(begin, seen, KEYS):
            page = tl.load(pages + base // PAGE)
            k, v = _load_tile(keys, values, page, base, kv_head, is_channel, KV_HEADS, DIM, PAGE)
            scores = tl.dot(queries, tl.trans(k), input_precision="ieee")
            peak, mass, total = _absorb(scores, v, scale, peak, mass, total)
        begin = seen
    # Each page is looked up an iteration early. Otherwise Triton spends a stage on that, and loads one tile less ahead.
    following = tl.load(pages + tl.minimum(begin, end - 1) // PAGE)
    for base in range(begin, stop, KEYS):
        page, following = following, tl.load(pages + tl.minimum(base + KEYS, end - 1) // PAGE)
        written = (key < end - base)[:, None] & is_channel
        k, v = _load_tile(keys, values, page, base, kv_head, written, KV_HEADS, DIM, PAGE)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee")
        scores = tl.where(base + key[None, :] <= position[:, None], scores, float("-inf"))
        if WINDOW:
            scores = tl.where(base + key[None, :] > position[:, None] - WINDOW, scores, float("-inf"))
        peak, mass, total = _absorb(scores, v, scale, peak, mass, total)

    mass = tl.maximum(mass, 1e-30)
    total *= (1.0 / mass)[:, None]
    if partial is not None:
        tl.store(partial + (line * splits + split)[:, None] * DIM + j[None, :], total, inside)
        tl.store(weights + line * splits + split, peak + tl.log2(mass), row < rows)
    else:
        if gate is not None:
            gates = gate + (token * gate_token_stride + head * gate_head_stride)[:, None] + j[None, :]
            total *= sigmoid(tl.load(gates, inside, 0.0).to(tl.float32))
        tl.store(out + line[:, None] * DIM + j[None, :], total.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    partial, weights, gate, out, splits, gate_token_stride, gate_head_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, SPLITS: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_previous(OVERLAP)
    admit_next(OVERLAP)
    token, head = tl.cast(tl.program_id(0), tl.int64), tl.program_id(1)
    line, split, j = token * HEADS + head, tl.arange(0, SPLITS), tl.arange(0, TILE)
    logs = tl.load(weights + line * splits + split, split < splits, float("-inf"))
    inside = (split < splits)[:, None] & (j < DIM)[None, :]
    parts = tl.load(partial + line * splits * DIM + split[:, None] * DIM + j[None, :], inside, 0.0)
    factor = 1.0
    if gate is not None:
        gates = gate + token * gate_token_stride + head * gate_head_stride + j
        factor = sigmoid(tl.load(gates, j < DIM, 0.0).to(tl.float32))
    shares = tl.exp2(logs - tl.max(logs))
    total = tl.sum(parts * shares[:, None], 0) / tl.sum(shares) * factor
    tl.store(out + line * DIM + j, total.to(out.dtype.element_ty), j < DIM)


def paged_attention(
    q: Tensor, keys: Tensor, values: Tensor, gate: Tensor | None, place: CachePlace, window: int = 0
) -> Tensor:
    """Attention times `sigmoid(gate)`. A `window` of 0 is none."""
    (page, kv_heads, dim), heads, tokens = keys.shape[1:], q.shape[2], place.positions.numel()
    rows, sequences = place.longest * (heads // kv_heads), len(place.slots)
    is_prefill = place.context is not None
    tiles = tiles_for(None if is_prefill else rows, dim, q.dtype, q.device)
    row_tiles = ceil_div(rows, tiles.rows)
    filled = ceil_div(tokens * (heads // kv_heads), tiles.rows) if is_prefill else row_tiles * sequences
    splits = min(max(tiles.programs // (filled * kv_heads), 1), MAX_SPLITS)
    order = None
    # The longest sequences start first. Otherwise most of the GPU could be idle while a late one finishes.
    if splits == 1 and not is_prefill:
        order = place.once("longest first", lambda: place.starts.argsort(descending=True))
    q, gate = q.contiguous(), None if gate is None else gate.flatten(0, 1)
    out, gate_strides = torch.empty_like(q), (0, 0) if gate is None else gate.stride()[:2]
    partial = weights = None
    if splits > 1:
        partial = q.new_empty(tokens, heads, splits, dim, dtype=torch.float32)
        weights = q.new_empty(tokens, heads, splits, dtype=torch.float32)
    shared = {"DIM": dim, "TILE": max(power_of_two(dim), 16), **overlapped(q.device)}
    launch(
        _paged_attention,
        (row_tiles * splits, kv_heads, sequences),
        q, keys, values, gate, place.table, place.slots, place.starts, place.bounds, order, out, partial, weights,
        place.table.stride(0), splits, *gate_strides, math.log2(math.e) * dim**-0.5,
        KV_HEADS=kv_heads, GROUP=heads // kv_heads, PAGE=page, ROWS=tiles.rows, KEYS=math.gcd(page, tiles.keys),
        PREFILL=is_prefill, WINDOW=window, num_warps=tiles.warps, num_stages=tiles.stages, **shared,
    )  # fmt: skip
    if splits > 1:
        merged = (partial, weights, gate, out, splits, *gate_strides)
        launch(_merge_splits, (tokens, heads), *merged, HEADS=heads, SPLITS=MAX_SPLITS, num_warps=4, **shared)
    return out
