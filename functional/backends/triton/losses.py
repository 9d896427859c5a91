"""Vocabulary losses: a chunk of logits from a matmul, a Triton pass that makes it its gradient, and two matmuls."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.autodiff import Grads, Kernel, Needs, Saved, on_plain_tensors
from ...core.run import Run
from .kernels import cross_entropy, total_variation
from .kernels.sums import scaled
from .launch import ceil_div
from .matmuls import TORCH, Matmuls, Weight

# Each chunk reads the head and adds to its gradient, so small chunks are bound by that traffic.
CHUNK_BYTES = 2 << 30
MOST_ROWS = 32768


class ChunkScores(NamedTuple):
    logprobs: Tensor  # [n]
    d_logits: Tensor  # [n, V], where weights were given
    row_scale: Tensor | None  # [n, 1]: a factor that `d_logits` still lacks


@dataclass(frozen=True)
class Scorer:
    """How a chunk of rows is multiplied by the head and scored."""

    matmuls: Matmuls = TORCH

    def logits(self, x: Tensor, head: Tensor) -> Tensor:
        return self.matmuls.forward(x, Weight(head))

    def score(self, x: Tensor, head: Tensor, labels: Tensor, weights: Tensor | None) -> ChunkScores:
        logits = self.logits(x, head)
        return ChunkScores(cross_entropy.score(logits, labels, weights), logits, None)


def _chunks(x: Tensor, head: Tensor, buffers: int = 1) -> Iterator[slice]:
    """Equal runs of rows whose `buffers` sets of logits fit the budget."""
    most = min(MOST_ROWS, max(1, CHUNK_BYTES // (buffers * len(head) * x.element_size())))
    size = 16 * ceil_div(len(x), 16 * ceil_div(len(x), most)) if len(x) else 1  # aligned, or kernels compile twice
    return (slice(start, start + size) for start in range(0, len(x), size))


class _HeadGradients:
    """Collects the gradients of `x` and of the head from each chunk's gradient of logits."""

    def __init__(self, x: Tensor, head: Tensor, needs: Needs, matmuls: Matmuls) -> None:
        self.x, self.head, self.matmuls = x, head, matmuls
        self.needs_dx, self.trains_head = needs[:2]
        self._dx_chunks: list[Tensor] = []
        self.d_head = torch.zeros_like(head) if self.trains_head and not len(x) else None

    @property
    def dx(self) -> Tensor | None:
        if not self.needs_dx:
            return None
        return self._dx_chunks[0] if len(self._dx_chunks) == 1 else torch.cat([self.x[:0], *self._dx_chunks])

    def add(self, rows: slice, d_logits: Tensor, row_scale: Tensor | None = None) -> None:
        """`row_scale` [n, 1] multiplies `d_logits`. It is applied to the narrow side of each matmul."""
        if self.needs_dx:
            dx = self.matmuls.input_grad(d_logits, Weight(self.head)).to(self.x.dtype)
            self._dx_chunks.append(dx if row_scale is None else dx.mul_(row_scale))
        if not self.trains_head:
            return
        x = self.x[rows] if row_scale is None else (self.x[rows] * row_scale).to(self.x.dtype)
        if len(x) == len(self.x):
            self.d_head = self.matmuls.weight_grad(d_logits, x)
        else:
            self.d_head = self.matmuls.summed_weight_grad(d_logits, x, self.d_head)


def _scored(
    x: Tensor, head: Tensor, labels: Tensor, weights: Tensor | None, needs: Needs, scorer: Scorer
) -> tuple[Tensor, _HeadGradients]:
    """Each label's log-probability, and the gradients of `-sum(weights * logprobs)` that `needs` asks for."""
    grads, logprobs = _HeadGradients(x, head, needs, scorer.matmuls), [x.new_empty(0, dtype=torch.float32)]
    weights = weights.contiguous() if weights is not None and any(needs[:2]) else None
    for rows in _chunks(x, head):
        chunk_weights = None if weights is None else weights[rows]
        scores, d_logits, row_scale = scorer.score(x[rows], head, labels[rows].contiguous(), chunk_weights)
        logprobs.append(scores)
        grads.add(rows, d_logits, row_scale)
        del d_logits  # before the next chunk's are made
    return torch.cat(logprobs), grads


