"""Tokenised documents on disk: written once under a lock, named by what they were made from, read by memory map."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from ...functional.batches.batch import IGNORE
from ...functional.core.errors import InputError
from ..system.files import make_empty, publish, staging_for
from .documents import Document

# Part of every entry's name, so that no release opens another's. Raise it when the same files would give other ids.
VERSION = 1

# In ids.bin, a document's `size` tokens start at `offset`. Its labels follow them, if it `has_labels`.
DOCUMENT = np.dtype(
    [
        *[("offset", "<i8"), ("record", "<i8"), ("line", "<i8")],
        *[("file", "<i4"), ("size", "<i4"), ("targets", "<i4"), ("has_labels", "<i4")],
    ]
)


@dataclass(frozen=True)
class Store:
    ids: np.ndarray
    documents: np.ndarray  # of DOCUMENT
    summary: dict[str, Any]

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """A document's tokens and labels."""
        offset, _, _, _, size, _, has_labels = self.documents[index].item()
        ids = np.array(self.ids[offset : offset + size * (1 + has_labels)], np.int64)
        return ids[:size], ids[-size:]


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("DELTAFOLD_CACHE") or Path(home, "deltafold")) / "data"


def cached(key: Any, build: Callable[[Path], dict[str, Any]]) -> Store:
    """The entry for `key`. If there is none, one caller has `build` fill a folder and return its summary."""
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
    folder = cache_folder() / f"v{VERSION}-{name}"
    if store := _open(folder):
        return store
    unfinished = staging_for(folder)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if store := _open(folder):
                return store
            make_empty(unfinished)
            try:
                summary = build(unfinished)
                summary["bytes"] = {path.name: path.stat().st_size for path in unfinished.iterdir()}
                (unfinished / "summary.json").write_text(json.dumps(summary))
                publish(folder)
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)
            return _map(folder, summary)
    except OSError as error:
        raise InputError(
            f"cannot write tokenised data to {folder.parent}: {error.strerror}. "
            "Set DELTAFOLD_CACHE to a writable folder with free space"
        ) from None


def write(folder: Path, documents: Iterable[Document], files: list[Path]) -> str:
    """Writes the documents, and returns a hash of their tokens and labels."""
    numbers = {path: number for number, path in enumerate(files)}
    digest, offset = hashlib.sha256(), 0
    with open(folder / "ids.bin", "wb", 1 << 20) as ids, open(folder / "documents.bin", "wb", 1 << 20) as table:
        for tokens, labels, source in documents:
            size, has_labels = len(tokens), labels is not None
            targets = size - 1 if labels is None else np.count_nonzero(labels[1:] != IGNORE)
            content = tokens.tobytes() + (b"" if labels is None else labels.tobytes())
            ids.write(content)
            digest.update(size.to_bytes(4, "little") + content)
            entry = offset, source.number, source.line, numbers[source.path], size, targets, has_labels
            table.write(np.array(entry, DOCUMENT).tobytes())
            offset += size * (1 + has_labels)
    return digest.hexdigest()


def _open(folder: Path) -> Store | None:
    """None if the entry is missing or damaged: either way it can be made again."""
    try:
        summary = json.loads((folder / "summary.json").read_text())
        whole = all((folder / name).stat().st_size == size for name, size in summary["bytes"].items())
        return _map(folder, summary) if whole else None
    except (OSError, ValueError, KeyError):
        return None


def _map(folder: Path, summary: dict[str, Any]) -> Store:
    ids, documents = np.memmap(folder / "ids.bin", np.int32, "r"), np.memmap(folder / "documents.bin", DOCUMENT, "r")
    return Store(np.asarray(ids), np.asarray(documents), summary)
