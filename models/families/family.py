"""What a family declares, and the fields of `config.json` that Hugging Face's decoders have in common."""

import math
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...functional import InputError, RopeScaling
from ...functional.batches.batch import MAX_LOOKAHEAD
from ..config import Config
from ..stored_names import Naming

Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Family:
    """Models that are built alike, and the conventions of their checkpoints.

    Attributes:
        architectures: The transformers class for each `model_type` of a text model.
        read: From the text model's part of `config.json` to a `Config`. It refuses what we would compute wrongly.
        write: The reverse. It need not check that the config is of this family: what it writes is read back and
            compared, and the family is passed over if anything was lost.
        multimodal_types: For each `model_type` that holds a text model under `text_config`, the type of that model.
        naming: The names of its tensors, where they are not the usual ones.
        presets: For each name, a function from changed sizes to the config.
        library: What loads its folders, for a model card.
        version: The newest `version` of its `config.json`, if that format is our own.
    """

    architectures: Mapping[str, str]
    read: Callable[[Json], Config]
    write: Callable[[Config], Json]
    multimodal_types: Mapping[str, str] = field(default_factory=dict)
    naming: Naming = field(default_factory=Naming)
    presets: Mapping[str, Callable[..., Config]] = field(default_factory=dict)
    library: str = "transformers"
    version: int | None = None


# From sizes of a `Config` to their keys in `config.json`.
DECODER_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "max_positions": "max_position_embeddings",
}
MLP_KEYS = {"mlp_size": "intermediate_size"}
EXPERT_KEYS = {
    "experts": "num_experts",
    "experts_per_token": "num_experts_per_tok",
    "expert_size": "moe_intermediate_size",
}
_TURN_KEYS = {"yarn": ("beta_slow", "beta_fast"), "llama3": ("low_freq_factor", "high_freq_factor")}

MAX_SIZE = 1 << 24
MAX_LAYERS = 1024
_LIMITS = {
    "num_hidden_layers": MAX_LAYERS,
    "mtp_num_hidden_layers": MAX_LOOKAHEAD,
    "depth": MAX_LAYERS,
    "encoder_layers": MAX_LAYERS,
    "num_experts": 1 << 14,
    "max_position_embeddings": 1 << 31,
    "experts": 1 << 14,
    "max_positions": 1 << 31,
}
# Settings that would change the maths, and the values that we compute.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "attention_dropout": (0,),
    "rope_interleaved": (False,),
    "use_sliding_window": (False,),
    "mtp_use_dedicated_embeddings": (False,),
}


def read_decoder(text: Json, keys: Mapping[str, str], defaults: Mapping[str, int], rotary_share: float = 1.0) -> Json:
    """The arguments of a family's constructor: `layers`, `mtp_heads` and fields of `Config`.

    Args:
        text: The text model's part of `config.json`.
        keys: The key of each size to read.
        defaults: transformers' values for the keys that a file may leave out.
        rotary_share: The share of each head's channels that RoPE rotates, if the file does not say.
    """
    for key, allowed in _SUPPORTED.items():
        choice(text, key, allowed)
    sizes = {size: whole(text, key, defaults.get(key)) for size, key in keys.items()}
    rope = rope_parameters(text)
    rotary_share = number(rope, "partial_rotary_factor", rotary_share)
    if rotary_share > 1:
        raise InputError(f"partial_rotary_factor must be at most 1, not {rotary_share}")
    return {
        **sizes,
        "layers": whole(text, "num_hidden_layers"),
        "mtp_heads": whole(text, "mtp_num_hidden_layers", 0, least=0),
        "rope_theta": number(rope, "rope_theta", 10000.0),
        "rope_scaling": _read_scaling(rope, sizes["max_positions"]),
        "rotary_dim": int(sizes["head_dim"] * rotary_share),
        "norm_eps": number(text, "rms_norm_eps", 1e-6),
        "init_std": number(text, "initializer_range", 0.02, allow_zero=True),
        "tied_head": choice(text, "tie_word_embeddings", (False, True)),
        "bidirectional_prompt": choice(text, "jev_prompt_attention", ("causal", "bidirectional")) == "bidirectional",
    }


def write_decoder(config: Config, model_type: str, keys: Mapping[str, str], **further: Any) -> Json:
    """The reverse of `read_decoder`, with a family's `further` fields."""
    return {
        "model_type": model_type,
        "num_hidden_layers": len(config.blocks),
        # A size that no layer reads may be 0 in a `Config`, but not for transformers.
        **{key: getattr(config, size) or 1 for size, key in keys.items()},
        "rms_norm_eps": config.norm_eps,
        "initializer_range": config.init_std,
        "tie_word_embeddings": config.tied_head,
        "mtp_num_hidden_layers": len(config.mtp_blocks),
        "jev_prompt_attention": "bidirectional" if config.bidirectional_prompt else "causal",
        "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_theta} | scaling_json(config),
        **further,
        "hidden_act": "silu",
    }


