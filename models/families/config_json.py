"""Between a `Config` and the contents of a Hugging Face `config.json`."""

import copy
import math
import reprlib
from collections.abc import Mapping
from typing import Any

from ...functional import InputError
from ...functional.batches.batch import MAX_LOOKAHEAD
from ...functional.ops.fp8 import BLOCK
from ..config import Config
from ..layers import ATTENTION, DELTA_NET
from .llama import llama
from .qwen3_5 import qwen3_5

Json = dict[str, Any]

MAX_SIZE = 1 << 24
_LIMITS = {"num_hidden_layers": 1024, "num_experts": 1 << 14, "max_position_embeddings": 1 << 31}

_TEXT_TYPES = {
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_text": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_5_moe_text": "qwen3_5_moe_text",
    "intern_s2_preview": "qwen3_5_moe_text",
    "llama": "llama",
}
_CLASSES = {
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "llama": "LlamaForCausalLM",
}
_COMMON = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "max_positions": "max_position_embeddings",
}
_DELTA = {
    "delta_key_heads": "linear_num_key_heads",
    "delta_value_heads": "linear_num_value_heads",
    "delta_key_dim": "linear_key_head_dim",
    "delta_value_dim": "linear_value_head_dim",
    "conv_width": "linear_conv_kernel_dim",
}
_DENSE = {"mlp_size": "intermediate_size"}
_EXPERTS = {
    "experts": "num_experts",
    "experts_per_token": "num_experts_per_tok",
    "expert_size": "moe_intermediate_size",
    "shared_expert_size": "shared_expert_intermediate_size",
}
_SIZES = {
    "qwen3_5_text": _COMMON | _DELTA | _DENSE,
    "qwen3_5_moe_text": _COMMON | _DELTA | _EXPERTS,
    "llama": _COMMON | _DENSE,
}
# Settings that would change the maths, and the values that we compute.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "output_gate_type": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "attention_dropout": (0,),
    "attn_output_gate": (True,),
    "rope_interleaved": (False,),
    "use_sliding_window": (False,),
    "mlp_only_layers": ([],),
    "decoder_sparse_step": (1,),
    "norm_topk_prob": (True,),
    "mtp_use_dedicated_embeddings": (False,),
}
_LAYER_TYPES = ("linear_attention", "full_attention")


