"""From a path or a hub id to a local folder."""

import difflib
import logging
import os
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...functional import InputError
from ..settings import user_path
from . import modelscope
from .weight_files import SINGLE, WEIGHT_SUFFIXES, read_index

log = logging.getLogger("deltafold")

_HUB_ID = rf"(?:{modelscope.PREFIX})?\w[\w.-]*/\w[\w.-]*"
_WEIGHTS = [f"*{end}" for end in WEIGHT_SUFFIXES]
_CONFIG_FILES = ("config.json", "adapter_config.json")


def is_hub_id(name: str | os.PathLike[str]) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(_HUB_ID, name)) and not os.path.exists(name)


def is_on_modelscope(repository: str) -> bool:
    return repository.startswith(modelscope.PREFIX)


def revision_of(repository: str, folder: Path, asked: str | None) -> str:
    """Hugging Face names a snapshot after its commit. ModelScope does not say which commit a revision means."""
    return (asked or modelscope.DEFAULT_REVISION) if is_on_modelscope(repository) else folder.name


def is_recorded_revision(repository: str, revision: object) -> bool:
    """Whether `revision` has the form that `revision_of` gives for this repository."""
    return isinstance(revision, str) and (is_on_modelscope(repository) or bool(re.fullmatch(r"[0-9a-f]{40}", revision)))


def locate(name: str | os.PathLike[str], expected: str, revision: str | None = None) -> Path:
    """The folder that `name` means. That of a hub repository may lack the weights."""
    if is_hub_id(name):
        if is_on_modelscope(str(name)):
            return modelscope.download(str(name), revision, skip=[*_WEIGHTS, "*.onnx"])
        return _snapshot(str(name), revision)
    path = Path(os.path.abspath(user_path(name))) if name != "" else None
    if path and os.path.isdir(path):
        return path
    if path and os.path.isfile(path):
        raise InputError(f"{name} is a file. Give the folder that holds it: {path.parent}")
    text = os.fspath(name)
    if pinned := re.fullmatch(rf"({_HUB_ID})@(\S+)", text):
        raise InputError(f"{text!r} does not exist. To pin a hub model, give {pinned[1]} with --revision {pinned[2]}.")
    raise InputError(f"{text!r} does not exist.{_suggestion(text)} Give {expected}.")


def download_weights(repository: str, folder: Path, revision: str | None) -> None:
    index = read_index(folder)
    download_missing(repository, folder, set(index.values()) if index else [SINGLE], revision)


def download_missing(repository: str, folder: Path, names: Collection[str], revision: str | None = None) -> None:
    """Complete the snapshot `folder` with these weight files. If it has them all, the hub is not asked."""
    missing = sorted(name for name in names if not (folder / name).exists())
    if not missing:
        return
    log.info("downloading the weights of %s", repository)
    if is_on_modelscope(repository):
        modelscope.download(repository, revision, only=missing)
        return
    try:
        _download(repository, folder.name, bars=sys.stderr.isatty(), allow_patterns=missing)
    except Exception as error:  # the hub's errors share no base class with those of its HTTP library
        raise InputError(f"the cache lacks {missing[0]} of {repository}, and {_why(error)}") from None


def _snapshot(repository: str, revision: str | None) -> Path:
    """Fetch a repository's small files: those at its top level, and its further chat templates."""
    try:
        commit = _commit(repository, revision)
        folder = _download(repository, commit, ignore_patterns=["*/*", *_WEIGHTS])
        # The config is there already. It is named because the client warns when no file matches.
        return _download(repository, folder.name, allow_patterns=[*_CONFIG_FILES, "additional_chat_templates/*.jinja"])
    except Exception as error:
        reason = _why(error)
    # `snapshot_download` wants the repository's listing and every file on it. transformers caches neither.
    if cached := _cached_snapshot(repository, revision):
        if not _is_offline():
            log.warning("using the cached files of %s, since %s", repository, reason)
        return cached
    if revision is not None:
        raise InputError(f"the revision {revision!r} of {repository!r} is not in the cache, and {reason}")
    raise InputError(f"the folder {repository!r} does not exist.{_suggestion(repository)} Taken as a hub id, {reason}")


def _cached_snapshot(repository: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError):  # no repository could have this name
        for name in _CONFIG_FILES:
            if isinstance(path := try_to_load_from_cache(repository, name, revision=revision), str):
                return Path(path).parent
    return None


def _commit(repository: str, revision: str | None) -> str | None:
    """The commit that the repository's config comes from, which is the one that transformers loads.

    A mirror's model info may name a commit whose files it does not have, so that is not used.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    for name in _CONFIG_FILES:
        with suppress(EntryNotFoundError), _progress_bars(False):
            return Path(hf_hub_download(repository, name, revision=revision)).parent.name
    return revision


def _download(repository: str, revision: str | None, bars: bool = False, **patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    with _progress_bars(bars):
        return Path(snapshot_download(repository, revision=revision, **patterns))  # type: ignore[call-overload]


@contextmanager
def _progress_bars(allowed: bool) -> Iterator[None]:
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    if hides := not (allowed or are_progress_bars_disabled()):
        disable_progress_bars()
    try:
        yield
    finally:
        if hides:
            enable_progress_bars()


def _is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def _why(error: Exception) -> str:
    """The end of a sentence that says why the hub gave nothing."""
    if _is_offline():
        return "it cannot be downloaded while HF_HUB_OFFLINE is set."
    responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    if any(getattr(response, "status_code", None) in (401, 403, 404) for response in responses):
        return "the Hugging Face Hub does not have it, or needs you to log in for it (HF_TOKEN)."
    first_line = str(error).strip().partition("\n")[0]
    return f"the Hugging Face Hub did not give it: {first_line or type(error).__name__}"


def _suggestion(name: str) -> str:
    """A sentence that offers the existing folder whose path is most like `name`, if there is one."""
    path = Path()
    for part in Path(os.path.expanduser(name)).parts:
        try:
            matches = [part] if (path / part).is_dir() else difflib.get_close_matches(part, os.listdir(path), 1, 0.75)
        except OSError:
            return ""
        if not matches:
            return ""
        path /= matches[0]
    return f" Did you mean {path}?" if name and os.path.isdir(path) else ""
