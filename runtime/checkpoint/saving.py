"""Saving a model as a Hugging Face folder, and an adapter as a PEFT folder."""

import copy
import dataclasses
import logging
import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ... import functional as F
from ... import models, parallel
from ...functional.core.dispatch import implementations, resolve, say_once
from ...functional.ops.linear import Params
from ...functional.ops.weight_formats import quantized_leaves, side_leaf
from ...models import stored_names
from ...models.families import config_json
from ...models.families.family import Json
from ..media.preprocessing import FILES as PROCESSOR_FILES
from ..settings import user_path
from ..system.files import STAGING, staged, write_json
from ..text.tokenizer import TEMPLATE
from .dtypes import STORED, dtype_name, parse_dtype
from .exporting import Fetch, StoredTensors
from .loading import Checkpoint, Unread, load, load_unread
from .peft_reading import ADAPTER_WEIGHTS, with_adapted_encoders
from .peft_writing import peft_files
from .side_files import CARD, FROM_ADAPTER, copy_side_files, has_card, model_card
from .source import ADAPTER_CONFIG, CONFIG, Location, Source, describe
from .weight_files import INDEX, write_file, write_shards

log = logging.getLogger("deltafold")

_TEMPLATES = (TEMPLATE, "chat_template.json", "additional_chat_templates/*.jinja")
# What an earlier model in the folder may have left that would be read as part of the new one.
_REPLACED = (
    *("model*.safetensors", INDEX, "generation_config.json", *FROM_ADAPTER),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", *_TEMPLATES, *PROCESSOR_FILES),
)


def save(
    ckpt: Checkpoint, folder: Location, dtype: torch.dtype | str | None = None, plan: parallel.Plan | None = None
) -> None:
    """Write a model folder, with any adapter merged. Its names, side files and unused tensors are the source's.

    Args:
        ckpt: The model.
        folder: Where it goes. An earlier model there is replaced once this one is whole.
        dtype: What the weights are stored as. With None, each tensor has its source's dtype.
        plan: That of sharded parameters. All ranks then call this, and rank 0 writes each leaf as it is gathered.
    """
    _write(plan, ckpt.params, partial(_save, ckpt, Path(user_path(folder)), dtype, sharded=plan is not None))


def _write(plan: parallel.Plan | None, params: Params, write: Callable[[Fetch], None]) -> None:
    if plan is None:
        write(_whole)
        return

    def gathering(whole: Callable[[str], Tensor]) -> None:  # the trainer leaves what did not train in its files
        write(lambda path, leaf: leaf.read() if isinstance(leaf, Unread) else whole(path))

    plan.with_whole_leaves(params, gathering)


def _save(
    ckpt: Checkpoint,
    folder: Path,
    dtype: torch.dtype | str | None,
    fetch: Fetch,
    *,
    sharded: bool,
    run: F.Run = F.Run(),
    is_export: bool = False,
) -> None:
    source = ckpt.source or Source.in_memory(ckpt.config, ckpt.tokenizer)
    config = ckpt.config if "mtp" in ckpt.params else ckpt.config.with_mtp_heads(0)
    source, settings = _as_saved(source, config)
    if ckpt.tokenizer and ckpt.tokenizer.stop_tokens:
        settings = _with_stop_tokens(settings, ckpt.tokenizer.stop_tokens, is_new=source.settings is None)
    _check_leaves(config, ckpt.params, check_shapes=not sharded)
    tensors = StoredTensors(config, ckpt.params, source, parse_dtype(dtype), fetch, run)
    if source.fp8 and not tensors.fp8 and dtype is None:
        log.info("the FP8 weights are saved as %s; the dtype float8 would quantise them", dtype_name(tensors.dtype))
    with staged(folder, CONFIG, _REPLACED) as staging:
        write_shards(staging, tensors)
        copy_side_files(source, staging)
        ckpt.processor.save(staging, source.folder, is_needed=config.vision is not None)
        if ckpt.tokenizer is not None:  # after the side files, some of which it corrects
            ckpt.tokenizer.save(staging)
        if (is_export or has_card(source)) and not os.path.lexists(folder / CARD):  # one that is there is the user's
            (staging / CARD).write_text(_card(source, config, settings, ckpt.params, tensors), encoding="utf-8")
        unquantized = tensors.unquantized if tensors.fp8 else None
        write_json(staging / CONFIG, config_json.with_storage(settings, dtype_name(tensors.dtype), unquantized))


def _as_saved(source: Source, config: models.Config) -> tuple[Source, Json]:
    """The source under the names of the new folder, and that folder's `config.json`."""
    if source.tensors and not config.mtp_blocks:  # the source's MTP heads are copied, if their names still hold
        with_heads = dataclasses.replace(config, mtp_blocks=source.config.mtp_blocks)
        settings = config_json.to_json(with_heads, source.settings)
        if config_json.family_of(settings).naming == source.naming:
            return source, settings
    settings = config_json.to_json(config, source.settings)
    family = config_json.family_of(settings)
    if family.library != "transformers" and not (source.settings and config_json.family_of(source.settings) is family):
        say_once("no Hugging Face architecture describes this model, so only deltafold will load its folder")
    tensors = {name: x for name, x in source.tensors.items() if config.mtp_blocks or not stored_names.in_mtp(name)}
    return dataclasses.replace(source, naming=family.naming, tensors=tensors), settings


