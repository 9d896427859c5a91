"""Softmax attention over packed documents, with its norms, rotary positions and output gate."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..core.autodiff import on_plain_tensors
from ..core.context import Context
from ..core.dispatch import operator
from ..core.numerics import widen
from ..core.run import Run
from .linear import Params, then_linear
from .norms import rms_norm


@dataclass(frozen=True)
class AttentionHeads:
    """The layout of a joined `[q | k | v]` projection. With `gated`, each query head is followed by its gate."""

    heads: int
    kv_heads: int
    dim: int
    rotary_dim: int
    theta: float
    gated: bool = True
    eps: float = 1e-6
    norm_offset: float = 1.0

    def split(self, projected: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Views of q, k, v and the gate, each [..., heads, dim]."""
        by_head = projected.unflatten(-1, (-1, self.dim))
        q, k, v = by_head.split([self.heads * (1 + self.gated), self.kv_heads, self.kv_heads], -2)
        return (q[..., ::2, :], k, v, q[..., 1::2, :]) if self.gated else (q, k, v, None)

    def rotation(self, positions: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        """Cosines and sines [..., rotary_dim / 2] for `positions`."""
        exponents = torch.arange(0, self.rotary_dim, 2, dtype=dtype, device=positions.device) / self.rotary_dim
        angles = positions[..., None] * (1.0 / self.theta**exponents)
        return angles.cos(), angles.sin()


@operator()
def norm_rope(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    offset: float = 0.0,
    *,
    run: Run = Run(),
) -> Tensor:
    """Norm each head of `x` [B, T, H, D] unless `weight` is None, then turn channel j with j + R/2 for j < R/2.

    `cos` and `sin` are [B, T, R/2].
    """
    wide = widen(x) if weight is None else rms_norm(widen(x), weight, eps, offset, run=run)
    half, cos, sin = cos.shape[-1], cos[..., None, :], sin[..., None, :]
    first, second, rest = wide.split([half, half, x.shape[-1] - 2 * half], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)


@operator()
def attention(q: Tensor, k: Tensor, v: Tensor, context: Context, *, run: Run = Run()) -> Tensor:
    """Causal `softmax(q k / sqrt(D)) v` inside each document: `q` is [B, T, H, D], `k` and `v` are [B, T, Hkv, D]."""
    lengths, group = context.lengths, q.shape[2] // k.shape[2]
    k, v = (x.repeat_interleave(group, 2) for x in (k, v))
    pieces = [x.flatten(0, 1).split(lengths) for x in (q, k, v)]
    by_length = defaultdict(list)
    for segment, length in enumerate(lengths):
        by_length[length].append(segment)
    outputs: dict[int, Tensor] = {}
    attend = partial(scaled_dot_product_attention, is_causal=not context.bidirectional)
    for segments in by_length.values():
        queries, keys, values = (torch.stack([piece[s] for s in segments]).transpose(1, 2) for piece in pieces)
        out = on_plain_tensors(attend, queries, keys, values)  # torch's fused kernels have no rule for vmap
        outputs.update(zip(segments, out.transpose(1, 2).unbind(), strict=True))
    return torch.cat([outputs[segment] for segment in range(len(lengths))]).unflatten(0, q.shape[:2])


def positioned_heads(
    projected: Tensor, params: Params, positions: Tensor, heads: AttentionHeads, run: Run
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """q and k after their norms and rotation, v, and the gate, each [B, T, heads, dim]."""
    q, k, v, gate = heads.split(projected)
    cos, sin = heads.rotation(positions, torch.promote_types(projected.dtype, torch.float32))
    q = norm_rope(q, params.get("q_norm"), cos, sin, heads.eps, heads.norm_offset, run=run)
    k = norm_rope(k, params.get("k_norm"), cos, sin, heads.eps, heads.norm_offset, run=run)
    return q, k, v, gate


@operator()
def gated_attention(
    projected: Tensor,
    params: Params,
    context: Context,
    heads: AttentionHeads,
    *,
    then: Params | None = None,
    run: Run = Run(),
) -> Tensor:
    """Attention between its projections: `[q | k | v]` [B, T, ...] -> [B, T, H * D], through `then`.

    `params` holds `q_norm` and `k_norm` [D], if the model has them.
    """
    q, k, v, gate = positioned_heads(projected, params, context.positions, heads, run)
    out = attention(q, k, v, context, run=run)
    return then_linear((out if gate is None else out * gate.sigmoid()).flatten(2), then, run)
