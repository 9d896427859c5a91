"""Losses over the whole vocabulary that never hold all logits. Rows are [n, D], and the head is [V, D]."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..core.autodiff import recomputed
from ..core.dispatch import operator
from ..core.numerics import widen
from ..core.run import Run

CHUNK_LOGITS = 1 << 25


def _logits(x: Tensor, head: Tensor) -> Tensor:
    return widen(torch.nn.functional.linear(x, head))


def _in_chunks(per_row: Callable[..., Tensor], run: Run, head: Tensor, *rows: Tensor) -> Tensor:
    size = max(1, CHUNK_LOGITS // len(head))
    if len(rows[0]) <= size:
        return per_row(head, *rows)
    chunks = zip(*(x.split(size) for x in rows), strict=True)
    return torch.cat([recomputed(per_row, run)(head, *chunk) for chunk in chunks])


@operator()
def linear_logprobs(x: Tensor, head: Tensor, labels: Tensor, *, run: Run = Run()) -> Tensor:
    """`log_softmax(x @ head.T)[labels]`: -> [n], in float32."""

    def per_row(head: Tensor, x: Tensor, labels: Tensor) -> Tensor:
        return _logits(x, head).log_softmax(-1).gather(-1, labels[:, None])[:, 0]

    return _in_chunks(per_row, run, head, x, labels)


@operator()
def linear_cross_entropy(x: Tensor, head: Tensor, labels: Tensor, weights: Tensor, *, run: Run = Run()) -> Tensor:
    """`-sum(weights * linear_logprobs)`. Knowing the weights lets a back end find the gradient in the same pass."""
    return -(weights * linear_logprobs(x, head, labels, run=run)).sum()


@operator()
def linear_overlap(x: Tensor, teacher: Tensor, head: Tensor, *, run: Run = Run()) -> Tensor:
    """`sum(min(p, q))` [n] for `q = softmax(x @ head.T)` and the constant `p = softmax(teacher @ head.T)`.

    It is one minus their total variation distance, and the chance that rejection sampling accepts a draft from q.
    """

    def per_row(head: Tensor, x: Tensor, teacher: Tensor) -> Tensor:
        q, p = _logits(x, head).softmax(-1), _logits(teacher, head).softmax(-1).detach()
        return torch.where(q < p, q, p).sum(-1)

    return _in_chunks(per_row, run, head, x, teacher.detach())


def linear_divergence(
    x: Tensor, head: Tensor, teacher: Tensor, teacher_head: Tensor, reverse: bool, *, run: Run = Run()
) -> Tensor:
    """`KL(p || q)` [n] for `q = softmax(x @ head.T)` and a constant p from the teacher's; `KL(q || p)` if `reverse`."""
    teacher_head = teacher_head.detach()

    def per_row(head: Tensor, x: Tensor, teacher: Tensor) -> Tensor:
        log_q, log_p = _logits(x, head).log_softmax(-1), _logits(teacher, teacher_head).log_softmax(-1)
        first, second = (log_q, log_p) if reverse else (log_p, log_q)
        return (first.exp() * (first - second)).sum(-1)

    return _in_chunks(per_row, run, head, x, teacher.detach())
