"""A run's folder: its record, its metrics and its checkpoints."""

import json
import logging
import math
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ... import parallel
from ...functional.core.errors import InputError
from ..checkpoint.state import StoredState
from ..system.files import NewerVersion, json_lines, write_files, writing
from .run_record import RECORD, RunRecord

log = logging.getLogger("deltafold")

METRICS = "metrics.jsonl"
_SETTINGS = "settings.yaml"
BEST = "best"
INITIAL_MODEL = "initial-model"  # copies of what was given in Python
INITIAL_ADAPTER = "initial-adapter"
_RESULTS = ("checkpoints", "model", "adapter", BEST, "average")


def checkpoint_path(out: Path, step: int) -> Path:
    return out / "checkpoints" / f"step-{step}"


def checkpoint_steps(out: Path) -> list[int]:
    """The steps that have a checkpoint, newest first."""
    names = (re.fullmatch(r"step-([1-9]\d*)", path.name) for path in out.glob("checkpoints/step-*"))
    return sorted((int(name[1]) for name in names if name), reverse=True)


def earlier_run(out: Path, resume: bool) -> RunRecord | None:
    """The run in `out` that is to be continued, if any. A folder that does not suit `resume` is refused."""
    has_record = os.path.isfile(out / RECORD)
    if not resume:
        # A run that never finished a step has left nothing to lose.
        names = _RESULTS if has_record else (*_RESULTS, _SETTINGS, INITIAL_MODEL, INITIAL_ADAPTER)
        held = [name for name in names if os.path.exists(out / name)]
        held += [METRICS] if os.path.exists(out / METRICS) and os.path.getsize(out / METRICS) else []
        if held:
            cure = "Add --resume to continue it, or name" if has_record else "Name"
            raise InputError(f"--out {out} already holds a run ({', '.join(held)}). {cure} another folder.")
        if has_record:
            RunRecord.read(out)  # it may be another program's file
        return None
    if not has_record:
        raise InputError(f"--resume: there is no run in {out}. Check --out, or leave out --resume to start one.")
    return RunRecord.read(out)


def resume_step(out: Path, mesh: parallel.Mesh | None = None) -> int:
    """The step of the newest sound checkpoint, or 0 to start again. With a `mesh`, all ranks share the checking."""
    steps = mesh.on_first(lambda: checkpoint_steps(out)) if mesh else checkpoint_steps(out)
    problems = []
    for step in steps:
        try:
            StoredState(checkpoint_path(out, step), mesh).check_tensors()
        except NewerVersion:
            raise
        except InputError as problem:
            log.warning("Passing over the checkpoint of step %d. %s.", step, problem)
            problems.append(str(problem))
        else:
            return step
    if steps or any((out / name).exists() for name in ("model", "adapter")):
        refusal = f"--resume: {out} has no whole checkpoint to continue from. Start anew in another --out."
        raise InputError("\n  ".join([refusal, *problems]))
    log.warning("%s has no checkpoint yet, so the run starts again from its first step.", out)
    return 0


