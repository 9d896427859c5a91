"""Vocabulary losses: a chunk of logits from a matmul, a Triton pass that makes it its gradient, and two matmuls."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...core.autodiff import Grads, Kernel, Needs, Saved, on_plain_tensors
from ...core.run import Run
from .kernels import cross_entropy, total_variation
from .kernels.sums import scaled
from .launch import ceil_div

# Each chunk reads the head and adds to its gradient, so small chunks are bound by that traffic.
CHUNK_BYTES = 2 << 30
MOST_ROWS = 32768
ChunkScores = tuple[Tensor, Tensor, Tensor | None]
Scorer = Callable[[Tensor, Tensor, Tensor, Tensor | None], ChunkScores]
_MIXED_MATMUL = hasattr(torch.ops.aten.addmm, "dtype_out")


def _chunks(x: Tensor, head: Tensor, buffers: int = 1) -> Iterator[slice]:
    """Equal runs of rows whose `buffers` sets of logits fit the budget."""
    most = min(MOST_ROWS, max(1, CHUNK_BYTES // (buffers * len(head) * x.element_size())))
    size = 16 * ceil_div(len(x), 16 * ceil_div(len(x), most)) if len(x) else 1  # aligned, or kernels compile twice
    return (slice(start, start + size) for start in range(0, len(x), size))


class _HeadGradients:
    """Collects the gradients of `x` and of the head from each chunk's gradient of logits."""

    def __init__(self, x: Tensor, head: Tensor, needs: Needs) -> None:
        self.x, self.head, self.trains_head = x, head, needs[1]
        self.dx = x.new_empty(x.shape) if needs[0] else None
        self.d_head = torch.zeros_like(head) if needs[1] and not len(x) else None

    def add(self, rows: slice, d_logits: Tensor, row_scale: Tensor | None = None) -> None:
        """`row_scale` [n, 1] multiplies `d_logits`. It is applied to the narrow side of each matmul."""
        if self.dx is not None:
            dx = torch.mm(d_logits, self.head, out=self.dx[rows])
            if row_scale is not None:
                dx.mul_(row_scale)
        if not self.trains_head:
            return
        x = self.x[rows] if row_scale is None else (self.x[rows] * row_scale).to(self.x.dtype)
        if len(x) == len(self.x):
            self.d_head = d_logits.T @ x
        elif not (_MIXED_MATMUL and x.is_cuda and x.element_size() == 2):
            self.d_head = (d_logits.T @ x).float() if self.d_head is None else self.d_head.add_(d_logits.T @ x)
        elif self.d_head is None:
            self.d_head = torch.mm(d_logits.T, x, out_dtype=torch.float32)
        else:
            torch.addmm(self.d_head, d_logits.T, x, out_dtype=torch.float32, out=self.d_head)


def score_chunk(x: Tensor, head: Tensor, labels: Tensor, weights: Tensor | None) -> ChunkScores:
    """The log-probabilities. With `weights`, also the logits' gradient, and any factor [n, 1] that it still lacks."""
    logits = x @ head.T
    return cross_entropy.score(logits, labels, weights), logits, None


def _scored(
    x: Tensor, head: Tensor, labels: Tensor, weights: Tensor | None, needs: Needs, score: Scorer
) -> tuple[Tensor, _HeadGradients]:
    """Each label's log-probability, and the gradients of `-sum(weights * logprobs)` that `needs` asks for."""
    grads, logprobs = _HeadGradients(x, head, needs), [x.new_empty(0, dtype=torch.float32)]
    weights = weights.contiguous() if weights is not None and any(needs[:2]) else None
    for rows in _chunks(x, head):
        own_weights = None if weights is None else weights[rows]
        scores, d_logits, row_scale = score(x[rows], head, labels[rows].contiguous(), own_weights)
        logprobs.append(scores)
        grads.add(rows, d_logits, row_scale)
        del d_logits  # before the next chunk's are made
    return torch.cat(logprobs), grads


def _entropy_forward(
    x: Tensor, head: Tensor, weights: Tensor, labels: Tensor, needs: Needs, score: Scorer
) -> tuple[Tensor, Saved]:
    logprobs, grads = _scored(x, head, labels, weights, needs, score)
    return -(weights * logprobs).sum(), (grads.dx, grads.d_head, logprobs, head.dtype)


def _entropy_backward(saved: Saved, needs: Needs, d_loss: Tensor) -> Grads:
    dx, d_head, logprobs, dtype = saved
    dx, d_head = (None if grad is None else scaled(grad, d_loss, dtype) for grad in (dx, d_head))
    return dx, d_head, -logprobs * d_loss if needs[2] else None


_entropy = Kernel(_entropy_forward, _entropy_backward)


def linear_cross_entropy(
    x: Tensor, head: Tensor, labels: Tensor, weights: Tensor, *, run: Run = Run(), score: Scorer = score_chunk
) -> Tensor:
    def with_needs(x: Tensor, head: Tensor, weights: Tensor, labels: Tensor) -> Tensor:
        needs = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (x, head)]
        return _entropy(x, head, weights, labels, needs, score)

    return on_plain_tensors(with_needs, x, head, weights.expand(labels.shape), labels)


def _logprobs_forward(x: Tensor, head: Tensor, labels: Tensor, score: Scorer) -> tuple[Tensor, Saved]:
    return _scored(x, head, labels, None, (False, False), score)[0], (x, head, labels, score)


def _logprobs_backward(saved: Saved, needs: Needs, d_logprobs: Tensor) -> Grads:
    x, head, labels, score = saved
    grads = _scored(x, head, labels, -d_logprobs, needs, score)[1]
    return grads.dx, grads.d_head


_logprobs = Kernel(_logprobs_forward, _logprobs_backward)


def linear_logprobs(
    x: Tensor, head: Tensor, labels: Tensor, *, run: Run = Run(), score: Scorer = score_chunk
) -> Tensor:
    return _logprobs(x, head, labels, score)


def _overlap_forward(x: Tensor, head: Tensor, teacher: Tensor) -> tuple[Tensor, Saved]:
    parts = [total_variation.forward(x[rows] @ head.T, teacher[rows] @ head.T) for rows in _chunks(x, head, 2)]
    sums = torch.cat([x.new_empty((0, 4), dtype=torch.float32), *parts])
    return sums[:, 0].clone(), (x, head, teacher, sums)


def _overlap_backward(saved: Saved, needs: Needs, d_overlap: Tensor) -> Grads:
    x, head, teacher, sums = saved
    grads, d_overlap = _HeadGradients(x, head, needs), d_overlap.contiguous()
    for rows in _chunks(x, head, 2):
        logits = x[rows] @ head.T
        total_variation.backward(logits, teacher[rows] @ head.T, sums[rows], d_overlap[rows])
        grads.add(rows, logits)
        del logits
    return grads.dx, grads.d_head


_overlap = Kernel(_overlap_forward, _overlap_backward)


def linear_overlap(x: Tensor, teacher: Tensor, head: Tensor, *, run: Run = Run()) -> Tensor:
    return _overlap(x, head, teacher.detach())


OPERATORS: dict[str, Callable[..., Any]] = {
    "linear_cross_entropy": linear_cross_entropy,
    "linear_logprobs": linear_logprobs,
    "linear_overlap": linear_overlap,
}
