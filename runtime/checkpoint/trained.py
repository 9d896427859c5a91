"""What a run's `checkpoints/step-N` says of its model: the model that the run began with, and the trained leaves."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ... import parallel
from ...functional import InputError
from ..system.checksums import file_checksums, json_checksum
from .state import StoredState

_IDENTIFYING_FILES = ("config.json", "adapter_config.json", "*.safetensors", "*.distcp")
_WHOLE_HASH = re.compile(r"(?<=[0-9a-f]{32})-[0-9a-f]{32}")
_SAMPLES = 256
_SAMPLE_BYTES = 512


def read_origin(state: StoredState) -> dict[str, Any]:
    """The values that `source.origin` gave when the checkpoint was saved."""
    origin = {path.removeprefix("origin."): value for path, value in state.values.items()}
    if not origin.keys() >= {"model", "seed", "fingerprint", "mtp_heads", "template"}:
        raise InputError(f"{state.folder} is a saved state, but no run's checkpoint. Read it with runtime.load_state.")
    return origin


def read_leaf(state: StoredState, path: str) -> Tensor:
    """A trained leaf at its best precision: the float32 master copy, where the run kept one."""
    key = next(key for key in (f"optimizer.master.{path}", f"params.{path}") if key in state.tensors)
    leaf = state.empty(key)
    state.fill({key: leaf})
    return leaf


def folder_fingerprint(folder: Path, mesh: parallel.Mesh | None = None) -> str:
    """Identifies a model's or adapter's config and weights. With a `mesh`, all ranks call this and share the reading.

    It is `SAMPLED-WHOLE`. The second hash covers every byte. The first is all that the first release recorded.
    """
    return f"{_sampled_hash(folder)}-{json_checksum(file_checksums(_identifying_files(folder), mesh))}"


def same_fingerprint(recorded: str | None, current: str | None) -> bool:
    """Whether nothing has changed, as far as `recorded` can tell. Fingerprints of other things must be equal."""
    return recorded == current or (current is not None and recorded == _WHOLE_HASH.sub("", current))


def has_fingerprint(folders: Sequence[Path], recorded: str) -> bool:
    """Whether the folders still hold what they held when their fingerprints, joined by spaces, were recorded."""
    measure = folder_fingerprint if _WHOLE_HASH.search(str(recorded)) else _sampled_hash
    return " ".join(measure(folder) for folder in folders) == recorded


def _identifying_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in _IDENTIFYING_FILES for path in folder.glob(pattern))


def _sampled_hash(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in _identifying_files(folder):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:32]
