"""Where an item's bytes are: in a file, or in its record. No address is ever fetched."""

import base64
import io
import os
import re
import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, unquote_to_bytes

from xxhash import xxh3_128

from ...functional.core.errors import InputError

Stored = Path | bytes

_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]+:(?=//|.*://)", re.IGNORECASE)
_LOCAL_URL = re.compile(r"file://(localhost)?(?=/)", re.IGNORECASE)
_LFS_POINTER = b"version https://git-lfs"


def library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise InputError("images, video and sound files need the extra: pip install 'deltafold[media]'") from None


def located(source: Any, folder: Path) -> Stored:
    """The file or the bytes that a path, a `data:` URL or a `file:` URL stands for."""
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str | os.PathLike) or not (text := os.fspath(source)):
        raise InputError(f"{reprlib.repr(source)} is neither a path nor a data: URL")
    if text[:5].lower() == "data:":
        return _data_of(text)
    if local := _LOCAL_URL.match(text):
        text = unquote(text[local.end() :])
    elif _ADDRESS.match(text):
        raise InputError(
            f"{text[:200]!r} is an address, and deltafold never fetches one. Download it and give its path, or give "
            "its contents as a data: URL"
        )
    path = (folder / os.path.expanduser(text)).absolute()
    if not os.path.isfile(path):
        problem = "is not a regular file" if os.path.exists(path) else "is missing"
        start = "" if os.path.isabs(text) else f". A relative path starts from {folder.absolute()}"
        raise InputError(f"the file {text[:200]!r} {problem}{start}")
    return path


def _data_of(url: str) -> bytes:
    head, comma, payload = url.partition(",")
    try:
        if not comma:
            raise ValueError("it has no comma")
        content = unquote_to_bytes(payload)
        return base64.b64decode(b"".join(content.split()), validate=True) if head.endswith(";base64") else content
    except ValueError as error:
        raise InputError(f"the URL {reprlib.repr(url)} is not valid ({error}). Write data:TYPE;base64,...") from None


def data_url(content: bytes) -> str:
    return "data:;base64," + base64.b64encode(content).decode()


def name_of(stored: Stored) -> str:
    return str(stored) if isinstance(stored, Path) else f"the embedded file of {len(stored):,} bytes"


@contextmanager
def reading(stored: Stored, expected: str) -> Iterator[BinaryIO]:
    """The bytes as a stream. Whatever goes wrong while they are read is an InputError that names them."""
    try:
        with stored.open("rb") if isinstance(stored, Path) else io.BytesIO(stored) as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise InputError("is a Git LFS pointer, not the data. Run `git lfs pull`")
            stream.seek(0)
            yield stream
    except InputError as error:
        raise InputError(f"{name_of(stored)} {error}") from None
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"cannot read {name_of(stored)}: {error.strerror}") from None
    except MemoryError:
        raise
    except Exception as error:  # decoders raise a dozen unrelated types for damaged input
        reason = getattr(error, "strerror", None) or re.sub(r" <_io\..*", "", str(error))
        raise InputError(f"{name_of(stored)} is damaged, or is not {expected} ({reason})") from None


def checksum(sources: Sequence[Stored]) -> str:
    digest = xxh3_128()
    for stored in sources:
        with reading(stored, "a file") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
