"""JSON files with their limits and format versions, and atomic writes.

There are three ways to write, and a crash or a full disk during any of them loses nothing that was there:
`write_files` for a few texts, `staged` for files that join others in a folder, and `publish` for a whole folder.
"""

import json
import os
import reprlib
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ...functional import InputError

MAX_CONFIG_BYTES = 16 << 20
MAX_NESTING = 32
STAGING = ".partial"


class NewerVersion(InputError):
    """A file that a later release wrote. It is not damaged, so nothing may pass over it or replace it."""


def read_bytes(path: Path, limit: int = MAX_CONFIG_BYTES) -> bytes:
    """The contents of a regular file of at most `limit` bytes."""
    try:
        if not path.is_file():
            raise InputError(f"{path} is missing")
        if path.stat().st_size > limit:
            raise InputError(f"{path} is larger than {limit >> 20} MiB, the limit for this file")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_json(path: Path, limit: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    """The JSON object in a file of at most `limit` bytes, in UTF-8 or UTF-16."""
    return parse_json(read_bytes(path, limit), path)


def parse_json(content: bytes, path: Path) -> dict[str, Any]:
    """The JSON object in `content`, which was read from `path`."""
    too_deep = InputError(f"{path} nests more than {MAX_NESTING} levels deep")
    try:
        value = json.loads(content, object_pairs_hook=_without_conflicts)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object")
    if nests_deeper(value, MAX_NESTING):
        raise too_deep
    return value


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            raise ValueError(f"the key {key[:100]!r} has two different values")
    return found


def nests_deeper(value: Any, limit: int) -> bool:
    """Whether `value` has more than `limit` levels of dicts and lists. It does not recurse."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limit):
        if not level:
            break
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)


def check_version(content: Any, path: Path, newest: int, format_name: str | None = None) -> None:
    """Refuse `content`, read from `path`, unless it has a `version` from 1 to `newest`, and any named `format`."""
    fields = content if isinstance(content, dict) else {}
    if format_name is not None and fields.get("format") != format_name:
        raise InputError(f"{path} was not written by deltafold, or is damaged: its format should be {format_name!r}")
    version = fields.get("version")
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is damaged: its format version is {reprlib.repr(version)}, not a number from 1 up")
    if version > newest:
        raise NewerVersion(f"{path} has version {version}, and this deltafold reads up to {newest}. Upgrade deltafold.")


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Put the file's name before the message of a mistake found in its contents."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def json_text(value: Any) -> str:
    return json.dumps(value, indent=2) + "\n"


def json_lines(values: Iterable[Any], ascii_only: bool = False) -> str:
    return "".join(json.dumps(value, ensure_ascii=ascii_only) + "\n" for value in values)


def write_json(path: Path, value: Any) -> None:
    """A plain write, for a file in a staging folder."""
    path.write_text(json_text(value), encoding="utf-8")


def require_new(path: Path, is_folder: bool = False) -> None:
    """Refuse, before any work is done, an `--out` that is taken or cannot be written. An empty folder is not taken."""
    is_empty_folder = is_folder and os.path.isdir(path) and not os.listdir(path)
    if os.path.lexists(path) and not is_empty_folder:
        raise InputError(f"{path} already exists. Remove it, or give another --out")
    require_writable(path)


def require_writable(folder: Path) -> None:
    nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise InputError(f"{nearest} is not a folder that you may write to. Give another --out")


@contextmanager
def writing(what: Path | str) -> Iterator[None]:
    """Turn a failure to write into an `InputError`."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write {what}: {error.strerror or error}. What was saved before is unharmed; "
            "free some space or choose a folder that you may write to."
        ) from None


def write_files(folder: Path, contents: Mapping[str, str | bytes]) -> None:
    """Write files into `folder`, by name. None takes its name until all are on disk.

    Text becomes UTF-8. A lone surrogate, which stands for a byte of a file name that is not UTF-8, is spelled as its
    escape, which JSON and YAML read back.
    """
    drafts = {name: folder / f".{number}.{os.getpid()}{STAGING}" for number, name in enumerate(contents)}
    try:
        with writing(", ".join(str(folder / name) for name in contents)):
            folder.mkdir(parents=True, exist_ok=True)
            for name, content in contents.items():
                encoded = content.encode(errors="backslashreplace") if isinstance(content, str) else content
                drafts[name].write_bytes(encoded)
                sync(drafts[name])
            for name, draft in drafts.items():
                draft.replace(folder / name)
    finally:
        for draft in filter(os.path.exists, drafts.values()):
            draft.unlink()


@contextmanager
def staged(folder: Path, marker: str, replaces: tuple[str, ...] = ()) -> Iterator[Path]:
    """A place to write files, which move into `folder` once all are on disk. Until then `folder` keeps what it had.

    `marker`, without which nothing loads the folder, moves last. If an earlier save left one, its files that match the
    patterns `replaces` go; other files stay.
    """
    staging = folder / STAGING
    is_new = not os.path.exists(folder)
    try:
        try:
            make_empty(staging)
            yield staging
            written = sorted(files_under(staging), key=lambda path: path.name == marker)
            for path in written:
                sync(path)
                (folder / path.relative_to(staging)).parent.mkdir(exist_ok=True)
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            if is_new:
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


def staging_for(folder: Path) -> Path:
    """Where the files are written that `publish` makes into `folder`."""
    return folder.with_name(f".{folder.name}{STAGING}")


def publish(folder: Path) -> None:
    """Put the staging folder on disk, and then in the place of `folder`."""
    staging = staging_for(folder)
    for path in (*staging.rglob("*"), staging):
        sync(path)
    if folder.exists():
        shutil.rmtree(_replaced(folder), ignore_errors=True)
        folder.rename(_replaced(folder))
    staging.rename(folder)
    sync(folder.parent)
    shutil.rmtree(_replaced(folder), ignore_errors=True)


def published(folder: Path) -> Path:
    """`folder`, or the one before it if a crash came between the two renames of `publish`."""
    return _replaced(folder) if not folder.exists() and _replaced(folder).exists() else folder


def _replaced(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.replaced")


def make_empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def sync(path: Path) -> None:
    """Put a file, or a folder's entries, on disk. Some file systems report a full disk only now."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
