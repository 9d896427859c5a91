"""Reads preference pairs in the shapes of TRL, LLaMA-Factory and ms-swift."""

import logging
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...functional import InputError
from ...functional.batches.batch import IGNORE
from ..checkpoint import Source
from ..data import documents as events
from ..data.columns import NAMES, as_messages, by_plain_name, is_assistant_turn, plain
from ..data.documents import Document, Encoder
from ..data.records import Record, read_records
from ..data.shapes import Chat, Example, ReadyIds, Shapes
from ..media import Item
from ..text.attachments import ATTACHED, COLUMNS
from ..text.marks import Report
from ..text.messages import parse_embedded, role_of
from ..text.tokenizer import check_unicode
from .examples import Examples, Tally

log = logging.getLogger("deltafold")

_CHOSEN = ("chosen", "chosen_response", "chosen_messages")
_REJECTED = ("rejected", "rejected_response", "rejected_messages")
_NO_PROMPT = "it has answers, but no prompt. Give a 'prompt', or the user's turn before each answer"
_EQUAL = "skipped, as both answers are the same"
_EMPTY = "skipped, as an answer is empty"
_CUT_AWAY = "skipped, as truncation leaves no answer, or two that are the same"
_WHOLE_TEXTS = "read as two whole texts, as none of the other columns is known as a prompt"
_WITH_REASONING = "with a reasoning column, which is not used, as it belongs to neither answer"


@dataclass(frozen=True, eq=False)
class Pair:
    sides: tuple[Document, Document]  # the chosen answer and the rejected one, each after the prompt
    where: str

    @property
    def items(self) -> Sequence[Item]:
        return [item for side in self.sides for item in side.media]

    @property
    def identity(self) -> list[Any]:
        return [np.stack([side.tokens, labels_of(side)]).tolist() for side in self.sides]


def labels_of(side: Document) -> np.ndarray:
    assert side.labels is not None
    return side.labels


class _AlreadyShaped(Shapes):
    def example(self, value: Any, report: Report, folder: Path = Path()) -> Example:
        return value


def read_pairs(data: Any, model: Source, length: int) -> Examples:
    """Pairs whose sides have at most `length` tokens each."""
    cure = f"Raise --seq-len from {length} to keep more."
    cures = dict.fromkeys((events.TRUNCATED, _CUT_AWAY, events.SKIPPED_INSIDE_MEDIA), cure)
    tally = Tally("pair", cures | {_WHOLE_TEXTS: "If one of them is the prompt, rename it to 'prompt'."})
    # One for each side, so that their notes count pairs. Those of the rejected side would say the same.
    shapes = [Shapes({}, lambda choice: "a file that has only one of them") for _ in range(2)]
    pairs = []
    for record in read_records(data, is_header=lambda names: any(plain(name) in _REJECTED for name in names)):
        findings: list[str] = []
        try:
            sides = _sides(record, shapes, model, findings.append)
        except InputError as error:
            raise InputError(f"{record.where}: {error}") from None
        pair = sides if isinstance(sides, str) else _encoded(record, sides, model, length, findings)
        tally.note([pair] if isinstance(pair, str) else findings, record)
        if isinstance(pair, Pair):
            pairs.append(pair)
    for note in shapes[0].notes():
        log.warning("%s", note)
    return tally.reported(pairs)


def _encoded(record: Record, sides: list[Example], model: Source, length: int, findings: list[str]) -> Pair | str:
    """The pair, or why it is skipped."""
    encoder = Encoder(model.tokenizer, _AlreadyShaped({}), length, model.config.vocab_size, model.processor)
    documents = list(encoder.documents(record._replace(value=side) for side in sides))
    findings.extend(encoder.events)
    if events.SKIPPED_INSIDE_MEDIA in findings:
        return events.SKIPPED_INSIDE_MEDIA
    if len(documents) < 2:
        return _EMPTY if events.SKIPPED_AS_EMPTY in findings else _CUT_AWAY
    chosen, rejected = documents
    if np.array_equal(chosen.tokens, rejected.tokens):
        return _CUT_AWAY if events.TRUNCATED in findings else _EQUAL
    return Pair((chosen, rejected), record.where)


