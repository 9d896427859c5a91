"""The gated delta rule, in chunks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import operator
from ..context import Context
from ..errors import InputError
from ..run import Run
from .chunks import ChunkOrder, bounded, decays, unit_lower_inverse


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
    order, g = ChunkOrder(context, key_dim), bounded(g)
    q, k = (order.gather(x)[:, :, None] for x in (q, k))  # [chunks, Hk, 1, C, Dk]
    v, g, beta = (order.gather(x).to(k.dtype).unflatten(1, (key_heads, -1)) for x in (v, g[..., None], beta[..., None]))
    q = q * key_dim**-0.5

    decay, from_start, to_end = decays(g)
    # Decay only scales the entries of the inverse, so it is applied after the inversion.
    mixing = unit_lower_inverse(beta * (k @ k.mT)) * beta.mT
    parts = ((mixing * decay) @ v, from_start * (mixing @ k), (k * to_end).mT, from_start[..., -1:, :])

    state = order.states(initial_state, k, heads, value_dim)
    states, updates, final = _recur(state, order.steps(*(part.flatten(0, 2) for part in parts)))
    out = (q * from_start) @ states.unflatten(0, v.shape[:3]) + (q @ k.mT * decay) @ updates.view_as(v)
    return order.scatter(out.flatten(1, 2)).to(dtype), order.by_document(final)


def _recur(state: Tensor, steps: Sequence[tuple[Tensor, ...]]) -> tuple[Tensor, Tensor, Tensor]:
    """The sequential part: the state before each chunk, what the chunk's tokens write, and the final states."""
    states, updates, finished = [], [], []
    for write, erase, keys, kept in steps:
        if len(write) < len(state):
            state, done = state.split([len(write), len(state) - len(write)])
            finished.append(done)
        states.append(state)
        updates.append(write - erase.bmm(state))
        state = kept * state + keys.bmm(updates[-1])
    return torch.cat(states), torch.cat(updates), torch.cat([state, *reversed(finished)])
