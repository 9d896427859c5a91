"""One stream of records, from files of any supported format or from Python, each with the place where it stands."""

import hashlib
import json
import logging
import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ...functional.core.errors import InputError
from ..media.images import as_png, is_image_object
from ..media.sources import data_url
from ..text.attachments import PART_TYPES
from .files import MAX_RECORD, OnRead, Paths, find_files, named_format, read_text
from .json_values import check_depth, json_values
from .tables import IsHeader, Warn, csv_rows, parquet_rows

logger = logging.getLogger("deltafold")

_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*){0,2}\{\s*"[^"\n]+"\s*:')
_FILE_NAME = re.compile(r"\S{1,4096}")
_ARGUMENT = re.compile(r"<(\w+)>")  # the path of records from Python, after Python's own <stdin>


@dataclass(frozen=True)
class PlainText:
    """A text file's one record. It can be larger than memory, so it comes in blocks, to be read once."""

    blocks: Iterable[str]


class Record(NamedTuple):
    value: Any  # as parsed; usually a dictionary
    path: Path
    line: int  # from 1; a row's number in Parquet; an index from 0 in Python

    @property
    def where(self) -> str:
        return place(self.path, self.line)


def place(path: Path, line: int) -> str:
    if argument := _ARGUMENT.fullmatch(str(path)):
        return f"{argument[1]}[{line}]"
    return f"{path}, {'row' if named_format(path) == 'parquet' else 'line'} {line}"


class GivenRecords:
    """Records from Python. They are read once and kept as JSON, so that they can be hashed and sent to other ranks."""

    def __init__(self, records: Iterable[Any], argument: str = "data") -> None:
        """`argument` is the name by which messages speak of them."""
        if not isinstance(records, Iterable) or isinstance(records, str | bytes | Mapping | os.PathLike):
            raise InputError(
                f'{argument} must be an iterable of records, such as [{{"text": "..."}}], not {reprlib.repr(records)}'
            )
        if hasattr(records, "iterrows"):  # iterating over a data frame gives the names of its columns
            raise InputError(f'{argument} is a data frame. Give its rows, as {argument}.to_dict("records")')
        self.path = Path(f"<{argument}>")
        self._lines = [self._as_json(index, record) for index, record in enumerate(records)]
        if not self._lines:
            raise InputError(f"{argument} holds no record. If it is an iterator, it may have been read already")
        self.size = sum(map(len, self._lines))
        digest = hashlib.sha256()
        for line in self._lines:
            digest.update(line + b"\n")
        self.digest = digest.hexdigest()

    def _as_json(self, index: int, record: Any) -> bytes:
        try:
            if isinstance(record, str) and _FILE_NAME.fullmatch(record) and named_format(Path(record)):
                raise InputError(
                    f"{record!r} looks like a file's name, and would be learned as text. Give files in the settings, "
                    'or write {"text": ...}'
                )
            try:
                line = json.dumps(record, default=_as_builtin, ensure_ascii=False)
            except TypeError:
                line = json.dumps(_with_media_as_text(record), default=_as_builtin, ensure_ascii=False)
            if len(line) > MAX_RECORD:
                raise InputError(f"the record is longer than the limit of {MAX_RECORD:,} characters. Split it")
            check_depth(record)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{place(self.path, index)}: {error}") from None
        return line.encode(errors="surrogatepass")

    def read(self, on_read: OnRead | None = None) -> Iterator[Record]:
        for index, line in enumerate(self._lines):
            if on_read:
                on_read(len(line))
            yield Record(json.loads(line), self.path, index)


def _with_media_as_text(value: Any, is_media: bool = False) -> Any:
    """Paths, bytes and Pillow images are taken only where an item belongs. Anywhere else they would be learned."""
    if isinstance(value, Mapping):
        is_media = is_media or str(value.get("type")) in PART_TYPES
        return {key: _with_media_as_text(entry, is_media or key in PART_TYPES) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_with_media_as_text(entry, is_media) for entry in value]
    if is_media and (isinstance(value, bytes) or is_image_object(value)):
        return data_url(value if isinstance(value, bytes) else as_png(value))
    return os.fspath(value) if is_media and isinstance(value, os.PathLike) else value


def _as_builtin(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # arrays, tensors and their scalars
        return value.tolist()
    raise TypeError(f"it holds {reprlib.repr(value)}, and a record can hold only text, numbers, lists and dicts")


def read_records(
    paths: Paths | GivenRecords, *, is_header: IsHeader | None = None, on_read: OnRead | None = None
) -> Iterator[Record]:
    """The records of files, folders and patterns, in order. A file without any is an error.

    `is_header` recognises a table's header by its names, so that titles above it can be passed over.
    """
    if isinstance(paths, GivenRecords):
        yield from paths.read(on_read)
        return
    for path in find_files(paths):
        yield from file_records(path, is_header, on_read, logger.warning)


def file_records(path: Path, is_header: IsHeader | None, on_read: OnRead | None, warn: Warn) -> Iterator[Record]:
    line = 0
    for line, value in _values(path, is_header, on_read, warn):
        yield Record(value, path, line)
    if not line:
        raise InputError(f"{path} is empty: it holds no record")


def _values(path: Path, is_header: IsHeader | None, on_read: OnRead | None, warn: Warn) -> Iterator[tuple[int, Any]]:
    kind = named_format(path)
    if kind == "parquet":
        return parquet_rows(path, on_read)
    blocks = read_text(path, on_read)
    start = next(blocks, "")
    blocks = chain([start], blocks)
    if kind in ("csv", "tsv"):
        return csv_rows(path, blocks, "," if kind == "csv" else "\t", is_header, warn)
    if kind == "json" or _LOOKS_LIKE_JSON.match(start):  # editors like to add .txt to a name
        return json_values(path, blocks)
    return iter([(1, PlainText(blocks))] if start else [])
