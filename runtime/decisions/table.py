"""From a plain table of texts and labels, and one question, to decision records."""

import hashlib
import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any

from ...functional.core.errors import InputError
from ..data.files import Paths
from ..data.records import Record, read_records
from .questions import MAX_OPTIONS, as_id, in_numeric_order, parse_case, shown

logger = logging.getLogger("deltafold")

KEY = "label"  # of the one question in each record

_USUAL_COLUMNS = {
    "text": ("text", "state", "sentence", "utterance", "message", "content", "review", "input"),
    "label": ("label", "gold", "class", "category", "intent", "target"),
}
_TRUTHS = {**dict.fromkeys(("true", "yes", "y", "1"), "true"), **dict.fromkeys(("false", "no", "n", "0"), "false")}


@dataclass
class _Text:
    """One text, with the labels of all the rows that hold it."""

    state: Any
    first: Record
    labels: list[tuple[str, str]] = field(default_factory=list)  # each with its place


def records_from_table(
    paths: Paths,
    question: str,
    *,
    kind: str = "choice",
    options: Sequence[str] = (),
    text_column: str | None = None,
    label_column: str | None = None,
) -> list[dict[str, Any]]:
    """A record for each distinct text. `options` are `LABEL` or `LABEL=DESCRIPTION`; by default the labels, sorted."""
    kind = "noul" if kind == "bool" else kind
    if kind not in MAX_OPTIONS:
        raise InputError(f"--type {shown(kind)} is unknown. Choose choice, noul (yes or no) or score")
    if not question.strip():
        raise InputError("--question is blank. Write what the model is asked about each text")
    texts = _read_texts(paths, {"text": text_column, "label": label_column}, bool(options) or kind == "noul")
    criteria, ids = _criteria(kind, _described(options), texts)
    definition = {"type": kind, "instructions": question, **({"criteria": criteria} if criteria else {})}
    records = []
    for text in texts:
        record = {"state": text.state, "questions": {KEY: definition}}
        if counts := Counter(_option_of(label, where, ids) for label, where in text.labels):
            record["targets"] = {KEY: dict(counts)}
        if len(counts) == 1:
            record["gold"] = {KEY: next(iter(counts))}
        parse_case(record, text.first.where, {})
        records.append(record)
    if counts := Counter(label for text in texts for label, _ in text.labels):  # a stray label shows here
        logger.info("Rows by label: %s.", ", ".join(f"{shown(label)} {n:,}" for label, n in counts.most_common()))
    disputed = [text for text, record in zip(texts, records, strict=True) if text.labels and "gold" not in record]
    if disputed:
        logger.warning(
            "Texts whose rows disagree get a soft target and no gold label: %d (first: %s).",
            *(len(disputed), disputed[0].first.where),
        )
    return records


def hold_out(records: Sequence[dict[str, Any]], share: float) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Records to train on, and a share to judge on. The texts' hashes choose, so the order of rows plays no part."""
    judged = [number for number, record in enumerate(records) if "gold" in record]
    count = round(share * len(records)) if 0 < share < 1 else 0
    if not 0 < count <= min(len(judged), len(records) - 1):
        raise InputError(
            f"--held-out {share:g} of {len(records)} records, {len(judged)} with a gold label, leaves one side "
            "empty. Give a share between 0 and 1, such as 0.2"
        )
    held = set(sorted(judged, key=lambda n: hashlib.sha256(json.dumps(records[n]["state"]).encode()).digest())[:count])
    return [record for n, record in enumerate(records) if n not in held], [records[n] for n in sorted(held)]


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _read_texts(paths: Paths, named: dict[str, str | None], labels_optional: bool) -> list[_Text]:
    wanted = {role: [name] if name else _USUAL_COLUMNS[role] for role, name in named.items()}
    headers = set(map(_folded, wanted["text"]))
    texts: dict[str, _Text] = {}
    rows = 0
    labelled = None
    for record in read_records(paths, is_header=lambda names: not headers.isdisjoint(map(_folded, names))):
        if not isinstance(record.value, dict):
            raise InputError(f"{record.where}: expected a row with named columns, from CSV, JSON Lines or Parquet")
        state = _cell(record, "text", wanted["text"])
        try:
            identity = json.dumps(state, sort_keys=True)
        except TypeError:
            raise InputError(f"{record.where}: the text must be a string or JSON, not {shown(state)}") from None
        text = texts.setdefault(identity, _Text(state, record))
        columns = _columns(record, wanted["label"])
        if labelled is None:
            labelled = bool(named["label"] or not labels_optional or columns)
            if not labelled:
                logger.warning("%s has no label column: the records can be decided, but not trained on.", record.path)
        if labelled or columns:
            cell = _cell(record, "label", wanted["label"])
            if columns == _columns(record, wanted["text"]):
                raise InputError(
                    f"{record.where}: the column {shown(columns[0])} cannot be both text and label, or each prompt "
                    "would hold its answer. Give --text-column and --label-column"
                )
            if (label := as_id(cell)) is None:
                raise InputError(f"{record.where}: the label must be one word or number, not {shown(cell)}")
            text.labels.append((unicodedata.normalize("NFC", label).strip(), record.where))
        rows += 1
    if rows > len(texts):
        logger.warning("Rows that repeat a text are merged into its first record: %d.", rows - len(texts))
    return list(texts.values())


