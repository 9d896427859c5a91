"""A prompt's media in decoding, where the prompt may be read in pieces, or from the end of a cached prefix."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import functional as F
from ...functional.batches.media import locate, rotary_positions
from ...functional.core.context import send
from ...functional.ops.linear import Params
from .. import encoders
from ..config import Config


class PromptMedia:
    """The items of one prompt, with their places in it."""

    def __init__(self, ids: Any, items: Sequence[F.Media]) -> None:
        self.items = list(items)
        self.places = locate(ids.tolist() if isinstance(ids, Tensor) else ids, items)
        positions, self.offset = rotary_positions(len(ids), items, self.places)  # later tokens add it to their index
        self.end = max(int(places[-1]) for places in self.places) + 1
        self._corrections = (positions - np.arange(len(ids)) - self.offset)[:, : self.end]
        self._vectors: dict[int, Tensor] = {}  # of the items that a piece has begun, until the last one that needs them

    def corrections(self, start: int, stop: int) -> np.ndarray:
        """[3, stop - start]: what these tokens add to their index plus `offset`."""
        inside = self._corrections[:, start:stop]
        return np.pad(inside, ((0, 0), (0, stop - start - inside.shape[1])))

    def vectors(
        self, config: Config, params: Params, start: int, stop: int, run: F.Run
    ) -> list[tuple[np.ndarray, Tensor]]:
        """For each item that has tokens from `start` to `stop`, inclusive: their indices, and their vectors."""
        spans = {n: slice(*np.searchsorted(places, [start, stop + 1])) for n, places in enumerate(self.places)}
        spans = {n: span for n, span in spans.items() if span.start < span.stop}
        new = [n for n in spans if n not in self._vectors]
        known = self._vectors | dict(
            zip(new, encoders.vectors_of(config, params, [self.items[n] for n in new], run), strict=True)
        )
        self._vectors = {n: vectors for n, vectors in known.items() if self.places[n][-1] >= stop}
        return [(self.places[n][span], known[n][span]) for n, span in spans.items()]

    def forget(self) -> None:
        self._vectors = {}


class Piece(NamedTuple):
    """The part of a prompt that one prefill reads."""

    media: PromptMedia | None
    start: int
    stop: int
    adapter: Tensor | None = None  # its number, in an engine with several


class Merged(NamedTuple):
    """What media change in a prefill of T tokens."""

    corrections: Tensor  # [3, 1, T], to the rotary positions
    vectors: Tensor  # [m, D]
    own: Tensor  # [T]: the row of `vectors` that stands for each token, or -1
    following: Tensor  # [T]: the same for the token after it, which the MTP head reads

    def into(self, x: Tensor, rows: Tensor) -> Tensor:
        """The embeddings `x` [1, T, D] with these `rows` of the vectors in place."""
        return torch.where((rows >= 0)[:, None], self.vectors.index_select(0, rows.clamp(min=0)), x)


def merged(config: Config, params: Params, pieces: Sequence[Piece], run: F.Run) -> Merged | None:
    """None if all pieces come after their prompts' last item."""
    if not any(piece.media and piece.start < piece.media.end for piece in pieces):
        return None
    like = params["embed"]["weight"]
    corrections, rows, vectors, count = [], [], [like.new_zeros(1, config.hidden_size)], 1
    for media, start, stop, adapter in pieces:
        rows.append(np.full(stop + 1 - start, -1))
        corrections.append(media.corrections(start, stop) if media else np.zeros((3, stop - start), np.int64))
        its_run = dataclasses.replace(run, adapters=adapter)
        for places, values in media.vectors(config, params, start, stop, its_run) if media else ():
            rows[-1][places - start] = count + np.arange(len(places))
            vectors.append(values)
            count += len(places)
    tables = (
        np.concatenate(corrections, 1)[:, None],
        *(np.concatenate([r[cut] for r in rows]) for cut in np.s_[:-1, 1:]),
    )
    sent = [send(torch.from_numpy(table), like.device) for table in tables]
    return Merged(sent[0], torch.cat(vectors), *sent[1:])
