"""Signals, dead terminals and stalled ranks."""

import dataclasses
import errno
import io
import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from deltafold import runtime
from deltafold.parallel.comm import stalls
from deltafold.parallel.comm.stalls import Answer, diagnosis
from deltafold.runtime.system import launch, signals
from support.model_folders import assert_same_bytes, read_tensors
from support.ranks import run_on
from support.runs import logged


@pytest.fixture
def sighup():
    """Sets what SIGHUP does, which the tests may have inherited from `nohup`."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, before)


class Terminal(io.StringIO):
    """It fails with `error` once that is set."""

    error = None

    def write(self, text):
        self.flush()
        return super().write(text)

    def flush(self):
        if self.error:
            raise OSError(self.error, os.strerror(self.error))

    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("number", "raised", "error"),
    [
        (signal.SIGINT, KeyboardInterrupt, errno.EPIPE),
        (signal.SIGTERM, SystemExit, errno.ENOSPC),
        (signal.SIGHUP, SystemExit, errno.EIO),
    ],
)
def test_a_signal_saves_a_checkpoint_although_the_output_is_dead(settings, sighup, number, raised, error):
    def on_step(metrics):
        terminal.error = error
        print(metrics)
        if metrics["step"] == 2:
            signal.raise_signal(number)

    run, handler, terminal = settings(save_every=0), signal.getsignal(number), Terminal()
    with pytest.raises(raised) as stop, redirect_stdout(terminal), redirect_stderr(terminal):
        runtime.train(run, on_step=on_step)
    assert raised is KeyboardInterrupt or stop.value.code == 128 + number
    assert os.listdir(Path(run.out, "checkpoints")) == ["step-2"] and signal.getsignal(number) is handler
    resumed = runtime.train(dataclasses.replace(run, resume=True))
    assert_same_bytes(read_tensors(resumed.folder), read_tensors(runtime.train(settings()).folder))


@pytest.mark.parametrize("to_stderr", [True, False])
def test_a_root_handler_shows_progress_once(settings, monkeypatch, to_stderr):
    terminal, file = io.StringIO(), io.StringIO()
    monkeypatch.setattr(logging.getLogger(), "handlers", [logging.StreamHandler(terminal if to_stderr else file)])
    with redirect_stderr(terminal):
        runtime.train(settings())
    lines = terminal.getvalue().splitlines()
    assert len(set(lines)) == len(lines) > 3
    assert file.getvalue().splitlines() == ([] if to_stderr else lines)
    assert logging.getLogger("deltafold").level == logging.NOTSET


def test_under_nohup_a_hangup_is_ignored(settings, sighup):
    sighup(signal.SIG_IGN)
    result = runtime.train(settings(), on_step=lambda metrics: signal.raise_signal(signal.SIGHUP))
    assert logged(result.out, "step") == [1, 2, 3]


def test_a_second_signal_ends_a_process_that_is_blocked_outside_python():
    script = """
import ctypes
from deltafold.runtime.system import signals
signals.ECHO_SECONDS = signals._CLEAN_UP_SECONDS = 0.01
with signals.exiting_on_second_signal(), signals.deferred_signals():
    mutex, lock = ctypes.create_string_buffer(128), ctypes.CDLL(None).pthread_mutex_lock
    lock(mutex)
    print(flush=True)
    lock(mutex)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            for _ in range(300):
                time.sleep(0.2)
                process.terminate()
                if process.poll() is not None:
                    break
        finally:
            process.kill()
    assert process.returncode == 128 + signal.SIGTERM


def stall_until_signalled(stalled, how, command):
    """The rank that names the stalled one then signals the command, again and again."""

    class Impatient(logging.Handler):
        def emit(self, record):
            Path("said").write_text(record.getMessage())
            for _ in range(2):
                os.kill(command, signal.SIGTERM)
                time.sleep(0.5)

    def daydream():
        time.sleep(3600)

    stalls.POLL_SECONDS, stalls.STALL_SECONDS, stalls.ANSWER_SECONDS = 0.05, 0.5, 1.5
    with launch.ranks(device="cpu") as rank, signals.deferred_signals():
        Path(f"{os.getpid()}.pid").touch()
        rank.mesh.barrier()
        logging.getLogger("deltafold").addHandler(Impatient())
        if rank.mesh.rank == stalled:
            os.kill(os.getpid(), signal.SIGSTOP) if how == "stopped" else daydream()
        rank.mesh.largest(0)


@pytest.mark.parametrize(
    ("stalled", "how", "said"), [(0, "stopped", "rank 0 does not respond."), (1, "asleep", "rank 1 is in daydream (")]
)
def test_a_stalled_rank_is_named_and_a_second_signal_ends_all_ranks(monkeypatch, stalled, how, said):
    monkeypatch.setattr(signals, "ECHO_SECONDS", 0.1)
    with pytest.raises(SystemExit) as stop:
        run_on(2, stall_until_signalled, stalled, how, os.getpid())
    assert stop.value.code == 128 + signal.SIGTERM and f"s: {said}" in Path("said").read_text()
    pids = [int(path.stem) for path in Path().glob("*.pid")]
    assert len(pids) == 2
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_ranks_that_are_all_busy_or_all_in_one_long_call_are_not_stalled():
    compiling, working = Answer("compile", True, False), Answer("loss", False, False)
    assert diagnosis({0: compiling, 1: compiling}, 2) is None
    assert diagnosis({0: compiling, 1: working}, 2) is None
    assert diagnosis({0: compiling, 1: Answer("wait", True, False)}, 2).endswith("in compile; rank 1 is in wait.")
    assert diagnosis({0: compiling}, 256).endswith("rank 8 does not respond; and 247 more.")
