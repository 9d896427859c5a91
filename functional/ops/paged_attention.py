"""Attention over keys and values that lie in pages, [pages, page size, Hkv, D]."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..core.dispatch import operator
from ..core.run import Run
from .attention import check_window
from .cache_place import CachePlace
from .linear import Params


def cached_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: Params, place: CachePlace, *, run: Run = Run(), window: int | None = None
) -> Tensor:
    """`F.attention` for tokens that follow those in a cache: -> [B, T, H, D].

    Args:
        q: The new tokens' queries, [B, T, H, D].
        k: Their keys, [B, T, Hkv, D].
        v: Their values, [B, T, Hkv, D].
        cache: Holds `keys` and `values`, each declared as `models.Paged((Hkv, D))`. `k` and `v` are written there.
        place: What the layer's `step` was given.
        run: Chooses the back end.
        window: As in `F.attention`.
    """
    keys, values = cache["keys"], cache["values"]
    store_pages(k, v, keys, values, place, run=run)
    return paged_attention(q, keys, values, place, run=run, window=window)


@operator()
def store_pages(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, place: CachePlace, *, run: Run = Run()) -> None:
    """Write the new tokens' `k` and `v` [B, T, Hkv, D] into their cells of the pages."""
    cells = place.cells(keys.shape[1])
    keys[cells], values[cells] = k, v


@operator(check_window)
def paged_attention(
    q: Tensor, keys: Tensor, values: Tensor, place: CachePlace, *, run: Run = Run(), window: int | None = None
) -> Tensor:
    """`softmax(q k / sqrt(D)) v` over each token's own and earlier positions, which are in the pages.

    `q` and the result are [B, T, H, D]. Cells beyond a sequence's end may hold anything.
    """
    table = place.table[place.slots]
    if place.context is None:
        return _attend(q, keys, values, table, place.positions, window)
    spans = enumerate(pairwise(place.context.boundaries))
    prompts = [_attend(q[:, a:b], keys, values, table[i, None], place.positions[:, a:b], window) for i, (a, b) in spans]
    return torch.cat(prompts, 1)


def _attend(q: Tensor, keys: Tensor, values: Tensor, table: Tensor, positions: Tensor, window: int | None) -> Tensor:
    size, last = keys.shape[1], positions[:, -1:]
    earlier = torch.arange(int(last.max()) + 1, device=q.device)
    written = earlier.minimum(last)  # shorter sequences repeat their last cell, which the mask then hides
    cells = table.gather(1, written // size).long(), written % size
    k, v = keys[cells].transpose(1, 2), values[cells].transpose(1, 2)
    lag = positions[:, None, :, None] - earlier
    visible = lag >= 0 if window is None else (lag >= 0) & (lag < window)
    return scaled_dot_product_attention(q.transpose(1, 2), k, v, visible, enable_gqa=True).transpose(1, 2)
