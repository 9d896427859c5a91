"""Sums over each document of a packed batch, for losses that judge whole answers."""

import torch
from torch import Tensor

from ... import functional as F
from ...functional.batches.batch import IGNORE
from ...functional.core.context import real_documents


class Documents:
    """A batch's documents, in the caller's order. A mask adds in a fixed order, where atomics would not."""

    def __init__(self, batch: F.Batch) -> None:
        context = batch.context
        starts, ends = (context.cu_seqlens[context.document_index + side, None] for side in (0, 1))
        places = torch.arange(batch.tokens.numel(), device=starts.device)
        self.labelled = batch.labels != IGNORE
        self.is_real = real_documents(context)
        self._inside = (starts <= places) & (places < ends)  # [documents, B * T]

    def __len__(self) -> int:
        return len(self._inside)

    def sum(self, values: Tensor) -> Tensor:
        """[B, T] -> [documents]."""
        return torch.where(self._inside, values.flatten(), 0).sum(1)

    def spread(self, values: Tensor) -> Tensor:
        """[documents] -> [B, T]: each token gets its document's value, and padding gets 0."""
        return torch.where(self._inside, values[:, None], 0).sum(0).view_as(self.labelled)

    def at_labels(self, values: Tensor, name: str) -> Tensor:
        """A caller's constant `values` [B, T], with 0 where there is no label."""
        if not isinstance(values, Tensor) or values.shape != self.labelled.shape:
            raise F.InputError(
                f"`{name}` must be {tuple(self.labelled.shape)}, like the batch's tokens, not {shape_of(values)}"
            )
        return torch.where(self.labelled, values.detach(), 0)


def shape_of(values: object) -> str:
    """What a message calls an argument that should have been a tensor of another shape."""
    return str(tuple(values.shape)) if isinstance(values, Tensor) else f"a {type(values).__name__}"


def check_kind(kind: str, kinds: tuple[str, ...]) -> None:
    if kind not in kinds:
        raise F.InputError(f"the loss {kind!r} is unknown. Choose one of: {', '.join(kinds)}.")
