"""Reading a PEFT folder. Each option that changes the result is honoured, or refused by name."""

import dataclasses
import logging
import math
import re
import reprlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ... import functional as F
from ... import models
from ...functional.ops.linear import Params
from ...models import lora, stored_names
from ...models.lora.targets import Site, sites
from ..settings import checked_number
from ..system.files import blaming, read_json
from . import hub
from .dtypes import STORED
from .source import ADAPTER_CONFIG, Location, Source, locate_adapter
from .weight_files import ShardReader, header

log = logging.getLogger("deltafold")

ADAPTER_WEIGHTS = "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."

_HONOURED = {
    "r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "peft_version",
    "target_modules", "target_parameters", "exclude_modules", "layers_to_transform",
}  # fmt: skip
_WITHOUT_EFFECT = {
    "auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "runtime_config", "layers_pattern",
    "megatron_core", "qalora_group_size", "ensure_weight_tying", "eva_config", "lora_dtype", "lorap_lr_ratio",
    "lorap_emb_lr",
}  # fmt: skip
# Any other option must be off, or have one of these values. The other initialisations rewrite the base weights.
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}

Options = Mapping[str, Any]  # adapter_config.json, as read


def fetch_adapter(location: Location) -> Path:
    """The local folder of an adapter whose options we can honour. Its weights are there, but have not been read."""
    folder = locate_adapter(location)
    settings = read_json(folder / ADAPTER_CONFIG)
    with blaming(folder / ADAPTER_CONFIG):
        _check_options(settings)
    if hub.is_hub_id(location):
        hub.download_missing(str(location), folder, [ADAPTER_WEIGHTS])
    return folder


def read_adapter(location: Location, config: models.Config) -> tuple[Path, Params]:
    """The local folder of an adapter, and its tree on the CPU."""
    folder = fetch_adapter(location)
    settings = read_json(folder / ADAPTER_CONFIG)
    stored = _read_pairs(folder / ADAPTER_WEIGHTS)
    with blaming(folder):
        return folder, _place(config, settings, stored)


def with_adapted_encoders(source: Source, location: Location | None = None) -> Source:
    """`source` with the encoders that its adapter changes too, so that no part of the adapter is left behind."""
    location = location or source.adapter_folder
    if location is None or not source.processor.encoders:
        return source
    files, names = ShardReader(), set(source.config.encoders)
    for key, stored in header(fetch_adapter(location) / ADAPTER_WEIGHTS).items():
        encoder = stored_names.encoder_of(stored_names.canonical(key.removeprefix(KEY_PREFIX)))
        if encoder and encoder not in names and ".lora_B." in key and files.read(stored).any():
            names.add(encoder)
    return source.with_encoders(names)


def named_sites(config: models.Config) -> list[Site]:
    """Every place for an adapter. Where a layer's projections have parts of one name, their keys tell them apart."""
    every = sites(config)
    uses = Counter(site.module for site in every)

    def with_key(site: Site) -> Site:
        name = f"{site.module.removesuffix(site.name)}{site.path.rpartition('.')[2]}.{site.name}.weight"
        return dataclasses.replace(site, piece=dataclasses.replace(site.piece, name=name))

    return [site if uses[site.module] == 1 else with_key(site) for site in every]


def is_expert_parameter(site: Site) -> bool:
    """Whether it is `gate_up_proj` or `down_proj` of the built-in experts, which PEFT adapts as bare parameters."""
    return ".moe.experts." in site.path


def _check_options(settings: Options) -> None:
    for key in ("peft_type", "r", "lora_alpha"):
        if settings.get(key) is None and (key == "peft_type" or settings["peft_type"] == "LORA"):
            raise F.InputError(f"{key} is missing")
    for key, value in {"peft_type": None, **settings}.items():
        if value and key not in _HONOURED | _WITHOUT_EFFECT and value not in _ALLOWED.get(key, ()):
            raise F.InputError(f"the PEFT option {reprlib.repr(key)}={reprlib.repr(value)} is not supported")
    kinds: dict[str, Any] = {
        "use_rslora": bool, "lora_dropout": int | float, "rank_pattern": dict, "alpha_pattern": dict,
        "target_modules": str | list, "exclude_modules": str | list, "target_parameters": list,
        "layers_to_transform": int | list, "peft_version": str,
    }  # fmt: skip
    for key, kind in kinds.items():
        value = settings.get(key)
        item = int if key == "layers_to_transform" else str
        items = value if isinstance(value, list) else []
        if not isinstance(value, kind | None) or not all(isinstance(entry, item) for entry in items):
            raise F.InputError(f"{key} cannot be {reprlib.repr(value)}")
    for key, patterns in ("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"):
        for name, values in (key, [settings[key]]), (patterns, (settings.get(patterns) or {}).values()):
            for value in values:
                number = checked_number(name, value, float, above=0, below=1e30)
                if key == "r" and not number.is_integer():
                    raise F.InputError(f"{name} {value} must be a whole number.")
        if hard := [pattern for pattern in settings.get(patterns) or {} if not _is_simple(pattern)]:
            raise F.InputError(f"{reprlib.repr(hard[0])} in {patterns} is not a simple regular expression")


