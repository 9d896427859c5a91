"""Start local ranks, or join those that torchrun started; and stop them all when one fails."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial, wraps
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from ... import parallel
from ...functional import InputError
from ...functional.core.tree import Tree
from ...parallel.comm.layout import Layout
from ...parallel.comm.mesh import STORE_FILE, world_size
from .devices import choose_device, device_count, device_module
from .host import bound_to_device

P = ParamSpec("P")
T = TypeVar("T")
START_METHOD = "spawn"  # device runtimes do not survive a fork
GRACE_SECONDS = 3.0  # for the other ranks to clean up after a failure, before they are killed


class RanksNeeded(InputError):
    """`ranks` was asked for several in a process that is alone. The command line answers by starting them."""

    def __init__(self, nproc: int) -> None:
        super().__init__(f"nproc={nproc} needs that many ranks. Start this with runtime.spawn or with torchrun.")
        self.nproc = nproc


class RankFailed(RuntimeError):
    """A rank died without a word, or, as the cause of its exception, says where that was raised."""


@dataclass(frozen=True)
class Rank:
    """This process's part in a command. On one process there is no mesh, and no plan."""

    device: torch.device
    mesh: parallel.Mesh | None = None

    @property
    def leads(self) -> bool:
        """Whether this is the rank that prints results and writes files."""
        return self.mesh is None or self.mesh.rank == 0

    def plan(self, spec: Tree) -> parallel.Plan | None:
        return parallel.plan(self.mesh, spec) if self.mesh else None


@contextmanager
def ranks(
    nproc: int = 1,
    mesh: str | None = None,
    device: str = "auto",
    affinity: str = "auto",
    check: Callable[[Layout], None] | None = None,
) -> Iterator[Rank]:
    """What `--nproc`, `--mesh` and `--device` ask for: the device made current, nearby cores, and a mesh if need be.

    A command enters this before it has any effect, because with `--nproc N` it is then started again on N ranks.
    `check` may refuse a mesh of several ranks before they start.
    """
    started = "RANK" in os.environ or (torch.distributed.is_available() and torch.distributed.is_initialized())
    count = world_size() if started else nproc
    local, local_rank = int(os.environ.get("LOCAL_WORLD_SIZE", count)), int(os.environ.get("LOCAL_RANK", 0))
    if started and nproc not in (1, local):
        raise InputError(f"--nproc {nproc} contradicts the {local} ranks that were started here. Leave --nproc out.")
    if count == 1 and (needed := Layout.parse(mesh).ranks) > 1:
        raise InputError(f"--mesh {mesh} needs {needed} ranks. Add --nproc {needed}, or start them with torchrun.")
    layout = Layout.parse(mesh, count)
    if check and count > 1:
        check(layout)
    own = choose_device(device)
    if own.type != "cpu" and local > 1 and (":" in device or local > device_count(own.type)):
        raise InputError(
            f"{local} ranks need a device each, and this host has {device_count(own.type)}. "
            f"Use --device {own.type} and at most --nproc {device_count(own.type)}."
        )
    if count > 1 and not started:
        raise RanksNeeded(nproc)
    with ExitStack() as stack:
        if own.type != "cpu":
            stack.enter_context(device_module(own).device(own))
        stack.enter_context(bound_to_device(own.type, local_rank, local, device_index=own.index, affinity=affinity))
        yield Rank(own, stack.enter_context(parallel.mesh(mesh, own)) if count > 1 else None)


class _Report(NamedTuple):
    when: float
    value: Any = None
    error: BaseException | None = None
    trace: str = ""


