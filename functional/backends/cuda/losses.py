"""The shared vocabulary losses, with a softmax that reads each chunk of logits once, or on Hopper not at all."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..triton import losses
from ..triton.kernels import cross_entropy
from .kernels import head_exponentials


def _score_chunk(x: Tensor, head: Tensor, labels: Tensor, weights: Tensor | None) -> losses.ChunkScores:
    if weights is None or x.dtype == torch.float16:  # which lacks the range for one pass
        return losses.score_chunk(x, head, labels, weights)
    if head_exponentials.fits(x, head):
        scores, totals, d_logits = head_exponentials.score(x, head, labels)
    else:
        scores, totals = cross_entropy.score_in_one_pass(d_logits := x @ head.T, labels)
    return scores, d_logits, (weights / totals)[:, None]


OPERATORS: dict[str, Callable[..., Any]] = {
    "linear_cross_entropy": partial(losses.linear_cross_entropy, score=_score_chunk),
    "linear_logprobs": partial(losses.linear_logprobs, score=_score_chunk),
    "linear_overlap": losses.linear_overlap,
}
