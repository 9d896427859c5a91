"""The chunked gated delta rule, forward. For CUDA.

For one chunk and value head, with the chunk's tokens as the rows of Q, K and V, and the state S entering it:

    G = cumsum(g)     D[i, j] = exp(G[i] - G[j]) for j <= i
    A = (inverse(I + strictly_lower(beta * K K^T)) * D) diag(beta)     P = scale * Q K^T * D       `prepare`
    U = A (V - exp(G) * K S)                                                                        `scan`
    O = scale * exp(G) * Q S + P U         S' = exp(G[-1]) * S + K^T (exp(G[-1] - G) * U)

The scans work on transposes: value channels are rows. Then the state is always a dot's left operand and stays in
registers, and every right operand is a tile that was loaded ahead. Only loaded tiles are transposed on their way
into a dot, which also avoids a Hopper miscompilation in Triton 3.4 to 3.7.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..context import CHUNK, Context
from .launch import ceil_div, launch, power_of_two
from .tiling import wide

LARGEST_KEY_BYTES = 512
PREPARE = {"num_warps": 4}
SCAN = {"BV": 64, "STAGES": 3, "num_warps": 4}

C = tl.constexpr(CHUNK)
# The rows of `Chunks.scalars`.
TOTAL, FROM_START, TO_END, BETA, SCALARS = (tl.constexpr(row) for row in range(5))


@triton.jit
def load_rows(Base, start, size, stride, cols, width: tl.constexpr):
    """One chunk of a head, [C, len(cols)], with zeros past the chunk's end."""
    rows = tl.arange(0, C)[:, None]
    live = (rows < size) & (cols[None, :] < width)
    return tl.load(Base + wide(start) * stride + (rows * stride + cols[None, :]), mask=live, other=0.0)


@triton.jit
def store_rows(Base, start, size, stride, cols, width: tl.constexpr, tile):
    rows = tl.arange(0, C)[:, None]
    live = (rows < size) & (cols[None, :] < width)
    tl.store(Base + wide(start) * stride + (rows * stride + cols[None, :]), tile, mask=live)


@triton.jit
def square(Base, slot):
    return Base + slot * (C * C) + (tl.arange(0, C)[:, None] * C + tl.arange(0, C)[None, :])


@triton.jit
def scalars(Base, slot, row: tl.constexpr):
    return Base + (slot * SCALARS + row) * C + tl.arange(0, C)