class RunFolder:
    """Held by the one rank that writes, from before loading until the run ends."""

    def __init__(self, out: Path | None, model: str) -> None:
        if out is not None and os.path.isfile(out):
            raise InputError(f"--out {out} is a file. Name a folder.")
        self._made = out is None or not os.path.exists(out)
        with writing(out or Path("runs")):
            self.path = _fresh_folder(model) if out is None else out
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self.path / ".lock")
            try:
                self._lock.acquire(timeout=0)
            except Timeout:
                raise InputError(f"--out {out} is in use by another run. Stop that, or name another folder.") from None
        self._board: Any = None

    def begin(self, record: RunRecord, done: int) -> None:
        """Write down the run, and forget the steps after `done`, which will be taken again."""
        with writing(self.path):
            for damaged in (checkpoint_path(self.path, step) for step in checkpoint_steps(self.path) if step > done):
                damaged.rename(damaged.with_name(f"damaged-{damaged.name}-{time.time_ns()}"))
        rows, damaged_lines = _history(self.path / METRICS, done)
        if damaged_lines:
            aside = f"damaged-metrics-{time.time_ns()}.txt"
            write_files(self.path, {aside: b"\n".join(damaged_lines.values()) + b"\n"})
            numbers = ", ".join(map(str, damaged_lines))
            log.warning("%s has damaged lines (%s). They were moved to %s.", self.path / METRICS, numbers, aside)
        texts = {RECORD: record.to_json(), _SETTINGS: record.settings_yaml(), METRICS: json_lines(rows)}
        write_files(self.path, texts)
        if record.settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(self.path / "tensorboard"), purge_step=done + 1)

    def rows(self, last_step: int) -> list[dict[str, Any]]:
        """The metrics up to a step."""
        return _history(self.path / METRICS, last_step)[0]

    def log(self, metrics: Mapping[str, Any]) -> None:
        with writing(self.path / METRICS), (self.path / METRICS).open("a") as file:
            file.write(json.dumps({name: _for_json(value) for name, value in metrics.items()}) + "\n")
        for name, value in metrics.items() if self._board else ():
            series = {f"{name}/{n}": x for n, x in enumerate(value, 1)} if isinstance(value, list) else {name: value}
            for tag, number in series.items():
                if tag != "step" and not isinstance(number, list):
                    self._board.add_scalar(tag, number, metrics["step"])

    def flush(self) -> None:
        """Put the metrics on disk ahead of the checkpoint that follows them."""
        with writing(self.path / METRICS), (self.path / METRICS).open("a") as file:
            os.fsync(file.fileno())

    def prune(self, newest: int, keep: int) -> None:
        """Remove old checkpoints, and what crashed saves left. Call it only once `newest` is whole."""
        older = [step for step in checkpoint_steps(self.path) if step < newest]
        with writing(self.path):
            for step in older[keep - 1 :] if keep else ():
                path = checkpoint_path(self.path, step)
                path.rename(path.with_name(f".{path.name}.{os.getpid()}.removed"))  # so that none is seen half gone
        for leftover in self.path.glob("checkpoints/.step-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def close(self) -> None:
        if self._board:
            self._board.close()
        self._lock.release()
        if not (self.path / RECORD).exists():  # the run was refused, and should leave no trace
            with suppress(OSError):
                (self.path / ".lock").unlink(missing_ok=True)
                if self._made:
                    self.path.rmdir()


def metrics_lines(path: Path) -> Iterator[tuple[bytes, dict[str, Any] | None]]:
    """Each line of a metrics.jsonl with its metrics, or with None if it is damaged."""
    try:
        with path.open("rb") as file:
            for line in file:
                try:
                    row = json.loads(line.decode())
                except (ValueError, RecursionError):
                    row = None
                is_sound = isinstance(row, dict) and type(row.get("step")) is int
                yield line.rstrip(b"\n"), row if is_sound else None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _history(path: Path, last_step: int) -> tuple[list[dict[str, Any]], dict[int, bytes]]:
    """The metrics up to a step, and the damaged lines among them, by number."""
    rows = []
    others = {}
    end = last_step  # each step has one line
    for number, (line, row) in enumerate(metrics_lines(path) if last_step and path.exists() else (), 1):
        if row is not None and row["step"] <= last_step:
            rows.append(row)
            end = number if row["step"] == last_step else max(end, number)
        else:
            others[number] = line
    # Later lines are of steps that will be taken again, and a crash may have torn the last.
    return rows, {number: line for number, line in others.items() if number <= end}


def _fresh_folder(model: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", Path(model).name or "model")[:60] + time.strftime("-%Y%m%d-%H%M%S")
    Path("runs").mkdir(exist_ok=True)
    for number in count(1):
        path = Path("runs", stem if number == 1 else f"{stem}-{number}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path


def _for_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_for_json(item) for item in value]
    return value if math.isfinite(value) else None
