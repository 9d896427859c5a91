"""Between a `Config` and the contents of a Hugging Face `config.json`, for every family."""

import copy
import reprlib
from collections.abc import Mapping
from typing import Any

from ...functional import InputError
from ...functional.ops.fp8 import BLOCK
from ..config import Config
from ..encoder_configs import Encoder
from ..layers import ATTENTION, DELTA_NET, MLP, MOE
from . import FAMILIES, composed, encoders_json
from .family import Family, Json, choice

# Switches that a multimodal model may set beside `text_config` as well as in it: each one's values for off and on.
_SWITCHES = {"tie_word_embeddings": (False, True), "jev_prompt_attention": ("causal", "bidirectional")}
# Fields that only one built-in layer reads. A model without that layer loses nothing if they are not stored.
_READ_BY = {
    ATTENTION: ("heads", "kv_heads", "head_dim", "attention_window"),
    DELTA_NET: ("delta_key_heads", "delta_value_heads", "delta_key_dim", "delta_value_dim", "conv_width"),
    MLP: ("mlp_size",),
    MOE: ("experts", "experts_per_token", "expert_size", "shared_expert_size", "balance_weight", "normalize_top_k"),
}


def family_of(settings: Mapping[str, Any]) -> Family:
    """The family that a parsed `config.json` belongs to."""
    return _identify(settings)[0]


def from_json(settings: Mapping[str, Any]) -> Config:
    """The text model that a parsed `config.json` describes. Whatever we would compute wrongly is refused."""
    family, model_type = _identify(settings)
    is_fp8(settings)  # refuses any other quantisation
    text = {**_text_section(settings), "model_type": model_type}
    for key, (off, on) in _SWITCHES.items():
        text[key] = on if on in [choice(section, key, (off, on)) for section in (settings, text)] else off
    return family.read(text)


def encoder_from_json(settings: Mapping[str, Any], name: str) -> Encoder:
    """The encoder of this name that a parsed `config.json` describes. Text-only work never reads its settings."""
    return encoders_json.read(name, settings, _text_section(settings), from_json(settings))


def to_json(config: Config, original: Mapping[str, Any] | None = None) -> Json:
    """The `config.json` of `config`. Given an `original` of the same architecture, only what differs is rewritten."""
    composed.require_registered(config)  # from here on, a layer's name tells which it is
    for family in FAMILIES:
        text = family.write(config)
        candidates = [_new_settings(family, text, config)]
        if original is not None and _identify(original)[1] == text["model_type"]:
            candidates.insert(0, _updated(original, family.write(from_json(original)), text))
        for settings in candidates:
            try:
                _require_same(config, settings)
            except InputError as error:
                reason = error
            else:
                return settings
    raise InputError(f"no config.json describes this model: {reason}")


def _new_settings(family: Family, text: Json, config: Config) -> Json:
    settings = {"architectures": [family.architectures[text["model_type"]]], **text}
    if settings.get("jev_prompt_attention") == "causal":  # the default, and a key that few readers know
        del settings["jev_prompt_attention"]
    outer = next((name for name, inner in family.multimodal_types.items() if inner == text["model_type"]), None)
    if config.vision and outer:
        architecture = settings.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
        tied = {"tie_word_embeddings": config.tied_head}
        settings = {"architectures": [architecture], "model_type": outer, **tied, "text_config": settings}
    return settings | encoders_json.write(config)


def _updated(original: Mapping[str, Any], before: Json, after: Json) -> Json:
    settings = copy.deepcopy(dict(original))
    changes = {key: value for key, value in after.items() if key not in before or value != before[key]}
    if "rope_parameters" in changes:  # an older file's scaling would override the new one
        _text_section(settings).pop("rope_scaling", None)
        changes |= {key: after[key] for key in ("rope_scaling",) if key in after}
    _text_section(settings).update(changes)
    settings.update({key: changes[key] for key in _SWITCHES if key in changes})
    return settings


def _require_same(config: Config, settings: Json) -> None:
    layers = {layer for block in (*config.blocks, *config.mtp_blocks) for layer in block}
    unread = {name for layer, names in _READ_BY.items() if layer not in layers for name in names}
    before, after = composed.config_to_json(config), composed.config_to_json(from_json(settings))
    lost = [name for name in before | after if name not in unread and before.get(name) != after.get(name)]
    lost += [name for name, encoder in config.encoders.items() if encoder != encoder_from_json(settings, name)]
    if lost:
        raise InputError(f"its {', '.join(lost)} would be lost")


def is_fp8(settings: Mapping[str, Any]) -> bool:
    """Whether the settings declare block FP8, the one quantisation that is read."""
    quantization = settings.get("quantization_config") or _text_section(settings).get("quantization_config")
    if not quantization:
        return False
    if not isinstance(quantization, dict) or quantization.get("quant_method") != "fp8":
        method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
        raise InputError(
            f"the quantisation method {reprlib.repr(method)} is not supported. Use a 16-bit or a block-FP8 checkpoint."
        )
    choice(quantization, "fmt", ("e4m3",))
    choice(quantization, "activation_scheme", ("dynamic",))
    choice(quantization, "weight_block_size", ([BLOCK, BLOCK],))
    return True


def with_storage(settings: Json, dtype: str, unquantized: list[str] | None) -> Json:
    """`settings` for weights stored as `dtype`; or as FP8, if the modules that stay `unquantized` are given."""
    settings = copy.deepcopy(settings)
    text = _text_section(settings)
    for section in (settings, text):
        section.pop("quantization_config", None)
        section.update({key: dtype for key in ("dtype", "torch_dtype") if section.get(key)})
    if not text.get("torch_dtype"):
        text["dtype"] = dtype
    if unquantized is not None:
        settings["quantization_config"] = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "modules_to_not_convert": unquantized,
        }
    return settings


def declared_dtype(settings: Mapping[str, Any]) -> Any:
    sections = (_text_section(settings), settings)
    return next((section[key] for section in sections for key in ("dtype", "torch_dtype") if section.get(key)), None)


def _text_section(settings: Mapping[str, Any]) -> Any:
    text = settings.get("text_config")
    if text is not None and not isinstance(text, dict):
        raise InputError(f"text_config must be an object, not {reprlib.repr(text)}")
    return settings if text is None else text


def _identify(settings: Mapping[str, Any]) -> tuple[Family, str]:
    """The family, and the `model_type` of the text model."""
    known = {name: family for family in FAMILIES for name in (*family.multimodal_types, *family.architectures)}
    outer = settings.get("model_type")
    if not isinstance(outer, str) or outer not in known:
        raise InputError(
            f"the architecture {reprlib.repr(outer)} is not supported. model_type can be: {', '.join(sorted(known))}."
        )
    inner = known[outer].multimodal_types.get(outer, outer)
    choice(_text_section(settings), "model_type", (inner, outer))
    return known[outer], inner
