"""Chat messages and tool definitions, checked and brought into the one form that templates expect."""

import json
import re
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from ...functional.core.errors import InputError
from .attachments import ATTACHED, PART_TYPES, STAND_INS, read_attachment

Message = dict[str, Any]

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "tool": "tool",
    "function": "tool",
    "ipython": "tool",
    "observation": "tool",
    "tool_response": "tool",
}
CONTENT = "content"
REASONING = "reasoning_content"
CALLS = "tool_calls"
REASONING_KEYS = (REASONING, "reasoning", "thinking")

_AUDIO_KEYS = ("audio", "audios")
_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT and ms-swift give a call a turn of its own
_TEXT_PARTS = ("text", "input_text", "output_text")
_CALL_PARTS = ("tool_call", "tool_use")  # LLaMA-Factory's and Anthropic's
_CALL_KEYS = ("id", "type", "index", "function", "name", "arguments", "parameters", "input")
_LEADING_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


class Part(NamedTuple):
    """A stretch of a message, and what the record says about it."""

    key: str  # CONTENT, REASONING or CALLS
    start: int  # in characters, or in calls
    end: int
    extras: tuple[tuple[str, Any], ...]  # the keys of the part and of its turn that hold no text, such as `weight`


@dataclass
class Turn:
    """A message, and the parts that it was joined from."""

    message: Message
    parts: list[Part]

    def add(self, key: str, value: Any, extras: Iterable[tuple[str, Any]]) -> None:
        """Append text, or a list of calls."""
        before = self.message.get(key) or value[:0]
        self.parts.append(Part(key, len(before), len(before) + len(value), tuple(extras)))
        if value or key == CONTENT:
            self.message[key] = before + value

    def absorb(self, later: "Turn") -> None:
        """Become one message with the turn that follows."""
        for key, start, end, extras in later.parts:
            self.add(key, later.message.get(key, "")[start:end], extras)
        self.message = later.message | self.message


def normalize_messages(messages: Any) -> list[Message]:
    """Turns as {role, content, reasoning_content?, tool_calls?}, with text and parsed arguments.

    The content is None where a turn that calls tools has none.
    """
    normal = [turn.message for turn in read_turns(messages)]
    if any(ATTACHED in message for message in normal):
        raise InputError(
            "this chat has media, and a tokenizer alone reads only text. Give the chat to runtime.generate"
        )
    return normal


def read_turns(messages: Any) -> list[Turn]:
    """The turns of a chat in OpenAI's, Anthropic's or ShareGPT's form."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"a chat must be a list of one or more messages, not {reprlib.repr(messages)}")
    turns: list[Turn] = []
    for number, message in enumerate(messages, 1):
        try:
            _append(turns, message)
        except InputError as error:
            raise InputError(f"message {number}: {error}") from None
    return turns


def role_of(value: Any) -> str | None:
    """The role that a message names, in lower case, or None if `value` is no message."""
    if not isinstance(value, dict):
        return None
    fields = {str(key).lower(): entry for key, entry in value.items()}
    role = fields.get("role") or fields.get("from")
    name = role.strip().lower() if isinstance(role, str) else None
    return name if name in (*ROLES, *_CALL_ROLES, "pretrain") else None


def normalize_tools(tools: Any) -> list[dict[str, Any]] | None:
    """Tool definitions, given as a list or as JSON text."""
    tools = parse_embedded(tools, "tools") if tools else None
    if not tools:
        return None
    entries = [parse_embedded(tool, "a tool") for tool in (tools if isinstance(tools, list | tuple) else [tools])]
    for tool in entries:
        if not isinstance(tool, dict):
            raise InputError(f"a tool must be an object that describes a function, not {reprlib.repr(tool)}")
    return entries


def parse_embedded(value: Any, what: str) -> Any:
    """`value`, parsed if it is JSON inside a string."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} must be valid JSON, and {reprlib.repr(value)} is not ({error})") from None


def refuse_audio(fields: dict[str, Any]) -> None:
    for key in _AUDIO_KEYS:
        if fields.get(key):
            raise InputError(f"it has {key!r}, and no model here hears audio. Remove the record or its {key!r}")


def _present(value: dict[Any, Any]) -> dict[str, Any]:
    """Parquet fills the keys that an object lacks with nulls."""
    fields = {str(key).lower(): entry for key, entry in value.items() if entry is not None}
    refuse_audio(fields)
    return fields


def _media_key(fields: dict[str, Any]) -> str | None:
    filled = (key for key in PART_TYPES if key in fields)
    return next((key for key in filled if not isinstance(fields[key], str | list | dict) or fields[key]), None)


def _refuse_stray_media(fields: dict[str, Any]) -> None:
    if key := _media_key(fields):
        raise InputError(f"it has {key!r} beside its text. Give each item a part of its own, or a column of the record")


def _append(turns: list[Turn], message: Any) -> None:
    if not isinstance(message, dict):
        raise InputError(f"expected an object with 'role' and 'content', not {reprlib.repr(message)}")
    fields = _present(message)
    role = fields.pop("role" if "role" in fields else "from", None)
    content = fields.pop(CONTENT if CONTENT in fields else "value", None)
    name = role.strip().lower() if isinstance(role, str) else None
    if name in _CALL_ROLES:
        if isinstance(content, str) and (thinking := _LEADING_THOUGHT.match(content)):  # as LLaMA-Factory allows
            fields[REASONING] = thinking[1].strip()
            content = content[thinking.end() :]
        turn = _turn("assistant", None, {**fields, CALLS: content})
        if turns and turns[-1].message["role"] == "assistant":
            turns[-1].absorb(turn)
        else:
            turns.append(turn)
        return
    if name not in ROLES:
        raise InputError(f"its role is {reprlib.repr(role)}; use system, user, assistant or tool")
    if isinstance(content, list) and (results := [part for part in content if _kind(part) == "tool_result"]):
        turns += map(_tool_result, results)  # Anthropic puts them into the user's turn
        content = [part for part in content if _kind(part) != "tool_result"]
        if not content:
            turns[-1].add(CONTENT, "", fields.items())
            return
    turns.append(_turn(ROLES[name], content, fields))


