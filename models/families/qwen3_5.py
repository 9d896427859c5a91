"""Qwen3.5: GatedDeltaNet and gated attention, dense or with experts, and its published sizes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..config import Config
from ..encoder_configs import Encoder, TimeSeries, Vision
from ..layers import ATTENTION, DELTA_NET, MLP, MOE
from . import family
from .family import Family, Json


def qwen3_5(full_attention: Sequence[bool], mtp_heads: int = 1, **sizes: Any) -> Config:
    """A block for each entry of `full_attention`: attention where it is true, and GatedDeltaNet elsewhere."""
    feed_forward = MOE if sizes.get("experts") else MLP
    blocks = tuple((ATTENTION if full else DELTA_NET, feed_forward) for full in full_attention)
    return Config(blocks=blocks, mtp_blocks=((ATTENTION, feed_forward),) * mtp_heads, **sizes)


_RELEASED = {
    "vocab_size": 248320, "head_dim": 256, "rotary_dim": 64,
    "delta_key_heads": 16, "delta_key_dim": 128, "delta_value_dim": 128,
}  # fmt: skip
_TINY = {
    "layers": 4, "vocab_size": 272, "hidden_size": 128, "heads": 4, "kv_heads": 2, "head_dim": 32, "rotary_dim": 16,
    "delta_key_heads": 4, "delta_value_heads": 8, "delta_key_dim": 16, "delta_value_dim": 16,
}  # fmt: skip


def _released(layers: int, hidden: int, heads: int, kv_heads: int, value_heads: int, **rest: Any) -> Json:
    sizes = {"hidden_size": hidden, "heads": heads, "kv_heads": kv_heads, "delta_value_heads": value_heads}
    return {"layers": layers, **_RELEASED, **sizes, **rest}


def _experts(count: int, per_token: int, size: int) -> Json:
    return {"experts": count, "experts_per_token": per_token, "expert_size": size, "shared_expert_size": size}


# Presets have random weights and a byte-level tokenizer, so their media tokens are that tokenizer's.
_vision = partial(Vision, start_token=265, end_token=266, image_token=267, video_token=268)
_time_series = partial(TimeSeries, start_token=269, end_token=270, token=271)
_TINY_ENCODERS: dict[str, Encoder] = {
    "vision": _vision(layers=2, hidden_size=64, heads=4, mlp_size=128, table_side=8),
    "time_series": _time_series(layers=2, hidden_size=64, heads=4, mlp_size=128, max_positions=256, output_size=64),
}
_SMALL_TOWER = _vision(layers=12, hidden_size=768, heads=12, mlp_size=3072)
_MEDIUM_TOWER = _vision(layers=24, hidden_size=1024, heads=16, mlp_size=4096)
_LARGE_TOWER = _vision(layers=27, hidden_size=1152, heads=16, mlp_size=4304)

PRESETS: dict[str, Json] = {
    "tiny": {**_TINY, "mlp_size": 256, "tied_head": True},
    "tiny-multimodal": {**_TINY, "mlp_size": 256, "tied_head": True, **_TINY_ENCODERS},
    "tiny-moe": {**_TINY, **_experts(8, 2, 64)},
    "qwen3.5-0.8b": _released(24, 1024, 8, 2, 16, mlp_size=3584, tied_head=True),
    "qwen3.5-2b": _released(24, 2048, 8, 2, 16, mlp_size=6144, tied_head=True),
    "qwen3.5-4b": _released(32, 2560, 16, 4, 32, mlp_size=9216, tied_head=True),
    "qwen3.5-9b": _released(32, 4096, 16, 4, 32, mlp_size=12288),
    "qwen3.5-27b": _released(64, 5120, 24, 4, 48, mlp_size=17408),
    "qwen3.5-35b-a3b": _released(40, 2048, 16, 2, 32, **_experts(256, 8, 512)),
    "qwen3.5-122b-a10b": _released(48, 3072, 32, 2, 64, **_experts(256, 8, 1024)),
    "qwen3.5-397b-a17b": _released(60, 4096, 32, 2, 64, **_experts(512, 10, 1024)),
    "intern-s2-preview": _released(40, 2048, 16, 2, 32, **_experts(256, 8, 512), vocab_size=251392),
}

# The encoders that each preset has on request.
PRESET_ENCODERS: dict[str, dict[str, Encoder]] = {
    **{name: {"vision": _LARGE_TOWER} for name in PRESETS},
    **dict.fromkeys(("tiny", "tiny-multimodal", "tiny-moe"), _TINY_ENCODERS),
    "qwen3.5-0.8b": {"vision": _SMALL_TOWER},
    "qwen3.5-2b": {"vision": _MEDIUM_TOWER},
    "qwen3.5-4b": {"vision": _MEDIUM_TOWER},
    "intern-s2-preview": {"vision": _LARGE_TOWER, "time_series": _time_series()},
}


def _preset(layers: int, **sizes: Any) -> Config:
    return qwen3_5([number % 4 == 3 for number in range(layers)], **sizes)


_DENSE, _MOE = "qwen3_5_text", "qwen3_5_moe_text"
_MIXER_KEYS = family.DECODER_KEYS | {
    "delta_key_heads": "linear_num_key_heads",
    "delta_value_heads": "linear_num_value_heads",
    "delta_key_dim": "linear_key_head_dim",
    "delta_value_dim": "linear_value_head_dim",
    "conv_width": "linear_conv_kernel_dim",
}
_KEYS = {
    _DENSE: _MIXER_KEYS | family.MLP_KEYS,
    _MOE: _MIXER_KEYS | family.EXPERT_KEYS | {"shared_expert_size": "shared_expert_intermediate_size"},
}
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "attn_output_gate": (True,),
    "output_gate_type": ("silu", "swish"),
    "mlp_only_layers": ([],),
    "decoder_sparse_step": (1,),
    "norm_topk_prob": (True,),
}


def _read(text: Json) -> Config:
    for key, allowed in _SUPPORTED.items():
        family.choice(text, key, allowed)
    defaults = {"max_position_embeddings": 32768, "linear_conv_kernel_dim": 4}
    sizes = family.read_decoder(text, _KEYS[text["model_type"]], defaults, rotary_share=0.25)
    if text["model_type"] == _MOE:
        sizes["balance_weight"] = family.number(text, "router_aux_loss_coef", 0.001, allow_zero=True)
    layers = sizes.pop("layers")
    if types := family.layer_types(text, layers, ("linear_attention", "full_attention")):
        return qwen3_5([entry == "full_attention" for entry in types], **sizes)
    interval = family.whole(text, "full_attention_interval", 4)
    return qwen3_5([(number + 1) % interval == 0 for number in range(layers)], **sizes)


def _write(config: Config) -> Json:
    model_type = _MOE if config.experts else _DENSE
    further: Json = {
        "layer_types": ["full_attention" if ATTENTION in block else "linear_attention" for block in config.blocks]
    }
    if config.experts:
        further["router_aux_loss_coef"] = config.balance_weight
    text = family.write_decoder(config, model_type, _KEYS[model_type], **further)
    share = config.rotary_dim / text["head_dim"]
    if int(text["head_dim"] * share) != config.rotary_dim:  # readers round down
        share = math.nextafter(share, 1)
    text["rope_parameters"] |= {
        "partial_rotary_factor": share,
        "mrope_interleaved": True,
        "mrope_section": [(config.rotary_dim // 2 + extra) // 3 for extra in (2, 1, 0)],
    }
    return text


FAMILY = Family(
    architectures={_DENSE: "Qwen3_5ForCausalLM", _MOE: "Qwen3_5MoeForCausalLM"},
    read=_read,
    write=_write,
    multimodal_types={"qwen3_5": _DENSE, "qwen3_5_moe": _MOE, "intern_s2_preview": _MOE},
    presets={name: partial(_preset, **sizes) for name, sizes in PRESETS.items()},
)
