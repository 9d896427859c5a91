"""The gated delta rule, in chunks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends import operator
from ..context import CHUNK, Context
from ..errors import InputError
from ..numerics import widen
from ..run import Run

SHORTEST_CHUNK = 16


def _check(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, context: Context, initial_state: Any = None, **_: Any
) -> None:
    if q.ndim != 4 or v.ndim != 4 or q.shape != k.shape or v.shape[:2] != q.shape[:2] or v.shape[2] % q.shape[2]:
        raise InputError(
            "gated_delta_rule needs q and k as [B, T, Hk, Dk] and v as [B, T, Hv, Dv], with Hv a multiple of Hk; "
            f"got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    if g.shape != v.shape[:3] or beta.shape != g.shape:
        raise InputError(f"g and beta must be {tuple(v.shape[:3])}; got {tuple(g.shape)} and {tuple(beta.shape)}")
    expected = (len(context.documents), v.shape[2], q.shape[3], v.shape[3])
    if initial_state is not None and initial_state.shape != expected:
        raise InputError(
            f"initial_state must be [documents, Hv, Dk, Dv] = {expected}; got {tuple(initial_state.shape)}"
        )


@operator(_check)
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    context: Context,
    initial_state: Tensor | None = None,
    *,
    run: Run = Run(),
) -> tuple[Tensor, Tensor]:
    """For each document and value head, token by token:

        S = exp(g) * S;  S = S + outer(k, beta * (v - k @ S));  out = q @ S / sqrt(Dk)

    `q` and `k` [B, T, Hk, Dk] are already normalised; `v` is [B, T, Hv, Dv]; the log decay `g` and `beta` are
    [B, T, Hv]. Returns `out` [B, T, Hv, Dv] and the final states [documents, Hv, Dk, Dv] in float32.
    """
    (key_heads, key_dim), (heads, value_dim), dtype = k.shape[2:], v.shape[2:], v.dtype
    # Work inside a chunk grows with its size squared, so narrow heads are quicker in short chunks.
    order = _ChunkOrder(context, min(max(key_dim // 2, SHORTEST_CHUNK), CHUNK))
    q, k = (order.gather(x)[:, :, None] for x in (q, k))  # [chunks, Hk, 1, C, Dk]
    v, g, beta = (order.gather(x).to(k.dtype).unflatten(1, (key_heads, -1)) for x in (v, g[..., None], beta[..., None]))
    q = q * key_dim**-0.5

    # decay[i, j] = exp(g[j + 1] + ... + g[i]), summed directly: a difference of running sums would cancel.
    identity = torch.eye(order.size, dtype=k.dtype, device=k.device)
    causal = identity.cumsum(0)
    decay = _exp((g * (causal - identity)).cumsum(-2)) * causal
    from_start, to_end = _exp(g.cumsum(-2)), decay[..., -1:, :].mT
    # Decay only scales the entries of (I + strictly_lower(beta k k^T))^-1, so it is applied after the inversion.
    mixing = torch.linalg.solve_triangular(beta * (k @ k.mT), identity, upper=False, unitriangular=True) * beta.mT
    parts = ((mixing * decay) @ v, from_start * (mixing @ k), (k * to_end).mT, from_start[..., -1:, :])

    places = order.ranks[context.document_index]
    state = v.new_zeros(len(order.ranks), heads, key_dim, value_dim)
    if initial_state is not None:
        state = state.index_copy(0, places, initial_state.to(state.dtype))
    steps = (part.flatten(0, 2).split([count * heads for count in order.active]) for part in parts)
    states, updates, final = _recur(state.flatten(0, 1), *steps)
    out = (q * from_start) @ states.unflatten(0, v.shape[:3]) + (q @ k.mT * decay) @ updates.view_as(v)
    return order.scatter(out.flatten(1, 2)).to(dtype), final.view_as(state)[places]


def _recur(state: Tensor, *steps: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The sequential part: the state before each chunk, what the chunk's tokens write, and the final states."""
    states, updates, finished = [], [], []
    for write, erase, keys, kept in zip(*steps, strict=True):
        if len(write) < len(state):
            state, done = state.split([len(write), len(state) - len(write)])
            finished.append(done)
        states.append(state)
        updates.append(write - erase.bmm(state))
        state = kept * state + keys.bmm(updates[-1])
    return torch.cat(states), torch.cat(updates), torch.cat([state, *reversed(finished)])


def _exp(x: Tensor) -> Tensor:
    """Never below 1e-19 in float32, so that products stay clear of subnormal numbers, on which CPUs crawl."""
    return x.clamp(min=math.log(torch.finfo(x.dtype).tiny) / 2).exp()


class _ChunkOrder:
    """All segments' first chunks, then their second ones, and so on, longest segment first.

    Each step of the recurrence is then one batched matmul over the segments that are still running.
    """

    def __init__(self, context: Context, size: int) -> None:
        starts, lengths = np.asarray(context.boundaries[:-1]), np.asarray(context.lengths)
        size, tokens = min(size, int(lengths.max())), context.rows * context.length
        by_length = np.argsort(-lengths, kind="stable")
        self.active = [int((lengths > offset).sum()) for offset in range(0, lengths.max(), size)]
        segments = np.concatenate([by_length[:count] for count in self.active])[:, None]
        offsets = np.repeat(np.arange(len(self.active)) * size, self.active)[:, None] + np.arange(size)
        source = np.where(offsets < lengths[segments], starts[segments] + offsets, tokens).reshape(-1)
        device = context.positions.device
        self.shape, self.size = (context.rows, context.length), size
        self.source = torch.as_tensor(source, device=device)
        self.places = torch.as_tensor(np.argsort(source, kind="stable")[:tokens], device=device)
        self.ranks = torch.as_tensor(np.argsort(by_length), device=device)

    def gather(self, x: Tensor) -> Tensor:
        """[B, T, H, D] -> [chunks, H, C, D]. Rows past a segment's end are zeros, which leave the state alone."""
        flat = widen(x).flatten(0, 1)
        if len(self.source) > len(flat):
            flat = torch.cat([flat, torch.zeros_like(flat[:1])])
        return flat.index_select(0, self.source).unflatten(0, (-1, self.size)).transpose(1, 2).contiguous()

    def scatter(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).flatten(0, 1).index_select(0, self.places).unflatten(0, self.shape)
