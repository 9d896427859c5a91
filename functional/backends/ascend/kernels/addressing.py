"""What the Ascend kernels share: their grid, and tile addressing in the spelling that Ascend's compiler bounds.

A mask protects memory there only as `index < n` or `index >= n`, joined by `&`. Any other spelling compiles to an
access of the whole tile.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...triton.launch import launch, power_of_two

# A multiple of every chip's core count (20, 24, 40, 48), so that all cores get equal shares without our asking.
PROGRAMS = 240
WIDEST_HEAD = 128


def launch_tasks(kernel: Any, tasks: int, /, *args: Any, **sizes: Any) -> None:
    """Launch a kernel whose programs each loop over their share of `tasks`. It gets those `sizes` that it declares."""
    launch(kernel, (min(tasks, PROGRAMS),), *args, **{name: sizes[name] for name in sizes if name in kernel.arg_names})


def padded(width: int) -> int:
    """The tile width that holds `width` columns."""
    return max(16, power_of_two(width))


def token_rows(x: Tensor) -> Tensor:
    """[B, T, ...] as [B * T, width], without a copy where `x` is a run of columns of a wider tensor."""
    rows = x.flatten(2).flatten(0, 1)
    return rows if rows.stride(1) == 1 else rows.contiguous()


@triton.jit
def locate(Chunks, chunk):
    """The chunk's first token, and how many it has."""
    start = tl.load(Chunks + chunk)
    return tl.cast(start, tl.int64), tl.load(Chunks + chunk + 1) - start


@triton.jit
def load_tile(corner, stride, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """[ROWS, COLUMNS] from `corner`, with zeros beyond `rows` and `columns`."""
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return tl.load(corner + i * stride + j, mask=(i < rows) & (j < columns), other=0.0)


@triton.jit
def load_floats(corner, stride, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return load_tile(corner, stride, rows, columns, ROWS, COLUMNS).to(tl.float32)


@triton.jit
def store_tile(corner, stride, rows, columns, tile):
    i, j = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    tl.store(corner + i * stride + j, tile.to(corner.dtype.element_ty), mask=(i < rows) & (j < columns))


@triton.jit
def load_row(Row, width, BLOCK: tl.constexpr):
    """[BLOCK] in float32, with zeros beyond `width`."""
    index = tl.arange(0, BLOCK)
    return tl.load(Row + index, mask=index < width, other=0.0).to(tl.float32)


@triton.jit
def store_row(Row, width, values):
    index = tl.arange(0, values.shape[0])
    tl.store(Row + index, values.to(Row.dtype.element_ty), mask=index < width)


@triton.jit
def load_whole(corner, stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A tile of a scratch tensor, which is padded to whole tiles."""
    return tl.load(corner + tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def store_whole(corner, stride, tile):
    at = tl.arange(0, tile.shape[0])[:, None] * stride + tl.arange(0, tile.shape[1])[None, :]
    tl.store(corner + at, tile.to(corner.dtype.element_ty))
