"""Two micro-batches take turns, so that one computes while the other's tokens travel.

Each runs the whole model function on a thread of its own. Only one runs at a time, and it hands over at fixed points,
so every rank starts its collectives in the same order.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch


class _Abandoned(BaseException):
    """Unwinds a job after the other one has failed."""


class Interleaver:
    """Runs jobs by turns. Each is one micro-batch's forward and backward."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._turn = threading.Condition()
        self._queue: list[int] = []  # the unfinished jobs; the first one is running
        self._errors: list[BaseException] = []

    def switch(self) -> None:
        """Let the other job run until it switches too."""
        if len(self._queue) > 1:
            with self._turn:
                self._queue.append(job := self._queue.pop(0))
                self._turn.notify_all()
                self._await(job)

    def _await(self, job: int) -> None:
        self._turn.wait_for(lambda: self._errors or self._queue[0] == job)
        if self._errors:
            raise _Abandoned

    def run(self, jobs: Sequence[Callable[[], Any]]) -> list[Any]:
        if len(jobs) == 1:
            return [jobs[0]()]
        results: list[Any] = [None] * len(jobs)
        self._queue = list(range(len(jobs)))
        kind = self._device.type
        stream = None if kind == "cpu" else torch.accelerator.current_stream()
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

        def take_turns(number: int) -> None:
            try:
                with self._turn:
                    self._await(number)
                with ExitStack() as stack:
                    # A device has one autograd thread, and a job that waited on it would block the other.
                    stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                    if autocast is not None:
                        stack.enter_context(torch.autocast(kind, autocast))
                    if stream is not None:
                        torch.accelerator.set_device_index(self._device.index)
                        torch.accelerator.set_stream(stream)
                    results[number] = jobs[number]()
            except BaseException as error:
                self._errors.append(error)
            with self._turn:
                self._queue.remove(number)
                self._turn.notify_all()

        threads = [threading.Thread(target=take_turns, args=(number,), daemon=True) for number in range(1, len(jobs))]
        for thread in threads:
            thread.start()
        take_turns(0)
        for thread in threads:
            thread.join()
        if self._errors:
            raise self._errors[0]
        return results
