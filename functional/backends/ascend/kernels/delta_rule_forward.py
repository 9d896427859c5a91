"""The chunked gated delta rule on Ascend, forward. It is cut finer than on CUDA, to fit a 192 KiB unified buffer.

For one head and one chunk of C tokens, with S the state that enters it and G the running sum of the log decay:

    D_ij = exp(G_i - G_j) for j <= i            A = (I + below_diagonal(beta K K^T))^-1 * D
    W = A (beta e^G K)                          U = A (beta V) - W S
    O = scale (e^G Q S + (Q K^T * D) U)         S' = e^G_C S + K^T (e^(G_C - G) U)

Only U and S' are computed in chunk order. A slot is a pair of chunk and value head; scratch tensors are
[slots, C, ...] with zeros in their padding. A dot may overwrite its left operand on this device, so none is read twice.
"""

import triton
import triton.language as tl

from .addressing import load_tile, load_whole, locate, store_tile, store_whole

# One binary then serves every model, and every rank's share of its heads.
any_heads = triton.jit(do_not_specialize=["heads", "group", "slots", "tasks"])


@triton.jit
def load_gate(Gate, slot, C: tl.constexpr):
    return tl.load(Gate + slot * C + tl.arange(0, C))


@triton.jit
def decay_between(later, earlier, gap):
    """exp(later - earlier) where `gap` is not negative, else 0. It is a float: integers compare slowly here."""
    return tl.where(gap >= 0.0, tl.exp(tl.minimum(later - earlier, 0.0)), 0.0)


@triton.jit
def row_minus_column(C: tl.constexpr):
    index = tl.arange(0, C).to(tl.float32)
    return index[:, None] - index[None, :]


@any_heads
def delta_invert(
    K, G, Beta, A, Chunks, k_stride, slots,
    heads, group, DK: tl.constexpr, PK: tl.constexpr, C: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    for task in range(tl.program_id(0), slots, tl.num_programs(0)):
        slot = tl.cast(task, tl.int64)
        start, rows = locate(Chunks, slot // heads)
        k = load_tile(K + start * k_stride + slot % heads // group * DK, k_stride, rows, DK, C, PK)
        overlap = tl.dot(k, tl.trans(k)) * load_gate(Beta, slot, C)[:, None]

        # Inverses of diagonal blocks, doubled in size each round. Unlike a power series, this is stable for equal keys.
        # Half-blocks are ranked 0, 1, 3, 4, 6, 7, ..., so ranks differ by 1 only in a block's lower left corner.
        index = tl.arange(0, C).to(tl.float32)
        inverse = tl.where(row_minus_column(C) == 0.0, 1.0, 0.0)
        for level in tl.static_range(LEVELS):
            half = tl.floor(index * (0.5**level))
            rank = half + tl.floor(half * 0.5)
            corners = tl.where(rank[:, None] - rank[None, :] == 1.0, overlap, 0.0)
            if level == 0:
                inverse -= corners
            else:
                inverse += tl.dot(inverse * -1.0, tl.dot(corners, inverse))

        g = load_gate(G, slot, C)
        store_whole(A + slot * C * C, C, inverse * tl.exp(tl.minimum(g[:, None] - g[None, :], 0.0)))


@any_heads
def delta_solve(
    K, V, G, Beta, A, W, U, Chunks, k_stride, v_stride, slots,
    heads, group, DK: tl.constexpr, DV: tl.constexpr,
    PK: tl.constexpr, PV: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """W, and the part of U that does not depend on the state."""
    for task in range(tl.program_id(0), slots, tl.num_programs(0)):
        slot = tl.cast(task, tl.int64)
        start, rows = locate(Chunks, slot // heads)
        beta = load_gate(Beta, slot, C)
        k = load_tile(K + start * k_stride + slot % heads // group * DK, k_stride, rows, DK, C, PK)
        k = (k * (beta * tl.exp(load_gate(G, slot, C)))[:, None]).to(k.dtype)
        store_whole(W + slot * C * PK, PK, tl.dot(load_whole(A + slot * C * C, C, C, C), k))
        v = load_tile(V + start * v_stride + slot % heads * DV, v_stride, rows, DV, C, PV)
        v = (v * beta[:, None]).to(v.dtype)
        store_whole(U + slot * C * PV, PV, tl.dot(load_whole(A + slot * C * C, C, C, C), v))


@any_heads
def delta_scan(
    K, G, W, U, States, Initial, Final, Chunks, FirstChunk, k_stride, tasks,
    heads, group, DK: tl.constexpr, DV: tl.constexpr,
    PK: tl.constexpr, PV: tl.constexpr, BV: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """Carry BV columns of one head's state through a document; finish U in place, and keep each chunk's S."""
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        column, head, document = task % (PV // BV) * BV, task // (PV // BV) % heads, task // (PV // BV) // heads
        corner = (tl.cast(document, tl.int64) * heads + head) * DK * DV + column
        if Initial is None:
            state = tl.zeros((PK, BV), tl.float32)
        else:
            state = load_tile(Initial + corner, DV, DK, DV - column, PK, BV)
        for chunk in range(tl.load(FirstChunk + document), tl.load(FirstChunk + document + 1)):
            slot = tl.cast(chunk, tl.int64) * heads + head
            start, rows = locate(Chunks, chunk)
            rounded = state.to(W.dtype.element_ty)
            store_whole(States + slot * PK * PV + column, PV, rounded)
            recalled = tl.dot(load_whole(W + slot * C * PK, PK, C, PK), rounded)
            u = load_whole(U + slot * C * PV + column, PV, C, BV) - recalled
            store_whole(U + slot * C * PV + column, PV, u)

            g, g_end = load_gate(G, slot, C), tl.load(G + slot * C + C - 1)
            k = load_tile(K + start * k_stride + head // group * DK, k_stride, rows, DK, C, PK)
            written = tl.dot(tl.trans(k), (u * tl.exp(g_end - g)[:, None]).to(k.dtype))
            state = state * tl.exp(g_end) + written
        store_tile(Final + corner, DV, DK, DV - column, state)


@any_heads
def delta_output(
    Q, K, G, U, States, Out, Chunks, q_stride, k_stride, slots, scale,
    heads, group, DK: tl.constexpr, DV: tl.constexpr,
    PK: tl.constexpr, PV: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    for task in range(tl.program_id(0), slots, tl.num_programs(0)):
        slot = tl.cast(task, tl.int64)
        start, rows = locate(Chunks, slot // heads)
        key_column = slot % heads // group * DK
        g = load_gate(G, slot, C)
        q = load_tile(Q + start * q_stride + key_column, q_stride, rows, DK, C, PK)
        k = load_tile(K + start * k_stride + key_column, k_stride, rows, DK, C, PK)
        decayed_q = (q * tl.exp(g)[:, None]).to(q.dtype)
        scores = tl.dot(q, tl.trans(k)) * decay_between(g[:, None], g[None, :], row_minus_column(C))
        from_state = tl.dot(decayed_q, load_whole(States + slot * PK * PV, PV, PK, PV)) * scale
        from_chunk = tl.dot(scores.to(k.dtype), load_whole(U + slot * C * PV, PV, C, PV)) * scale
        store_tile(Out + (start * heads + slot % heads) * DV, heads * DV, rows, DV, from_state + from_chunk)
