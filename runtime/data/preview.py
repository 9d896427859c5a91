"""Prints what a dataset teaches, for a person or for a program."""

import json
from collections.abc import Iterator
from itertools import groupby, islice, pairwise
from typing import Any

import numpy as np
from rich.console import Console

from ...functional.batches.batch import IGNORE
from ..system.terminal import printable
from ..text import Tokenizer
from .dataset import Dataset, plural


def print_json(dataset: Dataset, tokenizer: Tokenizer | None, limit: int | None) -> None:
    for ((tokens, labels), path, line), media in islice(dataset.records_and_media(), limit):
        learned = labels != IGNORE
        target = tokenizer.decode(labels[learned], after=tokens[: learned.argmax()].tolist()) if tokenizer else None
        fields = {"tokens": tokens.tolist(), "labels": labels.tolist(), "target": target}
        if media:
            fields["media"] = [dataset.processor.summary(item) for item in media]
        print(json.dumps({**fields, "file": str(path), "line": line}))


def print_records(dataset: Dataset, tokenizer: Tokenizer | None, limit: int) -> None:
    console = Console(highlight=False)

    def show(text: str, style: str = "") -> None:
        safe = printable(text).encode(console.encoding, "backslashreplace").decode(console.encoding)
        console.out(safe, style=style)  # `out` reads no markup

    show("Lines marked + are learned; the others are context.\n")
    for record, media in islice(dataset.records_and_media(), limit):
        tokens, labels = record.value
        show(f"{record.where}: {plural(len(tokens), 'token')}", "bold")
        for item in media:
            show(f"* {_described(dataset.processor.summary(item))}", "cyan")
        placeholders = set(map(dataset.processor.placeholder, media))
        for line, is_learned in _lines(tokens[: dataset.length], labels[: dataset.length], tokenizer, placeholders):
            show(f"+ {line}" if is_learned else f"  {line}", "green" if is_learned else "dim")
        if len(tokens) > dataset.length:
            show(f"... and {plural(len(tokens) - dataset.length, 'token')} in further rows")
        show("")


def _described(item: dict[str, Any]) -> str:
    if "steps" in item:
        rate = "" if item["rate"] is None else f" at {item['rate']:g} a second"
        sizes = f"{plural(item['steps'], 'step')} of {plural(item['channels'], 'channel')}{rate}"
    else:
        sizes = "{} x {}, shown at {} x {}".format(*item["size"], *item["resized"])
        sizes += f", {len(item['frames_shown'])} of {item['frames']:,} frames" if "frames" in item else ""
    return f"{item['kind']} {item['path'] or '(embedded)'}: {sizes}: {plural(item['tokens'], 'token')}"


def _text(ids: np.ndarray, before: np.ndarray, tokenizer: Tokenizer, placeholders: set[int]) -> str:
    """A run of placeholders is written as its length."""
    runs = [(token, list(run)) for token, run in groupby(ids, lambda token: token if token in placeholders else None)]
    return "".join(
        tokenizer.decode(run, after=() if number else before.tolist())
        if token is None
        else f"[{plural(len(run), 'token')}]"
        for number, (token, run) in enumerate(runs)
    )


def _lines(
    tokens: np.ndarray, labels: np.ndarray, tokenizer: Tokenizer | None, placeholders: set[int]
) -> Iterator[tuple[str, bool]]:
    """A new line also starts where learning starts or stops, so the text's own line breaks are spelled out."""
    learned = labels != IGNORE
    for start, end in pairwise([0, *(np.flatnonzero(np.diff(learned)) + 1), len(tokens)]):
        ids = (labels if learned[start] else tokens)[start:end]
        text = _text(ids, tokens[:start], tokenizer, placeholders) if tokenizer else " ".join(map(str, ids))
        for line in filter(None, text.replace("\n", "\\n\n").split("\n")):
            yield line, bool(learned[start])
