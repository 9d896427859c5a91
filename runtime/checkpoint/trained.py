"""What a run's `checkpoints/step-N` says of its model: the model that the run began with, and the trained leaves."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ...functional import InputError
from .state import StoredState

_IDENTIFYING_FILES = ("config.json", "adapter_config.json", "*.safetensors", "*.distcp")
_SAMPLES = 256
_SAMPLE_BYTES = 512


def read_origin(state: StoredState) -> dict[str, Any]:
    """What the checkpoint keeps under the key `origin`, to find the frozen part of its model again."""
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


def has_fingerprint(folders: Sequence[Path], recorded: str) -> bool:
    """Whether the folders still hold what they held when their fingerprints, joined by spaces, were recorded."""
    return " ".join(map(folder_fingerprint, folders)) == recorded


def folder_fingerprint(folder: Path) -> str:
    """A hash of a model's or adapter's config and of samples of its weights: quick, and changed by any training."""
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _IDENTIFYING_FILES for path in folder.glob(pattern)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:32]
