"""The engine's tensors: it runs what the scheduler has decided, and never waits for the device until asked to."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import functional as F
from ... import models
from ...functional.core.context import send
from ...functional.core.dispatch import recording, say_once
from ...functional.core.numerics import fold, full_precision
from ...functional.core.tree import Tree
from ...functional.ops.sampling import Adjustments, Sampling
from ...models.config import CacheSizes
from ...models.inference import speculative
from ...models.inference.cache import Pieces, for_decoding
from ...models.inference.choosing import NO_TOKEN, ROWS_AT_ONCE, Chooser, Chosen, scored
from ...models.inference.prompt_media import Merged, Piece, merged
from ...models.transformer import head
from ..system.devices import device_module
from .graphs import PREFILL_PIECES, PREFILL_TOKENS, Graph, padded_size
from .request import MAX_TOP_LOGPROBS, Request
from .scheduler import MAX_PIECES, Chunk, Scheduler, Slot
from .storage import Copier, new_cache
from .weights import Weights

# What a batch needs at most. A request gets the same tokens from any mode that covers it.
MODES = GREEDY, SAMPLED, ADJUSTED, WITH_TOP = range(4)
SMALL_TOP_K = 64  # up to this top_k, the reference ranks a few candidates instead of sorting the vocabulary
_BUILT_IN = [layer.step for layer in (models.DELTA_NET, models.ATTENTION, models.MLP, models.MOE)]


def _mode_for(request: Request) -> int:
    if request.top_count:
        return WITH_TOP
    if request.has_penalties or request.mask is not None:
        return ADJUSTED
    return SAMPLED if request.temperature else GREEDY


def _candidates(requests: Sequence[Request]) -> int | None:
    """How many of the likeliest tokens sampling must rank: 0 if no request cuts any off, and None for all."""
    cuts = [
        request.top_k or SMALL_TOP_K + 1
        for request in requests
        if request.temperature and (request.top_k or request.top_p < 1)
    ]
    return 0 if not cuts else 2 * SMALL_TOP_K if max(cuts) <= SMALL_TOP_K else None  # twice as many, for ties


class HostCopy:
    """Tensors that are being copied to the host."""

    def __init__(self, tensors: Tree, device: torch.device) -> None:
        self._tensors, self._copied = tensors, None
        if device.type == "cuda":
            self._tensors = F.tree.map(lambda tensor: tensor.to("cpu", non_blocking=True), tensors)
            self._copied = torch.cuda.current_stream(device).record_event()

    def wait(self) -> Tree:
        """The same tree, with lists in place of its tensors."""
        if self._copied is not None:
            self._copied.synchronize()
        return F.tree.map(Tensor.tolist, self._tensors)


class Runner:
    """The last slot and the last page of its cache are spare: what pads a graph's inputs runs there."""

    def __init__(
        self,
        config: models.Config,
        weights: Weights,
        sizes: CacheSizes,
        length: int,
        max_batch: int,
        graphs: bool,
        run: F.Run,
        as_sampled: bool = False,
    ) -> None:
        self._as_sampled = as_sampled
        self.config = config
        self.weights = weights
        self.run = for_decoding(run)
        self.device = weights.params["norm"].device
        self.cache = new_cache(config, weights.params, sizes, -(-length // sizes.page_size), run)
        self.copier = Copier(config, weights.params, self.cache, run)
        self.graphs: dict[tuple[str, int, int], Graph] = {}
        self._spare = sizes.slots - 1
        self._max_batch = max_batch
        self.cache["table"][self._spare] = sizes.pages - 1
        if len(weights.numbers) > 1:
            self.cache["adapter"] = torch.zeros_like(self.cache["lengths"])
        self._seeds = torch.zeros(sizes.slots, dtype=torch.int32, device=self.device)
        self._settings = self._send([self._sampling_row(Request([], 1))] * sizes.slots, torch.float32).T.contiguous()
        self._banned = self._send(list(config.placeholder_tokens)) if config.encoders else None
        self._masked: set[int] = set()  # the slots whose masks may forbid something
        self._pool = torch.cuda.graph_pool_handle() if graphs else None
        self._pads_prefills: bool | None = None  # known after the first one

    def forget_graphs(self) -> None:
        if self.graphs:
            self.graphs, self._pool = {}, torch.cuda.graph_pool_handle()

    def _send(self, values: list[Any], dtype: torch.dtype = torch.int64) -> Tensor:
        return send(torch.tensor(values, dtype=dtype), self.device)

    def _sampling_row(self, request: Request) -> list[float]:
        """A slot's settings, in the order in which `_chooser` unpacks them."""
        vocabulary = self.config.vocab_size
        cuts = [min(request.top_k or vocabulary, vocabulary), request.top_p, request.min_p]
        penalties = [request.repetition_penalty, request.presence_penalty, request.frequency_penalty]
        return [min(request.temperature, 1e30), *(cuts if request.temperature else [vocabulary, 1, 0]), *penalties]

    def follow(self, scheduler: Scheduler) -> None:
        """Do what the scheduler has decided since the last call."""
        for copy in scheduler.copies:
            self.copier(copy)
        if scheduler.assigned:
            slots, places, pages = self._send([(*cell, page) for cell, page in scheduler.assigned.items()]).unbind(1)
            self.cache["table"][slots, places] = pages.int()
        if admitted := list(filter(scheduler.holds, scheduler.admitted)):
            self._admit(admitted)
        scheduler.copies, scheduler.assigned, scheduler.admitted = [], {}, []

    def _admit(self, slots: list[Slot]) -> None:
        cache, requests = self.cache, [slot.request for slot in slots]
        indices = self._send([slot.index for slot in slots])
        self._seeds[indices] = self._send([fold(request.seed) for request in requests], torch.int32)
        self._settings.index_copy_(1, indices, self._send(list(map(self._sampling_row, requests)), torch.float32).T)
        cache["unapplied"].index_fill_(0, indices, 0)
        if "adapter" in cache:
            cache["adapter"][indices] = self._send([self.weights.numbers[request.adapter] for request in requests])
        if "offsets" in cache:
            cache["offsets"][indices] = self._send(
                [request.media.offset if request.media else 0 for request in requests]
            )
        for slot, request in zip(slots, requests, strict=True):
            if request.has_penalties:
                # Bit 0 says that a token is in the prompt. The other bits count how often it was generated.
                counts = Counter(set(request.prompt)) + Counter(2 * request.tokens)
                tokens, values = self._send(list(counts.items())).unbind(1)
                cache["counts"][slot.index].zero_()[tokens] = values.int()
            if slot.index in self._masked:
                self._masked.remove(slot.index)
                cache["masks"][slot.index].fill_(-1)

    def set_masks(self, masks: dict[tuple[Slot, int], Tensor]) -> None:
        """The words of each slot's mask at some place of its next round."""
        if masks:
            slots, places = self._send([(slot.index, place) for slot, place in masks]).unbind(1)
            self.cache["masks"][slots, places] = send(torch.stack(list(masks.values())), self.device)
            self._masked.update(slot.index for slot, _ in masks)

    def _chooser(self, slots: Tensor, mode: int, candidates: int | None) -> Chooser:
        if mode == GREEDY:
            return Chooser(self.run, banned=self._banned)
        temperature, top_k, top_p, min_p, *penalties = self._settings.index_select(1, slots)
        sampling = Sampling(self._seeds[slots], temperature, top_k.long(), top_p, min_p, candidates)
        tables = self.cache["counts"], self.cache["masks"]
        adjustments = Adjustments._make([slots, *penalties, *tables]) if mode >= ADJUSTED else None
        top = MAX_TOP_LOGPROBS if mode == WITH_TOP else 0
        return Chooser(self.run, sampling, adjustments, self._banned, top, self._as_sampled)

    @torch.no_grad()
    def prefill(self, chunks: list[Chunk]) -> HostCopy:
        """The `Chosen` token after each chunk, and by chunk the `Chosen` scores of the prompts that want theirs."""
        requests = [chunk.slot.request for chunk in chunks]
        mode, candidates = max(map(_mode_for, requests)), _candidates(requests)
        following = [NO_TOKEN if chunk.following is None else chunk.following for chunk in chunks]
        documents = [slot.ids[start:stop] for slot, start, stop in chunks]
        slots, starts = [chunk.slot.index for chunk in chunks], [chunk.start for chunk in chunks]
        with full_precision(self.device):
            media = merged(self.config, self.weights.params, list(map(self._piece, chunks)), self.run)
        is_plain = media is None and not any(request.needs_prompt_scores for request in requests)
        if is_plain and (size := self._graph_size(documents)):
            inputs = self._padded(documents, slots, starts, following, size)
            return HostCopy((self._prefill_graph(size, mode)(inputs), {}), self.device)
        inputs = Pieces.of(documents, slots, starts).to(self.device), self._send(following)
        chosen, hidden = self._noting_kernels(partial(self._read, mode, candidates, media, inputs))
        scores = {
            number: self._prompt_scores(chunk, states)
            for number, (chunk, states) in enumerate(zip(chunks, hidden.split(list(map(len, documents))), strict=True))
            if chunk.slot.request.needs_prompt_scores
        }
        return HostCopy((chosen, scores), self.device)

    def _piece(self, chunk: Chunk) -> Piece:
        request = chunk.slot.request
        has_adapter = request.media is not None and "adapter" in self.cache
        adapter = self.cache["adapter"][chunk.slot.index] if has_adapter else None
        return Piece(request.media, chunk.start, chunk.stop, adapter)

    def _read(self, mode: int, candidates: int | None, media: Merged | None, inputs: Tree) -> tuple[Chosen, Tensor]:
        pieces, following = inputs
        chooser = self._chooser(pieces.slots, mode, candidates)
        with full_precision(self.device):
            return speculative.read_prompts(
                self.config, self.weights.params, self.cache, pieces, following, chooser, media
            )

    def _prompt_scores(self, chunk: Chunk, hidden: Tensor) -> list[Chosen]:
        request, output = chunk.slot.request, head(self.config, self.weights.params)
        tokens = self._send(request.prompt[chunk.start + 1 : chunk.stop + 1])
        blocks = zip(hidden[: len(tokens)].split(ROWS_AT_ONCE), tokens.split(ROWS_AT_ONCE), strict=True)
        with full_precision(self.device):
            return [
                scored(
                    F.linear(output, states, run=self.run.precise()), targets, request.prompt_top_count or 0, self.run
                )
                for states, targets in blocks
                if len(targets)
            ]

    def _noting_kernels(self, prefill: Callable[[], Tree]) -> Tree:
        """Run a prefill. The first also shows whether later ones can be graphs, which needs a kernel for every layer.

        A graph's pieces have lengths that the host does not know, and the references cannot take those.
        """
        if self._pool is None or self._pads_prefills is not None:
            return prefill()
        with recording() as calls:
            result = prefill()
        for message in calls.declined.values():
            say_once(message)
        steps = [layer.step for block in (*self.config.blocks, *self.config.mtp_blocks) for layer in block]
        self._pads_prefills = not calls.declined and all(step in _BUILT_IN for step in steps)
        return result

    def _prefill_sizes(self) -> list[int]:
        room = self.cache["table"].shape[1] * self.cache["sizes"].page_size  # which the padding must fit too
        return [size for size in PREFILL_TOKENS if size <= room] if self._pads_prefills else []

    def _graph_size(self, documents: list[list[int]]) -> int | None:
        least = sum(map(len, documents)) + PREFILL_PIECES - len(documents)
        return (
            next((size for size in self._prefill_sizes() if size >= least), None)
            if len(documents) < PREFILL_PIECES
            else None
        )

    def _padded(
        self, documents: list[list[int]], slots: list[int], starts: list[int], following: list[int], size: int
    ) -> Tree:
        """The inputs of a prefill's graph: `PREFILL_PIECES` pieces with `size` tokens in all."""
        count = PREFILL_PIECES - len(documents)
        padding = [[0]] * (count - 1) + [[0] * (size - sum(map(len, documents)) - count + 1)]
        pieces = Pieces.of(documents + padding, slots + [self._spare] * count, starts + [0] * count, padded=True)
        return pieces, torch.tensor(following + [0] * count)

    def _prefill_graph(self, size: int, mode: int) -> Graph:
        if ("prefill", size, mode) not in self.graphs:
            dummy = self._padded([], [], [], [], size)
            graph = Graph(lambda inputs: self._read(mode, None, None, inputs)[0], dummy, self.device, self._pool)
            self.graphs["prefill", size, mode] = graph
        return self.graphs["prefill", size, mode]

    def _advance(self, kind: str, mode: int, candidates: int | None, slots: Tensor) -> Tree:
        if self._pool is not None:
            self.cache["lengths"][self._spare :].zero_()  # or the spare slot would outgrow its table
        arguments = self.config, self.weights.params, self.cache, slots, self._chooser(slots, mode, candidates)
        with full_precision(self.device):
            return speculative.advance(*arguments) if kind == "round" else speculative.propose(*arguments).drafts

    def _round_graph(self, kind: str, size: int, mode: int) -> Graph:
        if (kind, size, mode) not in self.graphs:
            advance, dummy = partial(self._advance, kind, mode, None), torch.tensor([self._spare] * size)
            self.graphs[kind, size, mode] = Graph(advance, dummy, self.device, self._pool)
        return self.graphs[kind, size, mode]

    @torch.no_grad()
    def round(self, slots: list[Slot], kind: str = "round") -> HostCopy:
        """The `Chosen` tokens of a round, in the first rows. The kind `drafts` gives just that round's drafts."""
        indices, requests = [slot.index for slot in slots], [slot.request for slot in slots]
        mode = max(map(_mode_for, requests))
        if self._pool is None:
            return HostCopy(self._advance(kind, mode, _candidates(requests), self._send(indices)), self.device)
        size = min(padded_size(len(slots)), self._max_batch)
        padded = torch.tensor(indices + [self._spare] * (size - len(slots)))
        return HostCopy(self._round_graph(kind, size, mode)(padded), self.device)

    def routes(self, slot: Slot, tokens: int) -> Tensor:
        """[tokens, layers with experts, experts a token], on the host."""
        pages = self._send(slot.pages)
        picks = [held["picks"] for block in self.cache["layers"] for held in block.values() if "picks" in held]
        return torch.stack([layer[pages].flatten(0, 1)[:tokens] for layer in picks], 1).cpu()

    @torch.no_grad()
    def warm_up(self, prefill_tokens: int) -> None:
        """Run every kind of pass on the spare slot. The largest graphs come first, and the rest fit their memory."""
        longest = min(prefill_tokens, self.cache["table"].shape[1] * self.cache["sizes"].page_size - 1)

        def prefill(count: int, length: int, start: int, mode: int) -> Tensor:
            pieces = Pieces.of([[0] * length] * count, [self._spare] * count, [start] * count).to(self.device)
            return self._noting_kernels(partial(self._read, mode, None, None, (pieces, self._send([0] * count))))[1]

        prefill(1, 1, 0, GREEDY)
        sizes = sorted(
            {min(padded_size(rows), self._max_batch) for rows in range(1, self._max_batch + 1)}, reverse=True
        )
        for mode in reversed(MODES) if self._pool is not None else ():
            for size in sizes:
                self._round_graph("round", size, mode)
                if "mtp" in self.cache and mode >= ADJUSTED:
                    self._round_graph("drafts", size, mode)
            for size in reversed(self._prefill_sizes()):
                self._prefill_graph(size, mode)
        if self.device.type == "cpu":
            return
        device_module(self.device).empty_cache()
        most = min(MAX_PIECES, self._max_batch, longest)
        for mode in reversed(MODES):
            prefill(most, longest // most, 1, mode)
            hidden = prefill(1, longest, mode % 2, mode)
            if self._pool is None:
                self.cache["lengths"][self._spare :].zero_()
                self._advance("round", mode, None, self._send([self._spare] * self._max_batch))
        for rows in 3, 12, 24, 48, 100, 160, ROWS_AT_ONCE:  # each range of rows has matmuls of its own
            prefill(1, min(rows, longest), 1, GREEDY)
            logits = F.linear(head(self.config, self.weights.params), hidden[:rows], run=self.run.precise())
            scored(logits, self._send([0] * len(logits)), MAX_TOP_LOGPROBS, self.run)
        device_module(self.device).synchronize(self.device)
