"""Lettered questions: scores for the candidate answers alone, and their soft cross-entropy."""

from dataclasses import replace

import torch
from torch import Tensor

from ... import functional as F
from ...functional.core.context import real_documents
from ...functional.core.numerics import widen
from ...functional.ops.linear import Params
from ..config import Config
from ..transformer import head, hidden

UNUSED = -1.0  # the target of a letter that is no option. 0 is an option, and stays in the softmax


def candidate_logits(
    config: Config, params: Params, batch: F.Batch, letters: Tensor, *, run: F.Run = F.Run()
) -> Tensor:
    """[documents, L] in float32: the score of each token of `letters` [L] as the one that follows each document.

    A model with `config.bidirectional_prompt` attends both ways over each document, as it was trained to.
    """
    if config.bidirectional_prompt:
        batch = replace(batch, context=replace(batch.context, bidirectional=True))
    context = batch.context
    last = context.cu_seqlens[context.document_index + 1].long() - 1
    scored_here = run.exchange.own_rows(torch.arange(len(last), device=last.device))
    states = widen(hidden(config, params, batch, run=run).flatten(0, 1).index_select(0, last[scored_here]))
    rows = widen(run.exchange.fetch(head(config, params))["weight"].index_select(0, letters))
    scores = (states[:, None] * rows).sum(-1)  # a matmul could run in TF32 or HF32
    return run.exchange.sum_rows(scores.new_zeros(len(last), len(letters)).index_copy(0, scored_here, scores))


def candidate_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """`-sum(targets * log_softmax(logits))` over each question's options: [n, L] -> [n]. Other targets are -1."""
    unused = targets < 0
    log_probabilities = widen(logits).masked_fill(unused, -torch.inf).log_softmax(-1)
    return -(targets * log_probabilities.masked_fill(unused, 0.0)).sum(-1)


def candidate_loss(
    config: Config,
    params: Params,
    batch: F.Batch,
    letters: Tensor,
    targets: Tensor,
    weights: Tensor | None = None,
    *,
    run: F.Run = F.Run(),
) -> tuple[Tensor, dict[str, Tensor]]:
    """The soft cross-entropy of one question a document, against `targets` [documents, L].

    `weights` [documents] are the questions' shares of the step, so that its micro-batches and ranks simply add; by
    default this batch is the step. `soft_target_mode_agreement` is how often the target's favourite is the answer.
    """
    logits = candidate_logits(config, params, batch, letters, run=run)
    if (shares := weights) is None:
        is_real = real_documents(batch.context).to(logits.dtype)
        shares = is_real / is_real.sum().clamp(min=1)
    ce = (shares * candidate_cross_entropy(logits, targets)).sum()
    agrees = logits.masked_fill(targets < 0, -torch.inf).argmax(-1) == targets.argmax(-1)
    return ce, {"ce": ce, "soft_target_mode_agreement": (shares * agrees).sum()}
