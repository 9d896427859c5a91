"""From a path or a Hugging Face Hub id to a local folder."""

import os
import re
from pathlib import Path

from ...functional import InputError
from .files import WEIGHT_SUFFIXES
from .shards import SINGLE, read_index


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
    download(repository, revision=folder.name, allow_patterns=sorted(set(index.values())) if index else [SINGLE])


def download(repository: str, revision: str | None = None, **patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, **patterns))  # type: ignore[call-overload]
    except Exception as error:  # the hub's errors share no base class with those of its HTTP library
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{repository!r} is not a folder here, and the Hugging Face Hub did not give it: {reason}"
        ) from None
