"""From a path or a Hugging Face Hub id to a local folder."""

import logging
import os
import re
import sys
from pathlib import Path

from ...functional import InputError
from ..system.files import WEIGHT_SUFFIXES
from .weight_files import SINGLE, read_index

log = logging.getLogger("deltafold")


def is_hub_id(name: str | os.PathLike[str]) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not os.path.exists(name)


def locate(name: str | os.PathLike[str], expected: str) -> Path:
    """The folder that `name` means. Of a hub repository, only the small top-level files are fetched."""
    if is_hub_id(name):
        return download(str(name), ignore_patterns=["*/*", *(f"*{suffix}" for suffix in WEIGHT_SUFFIXES)])
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if os.path.isfile(path):
        raise InputError(f"{name} is a file. Give the folder that holds it: {path.parent}")
    if not os.fspath(name) or not os.path.isdir(path):
        raise InputError(f"{os.fspath(name)!r} does not exist. Give {expected}.")
    return path


def download_weights(repository: str, folder: Path) -> None:
    index = read_index(folder)
    names = sorted(set(index.values())) if index else [SINGLE]
    if missing := not all((folder / name).exists() for name in names):
        log.info("downloading the weights of %s", repository)
    download(repository, folder.name, bars=missing and sys.stderr.isatty(), allow_patterns=names)


def download(repository: str, revision: str | None = None, bars: bool = False, **patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    if hides := not (bars or are_progress_bars_disabled()):
        disable_progress_bars()
    try:
        return Path(snapshot_download(repository, revision=revision, **patterns))  # type: ignore[call-overload]
    except Exception as error:  # the hub's errors share no base class with those of its HTTP library
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{repository!r} is not a folder here, and the Hugging Face Hub did not give it: {reason}"
        ) from None
    finally:
        if hides:
            enable_progress_bars()
