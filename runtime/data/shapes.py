"""Turns a record into an example: text, a chat or ready ids."""

import math
import reprlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...functional.batches.batch import IGNORE
from ...functional.core.errors import InputError
from ..text.attachments import COLUMNS, Attachment, attach, attachments, has_marker, media_columns
from ..text.marks import Report, Unlearned, join_split_answers, learned_answers
from ..text.messages import ROLES, Message, Turn, normalize_tools, parse_embedded, read_turns, refuse_audio, role_of
from .columns import REQUIRED, Option, as_messages, is_assistant_turn, layout_of, plain, refuse_other_objectives
from .json_values import SpelledFloat
from .records import PlainText

_MASKS = ("attention_mask", "completion_mask", "assistant_masks")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    answers: dict[int, list[Unlearned]]  # the messages that are learned, by index, with the stretches that are not
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    is_pair: bool = False  # just a prompt and its completion, which need no template


@dataclass(frozen=True)
class ReadyIds:
    tokens: list[int]
    labels: list[int] | None


Example = PlainText | Chat | ReadyIds


class Shapes:
    """Turns records into examples, and remembers how their columns were read."""

    def __init__(self, columns: Mapping[str, str], option: Option = "--columns {}".format) -> None:
        self._columns = columns
        self._option = option
        self._layouts: dict[tuple[tuple[str, ...], ...], dict[str, str]] = {}
        self._unused: dict[str, None] = {}
        self._seen: Counter[tuple[str, ...]] = Counter()

    def is_header(self, names: list[str]) -> bool:
        try:
            layout_of(names, self._columns, self._option)
        except InputError:
            return False
        return True

    def example(self, value: Any, report: Report, folder: Path = Path()) -> Example:
        """`folder` is where the relative paths of its media start."""
        named = {plain(key): entry for key, entry in value.items()} if isinstance(value, dict) else {}
        listed = media_columns(named, report)
        example = self._without_media(value, report)
        if isinstance(example, Chat):
            return _with_media(example, listed, named.keys() & COLUMNS, folder, report)
        if listed:
            column = next(name for name in COLUMNS if COLUMNS[name] in listed and name in named)
            raise InputError(f"it has {column!r}, but media need a chat or a pair, with a user's turn to stand in")
        return example

    def _without_media(self, value: Any, report: Report) -> Example:
        if isinstance(value, PlainText):
            return value
        if isinstance(value, str):
            return PlainText([value])
        if isinstance(value, list):
            return _chat({"messages": value}, report)
        if not isinstance(value, dict):
            raise InputError(f'a record must be an object such as {{"text": "..."}}, not {reprlib.repr(value)}')
        filled = {plain(key): entry for key, entry in value.items() if entry not in (None, "", [])}
        refuse_audio(filled)
        refuse_other_objectives(filled, self._columns, self._option)
        layout = self._layout_of(value)
        self._seen[tuple(plain(key) for part, key in layout.items() if part in REQUIRED)] += 1
        parts = {part: value[key] for part, key in layout.items()}
        if "input_ids" in parts:
            return _ready_ids(parts)
        if "text" not in parts:
            return _chat(parts, report)
        if role_of(value) in ROLES and not self._columns:
            raise InputError(
                'it is one message, not a chat. Put each chat\'s messages into one record, as {"messages": [...]}, '
                f"or learn each as plain text with {self._option('text=' + layout['text'])}"
            )
        return PlainText([_text(parts["text"], "text")])

    def notes(self) -> list[str]:
        notes = []
        if len(self._seen) > 1:  # often on purpose, but a record that has lost a column also looks like this
            kinds = (f"{count:,} from {' + '.join(map(repr, keys))}" for keys, count in self._seen.items())
            notes.append(f"Records are read from different columns: {', '.join(kinds)}.")
        if self._unused:
            notes.append(f"Columns that are not used: {', '.join(map(reprlib.repr, list(self._unused)[:20]))}.")
        return notes

    def _layout_of(self, record: dict[str, Any]) -> dict[str, str]:
        filled = tuple(key for key, value in record.items() if value is not None)
        columns = tuple(record), filled
        if columns not in self._layouts:
            if len(self._layouts) > 1000:
                self._layouts.clear()
            # A `response` alone is text, but not if it is what is left of a pair.
            lost_prompt = len(filled) == 1 and plain(filled[0]) == "response" and self.is_header(list(record))
            if lost_prompt or not self.is_header(list(filled)):
                for key in layout_of(record, self._columns, self._option).values():
                    if record[key] is None:
                        raise InputError(f"its {key!r} is null. Fill it in or remove the record")
            layout = self._layouts[columns] = layout_of(filled, self._columns, self._option)
            if len(self._unused) < 20:
                unused = (key for key in filled if key not in layout.values() and plain(key) not in COLUMNS)
                self._unused.update(dict.fromkeys(unused))
        return self._layouts[columns]


