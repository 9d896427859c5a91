"""The trainer's step, apart from its files: host batches in, metrics out, and the host never waits for the device."""

import dataclasses
import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from ... import functional as F
from ... import models
from ...functional.core.dispatch import implementations, resolve
from ...functional.core.numerics import fold
from ...functional.core.tree import Tree
from ..checkpoint import Checkpoint, Source
from ..objectives.datasets import Data
from ..objectives.language_model import LOSS_OPTIONS, loss_options
from ..objectives.live_model import LiveModel
from ..objectives.protocol import Loss, Replayable, read_or_refuse
from ..settings import Resolved, Settings
from ..system.devices import choose_device, peak_flops
from .defaults import with_defaults
from .evaluation import mean_metrics
from .flops import Cost, tower_flops
from .given import Given
from .optimizer import make_optimizer, rate_schedule
from .readings import Moment, Reading, without_clashes
from .replay import ReplayedStep, should_replay, training_step, with_media_encoded
from .trainable import load_weights
from .worker import LossFunction, Worker, config_with_heads


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A step's short-lived objects would set off a scan of the whole heap, which can take longer than the step."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Stepper:
    """Owns the weights and the optimizer's state, which each step overwrites.

        stepper = Stepper(models.preset("qwen3.5-0.8b"), Settings(steps=100, precision="lean", mtp_depth=0))
        readings = [stepper.step(batch) for batch in batches]
        print(readings[-1].wait()["loss"])

    Args:
        model: a `Config` gets random weights. A `Checkpoint` is left as it was: the leaves that train are copied.
        settings: must give `steps`, the length of the schedule.
        loss: replaces the objective's, as in `runtime.train`.
        worker: one process on `settings.device` by default.
        given: the optimizer, the choice of leaves and the objective that a script gave.
        schedule_start: the step after which the schedule begins, in an extended run.
    """

    def __init__(
        self,
        model: Source | Checkpoint | models.Config,
        settings: Settings,
        loss: Callable[..., Any] | None = None,
        worker: Worker | None = None,
        given: Given = Given(),
        schedule_start: int = 0,
    ) -> None:
        source, held = _source_and_params(model)
        self.source = source = source.with_seed(settings.seed)
        self.worker = worker = worker or Worker(choose_device(settings.device))
        self.settings = resolved = with_defaults(settings, source, worker.device, given)
        if resolved.steps is None:
            raise F.InputError("a Stepper needs Settings.steps, the length of its learning-rate schedule")
        rate = rate_schedule(resolved, schedule_start)
        self.backend = resolve(settings.backend, worker.device.type)
        implementations(self.backend, worker.device.type)  # refuses a wrong one before the weights are read
        config = config_with_heads(source.config, resolved)
        self.objective = given.objective_for(resolved, dataclasses.replace(source, config=config))
        self._loss = _with_metrics(self.objective.loss)
        self._held_out_loss = _with_metrics(self.objective.held_out_loss)
        if loss is not None:
            self._loss = self._held_out_loss = _users_loss(loss, config, resolved, worker)

        self.weights = weights = load_weights(source, resolved, worker, held, given.trainable)
        worker.host_barrier()
        self.objective.audit({path: param.shape for path, param in weights.spec.items()}, weights.frozen)
        self.optimizer, self.state = make_optimizer(resolved, given, rate, weights, worker)
        self.done = 0
        self._run = F.Run(settings.backend, settings.remat, matmul=settings.matmul)
        self._cost = Cost.of(config, resolved, weights.spec)
        self._peak = settings.peak_tflops * 1e12 if settings.peak_tflops else peak_flops(worker.device)
        self._last: Moment | None = None
        self._gradients = partial(worker.value_and_grad, self._loss)
        self._apply = partial(_apply_gradients, self.optimizer, weights.spec, worker)
        # A user's loss or optimizer may read a counter on the host, which a graph would freeze.
        self._may_replay = loss is None and given.optimizer is None and isinstance(self.objective, Replayable)
        self._replayed: ReplayedStep | None = None

    @property
    def params(self) -> Tree:
        return F.tree.merge(self.weights.frozen, self.weights.trainable)

    def model(self) -> LiveModel:
        return LiveModel(self.done, self.objective.model, self.settings, lambda: self.params, self.worker.plan)

    def step(self, batch: Any) -> Reading:
        """Queue one optimizer step on the whole step's `batch`, which is on the host."""
        start = self._last or Moment(self.worker.device)
        prepare = partial(self.objective.prepare, batch, self.model())
        # With several ranks, an error here ends the run unsaved: the others may be waiting inside `prepare`.
        prepared = prepare() if self.worker.ranks > 1 else read_or_refuse(prepare, None)
        reading = self._update(prepared, start)
        self._last = reading.end
        return reading

    @_without_garbage_collection()
    def _update(self, batch: Any, start: Moment) -> Reading:
        worker, weights = self.worker, self.weights
        parts = self.objective.split(batch, self.settings.accumulate * worker.data_ranks)
        flops = sum(self._cost.mixing(part.context) for part in parts)
        flops += self._cost.scored * self.objective.scored_tokens(batch)
        if self._may_replay:  # decided once, because graphs and plain steps cannot share their memory
            self._may_replay = False
            if should_replay(weights.config, self.settings, worker, self.backend, flops / len(parts), self._peak):
                self._replayed = ReplayedStep(self._gradients, self._apply)

        local = (
            [cast(Replayable, self.objective).padded(part) for part in parts] if self._replayed else worker.share(parts)
        )
        local = [part.to(worker.device) for part in local]
        run = dataclasses.replace(self._run, key=fold(self.settings.seed, "dropout", self.done))
        if self._replayed and weights.config.encoders:
            local = [with_media_encoded(weights.config, weights.frozen, part, run) for part in local]
        step = self._replayed or partial(training_step, self._gradients, self._apply)
        updates = []
        for number in range(self.settings.updates or 1):
            (loss, metrics), weights.trainable, self.state, stats = step(
                weights.trainable, weights.frozen, self.state, local, run
            )
            updates.append({"loss": loss, **without_clashes(metrics), **stats})
            run = dataclasses.replace(run, key=fold(self.settings.seed, "dropout", self.done, number + 1))
        weights.masters = self.state.get("master", {})
        self.done += 1

        tokens = sum(len(part.context.real) for part in parts)
        flops += sum(tower_flops(weights.config, self.settings, getattr(part, "media", ())) for part in parts)
        values = F.tree.map(lambda *each: torch.stack(each).float().mean(0), *updates) if updates[1:] else updates[0]
        return Reading(self.done, values, start, tokens, flops * len(updates) / worker.ranks, self._peak)

    def pause(self) -> None:
        """Leave the time until the next step out of its speed."""
        self._last = None

    def evaluate(self, data: Data) -> dict[str, Any]:
        """The mean loss and metrics over all of `data`, without dropout."""
        if self._replayed:
            self._replayed.release()
        return mean_metrics(self._held_out_loss, self.params, data, self.objective, self.worker, self.model())

    def is_finite(self) -> bool:
        """Whether the weights and the optimizer's state are, on every rank. It waits for the device."""
        leaves = F.tree.leaves([self.weights.trainable, self.state])
        checks = [leaf.isfinite().all().to(self.worker.device) for leaf in leaves if isinstance(leaf, Tensor)]
        return not self.worker.agree(int(not torch.stack(checks).all()))


