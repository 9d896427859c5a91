"""Qwen3: attention with q/k norms and no gate, then an MLP or routed experts with no shared one."""

import reprlib
from collections.abc import Sequence
from typing import Any

from ...functional import InputError
from ..config import Config
from ..layers import ATTENTION, MLP, MOE
from ..stored_names import Naming
from . import family
from .family import Family, Json


def qwen3(has_experts: Sequence[bool], head_dim: int, mtp_heads: int = 0, **sizes: Any) -> Config:
    """A block for each entry of `has_experts`: attention, then experts where it is true and an MLP elsewhere."""
    blocks = tuple((ATTENTION, MOE if sparse else MLP) for sparse in has_experts)
    switches: Json = {"rotary_dim": head_dim, "attention_gate": False, "norm_offset": 0.0}
    return Config(blocks=blocks, head_dim=head_dim, **switches, **sizes).with_mtp_heads(mtp_heads)


_DENSE_KEYS = family.DECODER_KEYS | family.MLP_KEYS
_MOE_KEYS = _DENSE_KEYS | family.EXPERT_KEYS


def _read(text: Json) -> Config:
    layers = family.whole(text, "num_hidden_layers")
    family.layer_types(text, layers, ("full_attention",))
    defaults = {"max_position_embeddings": 32768, "head_dim": 128}
    if text["model_type"] == "qwen3":
        has_experts = [False] * layers
        sizes = family.read_decoder(text, _DENSE_KEYS, defaults)
    else:
        has_experts = _blocks_with_experts(text, layers)
        defaults["head_dim"] = family.whole(text, "hidden_size") // family.whole(text, "num_attention_heads")
        experts = text.get("num_local_experts", text.get("num_experts"))  # transformers 5 writes the first
        sizes = family.read_decoder(text | {"num_experts": experts}, _MOE_KEYS, defaults)
        sizes["normalize_top_k"] = family.choice(text, "norm_topk_prob", (False, True))
        sizes["balance_weight"] = family.number(text, "router_aux_loss_coef", 0.001, allow_zero=True)
    if sizes.pop("rotary_dim") != sizes["head_dim"]:
        raise InputError("partial_rotary_factor is below 1, but a Qwen3 model rotates every channel")
    del sizes["layers"]
    return qwen3(has_experts, **sizes)


def _blocks_with_experts(text: Json, layers: int) -> list[bool]:
    step = family.whole(text, "decoder_sparse_step", 1)
    dense = [] if text.get("mlp_only_layers") is None else text["mlp_only_layers"]
    if not isinstance(dense, list) or not all(type(number) is int for number in dense):
        raise InputError(f"mlp_only_layers must be a list of layer numbers, not {reprlib.repr(dense)}")
    return [number not in dense and (number + 1) % step == 0 for number in range(layers)]


def _write(config: Config) -> Json:
    rope = family.older_rope_keys(config)
    if not config.experts:
        return family.write_decoder(config, "qwen3", _DENSE_KEYS, **rope)
    routing = {
        "decoder_sparse_step": 1,
        "mlp_only_layers": [number for number, block in enumerate(config.blocks) if MOE not in block],
        "norm_topk_prob": config.normalize_top_k,
        "router_aux_loss_coef": config.balance_weight,
    }
    return family.write_decoder(config, "qwen3_moe", _MOE_KEYS, **rope, **routing)


FAMILY = Family(
    architectures={"qwen3": "Qwen3ForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM"},
    read=_read,
    write=_write,
    naming=Naming(fused_experts=False),
)
