"""Files in, a dataset or a stream of batches out."""

import hashlib
import itertools
import logging
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...functional import Batch
from ...functional.core.errors import InputError
from ..text import Tokenizer
from . import store
from .dataset import Dataset, plural, steps_in
from .documents import SKIPPED_BY_TRUNCATION, TRUNCATED, Encoder
from .files import Paths, find_files, open_binary
from .prefetching import prefetch
from .progress import reading_progress
from .records import PlainText, Record, place, read_records
from .shapes import Shapes, parse_columns

logger = logging.getLogger("deltafold")


def prepare(
    files: Paths | None,
    tokenizer: Tokenizer | None,
    *,
    length: int,
    vocab_size: int | None = None,
    columns: str | Mapping[str, str] | None = None,
) -> Dataset:
    """Tokenise `files` for rows of `length` tokens, or find that done in the cache, and log what was lost.

    With `files` None, the data is a built-in sample: the help topics of Python's standard library.
    Ids must be below `vocab_size`, by default the tokenizer's. Records of `input_ids` need no tokenizer.
    `columns` names those that are not recognised, as in "prompt=Frage,completion=Antwort".
    """
    if length < 2:
        raise InputError(f"--seq-len must be at least 2, a token and the one to predict, not {length}")
    named_columns = parse_columns(columns)
    paths = [Path("pydoc_data.topics")] if files is None else find_files(files)
    sample = _sample_texts() if files is None else []
    contents = sample or [_hash(path) for path in paths]

    def build(folder: Path) -> dict[str, Any]:
        shapes = Shapes(named_columns)
        encoder = Encoder(tokenizer, shapes, length, vocab_size)
        with reading_progress(0 if sample else sum(path.stat().st_size for path in paths)) as on_read:
            if sample:
                records: Iterator[Record] = (Record(PlainText([t]), paths[0], n) for n, t in enumerate(sample, 1))
            else:
                records = read_records(paths, is_header=shapes.is_header, on_read=on_read)
            documents = encoder.documents(records)
            if (first := next(documents, None)) is None:
                raise InputError(" ".join(["There is nothing to learn.", *_notes(encoder, shapes, length)]))
            content = store.write(folder, itertools.chain([first], documents), paths)
        events = {event: count for event, (count, _) in encoder.events.items()}
        return {"content": content, "events": events, "notes": _notes(encoder, shapes, length)}

    settings = [tokenizer and tokenizer.fingerprint, length, vocab_size, named_columns]
    stored = store.cached([list(map(str, paths)), contents, settings], build)
    for note in stored.summary["notes"]:
        logger.warning("%s", note)
    return Dataset(stored, paths, length)


def batches(
    files: Paths | None,
    tokenizer: Tokenizer | None,
    *,
    rows: int,
    length: int,
    seed: int = 0,
    epochs: float | None = 1,
    start: int = 0,
    vocab_size: int | None = None,
    columns: str | Mapping[str, str] | None = None,
) -> Iterator[Batch]:
    """The trainer's batches [rows, length]: packed, shuffled anew each epoch, and prefetched.

    `epochs` None goes on for ever. `start` is the number of steps already taken, for resuming.
    """
    if start < 0 or not (epochs is None or 0 < epochs < math.inf):
        raise InputError(f"start must be 0 or more and epochs above 0 or None, not {start} and {epochs}")
    dataset = prepare(files, tokenizer, length=length, vocab_size=vocab_size, columns=columns)
    per_epoch = dataset.steps_per_epoch(rows)
    steps = itertools.count(start) if epochs is None else range(start, steps_in(epochs, per_epoch))
    return prefetch(dataset.batch(step, rows=rows, seed=seed) for step in steps)


def _sample_texts() -> list[str]:
    from pydoc_data.topics import topics

    return [topics[name] for name in sorted(topics)]


def _hash(path: Path) -> str:
    digest = hashlib.sha256()
    with open_binary(path) as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _notes(encoder: Encoder, shapes: Shapes, length: int) -> list[str]:
    notes = []
    for event, (count, first) in encoder.events.items():
        cure = f" Raise --seq-len from {length} to keep more." if event in (TRUNCATED, SKIPPED_BY_TRUNCATION) else ""
        notes.append(f"{plural(count, 'record')} {event} (first: {place(first.path, first.line)}).{cure}")
    return notes + shapes.notes()
