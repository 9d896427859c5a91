"""Rows of CSV, TSV and Parquet files, as dictionaries. A CSV cell is always text."""

import csv
import logging
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ...functional.core.errors import InputError
from .files import MAX_RECORD, OnRead, check_expansion, open_binary

logger = logging.getLogger("deltafold")

IsHeader = Callable[[list[str]], bool]

_HEADER_WITHIN = 20  # lines
_BATCH_BYTES = 1 << 28


def csv_rows(path: Path, blocks: Iterator[str], usual: str, is_header: IsHeader | None) -> Iterator[tuple[int, Any]]:
    """Each row with the line where it starts. `usual` is the delimiter that the file's name suggests."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    lines = _lines(path, blocks)
    top = list(islice(lines, _HEADER_WITHIN))
    if not any(map(str.strip, top)):
        return
    if top[0].startswith("```"):
        raise InputError(f"{path}, line 1: remove the Markdown fence around the table")
    skipped, delimiter = _find_header(top, usual, is_header)
    if any(re.search(r"\w", line) and not line.startswith("sep=") for line in top[:skipped]):
        logger.warning("%s: the header is on line %d; what stands above it is not read", path, skipped + 1)
    padded = delimiter != "\t" and f"{delimiter} " in top[skipped]
    size = 0

    def limited() -> Iterator[str]:
        nonlocal size
        for text in chain(top[skipped:], lines):
            if (size := size + len(text)) > MAX_RECORD:
                raise csv.Error(f"the row is longer than the limit of {MAX_RECORD:,} characters")
            yield text

    reader = csv.reader(limited(), delimiter=delimiter, strict=True, skipinitialspace=padded)
    header: list[str] = []
    line = skipped + 1
    try:
        for cells in reader:
            names = [cell.strip().lstrip("\ufeff") for cell in cells]
            if not header:
                header = names
                if twice := [name for index, name in enumerate(header) if name and name in header[:index]]:
                    raise InputError(f"{path}, line {line}: the header has {twice[0]!r} twice. Rename one")
            elif any(names) and names != header:  # joined files repeat their header
                yield line, _row(header, cells, f"{path}, line {line}", delimiter)
            line, size = skipped + reader.line_num + 1, 0
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: not a valid table row ({error}). "
            'A cell that has a quote in it must be in quotes itself, with the inner one doubled: "say ""hi"""'
        ) from None


def _row(header: list[str], cells: list[str], where: str, delimiter: str) -> dict[str, str]:
    width = max((index + 1 for index, name in enumerate(header) if name), default=0)
    if len(cells) < width or any(map(str.strip, cells[width:])):
        raise InputError(
            f"{where}: the header has {width} cells and this row has {len(cells)}. "
            f"Give every row all its cells, and put quotes around any that holds {delimiter!r} or a line break"
        )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _find_header(top: list[str], usual: str, is_header: IsHeader | None) -> tuple[int, str]:
    """How many lines stand above the header, and the delimiter."""
    candidates = []
    for index, line in enumerate(top):
        splits = {
            delimiter: [cell.strip() for cell in next(csv.reader([line[:10_000]], delimiter=delimiter), [])]
            for delimiter in (usual, *",;\t|")
        }
        delimiter = max(splits, key=lambda choice: len(splits[choice]))
        names = [name.strip('"') for name in splits[delimiter] if name]
        if is_header and is_header(names):
            return index, delimiter
        candidates.append((len(names), index, delimiter))
    # With no known name to go by, the header is the first line of several cells; a title has one.
    _, index, delimiter = max(candidates, key=lambda candidate: min(candidate[0], 2))
    return index, delimiter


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
    stored, expanded, row = path.stat().st_size, 0, 0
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
