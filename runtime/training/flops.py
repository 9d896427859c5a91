"""The arithmetic that a step needs, for MFU. Recomputation, padding, adapters and pointwise work do not count."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ... import functional as F
from ... import models
from ...functional.core.tree import Tree
from ..settings import Settings


@dataclass(frozen=True)
class Cost:
    """FLOPs for each token, for each pair of tokens that attend, and for each token that is scored."""

    token: float
    pair: dict[int, int]  # by the sliding window, which is 0 for none
    scored: float

    @classmethod
    def of(cls, config: models.Config, settings: Settings, trained: Collection[str] | None = None) -> "Cost":
        """`trained` are the paths of the leaves that train, where some are frozen one by one."""
        spec, depth = models.spec(config), settings.mtp_depth or 0
        # A product is one pass forward, and one backward for each of its two inputs that needs a gradient.
        weights = 2 if settings.lora_rank or settings.adapter or settings.mtp_only else 3
        backbone = (1, 1) if settings.mtp_only else (weights, 3)
        heads = (3 if settings.mtp_only else weights, 3)
        parts = [(block, layer, *backbone) for block, layer in zip(config.blocks, spec["layers"], strict=True)]
        parts += [(config.mtp_blocks[0], spec["mtp"][0], *heads)] * depth if depth else []

        token = 0.0
        pair: Counter[int] = Counter()
        for block, params, weight_passes, mixer_passes in parts:
            token += 2 * weight_passes * _active_weights(config, params)
            for layer in block:
                sizes = config.for_layer(layer)
                if layer.apply == models.DELTA_NET.apply:  # the state is read twice, and written once
                    token += 6 * mixer_passes * sizes.delta_value_heads * sizes.delta_key_dim * sizes.delta_value_dim
                elif layer.apply == models.ATTENTION.apply:
                    pair[sizes.attention_window] += 4 * mixer_passes * sizes.heads * sizes.head_dim
        head = 2 * config.vocab_size * config.hidden_size
        scored = head * (backbone[0] + weights * depth)
        if trained is not None and weights == 3:
            frozen = {path: leaf for path, leaf in F.tree.paths(spec).items() if path not in trained}
            for prefix, uses in ("layers.", 1), ("mtp.0.", depth):
                token -= (
                    2 * uses * _active_weights(config, [frozen[path] for path in frozen if path.startswith(prefix)])
                )
            if ("embed.weight" if config.tied_head else "head.weight") in frozen:
                scored -= head * (1 + depth)
        return cls(token, pair, scored)

    def mixing(self, context: F.Context) -> float:
        """All but the scoring."""
        lengths = [end - start for start, end in context.spans]
        attending = sum(
            flops * _pairs(length, window, context.bidirectional)
            for window, flops in self.pair.items()
            for length in lengths
        )
        return self.token * sum(lengths) + attending


def tower_flops(config: models.Config, settings: Settings, media: Iterable[F.Media]) -> float:
    """What the vision tower adds. A series' windows are known only to the rank that decodes it, and do not count."""
    if (tower := config.vision) is None:
        return 0.0
    weights = 1 if not settings.train_encoders else 2 if settings.lora_rank or settings.adapter else 3
    attention = 3 if settings.train_encoders else 1
    width, patches = tower.hidden_size, tower.merge_size**2
    embedding = 3 * tower.temporal_patch_size * tower.patch_size**2 * width
    block = 4 * width**2 + 2 * width * tower.mlp_size
    merger = patches * width * (patches * width + config.hidden_size)
    token = 2 * weights * (patches * (embedding + tower.layers * block) + merger)
    pair = 4 * attention * tower.layers * width * patches**2  # of tokens in one slice
    return sum(
        item.token_count * (token + pair * math.prod(item.grid[1:])) for item in media if item.encoder == "vision"
    )


def _pairs(length: int, window: int, bidirectional: bool) -> int:
    """How many pairs of a document's tokens attend."""
    reach = min(window or length, length)
    causal = reach * (reach + 1) // 2 + (length - reach) * reach
    return 2 * causal - length if bidirectional else causal


def _active_weights(config: models.Config, spec: Tree) -> float:
    """The matrix elements that one token meets."""
    return sum(
        math.prod(leaf.shape) * (config.experts_per_token / config.experts if "experts" in leaf.axes else 1)
        for leaf in F.tree.leaves(spec)
        if len(leaf.shape) > 1
    )
