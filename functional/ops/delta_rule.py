"""The gated delta rule, in chunks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends import operator
from ..context import CHUNK, Context
from ..errors import InputError
from ..numerics import widen
from ..run import Run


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
    order = _ChunkOrder(context)
    group, dtype = v.shape[2] // q.shape[2], v.dtype
    q, k = (order.gather(x).repeat_interleave(group, 1) for x in (q, k))  # [chunks, Hv, C, Dk]
    v, g, beta = (order.gather(x).to(q.dtype) for x in (v, g[..., None], beta[..., None]))
    q = q * q.shape[-1] ** -0.5

    # decay[i, j] = exp(g[j + 1] + ... + g[i]), summed directly: a difference of running sums would cancel.
    decay = g.expand(*g.shape[:-1], order.size).tril(-1).cumsum(-2).exp().tril()
    from_start, to_end = g.cumsum(-2).exp(), decay[..., -1:, :].mT
    mixing = (beta * k) @ k.mT * decay
    identity = torch.eye(order.size, dtype=q.dtype, device=q.device)
    inverse = torch.linalg.solve_triangular(mixing.tril(-1), identity, upper=False, unitriangular=True)
    written, erased = inverse @ (beta * v), inverse @ (beta * from_start * k)

    state = v.new_zeros(len(order.ranks), v.shape[1], k.shape[-1], v.shape[-1])
    if initial_state is not None:
        state = state.index_copy(0, order.ranks[context.document_index], initial_state.to(state.dtype))
    outputs, finished = [], []
    parts = (written, erased, q * from_start, q @ k.mT * decay, k * to_end, from_start[..., -1:, :])
    for write, erase, read, within, keys, kept in zip(*(part.split(order.active) for part in parts), strict=True):
        if len(write) < len(state):
            state, done = state.split([len(write), len(state) - len(write)])
            finished.append(done)
        update = write - erase @ state
        outputs.append(read @ state + within @ update)
        state = kept * state + keys.mT @ update
    final = torch.cat([state, *reversed(finished)])[order.ranks[context.document_index]]
    return order.scatter(torch.cat(outputs)).to(dtype), final


class _ChunkOrder:
    """All segments' first chunks, then their second ones, and so on, longest segment first.

    Each step of the recurrence is then one batched matmul over the segments that are still running.
    """

    def __init__(self, context: Context) -> None:
        starts, lengths = np.asarray(context.boundaries[:-1]), np.asarray(context.lengths)
        size, tokens = min(CHUNK, int(lengths.max())), context.rows * context.length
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
