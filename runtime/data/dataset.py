"""Prepared documents, packed into rows and served as batches. Any step's batch follows from the seed alone."""

from __future__ import annotations

import copy
import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...functional import Batch, pack_rows
from ...functional.batches.row_assignment import best_fit
from ...functional.core.errors import InputError
from ..media import Item, Processor
from ..settings import checked_number
from ..text.attachments import SERIES, STAND_INS
from .documents import CONTROL_TOKENS, SKIPPED_AS_EMPTY, SKIPPED_BY_TRUNCATION, SKIPPED_INSIDE_MEDIA, TRUNCATED
from .mixing import draws, shares_of
from .records import Record, place
from .store import Store


class StoredDocument(NamedTuple):
    """A document, as it is read for a batch."""

    tokens: np.ndarray
    labels: np.ndarray
    media: list[Item]
    where: str  # its record's file and line, if it has media


Row = list[StoredDocument]


class Share(NamedTuple):
    """The rows of each batch that one data rank takes. Only their media are decoded."""

    rank: int
    ranks: int

    def has(self, row: int, rows: int) -> bool:
        return row // math.ceil(rows / self.ranks) == self.rank


WHOLE = Share(0, 1)


@dataclass(frozen=True)
class Counts:
    records: int  # that are learned from
    tokens: int
    targets: int  # tokens that the loss is taken over
    # These three are of the files as a whole, also after a split.
    truncated: int
    skipped: int
    with_control_tokens: int


