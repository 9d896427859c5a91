"""The chunked gated delta rule, backward. For CUDA; the names are those of `delta_rule.py`.

With r = exp(G[-1] - G), and dS' the gradient of the state that leaves a chunk:

    dV = A^T (P^T dO + r * K dS')                                                       `delta_reverse_scan`
    dS = exp(G[-1]) * dS' + Q^T (scale * exp(G) * dO) - K^T (exp(G) * dV)

    M = scale * dO U^T * D          N = -strictly_lower(dV U^T * D)                     `delta_gradients`
    dQ = scale * exp(G) * dO S^T + M K
    dK = M^T Q + (N + N^T) K - exp(G) * dV S^T + r * U dS'^T
    dbeta = sum(dV * U) / beta^2

dg sums, term by term, whatever each token's decay multiplies. The shorter sum(dO * O) - sum(dV * V) cancels badly.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....core.context import Context
from ...triton.launch import launch
from ...triton.tiling import multiprocessors, wide
from .delta_rule import (
    BETA,
    FROM_START,
    TO_END,
    TOTAL,
    C,
    Chunks,
    Tuned,
    boundary_state,
    chunk_decay,
    constants,
    load_scalars,
    scalars,
    scan,
    scan_grid,
    scan_place,
)
from .delta_tiles import as_element_of, by_head, by_row, by_slot, load_rows, load_slot, store_rows, store_slot

REVERSE_SCAN = Tuned(
    hopper={"BV": 64, "STAGES": 3, "num_warps": 4},
    ampere={"BV": 64, "STAGES": 2, "num_warps": 4},
    small={"BV": 64, "STAGES": 2, "num_warps": 4},
)
GRADIENTS = Tuned(
    hopper={"BV": 128, "STAGES": 1, "num_warps": 4},
    ampere={"BV": 32, "STAGES": 2, "num_warps": 4},
    small={"BV": 32, "STAGES": 2, "num_warps": 4},
)


@triton.jit
def delta_reverse_scan(
    Scalars, Rows, Q, K, A, P, DOut, DValue, DStates, DFinal, DInitial, Bounds, FirstChunks, scale,
    INITIAL: tl.constexpr, FINAL: tl.constexpr, BV: tl.constexpr, STAGES: tl.constexpr,
    HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    segment, head, column, first, length, first_chunk = scan_place(Bounds, FirstChunks, HV, DV, BV)
    d_state, count, key_head = tl.zeros((BV, BK), tl.float32), tl.cdiv(length, C), head // (HV // HK)
    if FINAL:
        at, live = boundary_state(DFinal, segment * HV + head, column, DK, DV, BK, BV)
        d_state = tl.load(at, mask=live, other=0.0)
    identity = as_element_of(K, tl.where(tl.arange(0, C)[:, None] == tl.arange(0, C)[None, :], 1.0, 0.0))
    for step in tl.range(count, num_stages=STAGES):
        row, slot = (count - 1 - step) * C, (first_chunk + count - 1 - step) * HV + head
        q, k = load_rows(Q, first, length, key_head, row, 0), load_rows(K, first, length, key_head, row, 0)
        d_out = tl.trans(load_rows(DOut, first, length, head, row, column))
        from_start, to_end = load_scalars(Rows, slot, FROM_START), load_scalars(Rows, slot, TO_END)
        kept = chunk_decay(Scalars, slot)
        rounded = d_state.to(k.dtype)
        store_slot(DStates, slot, column, rounded)
        d_update = tl.dot(rounded, tl.trans(k), input_precision=PRECISION) * to_end
        d_update = tl.dot(d_out, load_slot(P, slot), d_update, input_precision=PRECISION)
        d_value = tl.dot(d_update.to(k.dtype), load_slot(A, slot), input_precision=PRECISION)
        # A product with the identity is the cheapest way to bring a transposed tile into registers.
        d_read = tl.dot(d_out, identity, input_precision=PRECISION) * (from_start * scale)
        d_state = tl.dot(d_read.to(k.dtype), q, d_state * kept, input_precision=PRECISION)
        d_state = tl.dot((d_value * -from_start).to(k.dtype), k, d_state, input_precision=PRECISION)
        store_rows(DValue, first, length, head, row, column, tl.trans(d_value.to(k.dtype)))
    if INITIAL:
        at, live = boundary_state(DInitial, segment * HV + head, column, DK, DV, BK, BV)
        tl.store(at, d_state, mask=live)


@triton.jit
def _diagonal(square):
    return tl.sum(tl.where(tl.arange(0, C)[:, None] == tl.arange(0, C)[None, :], square, 0.0), 1)


@triton.jit
def _row_products(result, loaded, PRECISION: tl.constexpr):
    """`sum(result * loaded, 1)` on the tensor cores, which spares moving either tile between threads."""
    return _diagonal(tl.dot(result.to(loaded.dtype), tl.trans(loaded), input_precision=PRECISION))


@triton.jit
def delta_gradients(
    Scalars, Q, K, DOut, Update, DValue, States, DStates, DQK, DG, DBeta, ChunkBounds, scale,
    BV: tl.constexpr, STAGES: tl.constexpr,
    HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One chunk of one value head, in three passes over its value channels so that the sums fit the registers."""
    slot, t = tl.program_id(0), tl.arange(0, C)
    chunk, head, i, j = slot // HV, slot % HV, t[:, None], t[None, :]
    start = tl.load(ChunkBounds + chunk)
    size = tl.load(ChunkBounds + chunk + 1) - start
    if size == 0:
        return
    beta, total = tl.load(scalars(Scalars, slot, BETA)), tl.load(scalars(Scalars, slot, TOTAL))
    from_start, to_end = tl.load(scalars(Scalars, slot, FROM_START)), tl.load(scalars(Scalars, slot, TO_END))
    q, k = load_rows(Q, start, size, head // (HV // HK), 0, 0), load_rows(K, start, size, head // (HV // HK), 0, 0)

    # The queries.
    dq, m_lower = tl.zeros((C, BK), tl.float32), tl.zeros((C, C), tl.float32)
    for column in tl.range(0, DV, BV, num_stages=STAGES):
        update, d_out = load_rows(Update, start, size, head, 0, column), load_rows(DOut, start, size, head, 0, column)
        dq = tl.dot(d_out, load_slot(States, slot, column), dq, input_precision=PRECISION)
        m_lower = tl.dot(d_out, tl.trans(update), m_lower, input_precision=PRECISION)
    decay = tl.exp(tl.where(i > j, total[:, None] - total[None, :], total[None, :] - total[:, None]))  # D + D^T
    dq, m_lower = dq * (from_start * scale)[:, None], tl.where(i >= j, m_lower * decay * scale, 0.0)
    decayed = tl.where(i > j, m_lower * tl.dot(q, tl.trans(k), input_precision=PRECISION), 0.0)
    d_total = tl.sum(decayed, 1) - tl.sum(decayed, 0)
    d_total += _row_products(dq, q, PRECISION)
    dq = tl.dot(m_lower.to(k.dtype), k, dq, input_precision=PRECISION)
    store_rows(DQK, start, size, head, 0, 0, dq.to(k.dtype))

    # The keys within the chunk. M^T and N^T are built directly, not transposed.
    m_upper, n_lower = tl.zeros((C, C), tl.float32), tl.zeros((C, C), tl.float32)
    n_upper = tl.zeros((C, C), tl.float32)
    for column in tl.range(0, DV, BV, num_stages=STAGES):
        update, d_out = load_rows(Update, start, size, head, 0, column), load_rows(DOut, start, size, head, 0, column)
        d_value = load_rows(DValue, start, size, head, 0, column)
        m_upper = tl.dot(update, tl.trans(d_out), m_upper, input_precision=PRECISION)
        n_lower = tl.dot(d_value, tl.trans(update), n_lower, input_precision=PRECISION)
        n_upper = tl.dot(update, tl.trans(d_value), n_upper, input_precision=PRECISION)
    tl.store(DBeta + (wide(start) + t) * HV + head, _diagonal(n_lower) / beta / beta, mask=t < size)
    m = tl.where(i <= j, m_upper * decay * scale, 0.0).to(k.dtype)
    n = tl.where(i == j, 0.0, -tl.where(i > j, n_lower, n_upper) * decay)
    d_total += tl.sum(tl.where(i > j, n, -n) * tl.dot(k, tl.trans(k), input_precision=PRECISION), 1)
    n = n.to(k.dtype)

    # What the keys read from the entering state, and write to the leaving one.
    reading, writing = tl.zeros((C, BK), tl.float32), tl.zeros((C, BK), tl.float32)
    carried = tl.zeros((BV,), tl.float32)
    for column in tl.range(0, DV, BV, num_stages=STAGES):
        state, d_state = load_slot(States, slot, column), load_slot(DStates, slot, column)
        reading = tl.dot(load_rows(DValue, start, size, head, 0, column), state, reading, input_precision=PRECISION)
        writing = tl.dot(load_rows(Update, start, size, head, 0, column), d_state, writing, input_precision=PRECISION)
        carried += tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 1)
    reading, writing = reading * from_start[:, None], writing * to_end[:, None]
    written = tl.where(t < size - 1, _row_products(writing, k, PRECISION), 0.0)  # no decay follows the last write
    d_total -= _row_products(reading, k, PRECISION) + written
    dk = tl.dot(n, k, writing - reading, input_precision=PRECISION)
    store_rows(DQK, start, size, HV + head, 0, 0, tl.dot(m, q, dk, input_precision=PRECISION).to(k.dtype))
    dg = tl.cumsum(d_total, 0, reverse=True) + tl.sum(written) + tl.sum(carried) * chunk_decay(Scalars, slot)
    tl.store(DG + (wide(start) + t) * HV + head, dg, mask=t < size)


