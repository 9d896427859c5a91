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

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....core.context import CHUNK, Context
from ...triton.gpus import AMPERE, SHARED_MEMORY, gpu_of
from ...triton.launch import ceil_div, launch, power_of_two
from ...triton.tiling import wide
from .delta_tiles import by_head, by_row, by_slot, load_row, load_rows, load_slot, store_rows, store_slot


class Tuned(NamedTuple):
    """A kernel's launch settings on each kind of GPU."""

    hopper: dict[str, int]  # and the B200
    ampere: dict[str, int]  # the A100
    small: dict[str, int]  # GPUs with 99 KiB of shared memory

    def on(self, device: torch.device) -> dict[str, int]:
        return self[_kind(device)]


@cache
def _kind(device: torch.device) -> int:
    gpu = gpu_of(device)
    return 0 if gpu.has_large_matmuls else 1 if gpu.shared_memory >= SHARED_MEMORY[AMPERE] else 2


LARGEST_KEY_BYTES = 512
PREPARE = Tuned(
    hopper={"num_warps": 4, "maxnreg": 168},  # three programs to a multiprocessor
    ampere={"num_warps": 4},
    small={"num_warps": 4},
)
SCAN = Tuned(
    hopper={"BV": 64, "STAGES": 3, "num_warps": 4},
    ampere={"BV": 64, "STAGES": 2, "num_warps": 4},
    small={"BV": 64, "STAGES": 2, "num_warps": 4},
)

C = tl.constexpr(CHUNK)
# The rows of `Chunks.scalars`.
TOTAL, FROM_START, TO_END, BETA, SCALARS = (tl.constexpr(row) for row in range(5))


@triton.jit
def scalars(Base, slot, row: tl.constexpr):
    return Base + (wide(slot) * SCALARS + row) * C + tl.arange(0, C)


@triton.jit
def load_scalars(Rows, slot, row: tl.constexpr):
    """The same as [1, C], loaded ahead like a tile."""
    return load_row(Rows, slot * SCALARS + row)


