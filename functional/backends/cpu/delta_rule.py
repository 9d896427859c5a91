"""The chunked delta rule for the CPU. Every tensor inside is [chunks * Hv, C, ...].

In a chunk that starts from the state S:

    errors  = v - from_start * k @ S
    updates = (I + beta * strictly_lower(k k^T * decay)) ** -1 @ (beta * errors)
    out     = from_start * q @ S + (q k^T * decay) @ updates
    next S  = from_start[-1] * S + (to_end * k)^T @ updates
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from ...core.autodiff import Grads, Needs, Saved
from ...core.context import Context
from ...core.run import Run
from ...ops.delta_rule import ChunkOrder, bounded, decays, unit_lower_inverse
from . import cpu_kernel


class _Chunks(NamedTuple):
    q: Tensor  # scaled
    k: Tensor
    beta: Tensor
    decay: Tensor
    from_start: Tensor
    to_end: Tensor
    query_scores: Tensor  # q k^T * decay
    key_scores: Tensor  # k k^T * decay
    inverse: Tensor
    states: Tensor  # before each chunk
    errors: Tensor
    updates: Tensor


def _forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Tensor | None, order: ChunkOrder
) -> tuple[tuple[Tensor, Tensor], Saved]:
    (key_heads, key_dim), (heads, value_dim) = k.shape[2:], v.shape[2:]
    q, k = (order.gather(x)[:, :, None].expand(-1, -1, heads // key_heads, -1, -1).flatten(0, 2) for x in (q, k))
    errors, g, beta = (order.gather(x).to(k.dtype).flatten(0, 1) for x in (v, g[..., None], beta[..., None]))
    q = q * key_dim**-0.5
    decay, from_start, to_end = decays(g)
    key_scores = k @ k.mT
    inverse = decay * unit_lower_inverse(beta * key_scores)

    state = order.states(initial, k, heads, value_dim)
    states, updates = k.new_empty(len(k), key_dim, value_dim), torch.empty_like(errors)
    parts = (k * from_start, inverse * beta.mT, (k * to_end).mT, from_start[:, -1:], states, errors, updates)
    for reading, mixing, writing, kept, before, error, update in order.steps(*parts):
        running = state[: len(kept)]
        error.baddbmm_(reading, before.copy_(running), alpha=-1)
        running.mul_(kept).baddbmm_(writing, torch.bmm(mixing, error, out=update))

    query_scores = (q @ k.mT).mul_(decay)
    out = (q @ states).mul_(from_start).baddbmm_(query_scores, updates)
    scores = (query_scores, key_scores.mul_(decay), inverse)
    chunks = _Chunks(q, k, beta, decay, from_start, to_end, *scores, states, errors, updates)
    out = order.scatter(out.unflatten(0, (-1, heads))).detach()  # as a view, it could not be changed in place
    return (out, order.by_document(state)), (order, key_heads, heads, *chunks)


def _backward(saved: Saved, needs: Needs, d_out: Tensor | None, d_final: Tensor | None) -> Grads:
    (order, key_heads, heads), c = saved[:3], _Chunks(*saved[3:])
    d_out = torch.zeros_like(c.updates) if d_out is None else order.gather(d_out).flatten(0, 1)
    d_state = order.states(d_final, c.k, heads, d_out.shape[-1])
    d_after, d_writes = _recur_back(order, c, d_out, d_state)
    dv = d_writes * c.beta

    d_query_scores, d_system = d_out @ c.updates.mT, (d_writes @ c.updates.mT).tril_(-1).neg_()
    d_beta = vecdot(d_writes, c.errors) + vecdot(d_system, c.key_scores)
    d_key_scores = d_system.mul_(c.beta)
    dq, dk = (d_out @ c.states.mT).mul_(c.from_start), (dv @ c.states.mT).mul_(-c.from_start)
    dk_written = (c.updates @ d_after.mT).mul_(c.to_end)

    # The gradients of the logs of `decay` and `from_start`. The chunk's end is the last row of both.
    d_between = (d_query_scores * c.query_scores).addcmul_(d_key_scores, c.key_scores)
    d_between[:, -1] += vecdot(dk_written, c.k)
    d_from_start = vecdot(dq, c.q) + vecdot(dk, c.k)
    d_from_start[:, -1] += c.from_start[:, -1, 0] * vecdot(d_after.flatten(1), c.states.flatten(1))
    # g[t] is in the log of decay[i, j] for j < t <= i. Summing just those terms leaves nothing to cancel.
    earlier = d_between.new_ones(order.size, order.size).triu_(1)
    dg = (d_between @ earlier).add_(d_from_start[..., None]).tril_().sum(1)

    d_query_scores, d_key_scores = d_query_scores.mul_(c.decay), d_key_scores.mul_(c.decay)
    dq.baddbmm_(d_query_scores, c.k).mul_(c.k.shape[-1] ** -0.5)
    dk.add_(dk_written).baddbmm_(d_query_scores.mT, c.q).baddbmm_(d_key_scores + d_key_scores.mT, c.k)
    if heads > key_heads:
        dq, dk = (x.unflatten(0, (-1, heads // key_heads)).sum(1) for x in (dq, dk))
    chunks = sum(order.active)
    by_token = (order.scatter(x.unflatten(0, (chunks, -1))) for x in (dq, dk, dv, dg, d_beta))
    return *by_token, order.by_document(d_state)


def _recur_back(order: ChunkOrder, c: _Chunks, d_out: Tensor, d_state: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the state after each chunk, and of `beta * errors`. `d_state` ends as the initial states'."""
    d_updates, d_after, d_writes = c.query_scores.mT @ d_out, torch.empty_like(c.states), torch.empty_like(d_out)
    factors = (c.k * c.to_end, c.inverse.mT, (c.q * c.from_start).mT, (c.k * (c.beta * c.from_start)).mT)
    steps = order.steps(*factors, c.from_start[:, -1:], d_out, d_updates, d_after, d_writes)
    for writing, unmixing, queries, reading, kept, d_own_out, d_update, after, d_write in reversed(steps):
        running = d_state[: len(kept)]
        torch.bmm(unmixing, d_update.baddbmm_(writing, after.copy_(running)), out=d_write)
        running.mul_(kept).baddbmm_(queries, d_own_out).baddbmm_(reading, d_write, alpha=-1)
    return d_after, d_writes


_rule = cpu_kernel(_forward, _backward)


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
    out, final = _rule(q, k, v, bounded(g), beta, initial_state, ChunkOrder(context, k.shape[-1]))
    return out.to(v.dtype), final
