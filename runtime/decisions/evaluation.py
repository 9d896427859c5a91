"""`decide`, `compare` and `calibrate`. Each checks all its input before it loads weights; one rank writes."""

import hashlib
import logging
import pickle
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ... import functional as F
from ... import models
from ...functional.core.tree import Tree
from ..checkpoint import load
from ..checkpoint.peft_reading import ADAPTER_WEIGHTS
from ..data.files import find_files, open_binary
from ..settings import DECIDING, RULES, Paths, Settings
from ..system.devices import choose_dtype
from ..system.files import json_lines, json_text, require_new, require_writable, write_files, writing
from ..system.launch import starting_ranks
from ..system.progress import progress
from ..system.terminal import logging_to_stderr
from ..training.defaults import open_model, with_needed_encoders
from ..training.worker import Worker, open_worker
from . import readout
from .calibration import fit
from .comparison import comparison
from .model import DecisionModel
from .overlap import FILE as CASES_FILE
from .overlap import TrainingCases
from .questions import Question, encoders_for, read_questions, require_gold, stream_questions, supervised
from .report import render_report

logger = logging.getLogger("deltafold")

_QUESTIONS_IN_MEMORY = 1024


@starting_ranks
def decide(settings: Settings, calibration: str | Path | None = None) -> list[dict[str, Any]]:
    """Each question's answer and probabilities, also written to the file `settings.out` if that is given."""
    out = None if settings.out is None else Path(settings.out)
    with _opened(settings, None if calibration is None else Path(calibration)) as (model, worker):
        if out is not None:
            worker.on_writer(lambda: require_new(out))
        if model.has_stale_temperatures:
            logger.warning("The temperatures were fitted before this training. Refit them with `deltafold calibrate`.")
        answers = list(_answers(model, worker))
        if out is not None:
            worker.on_writer(lambda: write_files(out.parent, {out.name: json_lines(answers)}))
            logger.info("Wrote %d answers to %s.", len(answers), out)
    return answers


def _answers(model: DecisionModel, worker: Worker) -> Iterator[dict[str, Any]]:
    """All questions are checked before the weights are loaded. They then wait in a file, so memory does not grow."""
    stream = stream_questions(model.settings.data or (), allow_repeats=True)
    sizes = []
    encoders: set[str] = set()
    with ExitStack() as stack:
        with writing("the prompts to the temporary folder (TMPDIR)"):
            waiting = stack.enter_context(tempfile.TemporaryFile())  # it has no name, so only this process writes it
            while questions := list(islice(stream, _QUESTIONS_IN_MEMORY)):
                pickle.dump((questions, model.prompts(questions)), waiting)
                sizes.append(len(questions))
                encoders.update(encoders_for(questions))
            waiting.seek(0)
        params = _load(model, worker, encoders)
        with progress("Scoring", sum(sizes), "questions") as advance:
            for _ in sizes:
                questions, prompts = pickle.load(waiting)
                logits = model.logits(params, questions, prompts, worker, advance)
                yield from map(readout.answer, questions, model.readout.probabilities(logits, questions))


@starting_ranks
def compare(settings: Settings, train_data: Paths = ()) -> dict[str, Any]:
    """Base against adapter on gold labels. Returns metrics.json, written beside the predictions and a report."""
    with _opened(settings) as (model, worker):
        if model.adapter is None:
            raise F.InputError("there is nothing to compare the model with. Give --adapter.")
        out = Path(settings.out or worker.on_writer(lambda: time.strftime("runs/compare-%Y%m%d-%H%M%S")))
        worker.on_writer(lambda: require_new(out, is_folder=True))
        questions = read_questions(settings.data or ())
        require_gold(questions)
        overlap = _check_overlap(model, questions, train_data)
        prompts = model.prompts(questions)
        params = _load(model, worker, encoders_for(questions))
        with progress("Scoring with and without the adapter", 2 * len(questions), "prompts") as advance:
            base = model.logits(models.lora.split(params)[1], questions, prompts, worker, advance)
            adapter = model.logits(params, questions, prompts, worker, advance)
        metrics, predictions = comparison(questions, base, adapter)
        metrics |= {
            "overlap": overlap,
            "data_sha256": _sha256(find_files(settings.data or ())),
            "adapter_sha256": _sha256([model.adapter / ADAPTER_WEIGHTS]),
            "arguments": {name: getattr(settings, name) for name in DECIDING} | {"out": str(out)},
        }
        files = {
            "predictions.jsonl": json_lines(predictions),
            "report.html": render_report(metrics, predictions, questions),
            "metrics.json": json_text(metrics),
        }
        worker.on_writer(lambda: write_files(out, files))
        logger.info("Wrote %s to %s.", ", ".join(files), out)
    return metrics


