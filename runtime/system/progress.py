"""Progress of long work: a bar on a terminal, and a line now and then elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .terminal import is_first_rank

log = logging.getLogger("deltafold")

_SECONDS_BETWEEN_LINES = 15


@contextmanager
def progress(label: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yields `advance(count)`. It shows as in "Scoring: 120 of 3,000 questions". The unit "bytes" is shown in MB."""
    done = 0
    last_line = time.monotonic()
    scale, unit = (10**6, "MB") if unit == "bytes" else (1, unit)

    def advance(count: int) -> None:
        nonlocal done, last_line
        done += count
        text = f"{label}: {done // scale:,} of {total // scale:,} {unit}"
        move_bar(done, text)
        if not _has_bar() and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            log.info("%s", text)
            last_line = time.monotonic()

    with bar(total, text=label) as move_bar:
        yield advance


@contextmanager
def bar(total: int, done: int = 0, text: str = "") -> Iterator[Callable[[int, str], None]]:
    """Yields `move(done, text)`, which does nothing unless this is the first rank and it writes to a terminal."""
    if not _has_bar():
        yield lambda done, text: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = BarColumn(20), "{task.description}"
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=2) as shown:
        task = shown.add_task(text, total=total, completed=done)
        yield lambda done, text: shown.update(task, completed=done, description=text)


def _has_bar() -> bool:
    return is_first_rank() and sys.stderr.isatty()
