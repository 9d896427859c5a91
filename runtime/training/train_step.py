"""The trainer's step, apart from its files: host batches in, metrics out, and the host never waits for the device."""

import dataclasses
import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ... import functional as F
from ... import models
from ...functional.core.dispatch import implementations, resolve
from ...functional.core.numerics import fold
from ...functional.core.tree import Tree
from ..checkpoint import Checkpoint, Source
from ..objectives.language_model import LOSS_OPTIONS
from ..objectives.protocol import Data, Loss, objective_class
from ..settings import Settings
from ..system.devices import choose_device, peak_flops
from .defaults import warmup_steps, with_defaults
from .evaluation import mean_metrics
from .flops import Cost
from .readings import Moment, Reading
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

    A `Config` gets random weights. A `Checkpoint` is left as it was: the leaves that train are copied.
    """

    def __init__(
        self,
        model: Source | Checkpoint | models.Config,
        settings: Settings,
        loss: Callable[..., Any] | None = None,
        worker: Worker | None = None,
    ) -> None:
        source, held = _source_and_params(model)
        self.worker = worker or Worker(choose_device(settings.device))
        self.settings = settings = with_defaults(settings, source, self.worker.device)
        if settings.steps is None:
            raise F.InputError("a Stepper needs Settings.steps, the length of its learning-rate schedule")
        schedule = F.schedule(
            settings.lr or 0.0, settings.steps, warmup_steps(settings), str(settings.schedule), settings.final_lr
        )
        self.backend = resolve(settings.backend, self.worker.device.type)
        implementations(self.backend, self.worker.device.type)  # refuses a wrong one before the weights are read
        config = config_with_heads(source.config, settings)
        self.objective = objective_class(settings.objective)(settings, dataclasses.replace(source, config=config))
        self._loss, self._held_out_loss = self.objective.loss, self.objective.held_out_loss
        if loss is not None:
            self._loss = self._held_out_loss = _own_loss(loss, config, settings, self.worker)

        self.weights = load_weights(source, settings, self.worker, held)
        self.objective.audit(self.weights.shapes, self.weights.frozen)
        self.optimizer, self.state = self._optimizer(schedule)
        self.done = 0
        self._run = F.Run(settings.backend, settings.remat)
        self._cost = Cost.of(config, settings)
        self._peak = settings.peak_tflops * 1e12 if settings.peak_tflops else peak_flops(self.worker.device)
        self._last: Moment | None = None

    @property
    def params(self) -> Tree:
        return F.tree.merge(self.weights.frozen, self.weights.trainable)

    @_without_garbage_collection()
    def step(self, batch: Any) -> Reading:
        """Queue one optimizer step on the whole step's `batch`, which is on the host."""
        worker, weights, start = self.worker, self.weights, self._last or Moment(self.worker.device)
        parts = self.objective.split(batch, (self.settings.accumulate or 1) * worker.data_ranks)
        own = [part.to(worker.device) for part in worker.own(parts)]
        run = dataclasses.replace(self._run, key=fold(self.settings.seed, "dropout", self.done))
        (loss, metrics), grads = worker.value_and_grad(self._loss, weights.trainable, weights.frozen, own, run)
        grads = _not_finite_unless(loss, grads)
        weights.trainable, self.state, stats = F.step(
            self.optimizer, weights.trainable, grads, self.state, donate=True, norm=worker.norm, run=run
        )
        weights.masters = self.state.get("master", {})
        self.done += 1

        tokens = sum(len(part.context.real) for part in parts)
        flops = sum(self._cost.mixing(part.context) for part in parts)
        flops += self._cost.scored * self.objective.scored_tokens(batch)
        reading = Reading(
            self.done, {"loss": loss, **metrics, **stats}, start, tokens, flops / worker.ranks, self._peak
        )
        self._last = reading.end
        return reading

    def pause(self) -> None:
        """Leave the time until the next step out of its speed."""
        self._last = None

    def evaluate(self, data: Data) -> dict[str, Any]:
        """The mean loss and metrics over all of `data`, without dropout."""
        rows, run = self.settings.batch or 1, F.Run(self.settings.backend)
        return mean_metrics(self._held_out_loss, self.params, data, rows, self.objective, self.worker, run)

    def is_finite(self) -> bool:
        """Whether the weights and the optimizer's state are, on every rank. It waits for the device."""
        leaves = F.tree.leaves([self.weights.trainable, self.state])
        return not self.worker.agree(int(not torch.stack([leaf.isfinite().all() for leaf in leaves]).all()))

    def _optimizer(self, schedule: Callable[[Tensor], Tensor | float]) -> tuple[F.Optimizer, Tree]:
        settings, weights, lean = self.settings, self.weights, self.settings.precision == "lean"
        matrices = F.tree.map_with_path(lambda path, _: len(weights.shapes[path]) > 1, weights.trainable)
        moments = torch.bfloat16 if lean else torch.float32
        inner = F.adamw(
            schedule, settings.beta1, settings.beta2, settings.eps, settings.weight_decay, matrices, moments
        )
        if settings.clip:
            inner = F.chain(F.clip_by_global_norm(settings.clip, self.worker.norm), inner)
        if lean:
            optimizer = F.stochastic_rounding(inner)
            return optimizer, optimizer.init(weights.trainable)
        # `init` would widen the rounded weights, where these masters still have the stored precision.
        return F.master_weights(inner), {"master": weights.masters, "inner": inner.init(weights.trainable)}


