"""The data of post-training: tokenised pairs or prompts, and a count of the records that could not be used."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...functional import InputError
from ..data.dataset import plural
from ..data.records import Record
from ..text.attachments import ENCODER_OF
from .datasets import PlainRecords

log = logging.getLogger("deltafold")


class HeldOut(list[Any]):
    """A batch of examples that is only evaluated."""


@dataclass(frozen=True)
class Examples(PlainRecords):
    """Each value has the `items` of its media, and an `identity` that JSON can hold."""

    unit: str
    micro_steps: int = 1

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for example in self.values:
            digest.update(
                json.dumps([example.identity, [item.identity for item in example.items]], default=str).encode()
            )
        return digest.hexdigest()

    @property
    def encoders(self) -> set[str]:
        return {ENCODER_OF[item.kind] for example in self.values for item in example.items}

    def describe(self) -> str:
        return plural(len(self.values), self.unit)

    def in_order(self, rows: int) -> Iterator[HeldOut]:
        """A whole step's worth at a time, so that no mean depends on the split, and sampling stays wide."""
        return map(HeldOut, super().in_order(rows * self.micro_steps))


class Tally:
    """What happened to how many records, and to which one first."""

    def __init__(self, unit: str, cures: dict[str, str]) -> None:
        self._unit = unit
        self._cures = cures
        self._events: dict[str, tuple[int, str]] = {}

    def note(self, events: Iterable[str], record: Record) -> None:
        """Count `record` once for each kind of event."""
        for event in dict.fromkeys(events):
            count, first = self._events.get(event, (0, record.where))
            self._events[event] = count + 1, first

    def reported(self, kept: Sequence[Any]) -> Examples:
        """The examples that were `kept`, once the user has been told about the others."""
        notes = [
            f"{plural(count, self._unit)} {event} (first: {first}). {self._cures.get(event, '')}".rstrip()
            for event, (count, first) in self._events.items()
        ]
        if not kept:
            raise InputError(" ".join(["There is nothing to learn.", *notes]))
        for note in notes:
            log.warning("%s", note)
        return Examples(kept, self._unit)
