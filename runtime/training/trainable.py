"""Bring a model to the device as the leaves that train and those that do not, and write out what was learned."""

import logging
import math
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ... import functional as F
from ... import models
from ...functional.core.tree import Tree
from ...functional.ops.lora import is_adapter_path
from ...functional.ops.weight_formats import quantized_leaves
from ..checkpoint import Checkpoint, Source, save, save_adapter
from ..checkpoint.leaf_reader import open_reader
from ..checkpoint.loading import Unread, fp8_serves
from ..checkpoint.peft_reading import read_adapter
from ..settings import Settings
from .worker import Worker, config_with_heads

log = logging.getLogger("deltafold")


@dataclass
class Weights:
    """Prediction heads beyond the run's depth are in neither tree, and are never read."""

    config: models.Config  # with any heads that were added
    trainable: Tree
    frozen: Tree
    masters: dict[str, Tensor]  # float32 copies of the 16-bit trainable leaves, in mixed precision
    shapes: dict[str, tuple[int, ...]]  # of the whole trainable leaves, of which a rank may hold a part

    def describe(self) -> str:
        sizes = {path: math.prod(shape) for path, shape in self.shapes.items()}
        total = sum(math.prod(leaf.shape) for leaf in F.tree.leaves(models.spec(self.config)))
        adapted = Counter(path.split(".")[-2] for path in sizes if is_adapter_path(path) and path.endswith(".a"))
        where = f": LoRA on {', '.join(f'{count} {name}' for name, count in adapted.items())}" if adapted else ""
        count = sum(sizes.values())
        return f"{count:,} parameters in {len(sizes)} tensors, {count / total:.2%} of the model's {total:,}{where}"


def compute_dtype(settings: Settings) -> torch.dtype:
    return torch.bfloat16 if settings.dtype == "float8" else getattr(torch, str(settings.dtype))


def load_weights(source: Source, settings: Settings, worker: Worker, held: Tree = None) -> Weights:
    """The weights of `source`, or the parameters `held` in their place. Those that train are always copies."""
    compute = compute_dtype(settings)
    exact = torch.float32 if settings.precision == "mixed" else compute
    adapter, held = ({}, None) if held is None else models.lora.split(held)
    adapter, shapes = _adapter(source, settings, worker, adapter)

    def trains(path: str, _: object) -> bool:
        return is_adapter_path(path) if adapter else path.startswith("mtp.") or not settings.mtp_only

    def load(dtype: torch.dtype, trainable: bool) -> Tree:
        quantized = settings.dtype == "float8" and not trainable and fp8_serves(worker.device)
        if held is None:
            reader = open_reader(source, dtype, "quantize" if quantized else "expand", settings.seed)
            spec = F.tree.partition(trains, _in_use(reader.spec, settings))[not trainable]
            return F.tree.map_with_path(lambda path, _: worker.read(reader, path), spec)
        part = F.tree.partition(trains, _in_use(held, settings))[not trainable]
        part = models.fp8.quantize(source.config, part) if quantized else models.fp8.expand(part, dtype)
        return _cast(worker.place(part), source.config, dtype, copy=trainable)

    params = F.tree.merge(load(compute, trainable=False), {} if adapter else load(exact, trainable=True))
    config = config_with_heads(source.config, settings)
    if config != source.config:
        _, params = models.add_mtp(source.config, params, len(config.mtp_blocks), settings.seed, worker.plan)
    if adapter:
        models.lora.attach(params, adapter)  # which checks that it fits
        trainable, frozen = adapter, params
    else:
        trainable, frozen = F.tree.partition(trains, params)
        spec = F.tree.paths(models.spec(config))
        shapes = {path: spec[path].shape for path in F.tree.paths(trainable)}
    precise, trainable = F.tree.paths(trainable), _cast(trainable, config, compute)
    narrow = [path for path, leaf in F.tree.paths(trainable).items() if leaf.dtype != exact and leaf.itemsize == 2]
    return Weights(config, trainable, frozen, {path: precise[path].float() for path in narrow}, shapes)


def _in_use(params: Tree, settings: Settings) -> Tree:
    heads = params.get("mtp", [])[: settings.mtp_depth]
    return {key: value for key, value in params.items() if key != "mtp"} | ({"mtp": heads} if heads else {})


def _cast(params: Tree, config: models.Config, dtype: torch.dtype, copy: bool = False) -> Tree:
    pinned = {path: leaf.dtype for path, leaf in F.tree.paths(models.spec(config)).items()}
    quantized = quantized_leaves(params)

    def cast(path: str, leaf: Tensor) -> Tensor:
        return leaf if path in quantized else leaf.detach().to(pinned.get(path) or dtype, copy=copy)

    return F.tree.map_with_path(cast, params)


def _adapter(
    source: Source, settings: Settings, worker: Worker, attached: Tree
) -> tuple[Tree, dict[str, tuple[int, ...]]]:
    """The adapter to train in float32, which is `{}` in full training, and its leaves' whole shapes."""
    if attached and (settings.lora_rank or settings.adapter):
        raise F.InputError("these parameters already have an adapter. Merge it first, or train it as it is.")
    if settings.adapter:
        _, whole = read_adapter(settings.adapter, source.config)
    elif settings.lora_rank:
        lora = settings.lora_rank, settings.lora_alpha, settings.lora_dropout or 0.0, str(settings.lora_targets)
        whole = models.lora.init(source.config, *lora, seed=settings.seed)
    elif attached:
        whole = attached
    else:
        return {}, {}
    if any(whole.get("mtp", [])[settings.mtp_depth :]):
        raise F.InputError(f"the adapter changes a prediction head that --mtp-depth {settings.mtp_depth} does not run.")
    models.lora.audit(whole)
    whole = _cast(_in_use(whole, settings), source.config, torch.float32, copy=True)
    return worker.place(whole), {path: tuple(leaf.shape) for path, leaf in F.tree.paths(whole).items()}


def write_result(folder: Path, source: Source, weights: Weights, settings: Settings, worker: Worker) -> None:
    """Write the adapter, or the model. What did not train goes from the source's files, so it loses no precision."""
    learned = F.tree.map_with_path(weights.masters.get, weights.trainable)
    if is_adapter(weights):
        adapter = F.tree.map(Tensor.float, learned)
        save_adapter(Checkpoint(weights.config, adapter, source.tokenizer, source), folder, worker.plan)
        return
    reader, trained = open_reader(source, None, "keep", settings.seed), F.tree.paths(learned)
    untrained = quantized_leaves(reader.spec) - trained.keys()
    spec = models.fp8.spec(weights.config, {path.removesuffix(".weight") for path in untrained})

    def leaf(path: str, param: F.Param) -> Tensor | Unread:
        return trained[path] if path in trained else Unread(param.shape, reader.dtype(path), partial(reader.read, path))

    params = F.tree.map_with_path(leaf, spec)
    save(Checkpoint(weights.config, params, source.tokenizer, source), folder, plan=worker.plan)


def is_adapter(weights: Weights) -> bool:
    return is_adapter_path(next(iter(weights.shapes)))
