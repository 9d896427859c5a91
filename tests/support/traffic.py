"""Watch the collectives that a rank starts and waits for."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

from deltafold.parallel.comm.collectives import Group


class Event(NamedTuple):
    kind: str  # the collective; or whatever a test notes in between
    done: bool = False  # whether this is the wait for it
    number: int = 0
    sent: float = 0.0  # bytes that leave the rank, by the usual ring algorithms


@contextmanager
def watching():
    events, depth = [], [0]

    def spy(kind, share):
        original = getattr(Group, kind)

        def start(group, x, *args, **kwargs):
            if depth[0] or group.handle is None:  # one collective may be made of another
                return original(group, x, *args, **kwargs)
            event = Event(kind, False, len(events), x.nbytes * share(group.size))
            events.append(event)
            depth[0] += 1
            wait = original(group, x, *args, **kwargs)
            depth[0] -= 1

            def finish():
                events.append(event._replace(done=True, sent=0.0))
                return wait()

            return finish

        return mock.patch.object(Group, kind, start)

    with (
        spy("all_gather", lambda n: n - 1),
        spy("reduce_scatter", lambda n: 1 - 1 / n),
        spy("all_to_all", lambda n: 1 - 1 / n),
        spy("all_reduce", lambda n: 2 - 2 / n),
    ):
        yield events


def started(events, kind):
    return [event for event in events if event.kind == kind and not event.done]
