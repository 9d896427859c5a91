"""What makes a run that run: `run.json`, kept in its folder and in each checkpoint."""

import os
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from ...functional.core.errors import InputError
from ...models.families.qwen3_5 import PRESETS
from ..checkpoint.trained import same_fingerprint
from ..settings import RULES, SHARDING, Settings, flag
from ..system.checksums import require_own_checksum, with_checksum
from ..system.files import check_version, json_text, read_json

RECORD = "run.json"
_FORMAT = "deltafold-run"
_VERSION = 1
_KEYS_WITHOUT_CHECKSUM = ("format", "version", "settings", "rows", "contents")  # as the first release wrote it
_CONTENTS = {"model": "weights or config", "adapter": "weights or config", "data": "tokens", "eval_data": "tokens"}
_OF_THE_MACHINE = ("device", "backend", "nproc", "mesh", "affinity", "peak_tflops", *SHARDING)


@dataclass(frozen=True)
class Record:
    settings: Settings  # with every default filled in
    rows: int  # in a step, over all ranks and micro-steps
    contents: dict[str, str | None]  # fingerprints of `model`, `adapter`, `data` and `eval_data`; the `loss`'s name

    @classmethod
    def read(cls, folder: Path) -> "Record":
        path = folder / RECORD
        stored = read_json(path)
        check_version(stored, path, _VERSION, _FORMAT)
        cure = "Restore it from a checkpoint's copy."
        try:
            require_own_checksum(stored, path, _KEYS_WITHOUT_CHECKSUM)
        except InputError as error:
            raise InputError(f"{error}. {cure}") from None
        try:
            return cls(Settings(**stored["settings"]), int(stored["rows"]), dict(stored["contents"]))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged ({error}). {cure}") from None

    def to_json(self) -> str:
        stored = {"settings": self._portable(), "rows": self.rows, "contents": self.contents}
        return json_text(with_checksum({"format": _FORMAT, "version": _VERSION, **stored}))

    def settings_yaml(self) -> str:
        """A file for `deltafold train FILE`."""
        given = {flag(name)[2:]: value for name, value in self._portable().items() if value is not None}
        return yaml.safe_dump(given, sort_keys=False, allow_unicode=True)

    def _portable(self) -> dict[str, Any]:
        """The settings with absolute paths, so that they hold in any working directory."""
        values: dict[str, Any] = asdict(self.settings) | {"resume": False}
        for name, value in values.items():
            if value is not None and name == "imports":  # files, or the names of modules
                values[name] = [os.path.abspath(path) if os.path.isfile(path) else path for path in value]
            elif value is not None and RULES[name].kind is list:
                values[name] = [os.path.abspath(path) for path in value]
            elif value is not None and RULES[name].kind is os.PathLike:
                values[name] = portable_name(value)
        return values

    def check_continued_by(self, new: "Record", out: Path) -> None:
        """Refuse, naming every difference, unless `new` is the same run."""
        old, now = self.settings, new.settings
        fixed = [name for name, rule in RULES.items() if not rule.may_change]
        fixed += ["accumulate"] if old.balance_pooled else []  # which makes the micro-batches part of the loss
        differences = [
            f"{flag(name)} was {_shown(getattr(old, name))} and is now {_shown(getattr(now, name))}"
            for name in fixed
            if getattr(old, name) != getattr(now, name)
        ]
        if self.rows != new.rows:
            differences.append(f"--batch x --accumulate x data ranks was {self.rows} and is now {new.rows}")
        differences += [
            f"{flag(name)} gives other {what} than before (it was {_shown(getattr(old, name))})"
            for name, what in _CONTENTS.items()
            if not same_fingerprint(self.contents.get(name), new.contents.get(name))
        ]
        if (was := self.contents.get("loss")) != (is_now := new.contents.get("loss")):
            differences.append(f"the `loss` given in Python was {_shown(was)} and is now {_shown(is_now)}")
        if differences:
            cure = f"Continue with `deltafold train {out / 'settings.yaml'} --resume`, or start anew in another --out."
            raise InputError("\n  ".join([f"--resume: this is not the run in {out}:", *differences]) + f"\n{cure}")


def recalled(settings: Settings, named: Collection[str] = ()) -> Settings:
    """A bare `--resume --out X` means X's own settings, apart from those that are given and those of the machine.

    `named` are the options that a user wrote out, which count as given even at their default values.
    """
    defining = [name for name, rule in RULES.items() if not rule.may_change or name in _CONTENTS]
    if not settings.resume or settings.given(*defining) or not os.path.isfile(Path(str(settings.out), RECORD)):
        return settings
    own = [name for name in RULES if settings.given(name) or name in (*named, *_OF_THE_MACHINE)]
    return replace(Record.read(Path(str(settings.out))).settings, **{name: getattr(settings, name) for name in own})


def portable_name(name: str) -> str:
    """A path made absolute. Presets, hub ids and words such as `auto` stay as they are."""
    return os.path.abspath(name) if name not in (*PRESETS, "auto", "off") and os.path.exists(name) else name


def _shown(value: Any) -> str:
    return "unset" if value is None else ", ".join(value) if isinstance(value, tuple) else str(value)
