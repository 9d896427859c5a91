"""The gated delta rule, computed in chunks of packed tokens."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..core.context import CHUNK, Context, document_segments
from ..core.dispatch import operator
from ..core.errors import InputError
from ..core.numerics import widen
from ..core.run import Run

SHORTEST_CHUNK = 16
TOTAL_DECAY = -1e3  # its exponential is zero even in float64


class ChunkOrder:
    """All segments' first chunks, then their second ones, and so on, longest segment first.

    Each step of the recurrence is then one batched matmul over the segments that are still running.
    """

    def __init__(self, context: Context, key_dim: int) -> None:
        lengths, device = context.lengths, context.positions.device
        # Work inside a chunk grows with its size squared, so narrow heads are quicker in short chunks.
        self.size = min(max(key_dim // 2, SHORTEST_CHUNK), CHUNK, max(lengths))
        self.shape = (context.rows, context.length)
        # In plain Python, which `torch.compile` can fold into constants.
        running = longest_first = sorted(range(len(lengths)), key=lambda segment: -lengths[segment])
        bounds = list(accumulate(lengths, initial=0))
        self.segments, self.active, spans = len(lengths), [], []
        for offset in range(0, max(lengths), self.size):
            running = [segment for segment in running if lengths[segment] > offset]
            self.active.append(len(running))
            spans += [(bounds[segment] + offset, bounds[segment + 1]) for segment in running]
        firsts, ends = torch.tensor(spans, device="cpu").split(1, 1)
        tokens, index = context.boundaries[-1], firsts + torch.arange(self.size, device="cpu")
        source = torch.where(index < ends, index, tokens).flatten()
        self.source, self.places = source.to(device), source.argsort(stable=True)[:tokens].to(device)
        rank = {segment: place for place, segment in enumerate(longest_first)}
        self.documents = torch.tensor(
            [rank[segment] for segment in document_segments(context)], dtype=torch.int64, device=device
        )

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
        zeros = k.new_zeros(self.segments, heads, k.shape[-1], value_dim)
        return (zeros if given is None else zeros.index_copy(0, self.documents, given.to(k.dtype))).flatten(0, 1)

    def by_document(self, states: Tensor) -> Tensor:
        """The inverse of `states`: -> [documents, Hv, Dk, Dv]."""
        return states.unflatten(0, (self.segments, -1))[self.documents]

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

    Args:
        q: Queries [B, T, Hk, Dk], already normalised.
        k: Keys [B, T, Hk, Dk], already normalised.
        v: Values [B, T, Hv, Dv], where Hk divides Hv.
        g: Log decays [B, T, Hv].
        beta: Write strengths [B, T, Hv].
        context: Where the documents lie.
        initial_state: Each document's first S, [documents, Hv, Dk, Dv]. By default zeros.
        run: Chooses the back end.

    Returns:
        `out` [B, T, Hv, Dv], and the final states [documents, Hv, Dk, Dv] in float32.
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
