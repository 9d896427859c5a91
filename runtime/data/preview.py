"""Prints what a dataset teaches, for a person or for a program."""

import json
from collections.abc import Iterator
from itertools import islice, pairwise

import numpy as np
from rich.console import Console

from ...functional.batches.batch import IGNORE
from ..system.terminal import printable
from ..text import Tokenizer
from .dataset import Dataset, plural


def print_json(dataset: Dataset, tokenizer: Tokenizer | None, limit: int | None) -> None:
    for (tokens, labels), path, line in islice(dataset.records(), limit):
        learned = labels != IGNORE
        target = tokenizer.decode(labels[learned], after=tokens[: learned.argmax()].tolist()) if tokenizer else None
        fields = {"tokens": tokens.tolist(), "labels": labels.tolist(), "target": target}
        print(json.dumps({**fields, "file": str(path), "line": line}))


def print_records(dataset: Dataset, tokenizer: Tokenizer | None, limit: int) -> None:
    console = Console(highlight=False)

    def show(text: str, style: str = "") -> None:
        safe = printable(text).encode(console.encoding, "backslashreplace").decode(console.encoding)
        console.out(safe, style=style)  # `out` reads no markup

    show("Lines marked + are learned; the others are context.\n")
    for record in islice(dataset.records(), limit):
        tokens, labels = record.value
        show(f"{record.where}: {plural(len(tokens), 'token')}", "bold")
        for line, is_learned in _lines(tokens[: dataset.length], labels[: dataset.length], tokenizer):
            show(f"+ {line}" if is_learned else f"  {line}", "green" if is_learned else "dim")
        if len(tokens) > dataset.length:
            show(f"... and {plural(len(tokens) - dataset.length, 'token')} in further rows")
        show("")


def _lines(tokens: np.ndarray, labels: np.ndarray, tokenizer: Tokenizer | None) -> Iterator[tuple[str, bool]]:
    """A new line also starts where learning starts or stops, so the text's own line breaks are spelled out."""
    learned = labels != IGNORE
    for start, end in pairwise([0, *(np.flatnonzero(np.diff(learned)) + 1), len(tokens)]):
        ids = (labels if learned[start] else tokens)[start:end]
        text = tokenizer.decode(ids, after=tokens[:start].tolist()) if tokenizer else " ".join(map(str, ids))
        for line in filter(None, text.replace("\n", "\\n\n").split("\n")):
            yield line, bool(learned[start])
