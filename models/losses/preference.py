"""Losses on pairs of a chosen and a rejected answer: DPO, IPO, SimPO and ORPO."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ... import functional as F
from ...functional.ops.linear import Params
from ..config import Config
from .documents import Documents, check_kind
from .language_model import token_logprobs

KINDS = ("dpo", "ipo", "simpo", "orpo")
WITH_REFERENCE = ("dpo", "ipo")


def preference_loss(
    config: Config,
    params: Params,
    batch: F.Batch,
    reference: Tensor | None = None,
    *,
    kind: str = "dpo",
    beta: float = 0.1,
    margin: float = 0.5,
    sft_weight: float = 0.0,
    is_answer: Tensor | None = None,
    pairs: int | None = None,
    chosen_tokens: int | None = None,
    run: F.Run = F.Run(),
) -> tuple[Tensor, dict[str, Tensor]]:
    """The mean loss over pairs, with `margin`, `accuracy`, `chosen_reward`, `rejected_reward` and `sft`.

    Args:
        config: The model.
        params: Its parameters.
        batch: Documents 2i and 2i + 1 are a prompt with its chosen and its rejected answer. The answers are labelled.
        reference: For dpo and ipo, the reference model's `token_logprobs` [B, T].
        kind: dpo, ipo, simpo or orpo.
        beta: The scale of the rewards. For orpo, the weight of the odds ratio.
        margin: The gap between rewards that simpo aims for.
        sft_weight: The weight of the cross-entropy of the chosen documents' labels. The published ORPO has 1.
        is_answer: [B, T], if there are other labels too. Those count only in that cross-entropy.
        pairs: The pairs in the whole step, so that its micro-batches simply add. By default this batch is the step.
        chosen_tokens: Likewise, the labels of the step's chosen documents.
        run: The back end, recomputation, dropout's key and the mesh's exchanges.
    """
    check_kind(kind, KINDS)
    documents = Documents(batch)
    if len(documents) % 2:
        raise F.InputError(f"a batch of pairs needs an even number of documents, and this one has {len(documents)}")
    if (reference is None) == (kind in WITH_REFERENCE):
        raise F.InputError(f"{kind} {'needs a' if reference is None else 'takes no'} `reference`")
    if (pairs is None) != (chosen_tokens is None):
        raise F.InputError("`pairs` and `chosen_tokens` both describe the step. Give both, or neither.")
    if not beta > 0:
        raise F.InputError(f"beta must be above 0, not {beta}")

    logprobs = token_logprobs(config, params, batch, run=run)
    answer = documents.labelled if is_answer is None else documents.at_labels(is_answer, "is_answer") != 0
    gains = logprobs if reference is None else logprobs - documents.at_labels(reference, "reference")
    sums = documents.sum(gains * answer).view(-1, 2)
    means = sums / documents.sum(answer).view(-1, 2).clamp(min=1)

    if kind == "dpo":
        losses = -logsigmoid(beta * _gap(sums))
    elif kind == "ipo":
        losses = (_gap(means) - 1 / (2 * beta)).square()
    elif kind == "simpo":
        losses = -logsigmoid(beta * _gap(means) - margin)
    else:  # an answer that is certain would have infinite odds
        losses = -beta * logsigmoid(_gap(means - (-means.clamp(max=-1e-7).expm1()).log()))

    is_pair = documents.is_real[::2]
    if pairs is None or chosen_tokens is None:
        count, labels = (x.sum().clamp(min=1) for x in (is_pair, documents.sum(documents.labelled)[::2]))
    else:
        count, labels = (losses.new_full((), max(x, 1)) for x in (pairs, chosen_tokens))
    sft = -documents.sum(logprobs)[::2].sum() / labels
    rewards = beta * (sums if kind in WITH_REFERENCE else means).detach()
    by_pair = {
        "margin": _gap(rewards),
        "accuracy": (_gap(rewards) > 0).to(torch.float32),
        "chosen_reward": rewards[:, 0],
        "rejected_reward": rewards[:, 1],
    }
    metrics = {name: values.sum() / count for name, values in by_pair.items()}
    return (losses * is_pair).sum() / count + sft_weight * sft, metrics | {"sft": sft.detach()}


def _gap(sides: Tensor) -> Tensor:
    return sides[:, 0] - sides[:, 1]
