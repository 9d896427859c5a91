"""What makes a run that run: `run.json`, kept in its folder and in each checkpoint."""

import glob
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, cast

import yaml

from ...functional.core.errors import InputError
from ...models.families import PRESETS
from ..settings import RULES, Resolved, Settings, flag
from ..system.checksums import require_own_checksum, with_checksum
from ..system.files import check_version, json_text, read_json

RECORD = "run.json"
_FORMAT = "deltafold-run"
_VERSION = 2  # 2 has further settings, `extended_after` and a checksum
_KEYS_WITHOUT_CHECKSUM = ("format", "version", "settings", "rows", "contents")  # as the first release wrote it


@dataclass(frozen=True)
class RunRecord:
    settings: Resolved
    rows: int  # in a step, over all ranks and micro-steps
    contents: dict[str, str | None]  # fingerprints of `model`, `adapter`, `data` and `eval_data`; what a script gave
    extended_after: int = 0  # the step after which the schedule of the latest --extend begins

    @classmethod
    def read(cls, folder: Path) -> "RunRecord":
        path = folder / RECORD
        stored = read_json(path)
        check_version(stored, path, _VERSION, _FORMAT)
        cure = "Restore it from a checkpoint's copy."
        try:
            require_own_checksum(stored, path, _KEYS_WITHOUT_CHECKSUM)
        except InputError as error:
            raise InputError(f"{error}. {cure}") from None
        try:
            settings = cast(Resolved, Settings(**stored["settings"]))
            return cls(settings, int(stored["rows"]), dict(stored["contents"]), int(stored.get("extended_after", 0)))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged ({error}). {cure}") from None

    def to_json(self) -> str:
        stored: dict[str, Any] = {"settings": self._portable(), "rows": self.rows, "contents": self.contents}
        stored["extended_after"] = self.extended_after
        return json_text(with_checksum({"format": _FORMAT, "version": _VERSION, **stored}))

    def settings_yaml(self) -> str:
        """A file for `deltafold train FILE`."""
        given = {flag(name)[2:]: value for name, value in self._portable().items() if value is not None}
        return yaml.safe_dump(given, sort_keys=False, allow_unicode=True)

    def _portable(self) -> dict[str, Any]:
        """The settings with absolute paths, so that they hold in any working directory."""
        values: dict[str, Any] = asdict(self.settings) | {"resume": False, "extend": False}
        for name, value in values.items():
            if value is not None and name == "imports":  # files, or the names of modules
                values[name] = [os.path.abspath(path) if os.path.isfile(path) else path for path in value]
            elif value is not None and name == "reward":  # the same, each with a function's name
                split = (reward.rpartition(":") for reward in value)
                values[name] = [f"{os.path.abspath(at) if os.path.isfile(at) else at}:{it}" for at, _, it in split]
            elif value is not None and RULES[name].kind is list:
                values[name] = [_absolute_pattern(path) for path in value]
            elif isinstance(value, tuple):
                values[name] = list(value)
            elif value is not None and RULES[name].kind is os.PathLike:
                values[name] = portable_name(value)
        return values


def _absolute_pattern(name: str) -> str:
    """A path or a pattern made absolute. In a pattern, the working directory's own name must match only itself."""
    return os.path.abspath(name if os.path.exists(name) else os.path.join(glob.escape(os.getcwd()), name))


def portable_name(name: str) -> str:
    """A path made absolute. Presets, hub ids and words such as `auto` stay as they are."""
    return os.path.abspath(name) if name not in (*PRESETS, "auto", "off") and os.path.exists(name) else name