class Gradients(NamedTuple):
    qk: Tensor  # [N, 2, Hv, Dk]: for each value head, so that those of one key head are still to be summed
    v: Tensor
    g: Tensor
    beta: Tensor
    initial: Tensor | None


@cache
def _second_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _beside(device: torch.device, programs: int, other: Callable[[], object]) -> Iterator[None]:
    """Run `other` too: at the same time, if two scans of `programs` programs fit the chip, as a long document's do."""
    if device.type != "cuda" or 2 * programs > multiprocessors(device):
        other()
        yield
        return
    first, second = torch.cuda.current_stream(device), _second_stream(device)
    second.wait_stream(first)
    with torch.cuda.stream(second):
        other()
    yield
    first.wait_stream(second)


def backward(
    q: Tensor, k: Tensor, v: Tensor, chunks: Chunks, context: Context, d_out: Tensor,
    initial: Tensor | None = None, d_final: Tensor | None = None,
) -> Gradients:  # fmt: skip
    """`d_out` is contiguous [N, Hv, Dv]; `initial` and `d_final` are float32 [segments, Hv, Dk, Dv]."""
    (count, heads, value_dim), key_dim = v.shape, k.shape[2]
    states = v.new_empty((*chunks.mixing.shape[:2], value_dim, key_dim))
    update, d_states, d_out = v.new_empty(v.shape), torch.empty_like(states), d_out.view(v.shape)
    grads = Gradients(
        v.new_empty((count, 2, heads, key_dim)),
        torch.empty_like(update),
        chunks.scalars.new_empty((count, heads)),
        chunks.scalars.new_empty((count, heads)),
        None if initial is None else torch.empty_like(initial),
    )
    tiles = constants(REVERSE_SCAN, k, v)
    keys, values = tiles["BK"], tiles["BV"]
    queries_and_keys = by_head(q, keys), by_head(k, keys)
    grid = scan_grid(context, tiles)
    with _beside(v.device, grid[0], lambda: scan(q, k, v, chunks, context, update, initial, states=states)):
        launch(
            delta_reverse_scan, grid,
            chunks.scalars, by_row(chunks.scalars), *queries_and_keys, by_slot(chunks.mixing), by_slot(chunks.scores),
            by_head(d_out, values), by_head(grads.v, values), by_slot(d_states, values, keys), d_final, grads.initial,
            context.cu_seqlens, context.first_chunks, key_dim**-0.5,
            INITIAL=initial is not None, FINAL=d_final is not None, **tiles,
        )  # fmt: skip
    tiles = constants(GRADIENTS, k, v)
    launch(
        delta_gradients, (states.shape[:2].numel(),),
        chunks.scalars, *queries_and_keys, *(by_head(x, tiles["BV"]) for x in (d_out, update, grads.v)),
        *(by_slot(x, tiles["BV"], keys) for x in (states, d_states)), by_head(grads.qk.flatten(1, 2), keys),
        grads.g, grads.beta, context.chunk_bounds, key_dim**-0.5, **tiles,
    )  # fmt: skip
    return grads
