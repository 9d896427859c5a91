"""A model that is given in Python. A run keeps it in files, because checkpoints and adapters build on their base."""

import dataclasses
import logging
import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ... import functional as F
from ... import models
from ...functional.ops.weight_formats import quantized_leaves
from ...models.families import config_json
from ..checkpoint import Checkpoint, Source, describe, save, save_adapter
from ..checkpoint.leaf_reader import open_reader
from ..checkpoint.loading import Unread
from ..checkpoint.peft_reading import read_adapter
from ..checkpoint.peft_writing import peft_files
from ..settings import Settings
from ..text import Tokenizer
from .defaults import rate_for_random_weights
from .run_folder import INITIAL_ADAPTER, INITIAL_MODEL
from .run_record import RECORD

log = logging.getLogger("deltafold")


def source_of(model: Any, seed: int) -> Source:
    """The config and tokenizer of the argument `model`, which is refused if it is no model."""
    if isinstance(model, models.Config):
        tokenizer = Tokenizer.byte_level(media=bool(model.encoders))  # as a preset has
        return Source.in_memory(model, tokenizer if tokenizer.vocab_size <= model.vocab_size else None, seed)
    if not isinstance(model, Checkpoint):
        hint = " Give a name or a path as `Settings.model`." if isinstance(model, str | os.PathLike) else ""
        raise F.InputError(
            f"`model` must be a models.Config or a runtime.Checkpoint, not {type(model).__name__}.{hint}"
        )
    if not isinstance(model.config, models.Config) or not isinstance(model.params, dict):
        raise F.InputError("`model` must be a runtime.Checkpoint(config, params, tokenizer), in that order.")
    config = model.config if "mtp" in model.params else model.config.with_mtp_heads(0)
    base = models.lora.split(model.params)[1]
    leaves, spec = F.tree.paths(base), F.tree.paths(models.spec(config))
    for path, param in spec.items():
        shape = getattr(leaves.get(path), "shape", None)
        if shape is None or tuple(shape) != param.shape:
            held = "lack it" if shape is None else f"have {tuple(shape)}. Give them whole, not as shards"
            raise F.InputError(f"the config of `model` has {path} of the shape {param.shape}, but its params {held}.")
    if extra := sorted(leaves.keys() - spec.keys() - quantized_leaves(base)):
        raise F.InputError(f"the params of `model` hold {extra[0]}, which its config does not describe.")
    source = model.source or Source.in_memory(config)
    return dataclasses.replace(
        source, config=config, tokenizer=model.tokenizer, adapter_folder=None, processor=model.processor
    )


def on_host(model: models.Config | Checkpoint | None) -> models.Config | Checkpoint | None:
    """`model`, fit to be sent to other ranks. A tensor on an accelerator would arrive on the same one in each."""
    if not isinstance(model, Checkpoint):
        return model
    return dataclasses.replace(model, params=F.tree.map(lambda leaf: leaf.detach().cpu(), model.params))


def check_savable(source: Source) -> None:
    """A run must not learn only at its end that its result cannot be written."""
    if not models.spec(source.config)["layers"]:  # a mistake in a layer's spec is raised here, in its own words
        raise F.InputError("`model` has no blocks. Give its config at least one.")
    try:
        config_json.to_json(source.config, source.settings)
    except F.InputError as error:
        raise F.InputError(f"`model` could not be saved: {error}") from None


