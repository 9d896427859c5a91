"""From lists of token ids to a batch, and back."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import tree
from ..core.compat import transforming
from ..core.context import Context
from ..core.errors import InputError
from ..core.tree import Tree
from .batch import GROUP, IGNORE, Batch, unlabelled
from .media import Media, locate, numbered, rotary_positions, within
from .row_assignment import first_fit

Ids = Sequence[int] | np.ndarray | Tensor
SideData = Mapping[str, Any]  # by name, one entry for each document
MediaLists = Sequence[Sequence[Media]]  # each document's items


def pack(
    documents: Sequence[Ids],
    length: int | None = None,
    labels: Sequence[Ids] | None = None,
    device: torch.device | str | None = None,
    *,
    per_token: SideData | None = None,
    per_document: SideData | None = None,
    groups: Ids | None = None,
    media: MediaLists | None = None,
) -> Batch:
    """Pack documents into rows. Each goes into the first row with room for it, and no document is split.

    Args:
        documents: lists of token ids.
        length: the tokens in a row. With None there is one row, which holds the documents in order.
        labels: for each document, what to predict at each token, or -100 for nothing. They default to the tokens. A
            document's first token is never a target.
        device: where the batch goes. By default it stays on the CPU.
        per_token: by name, an array [tokens, ...] for each document. `batch.per_token` has them as [B, T, ...], with
            zeros at the padding.
        per_document: by name, an array [documents, ...], for `batch.per_document`.
        groups: an integer for each document. Those of one group share a row, so no split separates them. They become
            `batch.per_document["group"]`.
        media: for each document, the `F.Media` that its placeholders stand for, in their order. A placeholder is never
            a target, and the context gets rotary positions with three axes.
    """
    if not len(documents):
        raise InputError("pack needs at least one document")
    arrays = [_as_ids(document, f"document {number}") for number, document in enumerate(documents)]
    if length is None:
        length = sum(len(array) for array in arrays)
    by_document = _document_data(per_document, groups, len(arrays))
    unit, members = ("group", by_document[GROUP].tolist()) if GROUP in by_document else ("document", range(len(arrays)))
    sizes: Counter[int] = Counter()
    for member, array in zip(members, arrays, strict=True):
        sizes[member] += len(array)
    for member, size in sizes.items():
        if size > length:
            raise InputError(f"{unit} {member} has {size} tokens, more than length={length}")
    row_of = dict(zip(sizes, first_fit(list(sizes.values()), length), strict=True))
    rows: list[list[int]] = [[] for _ in range(max(row_of.values()) + 1)]
    for number, member in enumerate(members):
        rows[row_of[member]].append(number)
    batch = _with_side_data(_assemble(arrays, labels, rows, length, media), per_token, by_document)
    return batch if device is None else batch.to(device)


def pack_rows(
    rows: Sequence[Sequence[Ids]],
    length: int,
    labels: Sequence[Sequence[Ids]] | None = None,
    *,
    per_token: SideData | None = None,
    per_document: SideData | None = None,
    groups: Ids | None = None,
    media: MediaLists | None = None,
) -> Batch:
    """Like `pack`, for documents that are already assigned to rows.

    Args:
        rows: for each row, its documents. An empty row is all padding.
        length: the tokens in a row.
        labels: as in `pack`, nested like `rows`.
        per_token: as in `pack`: not nested, but with the first row's documents first.
        per_document: likewise.
        groups: likewise. A group may span rows, but `F.split` then refuses to cut between them.
        media: likewise.
    """
    if not len(rows):
        raise InputError("pack_rows needs at least one row")
    arrays: list[np.ndarray] = []
    numbers = []
    for place, row in enumerate(rows):
        numbers.append(list(range(len(arrays), len(arrays) + len(row))))
        arrays += [_as_ids(document, f"a document of row {place}") for document in row]
        if (used := sum(len(document) for document in row)) > length:
            raise InputError(f"row {place} has {used} tokens, more than length={length}")
    flat_labels = None if labels is None else [ids for row in labels for ids in row]
    batch = _assemble(arrays, flat_labels, numbers, length, media)
    return _with_side_data(batch, per_token, _document_data(per_document, groups, len(arrays)))


def unpack(batch: Batch, values: Tree) -> list[Any]:
    """Cut `values` [B, T, ...] into one tensor for each document, in the order in which they were given.

    A tree of such tensors, as `batch.per_token` is, gives one tree for each document. `batch.media` gives each
    document's items.
    """
    if values is batch.media:
        return within(batch.media, batch.context.spans)
    leaves, structure = tree.flatten(values)
    for leaf in leaves:
        batch.context.check(leaf)
    flat = [leaf.flatten(0, 1) for leaf in leaves]
    return [tree.unflatten(structure, [leaf[start:end] for leaf in flat]) for start, end in batch.context.spans]


def _as_tensor(values: Any, name: str) -> Tensor:
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor | np.ndarray):
            return torch.stack([torch.as_tensor(value, device="cpu") for value in values])
        return torch.as_tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from None


def _document_data(per_document: SideData | None, groups: Ids | None, count: int) -> dict[str, Tensor]:
    data = {name: _as_tensor(values, f"per_document[{name!r}]") for name, values in (per_document or {}).items()}
    if GROUP in data:
        raise InputError(f"per_document[{GROUP!r}] keeps documents together. Pass it as `groups`, or rename it.")
    if groups is not None:
        data[GROUP] = _as_tensor(groups, "`groups`")
        if data[GROUP].shape != (count,) or (count and data[GROUP].is_floating_point()):
            raise InputError(f"`groups` must be {count} integers, one for each document")
    return data


def _with_side_data(batch: Batch, per_token: SideData | None, per_document: dict[str, Tensor]) -> Batch:
    laid_out = {name: _lay_out(values, f"per_token[{name!r}]", batch) for name, values in (per_token or {}).items()}
    return dataclasses.replace(batch, per_token=laid_out, per_document=per_document)


def _lay_out(by_document: Sequence[Any], name: str, batch: Batch) -> Tensor:
    """[B, T, ...] from an array [tokens, ...] for each document."""
    spans = batch.context.spans
    if not hasattr(by_document, "__len__") or len(by_document) != len(spans):
        raise InputError(f"{name} must hold an array for each of the {len(spans)} documents")
    if not spans:
        return torch.zeros(batch.tokens.shape)
    arrays = [_as_tensor(values, name) for values in by_document]
    for number, (array, (start, end)) in enumerate(zip(arrays, spans, strict=True)):
        if array.shape != (wanted := (end - start, *arrays[0].shape[1:])):
            raise InputError(f"{name} has the shape {tuple(array.shape)} for document {number}, which needs {wanted}")
    joined = torch.cat(arrays)
    places = torch.from_numpy(np.concatenate([np.arange(start, end) for start, end in spans]))
    flat = joined.new_zeros(batch.tokens.numel(), *joined.shape[1:]).index_copy(0, places, joined)
    return flat.unflatten(0, batch.tokens.shape)


def _as_ids(values: Any, name: str) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.tolist() if transforming() else values.cpu()  # NumPy cannot read a tensor under a transform
    try:
        array = np.asarray(values)
    except ValueError:  # nested to uneven depths
        array = np.asarray(None)
    if array.ndim == 1 and not array.size:
        raise InputError(f"{name} is empty")
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise InputError(f"{name} must be a flat list of integer token ids")
    return array


def _assemble(
    documents: list[np.ndarray],
    labels: Sequence[Ids] | None,
    rows: list[list[int]],
    length: int,
    media: MediaLists | None,
) -> Batch:
    if labels is not None and len(labels) != len(documents):
        raise InputError(f"there are {len(documents)} documents but {len(labels)} lists of labels")
    tokens = np.zeros(len(rows) * length, dtype=np.int64)
    targets = np.full_like(tokens, IGNORE)
    boundaries = [0]
    segments = [0] * len(documents)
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
            tokens[start : start + len(ids)] = ids
            targets[start : start + len(ids)] = wanted
        if boundaries[-1] < row * length:
            boundaries.append(row * length)
    context = Context.build(len(rows), length, boundaries, segments)
    batch = unlabelled(torch.from_numpy(tokens).view(len(rows), length), context)
    if media is not None:
        batch = _with_media(batch, documents, media)
    return batch.with_labels(torch.from_numpy(targets).view(len(rows), length))


def _with_media(batch: Batch, documents: list[np.ndarray], media: MediaLists) -> Batch:
    if not isinstance(media, list | tuple) or len(media) != len(documents):
        raise InputError(f"`media` must hold a list of items for each of the {len(documents)} documents")
    # These are `context.positions`, which NumPy could not read under a transform.
    offsets = np.concatenate([np.arange(length, dtype=np.int32) for length in batch.context.lengths])
    rope, placed = np.tile(offsets, (3, 1)), {}
    for number, (ids, items, (start, end)) in enumerate(zip(documents, media, batch.context.spans, strict=True)):
        if indices := locate(ids, items, f"document {number}"):
            rope[:, start:end], _ = rotary_positions(len(ids), items, indices)
        for item, own in zip(items, indices, strict=True):
            placed[start + own[0]] = dataclasses.replace(item.to("cpu"), places=torch.from_numpy(start + own))
    if not placed:
        return batch
    context = dataclasses.replace(batch.context, rope=torch.from_numpy(rope).unflatten(1, batch.tokens.shape))
    (items,) = numbered([[placed[first] for first in sorted(placed)]])
    return dataclasses.replace(batch, context=context, media=items)
