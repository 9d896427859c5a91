"""Files in, a dataset or a stream of batches out."""

import itertools
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...functional import Batch
from ...functional.core.errors import InputError
from ..media import Processor
from ..system.progress import progress
from ..text import Tokenizer
from ..text.attachments import ENCODER_OF
from ..text.omissions import EARLIER_REASONING
from ..text.template import ENDLESS_ANSWER
from . import store
from .columns import parse_columns
from .dataset import Dataset, plural, steps_in
from .documents import SKIPPED_BY_TRUNCATION, SKIPPED_INSIDE_MEDIA, TRUNCATED, Encoder
from .files import OnRead, Paths, files_of_each
from .prefetching import prefetch
from .records import GivenRecords, PlainText, Record, file_records, place
from .shapes import Shapes

logger = logging.getLogger("deltafold")

# Part of every cache entry's key. Raise it when the same records would give other ids, labels or warnings.
READING_RULES = 3


def prepare(
    data: Paths | GivenRecords | None,
    tokenizer: Tokenizer | None,
    *,
    length: int,
    vocab_size: int | None = None,
    columns: str | Mapping[str, str] | None = None,
    processor: Processor = Processor(),
) -> Dataset:
    """Tokenise `data`, or find that done in the cache, and log what was lost.

    Args:
        data: Files, folders and patterns, or records from Python. None is a built-in sample: Python's help topics.
        tokenizer: May be None if every record holds `input_ids`.
        length: The tokens in a row.
        vocab_size: Ids must be below this; by default the tokenizer's.
        columns: Names columns that are not recognised, as in "prompt=Frage,completion=Antwort".
        processor: The model's, if records may have media.
    """
    in_python = isinstance(data, GivenRecords)
    length_option = "seq_len" if in_python else "--seq-len"
    if length < 2:
        raise InputError(f"{length_option} must be at least 2, a token and the one to predict, not {length}")
    chosen = parse_columns(columns)
    shapes = Shapes(chosen, 'columns="{}"'.format) if in_python else Shapes(chosen)
    warnings: list[str] = []

    content: Any = None
    files: list[Path] = []
    if data is None:
        sources = [[Path("pydoc_data.topics")]]
        content = _sample_texts()
    elif isinstance(data, GivenRecords):
        sources = [[data.path]]
        content = [str(data.path), data.digest]
    else:
        sources = files_of_each(data)
        files = [path for source in sources for path in source]
    paths = [path for source in sources for path in source]

    def read(on_read: OnRead) -> Iterator[Record]:
        if data is None:
            return (Record(PlainText([text]), paths[0], number) for number, text in enumerate(content, 1))
        if isinstance(data, GivenRecords):
            return data.read(on_read)
        return (record for path in files for record in file_records(path, shapes.is_header, on_read, warnings.append))

    def build(folder: Path) -> dict[str, Any]:
        encoder = Encoder(tokenizer, shapes, length, vocab_size, processor)

        def notes() -> list[str]:
            return [*warnings, *_notes(encoder, f"{length_option} from {length}"), *shapes.notes()]

        size = data.size if isinstance(data, GivenRecords) else sum(path.stat().st_size for path in files)
        with progress("Tokenising", size, "bytes") as on_read:
            documents = encoder.documents(read(on_read))
            if (first := next(documents, None)) is None:
                raise InputError(" ".join(["There is nothing to learn.", *notes()]))
            digest = store.write(folder, itertools.chain([first], documents), paths)
        events = {event: count for event, (count, _) in encoder.events.items()}
        return {"content": digest, "events": events, "notes": notes()}

    key = [READING_RULES, content, tokenizer and tokenizer.fingerprint, length, vocab_size, chosen]
    if processor.encoders:  # the same relative path may name another file from another folder
        key += [processor.fingerprint, [str(path.absolute().parent) for path in paths]]
    stored = store.cached(key, build, files)
    for note in stored.summary["notes"]:
        logger.warning("%s", note)
    return Dataset(stored, sources, length, processor=processor)


def batches(
    files: Paths | Iterable[Any] | None,
    tokenizer: Tokenizer | None,
    *,
    rows: int,
    length: int,
    seed: int = 0,
    epochs: float | None = 1,
    start: int = 0,
    vocab_size: int | None = None,
    columns: str | Mapping[str, str] | None = None,
    processor: Processor | None = None,
) -> Iterator[Batch]:
    """The trainer's batches [rows, length]: packed, shuffled anew each epoch, and prefetched.

    Args:
        files: Files, folders and patterns; or records, as an iterable of dicts. None is the built-in sample.
        tokenizer: May be None if every record holds `input_ids`.
        rows: The rows in a batch. An epoch's last batch is filled up with empty ones.
        length: The tokens in a row.
        seed: Decides the order of the rows.
        epochs: How many passes over the data, which may be a fraction. None goes on for ever.
        start: The number of steps already taken, for resuming.
        vocab_size: Ids must be below this; by default the tokenizer's.
        columns: Names columns that are not recognised, as in "prompt=Frage,completion=Antwort".
        processor: The checkpoint's `processor`, which records with media need.
    """
    if start < 0 or not (epochs is None or 0 < epochs < math.inf):
        raise InputError(f"start must be 0 or more and epochs above 0 or None, not {start} and {epochs}")
    processor = processor or Processor(refusals=dict.fromkeys(ENCODER_OF.values(), "no `processor` was given"))
    data = _paths_or_records(files)
    dataset = prepare(data, tokenizer, length=length, vocab_size=vocab_size, columns=columns, processor=processor)
    per_epoch = dataset.steps_per_epoch(rows)
    steps = itertools.count(start) if epochs is None else range(start, steps_in(epochs, per_epoch))
    return prefetch(dataset.batch(step, rows=rows, seed=seed) for step in steps)


def _paths_or_records(files: Any) -> Paths | GivenRecords | None:
    if files is None or isinstance(files, str | os.PathLike):
        return files
    if isinstance(files, Iterable) and not isinstance(files, Mapping) and not hasattr(files, "iterrows"):
        files = list(files)
        if all(isinstance(item, str | os.PathLike) for item in files):
            return files
    return GivenRecords(files, "files")


def _sample_texts() -> list[str]:
    from pydoc_data.topics import topics

    return [topics[name] for name in sorted(topics)]


def _notes(encoder: Encoder, length_setting: str) -> Iterator[str]:
    cures = {
        **dict.fromkeys((TRUNCATED, SKIPPED_BY_TRUNCATION), f" Raise {length_setting} to keep more."),
        SKIPPED_INSIDE_MEDIA: f" Raise {length_setting}, or lower --max-pixels.",
        EARLIER_REASONING: " To learn it, add a record that ends with that answer.",
        ENDLESS_ANSWER: " Use a template that writes eos_token, or another special token, after each answer.",
    }
    for event, (count, first) in encoder.events.items():
        yield f"{plural(count, 'record')} {event} (first: {place(first.path, first.line)}).{cures.get(event, '')}"
