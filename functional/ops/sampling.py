"""Choosing tokens. Randomness depends on a sequence's seed and a token's position alone, never on the batch."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.dispatch import operator
from ..core.numerics import scramble, widen
from ..core.run import Run

TOKEN, DRAFT, VERDICT = range(3)  # the independent random keys of each position
COLDEST = 1e-30  # the lowest temperature, which stands in for 0 as a divisor
TRACE = 1e-20  # a share of the probability that is too small to be drawn unless nothing else is left


class Distribution(NamedTuple):
    """A token's probability is `exp((score - peak) / temperature) / mass`, or 0 if its score is below `floor`."""

    scores: Tensor  # [n, T, V]
    temperature: Tensor  # [n, T], as are the rest
    peak: Tensor
    floor: Tensor
    mass: Tensor

    def probabilities(self, tokens: Tensor | None = None) -> Tensor:
        """Of every token, or of `tokens` [n, T, k]."""
        scores = widen(self.scores if tokens is None else self.scores.gather(-1, tokens))
        shares = ((scores - self.peak[..., None]) / self.temperature[..., None]).exp() / self.mass[..., None]
        return torch.where(scores >= self.floor[..., None], shares, 0.0)

    def at(self, place: Tensor) -> "Distribution":
        """The one at `place` [n] of each sequence's T."""
        rows = torch.arange(len(place), device=place.device)
        return Distribution(*(field[rows, place][:, None] for field in self))


class Sampling(NamedTuple):
    """The settings of n sequences, each [n]."""

    seed: Tensor  # int32
    temperature: Tensor  # 0 is greedy
    top_k: Tensor  # the vocabulary's size is no limit
    top_p: Tensor
    min_p: Tensor
    candidates: int | None = None  # no sequence keeps more tokens, unless it has neither top-k nor top-p

    def of(self, rows: slice) -> "Sampling":
        """The settings of some of the sequences."""
        seed, temperature, top_k, top_p, min_p, candidates = self
        return Sampling(seed[rows], temperature[rows], top_k[rows], top_p[rows], min_p[rows], candidates)

    def keys(self, positions: Tensor, run: Run = Run()) -> Tensor:
        """[n, T, 3] int32, for the tokens that follow `positions` [n, T]."""
        return position_keys(self.seed, positions, 3, run=run)


class Adjustments(NamedTuple):
    """The penalties and masks of n sequences, which lie in these `slots` of two tables."""

    slots: Tensor  # [n], as are the penalties
    repetition: Tensor
    presence: Tensor
    frequency: Tensor
    counts: Tensor  # [all slots, V] int32: twice the times that a token was generated, plus 1 if the prompt has it
    masks: Tensor | None  # [all slots, K + 1, V / 32] int32: token t is allowed if bit t % 32 of word t // 32 is set

    def of(self, rows: slice) -> "Adjustments":
        """Those of some of the sequences. The tables stay whole."""
        slots, repetition, presence, frequency, counts, masks = self
        return Adjustments(slots[rows], repetition[rows], presence[rows], frequency[rows], counts, masks)


@operator()
def best_and_normalizer(logits: Tensor, *, run: Run = Run()) -> tuple[Tensor, Tensor]:
    """The first best token of `logits` [..., V], and their logsumexp, which is not finite if any is NaN."""
    return logits.argmax(-1), widen(logits).logsumexp(-1)


@operator()
def adjusted_logits(
    logits: Tensor, adjustments: Adjustments, drafts: Tensor, depth: int, *, run: Run = Run()
) -> Tensor:
    """`logits` [n, T, V] in at least float32, after the penalties, and with -inf where a mask forbids the token.

    Row t follows the first `depth + t` of the round's `drafts` [n, K], which count as generated.
    """
    slots, *penalties, counts, masks = adjustments
    repetition, presence, frequency = (penalty[:, None] for penalty in penalties)
    vocabulary = torch.arange(logits.shape[-1], device=logits.device)
    bits = torch.tensor([1 << bit for bit in range(31)] + [-1 << 31], dtype=torch.int32).to(logits.device)
    rows = []
    for place, scores in enumerate(widen(logits).unbind(1), depth):
        seen = counts[slots] + 2 * (drafts[:, :place, None] == vocabulary).sum(1)
        scores = torch.where(seen > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
        scores = scores - frequency * (seen // 2) - presence * (seen > 1)
        if masks is not None:
            allowed = (masks[slots, place][..., None] & bits).flatten(1)[:, : len(vocabulary)] != 0
            scores = torch.where(allowed, scores, -torch.inf)
        rows.append(scores)
    return torch.stack(rows, 1)


@operator()
def distribution(scores: Tensor, sampling: Sampling, *, run: Run = Run()) -> Distribution:
    """Temperature, top-k, top-p and min-p, in this order. Tokens that tie with the last one kept are kept."""
    wide = widen(scores)
    temperature, top_k, top_p, min_p = (setting[:, None, None] for setting in sampling[1:5])
    temperature, peak = temperature.clamp(min=COLDEST), wide.amax(-1, keepdim=True)
    floor = peak + temperature * min_p.log()
    if count := min(scores.shape[-1] if sampling.candidates is None else sampling.candidates, scores.shape[-1]):
        ranked = (wide.topk(count) if count < scores.shape[-1] else wide.sort(descending=True)).values
        kth = ranked.gather(-1, (top_k.clamp(max=count) - 1).expand_as(peak))
        shares = ((ranked - peak) / temperature).masked_fill(ranked < kth, -torch.inf).softmax(-1)
        kept = (ranked >= kth) & ((shares.cumsum(-1) - shares < top_p) | (top_p >= 1))
        lowest = torch.where(kept, ranked, peak).amin(-1, keepdim=True)
        floor = torch.where((top_k > count) | (lowest < floor), floor, lowest)
    mass = torch.where(wide >= floor, ((wide - peak) / temperature).exp(), 0.0).sum(-1)
    return Distribution(scores, temperature[..., 0].expand_as(mass), peak[..., 0], floor[..., 0], mass)


@operator()
def sample(keys: Tensor, wanted: Distribution, less: Distribution | None = None, *, run: Run = Run()) -> Tensor:
    """A token [n, T] for each of `keys`, in proportion to `wanted`, or to where that exceeds `less`."""
    weights = wanted.probabilities()
    if less is not None:  # rounding can reject a draft although the two are equal, so something of `wanted` stays
        rest = weights - less.probabilities()
        weights = torch.where(rest > TRACE * weights, rest, TRACE * weights)
    return draw(weights, keys, run=run)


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


def reject_drafts(
    p: Distribution, q: Distribution, drafts: Tensor, keys: Tensor, run: Run = Run()
) -> tuple[Tensor, Tensor]:
    """Rejection sampling: tokens that follow `p` [n, K + 1], from `drafts` [n, K] that were drawn from `q`.

    Returns tokens [n, K + 1] and the number a [n] of accepted drafts. A row's first a + 1 tokens count.
    """
    tokens, count = torch.nn.functional.pad(drafts, (0, 1)), drafts.shape[1]
    wanted, proposed = p.probabilities(tokens[..., None])[:, :-1, 0], q.probabilities(drafts[..., None])[..., 0]
    accepted = count_leading(_uniform(keys[:, :-1, VERDICT]) * proposed < wanted)
    refused = q.at(accepted.clamp(max=count - 1))
    refused = refused._replace(floor=torch.where(accepted[:, None] == count, torch.inf, refused.floor))  # or none
    last = sample(keys[..., TOKEN].gather(1, accepted[:, None]), p.at(accepted), refused, run=run)
    return tokens.scatter(1, accepted[:, None], last), accepted
