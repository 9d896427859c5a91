"""Learning-rate schedules: functions from the number of steps taken to a rate."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..core.errors import InputError

RateSchedule = Callable[[Tensor], Tensor | float]

_DECAYS: dict[str, Callable[[Tensor], Tensor]] = {
    "cosine": lambda done: 0.5 + 0.5 * torch.cos(math.pi * done),
    "linear": lambda done: 1 - done,
    "constant": torch.ones_like,
}


def schedule(peak: float, steps: int, warmup: int = 0, decay: str = "cosine", end: float = 0.0) -> RateSchedule:
    """Rise linearly to `peak` in `warmup` steps, then fall to `end` at `steps`: `cosine`, `linear` or `constant`.

    The first step already has the rate `peak / warmup`, so no batch is spent at rate zero.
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
