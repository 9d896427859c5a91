"""A model's loss on held-out data."""

import dataclasses
import logging
import math
from contextlib import closing
from typing import Any

from ... import functional as F
from ...functional.core.tree import Tree
from ..checkpoint import load
from ..data import prefetch
from ..objectives.language_model import LanguageModel
from ..objectives.protocol import Data, Objective
from ..settings import RULES, SCORING, Settings
from ..system.devices import choose_dtype
from ..system.launch import starting_ranks
from ..system.terminal import logging_to_stderr
from .defaults import check_heads, open_model, row_length
from .worker import LossFunction, Worker, open_worker

log = logging.getLogger("deltafold")


@starting_ranks
def evaluate(settings: Settings) -> dict[str, Any]:
    """`deltafold eval`: the mean cross-entropy as `loss`, its `perplexity`, and the `tokens` and `records` scored."""
    if settings.data is None:
        raise F.InputError("there is nothing to evaluate on. Give --data FILE.")
    if given := settings.given(*(name for name in RULES if name not in SCORING)):
        raise F.InputError(f"{given[0]} is an option of training, not of evaluation. Leave it out.")
    with logging_to_stderr(), open_worker(settings) as worker:
        source = open_model(settings)
        length = row_length(settings, source.config)
        settings = dataclasses.replace(settings, seq_len=length, mtp_depth=settings.mtp_depth or 0)
        check_heads(settings, source.config, adapts=False)
        objective = LanguageModel(settings, source)
        data = objective.read(settings.data)
        log.info("data: %s", data.describe())
        dtype = choose_dtype(settings.dtype, worker.device)
        model = load(settings.model, dtype, worker.device, settings.adapter, worker.plan, settings.seed)
        rows, run = settings.batch or 1, F.Run(settings.backend)
        scores = mean_metrics(objective.held_out_loss, model.params, data, rows, objective, worker, run)
    if not math.isfinite(scores["loss"]):
        raise FloatingPointError(f"the loss is {scores['loss']} in {dtype}. Try --dtype float32, or check the weights.")
    counts = {"tokens": data.counts.targets, "records": data.counts.records}
    return {**scores, "perplexity": math.exp(min(scores["loss"], 700)), **counts}


def mean_metrics(
    loss: LossFunction, params: Tree, data: Data, rows: int, objective: Objective, worker: Worker, run: F.Run
) -> dict[str, Any]:
    """`loss` and its metrics over all of `data`, with `rows` at a time on each rank."""
    sums: dict[str, Any] = {}
    total = 0.0
    with closing(prefetch(data.in_order(rows * worker.data_ranks))) as batches:
        for batch in batches:
            own = [part.to(worker.device) for part in worker.own(objective.split(batch, worker.data_ranks))]
            value, metrics = worker.value(loss, params, own, run)
            weight = objective.weight(batch)
            total += weight
            for name, metric in {"loss": value, **metrics}.items():
                if name != "expert_load":
                    sums[name] = sums.get(name, 0) + weight * metric.float()
    return {name: (value / total).tolist() for name, value in sums.items()}