def _source_and_params(model: Source | Checkpoint | models.Config) -> tuple[Source, Tree]:
    if isinstance(model, Checkpoint):
        source = model.source or Source("", model.config, model.tokenizer)
        return dataclasses.replace(source, config=model.config, adapter_folder=None), model.params
    return model if isinstance(model, Source) else Source("", model, None), None


def _not_finite_unless(loss: Tensor, grads: Tree) -> Tree:
    """Spoil the smallest gradient if `loss` is not finite, so that `F.step` skips the update on the device."""
    leaves, structure = F.tree.flatten(grads)
    smallest = min(range(len(leaves)), key=lambda index: leaves[index].numel() or float("inf"))
    leaves[smallest] = leaves[smallest] + (0 * loss).to(leaves[smallest].dtype)
    return F.tree.unflatten(structure, leaves)


def _own_loss(loss: Callable[..., Any], config: models.Config, settings: Settings, worker: Worker) -> LossFunction:
    """A user's `loss(config, params, batch)`, which gets `run` and `options` if it takes them."""
    parameters = inspect.signature(loss).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    needed_by = {
        "run": settings.given("remat", "backend")
        + ["--lora-dropout"] * bool(settings.lora_dropout)
        + ["a mesh"] * (worker.ranks > 1),
        "options": settings.given(*(name for name in LOSS_OPTIONS if name != "mtp_depth"))
        + ["--mtp-depth"] * ((settings.mtp_depth or 0) > len(config.mtp_blocks)),
    }
    taken = [name for name in needed_by if takes_all or name in parameters]
    for name, reasons in needed_by.items():
        if reasons and name not in taken:
            raise F.InputError(
                f"{reasons[0]} reaches the model through `{name}`. Give your loss that keyword argument."
            )
    options = models.LossOptions(**{name: getattr(settings, name) for name in LOSS_OPTIONS})

    def adapted(params: Tree, batch: Any, *, run: F.Run) -> Loss:
        result = loss(config, params, batch, **{name: {"run": run, "options": options}[name] for name in taken})
        value, metrics = result if isinstance(result, tuple) else (result, {})
        if not isinstance(metrics, dict) or not all(isinstance(metric, Tensor) for metric in metrics.values()):
            raise F.InputError("a loss must return a scalar tensor, or that and a dict of tensors to log")
        return value, metrics

    return adapted
