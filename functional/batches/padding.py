"""Batches whose tensors have one of a few shapes, so that a captured graph serves documents of any lengths."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.context import CHUNK, Context, Padding, has_whole_rows, require_unpadded
from ..core.errors import InputError
from .batch import Batch

FEWEST_DOCUMENTS = 8
LABEL_STEPS = 8  # how many different numbers of labels a shape of batch can have


def pad_batches(batches: Sequence[Batch]) -> list[Batch]:
    """A step's micro-batches with their tables padded to common sizes, for `F.jit`. Losses and gradients stay.

    Do it last, after `F.split` or `F.normalize`. Empty documents fill the number of documents up to a power of two, and
    get zeros in `per_document`. Labels of weight zero fill theirs up to a multiple of an eighth of the tokens.
    """
    if not batches or not all(isinstance(batch, Batch) for batch in batches):
        raise InputError("pad_batches takes a list of one or more F.Batch")
    most = max(len(batch.context.documents) for batch in batches)
    documents = max(FEWEST_DOCUMENTS, 1 << (most - 1).bit_length())
    labels = max(len(batch.targets.index) for batch in batches)
    padded, first_token = [], 0
    for batch in batches:
        step = math.ceil(batch.tokens.numel() / LABEL_STEPS)
        # The first token of a row is never a label, so repeating its index adds nothing to a loss.
        index = pad_rows(batch.targets.index, max(math.ceil(labels / step), 1) * step)
        padded.append(
            dataclasses.replace(
                batch,
                targets=dataclasses.replace(batch.targets, index=index),
                context=padded_context(batch.context, documents, first_token),
                per_document={name: pad_rows(values, documents) for name, values in batch.per_document.items()},
            )
        )
        first_token += batch.tokens.numel()
    return padded


def pad_rows(x: Tensor, count: int, value: float = 0) -> Tensor:
    """`x` with rows of `value` after it, up to `count`."""
    return torch.cat([x, x.new_full((count - len(x), *x.shape[1:]), value)])


def padded_context(context: Context, documents: int, first_token: int) -> Context:
    require_unpadded(context, "F.pad_batches")
    tokens, device = context.rows * context.length, context.positions.device
    held, new = len(context.boundaries) - 1, documents - len(context.documents)
    segments = documents + max(context.rows, held - len(context.documents))  # each row may end in padding
    is_real = torch.zeros(tokens, dtype=torch.bool, device=device).index_fill(0, context.real, True)
    # The host's fields are part of a graph's signature, so they must be the same for all batches of this size. Only
    # whole rows keep their boundaries, and get a graph of their own, since attention over them is faster. Other batches
    # begin with an empty segment, so that they are never mistaken for whole rows.
    known = context.boundaries if has_whole_rows(context) else (0, 0)
    return dataclasses.replace(
        context,
        boundaries=(*known, *[tokens] * (segments + 1 - len(known))),
        documents=tuple(range(documents)),
        first_token=first_token,
        cu_seqlens=pad_rows(context.cu_seqlens, segments + 1, tokens),
        chunk_bounds=pad_rows(context.chunk_bounds, tokens // CHUNK + segments + 1, tokens),
        first_chunks=pad_rows(context.first_chunks, segments + 1, len(context.chunk_bounds) - 1),
        real=torch.arange(tokens, device=device),
        document_index=torch.cat([context.document_index, torch.arange(held, held + new, device=device)]),
        padding=Padding(is_real.view(context.rows, context.length), torch.tensor(context.first_token, device=device)),
    )
