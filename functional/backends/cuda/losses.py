"""The shared vocabulary losses, with a softmax that reads each chunk of logits once, or on Hopper not at all."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core.dispatch import note_unfused
from ...core.run import Run
from ..triton import losses
from ..triton.kernels import cross_entropy
from . import matmuls
from .kernels import head_exponentials


class _OnePass(losses.Scorer):
    def score(self, x: Tensor, head: Tensor, labels: Tensor, weights: Tensor | None) -> losses.ChunkScores:
        if weights is None or x.dtype == torch.float16:  # which lacks the range for one pass
            return super().score(x, head, labels, weights)
        if head_exponentials.fits(x, head):
            scores, totals, d_logits = head_exponentials.score(x, head, labels)
        else:
            note_unfused("the LM head's softmax", head_exponentials.NEEDS)
            d_logits = self.logits(x, head)
            scores, totals = cross_entropy.score_in_one_pass(d_logits, labels)
        return losses.ChunkScores(scores, d_logits, (weights / totals)[:, None])


def _in_one_pass(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *args, run=Run(), **kwargs: loss(*args, scorer=_OnePass(matmuls.chosen_by(run.precise())), **kwargs)


OPERATORS: dict[str, Callable[..., Any]] = {name: _in_one_pass(loss) for name, loss in losses.OPERATORS.items()}
