"""Tokenised documents on disk: written once under a lock, named by what they were made from, read by memory map."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from ...functional.batches.batch import IGNORE
from ...functional.core.errors import InputError
from ..media import Item
from ..system.checksums import (
    FileStatus,
    file_checksums,
    json_checksum,
    require_checksums,
    require_own_checksum,
    with_checksum,
)
from ..system.files import files_under, make_empty, publish, read_json, staging_for, write_json
from ..text.attachments import STAND_INS
from . import media_table
from .documents import Document

logger = logging.getLogger("deltafold")

# Part of every entry's name, so that no release opens another's. Raise it when the same files would give other ids.
VERSION = 3
_SUMMARY = "summary.json"

# In ids.bin, a document's `size` tokens start at `offset`. Its labels follow them, if it `has_labels`.
# Its media are listed at `media_offset` of the media table, and `items` counts them by kind.
DOCUMENT = np.dtype(
    [
        *[("offset", "<i8"), ("record", "<i8"), ("line", "<i8")],
        *[("file", "<i4"), ("size", "<i4"), ("targets", "<i4"), ("has_labels", "<i4")],
        *[("media_offset", "<i8"), ("media_size", "<i4"), ("items", "<i4", len(STAND_INS))],
    ]
)


@dataclass(frozen=True)
class Store:
    ids: np.ndarray
    documents: np.ndarray  # of DOCUMENT
    summary: dict[str, Any]
    media_table: np.ndarray

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """A document's tokens and labels."""
        offset, _, _, _, size, _, has_labels, *_ = self.documents[index].item()
        ids = np.array(self.ids[offset : offset + size * (1 + has_labels)], np.int64)
        return ids[:size], ids[-size:]

    def media(self, index: int) -> list[Item]:
        start, size = (int(self.documents[index][name]) for name in ("media_offset", "media_size"))
        return media_table.read_items(self.media_table, start, size) if size else []


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("DELTAFOLD_CACHE") or Path(home, "deltafold")) / "data"


def cached(key: Any, build: Callable[[Path], dict[str, Any]], files: Sequence[Path] = ()) -> Store:
    """The entry for `key`, and for the present contents of `files` and of the media files that they name.

    If there is no sound one, one caller has `build` read those files, fill a folder and return its summary.
    """
    before = _versions(files)
    name = json_checksum([key, [(str(path), checksum) for path, (checksum, _) in zip(files, before, strict=True)]])
    folder = cache_folder() / f"v{VERSION}-{name}"
    with suppress(InputError):
        if store := _open(folder):
            return store
    staging = staging_for(folder)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if folder.exists():
                try:
                    if store := _open(folder):
                        return store
                except InputError as damage:
                    logger.warning("%s. The data is tokenised again.", damage)
            make_empty(staging)
            try:
                summary = build(staging)
                _require_unchanged(files, before)
                written = files_under(staging)
                summary["checksums"] = dict(zip((path.name for path in written), file_checksums(written), strict=True))
                write_json(staging / _SUMMARY, with_checksum(summary))
                publish(folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
            return _map(folder, summary)
    except OSError as error:
        raise InputError(
            f"cannot write tokenised data to {folder.parent}: {error.strerror}. "
            "Set DELTAFOLD_CACHE to a writable folder with free space"
        ) from None


def _versions(files: Sequence[Path]) -> list[tuple[str, int]]:
    """Each file's checksum, and the time of its last write, which also shows a change that was undone again."""
    times = [FileStatus.of(path).modified_ns for path in files]
    return list(zip(file_checksums(files), times, strict=True))


def _require_unchanged(files: Sequence[Path], before: Sequence[tuple[str, int]]) -> None:
    for path, old, new in zip(files, before, _versions(files), strict=True):
        if old != new:
            raise InputError(f"{path} changed while it was being read. Try again once nothing is writing to it")


def write(folder: Path, documents: Iterable[Document], files: list[Path]) -> str:
    """Writes the documents, and returns a hash of their tokens, labels and media."""
    numbers = {path: number for number, path in enumerate(files)}
    digest, offset = hashlib.sha256(), 0
    with ExitStack() as stack:
        names = "ids.bin", "documents.bin", media_table.ITEMS, media_table.FILES
        ids, table, items, named_files = (stack.enter_context(open(folder / name, "wb", 1 << 20)) for name in names)
        for tokens, labels, source, media in documents:
            size, has_labels = len(tokens), labels is not None
            targets = size - 1 if labels is None else np.count_nonzero(labels[1:] != IGNORE)
            content = tokens.tobytes() + (b"" if labels is None else labels.tobytes())
            ids.write(content)
            digest.update(size.to_bytes(4, "little") + content)
            listed = 0, 0
            if media:
                listed = media_table.write_items(media, items, named_files)
                digest.update(json.dumps([item.identity for item in media]).encode())
            counts = [sum(item.kind == kind for item in media) for kind in STAND_INS]
            entry = offset, source.number, source.line, numbers[source.path], size, targets, has_labels, *listed, counts
            table.write(np.array(entry, DOCUMENT).tobytes())
            offset += size * (1 + has_labels)
    return digest.hexdigest()


def _open(folder: Path) -> Store | None:
    """None if one of its media files has changed."""
    summary = read_json(folder / _SUMMARY)
    require_own_checksum(summary, folder / _SUMMARY)
    require_checksums(folder, summary["checksums"])
    return _map(folder, summary) if media_table.is_current(folder) else None


def _map(folder: Path, summary: dict[str, Any]) -> Store:
    ids, documents = np.memmap(folder / "ids.bin", np.int32, "r"), np.memmap(folder / "documents.bin", DOCUMENT, "r")
    items = folder / media_table.ITEMS
    table = np.memmap(items, np.uint8, "r") if items.stat().st_size else np.empty(0, np.uint8)
    return Store(np.asarray(ids), np.asarray(documents), summary, np.asarray(table))
