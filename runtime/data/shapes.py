"""Recognises what a record is (text, a chat or ready ids) from its columns' names."""

import math
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from ...functional.batches.batch import IGNORE
from ...functional.core.errors import InputError
from ..text.messages import Message, normalize_messages, normalize_tools, parse_embedded, refuse_media
from .json_values import SpelledFloat
from .records import PlainText

# Each part that a column can play, and the names that play it without being told to.
NAMES = {
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "messages": ("messages", "conversations", "conversation", "chat", "dialog", "dialogue"),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "user", "human"),
    "completion": (
        "output",
        "completion",
        "response",
        "answer",
        "solution",
        "target",
        "targets",
        "outputs",
        "assistant",
    ),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "tools": ("tools", "functions"),
    "variables": ("chat_template_kwargs",),
    "attention_mask": ("attention_mask",),
    "completion_mask": ("completion_mask", "loss_mask"),
    "assistant_masks": ("assistant_masks", "assistant_mask"),
    "text": ("text", "content", "document"),
}
# The required and the optional parts of each shape. The first that fits wins: Alpaca sets often have a `text` too.
_SHAPES = (
    (("input_ids",), ("labels", "attention_mask", "completion_mask", "assistant_masks")),
    (("messages",), ("system", "tools", "variables")),
    (("prompt", "completion"), ("input", "system", "history", "reasoning", "tools", "variables")),
    (("text",), ()),
)
_REQUIRED = {part for required, _ in _SHAPES for part in required}
# These settle it when several columns could be the prompt or the completion.
_USUAL_PAIRS = (("instruction", "output"), ("prompt", "completion"), ("problem", "solution"), ("question", "answer"))


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    is_pair: bool = False  # just a prompt and its completion, which need no template


@dataclass(frozen=True)
class Ids:
    tokens: list[int]
    labels: list[int] | None


Example = PlainText | Chat | Ids


def parse_columns(columns: str | Mapping[str, str] | None) -> dict[str, str]:
    """{part: column} from a mapping or from "prompt=Frage,completion=Antwort"."""
    if isinstance(columns, str):
        columns = {part: name for part, _, name in (pair.partition("=") for pair in columns.split(",") if pair.strip())}
    result = {part.strip(): _plain(name) for part, name in (columns or {}).items()}
    for part, name in result.items():
        if part not in NAMES or not name:
            raise InputError(f"--columns takes PART=COLUMN pairs, and {part!r} is not one. Parts: {', '.join(NAMES)}")
    return result


