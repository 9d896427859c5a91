"""Rows of CSV, TSV and Parquet files, as dictionaries. A CSV cell is always text."""

import csv
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ...functional.core.errors import InputError
from .files import MAX_RECORD, OnRead, check_expansion, open_binary

IsHeader = Callable[[list[str]], bool]
Warn = Callable[[str], None]

_HEADER_WITHIN = 20  # lines
_BATCH_BYTES = 1 << 28
_QUOTING = 'A cell that has a quote in it must be in quotes itself, with the inner one doubled: "say ""hi"""'


def csv_rows(
    path: Path, blocks: Iterator[str], usual: str, is_header: IsHeader | None, warn: Warn
) -> Iterator[tuple[int, Any]]:
    """Each row with the line where it starts. `usual` is the delimiter that the file's name suggests."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    lines = _lines(path, blocks)
    top = list(islice(lines, _HEADER_WITHIN))
    if not any(map(str.strip, top)):
        return
    if top[0].startswith("```"):
        raise InputError(f"{path}, line 1: remove the Markdown fence around the table")
    skipped, delimiter = _find_header(path, top, usual, is_header)
    if any(re.search(r"\w", line) and not line.startswith("sep=") for line in top[:skipped]):
        warn(f"{path}: the header is on line {skipped + 1}; what stands above it is not read")
    header: list[str] = []
    width = 0
    has_warned = False
    for line, cells, spelled in _parsed(path, chain(top[skipped:], lines), skipped + 1, delimiter, top[skipped]):
        names = [cell.strip().lstrip("\ufeff") for cell in cells]
        where = f"{path}, line {line}"
        if not header:
            header = names
            width = max((index + 1 for index, name in enumerate(header) if name), default=0)
            if twice := [name for name, count in Counter(header).items() if name and count > 1]:
                raise InputError(f"{where}: the header has {twice[0]!r} twice. Rename one")
        elif any(names) and names != header:  # joined files repeat their header
            if len(cells) < width or any(names[width:]):
                raise InputError(
                    f"{where}: the header has {width} cells and this row has {len(cells)}. "
                    f"Give every row all its cells, and put quotes around any that holds {delimiter!r} or a line break"
                )
            if '"' not in top[skipped] and (doubt := _doubt_of_quotes(where, cells, spelled, delimiter)):
                if not has_warned:
                    warn(doubt)
                has_warned = True
            yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _parsed(
    path: Path, lines: Iterator[str], line: int, delimiter: str, header: str
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each row's first line, its cells, and the lines that spell it."""
    spelled: list[str] = []
    size = 0

    def limited() -> Iterator[str]:
        nonlocal size
        for text in lines:
            if (size := size + len(text)) > MAX_RECORD:
                raise csv.Error(f"the row is longer than the limit of {MAX_RECORD:,} characters")
            spelled.append(text)
            yield text

    is_padded = delimiter != "\t" and f"{delimiter} " in header
    try:
        for cells in csv.reader(limited(), delimiter=delimiter, strict=True, skipinitialspace=is_padded):
            yield line, cells, spelled
            line += len(spelled)
            spelled = []
            size = 0
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: not a valid table row ({error}). {_QUOTING}") from None


def _doubt_of_quotes(where: str, cells: list[str], spelled: list[str], delimiter: str) -> str | None:
    """Whether a row could also be read with its quotes as text. CSV defines quotes, but many TSV files know none."""
    if len(spelled) == 1:
        if delimiter == "\t" and '"' in spelled[0] and not any('"' in cell or "\t" in cell for cell in cells):
            return f"{where}: quotes around a cell are not read as part of its text. {_QUOTING}"
        return None
    if not all(text.count(delimiter) == len(cells) - 1 for text in spelled if text != "\n"):
        return None
    problem = f"{where}: a quote joins {len(spelled)} lines into one row, but each of them could be a row by itself."
    if delimiter == "\t":
        raise InputError(f"{problem} {_QUOTING}. If they are one row, save the table as CSV or JSON Lines")
    return f"{problem} {_QUOTING}" if len(spelled) > 2 and len(cells) > 1 else None


