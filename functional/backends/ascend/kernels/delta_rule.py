"""Launches of the Ascend delta-rule kernels. Tokens are rows: q and k are [N, Hk * Dk], and v is [N, Hv * Dv]."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....core.context import CHUNK, Context
from ...triton.layer_shapes import DeltaHeads
from . import delta_gates
from . import delta_rule_backward as backward
from . import delta_rule_forward as forward
from .addressing import launch_tasks, padded
from .delta_gates import Gates

# Columns of the state, and of dQ and dK, that one task holds. At 128 the reverse scan overflows the unified buffer.
VALUE_TILE = KEY_TILE = 64


class Kept(NamedTuple):
    """What the backward needs besides q, k and v. It runs the scan again rather than keep a state for every chunk."""

    decay: Tensor  # [chunks, Hv, C] float32: the running sum of g
    beta: Tensor  # [chunks, Hv, C] float32
    inverse: Tensor  # [slots, C, C]


class RuleGrads(NamedTuple):
    qk: Tensor  # [N, 2 Hk Dk]
    v: Tensor
    gates: Tensor  # [N, 2 Hv]: of `[beta | g]`
    decay_weights: Tensor | None  # [2, Hv]: of `a_log` and `dt_bias`
    initial: Tensor | None


@dataclass(frozen=True)
class DeltaRule:
    """The rule for one batch. States are [segments, Hv, Dk, Dv] in float32."""

    heads: DeltaHeads
    context: Context

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, gates: Gates, initial: Tensor | None
    ) -> tuple[Tensor, Tensor, Kept]:
        """The output [N, Hv * Dv] and the final states."""
        kept = Kept(*delta_gates.forward(gates, self.context), self._scratch(k, CHUNK, CHUNK))
        self._by_slot(forward.delta_invert, k, *kept, k_stride=k.stride(0))
        _, u, states, final = self._scan(k, v, kept, initial)
        out = v.new_empty(v.shape)
        self._by_slot(forward.delta_output, q, k, kept.decay, u, states, out, **_strides(q, k))
        return out, final, kept

    def backward(
        self,
        inputs: tuple[Tensor, Tensor, Tensor],
        gates: Gates,
        kept: Kept,
        initial: Tensor | None,
        d_out: Tensor,
        d_final: Tensor | None,
        trains_decay: bool = False,
    ) -> RuleGrads:
        """The gradients, for contiguous cotangents."""
        (q, k, v), (decay, beta, inverse), strides = inputs, kept, _strides(*inputs)
        w, u, states, _ = self._scan(k, v, kept, initial)
        d_u, d_states = torch.empty_like(u), torch.empty_like(states)
        d_initial = None if initial is None else torch.empty_like(initial)
        self._by_slot(backward.delta_output_grads, q, k, decay, d_out, d_u, **strides)
        self._by_segment(
            backward.delta_reverse_scan, q, k, decay, w, d_out, d_u, d_states, d_final, d_initial, **strides
        )

        d_qk, d_v = q.new_empty(len(q), 2 * q.shape[1]), v.new_empty(v.shape)
        (d_q, d_k), strides = d_qk.chunk(2, 1), {**strides, "d_stride": d_qk.stride(0)}
        x, m, n = torch.empty_like(u), torch.empty_like(inverse), torch.empty_like(inverse)
        tiles = -(-padded(self.heads.key_dim) // KEY_TILE)
        d_decay, d_later, d_beta = (
            decay.new_empty(planes, *decay.shape) for planes in (1 + 2 * tiles, tiles, 2 + tiles)
        )
        self._by_slot(backward.delta_value_grads, v, beta, inverse, d_u, x, d_v, d_beta[0], **strides)
        self._by_slot(backward.delta_pair_grads, q, k, decay, beta, u, x, d_out, m, n, d_decay[0], d_beta[1], **strides)
        self._by_slot(backward.delta_query_grads, q, k, decay, states, d_out, m, d_q, d_decay[1:], **strides)
        results = d_k, d_decay[1 + tiles :], d_later, d_beta[2:]
        self._by_slot(backward.delta_key_grads, q, k, decay, beta, states, d_states, u, x, m, n, *results, **strides)

        d_gates = delta_gates.backward(gates, self.context, d_decay, d_later, d_beta, trains_decay)
        return RuleGrads(d_qk, d_v, *d_gates, d_initial)

    def _scan(self, k: Tensor, v: Tensor, kept: Kept, initial: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """W, U, the state that enters each chunk, and the final states."""
        keys, values = padded(self.heads.key_dim), padded(self.heads.value_dim)
        w, u, states = (self._scratch(k, *shape) for shape in ((CHUNK, keys), (CHUNK, values), (keys, values)))
        final = kept.decay.new_empty(len(self.context.lengths), *self.heads[1:])
        self._by_slot(forward.delta_solve, k, v, *kept, w, u, k_stride=k.stride(0), v_stride=v.stride(0))
        self._by_segment(forward.delta_scan, k, kept.decay, w, u, states, initial, final, k_stride=k.stride(0))
        return w, u, states, final

    @property
    def _slots(self) -> int:
        return (len(self.context.chunk_bounds) - 1) * self.heads.value_heads

    def _scratch(self, like: Tensor, *shape: int) -> Tensor:
        return like.new_empty(self._slots, *shape)

    def _by_slot(self, kernel: Any, *tensors: Tensor, **strides: int) -> None:
        self._launch(kernel, self._slots, *tensors, self.context.chunk_bounds, slots=self._slots, **strides)

    def _by_segment(self, kernel: Any, *tensors: Tensor | None, **strides: int) -> None:
        tasks = len(self.context.lengths) * self.heads.value_heads * -(-padded(self.heads.value_dim) // VALUE_TILE)
        self._launch(
            kernel, tasks, *tensors, self.context.chunk_bounds, self.context.first_chunks, tasks=tasks, **strides
        )

    def _launch(self, kernel: Any, count: int, *tensors: Tensor | None, **scalars: int) -> None:
        key_heads, value_heads, key_dim, value_dim = self.heads
        launch_tasks(
            kernel, count, *tensors, **scalars, scale=key_dim**-0.5,
            heads=value_heads, group=value_heads // key_heads, DK=key_dim, DV=value_dim, PK=padded(key_dim),
            PV=padded(value_dim), BK=min(KEY_TILE, padded(key_dim)), BV=min(VALUE_TILE, padded(value_dim)),
            C=CHUNK, LEVELS=CHUNK.bit_length() - 1,
        )  # fmt: skip


def _strides(*inputs: Tensor) -> dict[str, int]:
    return {f"{name}_stride": x.stride(0) for name, x in zip("qkv", inputs, strict=False)}
