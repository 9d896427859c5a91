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

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..context import Context
from .delta_rule import (
    BETA,
    FROM_START,
    SCALARS,
    TO_END,
    TOTAL,
    C,
    Chunks,
    fitted,
    load_rows,
    scalars,
    scan,
    scan_grid,
    scan_place,
    sizes,
    square,
    store_rows,
)
from .launch import launch
from .tiling import wide

REVERSE_SCAN = {"BV": 64, "STAGES": 3, "num_warps": 4}
GRADIENTS = {"BV": 32, "STAGES": 3, "num_warps": 4}


@triton.jit
def delta_reverse_scan(
    Q, K, A, P, Scalars, DOut, DFinal, DInitial, DValue, DStates, Bounds, FirstChunks, q_stride, k_stride, scale,
    INITIAL: tl.constexpr, FINAL: tl.constexpr, BV: tl.constexpr, STAGES: tl.constexpr,
    HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    segment, head, values, first, end, first_chunk = scan_place(Bounds, FirstChunks, HV, DV, BV)
    keys, key_head, kind = tl.arange(0, BK), head // (HV // HK) * DK, DValue.dtype.element_ty
    in_state = (values[:, None] < DV) & (keys[None, :] < DK)
    boundary = (segment * HV + head) * (DK * DV) + (values[:, None] + keys[None, :] * DV)
    d_state = tl.load(DFinal + boundary, mask=in_state, other=0.0) if FINAL else tl.zeros((BV, BK), tl.float32)
    count = tl.cdiv(end - first, C)
    for step in tl.range(count, num_stages=STAGES):
        chunk = count - 1 - step
        start, slot = first + chunk * C, (first_chunk + chunk) * HV + head
        q = load_rows(Q + key_head, start, end - start, q_stride, keys, DK)
        k = load_rows(K + key_head, start, end - start, k_stride, keys, DK)
        d_out = tl.trans(load_rows(DOut + head * DV, start, end - start, HV * DV, values, DV))
        from_start = tl.load(scalars(Scalars, slot, FROM_START))[None, :]
        to_end = tl.load(scalars(Scalars, slot, TO_END))[None, :]
        kept = tl.load(Scalars + (slot * SCALARS + FROM_START) * C + (C - 1))
        rounded = d_state.to(kind)
        tl.store(DStates + slot * (DV * DK) + (values[:, None] * DK + keys[None, :]), rounded, mask=in_state)
        d_update = tl.dot(rounded, tl.trans(k), input_precision=PRECISION) * to_end
        d_update = tl.dot(d_out, tl.load(square(P, slot)), d_update, input_precision=PRECISION)
        d_value = tl.dot(d_update.to(kind), tl.load(square(A, slot)), input_precision=PRECISION)
        store_rows(DValue + head * DV, start, end - start, HV * DV, values, DV, tl.trans(d_value.to(kind)))
        d_state = tl.dot((d_out * (from_start * scale)).to(kind), q, d_state * kept, input_precision=PRECISION)
        d_state = tl.dot((d_value * -from_start).to(kind), k, d_state, input_precision=PRECISION)
    if INITIAL:
        tl.store(DInitial + boundary, d_state, mask=in_state)


@triton.jit
def _load_state(States, slot, values, keys, DK: tl.constexpr, DV: tl.constexpr):
    live = (values[:, None] < DV) & (keys[None, :] < DK)
    return tl.load(States + slot * (DV * DK) + (values[:, None] * DK + keys[None, :]), mask=live, other=0.0)


@triton.jit
def delta_gradients(
    Q, K, Scalars, DOut, Update, DValue, States, DStates, DQK, DG, DBeta, ChunkBounds, q_stride, k_stride, scale,
    BV: tl.constexpr, STAGES: tl.constexpr,
    HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One chunk of one value head, in three passes over its value channels so that the sums fit the registers."""
    slot = wide(tl.program_id(0))
    chunk, head = tl.program_id(0) // HV, tl.program_id(0) % HV
    start = tl.load(ChunkBounds + chunk)
    size = tl.load(ChunkBounds + chunk + 1) - start
    t, keys, key_head, kind = tl.arange(0, C), tl.arange(0, BK), head // (HV // HK) * DK, K.dtype.element_ty
    DOut, Update, DValue = DOut + head * DV, Update + head * DV, DValue + head * DV
    from_start, to_end = tl.load(scalars(Scalars, slot, FROM_START)), tl.load(scalars(Scalars, slot, TO_END))
    total = tl.load(scalars(Scalars, slot, TOTAL))

    # What the keys read from the entering state, and write to the leaving one.
    reading, writing = tl.zeros((C, BK), tl.float32), tl.zeros((C, BK), tl.float32)
    carried = tl.zeros((BV,), tl.float32)
    for column in tl.range(0, DV, BV, num_stages=STAGES):
        values = column + tl.arange(0, BV)
        state, d_state = (
            _load_state(States, slot, values, keys, DK, DV),
            _load_state(DStates, slot, values, keys, DK, DV),
        )
        reading = tl.dot(load_rows(DValue, start, size, HV * DV, values, DV), state, reading, input_precision=PRECISION)
        writing = tl.dot(
            load_rows(Update, start, size, HV * DV, values, DV), d_state, writing, input_precision=PRECISION
        )
        carried += tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 1)
    k = load_rows(K + key_head, start, size, k_stride, keys, DK)
    written = tl.where(t < size - 1, tl.sum(k * writing, 1) * to_end, 0.0)  # no decay follows the last write
    d_total = -tl.sum(k * reading, 1) * from_start - written
    d_all = tl.sum(written) + tl.sum(carried) * tl.load(Scalars + (slot * SCALARS + FROM_START) * C + (C - 1))
    dk = writing * to_end[:, None] - reading * from_start[:, None]

    # The keys within the chunk. M^T and N^T are built directly, from one symmetric decay.
    m_upper, n_lower = tl.zeros((C, C), tl.float32), tl.zeros((C, C), tl.float32)
    n_upper = tl.zeros((C, C), tl.float32)
    for column in tl.range(0, DV, BV, num_stages=STAGES):
        values = column + tl.arange(0, BV)
        update, d_value = (
            load_rows(Update, start, size, HV * DV, values, DV),
            load_rows(DValue, start, size, HV * DV, values, DV),
        )
        d_out = load_rows(DOut, start, size, HV * DV, values, DV)
        m_upper = tl.dot(update, tl.trans(d_out), m_upper, input_precision=PRECISION)
        n_lower = tl.dot(d_value, tl.trans(update), n_lower, input_precision=PRECISION)
        n_upper = tl.dot(update, tl.trans(d_value), n_upper, input_precision=PRECISION)
    gap = t[:, None] - t[None, :]
    beta = tl.load(scalars(Scalars, slot, BETA))
    d_beta = tl.sum(tl.where(gap == 0, n_lower, 0.0), 1) / beta / beta
    tl.store(DBeta + (wide(start) + t) * HV + head, d_beta, mask=t < size)
    decay = tl.exp(tl.where(gap > 0, total[:, None] - total[None, :], total[None, :] - total[:, None]))
    m = tl.where(gap <= 0, m_upper * decay * scale, 0.0).to(kind)
    n = tl.where(gap == 0, 0.0, -tl.where(gap > 0, n_lower, n_upper) * decay)
    d_total += tl.sum(tl.where(gap > 0, n, -n) * tl.dot(k, tl.trans(k), input_precision=PRECISION), 1)
    q = load_rows(Q + key_head, start, size, q_stride, keys, DK)
    dk = tl.dot(n.to(kind), k, dk, input_precision=PRECISION)
    dk = tl.dot(m, q, dk, input_precision=PRECISION)
    store_rows(DQK + (HV + head) * DK, start, size, 2 * HV * DK, keys, DK, dk.to(kind))

    # The queries.
    dq, m_lower = tl.zeros((C, BK), tl.float32), tl.zeros((C, C), tl.float32)
    for column in tl.range(0, DV, BV, num_stages=STAGES):
        values = column + tl.arange(0, BV)
        update, d_out = (
            load_rows(Update, start, size, HV * DV, values, DV),
            load_rows(DOut, start, size, HV * DV, values, DV),
        )
        dq = tl.dot(d_out, _load_state(States, slot, values, keys, DK, DV), dq, input_precision=PRECISION)
        m_lower = tl.dot(d_out, tl.trans(update), m_lower, input_precision=PRECISION)
    dq *= (from_start * scale)[:, None]
    m_lower *= tl.exp(tl.where(gap >= 0, total[:, None] - total[None, :], -float("inf"))) * scale
    decayed = tl.where(gap > 0, m_lower * tl.dot(q, tl.trans(k), input_precision=PRECISION), 0.0)
    d_total += tl.sum(q * dq, 1) + tl.sum(decayed, 1) - tl.sum(decayed, 0)
    dq = tl.dot(m_lower.to(kind), k, dq, input_precision=PRECISION)
    store_rows(DQK + head * DK, start, size, 2 * HV * DK, keys, DK, dq.to(kind))
    tl.store(DG + (wide(start) + t) * HV + head, tl.cumsum(d_total, 0, reverse=True) + d_all, mask=t < size)


class Gradients(NamedTuple):
    qk: Tensor  # [N, 2, Hv, Dk]: for each value head, so that those of one key head are still to be summed
    v: Tensor
    g: Tensor
    beta: Tensor
    initial: Tensor | None


def backward(
    q: Tensor, k: Tensor, v: Tensor, chunks: Chunks, context: Context, d_out: Tensor,
    initial: Tensor | None = None, d_final: Tensor | None = None,
) -> Gradients:  # fmt: skip
    """`d_out` is contiguous [N, Hv, Dv]; `initial` and `d_final` are float32 [segments, Hv, Dk, Dv]."""
    (count, heads, value_dim), key_dim, unused = v.shape, k.shape[2], chunks.scalars
    states = v.new_empty((*chunks.mixing.shape[:2], value_dim, key_dim))
    update = scan(q, k, v, chunks, context, initial, states=states)
    d_states, common = torch.empty_like(states), (q.stride(0), k.stride(0), key_dim**-0.5)
    grads = Gradients(
        v.new_empty((count, 2, heads, key_dim)),
        torch.empty_like(update),
        unused.new_empty((count, heads)),
        unused.new_empty((count, heads)),
        None if initial is None else torch.empty_like(initial),
    )
    tiles = fitted(REVERSE_SCAN, k, v)
    launch(
        delta_reverse_scan, scan_grid(context, v, tiles),
        q, k, *chunks, d_out, unused if d_final is None else d_final, unused if initial is None else grads.initial,
        grads.v, d_states, context.cu_seqlens, context.first_chunks, *common,
        INITIAL=initial is not None, FINAL=d_final is not None, **tiles, **sizes(k, v),
    )  # fmt: skip
    launch(
        delta_gradients, (states.shape[:2].numel(),),
        q, k, chunks.scalars, d_out, update, grads.v, states, d_states, grads.qk, grads.g, grads.beta,
        context.chunk_bounds, *common, **fitted(GRADIENTS, k, v), **sizes(k, v),
    )  # fmt: skip
    return grads