def _entropy_forward(
    x: Tensor, head: Tensor, weights: Tensor, labels: Tensor, needs: Needs, scorer: Scorer
) -> tuple[Tensor, Saved]:
    logprobs, grads = _scored(x, head, labels, weights, needs, scorer)
    return -(weights * logprobs).sum(), (grads.dx, grads.d_head, logprobs, head.dtype)


def _entropy_backward(saved: Saved, needs: Needs, d_loss: Tensor) -> Grads:
    dx, d_head, logprobs, dtype = saved
    dx, d_head = (None if grad is None else scaled(grad, d_loss, dtype) for grad in (dx, d_head))
    return dx, d_head, -logprobs * d_loss if needs[2] else None


_entropy = Kernel(_entropy_forward, _entropy_backward)


def linear_cross_entropy(
    x: Tensor, head: Tensor, labels: Tensor, weights: Tensor, *, run: Run = Run(), scorer: Scorer = Scorer()
) -> Tensor:
    def with_needs(x: Tensor, head: Tensor, weights: Tensor, labels: Tensor) -> Tensor:
        needs = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (x, head)]
        return _entropy(x, head, weights, labels, needs, scorer)

    return on_plain_tensors(with_needs, x, head, weights.expand(labels.shape), labels)


def _logprobs_forward(x: Tensor, head: Tensor, labels: Tensor, scorer: Scorer) -> tuple[Tensor, Saved]:
    return _scored(x, head, labels, None, (False, False), scorer)[0], (x, head, labels, scorer)


def _logprobs_backward(saved: Saved, needs: Needs, d_logprobs: Tensor) -> Grads:
    x, head, labels, scorer = saved
    grads = _scored(x, head, labels, -d_logprobs, needs, scorer)[1]
    return grads.dx, grads.d_head


_logprobs = Kernel(_logprobs_forward, _logprobs_backward)


def linear_logprobs(x: Tensor, head: Tensor, labels: Tensor, *, run: Run = Run(), scorer: Scorer = Scorer()) -> Tensor:
    return _logprobs(x, head, labels, scorer)


def _overlap_forward(x: Tensor, head: Tensor, teacher: Tensor, scorer: Scorer) -> tuple[Tensor, Saved]:
    parts = [
        total_variation.forward(scorer.logits(x[rows], head), scorer.logits(teacher[rows], head))
        for rows in _chunks(x, head, 2)
    ]
    sums = torch.cat([x.new_empty((0, 4), dtype=torch.float32), *parts])
    return sums[:, 0].clone(), (x, head, teacher, sums, scorer)


def _overlap_backward(saved: Saved, needs: Needs, d_overlap: Tensor) -> Grads:
    x, head, teacher, sums, scorer = saved
    grads, d_overlap = _HeadGradients(x, head, needs, scorer.matmuls), d_overlap.contiguous()
    for rows in _chunks(x, head, 2):
        logits = scorer.logits(x[rows], head)
        total_variation.backward(logits, scorer.logits(teacher[rows], head), sums[rows], d_overlap[rows])
        grads.add(rows, logits)
        del logits
    return grads.dx, grads.d_head


_overlap = Kernel(_overlap_forward, _overlap_backward)


def linear_overlap(x: Tensor, teacher: Tensor, head: Tensor, *, run: Run = Run(), scorer: Scorer = Scorer()) -> Tensor:
    return _overlap(x, head, teacher.detach(), scorer)


OPERATORS: dict[str, Callable[..., Any]] = {
    "linear_cross_entropy": linear_cross_entropy,
    "linear_logprobs": linear_logprobs,
    "linear_overlap": linear_overlap,
}
