"""Saving a model as a Hugging Face folder, and an adapter as a PEFT folder."""

import dataclasses
import logging
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ... import functional as F
from ... import models, parallel
from ...functional.core.dispatch import implementations, resolve
from ...functional.ops.linear import Params
from ...functional.ops.weight_formats import quantized_leaves, side_leaf
from ...models.families import config_json
from ..system.files import STAGING, copy_side_files, staged, write_json
from ..text.tokenizer import TEMPLATE
from .dtypes import dtype_name, parse_dtype
from .exporting import Fetch, StoredTensors
from .loading import Checkpoint, Location, Unread, load, load_unread
from .peft_reading import ADAPTER_WEIGHTS
from .peft_writing import peft_files
from .source import ADAPTER_CONFIG, CONFIG, Source, describe
from .weight_files import INDEX, write_file, write_shards

log = logging.getLogger("deltafold")

_FROM_ADAPTER = ("decision_config.json", "training_cases.json")
# What an earlier model in the folder may have left that would be read as part of the new one.
_REPLACED = (
    *("model*.safetensors", INDEX, "generation_config.json", *_FROM_ADAPTER),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "chat_template.j*"),
)


def save(
    ckpt: Checkpoint, folder: Location, dtype: torch.dtype | str | None = None, plan: parallel.Plan | None = None
) -> None:
    """Write a Hugging Face folder, with any adapter merged. An earlier model there is replaced once this one is whole.

    Names, expert layouts, side files and unused tensors are the source's, and with no `dtype` so are the dtypes.
    With a `plan`, all ranks call this, and rank 0 writes each leaf as it is gathered.
    """
    _write(plan, ckpt.params, partial(_save, ckpt, folder, dtype, plan is None, F.Run()))


def _write(plan: parallel.Plan | None, params: Params, write: Callable[[Fetch], None]) -> None:
    if plan is None:
        write(_whole)
    else:
        plan.with_whole_leaves(
            params, lambda whole: write(lambda path, leaf: leaf.read() if isinstance(leaf, Unread) else whole(path))
        )


def _save(
    ckpt: Checkpoint, folder: Location, dtype: torch.dtype | str | None, is_whole: bool, run: F.Run, fetch: Fetch
) -> None:
    source = ckpt.source or Source("", ckpt.config, ckpt.tokenizer)
    config = ckpt.config if "mtp" in ckpt.params else ckpt.config.with_mtp_heads(0)
    heads = len(config.mtp_blocks) or (len(source.config.mtp_blocks) if source.tensors else 0)
    settings = config_json.to_json(config.with_mtp_heads(heads), source.settings)
    if source.settings is None and ckpt.tokenizer and ckpt.tokenizer.stop_tokens:
        settings["eos_token_id"] = ckpt.tokenizer.stop_tokens[0]
    source = dataclasses.replace(source, naming=config_json.family_of(settings).naming)
    _check_leaves(config, ckpt.params, check_shapes=is_whole)
    tensors = StoredTensors(config, ckpt.params, source, parse_dtype(dtype), fetch, run)
    if source.fp8 and not tensors.fp8 and dtype is None:
        log.info("the FP8 weights are saved as %s; the dtype float8 would quantise them", dtype_name(tensors.dtype))
    with staged(Path(folder).expanduser(), CONFIG, _REPLACED) as staging:
        write_shards(staging, tensors)
        _copy_beside(source, staging)
        if ckpt.tokenizer is not None:
            ckpt.tokenizer.save(staging)
        unquantized = tensors.unquantized if tensors.fp8 else None
        write_json(staging / CONFIG, config_json.with_storage(settings, dtype_name(tensors.dtype), unquantized))