def save_adapter(
    ckpt: Checkpoint, folder: Location, plan: parallel.Plan | None = None, *, text_only: bool | None = None
) -> None:
    """Write the adapter that is attached to `ckpt.params` as a PEFT folder.

    Args:
        ckpt: The model with its adapter.
        folder: Where the adapter goes.
        plan: That of sharded parameters. All ranks then call this.
        text_only: True names the modules for `...ForCausalLM`, and False for `...ForConditionalGeneration`. With
            None they are named for the class of the base model's folder, which is what servers expect.
    """
    adapter, _ = models.lora.split(ckpt.params)
    if not adapter:
        raise F.InputError("these parameters have no adapter to save. Attach one with models.lora.attach.")
    path = Path(user_path(folder))
    # Beside a model, these files are the model's.
    stale = () if os.path.exists(path / CONFIG) else (*_TEMPLATES, "tokenizer_config.json", *PROCESSOR_FILES)

    def write(fetch: Fetch) -> None:
        whole = F.tree.map_with_path(lambda path, leaf: fetch(path, leaf).cpu(), adapter)
        settings, tensors = peft_files(ckpt.config, whole, ckpt.source, text_only)
        with staged(path, ADAPTER_CONFIG, stale) as staging:
            write_file(staging / ADAPTER_WEIGHTS, tensors)
            if ckpt.tokenizer and ckpt.tokenizer.given_template is not None:
                (staging / TEMPLATE).write_bytes(ckpt.tokenizer.given_template.encode())
            ckpt.processor.save(staging, ckpt.source.folder if ckpt.source else None)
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
    revision: str | None = None,
) -> None:
    """`load`, then `save` into a new folder with a model card, holding one leaf and one shard at a time.

    Args:
        source: The model, as for `load`.
        folder: A new or empty folder.
        adapter: An adapter to merge.
        dtype: What the weights are stored as.
        device: Where they are merged and cast.
        seed: The seed of a preset's weights.
        mesh: With one, the ranks first read a slice of the model each, all at once.
        run: Its back end multiplies out FP8 weights.
        revision: A branch, tag or commit of a hub model.
    """
    kind = torch.device(device).type
    implementations(resolve(run.backend, kind), kind)  # refuses a wrong one, even if no weight would need it
    path = Path(user_path(folder))
    dtype = parse_dtype(dtype)
    if os.path.exists(path) and (not path.is_dir() or set(os.listdir(path)) - {STAGING}):
        raise F.InputError(f"{folder} already exists and is not an empty folder. Export to a new one.")
    found = with_adapted_encoders(describe(source, mesh is None, adapter, revision).with_seed(seed), adapter)
    plan = None if mesh is None else parallel.plan(mesh, models.spec(found.config))
    if plan is None:
        ckpt = load_unread(found, device, adapter)
    else:
        ckpt = load(source, None, device, adapter, plan, seed, revision=found.revision)
    _write(plan, ckpt.params, partial(_save, ckpt, path, dtype, sharded=plan is not None, run=run, is_export=True))


def _whole(path: str, leaf: Tensor | Unread) -> Tensor:
    return leaf.read() if isinstance(leaf, Unread) else leaf.detach()


def _check_leaves(config: models.Config, params: Params, check_shapes: bool) -> None:
    spec = F.tree.paths(models.spec(config))
    leaves = F.tree.paths(models.lora.split(params)[1])
    quantized = quantized_leaves(params)
    for path, param in spec.items():
        if path not in leaves:
            raise F.InputError(f"the parameters lack {path}, which their config describes")
        if check_shapes and tuple(leaves[path].shape) != param.shape:
            raise F.InputError(
                f"{path} has the shape {list(leaves[path].shape)}, but the config implies {list(param.shape)}. "
                "Sharded parameters are saved with their plan."
            )
        if leaves[path].dtype not in STORED.values():
            raise F.InputError(f"{path} is {leaves[path].dtype}, but a model folder holds only floating-point weights")
        if leaves[path].dtype.itemsize == 1 and path not in quantized:
            raise F.InputError(f"{path} is in FP8 but has no scale. Quantise with models.fp8.quantize.")
    if extra := [path for path in leaves if path not in spec and not (path in quantized and side_leaf(path))]:
        raise F.InputError(f"the parameters hold {extra[0]}, which has no place in a model folder of their config")


def _card(source: Source, config: models.Config, settings: Json, params: Params, tensors: StoredTensors) -> str:
    count = sum(math.prod(param.shape) for param in F.tree.leaves(models.spec(config.with_encoders({}))))
    stored_as = dtype_name(tensors.dtype)
    facts = {
        "Architecture": f"`{settings['model_type']}`, with {count:,} parameters in the text model",
        "Weights": f"block FP8 and {stored_as}" if tensors.fp8 else stored_as,
    }
    if models.lora.split(params)[0]:
        facts["Adapter"] = "a LoRA adapter is merged into the weights"
    return model_card(source, facts, config_json.family_of(settings).library)


def _with_stop_tokens(settings: Json, stop_tokens: tuple[int, ...], is_new: bool) -> Json:
    """`settings` with no `eos_token_id` that the tokenizer does not stop at. Other programs would cut text there."""
    settings = copy.deepcopy(settings)
    for section in (settings, settings.get("text_config") or {}):
        named = section.get("eos_token_id")
        tokens = [] if named is None else named if isinstance(named, list) else [named]
        kept = [token for token in tokens if token in stop_tokens]
        if kept != tokens or (is_new and section is settings):
            section["eos_token_id"] = kept or stop_tokens[0]
    return settings