def _sides(record: Record, shapes: Sequence[Shapes], model: Source, report: Report) -> list[Example] | str:
    """The chosen and the rejected example, in which only the answers are learned; or why the record is skipped."""
    columns = record.value if isinstance(record.value, dict) else {}
    named = {name: columns[key] for name, key in by_plain_name(columns).items()}
    rest = {name: value for name, value in named.items() if name not in (*_CHOSEN, *_REJECTED) and value is not None}
    chosen, rejected = (_first(named, names) for names in (_CHOSEN, _REJECTED))
    is_in_chat = chosen is None and "rejected" not in named  # ms-swift: the record itself has the chosen answer
    if not named.keys() & _REJECTED or not (is_in_chat or named.keys() & _CHOSEN):
        found = f"the columns {reprlib.repr(list(columns))}" if columns else "no columns"
        raise InputError(
            f"it has {found}, and a pair needs 'chosen' and 'rejected', or 'messages' and 'rejected_response'"
        )
    if any(_is_blank(answer) for answer in ([rejected] if is_in_chat else [chosen, rejected])):
        return _EMPTY
    if other := next((name for name in rest if name.removeprefix("rejected_") in COLUMNS.keys() - {name}), None):
        raise InputError(f"it has {other!r}, but both answers must be to the same prompt, with the same media")
    if [name for name in NAMES["reasoning"] if rest.pop(name, None)]:  # often a judge's reasons for the preference
        report(_WITH_REASONING)
    if not rest.keys() & {*NAMES["prompt"], *NAMES["messages"]}:
        if isinstance(chosen, str) and isinstance(rejected, str):
            if media := next((name for name in COLUMNS if rest.get(name)), None):
                raise InputError(f"it has {media!r}, but no prompt in which media could stand. Give a 'prompt'")
            if rest:
                report(_WHOLE_TEXTS)
            return _whole_texts(chosen, rejected, model)
        if not all(_is_whole_chat(side) for side in (chosen, rejected)):
            raise InputError(_NO_PROMPT)

    records = [rest if is_in_chat else _answered(rest, chosen), _answered(rest, rejected)]
    first, second = (each.example(side, report, record.path.parent) for each, side in zip(shapes, records, strict=True))
    if not isinstance(first, Chat) or not isinstance(second, Chat):
        raise InputError(_NO_PROMPT)
    shared = _common_start(_comparable(first), _comparable(second))
    if shared == len(first.messages) == len(second.messages):
        return _EQUAL
    sides: list[Example] = []
    for chat in first, second:
        answers = {index: unlearned for index, unlearned in chat.answers.items() if index >= shared}
        messages = [chat.messages[index] for index in answers]
        if not any(
            turn.get("tool_calls") or turn.get("reasoning_content") or not _is_blank(turn["content"])
            for turn in messages
        ):
            return _EMPTY
        sides.append(replace(chat, answers=answers))
    if any(chat.messages[shared]["role"] != "assistant" for chat in (first, second)):
        raise InputError(f"its two sides differ at message {shared + 1}, which is no answer. They need the same prompt")
    return sides


def _comparable(chat: Chat) -> list[dict[str, Any]]:
    return [message | {ATTACHED: list(map(vars, message.get(ATTACHED, ())))} for message in chat.messages]


def _common_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    differences = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def _first(named: dict[str, Any], names: Sequence[str]) -> Any:
    return as_messages(next((named[name] for name in names if named.get(name) is not None), None))


def _is_blank(answer: Any) -> bool:
    return answer is None or answer == [] or (isinstance(answer, str) and not answer.strip())


def _is_whole_chat(side: Any) -> bool:
    """Whether a side holds the prompt too, and not just the answer."""
    return isinstance(side, list) and role_of(side[0]) is not None and not is_assistant_turn(side[0])


def _answered(record: dict[str, Any], answer: Any) -> dict[str, Any]:
    """The record as ordinary training data that ends in `answer`."""
    others = {name: value for name, value in record.items() if name not in (*NAMES["completion"], "label")}
    chat = next((name for name in NAMES["messages"] if name in record), None)
    turns = answer if isinstance(answer, list) else [answer]
    turns = [turn if isinstance(turn, dict) else {"role": "assistant", "content": turn} for turn in turns]
    prompt = as_messages(record.get("prompt"))
    if _is_whole_chat(turns) and not (isinstance(prompt, list) and turns[: len(prompt)] != prompt):
        asking = (*NAMES["messages"], *NAMES["prompt"])  # the answer is a whole chat, which repeats these
        return {name: value for name, value in others.items() if name not in asking} | {"messages": turns}
    if chat is None:
        return others | {"completion": answer} | ({"prompt": prompt} if isinstance(prompt, list) else {})
    earlier = parse_embedded(record[chat], f"its {chat}")
    if not isinstance(earlier, list) or not earlier:
        raise InputError(f"its {chat} must be a list of messages, not {reprlib.repr(earlier)}")
    return others | {chat: [*(earlier[:-1] if is_assistant_turn(earlier[-1]) else earlier), *turns]}


def _whole_texts(chosen: str, rejected: str, model: Source) -> list[Example] | str:
    """Two texts that are formatted already, and whose common start is the prompt."""
    if model.tokenizer is None:
        raise InputError("this is text, and the model has no tokenizer.json. Add one")
    if chosen == rejected:
        return _EQUAL
    check_unicode(chosen + rejected)
    start, end = model.tokenizer.text_ends
    texts = model.tokenizer.encode_many([chosen, rejected], add_special_tokens=False)
    shared = len(start) + _common_start(*texts)
    if shared == len(start):
        raise InputError("it has no 'prompt', and its two texts have no common start that could be one")
    if any(len(start + ids) == shared for ids in texts):
        return _EMPTY
    return [ReadyIds(tokens, [IGNORE] * shared + tokens[shared:]) for tokens in (start + ids + end for ids in texts)]
