"""Say which rank the others are waiting for, long before a collective times out.

Each rank counts the collectives that it has started on each of its groups, and a thread publishes the counts in the
store where the ranks met. A rank has stalled if its counts are behind its peers', or if its thread has gone silent.
"""

import json
import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

log = logging.getLogger("deltafold")

BEAT_SECONDS = 5.0
BEATS_BETWEEN_LOOKS = 3  # a rank that has started no collective for two looks names the stalled ones


class Report(NamedTuple):
    beat: int  # -1 before the rank's first
    started: Mapping[str, int]  # collectives, by the name of their group


def diagnose(earlier: Sequence[Report], later: Sequence[Report]) -> tuple[int, str] | None:
    """From two looks at all ranks: the first rank that waits, and what for."""
    ranks = range(len(later))
    if silent := [rank for rank in ranks if later[rank].beat == earlier[rank].beat]:
        stalled, reason = silent, "no sign of life; the process may be stopped or frozen, or its host unreachable"
        waiting = set(ranks) - set(silent)
    else:
        counts: dict[str, dict[int, int]] = {}
        for rank, report in enumerate(later):
            for group, count in report.started.items():
                counts.setdefault(group, {})[rank] = count
        waiting, behind = set(), set()
        for by_rank in counts.values():
            least, most = min(by_rank.values()), max(by_rank.values())
            waiting |= {rank for rank, count in by_rank.items() if count > least}
            behind |= {rank for rank, count in by_rank.items() if count < most}
        waiting = {rank for rank in waiting if later[rank].started == earlier[rank].started}
        # A rank that is behind only because it waits for another is not the cause.
        stalled, reason = sorted(behind - waiting), "alive, but not at the collective that the others have reached"
        if not stalled:
            stalled, reason = sorted(behind), "they are in different collectives, so the ranks' calls differ"
    if not waiting or not stalled:
        return None
    return min(waiting), f"{'ranks' if len(stalled) > 1 else 'rank'} {', '.join(map(str, stalled))}: {reason}"


class StallWatch:
    """One rank's counts. `watching` runs the thread that publishes and compares them."""

    def __init__(self, rank: int, ranks: int) -> None:
        self.rank = rank
        self.ranks = ranks
        self.started = {"host": 0, "world": 0}

    def count(self, group: str) -> None:
        self.started[group] += 1

    @contextmanager
    def watching(self, store: Any) -> Iterator[None]:
        stop = threading.Event()
        thread = threading.Thread(target=self._watch, args=(store, stop), name="deltafold-stalls", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(1.0)  # it may be inside a call to a store that no longer answers

    def _watch(self, store: Any, stop: threading.Event) -> None:
        beat, quiet_beats = 0, 0
        published, earlier, said = None, None, None
        with suppress(RuntimeError):  # the store has gone, which the main thread's next collective will report
            while not stop.wait(BEAT_SECONDS):
                started = dict(self.started)
                store.set(str(self.rank), json.dumps(Report(beat, started)))
                beat += 1
                if started != published:
                    published, quiet_beats, earlier, said = started, 0, None, None
                    continue
                quiet_beats += 1
                if quiet_beats % BEATS_BETWEEN_LOOKS:
                    continue
                later = [self._read(store, rank) for rank in range(self.ranks)]
                found = earlier and diagnose(earlier, later)
                if found and found[0] == self.rank and found != said:
                    log.warning("Rank %d has waited %.0f s for %s.", self.rank, quiet_beats * BEAT_SECONDS, found[1])
                earlier, said = later, found

    @staticmethod
    def _read(store: Any, rank: int) -> Report:
        return Report(*json.loads(store.get(str(rank)))) if store.check([str(rank)]) else Report(-1, {})
