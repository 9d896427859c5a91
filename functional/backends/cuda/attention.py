"""Attention on torch's own fused kernels, between Triton kernels for the norms, rotation and gate."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ...core.autodiff import Grads, Kernel, Needs, Saved, on_plain_tensors
from ...core.compat import packed_attention
from ...core.context import Context, has_whole_rows, longest_segment, send
from ...core.dispatch import Declined
from ...core.run import Run
from ...ops import attention as ops
from ...ops.linear import Params, linear
from ...ops.rope import rotary_angles
from ..triton.gpus import AMPERE, HOPPER, gpu_of
from ..triton.layer_shapes import AttentionHeads, Config
from ..triton.tiling import by_token
from .kernels import gating
from .kernels import norm_rope as rope
from .projection import Replaying

# cuDNN is faster than flash attention, but cannot pack documents, and plans anew for each shape. So it gets whole rows,
# and long documents one by one, padded to one of a few lengths.
DENSE_MULTIPLE = 1024
LONG_DOCUMENT, PADDED_MULTIPLE, LENGTHS_PER_DOUBLING = 2048, 512, 16


def _dense(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2)


def padded_length(length: int) -> int:
    multiple = max(PADDED_MULTIPLE, (1 << length.bit_length() - 1) // LENGTHS_PER_DOUBLING)
    return length + -length % multiple


def _long_document(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention over [T, H, D]. No token sees the padding, which comes after it."""
    length, extra = len(q), padded_length(len(q)) - len(q)
    # `pad` and slicing would each fill a whole tensor with zeros before they copy.
    q, k, v = (torch.cat([x, x.new_zeros(extra, *x.shape[1:])]).unsqueeze(0) for x in (q, k, v))
    return _dense(q, k, v, causal=True).squeeze(0).split([length, extra])[0]


def _by_document(q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
    """Causal attention, with each long document on cuDNN and all the short ones in one call of flash attention."""
    lengths = context.lengths
    documents = list(zip(*(x.flatten(0, 1).split(lengths) for x in (q, k, v)), strict=True))
    outs = {index: _long_document(*qkv) for index, qkv in enumerate(documents) if lengths[index] >= LONG_DOCUMENT}
    if short := {index: length for index, length in enumerate(lengths) if index not in outs}:
        sizes = list(short.values())
        bounds = send(torch.tensor([0, *accumulate(sizes)], dtype=torch.int32), q.device)
        short_q, short_k, short_v = (torch.cat([documents[index][part] for index in short]) for part in range(3))
        out = packed_attention(short_q, short_k, short_v, bounds, max(sizes), (-1, 0))
        outs.update(zip(short, out.split(sizes), strict=True))
    return torch.cat([outs[index] for index in range(len(lengths))]).unflatten(0, q.shape[:2])


def _gains_by_document(context: Context, device: torch.device) -> bool:
    """Whether cuDNN saves more on the long documents than copying all tokens costs. Only Hopper was measured."""
    if context.bidirectional or context.padding is not None or gpu_of(device).capability != HOPPER:
        return False
    pairs = sum(length**2 for length in context.lengths if length >= LONG_DOCUMENT)
    return pairs >= LONG_DOCUMENT * context.rows * context.length


def _packed(q: Tensor, k: Tensor, v: Tensor, context: Context, window: int | None) -> Tensor:
    before = -1 if window is None else window - 1
    reach = before, before if context.bidirectional else 0
    out = packed_attention(
        q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), context.cu_seqlens, longest_segment(context), reach
    )
    return out.unflatten(0, q.shape[:2])


def attention(
    q: Tensor, k: Tensor, v: Tensor, context: Context, *, run: Run = Run(), window: int | None = None
) -> Tensor:
    if not q.is_cuda or gpu_of(q.device).capability < AMPERE:
        raise Declined("flash attention needs an Ampere GPU or a newer one")
    if q.element_size() != 2 or q.shape[-1] % 8 or q.shape[-1] > 256 or v.shape != k.shape:
        raise Declined("flash attention needs 16-bit heads of one size, a multiple of 8 up to 256")
    if window is not None and window >= longest_segment(context):
        window = None
    if window is None and context.length % DENSE_MULTIPLE == 0 and has_whole_rows(context):
        return on_plain_tensors(_dense, q, k, v, not context.bidirectional)
    if window is None and _gains_by_document(context, q.device):
        return on_plain_tensors(_by_document, q, k, v, context)
    return on_plain_tensors(_packed, q, k, v, context, window)


