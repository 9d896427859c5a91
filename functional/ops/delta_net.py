"""GatedDeltaNet between its projections."""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import softplus

from ..core.context import Context
from ..core.dispatch import operator
from ..core.numerics import widen
from ..core.run import Run
from .convolution import causal_conv
from .delta_rule import gated_delta_rule
from .linear import Params, then_linear
from .norms import gated_rms_norm, l2_norm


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


def decay_and_beta(gates: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """The log decay and the write strength [..., Hv], in float32, from `gates = [b | a]`."""
    b, a = widen(gates).chunk(2, -1)
    return -widen(a_log).exp() * softplus(a + dt_bias), b.sigmoid()


@operator()
def gated_delta_net(
    projected: Tensor,
    gates: Tensor,
    params: Params,
    context: Context,
    key_dim: int,
    eps: float = 1e-6,
    *,
    then: Params | None = None,
    run: Run = Run(),
) -> Tensor:
    """Convolution, l2 norm, delta rule and gated norm: -> [B, T, Hv * Dv], through `then`.

    `projected` is `[q | k | v | z]` and `gates` is `[b | a]`, both [B, T, ...]. `params` holds `conv` [channels, W],
    `a_log` and `dt_bias` [Hv], and `norm` [Dv].
    """
    heads = DeltaHeads.of(params, key_dim)
    qkv, z = projected.split([heads.channels, heads.value_heads * heads.value_dim], -1)
    q, k, v = heads.split(causal_conv(qkv, params["conv"], context, run=run))
    g, beta = decay_and_beta(gates, params["a_log"], params["dt_bias"])
    out, _ = gated_delta_rule(l2_norm(q, run=run), l2_norm(k, run=run), v, g, beta, context, run=run)
    out = gated_rms_norm(out, z.unflatten(-1, (-1, heads.value_dim)), params["norm"], eps, run=run)
    return then_linear(out.flatten(2), then, run)
