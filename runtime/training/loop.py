"""The loop of a run: step, evaluate, log, save, and stop without losing anything."""

import logging
import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from ... import functional as F
from ...functional.optim.combinators import averages_in
from ..checkpoint.source import origin
from ..checkpoint.state import load_state, save_state
from ..data import prefetch
from ..objectives.datasets import Data
from ..objectives.protocol import StepRefused, read_or_refuse
from ..settings import Settings
from ..system.checksums import require_version_and_checksum, with_checksum
from ..system.devices import peak_memory
from ..system.files import json_text, read_json, write_files
from ..system.signals import StopRequest, deferred_signals, exit_for
from .given import Given
from .readings import Reading
from .resuming import resume_command
from .run_folder import BEST, checkpoint_path
from .run_record import RECORD, RunRecord, portable_name
from .step_log import showing_steps
from .train_step import Stepper
from .trainable import write_result

log = logging.getLogger("deltafold")

_BEST_RECORD = "best.json"
_BEST_FORMAT, _BEST_VERSION = "deltafold-best", 1
# Why a run stops. Ranks agree on the largest, so a signal, which adds its number, wins over a callback.
_BY_CALLBACK = 1
_BY_SIGNAL = 128


@dataclass(frozen=True)
class Result:
    out: Path
    folder: Path  # `model` or `adapter` in `out`; the last checkpoint if `on_step` stopped the run
    metrics: dict[str, Any]  # the last step's, with `initial_eval_loss` if there is held-out data
    settings: Settings  # with every default filled in
    best: Path | None = None  # the model or adapter of the best evaluation


def _is_true(answer: Any) -> bool:
    """True of Python, NumPy or torch. A callback may end in a call such as `file.write`, whose count is no request."""
    is_boxed = isinstance(answer, np.generic | np.ndarray | Tensor) and math.prod(answer.shape) == 1
    return (answer.item() if is_boxed else answer) is True


