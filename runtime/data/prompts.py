"""A file of prompts: lines of text, or records in the shapes of training data."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ...functional.core.errors import InputError
from ..text.messages import Message, refuse_media
from .columns import NAMES, layout_of, plain
from .files import Paths
from .records import PlainText, Record, read_records
from .shapes import read_chat

_ASKING = ("messages", "prompt", "text")


@dataclass(frozen=True)
class ChatPrompt:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)


def read_prompts(paths: Paths) -> list[Record]:
    """Records whose values are `ChatPrompt`s. An answer that a record holds already is left out."""
    prompts = []
    for record in _split_into_lines(read_records(paths, is_header=_has_prompt)):
        try:
            prompts.append(record._replace(value=_prompt(record.value)))
        except InputError as error:
            raise InputError(f"{record.where}: {error}") from None
    if not prompts:
        raise InputError(f"{paths} holds no prompt")
    return prompts


def _split_into_lines(records: Iterator[Record]) -> Iterator[Record]:
    for record in records:
        if isinstance(record.value, PlainText):
            lines = enumerate("".join(record.value.blocks).split("\n"), 1)
            yield from (Record(line, record.path, number) for number, line in lines if line.strip())
        else:
            yield record


def _has_prompt(names: list[str]) -> bool:
    return any(plain(name) in NAMES[part] for name in names for part in _ASKING)


def _prompt(value: Any) -> ChatPrompt:
    record = value if isinstance(value, dict) else {"messages" if isinstance(value, list) else "prompt": value}
    refuse_media({plain(key): entry for key, entry in record.items()})
    unread = (*NAMES["completion"], *NAMES["reasoning"], "input_ids")
    asked = {key: entry for key, entry in record.items() if entry is not None and plain(key) not in unread}
    if not _has_prompt(list(asked)):
        raise InputError("it holds no prompt. Name its column 'prompt', 'messages' or 'text'")
    asked["completion"] = ""
    layout = layout_of(asked, {}, lambda choice: "a file that has only one of them")
    parts = {"prompt" if part == "text" else part: asked[key] for part, key in layout.items()}
    turns, tools, variables = read_chat({"completion": "", **parts})
    messages = [turn.message for turn in turns]
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise InputError("it holds no prompt, only an answer")
    return ChatPrompt(messages, tools, variables)
