"""One stream of records from files of any supported format, each with the place where it stands."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ...functional.core.errors import InputError
from .files import OnRead, Paths, find_files, named_format, read_text
from .json_values import json_values
from .tables import IsHeader, csv_rows, parquet_rows

_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]+"\s*:')


@dataclass(frozen=True)
class PlainText:
    """A text file's one record. It can be larger than memory, so it comes in blocks, to be read once."""

    blocks: Iterable[str]


class Record(NamedTuple):
    value: Any  # as parsed; usually a dictionary
    path: Path
    line: int  # from 1; a row's number in Parquet

    @property
    def where(self) -> str:
        return place(self.path, self.line)


def place(path: Path, line: int) -> str:
    return f"{path}, {'row' if named_format(path) == 'parquet' else 'line'} {line}"


def read_records(paths: Paths, *, is_header: IsHeader | None = None, on_read: OnRead | None = None) -> Iterator[Record]:
    """The records of files, folders and patterns, in order. A file without any is an error.

    `is_header` recognises a table's header by its names, so that titles above it can be passed over.
    """
    for path in find_files(paths):
        line = 0
        for line, value in _values(path, is_header, on_read):
            yield Record(value, path, line)
        if not line:
            raise InputError(f"{path} is empty: it holds no record")


def _values(path: Path, is_header: IsHeader | None, on_read: OnRead | None) -> Iterator[tuple[int, Any]]:
    kind = named_format(path)
    if kind == "parquet":
        return parquet_rows(path, on_read)
    blocks = read_text(path, on_read)
    start = next(blocks, "")
    blocks = chain([start], blocks)
    if kind in ("csv", "tsv"):
        return csv_rows(path, blocks, "," if kind == "csv" else "\t", is_header)
    if kind == "json" or _LOOKS_LIKE_JSON.match(start):  # editors like to add .txt to a name
        return json_values(path, blocks)
    return iter([(1, PlainText(blocks))] if start else [])