def save_adapter(
    ckpt: Checkpoint, folder: Location, plan: parallel.Plan | None = None, *, text_only: bool | None = None
) -> None:
    """Write the adapter that is attached to `ckpt.params` as a PEFT folder.

    Modules are named for the class that the base model's folder was saved from. `text_only=True` names them for
    `...ForCausalLM` instead, and False for `...ForConditionalGeneration`.
    """
    adapter, _ = models.lora.split(ckpt.params)
    if not adapter:
        raise F.InputError("these parameters have no adapter to save. Attach one with models.lora.attach.")
    path = Path(folder).expanduser()
    stale = () if os.path.exists(path / CONFIG) else (TEMPLATE,)  # beside a model, that file is the model's

    def write(fetch: Fetch) -> None:
        whole = F.tree.map_with_path(lambda path, leaf: fetch(path, leaf).cpu(), adapter)
        settings, tensors = peft_files(ckpt.config, whole, ckpt.source, text_only)
        with staged(path, ADAPTER_CONFIG, stale) as staging:
            write_file(staging / ADAPTER_WEIGHTS, tensors)
            if ckpt.tokenizer and ckpt.tokenizer.given_template is not None:
                (staging / TEMPLATE).write_bytes(ckpt.tokenizer.given_template.encode())
            write_json(staging / ADAPTER_CONFIG, settings)

    _write(plan, adapter, write)


def export(
    source: Location,
    folder: Location,
    adapter: Location | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str = "cpu",
    seed: int = 0,
    mesh: parallel.Mesh | None = None,
    run: F.Run = F.Run(),
) -> None:
    """`load`, then `save` into a new folder, holding one leaf and one shard at a time. `device` merges and casts.

    FP8 weights are multiplied out there by `run`'s back end. On a `mesh`, the ranks first read a slice of the model
    each, all at once.
    """
    kind = torch.device(device).type
    implementations(resolve(run.backend, kind), kind)  # refuses a wrong one, even if no weight would need it
    path, dtype = Path(folder).expanduser(), parse_dtype(dtype)
    if os.path.exists(path) and (not path.is_dir() or set(os.listdir(path)) - {STAGING}):
        raise F.InputError(f"{folder} already exists and is not an empty folder. Export to a new one.")
    plan = None if mesh is None else parallel.plan(mesh, models.spec(describe(source).config))
    ckpt = load(source, None, device, adapter, plan, seed) if plan else load_unread(source, device, adapter, seed)
    _write(plan, ckpt.params, partial(_save, ckpt, path, dtype, plan is None, run))


def _whole(path: str, leaf: Tensor | Unread) -> Tensor:
    return leaf.read() if isinstance(leaf, Unread) else leaf.detach()


def _check_leaves(config: models.Config, params: Params, check_shapes: bool) -> None:
    spec, leaves = F.tree.paths(models.spec(config)), F.tree.paths(models.lora.split(params)[1])
    quantized = quantized_leaves(params)
    for path, param in spec.items():
        if path not in leaves:
            raise F.InputError(f"the parameters lack {path}, which their config describes")
        if check_shapes and tuple(leaves[path].shape) != param.shape:
            raise F.InputError(
                f"{path} has the shape {list(leaves[path].shape)}, but the config implies {list(param.shape)}. "
                "Sharded parameters are saved with their plan."
            )
        if leaves[path].dtype.itemsize == 1 and path not in quantized:
            raise F.InputError(f"{path} is in FP8 but has no scale. Quantise with models.fp8.quantize.")
    if extra := [path for path in leaves if path not in spec and not (path in quantized and side_leaf(path))]:
        raise F.InputError(f"the parameters hold {extra[0]}, which has no place in a model folder of their config")


def _copy_beside(source: Source, staging: Path) -> None:
    if source.folder is not None and source.folder.is_dir():
        copy_side_files(source.folder, staging)
        own = {stored.file for stored in source.tensors.values()}
        for path in sorted(set(source.folder.glob("*.safetensors")) - own):
            log.warning("%s is not among the model's weight files, and was not copied", path)
    elif source.folder is not None:
        log.warning("%s is gone, so its side files are not in the saved model", source.folder)
    for name in _FROM_ADAPTER:
        if source.adapter_folder is not None and (source.adapter_folder / name).is_file():
            shutil.copyfile(source.adapter_folder / name, staging / name)
