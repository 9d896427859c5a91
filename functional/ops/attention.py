"""Softmax attention over packed documents."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..core.autodiff import on_plain_tensors, recomputed
from ..core.context import Context
from ..core.dispatch import operator
from ..core.errors import InputError
from ..core.numerics import widen
from ..core.run import Run

QUERY_BLOCK = 1024  # the queries whose scores are held at once


def check_window(*_: Any, window: int | None = None, **__: Any) -> None:
    if window is not None and (type(window) is not int or window < 1):
        raise InputError(
            f"window counts the tokens that a token sees, so it must be at least 1 or None, not {window!r}"
        )


@operator(check_window)
def attention(
    q: Tensor, k: Tensor, v: Tensor, context: Context, *, run: Run = Run(), window: int | None = None
) -> Tensor:
    """Causal `softmax(q k / sqrt(D)) v` inside each document: -> [B, T, H, D].

    Args:
        q: [B, T, H, D].
        k: [B, T, Hkv, D], where Hkv divides H.
        v: [B, T, Hkv, D].
        context: Where the documents lie. If it is bidirectional, tokens see later ones too.
        run: Chooses the back end.
        window: With a sliding window, a token sees only itself and the `window - 1` tokens before it.
    """
    lengths, group = context.lengths, q.shape[2] // k.shape[2]
    k, v = (x.repeat_interleave(group, 2) for x in (k, v))
    pieces = [x.flatten(0, 1).split(lengths) for x in (q, k, v)]
    by_length: dict[int, list[int]] = {}
    for segment, length in enumerate(lengths):
        if length:
            by_length.setdefault(length, []).append(segment)
    outputs: dict[int, Tensor] = {}
    for segments in by_length.values():
        queries, keys, values = (torch.stack([piece[s] for s in segments]).transpose(1, 2) for piece in pieces)
        out = _attend(queries, keys, values, not context.bidirectional, window, run)
        outputs.update(zip(segments, out.transpose(1, 2).unbind(), strict=True))
    return torch.cat([outputs[segment] for segment in sorted(outputs)]).unflatten(0, q.shape[:2])


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int | None, run: Run) -> Tensor:
    """Attention inside whole sequences [S, H, T, D]."""
    if window is None and run.backend != "reference":
        # torch's fused kernels are faster, but have no rule for vmap, no forward mode and no second derivative.
        return on_plain_tensors(partial(scaled_dot_product_attention, is_causal=causal), q, k, v)
    length = q.shape[2]
    before = length if window is None else window - 1
    after = 0 if causal else before
    attend = _attend_block if length <= QUERY_BLOCK else recomputed(_attend_block, run)
    blocks = []
    for start in range(0, length, QUERY_BLOCK):
        stop = start + QUERY_BLOCK
        seen = slice(max(start - before, 0), stop + after)
        blocks.append(attend(q[:, :, start:stop], k[:, :, seen], v[:, :, seen], start - seen.start, before, after))
    return torch.cat(blocks, 2)


def _attend_block(q: Tensor, k: Tensor, v: Tensor, first: int, before: int, after: int) -> Tensor:
    """The first query belongs to key number `first`. Each sees `before` earlier keys, and `after` later ones."""
    lag = first + torch.arange(q.shape[2], device=q.device)[:, None] - torch.arange(k.shape[2], device=q.device)
    scores = widen(q) @ widen(k).mT * q.shape[-1] ** -0.5
    return (scores.masked_fill((lag > before) | (lag < -after), -torch.inf).softmax(-1) @ widen(v)).to(q.dtype)
