"""Attention on torch_npu's operators. They take lengths as Python integers, which the context holds from the start."""

from functools import cache, lru_cache

import torch
from torch import Tensor

from ...core.context import Context
from ...core.dispatch import Declined
from ...core.run import Run
from ...ops.cache_place import CachePlace
from .vendor import looped, require_dtype, vendor

MOST_SEGMENTS, MOST_TOKENS, MOST_HEADS, WIDEST_HEAD = 1024, 1 << 20, 256, 768
PAGE, LARGEST_PAGE, WIDEST_PAGED_HEAD, LARGEST_GROUP = 128, 512, 512, 64
NO_MASK, CAUSAL_TO_BOTTOM_RIGHT = 0, 3  # the operators' `sparse_mode`


@cache
def _causal_mask(device: torch.device) -> Tensor:
    """The one mask that the operators take for any length; True hides. Without it they are not causal in any mode."""
    with torch.inference_mode(False):  # training may come after decoding
        return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)


def attention(q: Tensor, k: Tensor, v: Tensor, context: Context, *, run: Run = Run()) -> Tensor:
    fused = vendor("npu_fusion_attention", "actual_seq_qlen", "actual_seq_kvlen", "sparse_mode")
    require_dtype(q, k, v)
    (heads, dim), bounds = q.shape[2:], context.boundaries
    if heads > MOST_HEADS or dim > WIDEST_HEAD or bounds[-1] > MOST_TOKENS or v.shape != k.shape:
        raise Declined(f"npu_fusion_attention cannot take q {tuple(q.shape)} with v {tuple(v.shape)}")

    def attend(pack: tuple[int, ...], *qkv: Tensor) -> Tensor:
        ends = [end - pack[0] for end in pack[1:]]
        mode = NO_MASK if context.bidirectional else CAUSAL_TO_BOTTOM_RIGHT
        mask = None if context.bidirectional else _causal_mask(qkv[0].device)
        out: Tensor = fused(
            *(x.contiguous() for x in qkv), heads, "TND",
            atten_mask=mask, scale=dim**-0.5, actual_seq_qlen=ends, actual_seq_kvlen=ends, sparse_mode=mode,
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
    q: Tensor, keys: Tensor, values: Tensor, gate: Tensor | None, place: CachePlace, *, run: Run = Run()
) -> Tensor:
    fused = vendor("npu_fused_infer_attention_score", "block_table", "block_size", "actual_seq_lengths_kv")
    require_dtype(q, keys, values, among=(torch.bfloat16, torch.float16))
    (heads, dim), (page, kv_heads) = q.shape[2:], keys.shape[1:3]
    if page > LARGEST_PAGE or (page % PAGE and place.longest > 1):
        raise Declined(f"several tokens at once need pages of {PAGE}, 256, 384 or {LARGEST_PAGE}, not of {page}")
    if dim > WIDEST_PAGED_HEAD or dim % 16 or heads > MOST_HEADS or heads > LARGEST_GROUP * kv_heads:
        raise Declined(f"npu_fused_infer_attention_score cannot take {heads} heads of {dim} on {kv_heads} key heads")

    def attend(q: Tensor, table: Tensor, starts: list[int]) -> Tensor:
        # Rows of equal length, because the vendor does not list a head of 256 for the packed layout.
        causal = {"atten_mask": _causal_mask(q.device), "sparse_mode": CAUSAL_TO_BOTTOM_RIGHT} if q.shape[1] > 1 else {}
        out: Tensor = fused(
            q.contiguous(), keys.flatten(2), values.flatten(2), input_layout="BSND", num_heads=heads,
            num_key_value_heads=kv_heads, scale=dim**-0.5, block_table=table, block_size=page,
            actual_seq_lengths=[q.shape[1]] * len(q), actual_seq_lengths_kv=[start + q.shape[1] for start in starts],
            **causal,
        )[0]  # fmt: skip
        return out

    table, starts = _pages_and_starts(place)
    if place.context is None:
        out = attend(q, table, starts)
    else:
        prompts = enumerate(q.split(place.context.lengths, 1))
        out = torch.cat([attend(prompt, table[i : i + 1], starts[i : i + 1]) for i, prompt in prompts], 1)
    return out if gate is None else out * gate.sigmoid()


@lru_cache(maxsize=1)
def _pages_and_starts(place: CachePlace) -> tuple[Tensor, list[int]]:
    """Only the device knows how many drafts were accepted, so lengths are read back: once for all layers of a pass."""
    return place.table[place.slots].int(), place.starts.tolist()


OPERATORS = {f.__name__: f for f in (attention, paged_attention)}