def _apply_gradients(
    optimizer: F.Optimizer,
    spec: Tree,
    worker: Worker,
    trainable: Tree,
    grads: Tree,
    state: Tree,
    loss: Tensor,
    run: F.Run,
) -> tuple[Tree, Tree, dict[str, Tensor]]:
    skip = ~loss.isfinite()
    return F.step(optimizer, trainable, grads, state, donate=True, norm=worker.norm, run=run, skip=skip, spec=spec)


def _source_and_params(model: Source | Checkpoint | models.Config) -> tuple[Source, Tree]:
    if isinstance(model, Checkpoint):
        source = model.source or Source.in_memory(model.config, model.tokenizer)
        return dataclasses.replace(source, config=model.config, adapter_folder=None), model.params
    return model if isinstance(model, Source) else Source.in_memory(model), None


def _users_loss(loss: Callable[..., Any], config: models.Config, settings: Resolved, worker: Worker) -> LossFunction:
    """A user's `loss(config, params, batch)`, which gets `run` and `options` if it takes them."""
    parameters = inspect.signature(loss).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    needed_by = {
        "run": settings.given("remat", "backend", "matmul"),
        "options": settings.given(*(name for name in LOSS_OPTIONS if name != "mtp_depth")),
    }
    if settings.lora_dropout:
        needed_by["run"].append("--lora-dropout")
    if worker.ranks > 1:
        needed_by["run"].append("a mesh")
    if settings.mtp_depth > len(config.mtp_blocks):
        needed_by["options"].append("--mtp-depth")
    taken = [name for name in needed_by if takes_all or name in parameters]
    for name, reasons in needed_by.items():
        if reasons and name not in taken:
            raise F.InputError(
                f"{reasons[0]} needs your `loss` to take the keyword argument `{name}`, and to pass it to the model."
            )
    options = loss_options(settings)

    def adapted(params: Tree, batch: Any, *, run: F.Run) -> Any:
        keywords = {"run": run, "options": options}
        return loss(config, params, batch, **{name: keywords[name] for name in taken})

    return _with_metrics(adapted)


def _with_metrics(loss: Callable[..., Any]) -> LossFunction:
    def checked(params: Tree, batch: Any, *, run: F.Run) -> Loss:
        result = loss(params, batch, run=run)
        value, metrics = result if isinstance(result, tuple) else (result, {})
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise F.InputError(f"`loss` must return a scalar tensor, or that and a dict of tensors, not {found}")
        if not isinstance(metrics, dict) or not all(isinstance(metric, Tensor) for metric in metrics.values()):
            raise F.InputError("a loss must return a scalar tensor, or that and a dict of tensors to log")
        return value.reshape(()) if value.ndim else value, metrics

    return checked
