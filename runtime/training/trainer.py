"""A whole run: prepare, step, evaluate, save, and stop without losing anything."""

import dataclasses
import logging
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ... import functional as F
from ..checkpoint import Source
from ..checkpoint.peft_reading import read_adapter
from ..checkpoint.source import fingerprint, origin
from ..checkpoint.state import load_state, save_state
from ..checkpoint.trained import folder_fingerprint
from ..data import prefetch
from ..data.dataset import plural
from ..objectives.protocol import Data, objective_class
from ..settings import Settings
from ..system import launch
from ..system.devices import OutOfMemory, device_name, is_out_of_memory, peak_memory, reset_peak_memory
from ..system.signals import StopRequest, deferred_signals, exit_for
from ..system.terminal import expendable_output, logging_to_stderr
from .defaults import open_model, warmup_steps, with_defaults, with_steps
from .readings import Reading
from .run_folder import RunFolder, checkpoint_path, inspect
from .run_record import RECORD, Record, portable_name, recalled
from .step_log import showing_steps
from .train_step import Stepper
from .trainable import is_adapter, write_result
from .worker import Worker, check_mesh, open_worker

log = logging.getLogger("deltafold")

OnStep = Callable[[dict[str, Any]], bool | None]
_ASKED_BY_CALLBACK = 1000  # no signal's number


@dataclass(frozen=True)
class Result:
    out: Path
    folder: Path  # `model` or `adapter` in `out`; the last checkpoint if `on_step` stopped the run
    metrics: dict[str, Any]  # the last step's, with `initial_eval_loss` if there is held-out data
    settings: Settings  # with every default filled in


def train(settings: Settings, loss: Callable[..., Any] | None = None, on_step: OnStep | None = None) -> Result:
    """`deltafold train`.

    `loss(config, params, batch, *, options, run)` replaces the objective's, and is shaped like `models.loss`.
    `on_step(metrics)` gets each line of `metrics.jsonl`; returning True saves a checkpoint and stops.
    With `nproc`, both run on every new rank, so they must be picklable.
    """
    settings = recalled(settings)
    if settings.tensorboard and find_spec("tensorboard") is None:
        raise F.InputError("--tensorboard needs the extra: pip install 'deltafold[tensorboard]'")
    if launch.must_start(settings.nproc, settings.mesh, settings.device):
        check_mesh(open_model(settings, weights=False).config, settings)
        return launch.spawn(settings.nproc, train, settings, loss, on_step)
    with logging_to_stderr(), expendable_output(), open_worker(settings) as worker, ExitStack() as stack:
        folder: list[RunFolder] = []

        def claim() -> tuple[Path, Record | None, int]:
            out = None if settings.out is None else Path(settings.out)
            folder.append(stack.enter_context(closing(RunFolder(out, str(settings.model)))))
            return folder[0].path, *inspect(folder[0].path, settings.resume)

        out, earlier, done = worker.on_writer(claim)
        if earlier is not None and settings.dtype is None:  # the default depends on the device, which may change
            settings = dataclasses.replace(settings, dtype=earlier.settings.dtype)
        source = open_model(settings)
        settings = with_defaults(dataclasses.replace(settings, out=out), source, worker.device)
        record, data, held_out = _read_data(settings, source, worker, loss)
        if earlier is not None:
            earlier.check_continued_by(record, out)
        with _advice_on_memory(record.settings):
            reset_peak_memory(worker.device)
            stepper = Stepper(source, record.settings, loss, worker)
            run = _Run(stepper, source, record, out, folder[0] if folder else None, on_step)
            return run.finish(data, held_out, done)


def _read_data(settings: Settings, source: Source, worker: Worker, loss: object) -> tuple[Record, Data, Data | None]:
    data, held_out = objective_class(settings.objective)(settings, source).datasets()
    log.info("data: %s%s", "the built-in sample, " * (settings.data is None), data.describe())
    if held_out is not None:
        log.info("held out: %s", held_out.describe())
    rows = (settings.batch or 1) * (settings.accumulate or 1) * worker.data_ranks
    settings = with_steps(settings, data.steps_per_epoch(rows))
    warmup_steps(settings)  # a refusal should come before the weights are read
    if rows > (count := data.steps_per_epoch(1)):
        log.warning("A step has room for %d, but the data has only %d: lower --batch or --accumulate.", rows, count)
    if (settings.seq_len or 0) > source.config.max_positions:
        log.warning("--seq-len %d is beyond the model's %d positions", settings.seq_len, source.config.max_positions)
    contents = {
        "model": fingerprint(source),
        "adapter": folder_fingerprint(read_adapter(settings.adapter, source.config)[0]) if settings.adapter else None,
        "data": data.fingerprint,
        "eval_data": None if held_out is None else held_out.fingerprint,
        "loss": None if loss is None else getattr(loss, "__name__", type(loss).__name__),
    }
    return Record(settings, rows, contents), data, held_out


