"""Shows how much of the files has been tokenised: a bar on a terminal, and a line now and then elsewhere."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .files import OnRead

logger = logging.getLogger("deltafold")

_SECONDS_BETWEEN_LINES = 15


@contextmanager
def reading_progress(total_bytes: int) -> Iterator[OnRead]:
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("Tokenising", total=total_bytes)
            yield lambda count: bar.advance(task, count)
        return

    done, last_line = 0, time.monotonic()

    def on_read(count: int) -> None:
        nonlocal done, last_line
        done += count
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            logger.info("Tokenising: %.0f of %.0f MB", done / 1e6, total_bytes / 1e6)
            last_line = time.monotonic()

    yield on_read
