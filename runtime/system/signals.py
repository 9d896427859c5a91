"""SIGINT, SIGTERM and SIGHUP: the first is a request to stop in good order, and a second ends the command."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

# A terminal and a launcher may both pass on one key press, so signals this close together count as one.
ECHO_SECONDS = 2.0
_CLEAN_UP_SECONDS = 3.0


@dataclass
class StopRequest:
    number: int = 0  # the first signal, or 0
    since: float = 0.0

    def is_second(self, number: int) -> bool:
        """Note a signal, and tell whether it is a second one."""
        if not self.number:
            self.number = number
            self.since = time.monotonic()
        return time.monotonic() - self.since > ECHO_SECONDS


def _stop_signals() -> list[int]:
    """Only the main thread can handle signals. Under `nohup`, SIGHUP stays ignored."""
    if threading.current_thread() is not threading.main_thread():
        return []
    hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]


@contextmanager
def deferred_signals(on_first: Callable[[int], None] | None = None) -> Iterator[StopRequest]:
    """Note the first signal in the request that this yields. A second raises, as `exit_for` does."""
    request = StopRequest()

    def note(number: int, _: Any) -> None:
        is_first = not request.number
        if request.is_second(number):
            exit_for(number)
        if is_first and on_first is not None:
            on_first(number)

    with ExitStack() as stack:
        for number in _stop_signals():
            before = signal.signal(number, note)
            stack.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
        yield request


@contextmanager
def exiting_on_second_signal() -> Iterator[None]:
    """End the process soon after a second signal, even if it is blocked in a collective or a device's driver.

    Python runs a handler only when the main thread returns to it, but it wakes another thread at once.
    """
    numbers = _stop_signals()
    if not numbers:
        yield
        return
    receiver, sender = socket.socketpair()

    def watch() -> None:
        request = StopRequest()
        with receiver:
            while received := receiver.recv(1):
                if received[0] in numbers and request.is_second(received[0]):
                    time.sleep(_CLEAN_UP_SECONDS)
                    os._exit(128 + received[0])

    threading.Thread(target=watch, name="signals", daemon=True).start()
    with sender:
        sender.setblocking(False)
        before = signal.set_wakeup_fd(sender.fileno())
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)


def exit_for(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
