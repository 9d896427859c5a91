"""From logits to tokens and their log-probabilities, by each sequence's own settings, all on the device."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ... import functional as F
from ...functional.core.numerics import widen
from ...functional.ops import sampling as ops
from ...functional.ops.sampling import DRAFT, TOKEN, Adjustments, Distribution, Sampling

NO_TOKEN, NOT_A_NUMBER = -1, -2  # what stands in a result where there is no choice, or where its logits were NaN
ROWS_AT_ONCE = 256  # of logits, which bounds the memory of their float32 copies


class Chosen(NamedTuple):
    """Log-probabilities are the model's own, before temperature, penalties and masks, unless a chooser says so."""

    tokens: Tensor  # [n, T]: new tokens, then NO_TOKEN
    logprobs: Tensor  # [n, T]
    top_tokens: Tensor  # [n, T, top]
    top_logprobs: Tensor


class Proposal(NamedTuple):
    drafts: Tensor  # [n, K]
    source: Distribution | None  # what they were drawn from, unless all sequences are greedy


@dataclass(frozen=True, eq=False)
class Chooser:
    """What n sequences ask for. A sequence gets the same tokens from any chooser that has all that it needs."""

    run: F.Run
    sampling: Sampling | None = None  # None: all are greedy
    adjustments: Adjustments | None = None
    banned: Tensor | None = None  # tokens that no sequence may get
    top: int = 0  # how many of the likeliest tokens to report
    as_sampled: bool = False  # whether a sampled token's log-probability is that of the distribution it was drawn from

    def draft(self, logits: Tensor, position: Tensor, earlier: Proposal) -> Proposal:
        """`earlier` and one more draft, from the MTP head's `logits` [n, 1, V] after `position` [n, 1]."""
        scores = self._scores(logits, earlier.drafts, earlier.drafts.shape[1]).to(logits.dtype)
        token, _ = ops.best_and_normalizer(scores, run=self.run)
        source = None
        if self.sampling is not None:
            source = ops.distribution(scores, self.sampling, run=self.run)
            drawn = ops.sample(self.sampling.keys(position, self.run)[..., DRAFT], source, run=self.run)
            token = torch.where(self.sampling.temperature[:, None] > 0, drawn, token)
            if earlier.source is not None:
                source = Distribution(*(torch.cat(pair, 1) for pair in zip(earlier.source, source, strict=True)))
        return Proposal(torch.cat([earlier.drafts, token], 1), source)

    def choose(self, logits: Tensor, positions: Tensor, proposal: Proposal) -> tuple[Chosen, Tensor]:
        """The tokens after `positions` [n, K + 1], and how many drafts [n] they accept. It overwrites `logits`."""
        step = max(ROWS_AT_ONCE // logits.shape[1], 1)
        if len(logits) <= step:
            return self._choose(logits, positions, proposal)
        parts = []
        for first in range(0, len(logits), step):
            rows = slice(first, first + step)
            source = proposal.source and Distribution(*(field[rows] for field in proposal.source))
            parts.append(self._of(rows)._choose(logits[rows], positions[rows], Proposal(proposal.drafts[rows], source)))
        return F.tree.map(lambda *columns: torch.cat(columns), *parts)

    def count(self, tokens: Tensor) -> None:
        """Note the new `tokens` [n, T] for the penalties."""
        if self.adjustments is not None:
            counts = self.adjustments.counts
            cells = self.adjustments.slots[:, None] * counts.shape[1] + tokens.clamp(min=0)
            counts.view(-1).index_add_(0, cells.flatten(), 2 * (tokens >= 0).int().flatten())

    def _of(self, rows: slice) -> "Chooser":
        return dataclasses.replace(
            self,
            sampling=self.sampling and self.sampling.of(rows),
            adjustments=self.adjustments and self.adjustments.of(rows),
        )

    def _scores(self, logits: Tensor, drafts: Tensor, depth: int) -> Tensor:
        if self.banned is not None:
            # Not every device has index_fill_ for bfloat16.
            logits.index_copy_(-1, self.banned, logits.new_full((*logits.shape[:-1], len(self.banned)), -torch.inf))
        if self.adjustments is None:
            return logits
        # Only the first draft is masked. The later masks are made from the drafts, which must then come out the same.
        adjustments = self.adjustments._replace(masks=None) if depth else self.adjustments
        return ops.adjusted_logits(logits, adjustments, drafts, depth, run=self.run)

    def _choose(self, logits: Tensor, positions: Tensor, proposal: Proposal) -> tuple[Chosen, Tensor]:
        tokens, normalizers = ops.best_and_normalizer(logits, run=self.run)
        top_tokens, top_logprobs = likeliest(logits, normalizers, self.top)
        drafts, scores = proposal.drafts, self._scores(logits, proposal.drafts, 0)
        if self.banned is not None or self.adjustments is not None:
            tokens, _ = ops.best_and_normalizer(scores, run=self.run)
        has_drafts = drafts.shape[1] > 0
        accepted = ops.count_leading(tokens[:, :-1] == drafts) if has_drafts else tokens[:, :0].flatten()
        if self.sampling is not None:
            wanted = ops.distribution(scores, self.sampling, run=self.run)
            keys = self.sampling.keys(positions, self.run)
            samples = self.sampling.temperature > 0
            if proposal.source is None:
                drawn = ops.sample(keys[..., TOKEN], wanted, run=self.run)
            else:
                drawn, kept = ops.reject_drafts(wanted, proposal.source, drafts, keys, self.run)
                accepted = torch.where(samples, kept, accepted)
            tokens = torch.where(samples[:, None], drawn, tokens)
        logprobs = logits.gather(-1, tokens[..., None])[..., 0] - normalizers
        if self.as_sampled and self.sampling is not None:
            below_peak = widen(scores.gather(-1, tokens[..., None]))[..., 0] - wanted.peak
            drawn_with = below_peak / wanted.temperature - wanted.mass.log()
            logprobs = torch.where(samples[:, None] & (logprobs > -torch.inf), drawn_with, logprobs)
        return Chosen(tokens, logprobs, top_tokens, top_logprobs), accepted


def likeliest(logits: Tensor, normalizers: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` best tokens of `logits` [..., V], and their log-probabilities."""
    if not count:
        return logits.new_empty(*logits.shape[:-1], 0, dtype=torch.int64), normalizers.new_empty(*logits.shape[:-1], 0)
    values, tokens = logits.topk(min(count, logits.shape[-1]))
    return tokens, values - normalizers[..., None]


def scored(logits: Tensor, tokens: Tensor, top: int, run: F.Run) -> Chosen:
    """What `Chooser.choose` would report if it chose `tokens` [...]."""
    _, normalizers = ops.best_and_normalizer(logits, run=run)
    logprobs = widen(logits.gather(-1, tokens[..., None]))[..., 0] - normalizers
    return Chosen(tokens, logprobs, *likeliest(logits, normalizers, top))


def flagged(chosen: Chosen) -> Chosen:
    """With NOT_A_NUMBER where the logits had no meaning."""
    return chosen._replace(tokens=torch.where(chosen.logprobs > -torch.inf, chosen.tokens, NOT_A_NUMBER))
