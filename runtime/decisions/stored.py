"""Writing results whole and over nothing, and checking the versions of the files that we wrote."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ...functional.core.errors import InputError
from .questions import shown


def check_version(block: Any, newest: int, path: Path) -> None:
    version = block.get("version") if isinstance(block, dict) else None
    if type(version) is not int or not 1 <= version <= newest:
        raise InputError(
            f"{path} has the format version {shown(version)}, and this deltafold reads up to {newest}. Upgrade it"
        )


def require_new(path: Path, is_folder: bool = False) -> None:
    """Refuse, before any work is done, a place that is taken or cannot be written."""
    if os.path.lexists(path) and not (is_folder and path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} already exists. Remove it, or give another --out")
    require_writable(path)


def require_writable(folder: Path) -> None:
    nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise InputError(f"{nearest} is not a folder that you may write to. Give another --out")


def write_files(folder: Path, texts: Mapping[str, str]) -> None:
    """No file takes its name until all are on disk, so a full disk harms nothing that was there."""
    drafts = {name: folder / f".{name}.{os.getpid()}.partial" for name in texts}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, draft in drafts.items():
            with draft.open("w", encoding="utf-8") as file:
                file.write(texts[name])
                file.flush()
                os.fsync(file.fileno())
        for name, draft in drafts.items():
            draft.replace(folder / name)
    except OSError as error:
        files = ", ".join(str(folder / name) for name in texts)
        raise InputError(f"cannot write {files}: {error.strerror}. Free some space, or give another --out") from None
    finally:
        for draft in filter(os.path.exists, drafts.values()):
            draft.unlink()


def json_lines(values: Iterable[Any], ascii_only: bool = False) -> str:
    return "".join(json.dumps(value, ensure_ascii=ascii_only) + "\n" for value in values)
