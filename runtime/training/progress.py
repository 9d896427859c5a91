"""Show a run: a bar on a terminal, and plain lines everywhere."""

import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

log = logging.getLogger("deltafold")

_LINES, _SECONDS_BETWEEN_LINES, _RECENT_STEPS = 20, 60, 50
_FIGURES = {
    "loss": "loss {:.4f}",
    "eval_loss": "held-out {:.4f}",
    "mtp": "mtp {:.4f}",
    "grad_norm": "grad {:.3g}",
    "lr": "lr {:.2e}",
    "tokens_per_s": "{:,.0f} tokens/s",
    "mfu": "MFU {:.1%}",
    "memory_gib": "{:.1f} GiB",
}
_ON_THE_BAR = ("loss", "tokens_per_s", "mfu", "memory_gib")


@contextmanager
def showing_progress(
    done: int, steps: int, every: int | None, with_bar: bool
) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields the function that takes each step's metrics."""
    recent: deque[float] = deque(maxlen=_RECENT_STEPS)
    last_line = time.monotonic()

    def show(metrics: Mapping[str, Any]) -> None:
        nonlocal last_line
        step = metrics["step"]
        recent.append(metrics["seconds"])
        typical = sorted(recent)[(len(recent) - 1) // 2]  # the first steps compile kernels, and would spoil a mean
        left = f"{timedelta(seconds=round(typical * (steps - step)))} left"
        move_bar(step, f"{_figures(metrics, _ON_THE_BAR)}  {left}")
        overdue = every is None and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES
        if step % (every or -(-steps // _LINES)) == 0 or step in (done + 1, steps) or "eval_loss" in metrics or overdue:
            log.info("step %*d/%d  %s  %s", len(str(steps)), step, steps, _figures(metrics, tuple(_FIGURES)), left)
            last_line = time.monotonic()

    with _bar(done, steps, with_bar) as move_bar:
        yield show


def _figures(metrics: Mapping[str, Any], names: tuple[str, ...]) -> str:
    return "  ".join(_FIGURES[name].format(metrics[name]) for name in names if isinstance(metrics.get(name), float))


@contextmanager
def _bar(done: int, steps: int, wanted: bool) -> Iterator[Callable[[int, str], None]]:
    if not (wanted and sys.stderr.isatty()):
        yield lambda step, text: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = BarColumn(20), MofNCompleteColumn(), "{task.description}"
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=2) as bar:
        task = bar.add_task("", total=steps, completed=done)
        yield lambda step, text: bar.update(task, completed=step, description=text)