def spawn(nproc: int, function: Callable[..., T], *args: Any) -> T:
    """Call `function(*args)` on `nproc` new local ranks, as torchrun would, and return rank 0's result.

    If one raises or dies, the others are stopped and its error is raised here. SIGINT and SIGTERM are passed on.
    The function, its arguments and its result must be picklable, and a script needs its `__main__` guard.
    """
    if nproc < 1:
        raise InputError(f"spawn needs at least 1 rank, not {nproc}")
    try:
        call = pickle.dumps((function, args))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(f"cannot send this to other processes ({error}). Define functions at module level.") from None
    context: Any = multiprocessing.get_context(START_METHOD)
    with tempfile.TemporaryDirectory(prefix="deltafold-") as folder, ExitStack() as stack:
        processes, pipes = [], []
        for rank in range(nproc):
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_serve, args=(rank, nproc, Path(folder, "store"), call, sender))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            sender.close()
            processes.append(process)
            pipes.append(stack.enter_context(receiver))
        with _passing_signals(processes):
            reports = _await_reports(processes, pipes)
    failures = [(report.when, rank) for rank, report in reports.items() if report.error]
    if not failures:
        return reports[0].value
    _, rank = min(failures)
    cause = RankFailed(f"on rank {rank}:\n{reports[rank].trace}") if reports[rank].trace else None
    raise reports[rank].error from cause  # type: ignore[misc]


def starting_ranks(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a module-level function that enters `ranks`, so that it starts them if it turns out to need several."""

    @wraps(function)
    def here_or_on_ranks(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except RanksNeeded as needed:
            nproc = needed.nproc
        return spawn(nproc, partial(here_or_on_ranks, *args, **kwargs))

    return here_or_on_ranks


def _await_reports(processes: list[Any], pipes: list[Any]) -> dict[int, _Report]:
    reports: dict[int, _Report] = {}
    deadline = None
    while waiting := {pipe: rank for rank, pipe in enumerate(pipes) if rank not in reports}:
        ready = wait(list(waiting), None if deadline is None else max(0.0, deadline - time.monotonic()))
        if not ready:
            return reports
        for pipe in ready:
            rank = waiting[pipe]
            try:
                reports[rank] = pickle.loads(pipe.recv_bytes())  # type: ignore[union-attr]
            except EOFError:  # dated first: whatever the others report is their loss of this rank
                processes[rank].join(GRACE_SECONDS)
                reports[rank] = _Report(0.0, error=RankFailed(_death(rank, processes[rank].exitcode)))
            if reports[rank].error and deadline is None:
                deadline = time.monotonic() + GRACE_SECONDS
    for process in processes:
        process.join(GRACE_SECONDS)
    return reports


def _death(rank: int, code: int | None) -> str:
    if code is None or code >= 0:
        return f"rank {rank} ended with status {code}, so the others were stopped"
    hint = " The system does that when the host runs out of memory." if -code == signal.SIGKILL else ""
    return f"rank {rank} was killed by {signal.Signals(-code).name}, so the others were stopped.{hint}"


@contextmanager
def _passing_signals(processes: list[Any]) -> Iterator[None]:
    def pass_on(number: int, _: Any) -> None:
        for process in processes:
            if process.is_alive():
                os.kill(process.pid, number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    with ExitStack() as stack:
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, pass_on) or signal.SIG_DFL)
        yield


def _serve(rank: int, nproc: int, store: Path, call: bytes, pipe: Connection) -> None:
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": nproc, "LOCAL_WORLD_SIZE": nproc, STORE_FILE: store}
    os.environ.update({name: str(value) for name, value in numbers.items()})
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // nproc))
    if rank == 0:
        with suppress(OSError):
            sys.stdin = open(0, closefd=False)  # noqa: SIM115 (multiprocessing has put the null device there)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    failed = False
    try:
        function, args = pickle.loads(call)
        value = function(*args)
        report = pickle.dumps(_Report(time.time(), value if rank == 0 else None))
    except BaseException as error:
        failed, report = True, pickle.dumps(_Report(time.time(), None, _portable(error), traceback.format_exc()))
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError):
            stream.flush()
    pipe.send_bytes(report)
    if failed:
        os._exit(1)  # an orderly exit could wait for a collective that will never end


def _portable(error: BaseException) -> BaseException:
    """`error`, or if it would not survive pickling, the nearest of its base classes that does."""
    with suppress(Exception):
        if str(pickle.loads(pickle.dumps(error))) == str(error):
            return error
    for kind in type(error).__mro__[1:]:
        with suppress(Exception):
            if str(simpler := pickle.loads(pickle.dumps(kind(str(error))))) == str(error):
                return simpler
    return RuntimeError(str(error))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