def _rope_forward(x: Tensor, weight: Any, cos: Tensor, sin: Tensor, eps: float, offset: float) -> tuple[Tensor, Saved]:
    cos, sin = (by_token(table.expand(*x.shape[:-2], -1)).contiguous() for table in (cos, sin))
    saved = (by_token(x, 2), weight if weight is None else weight.contiguous(), cos, sin, eps, offset)
    return rope.forward(*saved).view(x.shape), saved


def _rope_backward(saved: Saved, needs: Needs, dy: Tensor) -> Grads:
    dx = saved[0].new_empty(saved[0].shape)
    return dx.view(dy.shape), rope.backward(*saved, by_token(dy, 2), dx)  # type: ignore[call-arg]


_rope = Kernel(_rope_forward, _rope_backward)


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
    if not 0 < 2 * cos.shape[-1] <= x.shape[-1] or (weight is not None and weight.shape != x.shape[-1:]):
        raise Declined("it needs some channels to rotate, and one weight a channel")
    return _rope(x, weight, cos, sin, eps, offset)


def _heads_forward(
    projected: Tensor, q_norm: Any, k_norm: Any, cos: Tensor, sin: Tensor, heads: AttentionHeads
) -> tuple[tuple[Tensor, ...], Saved]:
    """Every part of the joined projection leaves through one node, so that one buffer takes all their gradients."""
    projected = by_token(projected)
    q, k, v, gate = heads.split(projected)
    q, k = (rope.forward(x, norm, cos, sin, heads.eps, heads.norm_offset) for x, norm in ((q, q_norm), (k, k_norm)))
    return (q, k, v) if gate is None else (q, k, v, gate), (projected, q_norm, k_norm, cos, sin, heads)


def _heads_backward(saved: Saved, needs: Needs, dq: Tensor, dk: Tensor, *passed: Tensor) -> Grads:
    projected, q_norm, k_norm, cos, sin, heads = saved
    d_projected = projected.new_empty(projected.shape)
    (q, k, *_), (into_q, into_k, *into_passed) = heads.split(projected), heads.split(d_projected)
    for target, grad in zip(into_passed, passed, strict=False):
        target.copy_(grad)
    table = (cos, sin, heads.eps, heads.norm_offset)
    return (
        d_projected,
        rope.backward(q, q_norm, *table, by_token(dq, 2), into_q),
        rope.backward(k, k_norm, *table, by_token(dk, 2), into_k),
    )


_heads = Kernel(_heads_forward, _heads_backward)


def _gate_forward(gate: Tensor, out: Tensor) -> tuple[Tensor, Saved]:
    gate, out = by_token(gate, 2), by_token(out, 2)
    return gating.forward(gate, out, None, silu=False), (gate, out)


def _gate_backward(saved: Saved, needs: Needs, dy: Tensor, replay: bool) -> tuple[Grads, Tensor | None]:
    gate, out = saved
    into = (torch.empty_like(dy), torch.empty_like(dy))
    _, y = gating.backward(gate, out, None, False, dy, into, replay)
    return [grad.view(out.shape) for grad in into], y


_gate = Replaying("attention's gate", _gate_forward, _gate_backward)


def gated_attention(config: Config, params: Params, x: Tensor, context: Context, run: Run) -> Tensor:
    if not config.rotary_dim:
        raise Declined("no channel has a rotary position")
    projected, heads = linear(params["qkv"], x, run=run), AttentionHeads.of(config, run)
    context.check(projected)
    angles = rotary_angles(context.rotary_positions, config.rotary_dim, config.rope_theta, scaling=config.rope_scaling)
    cos, sin = (by_token(table).contiguous() for table in angles)
    q, k, v, *gate = _heads(projected.flatten(0, 1), params.get("q_norm"), params.get("k_norm"), cos, sin, heads)
    q, k, v = (rows.unflatten(0, projected.shape[:2]) for rows in (q, k, v))
    out = ops.attention(q, k, v, context, run=run, window=config.attention_window or None)
    if not gate:
        return linear(params["out"], out.flatten(2), run=run)
    return _gate(projected, *gate, out.flatten(0, 1), then=params["out"], run=run)


OPERATORS: dict[str, Callable[..., Any]] = {
    "attention": attention,
    "norm_rope": norm_rope,
    "gated_attention": gated_attention,
}
