"""Bring a model to the device as the leaves that train and those that do not, and write out what was learned."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ... import functional as F
from ... import models
from ...functional.core.tree import Tree
from ...functional.ops.lora import is_adapter_path
from ...functional.ops.weight_formats import quantized_leaves, side_leaf
from ...models.encoder_configs import is_encoder_path
from ..checkpoint import Checkpoint, Source, save, save_adapter
from ..checkpoint.leaf_reader import FOR_MATMUL, open_reader
from ..checkpoint.loading import Unread, fp8_serves
from ..checkpoint.peft_reading import read_adapter
from ..settings import Resolved, Settings, words
from .defaults import new_adapter_spec
from .given import Trainable
from .worker import Worker, config_with_heads


@dataclass
class Weights:
    """MTP heads beyond the run's depth are in neither tree, and are never read."""

    config: models.Config  # with any heads that were added
    spec: dict[str, F.Param]  # of the whole trainable leaves, of which a rank may hold a part
    trainable: Tree
    frozen: Tree
    masters: dict[str, Tensor]  # float32 copies of the 16-bit trainable leaves, in mixed precision
    frozen_adapter: Tree  # those of an adapter's leaves that do not train, in float32

    @property
    def is_adapter(self) -> bool:
        return is_adapter_path(next(iter(self.spec)))

    def describe(self) -> str:
        count = sum(math.prod(param.shape) for param in self.spec.values())
        total = sum(math.prod(param.shape) for param in F.tree.leaves(models.spec(self.config)))
        pairs = dict.fromkeys(path.rpartition(".")[0] for path in self.spec if is_adapter_path(path))
        adapted = Counter(pair.rpartition(".")[2] for pair in pairs)
        where = f": LoRA on {', '.join(f'{number} {name}' for name, number in adapted.items())}" if adapted else ""
        return f"{count:,} parameters in {len(self.spec)} tensors, {count / total:.2%} of the model's {total:,}{where}"


def compute_dtype(settings: Settings) -> torch.dtype:
    return torch.bfloat16 if settings.dtype == "float8" else getattr(torch, str(settings.dtype))


def adapter_spec(config: models.Config, settings: Resolved) -> Tree:
    """The abstract form of the adapter that the settings ask for, which is `{}` in full training."""
    if settings.adapter:
        return models.lora.spec_of(config, read_adapter(settings.adapter, config)[1])
    return new_adapter_spec(config, settings, settings.lora_rank) if settings.lora_rank else {}


