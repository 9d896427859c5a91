"""Checksums of files and of JSON objects. They notice accidents, and are no defence against someone who can write.

The hash is XXH3, which keeps up with memory; SHA-256 or CRC-32 would take longer than loading the same bytes.
"""

import json
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from xxhash import xxh3_128

from ...functional import InputError
from ...parallel import Mesh

T = TypeVar("T")

# A file's checksum is the hash of its blocks' hashes, so that threads and ranks can share one file. Stored checksums
# depend on this size.
BLOCK_BYTES = 16 << 20

_READ_BYTES = 256 << 10  # small enough to be hashed from the CPU's cache
_THREADS = 8
_COARSEST_CLOCK_NS = 2_000_000_000  # a file system may give two writes this far apart the same time


class FileStatus(NamedTuple):
    """Differs after any write that comes later than the file system's clock can blur."""

    path: Path
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path) -> "FileStatus":
        try:
            status = path.stat()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        return cls(path.absolute(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def file_checksums(paths: Sequence[Path], mesh: Mesh | None = None) -> list[str]:
    """Each file's checksum. With a `mesh`, all ranks call this, read a share each, and get the same outcome."""
    rank, ranks = (mesh.rank, mesh.layout.ranks) if mesh else (0, 1)

    def hash_share() -> list[tuple[int, bytes]]:
        files = [FileStatus.of(path) for path in paths]
        blocks = [(number, start) for number, file in enumerate(files) for start in range(0, file.size, BLOCK_BYTES)]
        share = blocks[len(blocks) * rank // ranks : len(blocks) * (rank + 1) // ranks]
        with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as threads:
            return list(threads.map(lambda block: (block[0], _block_hash(files[block[0]], block[1])), share))

    totals = [xxh3_128() for _ in paths]
    for share in on_all_ranks(mesh, hash_share):
        for number, digest in share:
            totals[number].update(digest)
    return [total.hexdigest() for total in totals]


def _block_hash(file: FileStatus, start: int) -> bytes:
    """A command asks about the same model or checkpoint several times. A file at rest is read only the first time."""
    is_at_rest = time.time_ns() - file.changed_ns > _COARSEST_CLOCK_NS
    return _remembered_hash(file, start) if is_at_rest else _read_and_hash(file, start)


def _read_and_hash(file: FileStatus, start: int) -> bytes:
    # Not a memory map, on which an unreadable sector would end the process instead of raising.
    digest = xxh3_128()
    buffer = memoryview(bytearray(_READ_BYTES))
    remaining = BLOCK_BYTES
    try:
        with file.path.open("rb", buffering=0) as stream:
            stream.seek(start)
            while count := stream.readinto(buffer[:remaining]):
                digest.update(buffer[:count])
                remaining -= count
    except OSError as error:
        raise InputError(f"cannot read {file.path}: {error.strerror}") from None
    return digest.digest()


_remembered_hash = lru_cache(1 << 18)(_read_and_hash)  # 4 TiB of files


def require_checksums(folder: Path, recorded: Mapping[str, str], mesh: Mesh | None = None) -> None:
    """Refuse `folder` unless its files, by name, have the `recorded` checksums."""
    found = file_checksums([folder / name for name in recorded], mesh)
    changed = [name for name, checksum in zip(recorded, found, strict=True) if checksum != recorded[name]]
    if changed:
        raise InputError(f"{folder} is damaged: the checksum does not match for {', '.join(changed)}")


def json_checksum(value: Any) -> str:
    return xxh3_128(json.dumps(value).encode()).hexdigest()


def with_checksum(content: dict[str, Any]) -> dict[str, Any]:
    """A JSON object with one more key, `checksum`, which covers the others."""
    return content | {"checksum": json_checksum(content)}


def require_own_checksum(content: Mapping[str, Any], path: Path, keys_without: Collection[str] = ()) -> None:
    """Refuse an object read from `path` unless it is as `with_checksum` made it.

    One that has exactly `keys_without` is from a release that wrote no checksum. It is not enough that `checksum` is
    absent, since the damage may lie in that word.
    """
    if keys_without and content.keys() == set(keys_without):
        return
    covered = {key: value for key, value in content.items() if key != "checksum"}
    if content.get("checksum") != json_checksum(covered):
        raise InputError(f"{path} is damaged or was edited: its checksum does not match")


def on_all_ranks(mesh: Mesh | None, action: Callable[[], T]) -> list[T]:
    """Every rank's picklable result of `action`. If any rank gets an `InputError`, all raise it, so that none waits."""
    if mesh is None:
        return [action()]
    outcome: T | InputError
    try:
        outcome = action()
    except InputError as error:
        outcome = error
    outcomes: list[Any] = mesh.from_all(outcome)
    for outcome in outcomes:
        if isinstance(outcome, InputError):
            raise outcome
    return outcomes
