"""From lists of token ids to a batch, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.context import Context
from ..core.errors import InputError
from .batch import IGNORE, Batch, unlabelled

Ids = Sequence[int] | np.ndarray | Tensor


def pack(
    documents: Sequence[Ids],
    length: int | None = None,
    labels: Sequence[Ids] | None = None,
    device: torch.device | str | None = None,
) -> Batch:
    """Pack documents into rows of `length` tokens, or with no `length` into one row, in order. None is ever split.

    `labels` line up with the documents' tokens, and default to them. A document's first token is never a target.
    """
    if not len(documents):
        raise InputError("pack needs at least one document")
    arrays = [_as_ids(document, f"document {number}") for number, document in enumerate(documents)]
    if length is None:
        length = sum(len(array) for array in arrays)
    rows: list[list[int]] = []
    free: list[int] = []
    for number, array in enumerate(arrays):
        if len(array) > length:
            raise InputError(f"document {number} has {len(array)} tokens, more than length={length}")
        row = next((row for row, room in enumerate(free) if room >= len(array)), len(rows))
        if row == len(rows):
            rows.append([])
            free.append(length)
        rows[row].append(number)
        free[row] -= len(array)
    batch = _assemble(arrays, labels, rows, length)
    return batch if device is None else batch.to(device)


def pack_rows(rows: Sequence[Sequence[Ids]], length: int, labels: Sequence[Sequence[Ids]] | None = None) -> Batch:
    """Like `pack`, for documents that are already assigned to rows. An empty row is all padding."""
    if not len(rows):
        raise InputError("pack_rows needs at least one row")
    arrays: list[np.ndarray] = []
    numbers = []
    for place, row in enumerate(rows):
        numbers.append(list(range(len(arrays), len(arrays) + len(row))))
        arrays += [_as_ids(document, f"a document of row {place}") for document in row]
        if (used := sum(len(document) for document in row)) > length:
            raise InputError(f"row {place} has {used} tokens, more than length={length}")
    return _assemble(arrays, None if labels is None else [ids for row in labels for ids in row], numbers, length)


def unpack(batch: Batch, values: Tensor) -> list[Tensor]:
    """Cut `values` [B, T, ...] into one tensor for each document, in the order in which they were given."""
    batch.context.check(values)
    flat = values.flatten(0, 1)
    return [flat[start:end] for start, end in batch.context.spans]


def _as_ids(values: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    except ValueError:  # nested to uneven depths
        array = np.asarray(None)
    if array.ndim == 1 and not array.size:
        raise InputError(f"{name} is empty")
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise InputError(f"{name} must be a flat list of integer token ids")
    return array


def _assemble(documents: list[np.ndarray], labels: Sequence[Ids] | None, rows: list[list[int]], length: int) -> Batch:
    if labels is not None and len(labels) != len(documents):
        raise InputError(f"there are {len(documents)} documents but {len(labels)} lists of labels")
    tokens = np.zeros(len(rows) * length, dtype=np.int64)
    targets = np.full_like(tokens, IGNORE)
    boundaries, segments = [0], [0] * len(documents)
    for row, numbers in enumerate(rows, 1):
        for number in numbers:
            ids = documents[number]
            wanted = ids if labels is None else _as_ids(labels[number], f"the label list of document {number}")
            if len(wanted) != len(ids):
                raise InputError(f"document {number} has {len(ids)} tokens but {len(wanted)} labels")
            if ids.min() < 0:
                raise InputError(f"document {number} holds the negative token id {ids.min()}")
            segments[number] = len(boundaries) - 1
            start = boundaries[-1]
            boundaries.append(start + len(ids))
            tokens[start : start + len(ids)], targets[start : start + len(ids)] = ids, wanted
        if boundaries[-1] < row * length:
            boundaries.append(row * length)
    context = Context.build(len(rows), length, boundaries, segments)
    batch = unlabelled(torch.from_numpy(tokens).view(len(rows), length), context)
    return batch.with_labels(torch.from_numpy(targets).view(len(rows), length))
