"""Finding data files, and reading them as text however they were compressed or encoded."""

import codecs
import glob
import gzip
import io
import logging
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from ...functional.core.errors import InputError
from ..settings import user_path

logger = logging.getLogger("deltafold")

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
OnRead = Callable[[int], None]  # told how many more bytes of a file are done

MAX_RECORD = 1 << 24  # characters
MAX_EXPANSION = 300  # of compressed data past MAX_RECORD bytes. Text expands 3 to 30 times; gzip can reach 1,030
FORMATS = {
    **{".txt": "text", ".json": "json", ".jsonl": "json", ".ndjson": "json"},
    **{".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".parquet": "parquet"},
}

_BLOCK = 1 << 16
_GZIP = b"\x1f\x8b"
_METADATA = {"dataset_info", "dataset_infos", "dataset_dict", "readme", "license"}
_MARKS = (
    *((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF32_BE, "utf-32")),
    *((codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16")),
)
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV or text",
    b"%PDF-": "a PDF. Extract its text first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    b"PAR1": "Parquet. Give it a name that ends in .parquet, without gzip",
    _GZIP: "compressed twice. Unpack it once",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def find_files(paths: Paths) -> list[Path]:
    """The files that `paths` name: a folder stands for the data files under it, a pattern for its matches."""
    return [path for files in files_of_each(paths) for path in files]


def files_of_each(paths: Paths) -> list[list[Path]]:
    """`find_files` for each name by itself."""
    found = [_files_named(name) for name in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not found:
        raise InputError("no data file was given")
    counts = Counter(path.resolve() for files in found for path in files)
    if repeated := [path for path, count in counts.items() if count > 1]:
        others = f", and {len(repeated) - 1:,} more files are repeated too" if repeated[1:] else ""
        logger.warning(
            "%s is given %d times, so its records count as often%s.", repeated[0], counts[repeated[0]], others
        )
    return found


def _files_named(name: str | os.PathLike[str]) -> list[Path]:
    path = Path(user_path(name, "the data file"))
    matches = [path] if os.path.exists(path) else sorted(map(Path, glob.glob(str(path), recursive=True)))
    if not matches:
        raise InputError(f"there is no data file or folder {path}")
    found = []
    for match in matches:
        if not (match.is_dir() or match.is_file()):
            raise InputError(f"{match} is not a regular file. Data is read more than once, so save it to one")
        found += _data_files_in(match) if match.is_dir() else [match]
    return found


def _data_files_in(folder: Path) -> list[Path]:
    data: list[Path] = []
    others: list[Path] = []
    for path in sorted(folder.rglob("*")):
        is_searched = path.is_dir() and not path.is_symlink()  # a link to a folder is not followed, so it is reported
        if not is_searched and not any(part.startswith(".") for part in path.relative_to(folder).parts):
            is_data = named_format(path) and path.stem.lower() not in _METADATA and path.is_file()
            (data if is_data else others).append(path)
    if not data:
        raise InputError(f"{folder} holds no data file ({', '.join(FORMATS)}, or one of those with .gz)")
    if others:
        names = ", ".join(path.name for path in others[:5]) + (", ..." if others[5:] else "")
        logger.warning("Not read as data in %s: %s", folder, names)
    return data


def named_format(path: Path) -> str | None:
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def open_binary(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def check_expansion(path: Path, stored: int, expanded: int) -> None:
    if expanded > max(MAX_RECORD, MAX_EXPANSION * stored):
        raise InputError(
            f"{path} expands to more than {MAX_EXPANSION} times its size. If it is sound, give it as plain text or JSON"
        )


def read_text(path: Path, on_read: OnRead | None = None) -> Iterator[str]:
    """The file's text in blocks, without a byte-order mark and with every line ending as \\n."""
    decoder = None
    line = 1
    for block in _read_bytes(path, on_read):
        if decoder is None:
            encoding = _encoding(path, block)
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise InputError(
                f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not valid {error.encoding.upper()}. "
                "The file is damaged or in another encoding, such as Windows-1252 or GBK. Save it as UTF-8"
            ) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(f"{path}, line {line}: found a NUL byte, so this is not a text file, or it is damaged")
        line += text.count("\n")
        if text:
            yield text


def _encoding(path: Path, start: bytes) -> str:
    for signature, advice in _FOREIGN.items():
        if start.startswith(signature):
            raise InputError(f"{path} is {advice}")
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) < len(start) / 20:  # UTF-16 with no mark
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def _read_bytes(path: Path, on_read: OnRead | None) -> Iterator[bytes]:
    """Decompressed blocks, the last one empty."""
    with open_binary(path) as stored:
        is_gzip = stored.read(2) == _GZIP
        stored.seek(0)
        source = gzip.GzipFile(fileobj=stored) if is_gzip else stored
        try:
            if is_gzip:  # a first pass costs little next to tokenising, and refuses a bad file before any of that
                while source.read(1 << 20):
                    check_expansion(path, stored.tell(), source.tell())
                source.seek(0)
            done = 0
            while block := source.read(_BLOCK):
                if on_read:
                    on_read(stored.tell() - done)
                    done = stored.tell()
                yield block
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{path} is damaged or cut short ({error}). Copy or download it again") from None
        yield b""