def _columns(record: Record, names: Sequence[str]) -> list[str]:
    if len(names) == 1 and names[0] in record.value:
        return [names[0]]
    return [column for column in record.value if _folded(column) in map(_folded, names)]


def _cell(record: Record, role: str, names: Sequence[str]) -> Any:
    found = _columns(record, names)
    if len(found) != 1:
        raise InputError(
            f"{record.where}: cannot tell which of the columns {shown(found or list(record.value))} holds the {role}. "
            f"Name it with --{role}-column"
        )
    value = record.value[found[0]]
    if value is None or value != value or (isinstance(value, str) and not value.strip()):
        raise InputError(f"{record.where}: the {role} in column {shown(found[0])} is empty. Fill it or remove the row")
    return value


def _described(options: Sequence[str]) -> dict[str, str | None]:
    described: dict[str, str | None] = {}
    for option in options:
        name, _, description = (part.strip() for part in option.partition("="))
        if not name or name in described:
            raise InputError(f"--option {shown(option)} is blank or given twice. Write each as LABEL or LABEL=MEANING")
        described[name] = description or None
    return described


def _criteria(kind: str, described: dict[str, str | None], texts: Sequence[_Text]) -> tuple[Any, dict[str, str]]:
    """The question's `criteria`, and the option id of each label."""
    if kind == "noul":
        return {_option_of(name, "--option", _TRUTHS): text for name, text in described.items()}, _TRUTHS
    source = "--option gives" if described else f"{texts[0].first.path} has"
    described = described or dict.fromkeys(_labels_in(texts, kind))
    if not 2 <= len(described) <= MAX_OPTIONS[kind]:
        raise InputError(
            f"{source} the labels {shown(list(described))}, {len(described)} in all, but a {kind} question takes 2 to "
            f"{MAX_OPTIONS[kind]}. Check --label-column, group the labels, or list each with --option"
        )
    if kind == "choice":
        return described, {name: name for name in described}
    logger.info(
        "Answers count the levels from 0: %s.", ", ".join(f"{n} is {shown(x)}" for n, x in enumerate(described))
    )
    return [text or name for name, text in described.items()], {name: str(n) for n, name in enumerate(described)}


def _labels_in(texts: Sequence[_Text], kind: str) -> list[str]:
    spellings: dict[str | float, str] = {}
    for label, where in chain.from_iterable(text.labels for text in texts):
        meaning = float(label) if in_numeric_order([label]) else _folded(label).rstrip(".")
        if kind == "score" and isinstance(meaning, str):
            raise InputError(
                f"{where}: the label {shown(label)} is no number, so its place on the scale is unknown. "
                "Correct it, or give each level with --option, lowest first"
            )
        if (earlier := spellings.setdefault(meaning, label)) != label:
            raise InputError(
                f"{where}: the label {shown(label)} is also spelled {shown(earlier)}. "
                "Spell it one way, or list the labels with --option, which ignores case"
            )
    labels = list(spellings.values())
    labels = in_numeric_order(labels) or sorted(labels, key=_folded)
    if kind == "score" and len({round(float(high) - float(low), 9) for low, high in pairwise(labels)}) > 1:
        logger.warning(
            "The labels %s are unevenly spaced, but levels are one apart. If some are missing, list all with --option.",
            shown(labels),
        )
    return labels


def _plain(label: str) -> str:
    """A column of whole numbers that has a gap is often saved as 1.0 and 0.0."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", _folded(label))


def _option_of(label: str, where: str, ids: dict[str, str]) -> str:
    matches = [label] if label in ids else [name for name in ids if _plain(name) == _plain(label)]
    if len(matches) != 1:
        raise InputError(f"{where}: the label {shown(label)} is no option. Use one of {shown(list(ids))}")
    return ids[matches[0]]