class Dataset:
    """Rows of `length` tokens, each holding whole documents. `len` is the number of rows."""

    def __init__(
        self,
        store: Store,
        sources: list[list[Path]],
        length: int,
        members: np.ndarray | None = None,
        held_out: bool = False,
        *,
        processor: Processor = Processor(),
    ) -> None:
        """`sources` has the files of each name that was given. `members` are the store's documents that belong here."""
        self.length = length
        self.processor = processor
        self._share = WHOLE
        self._store = store
        self._sources = sources
        self._files = [path for source in sources for path in source]
        self._held_out = held_out
        self._members = np.arange(len(store.documents)) if members is None else members

    def __len__(self) -> int:
        return len(self._rows[1]) - 1

    @cached_property
    def counts(self) -> Counts:
        events = self._store.summary["events"]
        return Counts(
            records=1 + int(np.count_nonzero(np.diff(self._column("record")))),
            tokens=int(self._column("size").sum()),
            targets=int(self._column("targets").sum()),
            truncated=events.get(TRUNCATED, 0),
            skipped=sum(
                events.get(event, 0) for event in (SKIPPED_AS_EMPTY, SKIPPED_BY_TRUNCATION, SKIPPED_INSIDE_MEDIA)
            ),
            with_control_tokens=events.get(CONTROL_TOKENS, 0),
        )

    @cached_property
    def media_counts(self) -> dict[str, int]:
        """How many items there are of each kind that occurs."""
        counts = self._column("items").sum(0).tolist()
        return {kind: count for kind, count in zip(STAND_INS, counts, strict=True) if count}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the tokens, labels, media and row length. The files' names, formats and encodings play no part."""
        digest = hashlib.sha256(f"{self._store.summary['content']} {self.length}".encode())
        digest.update(self._members.tobytes())
        return digest.hexdigest()

    def describe(self) -> str:
        counts = self.counts
        documents = len(self._members)
        records = plural(counts.records, "record")
        sizes = (
            f"{records if documents == counts.records else f'{documents:,} documents cut from {records}'}"
            f"{with_media(self.media_counts)}, "
            f"{plural(counts.tokens, 'token')} ({counts.targets:,} learned) in "
            f"{plural(len(self), 'row')} of {self.length:,}, {counts.tokens / (len(self) * self.length):.1%} full"
        )
        if self._held_out:  # the other counts are of the whole files, and the training part gives them
            return sizes
        return (
            f"{sizes}; {counts.truncated:,} truncated, {counts.skipped:,} skipped, "
            f"{counts.with_control_tokens:,} with control tokens as text"
        )

    def steps_per_epoch(self, rows: int) -> int:
        return _steps_for(len(self), rows)

    def batch(self, step: int, *, rows: int, seed: int) -> Batch:
        """The whole batch [rows, length] of a step, counted from 0. An epoch's last one is filled with empty rows."""
        epoch, index = divmod(step, self.steps_per_epoch(rows))
        chosen = shuffled(len(self), seed, epoch)[index * rows : (index + 1) * rows]
        return self.packed(map(self.row, chosen), rows)

    def in_order(self, rows: int) -> Iterator[Batch]:
        """Every row once, unshuffled, for evaluation. The last batch is filled with empty rows."""
        for step in range(self.steps_per_epoch(rows)):
            yield self.packed(map(self.row, range(len(self))[step * rows : (step + 1) * rows]), rows)

    def decoding(self, share: Share) -> Dataset:
        """The same data for one rank, in whose batches the media of other ranks' rows have no values."""
        dataset = copy.copy(self)
        dataset._share = share
        return dataset

    def packed(self, chosen: Iterable[Row], rows: int) -> Batch:
        filled = list(chosen)
        filled += [[] for _ in range(rows - len(filled))]
        tokens = [[document.tokens for document in row] for row in filled]
        labels = [[document.labels for document in row] for row in filled]
        wanted = [(d.media, d.where, self._share.has(number, rows)) for number, row in enumerate(filled) for d in row]
        return pack_rows(tokens, self.length, labels=labels, media=self.processor.decode_each(wanted))

    def split(self, held_out: float, seed: int = 0) -> tuple[Dataset, Dataset]:
        """Training and held-out data. `held_out` is a share of the documents if below 1, and else their number."""
        kept, held = hold_out(len(self._members), held_out, seed, "document")
        part = partial(Dataset, self._store, self._sources, self.length, processor=self.processor)
        return part(self._members[np.sort(kept)]), part(self._members[np.sort(held)], held_out=True)

    def mix(self, weights: Sequence[float]) -> Mixture:
        """The same documents, with each source's share of the rows in proportion to its weight."""
        if len(weights) != len(self._sources):
            raise InputError(
                f"{plural(len(weights), 'data weight')} cannot be matched with {plural(len(self._sources), 'source')} "
                "of data. Give one weight for each file, folder or pattern, in the same order"
            )
        weights = [checked_number("the data weight", weight, float, above=0) for weight in weights]
        if len({path.resolve() for path in self._files}) < len(self._files):
            raise InputError("with data weights, no file may be given twice. Give it once, with a larger weight")
        source_of_file = np.repeat(np.arange(len(self._sources)), list(map(len, self._sources)))
        source_of_member = source_of_file[self._column("file")]
        parts = {}
        for number, files in enumerate(self._sources):
            name = f"{files[0]} and {plural(len(files) - 1, 'more file')}" if files[1:] else str(files[0])
            if not len(members := self._members[source_of_member == number]):
                raise InputError(f"{name} has a data weight, but all its records are skipped or held out")
            parts[name] = Dataset(self._store, self._sources, self.length, members, processor=self.processor)
        return Mixture(self, parts, weights)

    def records(self) -> Iterator[Record]:
        """Each record's (tokens, labels) in the files' order. A text that was cut into rows is whole again."""
        return (record for record, _ in self.records_and_media())

    def records_and_media(self) -> Iterator[tuple[Record, list[Item]]]:
        table = self._store.documents
        for _, group in groupby(self._members, lambda index: table[index]["record"]):
            members = list(map(int, group))
            tokens, labels = map(np.concatenate, zip(*map(self._store.read, members), strict=True))
            yield Record((tokens, labels), *self._place(members[0])), self._store.media(members[0])

    def _place(self, index: int) -> tuple[Path, int]:
        document = self._store.documents[index]
        return self._files[document["file"]], int(document["line"])

    def _column(self, name: str) -> np.ndarray:
        return self._store.documents[name][self._members]

    @cached_property
    def _rows(self) -> tuple[np.ndarray, np.ndarray]:
        return best_fit(self._column("size"), self.length)

    def row(self, number: int) -> Row:
        order, starts = self._rows
        return [self._read(index) for index in self._members[order[starts[number] : starts[number + 1]]]]

    def _read(self, index: int) -> StoredDocument:
        media = self._store.media(index)
        return StoredDocument(*self._store.read(index), media, place(*self._place(index)) if media else "")