def trained_leaves(
    config: models.Config, settings: Resolved, adapter: Tree, trainable: Trainable | None = None
) -> dict[str, F.Param]:
    """The leaves that train, by path: the abstract `adapter`'s, or the MTP heads', or all, less those that are frozen.

    Args:
        config: the model as it is stored, without the heads that the settings add.
        settings: with their defaults filled in.
        adapter: what `adapter_spec` gives.
        trainable: the argument of `runtime.train`. It sees each leaf as a meta tensor of the whole shape.
    """
    if any(adapter.get("mtp", [])[settings.mtp_depth :]):
        raise F.InputError(f"the adapter changes an MTP head that --mtp-depth {settings.mtp_depth} does not run.")
    spec = adapter or models.spec(config_with_heads(config, settings))
    candidates = F.tree.paths(_in_use(spec, settings))
    if settings.mtp_only:
        candidates = {path: param for path, param in candidates.items() if path.startswith("mtp.")}
    if not settings.train_encoders:
        candidates = {path: param for path, param in candidates.items() if not is_encoder_path(path)}
    elif not any(map(is_encoder_path, candidates)):
        raise F.InputError("--train-encoders has nothing to train: the adapter changes no encoder. Leave it out.")
    if not candidates:
        raise F.InputError("the adapter changes only encoders, and those are frozen. Add --train-encoders.")
    chosen = dict(candidates)
    for pattern in words(settings.freeze):
        matched = [path for path in candidates if fnmatchcase(f".{path}.", f"*.{pattern}.*")]
        if not matched:
            examples = ", ".join(list(candidates)[:: max(1, len(candidates) // 3)])
            raise F.InputError(f"--freeze {pattern!r} matches none of the leaves that would train, such as {examples}.")
        for path in matched:
            chosen.pop(path, None)
    if trainable is not None:
        dtype = compute_dtype(settings)
        chosen = {path: param for path, param in chosen.items() if _is_chosen(trainable, path, param, dtype)}
    said = "--freeze" if trainable is None else "`trainable`"
    if not chosen:
        raise F.InputError(f"{said} leaves nothing to train. It chooses among leaves such as {next(iter(candidates))}.")
    if not adapter and (
        unstored := sorted(candidates.keys() - chosen.keys() - F.tree.paths(models.spec(config)).keys())
    ):
        raise F.InputError(f"{said} freezes {unstored[0]}, which is part of a new MTP head. Let all of that train.")
    return chosen


def _is_chosen(trainable: Trainable, path: str, param: F.Param, dtype: torch.dtype) -> bool:
    answer = trainable(path, torch.empty(param.shape, dtype=param.dtype or dtype, device="meta"))
    if isinstance(answer, Tensor):
        raise F.InputError("`trainable` must decide from a leaf's path, shape and dtype: it is not shown the values.")
    return bool(answer)


def load_weights(
    source: Source, settings: Resolved, worker: Worker, held: Tree = None, choose: Trainable | None = None
) -> Weights:
    """The weights of a run. Those that train are always copies.

    Args:
        source: the model, whose files are read unless `held` is given.
        settings: with their defaults filled in.
        worker: puts this rank's part of each leaf on its device.
        held: whole parameters, which may have an adapter attached.
        choose: the `trainable` argument of `runtime.train`.
    """
    compute = compute_dtype(settings)
    exact = torch.float32 if settings.precision == "mixed" else compute
    attached, held = ({}, None) if held is None else models.lora.split(held)
    adapter = _whole_adapter(source, settings, attached)
    spec = trained_leaves(source.config, settings, adapter and models.lora.spec_of(source.config, adapter), choose)

    def trains(path: str, _: object) -> bool:
        return path in spec

    def load(wanted: bool, dtype: torch.dtype) -> Tree:
        """The stored leaves that train, or the others."""

        def part(params: Tree) -> Tree:
            follows = {path: side[1] for path in quantized_leaves(params) if (side := side_leaf(path))}
            in_use = _in_use(params, settings)
            trained, others = F.tree.partition(lambda path, _: follows.get(path, path) in spec, in_use)
            return trained if wanted else others

        quantized = settings.dtype == "float8" and not wanted and fp8_serves(worker.device)
        mode = "quantize" if quantized else FOR_MATMUL if settings.matmul and not wanted else "expand"
        if held is None:
            reader = open_reader(source, dtype, mode, settings.seed)
            worker.check_placement(part(reader.spec))
            return F.tree.map_with_path(lambda path, _: worker.read(reader, path), part(reader.spec))
        if mode == "expand":
            whole = models.fp8.expand(part(held), dtype)
        else:
            whole = models.fp8.quantize_as_loading_does(source.config, part(held), mode == FOR_MATMUL)
        return cast(worker.place(whole), source.config, dtype, copy=wanted)

    config = config_with_heads(source.config, settings)
    frozen = load(False, compute)
    frozen_adapter: Tree = {}
    if adapter:
        precise = worker.place(cast(_in_use(adapter, settings), config, torch.float32, copy=True))
        models.lora.attach(frozen, precise)  # which checks that it fits
        if len(spec) < len(F.tree.leaves(precise)):
            precise, frozen_adapter = F.tree.partition(trains, precise)
            frozen = F.tree.merge(frozen, cast(frozen_adapter, config, compute))
    else:
        params = F.tree.merge(frozen, load(True, exact))
        if config != source.config:
            _, params = models.add_mtp(source.config, params, len(config.mtp_blocks), settings.seed, worker.plan)
        precise, frozen = F.tree.partition(trains, params)
    trainable = cast(precise, config, compute)
    rounded = {path for path, leaf in F.tree.paths(trainable).items() if leaf.dtype != exact and leaf.itemsize == 2}
    masters = {path: leaf.float() for path, leaf in F.tree.paths(precise).items() if path in rounded}
    return Weights(config, spec, trainable, frozen, masters, frozen_adapter)


def _in_use(params: Tree, settings: Resolved) -> Tree:
    heads = params.get("mtp", [])[: settings.mtp_depth]
    return {key: value for key, value in params.items() if key != "mtp"} | ({"mtp": heads} if heads else {})


def cast(params: Tree, config: models.Config, dtype: torch.dtype, copy: bool = False) -> Tree:
    """`params` in `dtype`, apart from the leaves that are quantised or whose dtype the model fixes."""
    pinned = {path: leaf.dtype for path, leaf in F.tree.paths(models.spec(config)).items()}
    quantized = quantized_leaves(params)

    def cast_leaf(path: str, leaf: Tensor) -> Tensor:
        return leaf if path in quantized else leaf.detach().to(pinned.get(path) or dtype, copy=copy)

    return F.tree.map_with_path(cast_leaf, params)


def _whole_adapter(source: Source, settings: Resolved, attached: Tree) -> Tree:
    if attached and (settings.lora_rank or settings.adapter):
        raise F.InputError("these parameters already have an adapter. Merge it first, or train it as it is.")
    if settings.adapter:
        return read_adapter(settings.adapter, source.config)[1]
    return F.init(adapter_spec(source.config, settings), settings.seed) if settings.lora_rank else attached


def write_result(
    folder: Path, source: Source, weights: Weights, worker: Worker, precise: Mapping[str, Tensor] | None = None
) -> None:
    """Write the adapter, or the model. What did not train comes from the source's files, so it loses no precision.

    Args:
        folder: where the result goes. All ranks call this together.
        source: the model that the run began with.
        weights: this rank's.
        worker: holds the plan by which they are gathered.
        precise: values by path to write in place of the master weights, such as their average.
    """
    values = {**weights.masters, **(precise or {})}
    learned = F.tree.map_with_path(lambda path, leaf: values.get(path, leaf), weights.trainable)
    if weights.is_adapter:
        adapter = F.tree.merge(weights.frozen_adapter, F.tree.map(Tensor.float, learned))
        save_adapter(Checkpoint(weights.config, adapter, source.tokenizer, source), folder, worker.plan)
        return
    source = source.with_encoders({*source.config.encoders, *source.unstored_encoders})
    config = weights.config.with_encoders(source.config.encoders)
    reader = open_reader(source, None, "keep", 0)  # the source knows its seed
    trained = F.tree.paths(learned)
    untrained = quantized_leaves(reader.spec) - trained.keys()
    spec = models.fp8.spec(config, {path.removesuffix(".weight") for path in untrained})

    def leaf(path: str, param: F.Param) -> Tensor | Unread:
        return trained[path] if path in trained else Unread(param.shape, reader.dtype(path), partial(reader.read, path))

    params = F.tree.map_with_path(leaf, spec)
    save(Checkpoint(config, params, source.tokenizer, source), folder, plan=worker.plan)
