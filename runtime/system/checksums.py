"""Checksums of files and of JSON objects. They notice accidents, and are no defence against someone who can write.

The hash is XXH3, which keeps up with memory; SHA-256 or CRC-32 would take longer than loading the same bytes.
"""

import json
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from xxhash import xxh3_128

from ...functional import InputError
from ...parallel import Mesh
from .files import NewerVersion, check_version

T = TypeVar("T")

# Files are hashed in blocks, so that threads and ranks can share one, and a part of one can be checked. Stored
# checksums depend on this size.
BLOCK_BYTES = 16 << 20
THREADS = 8

_READ_BYTES = 256 << 10  # small enough to be hashed from the CPU's cache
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


class Block(NamedTuple):
    path: Path
    start: int


def block_checksums(paths: Sequence[Path], mesh: Mesh | None = None) -> list[list[str]]:
    """For each file, those of its blocks. With a `mesh`, all ranks call this, read a share each, and get the same."""
    sizes = on_all_ranks(mesh, lambda: [FileStatus.of(path).size for path in paths])[0]
    starts = [range(0, size, BLOCK_BYTES) for size in sizes]
    blocks = [Block(path, start) for path, in_file in zip(paths, starts, strict=True) for start in in_file]
    with _hashing(blocks, mesh, spare_cores=0) as wait:
        found = iter(wait())
    return [list(islice(found, len(in_file))) for in_file in starts]


def file_checksums(paths: Sequence[Path], mesh: Mesh | None = None) -> list[str]:
    """Each file's checksum, which is the hash of its blocks'."""
    return [xxh3_128(bytes.fromhex("".join(blocks))).hexdigest() for blocks in block_checksums(paths, mesh)]


def require_blocks(
    folder: Path, recorded: Mapping[Block, str], mesh: Mesh | None, reading: Callable[[], None] | None = None
) -> None:
    """Refuse `folder` unless blocks of its files have the `recorded` checksums.

    `reading` runs while they are hashed. If it fails, damage is named first, as the likely cause.
    """
    with _hashing(list(recorded), mesh, spare_cores=int(reading is not None)) as wait:
        try:
            on_all_ranks(mesh, reading or (lambda: None))
        except InputError:
            _refuse_changed(folder, recorded, wait())
            raise
        _refuse_changed(folder, recorded, wait())


@contextmanager
def _hashing(blocks: Sequence[Block], mesh: Mesh | None, spare_cores: int) -> Iterator[Callable[[], list[str]]]:
    """Starts threads on this rank's share of `blocks`. It gives a function that waits for the checksums of all."""
    rank, ranks = (mesh.rank, mesh.layout.ranks) if mesh else (0, 1)
    share = blocks[len(blocks) * rank // ranks : len(blocks) * (rank + 1) // ranks]
    threads = ThreadPoolExecutor(max(1, min(THREADS, (os.cpu_count() or 1) - spare_cores)))
    try:
        hashes = threads.map(lambda block: _block_hash(FileStatus.of(block.path), block.start).hex(), share)
        yield lambda: list(chain.from_iterable(on_all_ranks(mesh, lambda: list(hashes))))
    finally:
        threads.shutdown(cancel_futures=True)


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


def require_checksums(folder: Path, recorded: Mapping[str, str]) -> None:
    """Refuse `folder` unless its files, by name, have the `recorded` checksums."""
    whole_files = {Block(folder / name, 0): checksum for name, checksum in recorded.items()}
    _refuse_changed(folder, whole_files, file_checksums([folder / name for name in recorded]))


def _refuse_changed(folder: Path, recorded: Mapping[Block, str], found: Sequence[str]) -> None:
    changed = (block.path for block, checksum in zip(recorded, found, strict=True) if checksum != recorded[block])
    if names := ", ".join(dict.fromkeys(path.relative_to(folder).as_posix() for path in changed)):
        raise InputError(f"{folder} is damaged: the checksum does not match for {names}")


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


def require_version_and_checksum(
    content: Mapping[str, Any], path: Path, newest: int, format_name: str, keys_without: Collection[str]
) -> None:
    """`check_version` and `require_own_checksum`. A newer version is believed only if no checksum speaks against it."""
    try:
        check_version(content, path, newest, format_name)
    except NewerVersion as newer:
        try:
            require_own_checksum(content, path, content.keys() - {"checksum"})
        except InputError as damage:
            claim = f"It says version {content['version']}, and this deltafold reads up to {newest}"
            raise InputError(f"{damage}. {claim}") from None
        raise newer from None
    require_own_checksum(content, path, keys_without)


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
