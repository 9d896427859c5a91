"""Reading a folder's JSON files, and replacing its contents without ever losing them."""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ...functional import InputError

log = logging.getLogger("deltafold")

MAX_CONFIG_BYTES = 16 << 20
MAX_SIDE_FILE_BYTES = 256 << 20
MAX_NESTING = 32
STAGING = ".partial"
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx")


def read_json(path: Path, limit: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    """The JSON object in a file of at most `limit` bytes, in UTF-8 or UTF-16."""

    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) is not value and found[key] != value:
                raise ValueError(f"the key {key[:100]!r} has two different values")
        return found

    try:
        if not path.is_file():
            raise InputError(f"{path} is missing")
        if path.stat().st_size > limit:
            raise InputError(f"{path} is larger than {limit >> 20} MiB, the limit for this file")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    too_deep = InputError(f"{path} nests more than {MAX_NESTING} levels deep")
    try:
        value = json.loads(content, object_pairs_hook=without_conflicts)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object")
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return value


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Put the file's name before the message of a mistake found in its contents."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


@contextmanager
def staged(folder: Path, marker: str, replaces: tuple[str, ...] = ()) -> Iterator[Path]:
    """A place to write files, which move into `folder` once all are on disk. Until then `folder` keeps what it had.

    `marker`, without which nothing loads the folder, moves last. If an earlier save left one, its files that match the
    patterns `replaces` go; other files stay.
    """
    staging, created = folder / STAGING, not os.path.exists(folder)
    try:
        try:
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
            yield staging
            written = sorted((path for path in staging.rglob("*") if path.is_file()), key=lambda p: p.name == marker)
            for path in written:
                with path.open("rb") as file:
                    os.fsync(file.fileno())  # some file systems report a full disk only now
                (folder / path.relative_to(staging)).parent.mkdir(exist_ok=True)
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            if created:
                with suppress(OSError):
                    folder.rmdir()
            raise
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"cannot save to {folder}: {reason}. Nothing there was changed; free some space or choose another folder."
        ) from None
    if (folder / marker).exists():
        for old in [folder / marker, *(path for pattern in replaces for path in folder.glob(pattern))]:
            old.unlink(missing_ok=True)
    for path in written:
        path.replace(folder / path.relative_to(staging))
    shutil.rmtree(staging)


def copy_side_files(source: Path, folder: Path) -> None:
    """Copy what lies beside the weights: generation and preprocessor settings, licences, a decision model's config."""
    # The hub's cache links each file of a snapshot to a blob two levels up.
    homes = (source.resolve(), source.resolve().parent.parent / "blobs")
    for path in sorted(source.iterdir()):
        if path.name.startswith((".", "adapter_")) or path.name.endswith((*WEIGHT_SUFFIXES, ".index.json")):
            continue
        if not path.is_file() or path.name == "config.json":
            continue
        if path.stat().st_size > MAX_SIDE_FILE_BYTES:
            log.warning("%s is larger than %d MiB, and was not copied", path, MAX_SIDE_FILE_BYTES >> 20)
        elif not any(path.resolve().is_relative_to(home) for home in homes):
            log.warning("%s links to a file outside its folder, and was not copied", path)
        else:
            shutil.copyfile(path, folder / path.name)
