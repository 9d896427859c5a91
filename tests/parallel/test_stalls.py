import logging
import os
import signal
import threading
from unittest import mock

import pytest
import torch

from deltafold import parallel
from deltafold.parallel.comm import stalls
from deltafold.parallel.comm.stalls import Report, diagnose
from support.ranks import from_all, on_ranks


def looks(*started, silent=()):
    earlier = [Report(0, counts) for counts in started]
    return earlier, [Report(0 if rank in silent else 3, counts) for rank, counts in enumerate(started)]


def test_the_rank_at_the_end_of_a_chain_of_waits_is_named():
    speaker, cause = diagnose(*looks({"a": 5}, {"a": 4, "b": 9}, {"b": 8}, {"c": 1}))
    assert speaker == 0 and cause.startswith("rank 2: alive")


def test_ranks_that_wait_for_each_other_are_named():
    assert diagnose(*looks({"a": 1, "b": 0}, {"a": 0, "b": 1}))[1].startswith("ranks 0, 1: they are in different")


def test_ranks_that_are_all_busy_are_left_alone():
    assert diagnose(*looks({"a": 5}, {"a": 5})) is None


def test_a_live_rank_speaks_for_silent_ones():
    speaker, cause = diagnose(*looks({"a": 5}, {"a": 5}, {}, silent=[0, 2]))
    assert speaker == 1 and cause.startswith("ranks 0, 2: no sign of life")


def test_a_stall_is_named_within_a_minute():
    assert stalls.BEAT_SECONDS * (1 + 3 * stalls.BEATS_BETWEEN_LOOKS) < 60


@pytest.mark.parametrize("how", ["no sign of life", "alive"])
@on_ranks(2)
def test_a_waiting_rank_names_the_stalled_one(how):
    """Rank 0 stalls until rank 1 has said so, and then both go on."""
    woken, said = threading.Event(), []
    signal.signal(signal.SIGCONT, lambda *_: woken.set())
    signal.alarm(120)

    class Waking(logging.Handler):
        def emit(self, record):
            said.append(record.getMessage())
            if how in said[-1]:
                os.kill(pids[0], signal.SIGCONT)

    with mock.patch.object(stalls, "BEAT_SECONDS", 0.05), parallel.mesh("fsdp=2", "cpu") as mesh:
        pids = from_all(os.getpid())
        if mesh.rank:
            stalls.log.addHandler(Waking())
        elif how == "alive":
            woken.wait()
        else:
            os.kill(os.getpid(), signal.SIGSTOP)
        assert mesh.sum(torch.ones(())) == 2
    signal.alarm(0)
    assert not mesh.rank or any(line.startswith("Rank 1 has waited") and f"rank 0: {how}" in line for line in said)
