"""The engine's tensors: it runs what the scheduler has decided."""

import os
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ... import functional as F
from ...functional.core.context import send
from ...functional.core.dispatch import resolve
from ...functional.core.numerics import fold, full_precision
from ...functional.ops.linear import Params
from ...functional.ops.lora import is_adapter_path
from ...functional.ops.sampling import Sampling
from ...models import Config
from ...models.inference import speculative
from ...models.inference.cache import for_decoding, init_cache, place_prefill
from ...models.inference.speculative import NO_TOKEN, NOT_A_NUMBER
from ..system.devices import device_module
from .graphs import RoundGraph, padded_size
from .request import Request
from .scheduler import Chunk, Slot

# What a batch needs at most. A request gets the same tokens from any mode that covers it.
GREEDY, SAMPLED, AMONG_FEW, SORTED = range(4)
FEW = 64  # up to this top_k, ranking a few candidates replaces sorting the vocabulary


def _need(request: Request) -> int:
    if not request.temperature:
        return GREEDY
    if request.top_k is None:
        return SAMPLED if request.top_p == 1 else SORTED
    return AMONG_FEW if request.top_k <= FEW else SORTED


def _mode(slots: list[Slot]) -> int:
    return max(_need(slot.request) for slot in slots)


def _checked(tokens: list[int]) -> list[int]:
    if NOT_A_NUMBER in tokens:
        raise FloatingPointError("the model's logits are NaN. In float16, use bfloat16; otherwise check its weights.")
    return [token for token in tokens if token != NO_TOKEN]


def _require_room(new_cache: Callable[[int, int, int], Params], slots: int, pages: int, device: torch.device) -> None:
    """Refuse a cache that is larger than the device, by the sizes of three small ones. Trying may kill the process."""
    smallest, two_slots, two_pages = (
        sum(leaf.nbytes for leaf in F.tree.leaves(new_cache(*sizes, 1))) for sizes in ((1, 1), (2, 1), (1, 2))
    )
    for_slots = slots * (two_slots - smallest)
    for_pages = pages * (two_pages - smallest)
    if (memory := _total_memory(device)) and for_slots + for_pages > memory:
        raise F.InputError(
            f"the cache would take {for_slots >> 30:,} GiB for max_batch={slots:,} and {for_pages >> 30:,} GiB for "
            f"cache_tokens, but {device} has {memory >> 30:,} GiB in all. Lower max_batch or cache_tokens."
        )


def _total_memory(device: torch.device) -> int | None:
    if device.type in ("cuda", "npu"):
        return device_module(device).get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None


