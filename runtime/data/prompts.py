"""A file of prompts: lines of text, or records in the shapes of training data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...functional import InputError
from ..media import Item, Processor
from ..media.processor import warn
from ..text import Tokenizer
from ..text.attachments import ENCODER_OF, attach, attachments, media_columns
from ..text.marks import Report
from ..text.messages import Message, read_turns, refuse_audio
from .columns import NAMES, layout_of, plain
from .documents import CONTROL_TOKENS
from .files import Paths
from .records import PlainText, Record, read_records
from .shapes import read_chat

_ASKING = ("messages", "prompt", "text")
_AROUND_A_PROMPT = ("input", "system", "history", "tools", "variables")


@dataclass(frozen=True)
class EncodedPrompt:
    """Token ids, and the items whose placeholders they hold. Those are measured, but not yet decoded."""

    ids: list[int]
    items: Sequence[Item] = ()

    @property
    def encoders(self) -> set[str]:
        return {ENCODER_OF[item.kind] for item in self.items}


@dataclass(frozen=True)
class ChatPrompt:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)

    def encode(self, tokenizer: Tokenizer, processor: Processor, report: Report | None = None) -> EncodedPrompt:
        """Up to where the model's answer starts. `report` is told what a reader of training data would warn of."""
        items = [processor.measure(attachment, report or warn) for attachment in attachments(self.messages)]
        rendered = tokenizer.template.for_prompt(self.messages, self.tools, True, self.variables)
        if report and rendered.controls is not None:
            report(CONTROL_TOKENS)
        if not items:
            return EncodedPrompt(tokenizer.encode_rendered([rendered])[0][0])
        return EncodedPrompt(processor.encode(tokenizer, rendered, items).ids, items)


def read_messages(messages: Any) -> list[Message]:
    """A chat from Python in the form that templates expect. Each message keeps its own media."""
    normal = [turn.message for turn in read_turns(messages)]
    attach(normal, {}, Path())
    return normal


def read_prompts(paths: Paths) -> list[Record]:
    """Records whose values are `ChatPrompt`s. An answer that a record holds already is left out."""
    prompts = []
    for record in split_into_lines(read_records(paths, is_header=has_prompt)):
        try:
            prompts.append(record._replace(value=prompt_in(record.value, record.path.parent)))
        except InputError as error:
            raise InputError(f"{record.where}: {error}") from None
    if not prompts:
        raise InputError(f"{paths} holds no prompt")
    return prompts


def split_into_lines(records: Iterator[Record]) -> Iterator[Record]:
    for record in records:
        if isinstance(record.value, PlainText):
            lines = enumerate("".join(record.value.blocks).split("\n"), 1)
            yield from (Record(line, record.path, number) for number, line in lines if line.strip())
        else:
            yield record


def has_prompt(names: list[str]) -> bool:
    return any(plain(name) in NAMES[part] for name in names for part in _ASKING)


def prompt_in(value: Any, folder: Path, report: Report = warn) -> ChatPrompt:
    """The chat that a record asks, without any answer at its end. Relative paths of media start at `folder`."""
    record = value if isinstance(value, dict) else {"messages" if isinstance(value, list) else "prompt": value}
    named = {plain(key): entry for key, entry in record.items()}
    refuse_audio(named)
    read = {name for part in (*_ASKING, *_AROUND_A_PROMPT) for name in NAMES[part]}
    if isinstance(named.get("prompt"), list) and named["prompt"]:  # as in TRL, it is the whole conversation
        read -= {*NAMES["messages"], *NAMES["input"]}
    elif named.get("prompt"):  # only text can be added to it, and not a list such as a program's test cases
        read -= {name for name in NAMES["input"] if isinstance(named.get(name), list | dict)}
    asked = {key: entry for key, entry in record.items() if entry is not None and plain(key) in read}
    if not has_prompt(list(asked)):
        raise InputError("it holds no prompt. Name its column 'prompt', 'messages' or 'text'")
    asked["completion"] = ""
    layout = layout_of(asked, {}, lambda choice: "a file that has only one of them")
    parts = {"prompt" if part == "text" else part: asked[key] for part, key in layout.items()}
    turns, tools, variables = read_chat({"completion": "", **parts})
    messages = [turn.message for turn in turns]
    attach(messages, media_columns(named, report), folder)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise InputError("it holds no prompt, only an answer")
    return ChatPrompt(messages, tools, variables)