def _read_pairs(path: Path) -> dict[str, dict[str, Tensor]]:
    """A and B under each module's name, as the file spells it."""
    files = ShardReader()
    pairs: dict[str, dict[str, Tensor]] = {}
    for key, stored in header(path).items():
        found = re.fullmatch(r"(.+)\.lora_([AB])(?:\.default)?\.weight", key.removeprefix(KEY_PREFIX))
        if not found:
            raise F.InputError(
                f"{path} holds {key!r}, which is not a LoRA matrix of a projection. "
                "Adapters of the embedding or the head, and whole modules, are not supported."
            )
        tensor = files.read(stored).clone()
        if stored.dtype not in STORED or tensor.ndim != 2 or tensor.itemsize < 2 or not tensor.isfinite().all():
            raise F.InputError(f"{key!r} in {path} must be a matrix of finite numbers of 16 bits or more")
        pairs.setdefault(found[1], {})[found[2].lower()] = tensor
    for module, pair in pairs.items():
        if len(pair) < 2:
            raise F.InputError(f"{path} lacks lora_{'A' if 'b' in pair else 'B'} of {module!r}")
    return pairs


def _place(config: models.Config, settings: Options, stored: dict[str, dict[str, Tensor]]) -> Params:
    by_module = {site.module: site for site in named_sites(config)}
    placed: dict[str, Params] = {}
    modules = []
    idle = 0
    for key, pair in stored.items():
        module = key if key in by_module else _adapted_module(key, stored, settings)
        modules.append(module)
        name = stored_names.canonical(module)
        site = by_module.get(name)
        in_text_model = stored_names.in_backbone(name) or stored_names.in_mtp(name)
        if (site is None or site.refusal) and not (in_text_model or pair["b"].any()):
            idle += 1
            continue
        if site is None or name in placed:
            raise F.InputError(f"the adapter changes {module!r}, which matches no projection of this model")
        if site.refusal:
            raise F.InputError(site.refusal)
        if not _is_targeted(settings, site, module):
            raise F.InputError(f"the weights adapt {module!r}, but {ADAPTER_CONFIG} does not target it")
        placed[name] = _pair(settings, site, module, pair["a"], pair["b"])
    _check_targets(settings, modules, by_module)
    if not placed:
        raise F.InputError("the adapter changes nothing in the text model")
    if idle:
        log.info("the LoRA matrices of %d modules outside the text model are zero, and were left out", idle)
    # Zeros that stand in for one of the experts' two matrices change nothing, and could never train.
    fillers = {
        name
        for name, pair in placed.items()
        if is_expert_parameter(by_module[name]) and not (pair["a"].any() or pair["b"].any())
    }
    kept = placed.keys() - fillers or placed.keys()
    return lora.assemble(config, [(site, placed[name]) for name, site in by_module.items() if name in kept])


def _check_targets(settings: Options, adapted: list[str], by_module: Mapping[str, Site]) -> None:
    """Each listed target must exist, and each projection that the lists select must have its weights."""
    have = set(map(stored_names.canonical, adapted))
    for key in ("target_modules", "target_parameters"):
        for target in settings[key] if isinstance(settings.get(key), list) else ():
            if not any(_names(target, module) for module in (*adapted, *by_module)):
                raise F.InputError(f"{key} lists {target!r}, which matches no projection of this model")
    for module, site in by_module.items():
        is_listed = site.routed or isinstance(settings.get("target_modules"), list)
        if (
            is_listed
            and module not in have
            and not (stored_names.in_mtp(module) or site.encoder)  # PEFT's text-only classes have neither
            and _is_targeted(settings, site, module)
        ):
            raise F.InputError(f"{ADAPTER_CONFIG} targets {module!r}, but the adapter has no weights for it")


