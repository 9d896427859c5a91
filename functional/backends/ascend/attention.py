"""Attention on torch_npu's operators. They take lengths as Python integers, which the context holds from the start."""

from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...core.context import Context
from ...core.dispatch import Declined
from ...core.run import Run
from ...ops.cache_place import CachePlace
from .vendor import looped, require_dtype, require_host_lengths, vendor

MOST_SEGMENTS, MOST_TOKENS, MOST_HEADS, WIDEST_HEAD = 1024, 1 << 20, 256, 768
PAGE, LARGEST_PAGE, WIDEST_PAGED_HEAD, LARGEST_GROUP = 128, 512, 256, 64
MOST_CACHED = 2**31 - 1
NO_MASK, CAUSAL_TO_BOTTOM_RIGHT, BAND = 0, 3, 4  # the operators' `sparse_mode`


@cache
def _causal_mask(device: torch.device) -> Tensor:
    """The one mask that the operators take for any length; True hides. Without it they are not causal in any mode."""
    with torch.inference_mode(False):  # training may come after decoding
        return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)


def attention(
    q: Tensor, k: Tensor, v: Tensor, context: Context, *, run: Run = Run(), window: int | None = None
) -> Tensor:
    fused = vendor("npu_fusion_attention", "actual_seq_qlen", "actual_seq_kvlen", "sparse_mode")
    require_dtype(q, k, v)
    require_host_lengths(context)
    (heads, dim), bounds = q.shape[2:], context.boundaries
    if heads > MOST_HEADS or dim > WIDEST_HEAD or bounds[-1] > MOST_TOKENS or v.shape != k.shape:
        raise Declined(f"npu_fusion_attention cannot take q {tuple(q.shape)} with v {tuple(v.shape)}")

    def attend(pack: tuple[int, ...], *qkv: Tensor) -> Tensor:
        ends = [end - pack[0] for end in pack[1:]]
        masking: dict[str, Any] = {"atten_mask": _causal_mask(qkv[0].device), "sparse_mode": CAUSAL_TO_BOTTOM_RIGHT}
        if window is not None:
            after = window - 1 if context.bidirectional else 0
            masking |= {"sparse_mode": BAND, "pre_tockens": window - 1, "next_tockens": after}
        elif context.bidirectional:
            masking = {"atten_mask": None, "sparse_mode": NO_MASK}
        out: Tensor = fused(
            *(x.contiguous() for x in qkv), heads, "TND",
            scale=dim**-0.5, actual_seq_qlen=ends, actual_seq_kvlen=ends, **masking,
        )[0]  # fmt: skip
        return out

    def in_packs(*qkv: Tensor) -> Tensor:
        rows = [x.flatten(0, 1) for x in qkv]
        packs = [bounds[first : first + MOST_SEGMENTS + 1] for first in range(0, len(bounds) - 1, MOST_SEGMENTS)]
        if len(packs) == 1:
            return attend(bounds, *rows)
        pieces = (x.split([pack[-1] - pack[0] for pack in packs]) for x in rows)
        return torch.cat([attend(*arguments) for arguments in zip(packs, *pieces, strict=True)])

    return looped(in_packs, q, k, v).view(q.shape)


def paged_attention(
    q: Tensor, keys: Tensor, values: Tensor, place: CachePlace, *, run: Run = Run(), window: int | None = None
) -> Tensor:
    fused = vendor("npu_fused_infer_attention_score", "block_table", "block_size", "actual_seq_lengths_kv")
    require_dtype(q, keys, values, among=(torch.bfloat16, torch.float16))
    (heads, dim), (page, kv_heads) = q.shape[2:], keys.shape[1:3]
    if window is not None:
        raise Declined("the vendor says that a sliding window has no effect on a single new token")
    if page > LARGEST_PAGE or page % PAGE:
        raise Declined(f"it takes pages of {PAGE}, 256, 384 or {LARGEST_PAGE}, not of {page}")
    if keys.numel() > MOST_CACHED:
        raise Declined(f"a layer's keys must have fewer than 2 ** 31 values, not {keys.numel():,}. Lower cache_tokens")
    if dim > WIDEST_PAGED_HEAD or dim % 16 or heads > MOST_HEADS or heads > LARGEST_GROUP * kv_heads:
        raise Declined(f"npu_fused_infer_attention_score cannot take {heads} heads of {dim} on {kv_heads} key heads")

    table, ends, totals = place.once("lengths on the host", lambda: _lengths(place))
    out: Tensor = fused(
        q.flatten(0, 1).contiguous(), keys.flatten(2), values.flatten(2), input_layout="TND", num_heads=heads,
        num_key_value_heads=kv_heads, scale=dim**-0.5, block_table=table, block_size=page, actual_seq_lengths=ends,
        actual_seq_lengths_kv=totals, atten_mask=_causal_mask(q.device), sparse_mode=CAUSAL_TO_BOTTOM_RIGHT,
    )[0]  # fmt: skip
    return out.view(q.shape)


def _lengths(place: CachePlace) -> tuple[Tensor, list[int], list[int]]:
    """Each sequence's pages, where its new tokens end in the batch, and its whole length.

    Only the device knows how many drafts were accepted, so the host waits for the starts, once for all layers.
    """
    counts = [place.longest] * len(place.slots) if place.context is None else place.context.lengths
    starts = place.starts.tolist() if place.continues else [0] * len(counts)
    totals = [start + count for start, count in zip(starts, counts, strict=True)]
    return place.table.index_select(0, place.slots).int(), list(accumulate(counts)), totals


OPERATORS = {f.__name__: f for f in (attention, paged_attention)}
