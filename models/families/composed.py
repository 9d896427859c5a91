"""Any model of registered layers. Its `config.json` lists them by name, and no code is stored with it."""

import inspect
import re
import reprlib
from collections import Counter
from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any

from ... import functional as F
from .. import stored_names, transformer
from ..config import Config, Layer
from ..encoder_configs import ENCODERS
from ..layers import ATTENTION, DELTA_NET, MLP, MOE
from .family import MAX_LAYERS, Family, Json, choice, whole

MODEL_TYPE = "deltafold"
VERSION = 1
# Tensors are named after their leaves' paths, which differ whatever layers share a block.
NAMING = stored_names.Naming(leaf=str, module=str)

_BLOCK_FIELDS = ("blocks", "mtp_blocks")
_SHIPPED = (ATTENTION, DELTA_NET, MLP, MOE)
_layers = {layer.name: layer for layer in _SHIPPED}


def register(layer: Layer) -> Layer:
    """Let `runtime.save` and `runtime.load` serve models that use `layer`, with any settings. Returns the layer.

    A name belongs to one layer. Running its definition again, as in a notebook, replaces it; another layer is refused.
    """
    if not isinstance(layer, Layer):
        raise F.InputError(f"models.register takes a models.Layer, not {reprlib.repr(layer)}")
    if not re.fullmatch(r"\w[\w-]*", layer.name):
        raise F.InputError(f"the layer name {layer.name!r} goes into tensors' names: use letters, digits, _ and -")
    if layer.name in _layers and not _is_registered(layer):
        raise F.InputError(f"another layer is already registered as {layer.name!r}. Give this one a name of its own.")
    _layers[layer.name] = layer
    return layer


def register_copies(config: Config) -> None:
    """Register a config's layers in a process that it was sent to, in place of those that this one made itself."""
    shipped = {layer.name for layer in _SHIPPED}
    blocks = (*config.blocks, *config.mtp_blocks)
    _layers.update({layer.name: layer for block in blocks for layer in block if layer.name not in shipped})


def require_registered(config: Config) -> None:
    """Refuse a model that could not be built again from the names of its layers."""
    if added := [field.name for field in fields(config)[len(fields(Config)) :]]:
        raise F.InputError(
            f"a saved model cannot keep the field {added[0]} that {type(config).__name__} adds to models.Config. "
            "Make it one of the settings of the layers that read it."
        )
    layers = dict.fromkeys(layer for block in (*config.blocks, *config.mtp_blocks) for layer in block)
    for layer in layers:
        if layer.name in _layers and not _is_registered(layer):
            raise F.InputError(
                f"this model's layer {layer.name!r} is not the one that is registered by that name. To save the model, "
                "give the layer a name of its own, and call models.register for it."
            )
    if unregistered := dict.fromkeys(layer.name for layer in layers if layer.name not in _layers):
        raise F.InputError(
            f"this model has layers that are not registered: {', '.join(map(repr, unregistered))}. "
            "To save it, call models.register for each of them first."
        )


def config_to_json(config: Config) -> Json:
    """Any decoder as JSON values. A layer is its name, or `{"name", "settings"}` if it has settings."""

    def entry(layer: Layer) -> str | Json:
        return {"name": layer.name, "settings": dict(layer.settings)} if layer.settings else layer.name

    values: Json = {}
    for field in fields(Config):
        value = getattr(config, field.name)
        if field.name in _BLOCK_FIELDS:
            values[field.name] = [[entry(layer) for layer in block] for block in value]
        elif field.name == "rope_scaling":
            values |= {field.name: asdict(value)} if value else {}
        elif field.name not in ENCODERS:
            values[field.name] = field.type(value)  # type: ignore[operator]
    return values


def config_from_json(values: Any) -> Config:
    """The reverse of `config_to_json`, for layers that are registered. Fields that are left out take their defaults."""
    if not isinstance(values, dict):
        raise F.InputError(f"a model's config must be an object, not {reprlib.repr(values)}")
    types = {field.name: field.type for field in fields(Config) if field.name not in ENCODERS}
    if unknown := [name for name in values if name not in types]:
        raise F.InputError(f"this deltafold knows no model setting {reprlib.repr(unknown[0])}. Upgrade deltafold.")
    if missing := [name for name in ("vocab_size", "hidden_size", "blocks") if name not in values]:
        raise F.InputError(f"{missing[0]} is missing")
    entries = {name: _block_entries(values, name) for name in _BLOCK_FIELDS}
    names = dict.fromkeys(name for blocks in entries.values() for block in blocks for name, _ in block)
    if unregistered := [name for name in names if name not in _layers]:
        raise F.InputError(
            f"this model has layers that are not registered: {', '.join(map(reprlib.repr, unregistered))}. Import the "
            "code that calls models.register for them first; on the command line, with --import FILE_OR_MODULE."
        )
    arguments = {name: _checked(values, name, types[name]) for name in values if name not in _BLOCK_FIELDS}
    for name, blocks in entries.items():
        arguments[name] = tuple(tuple(_layer(*entry) for entry in block) for block in blocks)
    return Config(**arguments)