def _adapted_module(key: str, stored: Mapping[str, Any], settings: Options) -> str:
    """The keys of routed experts do not name their parameter: nesting does, or else the config."""
    if key.endswith(".experts.base_layer"):
        return key.removesuffix("base_layer") + "gate_up_proj"
    if not key.endswith(".experts"):
        return key
    if f"{key}.base_layer" in stored:
        return f"{key}.down_proj"
    targets = settings.get("target_parameters") or []
    options = [m for m in (f"{key}.gate_up_proj", f"{key}.down_proj") if any(_names(t, m) for t in targets)]
    if len(options) != 1:
        raise F.InputError(
            f"{key!r} has one lora_A and lora_B, but target_parameters names {len(options)} of its parameters"
        )
    return options[0]


def _pair(settings: Options, site: Site, module: str, a: Tensor, b: Tensor) -> Params:
    def setting(key: str, patterns: str) -> Any:
        values = settings.get(patterns) or {}
        return next((values[p] for p in values if _matches(rf"(.*\.)?({p})", module)), settings[key])

    rank = int(setting("r", "rank_pattern"))
    shapes = (list(a.shape), list(b.shape))
    scale = setting("lora_alpha", "alpha_pattern") / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    *stack, outputs, inputs = site.piece.shape
    width = rank * math.prod(stack)
    swapped = site.routed and _swaps_expert_axes(settings, site, a)
    expected = ([width, outputs], [inputs, width]) if swapped else ([width, inputs], [outputs, width])
    if shapes != expected:
        raise F.InputError(
            f"lora_A and lora_B of {module!r} have the shapes {shapes[0]} and {shapes[1]}, but rank {rank} on this "
            f"model needs {expected[0]} and {expected[1]}. Was the adapter trained on another model?"
        )
    if site.routed:
        a, b = a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).permute(2, 0, 1)
        a, b = (b.mT, a.mT) if swapped else (a, b)
    abstract = lora.pair_spec(site, rank, scale, float(settings.get("lora_dropout") or 0))
    return abstract | {"a": a.contiguous(), "b": b.contiguous()}


def _swaps_expert_axes(settings: Options, site: Site, a: Tensor) -> bool:
    """Before 0.19, PEFT took the experts' weights for [E, in, out]. Square ones do not show which it was."""
    _, outputs, inputs = site.piece.shape
    if outputs != inputs:
        return a.shape[1] == outputs
    if not (version := re.match(r"(\d{1,4})\.(\d{1,4})", settings.get("peft_version") or "")):
        raise F.InputError(
            f"{site.module} is square, so the order of its axes cannot be told without peft_version. "
            f"Add the version of PEFT that wrote this adapter to {ADAPTER_CONFIG}."
        )
    return (int(version[1]), int(version[2])) < (0, 19)


def _is_targeted(settings: Options, site: Site, module: str) -> bool:
    def listed(targets: Any, if_unsure: bool) -> bool:
        if not isinstance(targets, str):
            return any(_names(target, module) for target in targets or ())
        return targets == "all-linear" or (_matches(targets, module) if _is_simple(targets) else if_unsure)

    if site.routed:
        return listed(settings.get("target_parameters"), True)
    layers = settings.get("layers_to_transform")
    layer = re.search(r"layers\.(\d+)\.", module)
    if layers not in (None, []) and layer and int(layer[1]) not in (layers if isinstance(layers, list) else [layers]):
        return False
    targets = settings.get("target_modules")
    return (targets is None or listed(targets, True)) and not listed(settings.get("exclude_modules"), False)


def _names(target: str, module: str) -> bool:
    return any(f".{name}".endswith(f".{target}") for name in stored_names.spellings(module))


def _matches(pattern: str, module: str) -> bool:
    return any(re.fullmatch(pattern, name) for name in stored_names.spellings(module))


def _is_simple(pattern: str) -> bool:
    """Whether a pattern from a file is sure to be quick: no repeated group, and few repeats or choices."""
    try:
        re.compile(f"({pattern[:4096]})")
    except (re.error, RecursionError, OverflowError):
        return False
    repeats = len(re.findall(r"[*+{]|(?<!\()\?", pattern))
    groups = pattern.count("(")
    return len(pattern) <= 4096 and repeats <= 3 and groups <= 6 and not re.search(r"\)[*+{]", pattern)
