"""What the terminal shows of each step: its figures beside the bar, and now and then a line in the log."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from statistics import median_low
from typing import Any

from ..system.progress import bar

log = logging.getLogger("deltafold")

_LINES = 20
_SECONDS_BETWEEN_LINES = 60
_RECENT_STEPS = 50
_FIGURES = {
    "loss": "loss {:.4f}",
    "eval_loss": "held-out {:.4f}",
    "reward": "reward {:.3f}",
    "length": "length {:.0f}",
    "margin": "margin {:.3f}",
    "accuracy": "accuracy {:.0%}",
    "mtp": "mtp {:.4f}",
    "grad_norm": "grad {:.3g}",
    "lr": "lr {:.2e}",
    "tokens_per_s": "{:,.0f} tokens/s",
    "mfu": "MFU {:.1%}",
    "memory_gib": "{:.1f} GiB",
}
_ON_THE_BAR = ("loss", "reward", "tokens_per_s", "mfu", "memory_gib")


@contextmanager
def showing_steps(done: int, steps: int, every: int | None) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields the function that takes each step's metrics."""
    recent: deque[float] = deque(maxlen=_RECENT_STEPS)
    last_line = time.monotonic()
    interval = every or math.ceil(steps / _LINES)

    def show(metrics: Mapping[str, Any]) -> None:
        nonlocal last_line
        step = metrics["step"]
        recent.append(metrics["seconds"])
        typical = median_low(recent)  # the first steps compile kernels, and would spoil a mean
        left = f"{timedelta(seconds=round(typical * (steps - step)))} left"
        move_bar(step, f"{step}/{steps}  {_figures(metrics, _ON_THE_BAR)}  {left}")
        overdue = every is None and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES
        if step % interval == 0 or step in (done + 1, steps) or "eval_loss" in metrics or overdue:
            log.info("step %*d/%d  %s  %s", len(str(steps)), step, steps, _figures(metrics, _FIGURES), left)
            last_line = time.monotonic()

    with bar(steps, done) as move_bar:
        yield show


def _figures(metrics: Mapping[str, Any], names: Iterable[str]) -> str:
    return "  ".join(_FIGURES[name].format(metrics[name]) for name in names if isinstance(metrics.get(name), float))