def _with_media(
    chat: Chat, listed: dict[str, list[Attachment]], columns: set[str], folder: Path, report: Report
) -> Chat:
    attach(chat.messages, listed, folder)
    for kind in {COLUMNS[name] for name in columns} - {item.kind for item in attachments(chat.messages)}:
        if has_marker(chat.messages, kind):
            report(f"with a marker for a missing {kind}, which stays text")
    return chat


def _text(value: Any, part: str) -> str:
    """A number, as in "answer": 1.50, stands for its spelling in the file."""
    if isinstance(value, str):
        return value
    if isinstance(value, SpelledFloat) and math.isfinite(value):
        return value.spelling
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return repr(value)
    raise InputError(f"its {part} must be text, not {reprlib.repr(value)}")


def _chat(parts: dict[str, Any], report: Report) -> Chat | PlainText:
    if "messages" in parts:
        entries = _list(parts["messages"], "messages")
        if entries and all(role_of(entry) == "pretrain" for entry in entries):  # xtuner's form of plain text
            return _as_text(read_turns([entry | {"role": "assistant"} for entry in entries]), report)
        parts = parts | {"messages": entries}
    elif any(as_messages(parts[part]) is not parts[part] for part in ("prompt", "completion")):
        report("whose prompt or completion spells a list of messages in JSON, which stays text")
    turns, tools, variables = read_chat(parts)
    is_bare = not tools and not any(turn.message.keys() & {"reasoning_content", "tool_calls"} for turn in turns)
    if is_bare and [turn.message["role"] for turn in turns] == ["assistant"]:  # ms-swift's form of plain text
        return _as_text(turns, report)
    turns = join_split_answers(turns, report)
    messages = [turn.message for turn in turns]
    answers = learned_answers(turns, report)
    is_pair = isinstance(parts.get("prompt"), str) and is_bare and len(messages) == 2 and answers == {1: []}
    return Chat(messages, answers, tools, variables, is_pair)


