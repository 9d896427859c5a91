"""The part of a cache entry that lists each document's media. A file is named, and an embedded one is copied."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..media import Item
from ..media.sources import Stored

# For each document with media: the embedded files, and then a JSON list of its items, which the document points to.
ITEMS = "items.bin"
# A JSON line for each file that is named, with what `_status` was when it was read.
FILES = "files.jsonl"


def write_items(items: Sequence[Item], table: BinaryIO, files: BinaryIO) -> tuple[int, int]:
    """Returns where in `table` their list stands: its start and its size."""

    def place_of(stored: Stored) -> Any:
        if isinstance(stored, bytes):
            return table.tell(), table.write(stored)
        files.write(json.dumps([str(stored), _status(stored)]).encode() + b"\n")
        return str(stored)

    listed = [asdict(item) | {"sources": list(map(place_of, item.sources))} for item in items]
    return table.tell(), table.write(json.dumps(listed).encode())


def read_items(table: np.ndarray, start: int, size: int) -> list[Item]:
    def stored_at(place: Any) -> Stored:
        return Path(place) if isinstance(place, str) else table[place[0] : sum(place)].tobytes()

    listed = json.loads(table[start : start + size].tobytes())
    return [Item(**fields | {"sources": list(map(stored_at, fields["sources"]))}) for fields in listed]


def is_current(folder: Path) -> bool:
    """Whether every file that the entry names is still as it was. None is opened."""
    with open(folder / FILES, "rb") as lines:
        return all(_status(path) == status for path, status in map(json.loads, lines))


def _status(path: str | Path) -> list[int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
