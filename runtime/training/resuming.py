"""Which settings a resumed run has, and whether it is still the same run."""

import logging
import math
import os
import shlex
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...functional.core.errors import InputError
from ...parallel.comm.layout import Layout
from ..checkpoint.trained import same_fingerprint
from ..settings import ALTERNATIVES, OBJECTIVES, RULES, SHARDING, Settings, flag
from ..system import launch
from .given import Given
from .run_folder import INITIAL_ADAPTER, INITIAL_MODEL
from .run_record import RECORD, RunRecord

log = logging.getLogger("deltafold")

_RANKS = ("nproc", "mesh", *SHARDING)
_SPLIT = ("batch", "accumulate")
_NEVER_RECALLED = ("device", "backend", "affinity", "peak_tflops", "out", "resume", "extend", *_RANKS, *_SPLIT)
_SCHEDULE = ("steps", "lr", "warmup", "schedule", "final_lr")  # what --extend may change
_FILES = {
    **dict.fromkeys(("model", "adapter", "teacher", "teacher_adapter"), "weights or config"),
    **dict.fromkeys(("data", "eval_data"), "tokens"),
    "reward": "functions",
}
_FROM_PYTHON = ("loss", "optimizer", "trainable", "objective")


def resumed_in_python(settings: Settings, given: Given) -> Settings:
    """`settings`, completed from the run that they resume, if they do.

    `Settings` cannot tell a default from the same value written out. Settings that say what to train on are taken to
    describe the run in full, so that only their Nones are open. Of any others, all the defaults are.
    """
    earlier = _earlier(settings)
    if earlier is None:
        return settings
    if settings.given("model", "data", "seq_len") or given.model is not None or given.data is not None:
        named = {name for name in RULES if getattr(settings, name) is not None}
    else:
        named = {name for name in RULES if settings.given(name)}
    if given.model is not None or (earlier.contents.get("given_model") and not settings.given("model")):
        named.discard("model")
    if given.data is not None:
        named.add("data")
    return _completed(settings, named, earlier)


def resumed_on_command_line(settings: Settings, named: Collection[str]) -> Settings:
    """The same, where it is known which options were `named`. The run's ranks start again, if this host can."""
    earlier = _earlier(settings)
    if earlier is None:
        return settings
    old = earlier.settings
    if not {"nproc", "mesh", *_SPLIT} & set(named) and _can_start(old, settings.device):
        settings = replace(settings, **{name: getattr(old, name) for name in _RANKS if name not in named})
    return _completed(settings, named, earlier)


def _earlier(settings: Settings) -> RunRecord | None:
    has_record = settings.resume and os.path.isfile(Path(str(settings.out), RECORD))
    return RunRecord.read(Path(str(settings.out))) if has_record else None


def _can_start(old: Settings, device: str) -> bool:
    try:
        return launch.must_start(old.nproc, old.mesh, device)
    except InputError:
        return False


def code_named_by(settings: Settings) -> list[str]:
    """The settings that name code to import. They must come from the user, and never from a run's folder."""
    names_code = {
        "imports": bool(settings.imports),
        "objective": settings.objective not in OBJECTIVES,
        "reward": bool(settings.reward),
    }
    return [name for name, is_so in names_code.items() if is_so]


def _code_options(settings: Settings, names: Collection[str]) -> str:
    values = {"imports": settings.imports or (), "objective": [settings.objective], "reward": settings.reward or ()}
    return shlex.join(word for name in names for value in values[name] for word in (flag(name), value))


def _completed(settings: Settings, named: Collection[str], earlier: RunRecord) -> Settings:
    old = earlier.settings
    if missing := [name for name in code_named_by(old) if name not in named or not getattr(settings, name)]:
        raise InputError(
            f"the run in {settings.out} began with `{_code_options(old, missing)}`, and a folder cannot name code to "
            "run. If you trust that code, give it again."
        )
    kept = {*named, *_NEVER_RECALLED}
    for pair in ALTERNATIVES:
        if kept & set(pair):
            kept.update(pair)
    values = {name: getattr(settings if name in kept else old, name) for name in RULES}
    for name, folder in ("model", INITIAL_MODEL), ("adapter", INITIAL_ADAPTER):
        if values[name] == os.path.join(str(old.out), folder):  # the run's folder may have been moved or copied
            values[name] = os.path.abspath(Path(str(settings.out), folder))
    if (values["model"], values["revision"]) == (old.model, old.revision):  # a branch may have moved on since
        values["revision"] = earlier.contents.get("revision") or old.revision
    elif "revision" not in named:
        values["revision"] = None
    values["batch"], values["accumulate"] = _split(settings, earlier)
    return Settings(**values)


