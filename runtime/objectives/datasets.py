"""What the trainer asks of a run's data, and the data of an objective that takes its records as they are."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from ...functional import InputError
from ..data import read_records
from ..data.dataset import hold_out, plural, shuffled
from ..data.records import PlainText


class Data(Protocol):
    """A run's examples. `rows` counts whatever `--batch` counts, over a whole step; batches are on the host."""

    @property
    def fingerprint(self) -> str:
        """A hash of the contents, by which a resumed run notices a change."""

    def describe(self) -> str: ...

    def steps_per_epoch(self, rows: int) -> int: ...

    def batch(self, step: int, *, rows: int, seed: int) -> Any:
        """The whole batch of a step, counted from 0. It depends on these three alone, and is made on another thread."""

    def in_order(self, rows: int) -> Iterator[Any]:
        """Every example once, for evaluation."""


@dataclass(frozen=True)
class PlainRecords:
    """Records as they were parsed. A batch is a list of them."""

    values: Sequence[Any]

    @classmethod
    def read(cls, data: Any) -> "PlainRecords":
        values = []
        for record in read_records(data):
            if isinstance(record.value, PlainText):
                raise InputError(f"{record.path} is plain text, but this objective reads records, such as JSON Lines.")
            values.append(record.value)
        return cls(values)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.values, default=str).encode()).hexdigest()

    def describe(self) -> str:
        return plural(len(self.values), "record")

    def steps_per_epoch(self, rows: int) -> int:
        return math.ceil(len(self.values) / rows)

    def batch(self, step: int, *, rows: int, seed: int) -> list[Any]:
        """The next `rows` records of one shuffle after another, so that every step is full."""
        count = len(self.values)
        places = range(step * rows, (step + 1) * rows)
        return [self.values[shuffled(count, seed, place // count)[place % count]] for place in places]

    def in_order(self, rows: int) -> Iterator[list[Any]]:
        return (list(self.values[start : start + rows]) for start in range(0, len(self.values), rows))

    def split(self, held_out: float, seed: int) -> tuple["PlainRecords", "PlainRecords"]:
        parts = hold_out(len(self.values), held_out, seed, "record")
        kept, held = (replace(self, values=[self.values[number] for number in np.sort(part)]) for part in parts)
        return kept, held
