"""An engine's cache as memory: what it takes, how much of it a device has room for, and copies inside it."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

from ... import functional as F
from ...functional.core.compat import foreach_copy
from ...functional.ops.linear import Params
from ...models import Config, Paged, mtp
from ...models.config import CacheSizes
from ...models.inference import speculative
from ...models.inference.cache import empty_cache
from ...models.inference.layer_caches import leaf_kinds
from ...models.transformer import checked_blocks
from ..system.devices import device_module
from .prefixes import Copy

WORKSPACE = 3 << 30  # bytes, for the activations and graphs of a model as wide as the 4B
MAX_CPU_TOKENS = 8192  # for each request. A CPU's cache is taken from the memory of all other programs


def new_cache(config: Config, params: Params, sizes: CacheSizes, width: int, run: F.Run) -> Params:
    """A cache of `speculative.py`, with the tables of `Adjustments`."""
    cache = speculative.with_generation(config, params, empty_cache(config, params, sizes, width, run), run)
    table, vocabulary = cache["table"], config.vocab_size
    cache["counts"] = table.new_zeros(sizes.slots, vocabulary)
    cache["masks"] = table.new_full((sizes.slots, sizes.drafts + 1, -(-vocabulary // 32)), -1)
    return cache


def bytes_each(config: Config, params: Params, sizes: CacheSizes, run: F.Run) -> tuple[int, int]:
    """What a slot takes and what a page takes, from three small caches. Trying a large one may kill the process."""
    smallest, two_slots, two_pages = (
        sum(leaf.nbytes for leaf in F.tree.leaves(new_cache(config, params, small, 1, run)))
        for small in (dataclasses.replace(sizes, slots=s, pages=p) for s, p in ((1, 1), (2, 1), (1, 2)))
    )
    return two_slots - smallest, two_pages - smallest


def require_room(config: Config, params: Params, sizes: CacheSizes, max_batch: int, run: F.Run) -> None:
    slot, page = bytes_each(config, params, sizes, run)
    for_slots, for_pages, device = sizes.slots * slot, sizes.pages * page, params["norm"].device
    if (memory := _memory(device)) and for_slots + for_pages > memory:
        raise F.InputError(
            f"the cache would take {for_slots >> 30:,} GiB for max_batch={max_batch:,} and {for_pages >> 30:,} GiB for "
            f"cache_tokens, but {device} has {memory >> 30:,} GiB in all. Lower max_batch or cache_tokens."
        )


def affordable_tokens(
    config: Config, params: Params, sizes: CacheSizes, max_batch: int, prefill_tokens: int, run: F.Run
) -> int:
    """The tokens whose pages fit the device's free memory, beside the slots of `sizes` and room to compute."""
    (slot, page), device = bytes_each(config, params, sizes, run), params["norm"].device
    if device.type == "cpu":
        room, most = (_memory(device) or 8 << 30) // 4, min(config.max_positions, MAX_CPU_TOKENS)
    else:
        module = device_module(device)
        module.empty_cache()
        scale = max(1, config.hidden_size / 2560) * max(1, prefill_tokens / 4096) + bool(config.encoders)
        room, most = int(0.97 * module.mem_get_info(device)[0] - scale * WORKSPACE), config.max_positions
    tokens = min((room - sizes.slots * slot) // max(page, 1) * sizes.page_size, max_batch * most)
    if tokens < 4 * sizes.page_size and tokens < max_batch * most:
        raise F.InputError(
            f"{device} has {max(room, 0) / 2**30:.1f} GiB free for a cache, and the states of max_batch={max_batch:,} "
            f"requests take {sizes.slots * slot / 2**30:.1f} GiB. Lower max_batch."
        )
    return tokens


def _memory(device: torch.device) -> int | None:
    if device.type in ("cuda", "npu"):
        return device_module(device).get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None


class Copier:
    """Copies slots and pages of every layer's cache. That needs each leaf to be declared as one or the other."""

    def __init__(self, config: Config, params: Params, cache: Params, run: F.Run) -> None:
        leaves = list(_layer_leaves(config, params, cache, run))
        self.is_possible = all(not issubclass(kind, Tensor) for kind, _ in leaves)
        states = [leaf for kind, leaf in leaves if kind is not Paged]
        self.has_states = bool(states)
        self._slot = _rows_of(states)
        self._pages = [leaf for kind, leaf in leaves if kind is Paged]

    def __call__(self, copy: Copy) -> None:
        if self.has_states and copy.slots[0] != copy.slots[1]:
            _copy_by_dtype(*map(self._slot, copy.slots))
        if copy.pages and copy.pages[0] != copy.pages[1]:
            _copy_by_dtype(*([leaf[page] for leaf in self._pages] for page in copy.pages))


def _rows_of(leaves: list[Tensor]) -> Callable[[int], list[Tensor]]:
    return cache(lambda row: [leaf[row] for leaf in leaves])  # making the views takes longer than copying them


def _copy_by_dtype(sources: list[Tensor], targets: list[Tensor]) -> None:
    for dtype in {source.dtype for source in sources}:  # a mixed list would take a launch for each tensor
        foreach_copy(*([leaf for leaf in leaves if leaf.dtype == dtype] for leaves in (targets, sources)))


def _layer_leaves(config: Config, params: Params, cache: Params, run: F.Run) -> Iterator[tuple[type, Tensor]]:
    blocks = list(zip(checked_blocks(config, params["layers"]), params["layers"], cache["layers"], strict=True))
    if "mtp" in cache:
        blocks.append((mtp.block_for(config, params, 1), mtp.head_for(params, 1)["block"], cache["mtp"]))
    for block, weights, held in blocks:
        for layer in block:
            kinds = leaf_kinds(config, layer, weights[layer.name], cache["sizes"], run)
            yield from zip(kinds, F.tree.leaves(held[layer.name]), strict=True)