def read_chat(parts: dict[str, Any]) -> tuple[list[Turn], list[dict[str, Any]] | None, dict[str, Any]]:
    """The turns, tools and template variables in the parts of a chat or a pair."""
    if "messages" in parts:
        entries = [turn for entry in _list(parts["messages"], "messages") for turn in _exchange(entry)]
        turns = read_turns(entries)
        is_sharegpt = "from" in (str(key).lower() for key in entries[0])
    else:
        turns = read_turns(_history(parts) + _prompt(parts) + _completion(parts))
        is_sharegpt = False
    if system := _system_prompt(parts.get("system", "")):
        if turns[0].message["role"] != "system":
            turns.insert(0, Turn({"role": "system", "content": system}, []))
        elif turns[0].message["content"] != system:
            raise InputError("it has a system column and also a different system message; keep one")
    variables = parse_embedded(parts.get("variables") or {}, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise InputError(f"its chat_template_kwargs must be an object, not {reprlib.repr(variables)}")
    tools = normalize_tools(parts.get("tools"))
    return turns, tools and [_as_served(tool, is_sharegpt) for tool in tools], variables


def _as_text(turns: list[Turn], report: Report) -> PlainText:
    learned = learned_answers(turns, report)
    if any(learned.values()) or 0 < len(learned) < len(turns):
        raise InputError("it is plain text, in which no part can be context only. Remove the marks, or that text")
    if any(turn.message.keys() & {"reasoning_content", "tool_calls"} for turn in turns):
        raise InputError("it is plain text, which can have no reasoning and no tool calls. Make it a chat")
    return PlainText([turns[index].message["content"] for index in learned])


def _exchange(entry: Any) -> list[Any]:
    """The messages of one entry: ms-swift and xtuner may keep a whole exchange in one object."""
    if not isinstance(entry, dict):
        return [entry]
    if entry.keys() == {"human", "assistant"}:
        return [{"role": role, "content": entry[role]} for role in ("human", "assistant")]
    if {"input", "output"} <= entry.keys() <= {"system", "input", "output", "output_with_loss"}:
        roles = {"system": "system", "input": "user"}
        asked = [{"role": role, "content": entry[key]} for key, role in roles.items() if entry.get(key)]
        return [*asked, {"role": "assistant", "content": entry["output"], "loss": entry.get("output_with_loss")}]
    return [entry]


def _as_served(tool: dict[str, Any], is_sharegpt: bool) -> dict[str, Any]:
    """ShareGPT and Anthropic list bare functions, and models are served them in OpenAI's wrapping."""
    if "input_schema" in tool:
        kept = (key for key in tool if key not in ("type", "cache_control"))
        return {"type": "function", "function": {key.replace("input_schema", "parameters"): tool[key] for key in kept}}
    return {"type": "function", "function": tool} if is_sharegpt and "type" not in tool else tool


def _system_prompt(value: Any) -> str:
    if isinstance(value, list):  # Anthropic's text parts
        return read_turns([{"role": "system", "content": value}])[0].message["content"]
    return _text(value, "system prompt")


def _history(parts: dict[str, Any]) -> list[Message]:
    messages = []
    for pair in _list(parts.get("history") or [], "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise InputError(f"its history must be a list of [prompt, answer] pairs, and has {reprlib.repr(pair)}")
        messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return messages


def _prompt(parts: dict[str, Any]) -> list[Message]:
    context = _text(parts.get("input", ""), "input")
    if isinstance(parts["prompt"], list):  # the turns so far, as TRL has them: not to be learned
        if context:
            raise InputError(
                "its prompt is a list of messages, so no input or context can be added to it. "
                "Move that text into a message, or rename its column"
            )
        if not parts["prompt"]:
            raise InputError("its prompt is an empty list. Give one or more messages")
        return [turn | {"weight": 0} if is_assistant_turn(turn) else turn for turn in parts["prompt"]]
    return [{"role": "user", "content": "\n".join(filter(None, [_text(parts["prompt"], "prompt"), context]))}]


def _completion(parts: dict[str, Any]) -> list[Message]:
    completion = parts["completion"]
    turns = [completion] if role_of(completion) else completion
    if isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns):
        return turns
    return [{"role": "assistant", "content": _text(completion, "completion"), "reasoning": parts.get("reasoning")}]


def _list(value: Any, part: str) -> list[Any]:
    value = parse_embedded(value, f"its {part}")  # a table's cell holds a list as JSON
    if not isinstance(value, list):
        raise InputError(f"its {part} must be a list, not {reprlib.repr(value)}")
    return value


def _ready_ids(parts: dict[str, Any]) -> ReadyIds:
    lists = {part: _list(value, part) for part, value in parts.items() if value != "" or part == "input_ids"}
    for part, values in lists.items():
        if not set(map(type, values)) <= {int} and not (part in _MASKS and all(value in (0, 1) for value in values)):
            wrong = next(value for value in values if type(value) is not int)
            raise InputError(f"its {part} must be whole numbers, and one is {reprlib.repr(wrong)}")
        if len(values) != len(lists["input_ids"]):
            raise InputError(f"it has {len(lists['input_ids'])} input_ids and {len(values)} {part}; they must line up")
    for part in lists.keys() & {"completion_mask", "assistant_masks"}:  # TRL's ways to say what is learned
        if not set(mask := lists.pop(part)) <= {0, 1}:
            raise InputError(f"its {part} can hold only 1 (learn this token) and 0 (context only)")
        labels = lists.get("labels", lists["input_ids"])
        lists["labels"] = [label if learned else IGNORE for label, learned in zip(labels, mask, strict=True)]
    if 0 in (mask := lists.pop("attention_mask", [])):  # padding has no place in a packed row
        lists = {
            part: [value for value, real in zip(values, mask, strict=True) if real] for part, values in lists.items()
        }
    return ReadyIds(lists["input_ids"], lists.get("labels"))
