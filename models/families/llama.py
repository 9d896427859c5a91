"""Llama: attention with no gate and no q/k norm, RoPE on every channel, and plain RMS norms."""

from typing import Any

from ...functional import InputError
from ..config import Config
from ..layers import ATTENTION, MLP
from .family import DECODER_KEYS, MLP_KEYS, Family, Json, older_rope_keys, read_decoder, whole, write_decoder


def llama(layers: int, head_dim: int, mtp_heads: int = 0, **sizes: Any) -> Config:
    return Config(
        blocks=((ATTENTION, MLP),) * layers,
        mtp_blocks=((ATTENTION, MLP),) * mtp_heads,
        head_dim=head_dim,
        rotary_dim=head_dim,
        attention_gate=False,
        qk_norm=False,
        norm_offset=0.0,
        **sizes,
    )


def _read(text: Json) -> Config:
    heads = whole(text, "num_attention_heads")
    defaults = {
        "max_position_embeddings": 2048,
        "num_key_value_heads": heads,
        "head_dim": whole(text, "hidden_size") // heads,
    }
    sizes = read_decoder(text, DECODER_KEYS | MLP_KEYS, defaults)
    if sizes.pop("rotary_dim") != sizes["head_dim"]:
        raise InputError("partial_rotary_factor is below 1, but a Llama model rotates every channel")
    return llama(**sizes)


def _write(config: Config) -> Json:
    return write_decoder(config, "llama", DECODER_KEYS | MLP_KEYS, **older_rope_keys(config))


FAMILY = Family(architectures={"llama": "LlamaForCausalLM"}, read=_read, write=_write)