@triton.jit
def chunk_decay(Base, slot):
    """exp(G[-1]): what is left of the entering state when the chunk ends."""
    return tl.load(Base + (wide(slot) * SCALARS + FROM_START) * C + (C - 1))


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
    Scalars, G, Beta, Q, K, A, P, ChunkBounds, scale,
    INVERT: tl.constexpr, HALF: tl.constexpr, HK: tl.constexpr, HV: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    slot, t = tl.program_id(0), tl.arange(0, C)
    chunk, head = slot // HV, slot % HV
    start = tl.load(ChunkBounds + chunk)
    size = tl.load(ChunkBounds + chunk + 1) - start
    if size == 0:
        return
    if INVERT:
        at = (wide(start) + t) * HV + head
        g, beta = tl.load(G + at, mask=t < size, other=0.0), tl.load(Beta + at, mask=t < size, other=1.0)
    else:
        total = tl.load(scalars(Scalars, slot, TOTAL))
    q, k = load_rows(Q, start, size, head // (HV // HK), 0, 0), load_rows(K, start, size, head // (HV // HK), 0, 0)
    if INVERT:
        # exp is 0 in float32 below -104, so the floor changes nothing, and it keeps the digits of the running sum.
        total = tl.cumsum(tl.where(g < -104.0, -104.0, g), 0)
        beta = tl.where(tl.abs(beta) < 1e-12, 1e-12, beta)  # the backward divides by it
        tl.store(scalars(Scalars, slot, TOTAL), total)
        tl.store(scalars(Scalars, slot, FROM_START), tl.exp(total))
        tl.store(scalars(Scalars, slot, TO_END), tl.exp(tl.sum(tl.where(t == C - 1, total, 0.0)) - total))
        tl.store(scalars(Scalars, slot, BETA), beta)
    decay = tl.exp(tl.where(t[:, None] >= t[None, :], total[:, None] - total[None, :], -float("inf")))
    store_slot(P, slot, 0, (tl.dot(q, tl.trans(k), input_precision=PRECISION) * decay * scale).to(k.dtype))
    if INVERT:
        overlap = tl.dot(k, tl.trans(k), input_precision=PRECISION)
        lower = tl.where(t[:, None] > t[None, :], overlap * beta[:, None], 0.0)
        inverse = _invert(lower, tl.float16 if HALF else tl.float32, PRECISION)
        store_slot(A, slot, 0, (inverse * decay * beta[None, :]).to(k.dtype))


@triton.jit
def scan_place(Bounds, FirstChunks, HV: tl.constexpr, DV: tl.constexpr, BV: tl.constexpr):
    """A scan program's segment, head and first value channel, and the segment's start, length and first chunk."""
    TILES: tl.constexpr = (DV + BV - 1) // BV
    segment, head = tl.program_id(0) // (TILES * HV), tl.program_id(0) // TILES % HV
    first = tl.load(Bounds + segment)
    length, first_chunk = tl.load(Bounds + segment + 1) - first, tl.load(FirstChunks + segment)
    return segment, head, tl.program_id(0) % TILES * BV, first, length, first_chunk


@triton.jit
def boundary_state(Base, index, column, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr):
    """Pointers to a transposed tile of the `index`th [Dk, Dv] state, and their mask."""
    values, keys = column + tl.arange(0, BV)[:, None], tl.arange(0, BK)[None, :]
    return Base + wide(index) * (DK * DV) + (values + keys * DV), (values < DV) & (keys < DK)


@triton.jit
def delta_scan(
    Scalars, Rows, Q, K, V, A, P, Out, States, Initial, Final, Slots, Starts, Bounds, FirstChunks, scale,
    REPLAY: tl.constexpr, INITIAL: tl.constexpr, FINAL: tl.constexpr, BV: tl.constexpr, STAGES: tl.constexpr,
    HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Writes O to `Out`. With REPLAY, writes U there instead, and each chunk's entering state to `States`."""
    segment, head, column, first, length, first_chunk = scan_place(Bounds, FirstChunks, HV, DV, BV)
    state = tl.zeros((BV, BK), tl.float32)
    index = (segment if Slots is None else tl.load(Slots + segment)) * HV + head
    if INITIAL:
        at, live = boundary_state(Initial, index, column, DK, DV, BK, BV)
        if Starts is not None:
            live &= tl.load(Starts + segment) > 0
        state = tl.load(at, mask=live, other=0.0)
    for chunk in tl.range(tl.cdiv(length, C), num_stages=STAGES):
        row, slot = chunk * C, (first_chunk + chunk) * HV + head
        k, v = load_rows(K, first, length, head // (HV // HK), row, 0), load_rows(V, first, length, head, row, column)
        mixing = tl.trans(load_slot(A, slot))
        from_start, to_end = load_scalars(Rows, slot, FROM_START), load_scalars(Rows, slot, TO_END)
        kept = chunk_decay(Scalars, slot)
        update = tl.dot(tl.trans(v), mixing, input_precision=PRECISION)  # apart, so that V never passes the registers
        rounded = state.to(k.dtype)
        recalled = tl.dot(rounded, tl.trans(k), input_precision=PRECISION) * -from_start
        update = tl.dot(recalled.to(k.dtype), mixing, update, input_precision=PRECISION)
        if REPLAY:
            store_slot(States, slot, column, rounded)
            out = update
        else:
            q = load_rows(Q, first, length, head // (HV // HK), row, 0)
            out = tl.dot(rounded, tl.trans(q), input_precision=PRECISION) * (from_start * scale)
            out = tl.dot(update.to(k.dtype), tl.trans(load_slot(P, slot)), out, input_precision=PRECISION)
        state = tl.dot((update * to_end).to(k.dtype), k, state * kept, input_precision=PRECISION)
        store_rows(Out, first, length, head, row, column, tl.trans(out.to(k.dtype)))
    if FINAL:
        at, live = boundary_state(Final, index, column, DK, DV, BK, BV)
        tl.store(at, state, mask=live)


class Chunks(NamedTuple):
    """What `prepare` finds for each chunk and value head."""

    mixing: Tensor  # A, [chunks, Hv, C, C]
    scores: Tensor  # P, the same
    scalars: Tensor  # [chunks, Hv, SCALARS, C], float32


def _block(dim: int) -> int:
    return max(16, power_of_two(dim))


def _heads(k: Tensor, v: Tensor) -> dict[str, Any]:
    # Three TF32 products keep float32's precision.
    return {"HK": k.shape[1], "HV": v.shape[1], "PRECISION": "tf32x3" if v.element_size() == 4 else "tf32"}


def constants(settings: Tuned, k: Tensor, v: Tensor) -> dict[str, Any]:
    """The sizes, and `settings`: narrowed to small heads, and with no loading ahead where shared memory is short."""
    tuned = settings.on(k.device)
    large = k.shape[2] * k.element_size() > 256
    return {
        **tuned,
        **_heads(k, v),
        "DK": k.shape[2],
        "DV": v.shape[2],
        "BK": _block(k.shape[2]),
        "BV": min(32 if large else tuned["BV"], _block(v.shape[2])),
        "STAGES": 1 if large or k.element_size() == 4 else tuned["STAGES"],
    }


def scan_grid(context: Context, tiles: dict[str, int], segments: int | None = None) -> tuple[int]:
    return ((segments or len(context.boundaries) - 1) * tiles["HV"] * ceil_div(tiles["DV"], tiles["BV"]),)


def prepare(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, context: Context, half_inverse: bool) -> Chunks:
    """q, k and v are [N, H, D], each head aligned to 16 bytes; g and beta are contiguous float32 [N, Hv].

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
    keys = _block(k.shape[2])
    launch(
        delta_prepare, (chunks.mixing.shape[:2].numel(),),
        chunks.scalars, g, beta, by_head(q, keys), by_head(k, keys), by_slot(chunks.mixing), by_slot(chunks.scores),
        context.chunk_bounds, k.shape[2] ** -0.5, **flags, **_heads(k, v), **PREPARE.on(k.device),
    )  # fmt: skip


def scan(
    q: Tensor, k: Tensor, v: Tensor, chunks: Chunks, context: Context, out: Tensor,
    initial: Tensor | None = None, final: Tensor | None = None, states: Tensor | None = None,
    slots: Tensor | None = None, starts: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Fill and return `out` [N, Hv, Dv] with O; or, when it is to fill `states` [chunks, Hv, Dv, Dk] too, with U.

    `initial` is read and `final` is filled; both are float32 [segments, Hv, Dk, Dv]. With `slots`, they are a
    cache's states instead: the first segments have one slot each, and read it only where their `starts` are above 0.
    """
    tiles, replay = constants(SCAN, k, v), states is not None
    keys, values = tiles["BK"], tiles["BV"]
    launch(
        delta_scan, scan_grid(context, tiles, None if slots is None else len(slots)),
        chunks.scalars, by_row(chunks.scalars), None if replay else by_head(q, keys), by_head(k, keys),
        by_head(v, values), by_slot(chunks.mixing), None if replay else by_slot(chunks.scores),
        by_head(out, values), None if states is None else by_slot(states, values, keys), initial, final,
        slots, starts, context.cu_seqlens, context.first_chunks, k.shape[2] ** -0.5,
        REPLAY=replay, INITIAL=initial is not None, FINAL=final is not None, **tiles,
    )  # fmt: skip
    return out
