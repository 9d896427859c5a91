"""Samples answers with an engine that reads the very tensors that train."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import functional as F
from ...functional.core.numerics import fold
from ...functional.core.tree import Tree
from ..checkpoint import Checkpoint, Source
from ..checkpoint.leaf_reader import open_reader
from ..checkpoint.loading import read_shard
from ..engine import Engine
from ..engine.engine import DEFAULT_PREFILL_TOKENS, cache_sizes
from ..engine.request import Request
from ..engine.scheduler import pages_for
from ..engine.storage import affordable_tokens
from ..settings import Resolved
from ..system.devices import device_module
from .live_model import LiveModel
from .post_training import evenly, from_all_ranks
from .prompts import Task
from .protocol import StepRefused, read_or_refuse

_SPARE_MEMORY = 0.1  # of a device's, for the allocator's waste


class Answer(NamedTuple):
    tokens: list[int]  # with the stop token, if it was sampled
    logprobs: list[float]  # with which they were drawn
    is_truncated: bool
    routes: Tensor | None  # [prompt + tokens - 1, layers with experts, k]
    error: str | None


class Budget:
    """Bounds the memory that an update adds. No earlier one can have added more than the process's peak allows."""

    def __init__(self) -> None:
        self._bounds: dict[int, int] = {}  # by the tokens of an update's largest micro-batch
        self._latest: tuple[int, int] | None = None

    def starts(self, tokens: int, held: int) -> None:
        self._latest = tokens, held

    def fits(self, tokens: int, peak: int, room: float) -> bool:
        """Whether micro-batches of `tokens` are sure to fit into `room` bytes. Nothing is known before the first."""
        if self._latest is not None:
            size, held = self._latest
            self._bounds[size] = min(peak - held, self._bounds.get(size, peak))
        return any(bound * max(1, tokens / size) < room for size, bound in self._bounds.items())