class Loop:
    """All ranks run it together. `folder` is the `RunFolder` on the rank that writes, and None on the others."""

    def __init__(
        self, stepper: Stepper, record: RunRecord, given: Given, folder: Any, data: Data, held_out: Data | None
    ) -> None:
        self.stepper = stepper
        self.worker = stepper.worker
        self.record = record
        self.settings = record.settings
        self.given = given
        self.out = Path(str(self.settings.out))
        self.folder = folder
        self.data = data
        self.held_out = held_out
        self.steps_per_epoch = data.steps_per_epoch(record.rows)
        heads = len(stepper.weights.config.mtp_blocks)
        self.origin = origin(portable_name(str(self.settings.model)), stepper.source, heads, self.worker.mesh)
        self.saved = 0
        self.asked_to_stop = False
        self.callback_error: Exception | None = None
        self.initial_eval_loss: float | None = None
        self.best: dict[str, Any] | None = None
        self.last: dict[str, Any] = {}

    def restore(self, step: int) -> None:
        path = checkpoint_path(self.out, step)
        try:
            state = load_state(path, self._state(), self.worker.plan)
        except F.InputError as error:
            if self.given.optimizer is None:
                raise
            raise F.InputError(f"{error}. Is `optimizer` the one that the run began with?") from None
        if (stored := state["progress"]["step"]) != step:
            raise F.InputError(f"{path} holds step {stored}, not step {step}. Rename it to step-{stored}.")
        self.stepper.state = state["optimizer"]  # its tensors were filled in place, but it may hold numbers too
        self.stepper.done = self.saved = step
        self.initial_eval_loss = state["progress"]["initial_eval_loss"]
        self.last = self.worker.on_writer(lambda: [{}, *self.folder.rows(step)][-1])
        log.info("resuming after step %d", step)

    def run(self) -> Result:
        self.best = self.worker.on_writer(self._read_best)
        self.worker.on_writer(lambda: self.folder.begin(self.record, self.stepper.done))
        if self.held_out is not None and not self.stepper.done:
            self.initial_eval_loss = self.stepper.evaluate(self.held_out)["loss"]
            log.info("held-out loss before training: %.4f", self.initial_eval_loss)
        with deferred_signals() as request:  # also while the result is written, which a signal lets finish
            stop = self._take_steps(request)
            metrics = self.last | ({} if self.held_out is None else {"initial_eval_loss": self.initial_eval_loss})
            folder = checkpoint_path(self.out, self.saved) if stop else self._write_results(metrics)
        if stop:
            how = "the same call and resume=True" if self.given.defines_run else resume_command(self.out, self.settings)
            log.info("stopped after step %d. Continue with: %s", self.saved, how)
        if self.callback_error:
            raise self.callback_error
        if stop > _BY_SIGNAL:
            exit_for(stop - _BY_SIGNAL)
        return Result(self.out, folder, metrics, self.settings, self.out / BEST if self.best else None)

    def _take_steps(self, request: StopRequest) -> int:
        """Returns why the remaining steps were cut short, or 0."""
        stepper, settings, rows = self.stepper, self.settings, self.record.rows
        remaining = range(stepper.done, settings.steps)
        batches = prefetch(self.data.batch(step, rows=rows, seed=settings.seed) for step in remaining)
        unread: Reading | None = None
        with closing(batches), showing_steps(stepper.done, settings.steps, settings.log_every) as show:
            for _ in remaining:
                try:
                    reading = stepper.step(read_or_refuse(partial(next, batches), self.worker.mesh))
                except StepRefused as error:
                    self._save_and_refuse(error, self._checked(unread) if unread else None, show)
                if unread is not None:
                    self._report(self._checked(unread), show)
                if self._can_read_late() and not self._reason_to_stop(request):
                    unread = reading
                    continue
                unread = None
                stop = self._finish_step(reading, request, show)
                if stop > _BY_SIGNAL or (stop and stepper.done < settings.steps):
                    return stop
        return 0

    def _can_read_late(self) -> bool:
        """Whether the next step may be queued before this one's metrics are read, because nothing needs its weights."""
        needs_weights = self._evaluates() or self._saves() or self.given.shows_model
        return self.worker.reads_late and self.stepper.done < self.settings.steps and not needs_weights

    def _finish_step(self, reading: Reading, request: StopRequest, show: Callable[[dict[str, Any]], None]) -> int:
        metrics = self._checked(reading)
        if self.held_out is not None and self._evaluates():
            try:
                metrics |= {f"eval_{name}": value for name, value in self.stepper.evaluate(self.held_out).items()}
            except StepRefused as error:
                self._save_and_refuse(error, metrics, show)
            self._keep_if_best(metrics["eval_loss"])
        self._report(metrics, show)
        stop = self._reason_to_stop(request)
        if stop or self._saves():
            self._save()
        if self._evaluates() or self._saves() or self.given.shows_model:
            self.stepper.pause()
        return stop

    def _save_and_refuse(
        self, error: StepRefused, unreported: dict[str, Any] | None, show: Callable[[dict[str, Any]], None]
    ) -> NoReturn:
        if unreported:
            self._report(unreported, show)
        if self.stepper.done > self.saved:
            self._save()
        kept = f" The run is saved in {checkpoint_path(self.out, self.saved)}, for --resume." if self.saved else ""
        raise F.InputError(f"{str(error).rstrip('.')}.{kept}") from error.__cause__

    def _reason_to_stop(self, request: StopRequest) -> int:
        if request.number:
            return self.worker.agree(_BY_SIGNAL + request.number)
        return self.worker.agree(_BY_CALLBACK if self.asked_to_stop else 0)

    def _evaluates(self) -> bool:
        return self.held_out is not None and self._is_due(self.settings.eval_every)

    def _saves(self) -> bool:
        return bool(self.settings.save_every) and self._is_due(self.settings.save_every)

    def _is_due(self, every: int | None) -> bool:
        step = self.stepper.done
        return step == self.settings.steps or bool(every and step % every == 0)

    def _checked(self, reading: Reading) -> dict[str, Any]:
        metrics = reading.wait()
        if metrics.pop("skipped"):
            self._diverged(
                f"step {reading.step} has the loss {metrics['loss']:.4g} and the gradient norm "
                f"{metrics['grad_norm']:.4g}, so its update was not applied"
            )
        metrics["epoch"] = reading.step / self.steps_per_epoch
        metrics["memory_gib"] = peak_memory(self.worker.device) / 2**30
        if reading.step == 1 and self.initial_eval_loss is not None:
            metrics["initial_eval_loss"] = self.initial_eval_loss
        return metrics

    def _report(self, metrics: dict[str, Any], show: Callable[[dict[str, Any]], None]) -> None:
        self.last = metrics
        if self.worker.writes:
            self.folder.log(metrics)
            show(metrics)
        if self.given.on_step is None or self.callback_error:
            return
        model = [self.stepper.model()] if self.given.shows_model else []
        try:
            self.asked_to_stop |= _is_true(self.given.on_step(dict(metrics), *model))
        except Exception as error:
            if model and self.worker.ranks > 1:  # the other ranks may be waiting for this one inside the callback
                raise
            self.asked_to_stop, self.callback_error = True, error  # it is raised once the run is saved

    def _state(self) -> dict[str, Any]:
        """The step is the schedule's position, the data's position and dropout's key, all in one."""
        progress = {"step": self.stepper.done, "initial_eval_loss": self.initial_eval_loss}
        return {"params": self.stepper.weights.trainable, "optimizer": self.stepper.state, "progress": progress}

    def _save(self) -> None:
        stepper = self.stepper

        def beside(folder: Path) -> None:
            if self.worker.writes:
                (folder / RECORD).write_text(self.record.to_json(), encoding="utf-8")
                stepper.objective.annotate(self.data, folder)
            if stepper.weights.is_adapter:  # small, and it lets PEFT open the checkpoint too
                write_result(folder, stepper.source, stepper.weights, self.worker)
            elif self.worker.writes:
                stepper.source.processor.save(folder, stepper.source.folder)

        self._require_finite_weights()
        self.worker.on_writer(lambda: self.folder.flush())
        state = {**self._state(), "origin": self.origin}
        save_state(checkpoint_path(self.out, stepper.done), state, self.worker.plan, beside=beside)
        self.saved = stepper.done
        self.worker.on_writer(lambda: self.folder.prune(self.saved, self.settings.keep))

    def _keep_if_best(self, loss: float) -> None:
        """The record follows the folder. After a crash between the two, the step is taken again, and writes both."""
        if self.worker.agree(int(loss < (self.best["eval_loss"] if self.best else math.inf))):
            self._write_model(BEST)
            self.best = {"step": self.stepper.done, "eval_loss": loss}
            text = json_text(with_checksum({"format": _BEST_FORMAT, "version": _BEST_VERSION, **self.best}))
            self.worker.on_writer(lambda: write_files(self.out, {_BEST_RECORD: text}))

    def _read_best(self) -> dict[str, Any] | None:
        path = self.out / _BEST_RECORD
        if not (path.exists() and (self.out / BEST).exists()):
            return None
        cure = f"Delete it to go on: the next evaluation then replaces {self.out / BEST}."
        try:
            best = read_json(path)
            require_version_and_checksum(best, path, _BEST_VERSION, _BEST_FORMAT, ())
        except F.InputError as error:
            raise F.InputError(f"{str(error).rstrip('.')}. {cure}") from None
        return {name: best[name] for name in ("step", "eval_loss")}

    def _write_model(self, name: str, precise: dict[str, Any] | None = None) -> Path:
        self._require_finite_weights()
        write_result(self.out / name, self.stepper.source, self.stepper.weights, self.worker, precise)
        self.worker.on_writer(lambda: self.stepper.objective.annotate(self.data, self.out / name))
        return self.out / name

    def _write_results(self, metrics: dict[str, Any]) -> Path:
        weights = self.stepper.weights
        result = self._write_model("adapter" if weights.is_adapter else "model")
        self.stepper.objective.finish(weights.frozen, self.out, result if self.worker.writes else None, metrics)
        log.info("saved %s", result)
        if averages := averages_in(self.stepper.state):
            log.info("saved the average of the weights as %s", self._write_model("average", averages))
        last = metrics.get("eval_loss")
        if self.best and last is not None and not last <= self.best["eval_loss"]:
            log.warning(
                "The last step's held-out loss, %.4f, is worse than step %d's, %.4f. That one is in %s.",
                *(last, self.best["step"], self.best["eval_loss"], self.out / BEST),
            )
        if weights.is_adapter and self.stepper.source.is_multimodal:
            log.info(
                "For PEFT, load its base with AutoModelForImageTextToText: on the text-only class it does nothing."
            )
        return result

    def _require_finite_weights(self) -> None:
        if not self.stepper.is_finite():
            self._diverged(f"after step {self.stepper.done} some weights are not finite, so they were not saved")

    def _diverged(self, what: str) -> NoReturn:
        kept = f" {checkpoint_path(self.out, self.saved)} is sound." if self.saved else ""
        raise FloatingPointError(f"{what}.{kept} Try a lower --lr, a longer --warmup or --dtype float32.")
