"""A run's learning-rate schedule and its optimizer, with clipping and precision."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from ... import functional as F
from ...functional.core.tree import Tree
from ...functional.optim.protocol import unpack_optimizer
from ...functional.optim.schedules import RateSchedule
from ..settings import Resolved
from .given import Given
from .trainable import Weights, compute_dtype
from .worker import Worker


def warmup_steps(settings: Resolved, start: int = 0) -> int:
    """The length of the warm-up in a schedule that begins after `start` steps."""
    steps = settings.steps - start
    warmup = round(settings.warmup * steps if settings.warmup < 1 else settings.warmup)
    if warmup > steps:
        length = f"the {steps} steps that --extend adds" if start else f"the run's {steps} steps"
        raise F.InputError(f"--warmup {warmup} is longer than {length}. Shorten it.")
    return warmup


def rate_schedule(settings: Resolved, start: int = 0) -> RateSchedule:
    """The rate after a number of steps. An extended run has a new schedule, which begins after `start` steps."""
    warmup = warmup_steps(settings, start)
    rate = F.schedule(settings.lr, settings.steps - start, warmup, settings.schedule, settings.final_lr)
    updates = settings.updates or 1  # the optimizer counts each, and all those of a step have its rate
    return (lambda count: rate(count // updates - start)) if start or updates > 1 else rate


@dataclass(frozen=True, eq=False)
class _Schedule:
    """The schedule as `optimizer` gets it. It is easily taken for a number, so arithmetic says what it is."""

    schedule: RateSchedule

    def __call__(self, count: Any) -> torch.Tensor | float:
        return self.schedule(count)

    def _refuse(self, *_: Any) -> NoReturn:
        raise F.InputError(
            "`optimizer` gets its rate as a function of the steps taken, not as a number. Count the steps in the "
            "state and call `rate(count)`, or scale it as in `F.adamw(lambda count: 0.1 * rate(count))`."
        )

    __neg__ = __mul__ = __rmul__ = __truediv__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


def given_optimizer(given: Given, rate: RateSchedule) -> F.Optimizer | None:
    if given.optimizer is None:
        return None
    optimizer = _called(given.optimizer, _Schedule(rate), "optimizer(rate)")
    init, update = unpack_optimizer(optimizer, "the result of `optimizer(rate)`")
    return F.Optimizer(lambda params: _called(init, params, "init(params)"), update)


def _called(function: Callable[[Any], Any], argument: Any, call: str) -> Any:
    try:
        return function(argument)
    except TypeError as error:
        raise F.InputError(
            f"`{call}` failed: {error}. `optimizer` must make a pair (init, update) of functions over trees of torch "
            "tensors, as `lambda rate: F.adamw(rate)` does. Those of torch.optim and optax cannot be used here."
        ) from error


def make_optimizer(
    settings: Resolved, given: Given, rate: RateSchedule, weights: Weights, worker: Worker
) -> tuple[F.Optimizer, Tree]:
    """The optimizer, and its state before the first step."""
    inner = given_optimizer(given, rate) or _named_optimizer(settings, rate, weights)
    if settings.clip:
        inner = F.chain(F.clip_by_global_norm(settings.clip, worker.norm), inner)
    if settings.precision == "lean":
        optimizer = F.stochastic_rounding(inner)
        state = optimizer.init(weights.trainable)
    else:
        optimizer = F.master_weights(inner)
        state = optimizer.init(weights.trainable, weights.masters)
    for leaf in F.tree.leaves(state):  # now, and not at the first checkpoint
        if not isinstance(leaf, torch.Tensor | int | float | str | None):
            raise F.InputError(
                f"the state of `optimizer` holds a {type(leaf).__name__}, which no checkpoint could keep. "
                "Make it of dicts, lists and tuples of tensors, numbers and strings."
            )
    return optimizer, state


def _named_optimizer(settings: Resolved, rate: RateSchedule, weights: Weights) -> F.Optimizer:
    moments = torch.bfloat16 if settings.precision == "lean" else torch.float32

    def matrices(params: Tree) -> Tree:
        return F.tree.map_with_path(lambda path, _: len(weights.spec[path].shape) > 1, params)

    def adamw(decays: Tree) -> F.Optimizer:
        return F.adamw(rate, settings.beta1, settings.beta2, settings.eps, settings.weight_decay, decays, moments)

    if settings.optimizer == "adamw":
        return adamw(matrices(weights.trainable))
    return F.muon(
        rate,
        weight_decay=settings.weight_decay,
        spec=weights.spec,
        others=adamw(matrices),
        scale="match_rms_adamw",  # so that one rate and one weight decay serve both
        dtype=compute_dtype(settings),
        moment_dtype=moments,
    )
