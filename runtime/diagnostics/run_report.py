"""`deltafold report`: the curves of training runs as one HTML page, with no script and nothing to fetch."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...functional.core.errors import InputError
from ..settings import flag
from ..system.files import require_writable, write_files
from ..system.pages import render_page
from ..training.run_folder import METRICS, metrics_lines
from ..training.run_record import RECORD, RunRecord
from . import charts

log = logging.getLogger("deltafold")

# Each chart's key in metrics.jsonl, its title, and whether its axis starts at zero.
_CHARTS = (
    ("loss", "Loss", False),
    ("eval_loss", "Held-out loss", False),
    ("reward", "Reward", False),
    ("margin", "Preference margin", False),
    ("lr", "Learning rate", True),
    ("grad_norm", "Gradient norm", False),
    ("tokens_per_s", "Tokens per second", True),
)
_OF_SOME_OBJECTIVES = ("reward", "margin")  # drawn only if a run logs them
_ALWAYS_SHOWN = ("model", "data", "steps", "lr")  # other settings are shown where runs differ
_SIGNATURE = '<meta name="generator" content="deltafold report">'
_SMALLEST, _LARGEST = 1e-100, 1e100  # far beyond float32, and safe to add and divide
_MAX_STEP = 2**53


@dataclass(frozen=True)
class LoggedRun:
    name: str
    last_step: int
    curves: dict[str, charts.Curve]  # by key of `_CHARTS`
    settings: dict[str, Any]  # empty without a readable run.json
    notes: list[str]


def write_report(paths: Sequence[Path], out: Path) -> None:
    """Draw the runs at `paths`, which are folders or metrics files. Only an earlier report at `out` is replaced."""
    if os.path.lexists(out) and not _is_report(out):
        raise InputError(f"--out {out} exists and is not a report, so it is not replaced. Name another file.")
    require_writable(out.parent)
    runs = [read_run(path, name) for path, name in zip(paths, _names(paths), strict=True)]
    for run in runs:
        for note in run.notes:
            log.warning("%s: %s", run.name, note)
    write_files(out.parent, {out.name: render(runs)})


def _is_report(path: Path) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return _SIGNATURE.encode() in file.read(1024)


def _names(paths: Sequence[Path]) -> list[str]:
    """As few of the paths' last parts as tell the runs apart."""
    places = [Path(os.path.abspath(path.parent if path.name == METRICS else path)).parts for path in paths]
    for place, path in zip(places, paths, strict=True):
        if places.count(place) > 1:
            raise InputError(f"the run {path} is given twice. Give it once.")
    depth = 1
    while len({place[-depth:] for place in places}) < len(places):
        depth += 1
    return [str(Path(*place[-depth:])) for place in places]


def read_run(path: Path, name: str) -> LoggedRun:
    file = path / METRICS if os.path.isdir(path) else path
    if not os.path.isfile(file):
        raise InputError(f"there is no {file}. Give the folder that `deltafold train` wrote, or its {METRICS}.")
    columns: dict[str, dict[int, float]] = {key: {} for key, _, _ in _CHARTS}
    damaged = []
    last_step = None
    for number, (line, row) in enumerate(metrics_lines(file), 1):
        if row is None or not 0 <= row["step"] < _MAX_STEP:
            if line.strip():
                damaged.append(number)
            continue
        last_step = max(last_step or 0, row["step"])
        for key, column in columns.items():
            if key in row:  # of a step that was taken again after resuming, the later line counts
                column[row["step"]] = _plotted(row[key])
        if "initial_eval_loss" in row:
            columns["eval_loss"][0] = _plotted(row["initial_eval_loss"])
    if damaged and last_step is None:
        raise InputError(f"{file} holds no metrics: each line should be a JSON object with a 'step'.")

    curves = {key: _curve(column) for key, column in columns.items()}
    notes = [] if last_step is not None else ["It has not finished a step yet."]
    if damaged:
        notes.append(f"Damaged lines of {file.name} are left out: {len(damaged):,} (first: line {damaged[0]:,}).")
    for key, curve in curves.items():
        if len(steps := curve.steps[np.isnan(curve.values)]):
            notes.append(f"Steps whose {key} is not a finite number: {len(steps):,} (first: step {steps[0]:,.0f}).")
    settings = {}
    if file.name == METRICS and os.path.exists(file.parent / RECORD):
        try:
            settings = asdict(RunRecord.read(file.parent).settings)
        except InputError as error:
            notes.append(f"Its settings are not shown: {error}")
    return LoggedRun(name, last_step or 0, curves, settings, notes)


def _plotted(value: Any) -> float:
    """The trainer writes null for a value that is not finite."""
    if type(value) not in (int, float) or not abs(value) < _LARGEST:
        return math.nan
    return float(value) if abs(value) > _SMALLEST else 0.0


def _curve(column: dict[int, float]) -> charts.Curve:
    steps = sorted(column)
    return charts.Curve(np.array(steps, float), np.array([column[step] for step in steps], float))


def render(runs: Sequence[LoggedRun]) -> str:
    last_step = max(run.last_step for run in runs)
    drawn = {
        title: charts.draw([run.curves[key] for run in runs], last_step, from_zero)
        for key, title, from_zero in _CHARTS
        if key not in _OF_SOME_OBJECTIVES or any(len(run.curves[key].steps) for run in runs)
    }
    return render_page(
        __package__,
        "run_report.jinja",
        signature=_SIGNATURE,
        runs=runs,
        summaries=[_summary(run) for run in runs],
        drawn=drawn,
        settings=_settings_table(runs),
        plot=charts,
    )


def _summary(run: LoggedRun) -> dict[str, str]:
    def finite(key: str) -> tuple[np.ndarray, np.ndarray]:
        curve = run.curves[key]
        is_finite = ~np.isnan(curve.values)
        return curve.steps[is_finite], curve.values[is_finite]

    def last(key: str) -> str:
        values = run.curves[key].values
        if not len(values):
            return ""
        return "not finite" if np.isnan(values[-1]) else f"{values[-1]:#.5g}"

    steps, held_out = finite("eval_loss")
    _, speeds = finite("tokens_per_s")
    return {
        "Steps": f"{run.last_step:,}",
        "Last loss": last("loss"),
        "Last held-out loss": last("eval_loss"),
        "Best held-out loss": f"{held_out.min():#.5g} at step {steps[held_out.argmin()]:,.0f}" if len(steps) else "",
        "Median tokens/s": f"{np.median(speeds):,.0f}" if len(speeds) else "",
    }


def _settings_table(runs: Sequence[LoggedRun]) -> dict[str, list[str]]:
    """For each option that is shown, its value in each run."""
    known = [run.settings for run in runs if run.settings]
    table = {}
    for name in known[0] if known else ():
        differs = any(settings[name] != known[0][name] for settings in known)
        if name in _ALWAYS_SHOWN or (differs and name != "out"):
            table[flag(name)] = [_shown(run.settings[name]) if run.settings else "" for run in runs]
    return table


def _shown(value: Any) -> str:
    if isinstance(value, tuple | list):
        return ", ".join(map(str, value))
    return "unset" if value is None else str(value)