def _tool_result(part: dict[str, Any]) -> Turn:
    fields = _present(part)
    del fields["type"]
    if "tool_use_id" in fields:
        fields["tool_call_id"] = fields.pop("tool_use_id")
    return _turn("tool", fields.pop(CONTENT, ""), fields)


def _turn(role: str, content: Any, fields: dict[str, Any]) -> Turn:
    """Templates also get the `fields` that are not read here, as they do in transformers."""
    _refuse_stray_media(fields)
    calls = _pop_first(fields, (CALLS, "function_call"))
    thought = _pop_first(fields, REASONING_KEYS)
    if content is None and not (calls or thought):
        raise InputError("it has no 'content'")
    if role == "tool" and isinstance(content, dict | list) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=_not_json)
    turn = Turn({"role": role, CONTENT: None, **fields}, [])
    if isinstance(content, list):
        for part in content:
            _add_part(turn, part, fields)
    elif isinstance(content, str):
        turn.add(CONTENT, content, fields.items())
    elif content is not None:
        raise InputError(f"its content must be text or a list of parts, not {reprlib.repr(content)}; put it in quotes")
    if thought and thought != turn.message.get(REASONING):
        if not isinstance(thought, str):
            raise InputError(f"its reasoning must be text, not {reprlib.repr(thought)}")
        turn.add(REASONING, thought, fields.items())
    if calls:
        _add_calls(turn, calls, [*fields.items()])
    if CALLS in turn.message and role != "assistant":
        raise InputError(f"only the assistant can call tools, and its role is {role!r}")
    if CALLS not in turn.message and turn.message[CONTENT] is None:
        turn.add(CONTENT, "", fields.items())
    return turn


def _pop_first(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    """The first value under any of several names. Another that differs from it stays in `fields`, to be reported."""
    first = None
    for name in names:
        if name in fields and (not first or not fields[name] or fields[name] == first):
            first = fields.pop(name) or first
    return first


def _not_json(value: Any) -> NoReturn:
    raise InputError(f"its content holds {reprlib.repr(value)}, which JSON cannot spell. Store it as text")


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def _is_parts(content: Any) -> bool:
    kinds = (*_TEXT_PARTS, *PART_TYPES, *_AUDIO_KEYS, "input_audio")
    return bool(content) and all(_kind(part) in kinds for part in content)


def _add_part(turn: Turn, part: Any, turn_fields: dict[str, Any]) -> None:
    if not isinstance(part, dict | str):
        raise InputError(f"a content part must be an object, not {reprlib.repr(part)}")
    fields = {"text": part} if isinstance(part, str) else _present(part)
    kind = fields.pop("type", None) or ("text" not in fields and _media_key(fields)) or "text"
    if isinstance(kind, str) and kind in PART_TYPES:
        _add_media(turn, PART_TYPES[kind], fields, turn_fields)
        return
    _refuse_stray_media(fields)
    if kind in _CALL_PARTS:
        if "value" in fields:
            _add_calls(turn, fields.pop("value"), [*turn_fields.items(), *fields.items()])
        else:
            _add_calls(turn, fields, [*turn_fields.items()])
    elif kind == "redacted_thinking":
        turn.add(REASONING, "", [*turn_fields.items(), (kind, True)])
    elif kind in (*_TEXT_PARTS, *REASONING_KEYS):
        text = next((fields.pop(key) for key in ("text", kind, "value", CONTENT) if key in fields), None)
        if not isinstance(text, str):
            raise InputError(f"the part {reprlib.repr(part)} holds no text")
        turn.add(CONTENT if kind in _TEXT_PARTS else REASONING, text, [*turn_fields.items(), *fields.items()])
    else:
        raise InputError(f"it has a part of type {reprlib.repr(kind)}; use text, image, video or time_series")


def _add_media(turn: Turn, kind: str, fields: dict[str, Any], turn_fields: dict[str, Any]) -> None:
    if turn.message["role"] not in ("user", "tool"):
        raise InputError(f"its role is {turn.message['role']}, and only the user's and tools' messages can hold media")
    attachment, unread = read_attachment(kind, fields)
    turn.message.setdefault(ATTACHED, []).append(attachment)
    turn.add(CONTENT, STAND_INS[kind], [*turn_fields.items(), *unread.items()])


def _add_calls(turn: Turn, value: Any, extras: list[tuple[str, Any]]) -> None:
    calls = parse_embedded(value, "a tool call")
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function") or call if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
            raise InputError(f"a tool call needs a function's 'name', and {reprlib.repr(call)} has none")
        what = f"the arguments of {reprlib.repr(function['name'])}"
        spelled = function.get("arguments") or function.get("parameters") or function.get("input") or {}
        if not isinstance(arguments := parse_embedded(spelled, what), dict):
            raise InputError(f"{what} must be a JSON object, not {reprlib.repr(arguments)}")
        identity = {"id": call["id"]} if call.get("id") else {}
        normal = {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
        unread = [
            (key, entry) for key, entry in (function | call).items() if key not in _CALL_KEYS and entry is not None
        ]
        turn.add(CALLS, [normal], [*extras, *unread])
