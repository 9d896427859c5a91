"""Sample calls, in the library's own types and layouts, of operators whose support an NPU's documents leave unclear."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import functional as F
from ... import models
from ...functional.core.numerics import scramble
from ...functional.ops.experts import Dispatch
from ...functional.ops.sampling import Adjustments, Sampling, adjusted_logits, best_and_normalizer, distribution, sample
from ...functional.testing.operator_calls import Sample
from ...models.inference.cache import decode, init_cache, prefill


def doubtful_calls(device: torch.device, dtype: torch.dtype) -> dict[str, Sample]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    def integers(limit: int, *shape: int, kind: torch.dtype = torch.int64) -> Tensor:
        return torch.randint(limit, shape, generator=generator, dtype=kind).to(device)

    def plain(function: Callable[..., Any], *args: Tensor) -> Sample:
        return lambda *args, run: function(*args), args

    def unpacked(packet: Tensor) -> list[Tensor]:
        parts = [packet.new_empty(len(packet), size) for size in (24, 1000)]
        torch.split_with_sizes_copy(packet, [24, 1000], 1, out=parts)
        return parts

    def drawn(seeds: Tensor, logits: Tensor, counts: Tensor, masks: Tensor, *, run: F.Run) -> list[Tensor]:
        each, slots = torch.ones(3, device=device), torch.arange(3, device=device)
        sampling = Sampling(seeds, 0.8 * each, 20 * each.long(), 0.9 * each, 0.01 * each)
        keys = sampling.keys(slots[:2].expand(3, 2), run)
        penalties = Adjustments(slots, 2 * each, 0.5 * each, 0.25 * each, counts, masks)
        scores = adjusted_logits(logits.detach(), penalties, slots[:, None], 0, run=run)
        tokens = sample(keys[..., 0], distribution(scores, sampling, run=run), run=run)
        return [keys, tokens, *best_and_normalizer(logits.detach(), run=run)]

    places = torch.randperm(64, generator=generator)[:40].to(device)
    context = F.pack([[0] * 150], device=device).context
    sizes: dict[str, Any] = {
        "heads": 4,
        "kv_heads": 2,
        "head_dim": 256,
        "rotary_dim": 64,
        "tied_head": False,
        "mtp_heads": 0,
    }
    config = replace(models.preset("tiny", **sizes), blocks=((models.ATTENTION,),))
    return {
        "torch: index_copy": plain(lambda x, rows: x.index_copy(0, places, rows), random(64, 128), random(40, 128)),
        "torch: index_copy, int64": plain(
            lambda x, values: x.index_copy(0, places, values), integers(1 << 40, 64), integers(1 << 40, 40)
        ),
        "torch: scatter": plain(
            lambda x, picks: x.float().scatter(1, picks, 1.0), random(64, 256), integers(256, 64, 8)
        ),
        "torch: sorting the picks": plain(lambda picks: list(Dispatch.of(picks, 256)), integers(256, 4096, 8)),
        "torch: hashing": plain(lambda x: scramble(x * 2), integers(2**31 - 1, 4096, kind=torch.int32)),
        "torch: splitting shards": plain(unpacked, integers(2**31 - 1, 4, 1024, kind=torch.int32)),
        "torch: gradient norm": plain(
            lambda *grads: F.global_norm([x.detach() for x in grads]), random(9), random(70, 300)
        ),
        "attention, sliding window": (
            partial(F.attention, window=40),
            (*(random(1, 150, heads, 256) for heads in (4, 2, 2)), context),
        ),
        "paged_attention": (
            partial(_paged_attention, config),
            (models.init(config, dtype=dtype, device=device), integers(256, 2, 140)),
        ),
        "draw": (
            drawn,
            (
                integers(2**31 - 1, 3, kind=torch.int32),
                random(3, 2, 9000),
                integers(4, 3, 9000, kind=torch.int32),
                integers(2**31 - 1, 3, 2, 282, kind=torch.int32),
            ),
        ),
    }


@torch.no_grad()
def _paged_attention(config: models.Config, params: dict, tokens: Tensor, *, run: F.Run) -> list[Tensor]:
    """The logits after two prompts, of which one crosses a page, after one more token, and after three drafts."""
    cache = init_cache(config, params, 2, 256, drafts=2, page_size=128, run=run)
    first, cache = prefill(config, params, cache, [tokens[0, :130].tolist(), tokens[1, :5].tolist()], run=run)
    second, cache = decode(config, params, cache, tokens[:, 130:131], run=run)
    return [first, second, decode(config, params, cache, tokens[:, 131:134], run=run)[0]]
