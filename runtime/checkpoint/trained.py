"""A run's `checkpoints/step-N` as a model: the model that the run began with, under the leaves that it trained."""

import dataclasses
import hashlib
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ... import functional as F
from ... import models
from ...models import stored_names
from ...models.stored_names import Piece
from .leaf_reader import Box, LeafReader
from .source import ADAPTER_CONFIG, CONFIG, Source, describe
from .state import StoredState

_SAMPLES, _SAMPLE_BYTES = 256, 512


def origin(name: str, source: Source, heads: int) -> dict[str, Any]:
    """What a checkpoint keeps, under the key `origin`, to find the frozen part of its model again."""
    seed, template = source.seed, source.tokenizer and source.tokenizer.given_template
    return {"model": name, "seed": seed, "fingerprint": fingerprint(source), "mtp_heads": heads, "template": template}


def describe_trained(folder: Path, weights: bool) -> Source:
    stored = StoredState(folder)
    began = {path.removeprefix("origin."): value for path, value in stored.values.items()}
    if not began.keys() >= {"model", "seed", "fingerprint", "mtp_heads", "template"}:
        raise F.InputError(f"{folder} is a saved state, but no run's checkpoint. Read it with runtime.load_state.")
    try:
        base = describe(str(began["model"]), weights)
    except RecursionError:
        raise F.InputError(f"{folder} names itself as the model that it began with") from None
    except F.InputError as error:
        raise F.InputError(f"{folder} needs the model that its run began with, at the same place: {error}") from None
    if (weights or base.tensors) and fingerprint(base) != began["fingerprint"]:
        raise F.InputError(f"{folder} was trained from {began['model']}, which has changed since. Put it back.")
    config, tokenizer = base.config.with_mtp_heads(began["mtp_heads"]), base.tokenizer
    if tokenizer and began["template"] is not None:
        tokenizer = tokenizer.with_template(began["template"])
    source = dataclasses.replace(base.with_seed(began["seed"]), config=config, tokenizer=tokenizer)
    if (folder / ADAPTER_CONFIG).exists():
        return dataclasses.replace(source, adapter_folder=folder)
    trained = {path.removeprefix("params."): stored for path in stored.tensors if path.startswith("params.")}
    return dataclasses.replace(source, name=str(folder), trained={**base.trained, **trained})


def fingerprint(source: Source) -> str:
    folders = [*filter(None, [source.folder]), *dict.fromkeys(state.folder for state in source.trained.values())]
    return " ".join(map(folder_fingerprint, folders)) or source.name


def folder_fingerprint(folder: Path) -> str:
    """A hash of a model's or adapter's config and of samples of its weights: quick, and changed by any training."""
    digest = hashlib.sha256()
    patterns = (CONFIG, ADAPTER_CONFIG, "*.safetensors", "*.distcp")
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:32]


def open_reader(source: Source, dtype: torch.dtype | None, fp8_mode: str, seed: int) -> LeafReader:
    reader = _TrainedReader if source.trained else LeafReader
    return reader(source, dtype, fp8_mode, seed if source.seed is None else source.seed)


class _TrainedReader(LeafReader):
    def __init__(self, source: Source, dtype: torch.dtype | None, fp8_mode: str, seed: int) -> None:
        spec = F.tree.paths(models.spec(source.config))
        for path, state in source.trained.items():
            if path not in spec or tuple(state.tensors[f"params.{path}"].size) != spec[path].shape:
                raise F.InputError(f"{state.folder} holds {path}, which does not fit the model that it began with")
        self._trained_pieces = {piece.name for path in source.trained for piece in source.pieces(path, spec[path])}
        self._leaf: Callable[[str], Tensor] = lru_cache(1)(lambda path: _read(source.trained[path], path))
        super().__init__(source, dtype, fp8_mode, seed)

    def _raw(self, path: str, piece: Piece, box: Box) -> Tensor:
        if piece.name not in self._trained_pieces:
            return super()._raw(path, piece, box)
        return self._leaf(path)[piece.slices][box]

    def _is_fp8(self, piece: Piece) -> bool:
        return piece.name not in self._trained_pieces and super()._is_fp8(piece)

    def _check(self, piece: Piece) -> list[str]:
        if piece.name not in self._trained_pieces:
            return super()._check(piece)
        return [piece.name, stored_names.scale_name(piece.name)]


def _read(state: StoredState, path: str) -> Tensor:
    """A leaf at its best precision: the float32 master copy, where the run kept one."""
    key = next(key for key in (f"optimizer.master.{path}", f"params.{path}") if key in state.tensors)
    leaf = state.empty(key)
    state.fill({key: leaf})
    return leaf
