"""Turn SIGINT and SIGTERM into a request that the trainer answers between two steps."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

# A terminal and a launcher may both pass on one key press, so a quick repeat is not yet impatience.
_ECHO_SECONDS = 2.0


@dataclass
class StopRequest:
    number: int = 0  # the signal, or 0
    since: float = 0.0


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Note the first signal. A later one stops at once. Only the main thread can do this."""
    request = StopRequest()

    def note(number: int, _: Any) -> None:
        if not request.number:
            request.number, request.since = number, time.monotonic()
        elif time.monotonic() - request.since > _ECHO_SECONDS:
            exit_for(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def exit_for(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
