"""Compares what a chat template wrote with what the chat holds, since a template may leave out any of it."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ...functional.core.errors import InputError
from .attachments import STAND_IN
from .messages import CALLS, CONTENT, REASONING, Message

THINK_TAG = re.compile("</?think>")

CHANGED_ANSWER = "with an answer that the chat template leaves out or changes"
EARLIER_REASONING = "with reasoning before the last user message, which the chat template leaves out"


def thought_and_answer(message: Message) -> tuple[list[str], str]:
    """An assistant's reasoning, whether under its own key or between tags, and the text that follows it."""
    *thoughts, answer = THINK_TAG.split(message[CONTENT] or "")
    return [message.get(REASONING, ""), *thoughts], answer.strip()


def holds(text: str, piece: str) -> bool:
    """Whether `text` has `piece` in it, perhaps with other white space or as a JSON string."""
    if (piece := piece.strip()) in text:
        return True
    if any(json.dumps(piece, ensure_ascii=escaped)[1:-1] in text for escaped in (False, True)):
        return True
    return "".join(piece.split()) in "".join(text.split())


def lost_from_context(messages: list[Message], tools: Any, text: str, spans: dict[int, tuple[int, int]]) -> list[str]:
    """`spans` says where each assistant message stands in `text`."""
    lost = {}
    functions = (tool.get("function", tool) for tool in tools or ())
    if not all(holds(text, str(function.get("name", ""))) for function in functions if isinstance(function, dict)):
        lost["tool definitions"] = True
    start = 0
    waiting = []
    for index, message in enumerate(messages):
        if index not in spans:
            waiting.append(message)
            continue
        for earlier in waiting:
            role = earlier["role"]  # some templates move the system prompt to the last question
            written = text if role == "system" else text[start : spans[index][0]]
            if not all(holds(written, piece) for piece in STAND_IN.split(earlier[CONTENT])):
                lost[{"system": "a system prompt", "user": "a user message", "tool": "a tool's result"}[role]] = True
        start = spans[index][1]
        waiting = []
    return [f"with {what} that the chat template leaves out" for what in lost]


def lost_from_answer(message: Message, written: str, is_earlier: bool) -> Iterator[str]:
    """`written` is the learned text. `is_earlier` says that a user message follows."""
    thoughts, answer = thought_and_answer(message)
    if not holds(written, answer):
        yield CHANGED_ANSWER
    if not all(holds(written, thought) for thought in thoughts):
        yield EARLIER_REASONING if is_earlier else "with reasoning that the chat template leaves out"
    values = (value for call in message.get(CALLS, ()) for value in call["function"]["arguments"].values())
    if not all(holds(written, str(value)) for value in values if type(value) in (str, int)):
        yield "with a tool call's arguments that the chat template leaves out"


def require_calls(message: Message, written: str, index: int) -> None:
    thoughts, answer = thought_and_answer(message)
    for prose in (*thoughts, answer):
        written = written.replace(prose.strip(), "", 1)  # it may name the function too
    for name, count in Counter(call["function"]["name"] for call in message[CALLS]).items():
        if written.count(name) < count:
            raise InputError(
                f"the chat template drops the tool call {name!r} of message {index + 1}. "
                "Use a model whose template supports tool calls, or remove the records that have them"
            )
