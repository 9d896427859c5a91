"""Qwen3.5: GatedDeltaNet and gated attention, dense or with experts, and its published sizes."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from ...functional import InputError
from ..config import Config
from ..layers import ATTENTION, DELTA_NET, MLP, MOE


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


def _released(layers: int, hidden: int, heads: int, kv_heads: int, value_heads: int, **rest: Any) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "heads": heads, "kv_heads": kv_heads, "delta_value_heads": value_heads}
    return {"layers": layers, **_RELEASED, **sizes, **rest}


def _experts(count: int, per_token: int, size: int) -> dict[str, Any]:
    return {"experts": count, "experts_per_token": per_token, "expert_size": size, "shared_expert_size": size}


PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {**_TINY, "mlp_size": 256, "tied_head": True},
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


def preset(name: str, **changes: Any) -> Config:
    """A named model. `changes` replace its sizes; `layers=` and `mtp_heads=` set the numbers of blocks and heads."""
    if name not in PRESETS:
        raise InputError(f"there is no preset {name!r}. Choose one of: {', '.join(PRESETS)}.")
    known = ["layers", "mtp_heads", *(size.name for size in fields(Config) if not size.name.endswith("blocks"))]
    if unknown := [key for key in changes if key not in known]:
        raise InputError(f"a preset has no setting {unknown[0]!r}. Choose from: {', '.join(known)}.")
    sizes = {**PRESETS[name], **changes}
    return qwen3_5([number % 4 == 3 for number in range(sizes.pop("layers"))], **sizes)
