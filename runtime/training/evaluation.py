"""A model's loss on held-out data."""

import dataclasses
import logging
import math
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import torch

from ... import functional as F
from ... import models
from ...functional.core.tree import Tree
from ..checkpoint import Checkpoint, Source, load
from ..checkpoint.loading import fp8_serves, with_encoders
from ..checkpoint.peft_reading import read_adapter
from ..data import GivenRecords, prefetch
from ..objectives.datasets import Data
from ..objectives.language_model import LanguageModel
from ..objectives.live_model import LiveModel
from ..objectives.protocol import Objective, bound, read_or_refuse
from ..settings import RULES, SCORING, Settings
from ..system import launch
from ..system.devices import choose_dtype
from ..system.terminal import logging_to_stderr
from . import given_model
from .defaults import check_heads, open_model, row_length, with_given_inputs, with_needed_encoders
from .given import Given
from .readings import without_clashes
from .trainable import cast
from .worker import LossFunction, Worker, open_worker

log = logging.getLogger("deltafold")


def evaluate(
    settings: Settings,
    *,
    model: models.Config | Checkpoint | None = None,
    data: Iterable[Mapping[str, Any]] | None = None,
) -> dict[str, Any]:
    """`deltafold eval`: the mean cross-entropy as `loss`, its `perplexity`, and the `tokens` and `records` scored.

    `model` and `data` take the place of those settings, as in `train`.
    """
    given = Given(model=model, data=None if data is None else GivenRecords(data))
    given.check(settings)
    if settings.data is None and data is None:
        raise F.InputError("there is nothing to evaluate on. Give --data FILE, or in Python `data`.")
    if named := settings.given(*(name for name in RULES if name not in SCORING)):
        raise F.InputError(f"{named[0]} is an option of training, not of evaluation. Leave it out.")
    source = None if model is None else given_model.source_of(model, settings.seed)
    if launch.must_start(settings.nproc, settings.mesh, settings.device):
        given = dataclasses.replace(given, model=given_model.on_host(model))
        return launch.spawn(settings.nproc, _evaluate_on_rank, settings, given, source)
    return _evaluate_on_rank(settings, given, source)


def _evaluate_on_rank(settings: Settings, given: Given, source: Source | None) -> dict[str, Any]:
    with logging_to_stderr(), open_worker(settings, None if source is None else source.config) as worker:
        source = open_model(settings) if source is None else with_given_inputs(source, settings)
        length = row_length(settings, source.config)
        settings = dataclasses.replace(
            settings, seq_len=length, batch=settings.batch or 1, mtp_depth=settings.mtp_depth or 0
        )
        check_heads(settings, source.config, adapts=False)
        objective = bound(LanguageModel(), settings, source, given.data)
        data: Any = objective.for_rank(objective.read(objective.data), rank=worker.data_rank, ranks=worker.data_ranks)
        log.info("data: %s", data.describe())
        source = with_needed_encoders(source, settings, objective.encoders(data))
        objective, encoders = bound(objective, settings, source, given.data), list(source.config.encoders)
        worker.include_encoders(source.config)
        dtype = choose_dtype(settings.dtype, worker.device)
        if given.model is None:
            where = worker.device, settings.adapter, worker.plan, settings.seed
            params = load(settings.model, dtype, *where, revision=settings.revision, encoders=encoders).params
        else:
            params = _given_params(given.model, source.config, settings, dtype, worker)
        worker.host_barrier()
        model = LiveModel(0, source, objective.settings, lambda: params, worker.plan)
        scores = mean_metrics(objective.held_out_loss, params, data, objective, worker, model)
    if not math.isfinite(scores["loss"]):
        raise FloatingPointError(f"the loss is {scores['loss']} in {dtype}. Try --dtype float32, or check the weights.")
    counts = {"tokens": data.counts.targets, "records": data.counts.records}
    return {**scores, "perplexity": math.exp(min(scores["loss"], 700)), **counts}


def _given_params(
    model: models.Config | Checkpoint, config: models.Config, settings: Settings, dtype: torch.dtype, worker: Worker
) -> Tree:
    """This rank's part of the parameters, as `load` would give them from files."""
    if isinstance(model, Checkpoint):
        whole = with_encoders(model, config.encoders).params
    else:
        whole = models.init(config, seed=settings.seed)
    if settings.adapter:
        whole = models.lora.attach(whole, read_adapter(settings.adapter, config)[1])
    adapter, base = models.lora.split(whole)
    quantized = dtype == models.fp8.DTYPE and fp8_serves(worker.device)
    dtype = torch.bfloat16 if dtype == models.fp8.DTYPE else dtype
    base = models.fp8.quantize_as_loading_does(config, base) if quantized else models.fp8.expand(base, dtype)
    return models.lora.attach(cast(worker.place(base), config, dtype), worker.place(adapter))


def mean_metrics(
    loss: LossFunction, params: Tree, data: Data, objective: Objective, worker: Worker, model: LiveModel
) -> dict[str, Any]:
    """`loss` and its metrics over all of `data`, with `--batch` rows at a time on each rank.

    A metric that only some batches have is the mean over those.
    """
    run = F.Run(objective.settings.backend)
    sums: dict[str, Any] = {}
    weights: dict[str, float] = {}
    with closing(prefetch(data.in_order(objective.settings.batch * worker.data_ranks))) as batches:
        while (unprepared := read_or_refuse(partial(next, batches, None), worker.mesh)) is not None:
            batch = objective.prepare(unprepared, model)
            local = [part.to(worker.device) for part in worker.share(objective.split(batch, worker.data_ranks))]
            value, metrics = worker.value(loss, params, local, run)
            weight = objective.weight(batch)
            for name, metric in {"loss": value, **without_clashes(metrics)}.items():
                if name != "expert_load":
                    sums[name] = sums.get(name, 0) + weight * metric.float()
                    weights[name] = weights.get(name, 0) + weight
    return {name: (value / weights[name]).tolist() for name, value in sums.items()}
