"""Packed tokens cut into the delta rule's chunks, and the decay within each."""

import math

import numpy as np
import torch
from torch import Tensor

from ..context import CHUNK, Context
from ..numerics import widen

SHORTEST_CHUNK = 16
TOTAL_DECAY = -1e3  # its exponential is zero even in float64


class ChunkOrder:
    """All segments' first chunks, then their second ones, and so on, longest segment first.

    Each step of the recurrence is then one batched matmul over the segments that are still running.
    """

    def __init__(self, context: Context, key_dim: int) -> None:
        starts, lengths = np.asarray(context.boundaries[:-1]), np.asarray(context.lengths)
        # Work inside a chunk grows with its size squared, so narrow heads are quicker in short chunks.
        size = min(max(key_dim // 2, SHORTEST_CHUNK), CHUNK, int(lengths.max()))
        tokens, by_length = context.rows * context.length, np.argsort(-lengths, kind="stable")
        self.active = [int((lengths > offset).sum()) for offset in range(0, lengths.max(), size)]
        segments = np.concatenate([by_length[:count] for count in self.active])[:, None]
        offsets = np.repeat(np.arange(len(self.active)) * size, self.active)[:, None] + np.arange(size)
        source = np.where(offsets < lengths[segments], starts[segments] + offsets, tokens).reshape(-1)
        device = context.positions.device
        self.shape, self.size = (context.rows, context.length), size
        self.source = torch.as_tensor(source, device=device)
        self.places = torch.as_tensor(np.argsort(source, kind="stable")[:tokens], device=device)
        self.documents = torch.as_tensor(np.argsort(by_length)[list(context.documents)], device=device)

    def gather(self, x: Tensor) -> Tensor:
        """[B, T, H, D] -> [chunks, H, C, D]. Rows past a segment's end are zeros, which leave the state alone."""
        flat = widen(x).flatten(0, 1)
        if len(self.source) > len(flat):
            flat = torch.cat([flat, torch.zeros_like(flat[:1])])
        return flat.index_select(0, self.source).unflatten(0, (-1, self.size)).transpose(1, 2).contiguous()

    def scatter(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).flatten(0, 1).index_select(0, self.places).unflatten(0, self.shape)

    def states(self, given: Tensor | None, k: Tensor, heads: int, value_dim: int) -> Tensor:
        """Every segment's state [segments * Hv, Dk, Dv], from the documents' `given` ones. The rest are zeros."""
        zeros = k.new_zeros(self.active[0], heads, k.shape[-1], value_dim)
        return (zeros if given is None else zeros.index_copy(0, self.documents, given.to(k.dtype))).flatten(0, 1)

    def by_document(self, states: Tensor) -> Tensor:
        """The inverse of `states`: -> [documents, Hv, Dk, Dv]."""
        return states.unflatten(0, (self.active[0], -1))[self.documents]

    def steps(self, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
        """For each step of the recurrence, its rows of every tensor [chunks * Hv, ...]."""
        heads = len(tensors[0]) // sum(self.active)
        sizes = [count * heads for count in self.active]
        return list(zip(*(tensor.split(sizes) for tensor in tensors), strict=True))


def bounded(g: Tensor) -> Tensor:
    """Log decays that can be masked by a product, and that get no gradient where nothing is left of the state."""
    return g.clamp(min=TOTAL_DECAY)


def decays(g: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For log decays [..., C, 1]: the decay between two tokens [..., C, C], from the chunk's start, and to its end.

    `between[i, j] = exp(g[j + 1] + ... + g[i])` is summed directly: a difference of running sums would cancel.
    """
    causal = torch.ones(g.shape[-2], g.shape[-2], dtype=g.dtype, device=g.device).tril()
    between = _exp((g * causal.tril(-1)).cumsum(-2)) * causal
    return between, _exp(g.cumsum(-2)), between[..., -1:, :].mT


def unit_lower_inverse(x: Tensor) -> Tensor:
    """`(I + strictly_lower(x)) ** -1` for [..., C, C]."""
    identity = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
    return torch.linalg.solve_triangular(x, identity, upper=False, unitriangular=True)


def _exp(x: Tensor) -> Tensor:
    """Never below 1e-19 in float32, so that products stay clear of subnormal numbers, on which CPUs crawl."""
    return x.clamp(min=math.log(torch.finfo(x.dtype).tiny) / 2).exp()
