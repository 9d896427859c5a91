"""Start local ranks, or join those that torchrun started; and stop them all when one fails."""

import ast
import inspect
import io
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
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import cloudpickle
import torch

from ... import parallel
from ...functional import InputError
from ...functional.core.tree import Tree
from ...parallel.comm.layout import Layout
from ...parallel.comm.mesh import STORE_FILE, world_size
from ..settings import Settings
from .devices import choose_device, device_count, device_module
from .host import bound_to_device
from .signals import deferred_signals, exit_for
from .terminal import settle_streams

P = ParamSpec("P")
T = TypeVar("T")
START_METHOD = "spawn"  # device runtimes do not survive a fork
GRACE_SECONDS = 3.0  # for the other ranks to clean up after a failure, before they are killed


class RankFailed(RuntimeError):
    """A rank died without a report. As the cause of a rank's exception, it holds that rank's traceback."""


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


def were_started() -> bool:
    """Whether this process is a rank, of `spawn`, of torchrun or of the caller's own process group."""
    return "RANK" in os.environ or (torch.distributed.is_available() and torch.distributed.is_initialized())


def rank_count(nproc: int) -> int:
    return world_size() if were_started() else nproc


def must_start(nproc: int, mesh: str | None, device: str) -> bool:
    """Whether the caller has to `spawn` its ranks. Options that would fail on every one of them are refused first."""
    _check_options(nproc, mesh, device)
    return nproc > 1 and not were_started()


def starting_ranks(function: Callable[Concatenate[Settings, P], T]) -> Callable[Concatenate[Settings, P], T]:
    """Decorate a module-level function of `Settings`, so that it runs on each of the ranks that those ask for."""

    @wraps(function)
    def here_or_on_ranks(settings: Settings, *args: P.args, **kwargs: P.kwargs) -> T:
        if must_start(settings.nproc, settings.mesh, settings.device):
            return spawn(settings.nproc, partial(here_or_on_ranks, settings, *args, **kwargs))
        return function(settings, *args, **kwargs)

    return here_or_on_ranks


@contextmanager
def ranks(nproc: int = 1, mesh: str | None = None, device: str = "auto", affinity: str = "auto") -> Iterator[Rank]:
    """What `--nproc`, `--mesh` and `--device` ask for: the device made current, nearby cores, and a mesh if need be."""
    if must_start(nproc, mesh, device):
        raise InputError(f"nproc={nproc} needs that many ranks. Start this with runtime.spawn or with torchrun.")
    chosen = choose_device(device)
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    with ExitStack() as stack:
        if chosen.type != "cpu":
            stack.enter_context(device_module(chosen).device(chosen))
        stack.enter_context(
            bound_to_device(chosen.type, local_rank, _local_count(nproc), device_index=chosen.index, affinity=affinity)
        )
        if rank_count(nproc) == 1:
            yield Rank(chosen)
            return
        yield Rank(chosen, stack.enter_context(parallel.mesh(mesh, chosen)))


def _local_count(nproc: int) -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", rank_count(nproc)))


def _check_options(nproc: int, mesh: str | None, device: str) -> None:
    count, local = rank_count(nproc), _local_count(nproc)
    if were_started() and nproc not in (1, local):
        raise InputError(f"--nproc {nproc} contradicts the {local} ranks that were started here. Leave --nproc out.")
    if count == 1 and (needed := Layout.parse(mesh).ranks) > 1:
        raise InputError(f"--mesh {mesh} needs {needed} ranks. Add --nproc {needed}, or start them with torchrun.")
    Layout.parse(mesh, count)
    kind = choose_device(device).type
    if kind != "cpu" and local > 1 and (":" in device or local > device_count(kind)):
        raise InputError(
            f"{local} ranks need a device each, and this host has {device_count(kind)}. "
            f"Use --device {kind} and at most --nproc {device_count(kind)}."
        )


class _Report(NamedTuple):
    when: float
    value: Any = None
    error: BaseException | None = None
    trace: str = ""


def spawn(nproc: int, function: Callable[..., T], *args: Any) -> T:
    """Call `function(*args)` on `nproc` new local ranks, as torchrun would, and return rank 0's result.

    If one raises or dies, the others are stopped and its error is raised here. SIGINT, SIGTERM and SIGHUP are passed
    on, and a second signal kills the ranks. The function, its arguments and its result must be picklable, though the
    first two may hold lambdas. A script needs its `__main__` guard.
    """
    if nproc < 1:
        raise InputError(f"spawn needs at least 1 rank, not {nproc}")
    call = _pickled((function, args))
    context: Any = multiprocessing.get_context(START_METHOD)
    with tempfile.TemporaryDirectory(prefix="deltafold-") as folder, ExitStack() as stack:
        processes = []
        pipes = []
        for rank in range(nproc):
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_serve, args=(rank, nproc, Path(folder, "store"), call, sender))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            sender.close()
            processes.append(process)
            pipes.append(stack.enter_context(receiver))
        with deferred_signals(partial(_pass_on, processes)) as request:
            reports = _await_reports(processes, pipes)
        if request.number and any(process.exitcode == -request.number for process in processes):
            exit_for(request.number)
    failures = [(report.when, rank) for rank, report in reports.items() if report.error]
    if not failures:
        return reports[0].value
    _, rank = min(failures)
    cause = RankFailed(f"on rank {rank}:\n{reports[rank].trace}") if reports[rank].trace else None
    raise reports[rank].error from cause  # type: ignore[misc]


class _Pickler(cloudpickle.Pickler):
    """A rank imports the script again, so what that defines travels by name, and keeps its identity.

    Lambdas, and whatever is defined inside a function or under the `__main__` guard, travel by value.
    """

    def reducer_override(self, value: Any) -> Any:
        is_definition = inspect.isfunction(value) or inspect.isclass(value)
        if is_definition and value.__module__ == "__main__" and _is_top_level(value.__qualname__):
            return NotImplemented
        return super().reducer_override(value)


def _is_top_level(name: str) -> bool:
    """Whether the script has this function, class or method before its `__main__` guard runs."""
    try:
        script = ast.parse(inspect.getsource(sys.modules["__main__"]))
    except (OSError, TypeError):  # a notebook or a prompt, which no rank can import
        return False
    guards = [node for node in script.body if isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)]
    guarded = {getattr(node, "name", None) for guard in guards for line in guard.body for node in ast.walk(line)}
    return "<" not in name and name.partition(".")[0] not in guarded


def _pickled(call: Any) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(call)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(f"cannot send this to other processes ({error}). Make such objects on the ranks.") from None
    return file.getvalue()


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


def _pass_on(processes: list[Any], number: int) -> None:
    for process in processes:
        if process.is_alive():
            os.kill(process.pid, number)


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
        failed = True
        report = pickle.dumps(_Report(time.time(), None, _portable(error), traceback.format_exc()))
    settle_streams()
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
