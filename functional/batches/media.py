"""Images, clips and time series in a batch: which tokens stand for them, and the rotary positions that follow."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from ..core import tree
from ..core.context import send
from ..core.errors import InputError


@tree.record("values", "places")
@dataclass(frozen=True, eq=False)
class Media:
    """One decoded item. Make it with `config.vision.image`, `config.vision.video` or `config.time_series.series`.

    Its document holds `token` once for each of the item's vectors. Other tokens may lie between its slices.
    """

    encoder: str  # the key of the parameters that read it
    values: Tensor = field(repr=False)  # pixels [frames, H, W, 3], or the windows of a series [n, steps, channels]
    token: int
    grid: tuple[int, int, int]  # slices, and the rows and columns of tokens in each
    # Once it is packed: the flat indices of its tokens, and how many tokens its encoder makes before them in the step.
    places: Tensor | None = field(default=None, repr=False, kw_only=True)
    first_token: int = field(default=0, repr=False, kw_only=True)

    @property
    def token_count(self) -> int:
        return math.prod(self.grid)

    def digest(self) -> bytes:
        """Differs between items that differ in any value, or only in shape."""
        values = self.values.detach().cpu().contiguous()
        digest = hashlib.sha256(repr((self.encoder, self.token, self.grid, values.shape, values.dtype)).encode())
        digest.update(values.view(torch.uint8).numpy().data)
        return digest.digest()

    def to(self, device: torch.device | str) -> "Media":
        return tree.map(lambda tensor: send(tensor, device), self)


def locate(ids: Sequence[int] | np.ndarray, items: Sequence[Media], name: str = "the prompt") -> list[np.ndarray]:
    """The indices of each item's tokens in one document. Items of one placeholder take its occurrences in order."""
    if not isinstance(items, list | tuple) or not all(isinstance(item, Media) for item in items):
        raise InputError(f"the media of {name} must be a list of F.Media, such as config.vision.image(pixels) makes")
    wanted: Counter[int] = Counter()
    for item in items:
        wanted[item.token] += item.token_count
    remaining = {token: np.flatnonzero(np.asarray(ids) == token) for token in wanted}
    for token, count in wanted.items():
        if len(remaining[token]) != count:
            raise InputError(
                f"{name} holds the placeholder {token} {len(remaining[token])} times, but its media need {count}. "
                "Repeat each item's `token` `token_count` times, and cut no document inside an item."
            )
    found = []
    for number, item in enumerate(items):
        indices, remaining[item.token] = np.split(remaining[item.token], [item.token_count])
        if (np.diff(indices.reshape(item.grid[0], -1)) != 1).any():
            raise InputError(f"other tokens lie inside an image or a slice of item {number} of {name}")
        found.append(indices)
    return found


def rotary_positions(length: int, items: Sequence[Media], indices: Sequence[np.ndarray]) -> tuple[np.ndarray, int]:
    """A document's positions [3, length] along time, rows and columns, and what later tokens add to their index.

    Text advances all three axes by one. A slice spreads its tokens over rows and columns, and advances by its longer
    side. `indices` are from `locate`.
    """
    advance, within = np.ones(length, np.int32), np.zeros((3, length), np.int32)
    for item, own in zip(items, indices, strict=True):
        slices, rows, columns = item.grid
        by_slice = own.reshape(slices, -1)
        advance[own] = 0
        advance[by_slice[:, -1]] = max(rows, columns)
        within[1, by_slice], within[2, by_slice] = np.divmod(np.arange(rows * columns), columns)
    return within + (advance.cumsum(dtype=np.int32) - advance), int(advance.sum()) - length


def places_of(items: Sequence[Media]) -> Tensor:
    """The flat indices of all tokens of some packed items."""
    return torch.cat([item.places for item in items if item.places is not None])


def within(items: Sequence[Media], spans: Sequence[tuple[int, int]]) -> list[tuple[Media, ...]]:
    """For each span of a batch's flat tokens, the packed items in it, with places that count from its start."""
    places = [places_of([item]) for item in items]
    firsts = np.asarray(torch.stack([own[0] for own in places]).tolist() if items else [])
    return [
        tuple(replace(items[n], places=places[n] - start) for n in np.flatnonzero((firsts >= start) & (firsts < end)))
        for start, end in spans
    ]


def numbered(batches: Sequence[Sequence[Media]]) -> list[tuple[Media, ...]]:
    """Each micro-batch's items with their `first_token` in the step, to which dropout in an encoder is tied."""
    counts: Counter[str] = Counter()

    def number(item: Media) -> Media:
        counts[item.encoder] += item.token_count
        return replace(item, first_token=counts[item.encoder] - item.token_count)

    return [tuple(map(number, items)) for items in batches]
