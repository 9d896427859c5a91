"""From an attention layer's projection to queries and cache entries: norm, rotate and store, a head a program."""

import triton
import triton.language as tl
from torch import Tensor

from ....ops.cache_place import CachePlace
from ....ops.linear import Params
from ...triton.launch import launch, power_of_two
from ...triton.layer_shapes import AttentionHeads
from ...triton.tiling import ON_ASCEND
from .dependent_launch import admit_next, await_previous, overlapped


@triton.jit
def _store_rotated(
    source, weight, cos, sin, target, eps, offset,
    DIM: tl.constexpr, HALF: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Channel j < HALF rotates with channel j + HALF. Each lane loads its partner, from one side or the other."""
    j = tl.arange(0, TILE)
    inside, low, high = j < DIM, j < HALF, (j >= HALF) & (j < 2 * HALF)
    x = tl.load(source + j, inside, 0.0).to(tl.float32)
    above, below = tl.load(source + HALF + j, low, 0.0), tl.load(source - HALF + j, high, 0.0)
    partner = below.to(tl.float32) - above.to(tl.float32)
    cosine = tl.load(cos + j, low, 0.0) + tl.load(cos - HALF + j, high, 0.0)
    sine = tl.load(sin + j, low, 0.0) + tl.load(sin - HALF + j, high, 0.0)
    if weight is not None:
        scales = tl.load(weight + j, inside, 0.0)
        earlier = weight + tl.maximum(j - HALF, 0) if ON_ASCEND else weight - HALF + j  # it refuses negative offsets
        partners = tl.load(weight + HALF + j, low, 0.0) + tl.load(earlier, high, 0.0)
        inverse = tl.rsqrt(tl.sum(x * x) / DIM + eps)
        x *= inverse * (offset + scales.to(tl.float32))
        partner *= inverse * (offset + partners.to(tl.float32))
    rotated = tl.where(j < 2 * HALF, x * cosine + partner * sine, x)
    tl.store(target + j, rotated.to(target.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["table_width"])
def _store_heads(
    projected, q_norm, k_norm, cos, sin, table, token_slots, positions, q, keys, values, table_width, eps, offset,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, QUERY_STRIDE: tl.constexpr,
    PAGE: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_previous(OVERLAP)
    admit_next(OVERLAP)
    token, head = tl.cast(tl.program_id(0), tl.int64), tl.program_id(1)
    row = projected + token * (HEADS * QUERY_STRIDE + 2 * KV_HEADS * DIM)
    cosines, sines = cos + token * HALF, sin + token * HALF
    if head < HEADS:
        query = q + (token * HEADS + head) * DIM
        _store_rotated(row + head * QUERY_STRIDE, q_norm, cosines, sines, query, eps, offset, DIM, HALF, TILE)
    else:
        position, key = tl.load(positions + token), row + HEADS * QUERY_STRIDE + (head - HEADS) * DIM
        page = tl.load(table + tl.load(token_slots + token) * table_width + position // PAGE).to(tl.int64)
        cell, j = ((page * PAGE + position % PAGE) * KV_HEADS + head - HEADS) * DIM, tl.arange(0, TILE)
        value = tl.load(key + KV_HEADS * DIM + j, j < DIM)
        _store_rotated(key, k_norm, cosines, sines, keys + cell, eps, offset, DIM, HALF, TILE)
        tl.store(values + cell + j, value, j < DIM)


def store_heads(
    projected: Tensor,
    params: Params,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    place: CachePlace,
    heads: AttentionHeads,
) -> Tensor:
    q = projected.new_empty(*projected.shape[:2], heads.heads, heads.dim)
    launch(
        _store_heads,
        (place.positions.numel(), heads.heads + heads.kv_heads),
        projected.contiguous(), params.get("q_norm"), params.get("k_norm"), cos.contiguous(), sin.contiguous(),
        place.table, place.token_slots, place.positions, q, keys, values,
        place.table.stride(0), heads.eps, heads.norm_offset,
        HEADS=heads.heads, KV_HEADS=heads.kv_heads, DIM=heads.dim, HALF=cos.shape[-1],
        QUERY_STRIDE=heads.dim * (1 + heads.gated), PAGE=keys.shape[1], TILE=power_of_two(heads.dim),
        num_warps=1, **overlapped(projected.device),
    )  # fmt: skip
    return q
