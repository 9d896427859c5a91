"""What a layer reports besides its output: auxiliary losses and metrics.

A layer returns `(y, statistics)`. The statistics are sums over real tokens, so that those of micro-batches and ranks
simply add. After the last block, all of one type are summarised together.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import functional as F
from ..functional.core.numerics import widen
from .config import Config

Statistics = Any  # a tree whose type has `summarize`, as `TokenSums` does
Summary = tuple[list[Tensor], dict[str, Tensor]]  # the terms that join the loss, and metrics


class TokenSums(NamedTuple):
    """The dict that a layer returns, with each value summed over the real tokens. Keys are `layer/name`."""

    sums: dict[str, Tensor]

    @classmethod
    def of(cls, layer: str, values: dict[str, Tensor], x: Tensor, context: F.Context, run: F.Run) -> "TokenSums":
        real, sums = run.exchange.real_tokens(context), {}
        for name, value in values.items():
            if not isinstance(value, Tensor) or value.shape != x.shape[:2]:
                found = f"has the shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is {value!r}"
                raise F.InputError(
                    f"the layer {layer!r} must report one value for each token, of shape {tuple(x.shape[:2])}, but "
                    f"its {name!r} {found}. The model averages them, which leaves padding out."
                )
            if context.padding is not None:
                value = torch.where(context.padding.is_real, value, 0)
            sums[f"{layer}/{name}"] = run.exchange.sum_tokens(widen(value).flatten().index_select(0, real).sum())
        return cls(sums)

    @staticmethod
    def summarize(
        config: Config, collected: Sequence["TokenSums"], step_tokens: Tensor, options: Any, run: F.Run
    ) -> Summary:
        """Means over the step's tokens. A `loss` is summed over the layers, and any other value is averaged."""
        by_name: dict[str, list[Tensor]] = {}
        for statistics in collected:
            for name, total in statistics.sums.items():
                by_name.setdefault(name, []).append(total / step_tokens.clamp(min=1))
        losses = {name: torch.stack(means).sum() for name, means in by_name.items() if name.endswith("/loss")}
        return list(losses.values()), {name: torch.stack(means).mean() for name, means in by_name.items()} | losses


def statistics_of(layer: str, reported: Any, x: Tensor, context: F.Context, run: F.Run) -> Statistics:
    """The statistics from the second item of a layer's result."""
    if isinstance(reported, dict):
        return TokenSums.of(layer, reported, x, context, run)
    if not hasattr(reported, "summarize"):
        raise F.InputError(
            f"the layer {layer!r} must return its output, or its output and a dict of values for each token, "
            f"but the second item is a {type(reported).__name__}"
        )
    return reported


def summarize(
    config: Config, collected: Sequence[Statistics], step_tokens: Tensor, options: Any, run: F.Run
) -> Summary:
    """All auxiliary terms and metrics. `options` are the loss's."""
    terms: list[Tensor] = []
    metrics: dict[str, Tensor] = {}
    for kind in dict.fromkeys(type(statistics) for statistics in collected):
        alike = [statistics for statistics in collected if type(statistics) is kind]
        more_terms, more_metrics = kind.summarize(config, alike, step_tokens, options, run)
        terms += more_terms
        metrics |= more_metrics
    return terms, metrics