def from_json(settings: Mapping[str, Any]) -> Config:
    """The text model that a parsed `config.json` describes. Whatever we would compute wrongly is refused."""
    kind, text = _text_type(settings), _text_section(settings)
    for key, allowed in _FIXED.items():
        _choice(text, key, allowed)
    is_fp8(settings)
    defaults = {"max_position_embeddings": 2048 if kind == "llama" else 32768, "linear_conv_kernel_dim": 4}
    if kind == "llama":
        heads = _whole(text, "num_attention_heads")
        defaults |= {"num_key_value_heads": heads, "head_dim": _whole(text, "hidden_size") // heads}
    sizes: Json = {field: _whole(text, key, defaults.get(key)) for field, key in _SIZES[kind].items()}
    sizes["rope_theta"], rotary_share = _rope(text, 1.0 if kind == "llama" else 0.25)
    sizes["norm_eps"] = _number(text, "rms_norm_eps", 1e-6)
    sizes["init_std"] = _number(text, "initializer_range", 0.02, allow_zero=True)
    sizes["tied_head"] = any(_choice(section, "tie_word_embeddings", (False, True)) for section in (settings, text))
    sizes["bidirectional_prompt"] = "bidirectional" in [
        _choice(section, "jev_prompt_attention", ("causal", "bidirectional")) for section in (settings, text)
    ]
    if kind == "qwen3_5_moe_text":
        sizes["balance_weight"] = _number(text, "router_aux_loss_coef", 0.001, allow_zero=True)
    layers = _whole(text, "num_hidden_layers")
    mtp_heads = _whole(text, "mtp_num_hidden_layers", 0, least=0, most=MAX_LOOKAHEAD)
    if kind != "llama":
        rotary_dim = int(sizes["head_dim"] * rotary_share)
        return qwen3_5(_full_attention(text, layers), mtp_heads, rotary_dim=rotary_dim, **sizes)
    if rotary_share != 1:
        raise InputError(f"partial_rotary_factor is {rotary_share}, but a Llama model turns every channel")
    return llama(layers, **sizes).with_mtp_heads(mtp_heads)


def to_json(config: Config, original: Mapping[str, Any] | None = None) -> Json:
    """The `config.json` of `config`. Given the `original`, only what differs from it is rewritten."""
    wanted = _text_fields(config)
    if original is None or _text_type(original) != wanted["model_type"]:
        settings = {"architectures": [_CLASSES[wanted["model_type"]]], **wanted, "hidden_act": "silu"}
        if not config.bidirectional_prompt:
            del settings["jev_prompt_attention"]
    else:
        settings, before = copy.deepcopy(dict(original)), _text_fields(from_json(original))
        changes = {key: value for key, value in wanted.items() if value != before[key]}
        _text_section(settings).update(changes)
        settings.update({key: changes[key] for key in changes.keys() & {"tie_word_embeddings", "jev_prompt_attention"}})
    if differing := _differences(config, from_json(settings)):
        raise InputError(
            f"no Hugging Face architecture describes this model (its {', '.join(differing)} would be lost). "
            "Store its parameters with runtime.save_state instead."
        )
    return settings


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
    _choice(quantization, "fmt", ("e4m3",))
    _choice(quantization, "activation_scheme", ("dynamic",))
    _choice(quantization, "weight_block_size", ([BLOCK, BLOCK],))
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


def _text_fields(config: Config) -> Json:
    hybrid = config.attention_gate or any(DELTA_NET in block for block in config.blocks)
    kind = "qwen3_5_moe_text" if config.experts else "qwen3_5_text" if hybrid else "llama"
    rope: Json = {"rope_type": "default", "rope_theta": config.rope_theta}
    fields = {
        "model_type": kind,
        "num_hidden_layers": len(config.blocks),
        **{key: getattr(config, field) or 1 for field, key in _SIZES[kind].items()},
        "rms_norm_eps": config.norm_eps,
        "initializer_range": config.init_std,
        "tie_word_embeddings": config.tied_head,
        "mtp_num_hidden_layers": len(config.mtp_blocks),
        "jev_prompt_attention": "bidirectional" if config.bidirectional_prompt else "causal",
        "rope_parameters": rope,
    }
    if kind == "llama":
        return fields | {"rope_theta": config.rope_theta}  # where transformers 4 looks
    head_dim, frequencies = config.head_dim or 1, config.rotary_dim // 2
    share = config.rotary_dim / head_dim
    rope["partial_rotary_factor"] = share if int(head_dim * share) == config.rotary_dim else math.nextafter(share, 1)
    rope |= {"mrope_interleaved": True, "mrope_section": [(frequencies + extra) // 3 for extra in (2, 1, 0)]}
    fields["layer_types"] = [_LAYER_TYPES[ATTENTION in block] for block in config.blocks]
    return fields | ({"router_aux_loss_coef": config.balance_weight} if config.experts else {})


def _differences(config: Config, reread: Config) -> list[str]:
    switches = ("blocks", "mtp_blocks", "norm_offset", "qk_norm", "attention_gate", "rotary_dim")
    return [name for name in switches if getattr(config, name) != getattr(reread, name)]


def _text_section(settings: Mapping[str, Any]) -> Any:
    text = settings.get("text_config")
    if text is not None and not isinstance(text, dict):
        raise InputError(f"text_config must be an object, not {reprlib.repr(text)}")
    return settings if text is None else text


def _text_type(settings: Mapping[str, Any]) -> str:
    outer = settings.get("model_type")
    if not isinstance(outer, str) or outer not in _TEXT_TYPES:
        raise InputError(
            f"the architecture {reprlib.repr(outer)} is not supported. model_type can be: {', '.join(_TEXT_TYPES)}."
        )
    _choice(_text_section(settings), "model_type", (_TEXT_TYPES[outer], outer))
    return _TEXT_TYPES[outer]


def _full_attention(text: Mapping[str, Any], layers: int) -> list[bool]:
    kinds = text.get("layer_types")
    if kinds is None:
        interval = _whole(text, "full_attention_interval", 4)
        return [(number + 1) % interval == 0 for number in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise InputError(f"layer_types must list one type for each of the {layers} layers, not {reprlib.repr(kinds)}")
    if unknown := [kind for kind in kinds if kind not in _LAYER_TYPES]:
        raise InputError(f"the layer type {reprlib.repr(unknown[0])} is not one of {' and '.join(_LAYER_TYPES)}")
    return [kind == "full_attention" for kind in kinds]


def _rope(text: Mapping[str, Any], default_share: float) -> tuple[float, float]:
    """The base, and the share of each head that turns. Older files keep them outside `rope_parameters`."""
    merged = dict(text)
    for key in ("rope_parameters", "rope_scaling"):
        section = text.get(key) or {}
        if not isinstance(section, dict):
            raise InputError(f"{key} must be an object, not {reprlib.repr(section)}")
        kind = section.get("rope_type") or section.get("type") or "default"
        if kind != "default":
            raise InputError(f"the RoPE type {reprlib.repr(kind)} in {key} is not supported; only 'default' is")
        merged |= section
    share = _number(merged, "partial_rotary_factor", default_share)
    if share > 1:
        raise InputError(f"partial_rotary_factor must be at most 1, not {share}")
    return _number(merged, "rope_theta", 10000.0), share


def _whole(section: Mapping[str, Any], key: str, default: int | None = None, least: int = 1, most: int = 0) -> int:
    value, most = default if section.get(key) is None else section[key], most or _LIMITS.get(key, MAX_SIZE)
    if value is None:
        raise InputError(f"{key} is missing")
    if type(value) not in (int, float) or not least <= value <= most or value != int(value):
        raise InputError(f"{key} must be a whole number from {least} to {most}, not {reprlib.repr(value)}")
    return int(value)


def _number(section: Mapping[str, Any], key: str, default: float, allow_zero: bool = False) -> float:
    value = default if section.get(key) is None else section[key]
    if type(value) not in (int, float) or not 0 <= value < 1e30 or not (value or allow_zero):
        raise InputError(f"{key} must be a positive number, not {reprlib.repr(value)}")
    return float(value)


def _choice(section: Mapping[str, Any], key: str, allowed: tuple[Any, ...]) -> Any:
    value = allowed[0] if section.get(key) is None else section[key]
    if value not in allowed:
        raise InputError(f"{key} is {reprlib.repr(value)}, but only {' or '.join(map(repr, allowed))} is supported")
    return value