@triton.jit
def _invert(lower, kind: tl.constexpr, PRECISION: tl.constexpr):
    """The inverse of I + `lower`, by merging the inverses of diagonal blocks. Stable for near-equal keys too."""
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    lower = lower.to(kind)
    for level in tl.static_range(1, 6):
        corner, rounded = tl.where((i ^ j) >> level == 1, -lower, 0.0).to(kind), inverse.to(kind)
        partial = tl.dot(rounded, corner, input_precision=PRECISION).to(kind)
        inverse = tl.dot(partial, rounded, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def delta_prepare(
    Q, K, G, Beta, A, P, Scalars, ChunkBounds, q_stride, k_stride, scale,
    INVERT: tl.constexpr, HALF: tl.constexpr,
    HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    slot = wide(tl.program_id(0))
    chunk, head = tl.program_id(0) // HV, tl.program_id(0) % HV
    start = tl.load(ChunkBounds + chunk)
    size = tl.load(ChunkBounds + chunk + 1) - start
    t, keys, key_head = tl.arange(0, C), tl.arange(0, BK), head // (HV // HK) * DK
    q = load_rows(Q + key_head, start, size, q_stride, keys, DK)
    k = load_rows(K + key_head, start, size, k_stride, keys, DK)
    if INVERT:
        at = (wide(start) + t) * HV + head
        # exp is 0 in float32 below -104, so the floor changes nothing, and it keeps the digits of the running sum.
        g = tl.load(G + at, mask=t < size, other=0.0)
        total = tl.cumsum(tl.where(g < -104.0, -104.0, g), 0)
        beta = tl.load(Beta + at, mask=t < size, other=1.0)
        beta = tl.where(tl.abs(beta) < 1e-12, 1e-12, beta)  # the backward divides by it
        tl.store(scalars(Scalars, slot, TOTAL), total)
        tl.store(scalars(Scalars, slot, FROM_START), tl.exp(total))
        tl.store(scalars(Scalars, slot, TO_END), tl.exp(tl.sum(tl.where(t == C - 1, total, 0.0)) - total))
        tl.store(scalars(Scalars, slot, BETA), beta)
    else:
        total = tl.load(scalars(Scalars, slot, TOTAL))
    decay = tl.exp(tl.where(t[:, None] >= t[None, :], total[:, None] - total[None, :], -float("inf")))
    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
    tl.store(square(P, slot), (scores * decay * scale).to(P.dtype.element_ty))
    if INVERT:
        overlap = tl.dot(k, tl.trans(k), input_precision=PRECISION)
        lower = tl.where(t[:, None] > t[None, :], overlap * beta[:, None], 0.0)
        inverse = _invert(lower, tl.float16 if HALF else tl.float32, PRECISION)
        tl.store(square(A, slot), (inverse * decay * beta[None, :]).to(A.dtype.element_ty))


@triton.jit
def scan_place(Bounds, FirstChunks, HV: tl.constexpr, DV: tl.constexpr, BV: tl.constexpr):
    """A scan program's segment, head and value channels, and the segment's tokens and first chunk."""
    TILES: tl.constexpr = (DV + BV - 1) // BV
    segment, head = tl.program_id(0) // (TILES * HV), tl.program_id(0) // TILES % HV
    values = tl.program_id(0) % TILES * BV + tl.arange(0, BV)
    start, end = tl.load(Bounds + segment), tl.load(Bounds + segment + 1)
    return wide(segment), head, values, start, end, wide(tl.load(FirstChunks + segment))


@triton.jit
def delta_scan(
    Q, K, V, A, P, Scalars, Initial, Final, Out, States, Bounds, FirstChunks, q_stride, k_stride, v_stride, scale,
    REPLAY: tl.constexpr, INITIAL: tl.constexpr, FINAL: tl.constexpr, BV: tl.constexpr, STAGES: tl.constexpr,
    HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Writes O to `Out`. With REPLAY, writes U there instead, and each chunk's entering state to `States`."""
    segment, head, values, first, end, first_chunk = scan_place(Bounds, FirstChunks, HV, DV, BV)
    keys, key_head, kind = tl.arange(0, BK), head // (HV // HK) * DK, V.dtype.element_ty
    in_state = (values[:, None] < DV) & (keys[None, :] < DK)
    boundary = (segment * HV + head) * (DK * DV) + (values[:, None] + keys[None, :] * DV)
    state = tl.load(Initial + boundary, mask=in_state, other=0.0) if INITIAL else tl.zeros((BV, BK), tl.float32)
    for chunk in tl.range(tl.cdiv(end - first, C), num_stages=STAGES):
        start, slot = first + chunk * C, (first_chunk + chunk) * HV + head
        k = load_rows(K + key_head, start, end - start, k_stride, keys, DK)
        v = load_rows(V + head * DV, start, end - start, v_stride, values, DV)
        from_start = tl.load(scalars(Scalars, slot, FROM_START))[None, :]
        to_end = tl.load(scalars(Scalars, slot, TO_END))[None, :]
        kept = tl.load(Scalars + (slot * SCALARS + FROM_START) * C + (C - 1))
        rounded = state.to(kind)
        missing = tl.trans(v).to(tl.float32) - from_start * tl.dot(rounded, tl.trans(k), input_precision=PRECISION)
        update = tl.dot(missing.to(kind), tl.trans(tl.load(square(A, slot))), input_precision=PRECISION)
        if REPLAY:
            tl.store(States + slot * (DV * DK) + (values[:, None] * DK + keys[None, :]), rounded, mask=in_state)
            out = update
        else:
            q = load_rows(Q + key_head, start, end - start, q_stride, keys, DK)
            out = tl.dot(rounded, tl.trans(q), input_precision=PRECISION) * (from_start * scale)
            out = tl.dot(update.to(kind), tl.trans(tl.load(square(P, slot))), out, input_precision=PRECISION)
        store_rows(Out + head * DV, start, end - start, HV * DV, values, DV, tl.trans(out.to(kind)))
        state = tl.dot((update * to_end).to(kind), k, state * kept, input_precision=PRECISION)
    if FINAL:
        tl.store(Final + boundary, state, mask=in_state)


class Chunks(NamedTuple):
    """What `prepare` finds for each chunk and value head."""

    mixing: Tensor  # A, [chunks, Hv, C, C]
    scores: Tensor  # P, the same
    scalars: Tensor  # [chunks, Hv, SCALARS, C], float32


def sizes(k: Tensor, v: Tensor) -> dict[str, Any]:
    """The constants that every kernel of the rule takes. Three TF32 products keep float32's precision."""
    heads = {"HK": k.shape[1], "HV": v.shape[1], "DK": k.shape[2], "DV": v.shape[2]}
    return {
        **heads,
        "BK": max(16, power_of_two(k.shape[2])),
        "PRECISION": "tf32x3" if v.element_size() == 4 else "tf32",
    }


def fitted(tuned: dict[str, int], k: Tensor, v: Tensor) -> dict[str, int]:
    """`tuned`, narrowed to small heads, and with no loading ahead where the tiles would outgrow shared memory."""
    large = k.shape[2] * k.element_size() > 256
    return {
        **tuned,
        "BV": min(32 if large else tuned["BV"], max(16, power_of_two(v.shape[2]))),
        "STAGES": 1 if large or k.element_size() == 4 else tuned["STAGES"],
    }


def scan_grid(context: Context, v: Tensor, tiles: dict[str, int]) -> tuple[int]:
    return ((len(context.boundaries) - 1) * v.shape[1] * ceil_div(v.shape[2], tiles["BV"]),)


def prepare(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, context: Context, half_inverse: bool) -> Chunks:
    """q, k and v are [N, H, D] with any stride for N; g and beta are contiguous float32 [N, Hv].

    `half_inverse` inverts in float16. That is as precise as TF32 and faster, but beta's gradient is then rough where
    beta is below 1e-4, so it suits only a beta that comes from a sigmoid.
    """
    shape = (len(context.chunk_bounds) - 1, v.shape[1])
    mixing = v.new_empty((*shape, CHUNK, CHUNK))
    chunks = Chunks(mixing, torch.empty_like(mixing), g.new_empty((*shape, SCALARS.value, CHUNK)))
    _launch_prepare(q, k, v, g, beta, chunks, context, INVERT=True, HALF=half_inverse and v.element_size() == 2)
    return chunks


def prepare_again(q: Tensor, k: Tensor, v: Tensor, mixing: Tensor, scalars: Tensor, context: Context) -> Chunks:
    """Find P again, which is cheap, so that the forward need not keep it."""
    chunks = Chunks(mixing, torch.empty_like(mixing), scalars)
    _launch_prepare(q, k, v, scalars, scalars, chunks, context, INVERT=False, HALF=False)
    return chunks


def _launch_prepare(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, chunks: Chunks, context: Context, **flags: bool
) -> None:
    launch(
        delta_prepare, (chunks.mixing.shape[:2].numel(),),
        q, k, g, beta, *chunks, context.chunk_bounds, q.stride(0), k.stride(0), k.shape[2] ** -0.5,
        **flags, **sizes(k, v), **PREPARE,
    )  # fmt: skip


def scan(
    q: Tensor, k: Tensor, v: Tensor, chunks: Chunks, context: Context,
    initial: Tensor | None = None, final: Tensor | None = None, states: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """O [N, Hv, Dv]; or, when it is to fill `states` [chunks, Hv, Dv, Dk], U.

    `initial` is read and `final` is filled; both are float32 [segments, Hv, Dk, Dv].
    """
    out, tiles, unused = v.new_empty(v.shape), fitted(SCAN, k, v), chunks.scalars
    launch(
        delta_scan, scan_grid(context, v, tiles),
        q, k, v, *chunks, unused if initial is None else initial, unused if final is None else final,
        out, out if states is None else states, context.cu_seqlens, context.first_chunks,
        q.stride(0), k.stride(0), v.stride(0), k.shape[2] ** -0.5,
        REPLAY=states is not None, INITIAL=initial is not None, FINAL=final is not None, **tiles, **sizes(k, v),
    )  # fmt: skip
    return out
