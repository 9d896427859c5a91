"""The chunked gated delta rule on Ascend, backward, in the notation of `delta_rule_forward.py`. With r = e^(G_C - G):

    dU = scale (K Q^T * D^T) dO + r K dS'       dS = e^G_C dS' + scale Q^T (e^G dO) - W^T dU       (in reverse order)
    X = A^T dU          dV = beta X             M = scale dO U^T * D        N = -beta below_diagonal(X U^T) * D
    dQ = scale e^G dO S^T + M K                 dK = M^T Q + (N + N^T) K - beta e^G X S^T + r U dS'^T

Every kernel that finds a term of dG or dbeta writes it to a plane of its own, and the caller adds the planes.
"""

import triton
import triton.language as tl

from .addressing import load_tile, load_whole, locate, store_tile, store_whole
from .delta_rule_forward import any_heads, decay_between, load_gate, row_minus_column


@triton.jit
def store_gate(Gate, slot, values):
    tl.store(Gate + slot * values.shape[0] + tl.arange(0, values.shape[0]), values)


@any_heads
def delta_output_grads(
    Q, K, G, DOut, DU, Chunks, q_stride, k_stride, slots, scale,
    heads, group, DK: tl.constexpr, DV: tl.constexpr,
    PK: tl.constexpr, PV: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """The part of dU that comes from the chunk's own outputs."""
    for task in range(tl.program_id(0), slots, tl.num_programs(0)):
        slot = tl.cast(task, tl.int64)
        start, rows = locate(Chunks, slot // heads)
        key_column = slot % heads // group * DK
        g = load_gate(G, slot, C)
        q = load_tile(Q + start * q_stride + key_column, q_stride, rows, DK, C, PK)
        k = load_tile(K + start * k_stride + key_column, k_stride, rows, DK, C, PK)
        scores = tl.dot(k, tl.trans(q)) * decay_between(g[None, :], g[:, None], -row_minus_column(C)) * scale
        d_out = load_tile(DOut + (start * heads + slot % heads) * DV, heads * DV, rows, DV, C, PV)
        store_whole(DU + slot * C * PV, PV, tl.dot(scores.to(q.dtype), d_out))


@any_heads
def delta_reverse_scan(
    Q, K, G, W, DOut, DU, DStates, DFinal, DInitial, Chunks, FirstChunk, q_stride, k_stride, tasks, scale,
    heads, group, DK: tl.constexpr, DV: tl.constexpr,
    PK: tl.constexpr, PV: tl.constexpr, BV: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """Finish dU in place, and keep each chunk's dS'."""
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        column, head, document = task % (PV // BV) * BV, task // (PV // BV) % heads, task // (PV // BV) // heads
        corner = (tl.cast(document, tl.int64) * heads + head) * DK * DV + column
        if DFinal is None:
            d_state = tl.zeros((PK, BV), tl.float32)
        else:
            d_state = load_tile(DFinal + corner, DV, DK, DV - column, PK, BV)
        first, end = tl.load(FirstChunk + document), tl.load(FirstChunk + document + 1)
        for back in range(end - first):
            slot = tl.cast(end - 1 - back, tl.int64) * heads + head
            start, rows = locate(Chunks, end - 1 - back)
            g, g_end = load_gate(G, slot, C), tl.load(G + slot * C + C - 1)
            rounded = d_state.to(W.dtype.element_ty)
            store_whole(DStates + slot * PK * PV + column, PV, rounded)
            k = load_tile(K + start * k_stride + head // group * DK, k_stride, rows, DK, C, PK)
            d_u = tl.dot(k, rounded) * tl.exp(g_end - g)[:, None] + load_whole(DU + slot * C * PV + column, PV, C, BV)
            store_whole(DU + slot * C * PV + column, PV, d_u)

            q = load_tile(Q + start * q_stride + head // group * DK, q_stride, rows, DK, C, PK)
            d_out = load_tile(DOut + (start * heads + head) * DV + column, heads * DV, rows, DV - column, C, BV)
            change = tl.dot(tl.trans(q), (d_out * (tl.exp(g) * scale)[:, None]).to(q.dtype))
            change = tl.dot(tl.trans(load_whole(W + slot * C * PK, PK, C, PK)), (d_u * -1.0).to(q.dtype), change)
            d_state = d_state * tl.exp(g_end) + change
        if DInitial is not None:
            store_tile(DInitial + corner, DV, DK, DV - column, d_state)


@any_heads
def delta_value_grads(
    V, Beta, A, DU, X, DValue, DBeta, Chunks, v_stride, slots,
    heads, DV: tl.constexpr, PV: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    for task in range(tl.program_id(0), slots, tl.num_programs(0)):
        slot = tl.cast(task, tl.int64)
        start, rows = locate(Chunks, slot // heads)
        x = tl.dot(tl.trans(load_whole(A + slot * C * C, C, C, C)), load_whole(DU + slot * C * PV, PV, C, PV))
        store_whole(X + slot * C * PV, PV, x)
        store_tile(
            DValue + (start * heads + slot % heads) * DV, heads * DV, rows, DV, x * load_gate(Beta, slot, C)[:, None]
        )
        v = load_tile(V + start * v_stride + slot % heads * DV, v_stride, rows, DV, C, PV)
        store_gate(DBeta, slot, tl.sum(x * v, 1))


@any_heads
def delta_pair_grads(
    Q, K, G, Beta, U, X, DOut, M, N, DG, DBeta, Chunks, q_stride, k_stride, slots, scale,
    heads, group, DK: tl.constexpr, DV: tl.constexpr,
    PK: tl.constexpr, PV: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """M and N: the gradients of Q K^T and of K K^T."""
    for task in range(tl.program_id(0), slots, tl.num_programs(0)):
        slot = tl.cast(task, tl.int64)
        start, rows = locate(Chunks, slot // heads)
        key_column = slot % heads // group * DK
        g, beta, gap = load_gate(G, slot, C), load_gate(Beta, slot, C), row_minus_column(C)
        decay = decay_between(g[:, None], g[None, :], gap)
        u = tl.trans(load_whole(U + slot * C * PV, PV, C, PV))
        k = load_tile(K + start * k_stride + key_column, k_stride, rows, DK, C, PK)

        m = (
            tl.dot(load_tile(DOut + (start * heads + slot % heads) * DV, heads * DV, rows, DV, C, PV), u)
            * decay
            * scale
        )
        store_whole(M + slot * C * C, C, m)
        q = load_tile(Q + start * q_stride + key_column, q_stride, rows, DK, C, PK)
        # The diagonal would cancel between rows and columns, and under strong decay drown the rest in rounding.
        d_decay = tl.where(gap > 0.0, m * tl.dot(q, tl.trans(k)), 0.0)

        n = tl.where(gap > 0.0, tl.dot(load_whole(X + slot * C * PV, PV, C, PV), u) * decay * -1.0, 0.0)
        store_whole(N + slot * C * C, C, n * beta[:, None])
        d_overlap = n * tl.dot(k, tl.trans(k))
        d_decay += d_overlap * beta[:, None]
        store_gate(DBeta, slot, tl.sum(d_overlap, 1))
        store_gate(DG, slot, tl.sum(d_decay, 1) - tl.sum(d_decay, 0))


@any_heads
def delta_query_grads(
    Q, K, G, States, DOut, M, DQuery, DG, Chunks, q_stride, k_stride, d_stride, slots, scale,
    heads, group, DK: tl.constexpr, DV: tl.constexpr,
    PK: tl.constexpr, PV: tl.constexpr, BK: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """BK columns of one key head's dQ, summed over its group of value heads. DG has a plane a tile."""
    for task in range(tl.program_id(0), slots // group * (PK // BK), tl.num_programs(0)):
        tile, first = task % (PK // BK), tl.cast(task // (PK // BK), tl.int64) * group
        start, rows = locate(Chunks, first // heads)
        column, columns = first % heads // group * DK + tile * BK, DK - tile * BK
        d_q = tl.zeros((C, BK), tl.float32)
        for member in range(group):
            slot = first + member
            state = load_whole(States + (slot * PK + tile * BK) * PV, PV, BK, PV)
            d_out = load_tile(DOut + (start * heads + slot % heads) * DV, heads * DV, rows, DV, C, PV)
            from_state = tl.dot(d_out, tl.trans(state)) * (tl.exp(load_gate(G, slot, C)) * scale)[:, None]
            q = load_tile(Q + start * q_stride + column, q_stride, rows, columns, C, BK)
            store_gate(DG, tile * slots + slot, tl.sum(from_state * q, 1))
            k = load_tile(K + start * k_stride + column, k_stride, rows, columns, C, BK)
            d_q += from_state + tl.dot(load_whole(M + slot * C * C, C, C, C), k)
        store_tile(DQuery + start * d_stride + column, d_stride, rows, columns, d_q)


@any_heads
def delta_key_grads(
    Q, K, G, Beta, States, DStates, U, X, M, N, DKey, DG, DLater, DBeta, Chunks, q_stride, k_stride, d_stride, slots,
    heads, group, DK: tl.constexpr,
    PK: tl.constexpr, PV: tl.constexpr, BK: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """The same for dK. `DLater` is what each token adds to the log decay's gradient at every later token."""
    is_last = tl.arange(0, C).to(tl.float32) == C - 1.0
    for task in range(tl.program_id(0), slots // group * (PK // BK), tl.num_programs(0)):
        tile, first = task % (PK // BK), tl.cast(task // (PK // BK), tl.int64) * group
        start, rows = locate(Chunks, first // heads)
        column, columns = first % heads // group * DK + tile * BK, DK - tile * BK
        d_k = tl.zeros((C, BK), tl.float32)
        for member in range(group):
            slot = first + member
            g, g_end, beta = load_gate(G, slot, C), tl.load(G + slot * C + C - 1), load_gate(Beta, slot, C)
            k = load_tile(K + start * k_stride + column, k_stride, rows, columns, C, BK)
            state = load_whole(States + (slot * PK + tile * BK) * PV, PV, BK, PV)
            d_state = load_whole(DStates + (slot * PK + tile * BK) * PV, PV, BK, PV)
            d_kept = tl.sum(tl.sum(state.to(tl.float32) * d_state, 0)) * tl.exp(g_end)

            read = tl.dot(load_whole(X + slot * C * PV, PV, C, PV), tl.trans(state)) * (tl.exp(g) * -1.0)[:, None]
            write = tl.dot(load_whole(U + slot * C * PV, PV, C, PV), tl.trans(d_state)) * tl.exp(g_end - g)[:, None]
            d_read, d_write = tl.sum(read * k, 1), tl.sum(write * k, 1)
            d_k += read * beta[:, None] + write
            store_gate(DBeta, tile * slots + slot, d_read)
            store_gate(DG, tile * slots + slot, d_read * beta + tl.where(is_last, d_kept, 0.0))
            store_gate(DLater, tile * slots + slot, d_write)

            q = load_tile(Q + start * q_stride + column, q_stride, rows, columns, C, BK)
            n = load_whole(N + slot * C * C, C, C, C)
            pairs = tl.dot(tl.trans(load_whole(M + slot * C * C, C, C, C)), q)
            d_k += tl.dot(n + tl.trans(n), k, pairs)
        store_tile(DKey + start * d_stride + column, d_stride, rows, columns, d_k)
