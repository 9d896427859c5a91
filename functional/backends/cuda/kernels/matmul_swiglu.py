"""SwiGLU as the last step of the matmul before it, in each direction, while the tile is in registers. For Hopper.

forward     base = x @ gate_up.T = [gate | up]      y = silu(gate) * up
backward    dy = d_out @ down                       d_base, and y again, from dy and base
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...triton.launch import launch
from ...triton.tiling import multiprocessors, sigmoid, silu_slope, wide
from .hopper_matmul import DEPTH, aligned, halves, suits, tiled

FORWARD = {"ROWS": 128, "COLUMNS": 128, "num_warps": 8, "num_stages": 3}
BACKWARD = {"ROWS": 128, "COLUMNS": 256, "num_warps": 8, "num_stages": 4}
WIDEST = 2048  # of `x`. There the forward only equals cuBLAS and a separate pass
NEEDS = (
    f"it needs plain bfloat16 weights on an H100 or H200, a width up to {WIDEST}, and an MLP size that is a multiple "
    f"of {BACKWARD['COLUMNS']}"
)


@triton.jit
def _activate(Base, Y, gate, up, row, column, F: tl.constexpr):
    Base.store([row, column], gate.to(Base.dtype))
    Base.store([row, F + column], up.to(Base.dtype))
    Y.store([row, column], (gate * sigmoid(gate) * up).to(Y.dtype))


@triton.jit(do_not_specialize=["count"])
def matmul_swiglu_forward(
    Like, X, Weight, Base, Y, count,
    F: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`Like` only tells `launch` the device. A tile holds the same columns of `gate` and of `up`."""
    BLOCKS: tl.constexpr = F // COLUMNS
    for tile in tl.range(tl.program_id(0), tl.cdiv(count, ROWS) * BLOCKS, tl.num_programs(0), flatten=True):
        row, column = tile // BLOCKS * ROWS, tile % BLOCKS * COLUMNS
        both = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
        for step in range((D + DEPTH - 1) // DEPTH):
            weight = Weight.load([0, column, step * DEPTH]).reshape(2 * COLUMNS, DEPTH)
            both = tl.dot(X.load([row, step * DEPTH]), tl.trans(weight), both)
        gate, up = halves(both)
        gate_left, gate_right = halves(gate)
        up_left, up_right = halves(up)
        _activate(Base, Y, gate_left, up_left, row, column, F)
        _activate(Base, Y, gate_right, up_right, row, column + COLUMNS // 2, F)


@triton.jit
def _pull_back(Base, DBase, Y, dy, row, column, count, F: tl.constexpr, REPLAY: tl.constexpr, PARTS: tl.constexpr):
    """The tile in PARTS runs of columns, one after another, so that nothing spills."""
    if PARTS > 1:
        left, right = halves(dy)
        _pull_back(Base, DBase, Y, left, row, column, count, F, REPLAY, PARTS // 2)
        _pull_back(Base, DBase, Y, right, row, column + left.shape[1], count, F, REPLAY, PARTS // 2)
    else:
        kind: tl.constexpr = dy.dtype
        rows, cols = tl.arange(0, dy.shape[0])[:, None], tl.arange(0, dy.shape[1])[None, :]
        corner, at, live = wide(row) * (2 * F) + column, rows * (2 * F) + cols, rows < count - row
        gate = tl.load(Base + corner + at, mask=live).to(tl.float32)
        up = tl.load(Base + corner + F + at, mask=live).to(tl.float32)
        opening = sigmoid(gate)
        tl.store(DBase + corner + at, (dy.to(tl.float32) * up * silu_slope(gate, opening)).to(kind), mask=live)
        tl.store(DBase + corner + F + at, (dy.to(tl.float32) * gate * opening).to(kind), mask=live)
        if REPLAY:
            tl.store(Y + (wide(row) * F + column) + (rows * F + cols), (gate * opening * up).to(kind), mask=live)


@triton.jit(do_not_specialize=["count"])
def matmul_swiglu_backward(
    Base, DOut, Weight, DBase, Y, count, REPLAY: tl.constexpr,
    F: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = F // COLUMNS
    for tile in tl.range(tl.program_id(0), tl.cdiv(count, ROWS) * BLOCKS, tl.num_programs(0), flatten=True):
        row, column = tile // BLOCKS * ROWS, tile % BLOCKS * COLUMNS
        dy = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range((D + DEPTH - 1) // DEPTH):
            dy = tl.dot(DOut.load([row, step * DEPTH]), Weight.load([step * DEPTH, column]), dy)
        _pull_back(Base, DBase, Y, dy.to(Base.dtype.element_ty), row, column, count, F, REPLAY, PARTS=4)


def fits(x: Tensor, gate_up: Tensor, down: Tensor) -> bool:
    """For `x` [N, D], `gate_up` [2 F, D] and `down` [D, F]."""
    if not suits(x, gate_up, down):
        return False
    width, size = down.shape
    matched = x.shape[1] == width and gate_up.shape == (2 * size, width)
    return matched and width <= WIDEST and size % BACKWARD["COLUMNS"] == 0


def forward(x: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
    """`base` [N, 2 F] and `y` [N, F]."""
    (count, width), size = x.shape, gate_up.shape[0] // 2
    base, y = x.new_empty((count, 2 * size)), x.new_empty((count, size))
    rows, columns = FORWARD["ROWS"], FORWARD["COLUMNS"]
    weight = TensorDescriptor(aligned(gate_up), [2, size, width], [size * width, width, 1], [2, columns, DEPTH])
    launch(
        matmul_swiglu_forward, (multiprocessors(x.device),),
        x, tiled(x, rows, DEPTH), weight, tiled(base, rows, columns // 2), tiled(y, rows, columns // 2), count,
        F=size, D=width, DEPTH=DEPTH, **FORWARD,
    )  # fmt: skip
    return base, y


def backward(d_out: Tensor, down: Tensor, base: Tensor, replay: bool) -> tuple[Tensor, Tensor | None]:
    """The gradient of `base`, and with `replay` the forward's `y` again."""
    count, (width, size) = base.shape[0], down.shape
    d_base, y = base.new_empty(base.shape), (base.new_empty((count, size)) if replay else None)
    launch(
        matmul_swiglu_backward, (multiprocessors(base.device),),
        base, tiled(d_out, BACKWARD["ROWS"], DEPTH), tiled(down, DEPTH, BACKWARD["COLUMNS"]), d_base, y, count,
        REPLAY=replay, F=size, D=width, DEPTH=DEPTH, **BACKWARD,
    )  # fmt: skip
    return d_base, y
