"""Attention over keys and values that lie in pages, [pages, page size, Hkv, D]."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..core.dispatch import operator
from ..core.run import Run
from .attention import AttentionHeads, norm_rope
from .cache_place import CachePlace
from .linear import Params


@operator()
def store_heads(
    projected: Tensor,
    params: Params,
    keys: Tensor,
    values: Tensor,
    place: CachePlace,
    heads: AttentionHeads,
    *,
    run: Run = Run(),
) -> Tensor:
    """Norm and rotate the q and k of `projected` [B, T, ...], write k and v into their pages, and return q."""
    q, k, v, _ = heads.split(projected)
    turn = (place.cos, place.sin, heads.eps, heads.norm_offset)
    size = keys.shape[1]
    cells = place.table[place.token_slots, place.positions // size].long(), place.positions % size
    keys[cells], values[cells] = norm_rope(k, params.get("k_norm"), *turn, run=run), v
    return norm_rope(q, params.get("q_norm"), *turn, run=run)


@operator()
def paged_attention(
    q: Tensor, keys: Tensor, values: Tensor, gate: Tensor | None, place: CachePlace, *, run: Run = Run()
) -> Tensor:
    """`softmax(q k / sqrt(D)) v * sigmoid(gate)` over each token's own and earlier positions, which are in the pages.

    `q`, `gate` and the result are [B, T, H, D]. Cells beyond a sequence's end may hold anything.
    """
    table = place.table[place.slots]
    if place.context is None:
        out = _attend(q, keys, values, table, place.positions)
    else:
        spans = enumerate(pairwise(place.context.boundaries))
        out = torch.cat(
            [_attend(q[:, a:b], keys, values, table[i, None], place.positions[:, a:b]) for i, (a, b) in spans], 1
        )
    return out if gate is None else out * gate.sigmoid()


def _attend(q: Tensor, keys: Tensor, values: Tensor, table: Tensor, positions: Tensor) -> Tensor:
    size, last = keys.shape[1], positions[:, -1:]
    earlier = torch.arange(int(last.max()) + 1, device=q.device)
    written = earlier.minimum(last)  # shorter sequences repeat their last cell, which the mask then hides
    cells = table.gather(1, written // size).long(), written % size
    k, v = keys[cells].transpose(1, 2), values[cells].transpose(1, 2)
    visible = earlier <= positions[:, None, :, None]
    return scaled_dot_product_attention(q.transpose(1, 2), k, v, visible, enable_gqa=True).transpose(1, 2)