class _Run:
    """The loop, and what it writes. `folder` is None on ranks that write nothing."""

    def __init__(
        self, stepper: Stepper, source: Source, record: Record, out: Path, folder: Any, on_step: OnStep | None
    ) -> None:
        self.stepper, self.source, self.record, self.out, self.folder = stepper, source, record, out, folder
        self.settings, self.worker, self.on_step = record.settings, stepper.worker, on_step
        self.steps = record.settings.steps or 0
        heads, name = len(stepper.weights.config.mtp_blocks), portable_name(str(self.settings.model))
        self.origin = origin(name, source, heads)
        self.saved, self.asked_to_stop = 0, False
        self.initial_eval_loss: float | None = None
        self.last: dict[str, Any] = {}

    def finish(self, data: Data, held_out: Data | None, done: int) -> Result:
        if done:
            self._restore(done)
        self.worker.on_writer(lambda: self.folder.begin(self.record, done))
        self._announce(data)
        if held_out is not None and not done:
            self.initial_eval_loss = self.stepper.evaluate(held_out)["loss"]
            log.info("held-out loss before training: %.4f", self.initial_eval_loss)
        with deferred_signals() as request:  # also while the result is written, which a signal lets finish
            stop = self._loop(data, held_out, request)
            metrics = self.last | ({} if held_out is None else {"initial_eval_loss": self.initial_eval_loss})
            if not stop:
                return Result(self.out, self._write_result(data, metrics), metrics, self.settings)
        options = shlex.quote(str(self.out / "settings.yaml"))
        log.info("stopped after step %d. Continue with: deltafold train %s --resume", self.saved, options)
        if stop != _ASKED_BY_CALLBACK:
            exit_for(stop)
        return Result(self.out, checkpoint_path(self.out, self.saved), metrics, self.settings)

    def _write_result(self, data: Data, metrics: dict[str, Any]) -> Path:
        self._require_finite_weights()
        weights, objective = self.stepper.weights, self.stepper.objective
        result = self.out / ("adapter" if is_adapter(weights) else "model")
        write_result(result, self.source, weights, self.settings, self.worker)
        self.worker.on_writer(lambda: objective.annotate(data, result))
        objective.finish(weights.frozen, self.out, result if self.worker.writes else None, metrics)
        log.info("saved %s", result)
        if is_adapter(weights) and self.source.is_multimodal:
            log.info(
                "For PEFT, load its base with AutoModelForImageTextToText: on the text-only class it does nothing."
            )
        return result

    def _loop(self, data: Data, held_out: Data | None, request: StopRequest) -> int:
        """Take the remaining steps. Returns the signal or request that cut them short, or 0."""
        stepper, settings, rows = self.stepper, self.settings, self.record.rows
        batches = prefetch(data.batch(step, rows=rows, seed=settings.seed) for step in range(stepper.done, self.steps))
        per_epoch = data.steps_per_epoch(rows)
        waiting: Reading | None = None
        with (
            closing(batches),
            showing_steps(stepper.done, self.steps, settings.log_every) as show,
        ):
            for batch in batches:
                reading, step = stepper.step(batch), stepper.done
                if waiting is not None:
                    self._report(self._checked(waiting, per_epoch), show)
                stop = self.worker.agree(request.number or _ASKED_BY_CALLBACK * self.asked_to_stop)
                evaluates = held_out is not None and self._is_due(step, settings.eval_every)
                saves = bool(settings.save_every) and self._is_due(step, settings.save_every)
                waiting = reading
                if stop or evaluates or saves or step == self.steps or not self.worker.reads_late:
                    metrics, waiting = self._checked(reading, per_epoch), None
                    if evaluates and held_out is not None:
                        metrics |= {f"eval_{name}": value for name, value in stepper.evaluate(held_out).items()}
                    self._report(metrics, show)
                    stop = self.worker.agree(request.number or _ASKED_BY_CALLBACK * self.asked_to_stop)
                    if stop or saves:
                        self._save(step, data)
                    if evaluates or saves:
                        stepper.pause()
                if stop and (step < self.steps or stop != _ASKED_BY_CALLBACK):
                    return stop
        return 0

    def _is_due(self, step: int, every: int | None) -> bool:
        return step == self.steps or bool(every and step % every == 0)

    def _checked(self, reading: Reading, steps_per_epoch: int) -> dict[str, Any]:
        metrics = reading.wait()
        if metrics.pop("skipped"):
            self._diverged(
                f"step {reading.step} has the loss {metrics['loss']:.4g} and the gradient norm "
                f"{metrics['grad_norm']:.4g}, so its update was not applied"
            )
        metrics |= {"epoch": reading.step / steps_per_epoch, "memory_gib": peak_memory(self.worker.device) / 2**30}
        if reading.step == 1 and self.initial_eval_loss is not None:
            metrics["initial_eval_loss"] = self.initial_eval_loss
        return metrics

    def _report(self, metrics: dict[str, Any], show: Callable[[dict[str, Any]], None]) -> None:
        self.last = metrics
        if self.worker.writes:
            self.folder.log(metrics)
            show(metrics)
        if self.on_step is not None and self.on_step(dict(metrics)) is True:
            self.asked_to_stop = True

    def _state(self) -> dict[str, Any]:
        """The step is the schedule's position, the data's position and dropout's key, all in one."""
        progress = {"step": self.stepper.done, "initial_eval_loss": self.initial_eval_loss}
        return {"params": self.stepper.weights.trainable, "optimizer": self.stepper.state, "progress": progress}

    def _save(self, step: int, data: Data) -> None:
        def beside(folder: Path) -> None:
            if self.worker.writes:
                (folder / RECORD).write_text(self.record.to_json(), encoding="utf-8")
                self.stepper.objective.annotate(data, folder)
            if is_adapter(self.stepper.weights):  # small, and it lets PEFT open the checkpoint too
                write_result(folder, self.source, self.stepper.weights, self.settings, self.worker)

        self._require_finite_weights()
        self.worker.on_writer(lambda: self.folder.flush())
        state = {**self._state(), "origin": self.origin}
        save_state(checkpoint_path(self.out, step), state, self.worker.plan, beside=beside)
        self.saved = step
        self.worker.on_writer(lambda: self.folder.prune(step, self.settings.keep))

    def _restore(self, step: int) -> None:
        progress = load_state(checkpoint_path(self.out, step), self._state(), self.worker.plan)["progress"]
        if progress["step"] != step:
            raise F.InputError(f"{checkpoint_path(self.out, step)} holds step {progress['step']}. Rename it back.")
        self.stepper.done, self.saved, self.initial_eval_loss = step, step, progress["initial_eval_loss"]
        self.last = self.worker.on_writer(lambda: [{}, *self.folder.rows(step)][-1])
        log.info("resuming after step %d", step)

    def _require_finite_weights(self) -> None:
        if not self.stepper.is_finite():
            self._diverged(f"after step {self.stepper.done} some weights are not finite, so they were not saved")

    def _diverged(self, what: str) -> None:
        kept = f" {checkpoint_path(self.out, self.saved)} is sound." if self.saved else ""
        raise FloatingPointError(f"{what}.{kept} Try a lower --lr, a longer --warmup or --dtype float32.")

    def _announce(self, data: Data) -> None:
        settings, worker, stepper = self.settings, self.worker, self.stepper
        random = f", a preset with random weights (seed {self.source.seed})" * self.source.is_preset
        log.info("model: %s%s", settings.model, random)
        log.info("training: %s", stepper.weights.describe())
        log.info(
            "device: %s (%s)%s, %s operators, %s, %s precision",
            *(worker.device, device_name(worker.device), f" x {worker.ranks} ranks" * (worker.ranks > 1)),
            *(stepper.backend, settings.dtype, settings.precision),
        )
        log.info(
            "plan: %s of %s, %.3g epochs, peak rate %g; results in %s",
            *(plural(self.steps, "step"), plural(self.record.rows, stepper.objective.unit)),
            *(self.steps / data.steps_per_epoch(self.record.rows), settings.lr, self.out),
        )


@contextmanager
def _advice_on_memory(settings: Settings) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        adapts, batch = settings.lora_rank or settings.adapter, settings.batch or 1
        remedies = {
            f"--batch 1 --accumulate {batch * (settings.accumulate or 1)}, which is the same run": batch > 1,
            "--remat, which recomputes each layer instead of keeping its activations": not settings.remat,
            f"a shorter --seq-len than {settings.seq_len}": True,
            "--dtype bfloat16": settings.dtype == "float32",
            "--precision lean, for 8 bytes a parameter instead of 16": settings.precision == "mixed" and not adapts,
            "--lora-rank 16, which trains a small adapter": not (adapts or settings.mtp_only),
            "--dtype float8, for the frozen weights": (adapts or settings.mtp_only) and settings.dtype != "float8",
            "--mtp-depth 0": settings.mtp_depth and not settings.mtp_only,
            "--nproc N, to shard the run over more devices": True,
        }
        raise OutOfMemory.advising(error, [remedy for remedy, helps in remedies.items() if helps]) from error
