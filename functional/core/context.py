"""Where the documents lie in a packed batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import tree
from .capture import constants
from .errors import InputError

CHUNK = 64


class Padding(NamedTuple):
    """What a context from `F.pad_batches` knows only on the device.

    Its `boundaries` and `documents` give just the numbers of segments and documents, and whether each row is one
    segment. Its `real` names every token.
    """

    is_real: Tensor  # [B, T] bool
    first_token: Tensor  # int64 scalar


@tree.record("cu_seqlens", "positions", "chunk_bounds", "first_chunks", "real", "document_index", "rope", "padding")
@dataclass(frozen=True, eq=False)
class Context:
    """Sequence metadata, built once a batch on the host and read by every layer.

    The B x T tokens, flattened, are a run of segments: the documents, and the padding at the end of each row.
    """

    rows: int
    length: int
    boundaries: tuple[int, ...]  # where each segment starts, and the total
    documents: tuple[int, ...]  # the segment of each document, in the caller's order
    cu_seqlens: Tensor  # [segments + 1] int32: `boundaries` on the device
    positions: Tensor  # [B, T] int32: each token's offset in its segment
    chunk_bounds: Tensor  # [chunks + 1] int32: every segment cut into chunks of at most CHUNK tokens
    first_chunks: Tensor  # [segments + 1] int32
    real: Tensor  # [real tokens] int64: flat indices of the tokens that are not padding
    document_index: Tensor  # [documents] int64: `documents` on the device
    first_token: int = 0  # where this batch starts in its optimizer step
    bidirectional: bool = False  # whether attention sees a document's later tokens too
    rope: Tensor | None = field(default=None, kw_only=True)  # rotary positions [B, T] or [3, B, T]; None: `positions`
    padding: Padding | None = field(default=None, kw_only=True)

    @classmethod
    def build(cls, rows: int, length: int, boundaries: Sequence[int], documents: Sequence[int]) -> "Context":
        """A context on the CPU from its segments."""
        bounds = np.asarray(boundaries, dtype=np.int64)
        sizes = np.diff(bounds)
        if len(bounds) < 2 or bounds[0] != 0 or bounds[-1] != rows * length or (sizes <= 0).any():
            raise InputError(f"segment boundaries must rise from 0 to {rows} x {length} tokens")
        if (crossing := bounds[:-1] // length != (bounds[1:] - 1) // length).any():
            first = int(crossing.argmax())
            raise InputError(
                f"the segment from token {bounds[first]} to {bounds[first + 1]} runs over the end of a row of "
                f"{length}. Every row's end must be a boundary."
            )
        if len(set(documents)) < len(documents) or not all(0 <= segment < len(sizes) for segment in documents):
            raise InputError(f"each document must be a different one of the {len(sizes)} segments")
        positions = np.arange(rows * length) - np.repeat(bounds[:-1], sizes)
        is_document = np.zeros(len(sizes), dtype=bool)
        is_document[list(documents)] = True

        def int32(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values.astype(np.int32))

        return cls(
            rows=rows,
            length=length,
            boundaries=tuple(bounds.tolist()),
            documents=tuple(int(segment) for segment in documents),
            cu_seqlens=int32(bounds),
            positions=int32(positions.reshape(rows, length)),
            chunk_bounds=int32(np.append(np.flatnonzero(positions % CHUNK == 0), rows * length)),
            first_chunks=int32(np.append(0, np.cumsum(-(-sizes // CHUNK)))),
            real=torch.from_numpy(np.flatnonzero(np.repeat(is_document, sizes))),
            document_index=torch.from_numpy(np.asarray(documents, dtype=np.int64)),
        )

    def __post_init__(self) -> None:
        shape = (self.rows, self.length)
        if self.rope is not None and tuple(self.rope.shape) not in (shape, (3, *shape)):
            raise InputError(f"rotary positions must be {shape} or {(3, *shape)}, not {tuple(self.rope.shape)}")

    @property
    def rotary_positions(self) -> Tensor:
        """The positions that rotate queries and keys: `rope`, or else each token's offset in its document."""
        return self.positions if self.rope is None else self.rope

    def _bounds(self) -> Sequence[int]:
        return self.boundaries if self.padding is None else self.cu_seqlens.tolist()

    @property
    def lengths(self) -> list[int]:
        """The number of tokens in each segment. After `F.pad_batches`, this waits for the device."""
        return [end - start for start, end in pairwise(self._bounds())]

    @property
    def spans(self) -> list[tuple[int, int]]:
        """Each document's flat start and end, in the caller's order."""
        bounds = self._bounds()
        return [(bounds[segment], bounds[segment + 1]) for segment in document_segments(self)]

    def check(self, x: Tensor) -> None:
        """Raise unless `x` is [B, T, ...] on this context's device."""
        if tuple(x.shape[:2]) != (self.rows, self.length):
            raise InputError(
                f"a tensor of shape {tuple(x.shape)} does not fit a context of {self.rows} rows of {self.length} "
                "tokens. Build the tokens and their context together with F.pack."
            )
        if x.device != self.positions.device:
            raise InputError(f"a tensor is on {x.device}, but its context is on {self.positions.device}. Use batch.to.")

    def to(self, device: torch.device | str) -> "Context":
        return tree.map(lambda tensor: send(tensor, device), self)


def document_segments(context: Context) -> Sequence[int]:
    return context.documents if context.padding is None else context.document_index.tolist()


def real_documents(context: Context) -> Tensor:
    """[documents] bool: False for the empty ones that `F.pad_batches` has added. The host need not wait for it."""
    return context.cu_seqlens[context.document_index + 1] > context.cu_seqlens[context.document_index]


def longest_segment(context: Context) -> int:
    """A bound on the segments' lengths, for which the host need not wait."""
    return max(context.lengths) if context.padding is None else context.length


def has_whole_rows(context: Context) -> bool:
    """Whether each row is one segment, so that attention needs no boundaries. It reads nothing from the device."""
    return context.boundaries[: context.rows + 1] == tuple(row * context.length for row in range(context.rows + 1))


def require_unpadded(context: Context, what: str) -> None:
    if context.padding is not None:
        raise InputError(f"{what} cannot take a batch that F.pad_batches has padded. Pad last.")


def send(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Copy to `device`. From the host, go through pinned memory, so that the host need not wait for the device."""
    if tensor.device.type == "cpu" and torch.device(device).type not in ("cpu", "meta"):
        if (capturing := constants.get()) is not None:
            return capturing.add(tensor, device)
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def shift_left(x: Tensor, steps: int, context: Context, fill: float = 0) -> Tensor:
    """`x[t + steps]` for each token of `x` [B, T, ...], or `fill` where that lies beyond the token's document."""
    inside = context.positions.roll(-steps, 1) == context.positions + steps
    return torch.where(inside.view(*inside.shape, *(1,) * (x.ndim - 2)), x.roll(-steps, 1), fill)
