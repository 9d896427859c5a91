"""How the layers that back ends replace lay out their joined projections. `models/layers` has their formulas."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ...core.run import Run
from ...ops.linear import Params

Config = Any  # a `models.Config`, which this package cannot import


class DeltaHeads(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @classmethod
    def of(cls, params: Params, key_dim: int) -> "DeltaHeads":
        """The heads that `params` holds, which on a mesh are this rank's."""
        value_heads, value_dim = len(params["a_log"]), len(params["norm"])
        return cls((len(params["conv"]) - value_heads * value_dim) // (2 * key_dim), value_heads, key_dim, value_dim)

    @property
    def channels(self) -> int:
        """The width of `[q | k | v]`."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views of `[q | k | v]` as [..., heads, dim]."""
        keys = self.key_heads * self.key_dim
        q, k, v = qkv.split([keys, keys, self.value_heads * self.value_dim], -1)
        return (
            q.unflatten(-1, (-1, self.key_dim)),
            k.unflatten(-1, (-1, self.key_dim)),
            v.unflatten(-1, (-1, self.value_dim)),
        )


@dataclass(frozen=True)
class AttentionHeads:
    """The layout of a joined `[q | k | v]` projection. With `gated`, each query head is followed by its gate."""

    heads: int
    kv_heads: int
    dim: int
    gated: bool
    eps: float
    norm_offset: float

    @classmethod
    def of(cls, config: Config, run: Run) -> "AttentionHeads":
        """This rank's heads."""
        heads, kv_heads = run.exchange.heads(config.heads), run.exchange.heads(config.kv_heads)
        return cls(heads, kv_heads, config.head_dim, config.attention_gate, config.norm_eps, config.norm_offset)

    def split(self, projected: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Views of q, k, v and the gate, each [..., heads, dim]."""
        by_head = projected.unflatten(-1, (-1, self.dim))
        q, k, v = by_head.split([self.heads * (2 if self.gated else 1), self.kv_heads, self.kv_heads], -2)
        return (q[..., ::2, :], k, v, q[..., 1::2, :]) if self.gated else (q, k, v, None)