class Shapes:
    """Turns records into examples, and remembers how their columns were read."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        self._columns = columns
        self._layouts: dict[tuple[str, ...], dict[str, str]] = {}
        self._unused: dict[str, None] = {}
        self._seen: Counter[tuple[str, ...]] = Counter()

    def is_header(self, names: list[str]) -> bool:
        try:
            self._layout(names)
        except InputError:
            return False
        return True

    def example(self, value: Any) -> Example:
        if isinstance(value, PlainText):
            return value
        if isinstance(value, str):
            return PlainText([value])
        if isinstance(value, list):
            return Chat(normalize_messages(value))
        if not isinstance(value, dict):
            raise InputError(f'a record must be an object such as {{"text": "..."}}, not {reprlib.repr(value)}')
        refuse_media({key.lower(): entry for key, entry in value.items()})
        layout = self._layout_of(value)
        self._seen[tuple(_plain(key) for part, key in layout.items() if part in _REQUIRED)] += 1
        parts = {part: value[key] for part, key in layout.items()}
        if "input_ids" in parts:
            return _ids(parts)
        if "text" in parts:
            return PlainText([_text(parts["text"], "text")])
        return _chat(parts)

    def notes(self) -> list[str]:
        notes = []
        if len(self._seen) > 1:  # often on purpose, but a record that has lost a column also looks like this
            kinds = (f"{count:,} from {' + '.join(map(repr, keys))}" for keys, count in self._seen.items())
            notes.append(f"Records are read from different columns: {', '.join(kinds)}.")
        if self._unused:
            notes.append(f"Columns that are not used: {', '.join(map(reprlib.repr, list(self._unused)[:20]))}.")
        return notes

    def _layout_of(self, record: dict[str, Any]) -> dict[str, str]:
        keys = tuple(key for key, value in record.items() if value is not None)
        if keys not in self._layouts:
            if len(self._layouts) > 1000:
                self._layouts.clear()
            if not self.is_header(list(keys)):
                empty = [key for key in self._layout(record).values() if record[key] is None]
                raise InputError(f"its {empty[0]!r} is null. Fill it in or remove the record")
            layout = self._layouts[keys] = self._layout(keys)
            if len(self._unused) < 20:
                self._unused.update(dict.fromkeys(key for key in keys if key not in layout.values()))
        return self._layouts[keys]

    def _layout(self, keys: Iterable[str]) -> dict[str, str]:
        """{part: key}"""
        present: dict[str, str] = {}
        for key in keys:
            if present.setdefault(_plain(key), key) != key:
                raise InputError(f"it has both {present[_plain(key)]!r} and {key!r}; keep one")
        listing = reprlib.Repr()
        listing.maxlist = 20
        found = listing.repr(list(present.values()))
        free = present.keys() - self._columns.values()
        options = {part: [name for name in names if name in free] for part, names in NAMES.items()}
        for prompt, completion in _USUAL_PAIRS:
            if prompt in free and completion in free:
                options.update(prompt=[prompt], completion=[completion])
                break
        if "text" in free:
            options["text"] = ["text"]
        if options["prompt"][1:] == ["input"]:
            options["prompt"].pop()
        options.update({part: [name] if name in present else [] for part, name in self._columns.items()})
        options["input"] = [name for name in options["input"] if name not in options["prompt"]]
        for required, optional in _SHAPES:
            if self._columns.keys() <= {*required, *optional} and all(options[part] for part in required):
                for part in required:
                    if len(options[part]) > 1:
                        first, second = (present[name] for name in options[part][:2])
                        raise InputError(
                            f"both {first!r} and {second!r} could be the {part}. Choose with --columns {part}={first}"
                        )
                return {part: present[options[part][0]] for part in (*required, *optional) if options[part]}
        if self._columns:
            asked = ",".join(f"{part}={name}" for part, name in self._columns.items())
            raise InputError(f"--columns {asked} does not make text, a chat or a pair of its columns {found}")
        raise InputError(
            f"its columns {found} are no known shape. Expected 'text', 'messages', 'input_ids', or a pair such as "
            "'prompt' and 'completion'; name others with --columns text=NAME or --columns prompt=NAME,completion=NAME"
        )


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def _text(value: Any, part: str) -> str:
    """A number, as in "answer": 1.50, stands for its spelling in the file."""
    if isinstance(value, str):
        return value
    if isinstance(value, SpelledFloat) and math.isfinite(value):
        return value.spelling
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return repr(value)
    raise InputError(f"its {part} must be text, not {reprlib.repr(value)}")


def _chat(parts: dict[str, Any]) -> Chat:
    messages = []
    for pair in _list(parts.get("history") or [], "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise InputError(f"its history must be a list of [prompt, answer] pairs, and has {reprlib.repr(pair)}")
        messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    is_sharegpt = False
    if "messages" in parts:
        turns = _list(parts["messages"], "messages")
        turns = [turn for entry in turns for turn in _turns(entry)]
        messages, is_sharegpt = normalize_messages(turns), "from" in (str(key).lower() for key in turns[0])
    else:
        messages = normalize_messages(messages + _prompt(parts) + _completion(parts))
    if system := _text(parts.get("system", ""), "system prompt"):
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0]["content"] != system:
            raise InputError("it has a system column and also a different system message; keep one")
    variables = parse_embedded(parts.get("variables") or {}, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise InputError(f"its chat_template_kwargs must be an object, not {reprlib.repr(variables)}")
    tools = normalize_tools(parts.get("tools"))
    if tools and is_sharegpt:  # it lists bare functions, and models are served them in OpenAI's wrapping
        tools = [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools]
    is_pair = isinstance(parts.get("prompt"), str) and not tools and [len(message) for message in messages] == [2, 2]
    return Chat(messages, tools, variables, is_pair)


def _turns(entry: Any) -> list[Any]:
    """ms-swift's kind of ShareGPT has a whole exchange in one object."""
    if isinstance(entry, dict) and entry.keys() == {"human", "assistant"}:
        return [{"role": role, "content": entry[role]} for role in ("human", "assistant")]
    return [entry]


def _prompt(parts: dict[str, Any]) -> list[Message]:
    context = _text(parts.get("input", ""), "input")
    if isinstance(parts["prompt"], list) and not context:  # the turns so far, as TRL has them: not to be learned
        turns = normalize_messages(parts["prompt"])
        return [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in turns]
    return [{"role": "user", "content": "\n".join(filter(None, [_text(parts["prompt"], "prompt"), context]))}]


def _completion(parts: dict[str, Any]) -> list[Message]:
    completion = parts["completion"]
    if isinstance(completion, list) and all(isinstance(turn, dict) for turn in completion):
        return completion
    return [{"role": "assistant", "content": _text(completion, "completion"), "reasoning": parts.get("reasoning")}]


def _list(value: Any, part: str) -> list[Any]:
    value = parse_embedded(value, f"its {part}")  # a table's cell holds a list as JSON
    if not isinstance(value, list):
        raise InputError(f"its {part} must be a list, not {reprlib.repr(value)}")
    return value


def _ids(parts: dict[str, Any]) -> Ids:
    lists = {part: _list(value, part) for part, value in parts.items() if value != "" or part == "input_ids"}
    for part, values in lists.items():
        if not set(map(type, values)) <= {int}:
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
    return Ids(lists["input_ids"], lists.get("labels"))