class Sampler:
    """On one device the engine lasts from step to step, if memory allows. On a mesh it lasts for one sampling."""

    def __init__(self, source: Source, settings: Resolved, keeps_routes: bool) -> None:
        self.source = source
        self.settings = settings
        self.group, self.limit = settings.group or 1, settings.max_new_tokens or 1
        self.engine: Engine | None = None
        self.seconds: dict[str, float] = {}  # of the latest sampling
        self._keeps_routes = keeps_routes
        self._draft_head: Tree = None
        self._at_once = 0  # the requests that the engine was sized for
        self._wanted_tokens = 0  # and the cache that they could need
        self._budget = Budget()

    def sample(self, tasks: Sequence[Task], model: LiveModel) -> list[list[Answer]]:
        """A group of answers for each task, on every rank."""
        seen: Counter[int] = Counter()
        seeded = []
        for task in tasks:  # a step that is larger than the data has a prompt twice
            seeded.append((task, fold(self.settings.seed, "answers", model.step, task.number, seen[task.number])))
            seen[task.number] += 1
        if model.plan is not None:
            mesh = model.plan.mesh
            in_lockstep = mesh.experts.size > 1  # ranks that exchange tokens must all run the same requests
            local = seeded if in_lockstep else evenly(seeded, mesh.data.size)[mesh.data.index]
            groups = read_or_refuse(partial(self._sample, local, model), mesh)
            groups = from_all_ranks([] if in_lockstep and mesh.data.index else groups, model)
        else:
            groups = self._sample(seeded, model)
        for task, group in zip(tasks, groups, strict=True):
            if error := next((answer.error for answer in group if answer.error), None):
                raise StepRefused(f"sampling failed for {task.where}: {error}")
        return groups

    def _sample(self, seeded: Sequence[tuple[Task, int]], model: LiveModel) -> list[list[Answer]]:
        device = model.shards["norm"].device
        start = _now(device)
        engine = self._ready_engine([task for task, _ in seeded], model)
        ready = _now(device)
        groups: list[list[Request]] = []
        for task, seed in seeded:
            (media,) = self.source.processor.decode_each([(task.items, task.where, True)]) or [[]]
            options: dict[str, Any] = {"temperature": self.settings.temperature, "logprobs": 0, "media": media}
            seeds = (fold(seed, member) for member in range(self.group))
            groups.append([engine.submit(task.ids, self.limit, seed=each, **options) for each in seeds])
            while engine.load["waiting"] >= self._at_once:  # so that only the next prompts' media are held decoded
                engine.step()
        while engine.busy:
            engine.step()
        self.seconds = {"handover_seconds": ready - start, "sampling_seconds": _now(device) - ready}
        if model.plan is not None:
            self.release()
        return [[_answer(request) for request in group] for group in groups]

    def _ready_engine(self, tasks: Sequence[Task], model: LiveModel) -> Engine:
        drafts, shards = self.settings.drafts or 0, model.shards
        config = model.config
        if drafts:
            config, shards = self.source.config.with_mtp_heads(1), shards | self._head(model)
        params, run = model.for_decoding(shards)
        ckpt = Checkpoint(config, params, self.source.tokenizer, self.source)
        at_once = max(1, min(len(tasks) * self.group, self.settings.max_batch or 1))
        sizes = cache_sizes(ckpt, at_once, drafts, None, True, run)
        least, wanted = self._cache_needs(tasks, at_once, sizes.page_size)
        if self.engine is not None:
            # Too small a cache only makes requests take turns, so a slightly longer prompt is not worth new graphs.
            if at_once <= self._at_once and wanted <= 1.25 * self._wanted_tokens and least <= self.engine.cache_tokens:
                self.engine.set_params(params)
                return self.engine
            self.release()

        affordable = affordable_tokens(config, params, sizes, at_once, DEFAULT_PREFILL_TOKENS, run)
        if model.plan is not None:
            affordable = -model.plan.mesh.largest(-affordable)  # the smallest of the ranks'
        self._at_once, self._wanted_tokens = at_once, wanted
        self.engine = Engine(
            ckpt, drafts=drafts, max_batch=at_once, cache_tokens=max(least, min(wanted, affordable)),
            run=run, keep_routes=self._keeps_routes, sampled_logprobs=True,
        )  # fmt: skip
        return self.engine

    def _cache_needs(self, tasks: Sequence[Task], at_once: int, page: int) -> tuple[int, int]:
        """The tokens of cache that the longest request needs, and those with which none has to wait."""
        lengths = sorted((len(task.ids) for task in tasks), reverse=True) or [1]
        wanted = 0
        for length in lengths[: math.ceil(at_once / self.group) + 1]:
            shared = (length - 1) // page  # whole pages of the prompt, which a group holds once
            unshared = pages_for(length + self.limit, self.settings.drafts or 0, page) - shared
            wanted += page * (shared + 1 + unshared * self.group)
        return lengths[0] + self.limit, wanted

    def _head(self, model: LiveModel) -> Tree:
        """The stored MTP head, which the run does not load. It never trains, and so affects only the speed."""
        if self._draft_head is None:
            like = model.shards["embed"]["weight"]
            reader = open_reader(self.source, like.dtype, "expand", self.settings.seed)

            def read(path: str, _: object) -> Tensor:
                return reader.read(path).to(like.device) if model.plan is None else read_shard(reader, path, model.plan)

            self._draft_head = F.tree.map_with_path(read, {"mtp": reader.spec["mtp"][:1]})
        return self._draft_head

    def make_room(self, tokens: int, device: torch.device) -> None:
        """Release the engine, unless micro-batches of `tokens` are known to fit beside it."""
        choice = self.settings.sampler_cache
        if choice == "auto" and device.type != "cpu" and self.engine is not None:
            module = device_module(device)
            (free, total), held = module.mem_get_info(device), module.memory_allocated(device)
            room = free + module.memory_reserved(device) - held - _SPARE_MEMORY * total
            choice = "keep" if self._budget.fits(tokens, module.max_memory_allocated(device), room) else "release"
        if choice == "release":
            self.release()
        self._budget.starts(tokens, _held_bytes(device))

    def release(self) -> None:
        if self.engine is not None:
            self.engine.close()
        self.engine = None


def _answer(request: Request) -> Answer:
    error = None if request.error is None else str(request.error)
    return Answer(request.tokens, request.logprobs, request.finish_reason == "length", request.routes, error)


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        device_module(device).synchronize(device)
    return time.perf_counter()


def _held_bytes(device: torch.device) -> int:
    return 0 if device.type == "cpu" else device_module(device).memory_allocated(device)