def _checked(values: Json, name: str, kind: Any) -> Any:
    value = values[name]
    if name == "rope_scaling":
        try:
            return F.RopeScaling(**value)
        except TypeError:
            raise F.InputError(f"{name} must hold the fields of F.RopeScaling, not {reprlib.repr(value)}") from None
    if kind is int:
        return whole(values, name, least=0)
    if kind is bool:
        return choice(values, name, (False, True))
    if type(value) not in (int, float) or not abs(value) < 1e300:
        raise F.InputError(f"{name} must be a finite number, not {reprlib.repr(value)}")
    return float(value)


def _block_entries(values: Json, field: str) -> list[list[tuple[str, Json]]]:
    """The name and the settings of each layer of each block."""

    def parsed(entry: Any) -> tuple[str, Json]:
        match entry:
            case str():
                return entry, {}
            case {"name": str(name), "settings": dict(settings)} if len(entry) == 2:
                return name, settings
        raise F.InputError(f"a layer in {field} must be a name, or a name with settings, not {reprlib.repr(entry)}")

    blocks = values.get(field, [])
    if not isinstance(blocks, list) or len(blocks) > MAX_LAYERS or not all(isinstance(block, list) for block in blocks):
        raise F.InputError(f"{field} must hold at most {MAX_LAYERS} lists of layers, not {reprlib.repr(blocks)}")
    return [[parsed(entry) for entry in block] for block in blocks]


def _layer(name: str, settings: Json) -> Layer:
    """A setting that the layer has gained since the model was saved keeps its registered value."""
    config_fields = {field.name for field in fields(Config)}
    defaults = {key: value for key, value in _layers[name].settings if key not in config_fields}
    if unknown := [key for key in settings if key not in defaults and key not in config_fields]:
        raise F.InputError(f"the layer that is registered as {name!r} has no setting {reprlib.repr(unknown[0])}")
    return replace(_layers[name], settings=defaults | settings)


def _is_registered(layer: Layer) -> bool:
    known = _layers.get(layer.name)
    functions = ("spec", "apply", "step", "cache")
    return known is not None and all(_same_function(getattr(known, name), getattr(layer, name)) for name in functions)


def _same_function(first: Any, second: Any, enclosing: tuple[Any, ...] = ()) -> bool:
    """Whether both come from one definition, which may have run twice: as a script and as a module, say."""
    if first is second or first in enclosing:  # a recursive function is in its own closure
        return True
    if isinstance(first, partial) and isinstance(second, partial):
        same_arguments = repr((first.args, first.keywords)) == repr((second.args, second.keywords))
        return same_arguments and _same_function(first.func, second.func, enclosing)
    first, second = inspect.unwrap(first), inspect.unwrap(second)
    if not (inspect.isfunction(first) and inspect.isfunction(second)):
        return first == second
    if first.__name__ == "<lambda>":
        same_definition = first.__code__ == second.__code__
    else:
        same_place = first.__module__ == second.__module__ or first.__code__.co_filename == second.__code__.co_filename
        same_definition = same_place and first.__qualname__ == second.__qualname__
    if not same_definition:
        return False
    held, others = (inspect.getclosurevars(function).nonlocals for function in (first, second))
    return held.keys() == others.keys() and all(
        _same_function(value, others[name], (*enclosing, first))
        if callable(value)
        else repr(value) == repr(others[name])
        for name, value in held.items()
    )


def _write(config: Config) -> Json:
    spec = F.tree.paths(transformer.spec(config))
    names = Counter(piece.name for path in spec for piece in stored_names.pieces(path, spec[path], naming=NAMING))
    if repeated := [name for name, count in names.items() if count > 1]:
        raise F.InputError(f"two tensors would be stored as {repeated[0]}. Give their F.Part different names.")
    return {"model_type": MODEL_TYPE, "version": VERSION, "config": config_to_json(config)}


FAMILY = Family(
    architectures={MODEL_TYPE: "DeltafoldModel"},
    read=lambda settings: config_from_json(settings.get("config")),
    write=_write,
    naming=NAMING,
    library="deltafold",
    version=VERSION,
)
