"""Setting up a run: its ranks, its folder, its model and its data."""

import dataclasses
import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ... import functional as F
from ... import models
from ...models.families.composed import register_copies
from ..checkpoint import Checkpoint, Source
from ..checkpoint.loading import with_encoders
from ..checkpoint.peft_reading import fetch_adapter
from ..checkpoint.source import fingerprint
from ..checkpoint.trained import folder_fingerprint
from ..data import GivenRecords
from ..data.dataset import plural
from ..objectives.datasets import Data
from ..objectives.protocol import Objective
from ..settings import Resolved, Settings
from ..system import launch
from ..system.devices import OutOfMemory, device_name, is_out_of_memory, reset_peak_memory
from ..system.terminal import expendable_output, logging_to_stderr
from . import given_model
from .defaults import open_model, with_defaults, with_needed_encoders, with_steps
from .given import Given, Trainable, describe_objective, describe_optimizer, name_of
from .loop import Loop, Result
from .optimizer import given_optimizer, rate_schedule, warmup_steps
from .resuming import check_same_run, resumed_in_python, schedule_start
from .run_folder import RunFolder, earlier_run, resume_step
from .run_record import RunRecord
from .train_step import Stepper
from .trainable import adapter_spec, trained_leaves
from .worker import Worker, check_mesh, open_worker

log = logging.getLogger("deltafold")

_FEW_STEPS = 10


def train(
    settings: Settings,
    loss: Callable[..., Any] | None = None,
    on_step: Callable[..., bool | None] | None = None,
    *,
    model: models.Config | Checkpoint | None = None,
    optimizer: Callable[[Any], F.Optimizer] | None = None,
    trainable: Trainable | None = None,
    data: Iterable[Mapping[str, Any]] | None = None,
    objective: Objective | type[Objective] | None = None,
) -> Result:
    """`deltafold train`. With `settings.nproc`, the arguments are sent to new ranks, as by `runtime.spawn`.

    Args:
        settings: the command's options.
        loss: `loss(config, params, batch, *, options, run)` replaces the objective's. It is shaped like `models.loss`.
        on_step: `on_step(metrics)` gets each line of `metrics.jsonl`, and `on_step(metrics, model)` also the model
            after that step. Returning True saves a checkpoint and stops.
        model: a config, which gets random weights, or a checkpoint, which is left as it was. It replaces
            `settings.model`.
        optimizer: makes the optimizer from the learning-rate schedule, as `lambda rate: F.adamw(rate)` does.
            Clipping and precision are added to it.
        trainable: `trainable(path, leaf)` says which leaves train. The rest get no gradient, state or decay.
        data: records in any shape that a file may hold, in place of `settings.data`.
        objective: what is learned, in place of `settings.objective`.

    Returns:
        The run's folder `out`, the result's `folder`, `best`, the last `metrics` and the filled-in `settings`.
    """
    given = Given(loss, on_step, model, optimizer, trainable, None if data is None else GivenRecords(data), objective)
    given.check(settings)
    settings = resumed_in_python(settings, given)
    if settings.tensorboard and find_spec("tensorboard") is None:
        raise F.InputError("--tensorboard needs the extra: pip install 'deltafold[tensorboard]'")
    config = None
    if model is not None:
        source = given_model.source_of(model, settings.seed)
        given_model.check_savable(source)
        config = source.config
    if not launch.must_start(settings.nproc, settings.mesh, settings.device):
        return _train_on_rank(settings, given, config)
    check_mesh(config or open_model(settings, weights=False).config, settings)
    given = dataclasses.replace(given, model=given_model.on_host(model))
    return launch.spawn(settings.nproc, _train_on_new_rank, settings, given, config)


def _train_on_new_rank(settings: Settings, given: Given, config: models.Config | None) -> Result:
    if config is not None:  # a rank imports the script again, but not the part under its `__main__` guard
        register_copies(config)
    return _train_on_rank(settings, given, config)