def _find_header(path: Path, top: list[str], usual: str, is_header: IsHeader | None) -> tuple[int, str]:
    """How many lines stand above the header, and the delimiter."""
    rows = []
    delimiters = []
    for index, line in enumerate(top):
        splits = {choice: _cells("" if line.startswith("sep=") else line, choice) for choice in (usual, *",;\t|")}
        delimiters.append(max(splits, key=lambda choice: len(splits[choice])))
        rows.append(splits[delimiters[-1]])
        if is_header and is_header([name for name in rows[-1] if name]):
            _require_titles(path, rows, top[index + 1 : index + 2])
            return index, delimiters[index]
    # With no known name to go by, the header is the first line of several cells; a title has one.
    index = max(range(len(rows)), key=lambda number: min(sum(map(bool, rows[number])), 2))
    return index, delimiters[index]


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip().strip('"') for cell in next(csv.reader([line[:10_000]], delimiter=delimiter), [])]


def _require_titles(path: Path, rows: list[list[str]], following: list[str]) -> None:
    """The last of `rows` has known names. If a line above it could be the header too, it may just be data."""
    *above, header = rows
    least = min(2, sum(map(bool, header)))
    rivals = [index for index, row in enumerate(above) if len(row) >= len(header) and sum(map(bool, row)) >= least]
    is_set_apart = len(rivals) == 1 and not any(above[-1]) and any(map(str.strip, following))
    if rivals and not is_set_apart:
        raise InputError(
            f"{path}: the header could be line {rivals[0] + 1}, {reprlib.repr(above[rivals[0]])}, or line {len(rows)}, "
            f"{reprlib.repr(header)}. If it is the first, say which of its columns to read. Otherwise remove the "
            "lines above the header"
        )


def _lines(path: Path, blocks: Iterator[str]) -> Iterator[str]:
    parts: list[str] = []
    count = 0
    for block in blocks:
        *whole, rest = block.split("\n")
        for text in whole:
            yield "".join([*parts, text, "\n"])
            parts = []
        parts.append(rest)
        count += len(whole)
        if sum(map(len, parts)) > MAX_RECORD:
            raise InputError(f"{path}, line {count + 1}: the row is longer than the limit of {MAX_RECORD:,} characters")
    if any(parts):
        yield "".join(parts)


def _without_filler(value: Any, is_row: bool = True) -> Any:
    """Parquet gives each nested object the keys of all the others, as nulls. A template would print them."""
    if isinstance(value, dict):
        return {key: _without_filler(entry, False) for key, entry in value.items() if is_row or entry is not None}
    return [_without_filler(entry, False) for entry in value] if isinstance(value, list) else value


def parquet_rows(path: Path, on_read: OnRead | None) -> Iterator[tuple[int, Any]]:
    """Each row with its number."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"reading {path} needs pyarrow: pip install 'deltafold[parquet]'") from None
    stored = path.stat().st_size
    expanded = 0
    row = 0
    with open_binary(path) as source:
        try:
            table = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            sizes = [table.metadata.row_group(index).total_byte_size for index in range(table.num_row_groups)]
            check_expansion(path, stored, sum(sizes))
            # A value is stored once however many cells hold it, so each cell could be as large as its whole group.
            batch_size = max(1, min(64, _BATCH_BYTES // max([1, *sizes])))
            for batch in table.iter_batches(batch_size, use_threads=False):
                check_expansion(path, stored, expanded := expanded + batch.nbytes)
                for index in range(len(batch)) if batch.nbytes > MAX_RECORD else ():
                    if batch.slice(index, 1).nbytes > MAX_RECORD:
                        raise InputError(
                            f"{path}, row {row + index + 1}: longer than the limit of {MAX_RECORD:,} bytes"
                        )
                yield from enumerate(map(_without_filler, batch.to_pylist()), row + 1)
                row += len(batch)
                if on_read:
                    on_read(stored * len(batch) // table.metadata.num_rows)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError, OverflowError) as error:
            raise InputError(f"{path} is not a readable Parquet file: {error}") from None