def rope_parameters(text: Json) -> Json:
    """The settings of RoPE. Older files keep them outside `rope_parameters`."""
    merged = {**text, "rope_type": "default"}
    for key in ("rope_parameters", "rope_scaling"):
        section = text.get(key) or {}
        if not isinstance(section, dict):
            raise InputError(f"{key} must be an object, not {reprlib.repr(section)}")
        rope_type = section.get("rope_type") or section.get("type") or "default"
        if rope_type not in ("default", *_TURN_KEYS):
            raise InputError(
                f"the RoPE type {reprlib.repr(rope_type)} in {key} is not supported; 'default', 'yarn' and 'llama3' are"
            )
        merged |= {**section, "rope_type": merged["rope_type"] if rope_type == "default" else rope_type}
    return merged


def _read_scaling(rope: Json, max_positions: int) -> RopeScaling | None:
    if (kind := rope["rope_type"]) == "default":
        return None
    original = whole(rope, "original_max_position_embeddings", max_positions)
    factor = number(rope, "factor", max_positions / original)
    turns = [number(rope, key, 0, allow_zero=True) for key in _TURN_KEYS[kind]]
    if kind != "yarn":
        return RopeScaling(kind, factor, original, turns[0], turns[1])
    gain, over, under = (
        number(rope, key, 0, allow_zero=True) for key in ("attention_factor", "mscale", "mscale_all_dim")
    )
    if over and under and not gain:
        gain = (1 + 0.1 * over * math.log(factor)) / (1 + 0.1 * under * math.log(max(factor, 1)))
    return RopeScaling(kind, factor, original, turns[0], turns[1], gain, choice(rope, "truncate", (True, False)))


def scaling_json(config: Config) -> Json:
    """What a config's RoPE scaling adds to `rope_parameters`."""
    if (scaling := config.rope_scaling) is None:
        return {}
    yarn = {"attention_factor": scaling.attention_factor, "truncate": scaling.truncate}
    return {
        "rope_type": scaling.kind,
        "factor": scaling.factor,
        "original_max_position_embeddings": scaling.original_positions,
        **dict(zip(_TURN_KEYS[scaling.kind], (scaling.slow_turns, scaling.fast_turns), strict=True)),
        **(yarn if scaling.kind == "yarn" else {}),
    }


def older_rope_keys(config: Config) -> Json:
    """RoPE's settings where transformers 4 looks for them. Newer releases prefer this `rope_scaling` too."""
    scaling = scaling_json(config)
    return {"rope_theta": config.rope_theta, **({"rope_scaling": scaling} if scaling else {})}


def layer_types(text: Json, layers: int, allowed: tuple[str, ...]) -> list[str] | None:
    """The type of each layer, or None if the file does not list them."""
    types = text.get("layer_types")
    if types is None:
        return None
    if not isinstance(types, list) or len(types) != layers:
        raise InputError(f"layer_types must list one type for each of the {layers} layers, not {reprlib.repr(types)}")
    if unknown := [entry for entry in types if entry not in allowed]:
        raise InputError(f"the layer type {reprlib.repr(unknown[0])} is not {' or '.join(allowed)}")
    return types


def whole(section: Mapping[str, Any], key: str, default: int | None = None, least: int = 1) -> int:
    """A whole number within its limit. Without a `default` it must be there."""
    value = default if section.get(key) is None else section[key]
    if value is None:
        raise InputError(f"{key} is missing")
    most = _LIMITS.get(key, MAX_SIZE)
    if type(value) not in (int, float) or not least <= value <= most or value != int(value):
        raise InputError(f"{key} must be a whole number from {least} to {most}, not {reprlib.repr(value)}")
    return int(value)


def number(section: Mapping[str, Any], key: str, default: float, allow_zero: bool = False) -> float:
    value = default if section.get(key) is None else section[key]
    if type(value) not in (int, float) or not 0 <= value < 1e30 or not (value or allow_zero):
        raise InputError(f"{key} must be a positive number, not {reprlib.repr(value)}")
    return float(value)


def choice(section: Mapping[str, Any], key: str, allowed: tuple[Any, ...]) -> Any:
    """One of the `allowed` values. The first is the default."""
    value = allowed[0] if section.get(key) is None else section[key]
    if value not in allowed:
        raise InputError(f"{key} is {reprlib.repr(value)}, but only {' or '.join(map(repr, allowed))} is supported")
    return allowed[allowed.index(value)]  # True for 1, which equals it