def stored(model: models.Config | Checkpoint, settings: Settings, out: Path, is_new: bool) -> Settings:
    """Settings that name files which hold `model`: those that it was loaded from, or else new ones in `out`.

    In a run that is resumed, `settings` name such files already, and they must still match.
    """
    source = source_of(model, settings.seed)
    adapter, base = models.lora.split(model.params) if isinstance(model, Checkpoint) else ({}, None)
    if not is_new:
        if not _holds(describe(settings.model, True, revision=settings.revision), source, base):
            raise F.InputError(
                f"`model` has another config, tokenizer or weights than the model that the run in {out} began with. "
                "Give the same `model` again, or leave it out: the run knows where that is."
            )
        if adapter and not (settings.adapter and _holds_adapter(str(settings.adapter), source.config, adapter)):
            raise F.InputError(f"`model` has another adapter attached than the run in {out} began with.")
        return settings

    if adapter and (settings.adapter or settings.lora_rank):
        raise F.InputError("`model` has an adapter attached. Merge it first, or leave out `lora_rank` and `adapter`.")
    if source.is_preset and settings.lr is None:
        settings = dataclasses.replace(settings, lr=rate_for_random_weights(source.config))
    if _is_unchanged(source, base):
        settings = dataclasses.replace(settings, model=source.name, revision=source.revision)
    else:
        log.info("keeping a copy of the given model in %s", out / INITIAL_MODEL)
        _save_base(source, base, out / INITIAL_MODEL)
        settings = dataclasses.replace(settings, model=os.path.abspath(out / INITIAL_MODEL))
    if adapter:
        base_source = describe(settings.model, revision=settings.revision).with_encoders(source.config.encoders)
        save_adapter(Checkpoint(source.config, adapter, source.tokenizer, base_source), out / INITIAL_ADAPTER)
        settings = dataclasses.replace(settings, adapter=os.path.abspath(out / INITIAL_ADAPTER))
    return settings


def discard_unless_begun(out: Path) -> None:
    """A run that was refused leaves no copy behind."""
    if not (out / RECORD).exists():
        for name in INITIAL_MODEL, INITIAL_ADAPTER:
            shutil.rmtree(out / name, ignore_errors=True)


def _is_unchanged(source: Source, base: Any) -> bool:
    if source.is_preset:
        return False
    try:
        return _holds(describe(source.name, True, revision=source.revision), source, base)
    except F.InputError:  # its files are gone
        return False


def _holds(files: Source, source: Source, base: Any) -> bool:
    """Whether `files` hold the model of `source`, and exactly the parameters `base` unless those are None."""
    if not source.config.encoders.keys() <= files.processor.encoders.keys():
        return False
    files = files.with_encoders(source.config.encoders)
    tokenizers = [each.tokenizer and each.tokenizer.fingerprint for each in (files, source)]
    if tokenizers[0] != tokenizers[1] or config_json.to_json(files.config) != config_json.to_json(source.config):
        return False
    return base is None or _equal(_unread(files), base)


def _holds_adapter(folder: str, config: models.Config, adapter: Any) -> bool:
    """They are compared as they are stored, since saving evens out mixed ranks and scales."""
    both = read_adapter(folder, config)[1], F.tree.map(lambda leaf: leaf.detach().cpu(), adapter)
    return _equal(*(peft_files(config, each, None, None)[1] for each in both))


def _unread(source: Source) -> Any:
    reader = open_reader(source, None, "keep", 0)
    return F.tree.map_with_path(
        lambda path, param: Unread(param.shape, reader.dtype(path), partial(reader.read, path)), reader.spec
    )


def _equal(in_files: Any, given: Any) -> bool:
    first, second = F.tree.paths(in_files), F.tree.paths(given)
    return first.keys() == second.keys() and all(
        torch.equal((leaf.read() if isinstance(leaf, Unread) else leaf).float(), second[path].cpu().float())
        for path, leaf in first.items()
    )


def _save_base(source: Source, base: Any, folder: Path) -> None:
    """In the widest of the matrices' dtypes, so that nothing is rounded. A config's weights are drawn leaf by leaf."""
    dtype = None
    if base is not None and not quantized_leaves(base):
        pinned = {path for path, param in F.tree.paths(models.spec(source.config)).items() if param.dtype}
        dtypes = {leaf.dtype for path, leaf in F.tree.paths(base).items() if path not in pinned and leaf.ndim > 1}
        dtype = dtypes.pop() if dtypes in ({torch.bfloat16}, {torch.float16}) else torch.float32
    save(Checkpoint(source.config, base or _unread(source), source.tokenizer, source), folder, dtype)
