"""Losses on answers that the model has sampled: policy gradients with group advantages, and distillation."""

import torch
from torch import Tensor

from ... import functional as F
from ...functional.core.numerics import widen
from ...functional.ops.linear import Params
from ...functional.ops.losses import linear_divergence
from ..config import Config
from ..layers.moe import unrouted
from ..transformer import head, hidden
from .documents import Documents, check_kind, shape_of
from .language_model import Supervised, tempered, token_logprobs

# Each loss's usual (low, high): ratios are clipped to [1 - low, 1 + high], and by cispo only to at most `high`.
CLIPS = {"dapo": (0.2, 0.2), "grpo": (0.2, 0.2), "dr_grpo": (0.2, 0.2), "gspo": (3e-4, 4e-4), "cispo": (1.0, 5.0)}
SCALES = ("group", "batch", "none")
_MOST_LOG_RATIO = 20.0  # beyond this, an exponential would soon overflow


def group_advantages(rewards: Tensor, scale: str = "group") -> Tensor:
    """`rewards` [groups, G] less each group's mean, over the standard deviation of the `group` or `batch`, or `none`.

    NaN stands for an answer that has no reward. It is left out of the statistics, and its advantage is 0.
    """
    if scale not in SCALES or not isinstance(rewards, Tensor) or rewards.ndim != 2:
        raise F.InputError(f"group_advantages takes a tensor [groups, G], and a scale among: {', '.join(SCALES)}.")
    rewards = widen(rewards)
    centred = _centred(rewards)
    if scale == "none":
        return centred
    return centred / (spread_of(rewards if scale == "group" else rewards.reshape(1, -1)) + 1e-4)


def _centred(rewards: Tensor) -> Tensor:
    # Measured from the largest, equal rewards are exactly zero. Their mean could be off by a rounding.
    known = ~rewards.isnan()
    below = torch.where(known, rewards - torch.where(known, rewards, -torch.inf).amax(1, keepdim=True), 0)
    return torch.where(known, below - below.sum(1, keepdim=True) / known.sum(1, keepdim=True).clamp(min=1), 0)


def spread_of(rewards: Tensor) -> Tensor:
    """[groups, 1]: the sample standard deviation of the rewards that are not NaN."""
    others = (~rewards.isnan()).sum(1, keepdim=True) - 1
    return (_centred(rewards).square().sum(1, keepdim=True) / others.clamp(min=1)).sqrt()


