"""What the Ascend kernels share: their grid, and tile addressing in the spelling that Ascend's compiler bounds.

A mask protects memory there only as `index < n` or `index >= n`, joined by `&`. Any other spelling compiles to an
access of the whole tile.
"""

import triton
import triton.language as tl

# A multiple of every chip's core count (20, 24, 40, 48), so that all cores get equal shares without our asking.
PROGRAMS = 240


def spread(tasks: int) -> tuple[int]:
    """The grid of a kernel whose programs each loop over their share of `tasks`."""
    return (min(tasks, PROGRAMS),)


@triton.jit
def load_tile(corner, stride, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """[ROWS, COLUMNS] from `corner`, with zeros beyond `rows` and `columns`."""
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return tl.load(corner + i * stride + j, mask=(i < rows) & (j < columns), other=0.0)


@triton.jit
def store_tile(corner, stride, rows, columns, tile):
    i, j = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    tl.store(corner + i * stride + j, tile.to(corner.dtype.element_ty), mask=(i < rows) & (j < columns))


@triton.jit
def load_whole(corner, stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A tile of a scratch tensor, which is padded to whole tiles."""
    return tl.load(corner + tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def store_whole(corner, stride, tile):
    at = tl.arange(0, tile.shape[0])[:, None] * stride + tl.arange(0, tile.shape[1])[None, :]
    tl.store(corner + at, tile.to(corner.dtype.element_ty))