def _split(settings: Settings, earlier: RunRecord) -> tuple[int, int]:
    """The batch and the micro-steps that keep the run's global batch on today's ranks, as far as those are open."""
    ranks = launch.rank_count(settings.nproc)
    data_ranks = Layout.parse(settings.mesh, ranks).data.size if ranks > 1 else 1
    rows = max(1, earlier.rows // data_ranks)
    if settings.batch is None and settings.accumulate is not None:
        return max(1, rows // settings.accumulate), settings.accumulate
    batch = settings.batch or math.gcd(earlier.settings.batch, rows)
    return batch, settings.accumulate or max(1, rows // batch)


def schedule_start(earlier: RunRecord, steps: int, extend: bool, done: int) -> int:
    """The step after which the schedule begins, for a run of `steps` that is resumed after `done`."""
    before = earlier.settings.steps
    if extend and steps > before:
        return done
    if extend and (steps < before or (done == steps and not earlier.extended_after)):
        raise InputError(f"--extend needs a new total above the run's {before} steps. Give --steps or --epochs.")
    if done < earlier.extended_after:
        log.warning("The run was extended after step %d. Its new schedule now begins earlier.", earlier.extended_after)
    return min(done, earlier.extended_after)


def check_same_run(earlier: RunRecord, new: RunRecord, out: Path) -> None:
    """Refuse, naming every difference, unless `new` continues `earlier`."""
    old, now = earlier.settings, new.settings
    extends = now.extend and now.steps > old.steps
    fixed = [name for name, rule in RULES.items() if not rule.may_change and not (extends and name in _SCHEDULE)]
    if old.balance_pooled:  # which makes the micro-batches part of the loss
        fixed.append("accumulate")
    differences = [
        f"{flag(name)} was {_shown(getattr(old, name))} and is now {_shown(getattr(now, name))}"
        for name in fixed
        if getattr(old, name) != getattr(now, name)
    ]
    if earlier.rows != new.rows:
        differences.append(f"--batch x --accumulate x data ranks was {earlier.rows} and is now {new.rows}")
    in_python = False
    for name, what in _FILES.items():
        if same_fingerprint(earlier.contents.get(name), new.contents.get(name)):
            continue
        if name == "eval_data" and old.eval_split and differences:  # a part of the data, so that is said already
            continue
        if name == "data" and (earlier.contents.get("given_data") or new.contents.get("given_data")):
            differences.append("the `data` given in Python has other records than before, or is missing")
            in_python = True
        else:
            differences.append(f"{flag(name)} gives other {what} than before (it was {_shown(getattr(old, name))})")
    for name in _FROM_PYTHON:
        was, is_now = earlier.contents.get(name), new.contents.get(name)
        if was != is_now:
            differences.append(f"the `{name}` given in Python was {_shown(was)} and is now {_shown(is_now)}")
            in_python = True
    if not differences:
        return
    command = resume_command(out, now)
    cure = "Call runtime.train with the run's own arguments" if in_python else f"Continue with `{command}`"
    longer = " To train for longer, add --extend." if now.steps > old.steps and not extends else ""
    heading = f"cannot resume: this is not the run in {out}:"
    raise InputError("\n  ".join([heading, *differences]) + f"\n{cure}, or start anew in another folder.{longer}")


def resume_command(out: Path, settings: Settings) -> str:
    code = _code_options(settings, code_named_by(settings))
    return f"deltafold train {shlex.quote(str(out / 'settings.yaml'))} --resume {code}".rstrip()


def _shown(value: Any) -> str:
    if value is None:
        return "unset"
    return ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)