def policy_loss(
    config: Config,
    params: Params,
    batch: F.Batch,
    advantages: Tensor,
    *,
    kind: str = "dapo",
    temperature: float = 1.0,
    old: Tensor | None = None,
    clip: tuple[float, float] | None = None,
    reference: Tensor | None = None,
    beta: float = 0.0,
    sampled: Tensor | None = None,
    max_correction: float = 2.0,
    max_new_tokens: int | None = None,
    answers: int | None = None,
    run: F.Run = F.Run(),
) -> tuple[Tensor, dict[str, Tensor]]:
    """A clipped policy-gradient loss. Its metrics are means over tokens: `clipped`, `kl` and `sampler_gap`.

    Args:
        config: The model.
        params: Its parameters.
        batch: One prompt and answer a document, with the answers labelled and weighted by token over the step. If it
            has `per_token["routes"]`, tokens go to those experts.
        advantages: [documents].
        kind: dapo, grpo, dr_grpo, gspo or cispo.
        temperature: The one that the answers were sampled with. All log-probabilities here are those after it.
        old: `token_logprobs` [B, T] before the first update on these answers. None: this is that update.
        clip: Ratios are kept within [1 - clip[0], 1 + clip[1]]. cispo only caps them, at clip[1].
        reference: The reference model's `token_logprobs` [B, T], for the KL term.
        beta: The weight of that term.
        sampled: The sampler's log-probabilities [B, T]. Each token is then weighted by `exp(old - sampled)`.
        max_correction: The largest such weight. 0 weights nothing.
        max_new_tokens: For dr_grpo, the limit on an answer's length.
        answers: The answers in the whole step, so that its micro-batches simply add. By default this batch is the step.
        run: The back end, recomputation, dropout's key and the mesh's exchanges.
    """
    check_kind(kind, tuple(CLIPS))
    documents = Documents(batch)
    if not isinstance(advantages, Tensor) or advantages.shape != (len(documents),):
        raise F.InputError(
            f"`advantages` must be a tensor of {len(documents)}, one a document, not {shape_of(advantages)}"
        )
    if clip is not None and not (isinstance(clip, tuple | list) and len(clip) == 2 and min(clip) >= 0):
        raise F.InputError(f"`clip` must be two numbers of at least 0, such as {CLIPS[kind]}, not {clip!r}")
    if not beta >= 0:
        raise F.InputError(f"beta must be at least 0, not {beta}")
    if beta and reference is None:
        raise F.InputError("a KL term needs the `reference` model's log-probabilities")
    if kind == "dr_grpo" and not max_new_tokens:
        raise F.InputError("dr_grpo divides by the limit on an answer's length. Give it as `max_new_tokens`.")
    low, high = clip or CLIPS[kind]

    logprobs = token_logprobs(config, params, batch, run=run, temperature=temperature)
    old = logprobs.detach() if old is None else documents.at_labels(old, "old")
    lengths = documents.sum(documents.labelled).clamp(min=1)
    change, advantage = logprobs - old, documents.spread(advantages.detach())
    ratio = _exp(documents.spread(documents.sum(change) / lengths) if kind == "gspo" else change)
    if kind == "cispo":
        losses, clipped = -ratio.clamp(max=high).detach() * advantage * logprobs, (ratio > high) & (advantage > 0)
    else:
        plain, bounded = ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage
        losses, clipped = -torch.minimum(plain, bounded), bounded < plain
    by_token = {"clipped": clipped}

    if sampled is not None:
        gap = old - documents.at_labels(sampled, "sampled")
        by_token["sampler_gap"] = gap.abs()
        if max_correction:  # by token, since a product over a long answer would erase it
            losses = losses * _exp(gap).clamp(max=max_correction)
    if reference is not None:
        distance = documents.at_labels(reference, "reference") - logprobs
        # Without the ratio, the estimate's value would be right, but not its gradient.
        by_token["kl"] = (_exp(distance) - distance - 1) * _exp(change)
        losses = losses + beta * by_token["kl"]

    count = documents.is_real.sum().clamp(min=1) if answers is None else max(answers, 1)
    if kind in ("grpo", "gspo"):
        loss = (documents.sum(losses * documents.labelled) / lengths).sum() / count
    elif kind == "dr_grpo":
        loss = (losses * documents.labelled).sum() / (count * (max_new_tokens or 1))
    else:
        loss = (losses * batch.weights).sum()
    return loss, {name: (values.detach() * batch.weights).sum() for name, values in by_token.items()}


def _exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_MOST_LOG_RATIO).exp()


def distillation_loss(
    config: Config,
    params: Params,
    batch: F.Batch,
    teacher_config: Config,
    teacher_params: Params,
    *,
    kind: str = "reverse",
    temperature: float = 1.0,
    run: F.Run = F.Run(),
) -> Tensor:
    """The KL divergence over the whole vocabulary at each label, weighted as the batch's labels are.

    Args:
        config: The student.
        params: Its parameters.
        batch: Packed documents. The labels only say which places count.
        teacher_config: A model with the same vocabulary.
        teacher_params: Its parameters, which get no gradient. On a mesh they are whole, on every rank.
        kind: `reverse` is KL(student || teacher), and `forward` is KL(teacher || student).
        temperature: Divides the logits of both.
        run: The back end, recomputation, dropout's key and the mesh's exchanges.
    """
    check_kind(kind, ("reverse", "forward"))
    if teacher_config.vocab_size != config.vocab_size:
        raise F.InputError(
            f"the teacher has a vocabulary of {teacher_config.vocab_size:,}, and the student of {config.vocab_size:,}"
        )
    rows = Supervised(config, batch, run)
    with torch.no_grad():
        taught = rows.pick(hidden(teacher_config, teacher_params, unrouted(batch), run=F.Run(run.backend)), 1)
    state = rows.pick(hidden(config, params, batch, run=run), 1)
    divergences = linear_divergence(
        tempered(state, temperature),
        run.exchange.fetch(head(config, params))["weight"],
        tempered(taught, temperature),
        head(teacher_config, teacher_params)["weight"],
        kind == "reverse",
        run=run,
    )
    return run.exchange.sum_rows((divergences * rows.weights).sum())