def _train_on_rank(settings: Settings, given: Given, config: models.Config | None) -> Result:
    with logging_to_stderr(), expendable_output(), open_worker(settings, config) as worker, ExitStack() as stack:
        folder = None

        def claim_folder() -> tuple[Settings, RunRecord | None]:
            nonlocal folder
            name = str(settings.model) if given.model is None else "model"
            folder = stack.enter_context(closing(RunFolder(Path(settings.out) if settings.out else None, name)))
            earlier = earlier_run(folder.path, settings.resume)
            claimed = dataclasses.replace(settings, out=folder.path)
            if given.model is not None:
                stack.callback(given_model.discard_unless_begun, folder.path)
                claimed = given_model.stored(given.model, claimed, folder.path, is_new=earlier is None)
            return claimed, earlier

        settings, earlier = worker.on_writer(claim_folder)
        out = Path(str(settings.out))
        done = resume_step(out, worker.mesh) if earlier else 0
        source = open_model(settings)
        resolved = with_defaults(settings, source, worker.device, given)
        objective = given.objective_for(resolved, source)
        data, held_out = _read_data(objective, worker)
        needed = {name for part in (data, held_out) if part is not None for name in objective.encoders(part)}
        source = with_needed_encoders(source, resolved, needed)
        worker.include_encoders(source.config)
        record = _describe_run(resolved, source, given, worker, objective, data, held_out)
        if earlier is not None:
            start = schedule_start(earlier, record.settings.steps, settings.extend, done)
            check_same_run(earlier, record, out)
            contents = record.contents | {"given_model": earlier.contents.get("given_model")}  # it may be left out
            record = dataclasses.replace(record, contents=contents, extended_after=start)
        warmup_steps(record.settings, record.extended_after)  # a refusal should come before the weights are read

        with _advice_on_memory(record.settings, "vision" in needed):
            reset_peak_memory(worker.device)
            stepper = Stepper(
                _with_given_weights(source, given), record.settings, given.loss, worker, given, record.extended_after
            )
            stepper.objective.begin(stepper.model(), data, held_out)
            loop = Loop(stepper, record, given, folder, data, held_out)
            if done:
                loop.restore(done)
            worker.host_barrier()
            _announce(stepper, record, data)
            return loop.run()


def _with_given_weights(source: Source, given: Given) -> Source | Checkpoint:
    """A checkpoint's frozen leaves are shared, instead of being read from their files once more."""
    if not isinstance(given.model, Checkpoint):
        return source
    base = Checkpoint(given.model.config, models.lora.split(given.model.params)[1], source.tokenizer, source)
    return Checkpoint(source.config, with_encoders(base, source.config.encoders).params, source.tokenizer, source)


def _read_data(objective: Objective, worker: Worker) -> tuple[Data, Data | None]:
    data, held_out = objective.datasets()
    log.info("data: %s%s", "the built-in sample, " if objective.data is None else "", data.describe())
    if held_out is not None:
        log.info("held out: %s", held_out.describe())
    share = partial(objective.for_rank, rank=worker.data_rank, ranks=worker.data_ranks)
    return share(data), None if held_out is None else share(held_out)