@starting_ranks
def calibrate(settings: Settings, train_data: Paths = ()) -> dict[str, Any]:
    """Refit the temperatures, and write decision_config.json into `settings.out`, by default the adapter's folder."""
    with _opened(settings) as (model, worker):
        if settings.out is None and not (model.adapter and Path(settings.adapter or settings.model).is_dir()):
            raise F.InputError(f"give --out, the folder for the new {readout.FILE}: only a local adapter's is assumed.")
        out = Path(settings.out or model.adapter or "")
        path = out if out.suffix == ".json" else out / readout.FILE
        is_in_use = path.exists() and model.readout_path is not None and path.samefile(model.readout_path)
        worker.on_writer(lambda: require_writable(path.parent) if is_in_use else require_new(path))
        questions = supervised(read_questions(settings.data or ()))
        _check_overlap(model, questions, train_data)
        fitted = fit(model.readout, _logits(model, questions, worker), questions)
        data_sha256 = _sha256(find_files(settings.data or ()))
        text = model.readout.refitted(fitted["temperature_by_type"], data_sha256, model.training_cases.runs)
        worker.on_writer(lambda: write_files(path.parent, {path.name: text}))
        logger.info("Wrote %s.", path)
    return {**fitted, "out": str(path)}


@contextmanager
def _opened(settings: Settings, calibration: Path | None = None) -> Iterator[tuple[DecisionModel, Worker]]:
    if settings.data is None:
        raise F.InputError("there are no questions. Give --data FILE; `deltafold records` makes one from a table.")
    if given := settings.given(*(name for name in RULES if name not in DECIDING)):
        raise F.InputError(f"{given[0]} is an option of training. Leave it out.")
    with logging_to_stderr(), open_worker(settings) as worker:
        yield DecisionModel.of(settings, open_model(settings), calibration), worker


def _load(model: DecisionModel, worker: Worker, encoders: Collection[str]) -> Tree:
    settings = model.settings
    needed = list(with_needed_encoders(model.source, settings, encoders).config.encoders)
    dtype = choose_dtype(settings.dtype, worker.device)
    model_and_adapter = load(
        settings.model,
        dtype,
        worker.device,
        settings.adapter,
        worker.plan,
        settings.seed,
        revision=settings.revision,
        encoders=needed,
    )
    worker.host_barrier()
    return model_and_adapter.params


def _logits(model: DecisionModel, questions: Sequence[Question], worker: Worker) -> np.ndarray:
    prompts = model.prompts(questions)
    params = _load(model, worker, encoders_for(questions))
    with progress("Scoring", len(questions), "questions") as advance:
        return model.logits(params, questions, prompts, worker, advance)


def _check_overlap(model: DecisionModel, questions: Sequence[Question], train_data: Paths) -> dict[str, Any]:
    named = TrainingCases.of(read_questions(train_data, allow_repeats=True) if train_data else [])
    same_evidence = (model.training_cases | named).check(questions)
    unknown = model.adapter is not None and not train_data and not (model.adapter / CASES_FILE).exists()
    if unknown:
        logger.warning("The adapter does not list its training cases. Give --train-data to rule out an overlap.")
    return {"checked": not unknown, "same_evidence": same_evidence}


def _sha256(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with open_binary(path) as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
