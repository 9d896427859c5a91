"""Training losses. Every value is weighted over the whole step, so those of its micro-batches and ranks simply add."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ... import functional as F
from ...functional.batches.batch import IGNORE, MAX_LOOKAHEAD, run_lengths
from ...functional.ops.linear import Params, check_ids
from ...functional.ops.losses import linear_overlap
from .. import auxiliary, mtp
from ..config import Config
from ..transformer import backbone, embed_media, head, hidden, norm


@dataclass(frozen=True, kw_only=True)
class LossOptions:
    """The terms that `loss` adds to the next-token cross-entropy."""

    mtp_depth: int | None = None  # None: one depth for each head in the parameters
    mtp_loss: str = "ce"  # or "tv", the end-to-end total variation against the main head
    mtp_weight: float = 0.1
    mtp_normed_input: bool = True  # False feeds the stream before the final norm, which serving engines do not
    mtp_detach_inputs: bool = False
    mtp_detach_head: bool = False
    balance_weight: float | None = None  # None: the config's
    balance_pooled: bool = False  # over all ranks of a micro-batch, instead of row by row
    router_z_weight: float = 0.0

    def __post_init__(self) -> None:
        if self.mtp_loss not in ("ce", "tv"):
            raise F.InputError(f"the MTP loss {self.mtp_loss!r} is unknown. Choose ce or tv.")
        if self.mtp_depth is not None and not 0 <= self.mtp_depth <= MAX_LOOKAHEAD:
            raise F.InputError(f"the MTP depth must be between 0 and {MAX_LOOKAHEAD}, not {self.mtp_depth}")


class Supervised:
    """The labels that this rank scores, and the rows that predict them."""

    def __init__(self, config: Config, batch: F.Batch, run: F.Run) -> None:
        check_ids(batch.labels, config.vocab_size, "label")
        self.batch, self.run = batch, run
        self.index = run.exchange.own_rows(batch.targets.index)
        self.labels = self.pick(batch.labels).clamp(min=0)
        self.weights = self.pick(batch.weights)

    def pick(self, values: Tensor, back: int = 0) -> Tensor:
        """The rows of `values` [B, T, ...] that lie `back` tokens before each label."""
        return values.flatten(0, 1).index_select(0, (self.index - back).clamp(min=0) if back else self.index)

    def reweighted(self, counts: Tensor, mass: Tensor) -> Tensor:
        """The weights where `counts` [B, T] holds, scaled to sum to 1 over the step, in which they weigh `mass`."""
        return self.weights * self.pick(counts) / mass.clamp(min=1e-30)

    def cross_entropy(self, state: Tensor, weight: Tensor, weights: Tensor, back: int) -> Tensor:
        share = F.linear_cross_entropy(self.pick(state, back), weight, self.labels, weights, run=self.run)
        return self.run.exchange.sum_rows(share)


def loss(
    config: Config,
    params: Params,
    batch: F.Batch,
    *,
    options: LossOptions = LossOptions(),
    run: F.Run = F.Run(),
    embeddings: Tensor | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The training loss and its parts. `metrics["ce"]` is the mean next-token cross-entropy.

    An MTP head adds `mtp`, with `mtp_ce` or `mtp_acceptance` [depth]. Routers add `balance`, `router_z` and
    `expert_load` [routers, E], and a layer that reports values adds `LAYER/NAME` for each.

    Args:
        config: The model.
        params: Its parameters.
        batch: Packed documents with their labels and weights, from `F.pack`.
        options: The weights of the terms besides the cross-entropy.
        run: The back end, recomputation, dropout's key and the mesh's exchanges.
        embeddings: Vectors [B, T, D] to start from, in place of those of the batch's tokens.
    """
    run = run.at(batch.context)
    embeddings = embed_media(config, params, batch, embeddings, run)  # the MTP heads read them too
    (stream,), statistics = backbone(config, params, batch, run, embeddings)
    normed = norm(config, params["norm"], stream, run)
    depth = len(params.get("mtp", ())) if options.mtp_depth is None else options.mtp_depth
    start = normed if options.mtp_normed_input else stream
    drafts, draft_statistics = mtp.states(
        config, params, batch, start, depth, options.mtp_detach_inputs, run, embeddings
    )

    normed, *drafts = (run.exchange.all_tokens(state, batch.context) for state in (normed, *drafts))
    rows, weight = Supervised(config, batch, run), run.exchange.fetch(head(config, params))["weight"]
    metrics: dict[str, Tensor] = {}
    terms = []
    if drafts:
        draft_weight = weight.detach() if options.mtp_detach_head else weight
        if options.mtp_loss == "tv":
            metrics |= _draft_total_variation(rows, drafts, normed, draft_weight)
        else:
            metrics |= _draft_cross_entropy(rows, drafts, draft_weight)
        terms.append(options.mtp_weight * metrics["mtp"])
    statistics += draft_statistics
    layer_terms, layer_metrics = auxiliary.summarize(config, statistics, batch.targets.step_tokens, options, run)
    ce = rows.cross_entropy(normed, weight, rows.weights, 1)
    return sum([*terms, *layer_terms], ce), {"ce": ce, **metrics, **layer_metrics}