def _describe_run(
    settings: Resolved,
    source: Source,
    given: Given,
    worker: Worker,
    objective: Objective,
    data: Data,
    held_out: Data | None,
) -> RunRecord:
    """All that makes this run the run that it is."""
    rows = settings.batch * settings.accumulate * worker.data_ranks
    steps_per_epoch = data.steps_per_epoch(rows)
    if not (settings.steps or settings.epochs) and steps_per_epoch < _FEW_STEPS:
        log.info("One epoch is only %s. To train for longer, give --epochs.", plural(steps_per_epoch, "step"))
    settings = with_steps(settings, steps_per_epoch)
    if rows > (count := data.steps_per_epoch(1)):
        taken = plural(rows, objective.unit)
        log.warning("A step takes %s, but the data fills only %d. Lower --batch or --accumulate.", taken, count)
    if settings.seq_len > source.config.max_positions:
        log.warning("--seq-len %d is beyond the model's %d positions", settings.seq_len, source.config.max_positions)
    if settings.final_lr > settings.lr:
        log.warning("--final-lr %g is above --lr %g, so the rate rises to it.", settings.final_lr, settings.lr)
    contents = {
        "model": fingerprint(source, worker.mesh),
        "revision": source.revision,
        "adapter": folder_fingerprint(fetch_adapter(settings.adapter), worker.mesh) if settings.adapter else None,
        "data": data.fingerprint,
        "eval_data": None if held_out is None else held_out.fingerprint,
        "loss": None if given.loss is None else name_of(given.loss),
        "objective": describe_objective(objective),
        "given_data": None if given.data is None else "records",
        "given_model": None if given.model is None else type(given.model).__name__,
        **objective.fingerprints(),
    }
    if optimizer := given_optimizer(given, rate_schedule(settings)):
        contents["optimizer"] = describe_optimizer(optimizer)
    if given.trainable is not None:
        paths = trained_leaves(source.config, settings, adapter_spec(source.config, settings), given.trainable)
        digest = hashlib.sha256(" ".join(sorted(paths)).encode()).hexdigest()
        contents["trainable"] = f"a choice of {plural(len(paths), 'tensor')} ({digest[:8]})"
    return RunRecord(settings, rows, contents)


def _announce(stepper: Stepper, record: RunRecord, data: Data) -> None:
    settings, worker, source = record.settings, stepper.worker, stepper.source
    random = f", a preset with random weights (seed {source.seed})" if source.is_preset else ""
    log.info("model: %s%s", settings.model, random)
    log.info("training: %s", stepper.weights.describe())
    if source.config.encoders and source.is_preset and not settings.train_encoders:
        log.warning("The encoders have random weights, and are frozen. To train them too, add --train-encoders.")
    log.info(
        "device: %s (%s)%s, %s operators, %s, %s precision",
        *(worker.device, device_name(worker.device), f" x {worker.ranks} ranks" if worker.ranks > 1 else ""),
        *(stepper.backend, settings.dtype, settings.precision),
    )
    epochs = f"{settings.steps / data.steps_per_epoch(record.rows):.3g}"
    log.info(
        "plan: %s of %s, %s, peak rate %g; results in %s",
        *(plural(settings.steps, "step"), plural(record.rows, stepper.objective.unit)),
        *("1 epoch" if epochs == "1" else f"{epochs} epochs", settings.lr, settings.out),
    )
    if start := record.extended_after:
        fall = "" if settings.schedule == "constant" else f" down to {settings.final_lr:g}"
        log.info(
            "extended: steps %d to %d have a schedule of their own: %s of warm-up to %g, then %s%s",
            *(start + 1, settings.steps, plural(warmup_steps(settings, start), "step")),
            *(settings.lr, settings.schedule, fall),
        )


@contextmanager
def _advice_on_memory(settings: Resolved, has_images: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        adapts = settings.lora_rank or settings.adapter
        remedies = {
            f"--batch 1 --accumulate {settings.batch * settings.accumulate}, which is the same run": settings.batch > 1,
            "--remat, which recomputes each layer instead of keeping its activations": not settings.remat,
            "a lower --max-pixels": has_images,
            f"a lower --max-new-tokens than {settings.max_new_tokens}": settings.max_new_tokens,
            f"a smaller --group than {settings.group}": (settings.group or 0) > 2,
            f"a lower --max-batch than {settings.max_batch}, to sample fewer answers at once": settings.max_batch,
            "--sampler-cache release": settings.sampler_cache == "keep",
            f"a shorter --seq-len than {settings.seq_len}": True,
            "--dtype bfloat16": settings.dtype == "float32",
            "--precision lean, for 8 bytes a parameter instead of 16": settings.precision == "mixed" and not adapts,
            "--lora-rank 16, which trains a small adapter": not (adapts or settings.mtp_only),
            "--dtype float8, for the frozen weights": (adapts or settings.mtp_only) and settings.dtype != "float8",
            "--mtp-depth 0": settings.mtp_depth and not settings.mtp_only,
            "--nproc N, to shard the run over more devices": True,
        }
        raise OutOfMemory.advising(error, [remedy for remedy, helps in remedies.items() if helps]) from error
