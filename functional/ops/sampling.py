"""Choosing tokens. Randomness depends on a sequence's seed and a token's position alone, never on the batch."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.dispatch import operator
from ..core.numerics import scramble, widen
from ..core.run import Run

TOKEN, DRAFT, VERDICT = range(3)  # the independent random keys of each position


class Sampling(NamedTuple):
    """The settings of n sequences, each [n]."""

    seed: Tensor  # int32
    temperature: Tensor  # 0 is greedy
    top_k: Tensor | None = None  # at most the vocabulary. None, for both, skips the sort
    top_p: Tensor | None = None
    candidates: int | None = None  # rank only this many tokens. A sequence whose top_k is larger is not cut at all

    def keys(self, positions: Tensor, run: Run = Run()) -> Tensor:
        """[n, T, 3] int32, for the tokens that follow `positions` [n, T]."""
        return position_keys(self.seed, positions, 3, run=run)

    def probabilities(self, logits: Tensor) -> Tensor:
        """[n, T, V] after temperature, then top-k, then top-p. Tokens that tie with the last one kept are kept."""
        temperature, (best, choice) = self.temperature[:, None, None], widen(logits).max(-1, keepdim=True)
        scores = (logits - best) / temperature.clamp(min=1e-30)
        if self.top_k is not None and self.top_p is not None:
            count = min(self.candidates or scores.shape[-1], scores.shape[-1])
            ranked = (scores.topk(count) if self.candidates else scores.sort(descending=True)).values
            top_k, top_p = self.top_k[:, None, None], self.top_p[:, None, None]
            kth = ranked.gather(-1, (top_k.clamp(max=count) - 1).expand_as(best))
            shares = ranked.masked_fill(ranked < kth, -torch.inf).softmax(-1)
            kept = (ranked >= kth) & ((shares.cumsum(-1) - shares < top_p) | (top_p >= 1))
            lowest = torch.where(kept, ranked, 0).amin(-1, keepdim=True)
            scores = torch.where(scores < torch.where(top_k > count, -torch.inf, lowest), -torch.inf, scores)
        return torch.where(temperature > 0, scores.softmax(-1), torch.zeros_like(scores).scatter_(-1, choice, 1.0))


@operator()
def position_keys(seeds: Tensor, positions: Tensor, uses: int, *, run: Run = Run()) -> Tensor:
    """[n, T, uses] independent random keys, from int32 `seeds` [n] and `positions` [n, T]."""
    use = torch.arange(uses, dtype=torch.int32, device=positions.device)
    return scramble(seeds[:, None, None] ^ scramble(uses * positions.int()[..., None] + use))


def _uniform(bits: Tensor) -> Tensor:
    return (((bits & 0x7FFFFFFF).float() + 0.5) / 2**31).clamp(max=1 - 2**-24)


@operator()
def draw(weights: Tensor, keys: Tensor, *, run: Run = Run()) -> Tensor:
    """One index in proportion to `weights` [..., V] for each of `keys` [...]: the winner of an exponential race."""
    runners = torch.arange(weights.shape[-1], dtype=torch.int32, device=weights.device)
    return (weights / -torch.log1p(-_uniform(scramble(keys[..., None] + runners)))).argmax(-1)


def count_leading(accepted: Tensor) -> Tensor:
    """[n]: how many of `accepted` [n, K] hold before the first that does not."""
    return ((~accepted).cumsum(1) == 0).sum(1)


def reject_drafts(p: Tensor, q: Tensor, drafts: Tensor, keys: Tensor, run: Run = Run()) -> tuple[Tensor, Tensor]:
    """Rejection sampling: tokens that follow `p` [n, K + 1, V], from `drafts` [n, K] that were drawn from `q`.

    Returns tokens [n, K + 1] and the number a [n] of accepted drafts. A row's first a + 1 tokens count.
    """
    wanted, proposed = (x.gather(-1, drafts[..., None])[..., 0] for x in (p, q))
    accepted = count_leading(_uniform(keys[:, :-1, VERDICT]) * proposed < wanted)
    at = torch.arange(len(p), device=p.device), accepted
    rest = (p[at] - torch.nn.functional.pad(q, (0, 0, 0, 1))[at]).clamp(min=0)
    rest = torch.where(rest.amax(-1, keepdim=True) > 0, rest, p[at])  # rounding can reject a draft although p = q
    last = draw(rest, keys[..., TOKEN][at], run=run)
    return torch.nn.functional.pad(drafts, (0, 1)).scatter(1, accepted[:, None], last[:, None]), accepted
