"""Say which rank the others are waiting for.

Each rank has a thread that watches its main thread. When that has been in one call for a while, the thread holds a
roll call in the ranks' key-value store, and every rank answers with the line that it is at. Nothing here is a
collective, so it works while they are blocked.
"""

import json
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

log = logging.getLogger("deltafold")

POLL_SECONDS = 2.0
STALL_SECONDS = 30.0  # in one call, before a roll call
ANSWER_SECONDS = 10.0
_MOST_NAMED = 8
_COMMUNICATION = (str(Path(dist.__file__).parent), str(Path(__file__).parent))
_LIBRARIES = (str(Path(torch.__file__).parent), *_COMMUNICATION)
_watches = count()


class Answer(NamedTuple):
    place: str  # the innermost function outside torch and the collectives
    is_blocked: bool  # it has been in one call for at least a poll
    is_communicating: bool


@contextmanager
def watching_for_stalls(store: Any, rank: int, ranks: int) -> Iterator[None]:
    """All ranks enter this, with the store of their process group."""
    watch = _Watch(dist.PrefixStore(f"stalls-{next(_watches)}", store), rank, ranks)
    thread = threading.Thread(target=watch.run, name="stalls", daemon=True)
    thread.start()
    try:
        yield
    finally:
        watch.ended.set()
        thread.join(POLL_SECONDS)


class _Watch:
    def __init__(self, store: Any, rank: int, ranks: int) -> None:
        self.store = store
        self.rank = rank
        self.ranks = ranks
        self.watched = threading.get_ident()
        self.position = 0, 0
        self.ended = threading.Event()

    def run(self) -> None:
        with suppress(RuntimeError):  # the store has gone with its host, and the collectives will say so
            self._poll()

    def _poll(self) -> None:
        roll_call = 0
        since, has_called = time.monotonic(), False
        while not self.ended.wait(POLL_SECONDS):
            answer = self._look()
            if not answer.is_blocked:
                since, has_called = time.monotonic(), False
            if not has_called and time.monotonic() - since > STALL_SECONDS:
                self.store.set(str(roll_call), "")
            if self.store.check([str(roll_call)]):
                self.store.set(f"{roll_call}/{self.rank}", json.dumps(answer))
                self._conclude(roll_call)
                roll_call += 1
                has_called = answer.is_blocked

    def _look(self) -> Answer:
        frame = sys._current_frames()[self.watched]
        # Keeping the frame would keep its tensors alive, and a later call's frame may have its id. So it is marked
        # instead, with a flag that only debuggers read.
        position = id(frame), frame.f_lasti
        is_blocked = position == self.position and not frame.f_trace_lines
        self.position, frame.f_trace_lines = position, False
        calls = [(call.f_code, line) for call, line in traceback.walk_stack(frame)]
        code, line = next((call for call in calls if not call[0].co_filename.startswith(_LIBRARIES)), calls[0])
        place = f"{code.co_name} ({os.path.basename(code.co_filename)}, line {line})"
        return Answer(place, is_blocked, frame.f_code.co_filename.startswith(_COMMUNICATION))

    def _conclude(self, roll_call: int) -> None:
        if self.ended.wait(ANSWER_SECONDS):
            return
        answers = {}
        for rank in range(self.ranks):
            if self.store.check([f"{roll_call}/{rank}"]):
                if rank < self.rank:
                    return  # the first rank that answered speaks for all
                answers[rank] = Answer(*json.loads(self.store.get(f"{roll_call}/{rank}")))
        if message := diagnosis(answers, self.ranks):
            log.error("%s", message)  # the one level that ranks other than the first show


def diagnosis(answers: Mapping[int, Answer], ranks: int) -> str | None:
    """Who holds the others up, or None if no rank is waiting for another."""
    late = {rank: "does not respond" for rank in range(ranks) if rank not in answers}
    waiting = [rank for rank, answer in answers.items() if answer.is_blocked and answer.is_communicating]
    if not late and waiting:
        late = {rank: f"is in {answer.place}" for rank, answer in answers.items() if rank not in waiting}
    # On an accelerator a collective can block any later call, so there the ranks' places are all that can be told.
    all_blocked = all(answer.is_blocked for answer in answers.values())
    if not late and all_blocked and len({answer.place for answer in answers.values()}) > 1:
        late = {rank: f"is in {answer.place}" for rank, answer in answers.items()}
    if not late:
        return None
    named = [f"rank {rank} {state}" for rank, state in late.items()]
    if len(named) > _MOST_NAMED:
        named[_MOST_NAMED:] = [f"and {len(named) - _MOST_NAMED} more"]
    return f"Ranks have been waiting for over {STALL_SECONDS:g} s: {'; '.join(named)}."
