"""Llama, from the same layers: attention with no gate and no q/k norm, full rotary positions, and plain norms."""

from typing import Any

from ..config import Config
from ..layers import ATTENTION, MLP


def llama(layers: int, head_dim: int, **sizes: Any) -> Config:
    return Config(
        blocks=((ATTENTION, MLP),) * layers,
        head_dim=head_dim,
        rotary_dim=head_dim,
        attention_gate=False,
        qk_norm=False,
        norm_offset=0.0,
        **sizes,
    )