class Mixture:
    """Draws rows from several datasets in fixed shares. Each goes through its own epochs, at its own pace.

    An epoch of the mixture has as many rows as the datasets have together.
    """

    def __init__(self, whole: Dataset, parts: dict[str, Dataset], weights: Sequence[float]) -> None:
        self.media_counts = whole.media_counts
        self._whole = whole
        self._names = list(parts)
        self._parts = list(parts.values())
        self._shares = shares_of(weights)
        self._shuffled = lru_cache(2 * len(parts))(shuffled.__wrapped__)

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    @cached_property
    def fingerprint(self) -> str:
        described = [(part.fingerprint, str(share)) for part, share in zip(self._parts, self._shares, strict=True)]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()

    def describe(self) -> str:
        lines = [self._whole.describe()]
        for name, part, share in zip(self._names, self._parts, map(float, self._shares), strict=True):
            lines.append(
                f"  {share:.1%} of the rows from {name}: {plural(part.counts.records, 'record')} in "
                f"{plural(len(part), 'row')}, each seen {share * len(self) / len(part):.3g} times an epoch"
            )
        return "\n".join(lines)

    def steps_per_epoch(self, rows: int) -> int:
        return _steps_for(len(self), rows)

    def batch(self, step: int, *, rows: int, seed: int) -> Batch:
        """The whole batch [rows, length] of a step, counted from 0. No row is empty."""
        chosen = []
        for source, drawn in islice(draws(self._shares, step * rows), rows):
            part = self._parts[source]
            epoch, index = divmod(drawn, len(part))
            chosen.append(part.row(self._shuffled(len(part), seed, f"source {source} epoch {epoch}")[index]))
        return self._whole.packed(chosen, rows)

    def in_order(self, rows: int) -> Iterator[Batch]:
        return self._whole.in_order(rows)

    def decoding(self, share: Share) -> Mixture:
        mixture = copy.copy(self)
        mixture._whole = self._whole.decoding(share)
        return mixture


def with_media(counts: Mapping[str, int]) -> str:
    """Such as " with 3 images and 1 video", or nothing."""
    listed = [f"{count:,} {kind}" if kind == SERIES else plural(count, kind) for kind, count in counts.items()]
    return f" with {' and '.join(listed)}" if listed else ""


def _steps_for(count: int, rows: int) -> int:
    if rows < 1:
        raise InputError(f"a batch needs at least one row, not {rows}")
    return math.ceil(count / rows)


def steps_in(epochs: float, steps_per_epoch: int) -> int:
    return math.ceil(round(epochs * steps_per_epoch, 6)) or 1  # 0.1 * 30 is a little above 3


def hold_out(total: int, held_out: float, seed: int, noun: str) -> tuple[np.ndarray, np.ndarray]:
    """The numbers that are kept and those that are held out, of `total` things called `noun`."""
    count = max(1, round(held_out * total)) if 0 < held_out < 1 else held_out
    if not 0 < count < total or count != int(count):
        raise InputError(
            f"cannot hold out {held_out:g} of {plural(total, noun)}. "
            "Give a share between 0 and 1, or a number that leaves some to train on"
        )
    held, kept = np.split(shuffled(total, seed, "split"), [int(count)])
    return kept, held


@lru_cache(maxsize=2)
def shuffled(count: int, seed: int, purpose: int | str) -> np.ndarray:
    # NumPy promises a bit generator's stream for good, but not its shuffles, and a resumed run may have a newer NumPy.
    key = hashlib.sha256(f"{seed} {purpose}".encode()).digest()
    return np.argsort(np.random.PCG64(int.from_bytes(key, "little")).random_raw(count), kind="stable")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
