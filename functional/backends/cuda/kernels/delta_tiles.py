"""How the delta rule's tiles move: through TMA on an H100 or a B200, and through pointers on other GPUs.

Triton can turn a descriptor into pointers by itself. But it then knows neither the strides nor the alignment, loads
each value alone, and spills most registers.
"""

from functools import cache
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ....core.context import CHUNK
from ...triton.gpus import gpu_of
from ...triton.tiling import ALIGNMENT, wide
from .ragged import create_ragged_descriptor, to_ragged_indices

UNIT_BITS = tl.constexpr(8 * ALIGNMENT)


class Matrices(NamedTuple):
    """A stack of matrices for pointers: a head's tokens, or a slot. All fields after the first two are constants."""

    base: Tensor
    units: int  # from one matrix to the next, in units of 16 bytes, so that the compiler sees the alignment
    row_stride: tl.constexpr
    height: tl.constexpr
    width: tl.constexpr
    tile_rows: tl.constexpr
    tile_columns: tl.constexpr


Tiled: TypeAlias = TensorDescriptor | Matrices


@cache
def _layout(
    device: torch.device, dtype: torch.dtype,
    shape: tuple[int, ...], strides: tuple[int, ...], block: tuple[int, ...], ragged: bool,
) -> dict[str, Any] | tuple[Any, ...]:  # fmt: skip
    """A descriptor's fields, or those of `Matrices`. Making them takes longer than a launch, so it is done once."""
    if not gpu_of(device).has_large_matmuls:
        sizes = (strides[-2], *shape[-2:], *block[-2:])
        return strides[0] * dtype.itemsize // ALIGNMENT, *map(tl.constexpr, sizes)
    like = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    if ragged:
        return vars(create_ragged_descriptor(like, list(block), ragged_dim=1))
    return vars(TensorDescriptor(like, [2**31 - 1, *shape[1:]], list(strides), list(block)))


def _describe(x: Tensor, *layout: Any) -> Tiled:
    fields = _layout(x.device, x.dtype, *layout)
    if isinstance(fields, tuple):
        return Matrices(x, *fields)
    descriptor = object.__new__(TensorDescriptor)
    descriptor.__dict__ = {**fields, "base": x}
    return descriptor


def by_head(x: Tensor, width: int) -> Tiled:
    """[N, H, D] in [CHUNK, width] tiles, each clipped at the end of its run of tokens."""
    (_, heads, dim), (token_stride, head_stride, _) = x.shape, x.stride()
    return _describe(x, (heads, 1, dim), (head_stride, token_stride, 1), (1, CHUNK, width), True)


def by_slot(x: Tensor, rows: int = CHUNK, columns: int = CHUNK) -> Tiled:
    """A contiguous [chunks, Hv, R, S] in [rows, columns] tiles. A slot is one chunk of one value head."""
    *_, height, width = x.shape
    return _describe(x, (1, height, width), (height * width, width, 1), (1, rows, columns), False)


def by_row(x: Tensor) -> Tiled:
    """A contiguous [..., CHUNK], one row at a time."""
    return _describe(x, (1, CHUNK), (CHUNK, 1), (1, CHUNK), False)


@triton.jit
def _pointers(X, matrix, first, count, row, column):
    """Pointers to a tile from `row` of the `count` rows that start at `first`, and their mask."""
    rows, columns = tl.arange(0, X.tile_rows)[:, None], tl.arange(0, X.tile_columns)[None, :]
    corner = wide(matrix) * X.units * (UNIT_BITS // X.base.dtype.element_ty.primitive_bitwidth)
    corner += wide(first + row) * X.row_stride + column
    live = rows < count - row
    if X.width % X.tile_columns != 0:
        live &= columns < X.width - column
    return X.base + corner + (rows * X.row_stride + columns), live


@triton.jit
def _slot_pointers(Slots, slot, row):
    whole: tl.constexpr = Slots.height % Slots.tile_rows == 0 and Slots.width % Slots.tile_columns == 0
    at, live = _pointers(Slots, slot, 0, Slots.height, row, 0)
    if whole:
        live = tl.full(live.shape, True, tl.int1)
    return at, live


@triton.jit
def load_rows(Heads, first, count, head, row, column):
    """A tile from `row` of the `count` tokens that start at `first`, with zeros beyond them."""
    if isinstance(Heads, tl.tensor_descriptor):
        outer, end, start = to_ragged_indices(first, count, row)
        tile = Heads.load([outer, end, head, start, column])
        return tile.reshape(tile.shape[3], tile.shape[4])
    else:
        at, live = _pointers(Heads, head, first, count, row, column)
        return tl.load(at, mask=live, other=0.0)


@triton.jit
def store_rows(Heads, first, count, head, row, column, tile):
    if isinstance(Heads, tl.tensor_descriptor):
        outer, end, start = to_ragged_indices(first, count, row)
        Heads.store([outer, end, head, start, column], tile.reshape(1, 1, 1, tile.shape[0], tile.shape[1]))
    else:
        at, live = _pointers(Heads, head, first, count, row, column)
        tl.store(at, tile, mask=live)


@triton.jit
def load_slot(Slots, slot, row=0):
    if isinstance(Slots, tl.tensor_descriptor):
        tile = Slots.load([slot, row, 0])
        return tile.reshape(tile.shape[1], tile.shape[2])
    else:
        at, live = _slot_pointers(Slots, slot, row)
        return tl.load(at, mask=live, other=0.0)


@triton.jit
def store_slot(Slots, slot, row, tile):
    if isinstance(Slots, tl.tensor_descriptor):
        Slots.store([slot, row, 0], tile.reshape(1, tile.shape[0], tile.shape[1]))
    else:
        at, live = _slot_pointers(Slots, slot, row)
        tl.store(at, tile, mask=live)


@triton.jit
def load_row(Rows, row):
    """[1, CHUNK]."""
    if isinstance(Rows, tl.tensor_descriptor):
        return Rows.load([row, 0])
    else:
        return tl.load(Rows.base + wide(row) * Rows.width + tl.arange(0, Rows.width))[None, :]


@triton.jit
def as_element_of(X, tile):
    if isinstance(X, tl.tensor_descriptor):
        return tile.to(X.dtype)
    else:
        return tile.to(X.base.dtype.element_ty)
