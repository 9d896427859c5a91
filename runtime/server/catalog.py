"""The models that are served by name: a base, and its adapters."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ... import functional as F
from ... import models, parallel
from ...functional.ops.linear import Params
from .. import checkpoint
from ..checkpoint import Checkpoint, Source
from ..checkpoint.peft_reading import read_adapter, with_adapted_encoders
from ..checkpoint.source import Location
from ..decisions.model import DecisionModel
from ..engine import Engine
from ..engine.engine import DEFAULT_PREFILL_TOKENS, cache_sizes
from ..engine.loading import load_model, on_this_rank
from ..engine.storage import affordable_tokens
from ..media import Processor
from ..settings import Settings
from ..system.devices import check_fp8_matmuls
from ..system.files import read_json
from ..system.launch import Rank
from ..text import Tokenizer
from ..training.worker import MeshWorker, Worker
from .protocol import SAMPLING, sampling_of
from .tools import syntax_of

log = logging.getLogger("deltafold")


@dataclass(frozen=True)
class Model:
    """What a request needs to know of the model that it names. All its files have been read."""

    name: str
    adapter: str | None  # its name in the engine
    tokenizer: Tokenizer
    processor: Processor
    sampling: Mapping[str, Any] = field(default_factory=SAMPLING.copy)
    syntax: str | None = None  # of calls
    decisions: DecisionModel | str = "it was not loaded from a folder"  # or why it cannot answer any

    @classmethod
    def of(cls, name: str, source: Source, settings: Settings, is_adapter: bool) -> "Model":
        assert source.tokenizer is not None
        adapter, syntax = name if is_adapter else None, syntax_of(source.tokenizer)
        if source.config.encoders:
            _ = source.processor.preprocessing
        return cls(
            name, adapter, source.tokenizer, source.processor, _defaults(source), syntax, _decisions(source, settings)
        )


def _defaults(source: Source) -> dict[str, Any]:
    path = source.folder and source.folder / "generation_config.json"
    stored = read_json(path) if path and path.is_file() else {}
    try:
        return sampling_of(stored | ({"temperature": 0.0} if stored.get("do_sample") is False else {}), SAMPLING)
    except F.InputError as error:
        raise F.InputError(f"{path}: {error}") from None


def _decisions(source: Source, settings: Settings) -> DecisionModel | str:
    model = DecisionModel.of(settings, source)
    try:
        _ = model.readout
    except F.InputError as error:
        if model.readout_path is not None:
            raise
        return str(error)
    if model.has_stale_temperatures:
        log.warning("The temperatures of %s were fitted before its last training.", settings.adapter or settings.model)
    return model


@dataclass(frozen=True)
class Catalog:
    """One rank's engine, and the names under which it answers. The first is the base."""

    engine: Engine
    config: models.Config
    models: dict[str, Model]
    drafts: int = 0
    scorers: Mapping[str, tuple[Params, Worker]] = field(default_factory=dict)  # each model as `decide` holds it
    images: bool = True  # with False, none is taken even if an adapter has brought the vision encoder along

    @property
    def base(self) -> Model:
        return next(iter(self.models.values()))

    @property
    def context(self) -> int:
        return min(self.config.max_positions, self.engine.cache_tokens)

    def score(self, name: str, prompts: Any, media: Any) -> Any:
        """The letters' scores for some decision prompts. It runs between the engine's steps, on every rank."""
        model, (params, worker) = self.models[name].decisions, self.scorers[name]
        assert isinstance(model, DecisionModel)
        return model.one_pass(params, prompts, media, worker).cpu().double().numpy()


def load_catalog(
    settings: Settings,
    source: Source,
    rank: Rank,
    name: str,
    loras: Mapping[str, str],
    *,
    drafts: int,
    max_batch: int,
    cache_tokens: int | None,
    images: bool,
) -> Catalog:
    """`source` describes `settings.model`. What can be refused is, before the base's weights are read."""
    encoders = {"vision"} if images and "vision" in source.processor.encoders else set()
    for folder in loras.values():  # an adapter is loaded whole, even if no request can reach some part of it
        encoders |= with_adapted_encoders(source, folder).config.encoders.keys()

    def model_of(name: str, source: Source, adapter: Location | None, is_adapter: bool) -> Model:
        processor = source.processor.changed(settings.max_pixels)
        source = replace(source, processor=processor).with_encoders(encoders)
        return Model.of(name, source, replace(settings, adapter=adapter), is_adapter)

    served = {name: model_of(name, source, settings.adapter, False)}
    adapters = {}
    for lora, folder in loras.items():
        described = checkpoint.describe(settings.model, adapter=folder, revision=settings.revision)
        served[lora] = model_of(lora, described, folder, True)
        adapters[lora] = read_adapter(folder, source.with_encoders(encoders).config)[1]

    def new_worker(config: models.Config) -> Worker:
        """A plan knows each leaf's shape, so adapters of different ranks cannot share one."""
        return MeshWorker(rank.mesh, config, parallel.Schedule()) if rank.mesh else Worker(rank.device)

    worker = new_worker(source.config)
    plan, run = worker.plan, F.Run(settings.backend, matmul=settings.matmul)
    if run.matmul:
        check_fp8_matmuls(source.config, rank.device)
    ckpt = load_model(
        settings.model, settings.adapter, settings.revision, settings.dtype, rank.device, plan, run, encoders
    )
    worker.include_encoders(ckpt.config)
    base, scorers = models.lora.split(ckpt.params)[1], {name: (ckpt.params, worker)}
    for lora, tree in adapters.items():
        placer = new_worker(ckpt.config)
        adapted = models.lora.attach(base, placer.place(tree))
        scorers[lora] = adapted, placer
        adapters[lora] = models.lora.split(placer.plan.local(adapted)[0] if rank.mesh else adapted)[0]
    ckpt, run = on_this_rank(ckpt, plan, run)
    tokens = cache_tokens or _affordable(ckpt, max_batch, drafts, run, rank)
    engine = Engine(ckpt, drafts=drafts, max_batch=max_batch, cache_tokens=tokens, run=run, adapters=adapters)
    return Catalog(engine, ckpt.config, served, drafts, scorers, images)


def _affordable(ckpt: Checkpoint, max_batch: int, drafts: int, run: F.Run, rank: Rank) -> int | str:
    if rank.mesh is None:
        return "auto"
    sizes = cache_sizes(ckpt, max_batch, drafts, None, True, run)
    tokens = affordable_tokens(ckpt.config, ckpt.params, sizes, max_batch, DEFAULT_PREFILL_TOKENS, run)
    return min(rank.mesh.from_all(tokens))
