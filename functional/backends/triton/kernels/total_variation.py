"""The total-variation loss's pass over a student's and a teacher's logits: `sum(min(p, q))`, and its gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from ..tiling import wide
from .cross_entropy import WIDEST_BLOCK, log_normalizer, row_tiles


@triton.jit
def _probabilities(Row, cols, normalizer, V: tl.constexpr):
    return tl.exp(tl.load(Row + cols, mask=cols < V, other=-float("inf")).to(tl.float32) - normalizer)


@triton.jit
def overlap_forward(Student, Teacher, Sums, V: tl.constexpr, BLOCK: tl.constexpr):
    row = wide(tl.program_id(0))
    student, teacher = log_normalizer(Student + row * V, V, BLOCK), log_normalizer(Teacher + row * V, V, BLOCK)
    overlap, below = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, V, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        q, p = _probabilities(Student + row * V, cols, student, V), _probabilities(Teacher + row * V, cols, teacher, V)
        overlap += tl.where(q < p, q, p)
        below += tl.where(q < p, q, 0.0)
    tl.store(Sums + row * 4, tl.sum(overlap, 0))
    tl.store(Sums + row * 4 + 1, tl.sum(below, 0))
    tl.store(Sums + row * 4 + 2, student)
    tl.store(Sums + row * 4 + 3, teacher)


@triton.jit
def overlap_backward(Student, Teacher, Sums, Weights, V: tl.constexpr, BLOCK: tl.constexpr):
    row = wide(tl.program_id(0))
    below, student, teacher = tl.load(Sums + row * 4 + 1), tl.load(Sums + row * 4 + 2), tl.load(Sums + row * 4 + 3)
    weight = tl.load(Weights + row).to(tl.float32)
    for start in range(0, V, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        q, p = _probabilities(Student + row * V, cols, student, V), _probabilities(Teacher + row * V, cols, teacher, V)
        gradient = weight * q * (tl.where(q < p, 1.0, 0.0) - below)
        tl.store(Student + row * V + cols, gradient.to(Student.dtype.element_ty), mask=cols < V)


def forward(student: Tensor, teacher: Tensor) -> Tensor:
    """[n, 4] from logits [n, V]: the overlap, the student's mass below the teacher, and both log normalisers."""
    sums = student.new_empty((len(student), 4), dtype=torch.float32)
    launch(overlap_forward, (len(student),), student, teacher, sums, **row_tiles(student.shape[1], WIDEST_BLOCK // 2))
    return sums


def backward(student: Tensor, teacher: Tensor, sums: Tensor, weights: Tensor) -> None:
    """Overwrite the student's logits with the gradient of `sum(weights * overlap)`."""
    tiles = row_tiles(student.shape[1], WIDEST_BLOCK // 2)
    launch(overlap_backward, (len(student),), student, teacher, sums, weights, **tiles)