class Runner:
    """A cache with one slot and one page more than the scheduler knows of, for the rows that pad a graph's batch."""

    def __init__(
        self,
        config: Config,
        params: Params,
        slots: int,
        pages: int,
        length: int,
        page_size: int,
        drafts: int,
        graphs: bool,
        run: F.Run,
    ) -> None:
        self.config = config
        self.run = for_decoding(run)
        self.spare = slots
        self.device = params["norm"].device

        def new_cache(slots: int, pages: int, length: int) -> Params:
            cache = init_cache(config, params, slots, length, drafts=drafts, page_size=page_size, pages=pages, run=run)
            return speculative.with_generation(config, params, cache, run)

        _require_room(new_cache, slots, pages, self.device)
        self.cache = new_cache(slots + 1, pages + 1, length + drafts)
        self.cache["table"][self.spare] = pages
        dtype = self.cache["sizes"].dtype
        # Adapters are stored in float32, and would otherwise be converted at every step.
        self.params = F.tree.map_with_path(lambda path, x: x.detach().to(dtype) if is_adapter_path(path) else x, params)
        converted = F.tree.paths(self.params)
        self._copies = [
            (converted[path], leaf.detach())
            for path, leaf in F.tree.paths(params).items()
            if is_adapter_path(path) and leaf.dtype != dtype
        ]
        kinds = torch.int32, torch.float32, torch.int64, torch.float32
        self.settings = [torch.ones(slots + 1, dtype=kind, device=self.device) for kind in kinds]
        self.graphs: dict[tuple[int, int], RoundGraph] = {}
        capturable = self.device.type == "cuda" and resolve(run.backend, "cuda") == "triton" and dtype != torch.float64
        self.pool = (
            torch.cuda.graph_pool_handle() if graphs and capturable and not run.exchange.waits_for_device else None
        )

    def _sent(self, values: list, dtype: torch.dtype = torch.int64) -> Tensor:
        return send(torch.tensor(values, dtype=dtype), self.device)

    def admit(self, slots: list[Slot]) -> None:
        """Give each slot its pages and settings. Its first prefill ignores whatever else the slot holds."""
        with torch.inference_mode():  # which may also write to a copy that was made in it
            for copy, leaf in self._copies:  # like the leaves that are shared, they follow an update in place
                copy.copy_(leaf)
        indices = self._sent([slot.index for slot in slots])
        table = self.cache["table"]
        width = max(len(slot.pages) for slot in slots)
        table[indices, :width] = self._sent([s.pages + [0] * (width - len(s.pages)) for s in slots], table.dtype)
        vocabulary = self.config.vocab_size
        requests = [slot.request for slot in slots]
        rows = [(fold(r.seed), r.temperature, min(r.top_k or vocabulary, vocabulary), r.top_p) for r in requests]
        for setting, column in zip(self.settings, zip(*rows, strict=True), strict=True):
            setting[indices] = self._sent(list(column), setting.dtype)

    def _sampling(self, slots: Tensor, mode: int) -> Sampling | None:
        if mode == GREEDY:
            return None
        seed, temperature, top_k, top_p = (setting[slots] for setting in self.settings)
        if mode == SAMPLED:
            return Sampling(seed, temperature)
        return Sampling(seed, temperature, top_k, top_p, 2 * FEW if mode == AMONG_FEW else None)  # room for ties

    @torch.no_grad()
    def prefill(self, chunks: list[Chunk]) -> list[int]:
        """The token after each chunk, which for a prompt's last chunk is the first new one."""
        slots = [chunk.slot for chunk in chunks]
        starts = [chunk.start for chunk in chunks]
        documents = [slot.request.prompt[start:stop] for slot, start, stop in chunks]
        following = self._sent([NO_TOKEN if c.is_last else c.slot.request.prompt[c.stop] for c in chunks])
        indices = [slot.index for slot in slots]
        tokens, place = place_prefill(self.config, self.cache, documents, indices, starts, self.run)
        sampling = self._sampling(place.slots, _mode(slots))
        with full_precision(self.device):
            chosen = speculative.read_prompts(
                self.config, self.params, self.cache, tokens, place, following, sampling, self.run
            )
        return _checked(chosen.tolist())

    def _advance(self, mode: int, slots: Tensor) -> Tensor:
        sampling = self._sampling(slots, mode)
        with full_precision(self.device):
            return speculative.advance(self.config, self.params, self.cache, slots, sampling, self.run)

    def _advance_padded(self, mode: int, slots: Tensor) -> Tensor:
        self.cache["lengths"][self.spare :].zero_()  # or the spare slot would outgrow its table
        return self._advance(mode, slots)

    @torch.no_grad()
    def round(self, slots: list[Slot]) -> list[list[int]]:
        """From 1 to drafts + 1 new tokens for each slot."""
        indices = [slot.index for slot in slots]
        mode = _mode(slots)
        if self.pool is None:
            tokens = self._advance(mode, self._sent(indices))
        else:
            size = min(padded_size(len(slots)), self.spare)
            if (size, mode) not in self.graphs:
                advance = partial(self._advance_padded, mode)
                self.graphs[size, mode] = RoundGraph(advance, size, self.spare, self.device, self.pool)
            tokens = self.graphs[size, mode](indices)
        return [_checked(row) for row in tokens.tolist()]
