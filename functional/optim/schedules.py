"""Learning-rate schedules: functions from the number of steps taken to a rate."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..core.errors import InputError

RateSchedule = Callable[[Tensor], Tensor | float]
Rate = float | Tensor | RateSchedule

_DECAYS: dict[str, Callable[[Tensor], Tensor]] = {
    "cosine": lambda done: 0.5 + 0.5 * torch.cos(math.pi * done),
    "linear": lambda done: 1 - done,
    "constant": torch.ones_like,
}


def check_rate(rate: Rate) -> None:
    if not callable(rate) and not hasattr(rate, "__float__"):
        raise InputError(f"`learning_rate` must be a number, or a function of the steps taken, not {rate!r}")


def rate_at(rate: Rate, count: Tensor) -> Tensor | float:
    return rate(count) if callable(rate) else rate


def schedule(peak: float, steps: int, warmup: int = 0, decay: str = "cosine", end: float = 0.0) -> RateSchedule:
    """A learning rate that rises linearly, and then falls.

    Args:
        peak: the highest rate.
        steps: the length of the run, warm-up included.
        warmup: the steps of the rise. The first already has the rate `peak / warmup`, so none is spent at rate zero.
        decay: the shape of the fall: `"cosine"`, `"linear"` or `"constant"`.
        end: the rate from `steps` on.
    """
    if decay not in _DECAYS:
        raise InputError(f"the schedule {decay!r} is unknown. Choose one of: {', '.join(_DECAYS)}.")
    if not 0 <= warmup <= steps:
        raise InputError(f"a warm-up of {warmup} steps does not fit a run of {steps}")

    def rate(count: Tensor | int) -> Tensor:
        taken = torch.as_tensor(count).float()
        done = ((taken - warmup) / max(steps - warmup, 1)).clamp(0, 1)
        return torch.where(
            taken < warmup, peak * (taken + 1) / max(warmup, 1), end + (peak - end) * _DECAYS[decay](done)
        )

    return rate