def _draft_cross_entropy(rows: Supervised, drafts: list[Tensor], weight: Tensor) -> dict[str, Tensor]:
    positions, mass = rows.batch.context.positions, rows.batch.targets.ahead_mass
    by_depth = torch.stack([
        rows.cross_entropy(state, weight, rows.reweighted(positions > ahead, mass[ahead]), ahead + 1)
        for ahead, state in enumerate(drafts, 1)
    ])  # fmt: skip
    return {"mtp": by_depth.mean(), "mtp_ce": by_depth}


def _draft_total_variation(
    rows: Supervised, drafts: list[Tensor], teacher: Tensor, weight: Tensor
) -> dict[str, Tensor]:
    """One minus the expected share of accepted drafts. Each label stands for the chain of drafts that ends at it."""
    batch, depth = rows.batch, len(drafts)
    weights = rows.reweighted(run_lengths(batch.weights, batch.context) >= depth, batch.targets.span_mass[depth])
    overlaps = torch.stack([
        linear_overlap(rows.pick(state, depth + 1), rows.pick(teacher, depth + 1 - ahead), weight, run=rows.run)
        for ahead, state in enumerate(drafts, 1)
    ]).clamp(0, 1)  # fmt: skip
    survived, total = torch.ones_like(weights), torch.zeros_like(weights)
    for overlap in overlaps:  # cumprod's backward would read its input on the host
        survived = survived * overlap
        total = total + survived
    sums = rows.run.exchange.sum_rows((torch.cat([1 - total[None] / depth, overlaps]) * weights).sum(1))
    return {"mtp": sums[0], "mtp_acceptance": sums[1:]}


def token_logprobs(
    config: Config,
    params: Params,
    batch: F.Batch,
    *,
    run: F.Run = F.Run(),
    embeddings: Tensor | None = None,
    temperature: float = 1.0,
) -> Tensor:
    """[B, T] in float32: each label's log-probability given the tokens before it, and 0 where it is ignored.

    The logits are divided by `temperature`. The other arguments are those of `loss`.
    """
    rows = Supervised(config, batch, run)
    state = tempered(rows.pick(hidden(config, params, batch, run=run, embeddings=embeddings), 1), temperature)
    share = F.linear_logprobs(state, run.exchange.fetch(head(config, params))["weight"], rows.labels, run=run)
    spread = run.exchange.sum_rows(share.new_zeros(batch.labels.numel()).index_copy(0, rows.index, share))
    return torch.where(batch.labels != IGNORE, spread.view(batch.labels.shape), 0.0)


def tempered(state: Tensor, temperature: float) -> Tensor:
    """Hidden states whose logits are divided by `temperature`."""
    if not temperature > 0:
        raise F.InputError(f"the temperature must be above 0, not {temperature}")
    return state if temperature == 1 else state / temperature
