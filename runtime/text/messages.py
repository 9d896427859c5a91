"""Chat messages and tool definitions, checked and brought into the one form that templates expect."""

import json
import re
import reprlib
from typing import Any, NoReturn

from ...functional.core.errors import InputError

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
    "observation": "tool",
    "tool_response": "tool",
}
_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT and ms-swift give a call a turn of its own
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_LEADING_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
MEDIA_KEYS = ("image", "images", "image_url", "video", "videos", "video_url", "audio", "audios")


def normalize_messages(messages: Any) -> list[Message]:
    """OpenAI or ShareGPT turns as {role, content, reasoning_content?, tool_calls?}, with text and parsed arguments."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"a chat must be a list of one or more messages, not {reprlib.repr(messages)}")
    result: list[Message] = []
    for number, turn in enumerate(messages, 1):
        try:
            message, is_call_turn = _message(turn)
        except InputError as error:
            raise InputError(f"message {number}: {error}") from None
        if is_call_turn and result and result[-1]["role"] == "assistant":
            result[-1] = message | result[-1] | {"tool_calls": result[-1].get("tool_calls", []) + message["tool_calls"]}
        else:
            result.append(message)
    return result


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


def refuse_media(fields: dict[str, Any]) -> None:
    for key in MEDIA_KEYS:
        if fields.get(key):
            raise InputError(f"it has {key!r}, and only text is supported. Remove the record or its {key!r}")


def _message(turn: Any) -> tuple[Message, bool]:
    if not isinstance(turn, dict):
        raise InputError(f"expected an object with 'role' and 'content', not {reprlib.repr(turn)}")
    # Parquet fills the keys that a message lacks with nulls.
    fields = {str(key).lower(): value for key, value in turn.items() if value is not None}
    refuse_media(fields)
    role = fields.pop("role" if "role" in fields else "from", None)
    content = fields.pop("content" if "content" in fields else "value", None)
    name = role.strip().lower() if isinstance(role, str) else None
    if name in _CALL_ROLES:
        if isinstance(content, str) and (thinking := _LEADING_THOUGHT.match(content)):  # as LLaMA-Factory allows
            fields["reasoning_content"], content = thinking[1].strip(), content[thinking.end() :]
        return {**fields, "role": "assistant", "content": "", "tool_calls": _calls(content)}, True
    if name not in ROLES:
        raise InputError(f"its role is {reprlib.repr(role)}; use system, user, assistant or tool")
    role = ROLES[name]
    calls = [fields.pop(key, None) for key in ("tool_calls", "function_call")]
    thoughts = [fields.pop(key) for key in _REASONING_KEYS if key in fields]
    if role == "tool" and isinstance(content, dict | list) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=_not_json)
    if content is None and not (any(calls) or any(thoughts)):
        raise InputError("it has no 'content'")
    text, thought = _text_and_reasoning("" if content is None else content)
    message = {"role": role, "content": text, **fields}
    if thought := next(filter(None, thoughts), thought):
        if not isinstance(thought, str):
            raise InputError(f"its reasoning must be text, not {reprlib.repr(thought)}")
        message["reasoning_content"] = thought
    if any(calls):
        if role != "assistant":
            raise InputError(f"only the assistant can call tools, and its role is {role!r}")
        message["tool_calls"] = _calls(calls[0] or calls[1])
    return message, False


def _not_json(value: Any) -> NoReturn:
    raise InputError(f"its content holds {reprlib.repr(value)}, which JSON cannot spell. Store it as text")


def _is_parts(content: Any) -> bool:
    kinds = (*_TEXT_PARTS, *MEDIA_KEYS, "input_image", "input_audio")
    return bool(content) and all(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _text_and_reasoning(content: Any) -> tuple[str, str]:
    if isinstance(content, str):
        return content, ""
    if not isinstance(content, list):
        raise InputError(f"its content must be text or a list of parts, not {reprlib.repr(content)}; put it in quotes")
    texts: list[str] = []
    thoughts: list[str] = []
    for part in content:
        fields = {"text": part} if isinstance(part, str) else part
        if not isinstance(fields, dict):
            raise InputError(f"a content part must be an object, not {reprlib.repr(part)}")
        refuse_media(fields)
        kind = fields.get("type") or "text"
        if kind not in (*_TEXT_PARTS, *_REASONING_KEYS):
            raise InputError(f"it has a part of type {reprlib.repr(kind)}, and only text is supported")
        text = fields.get(kind) if fields.get("text") is None else fields["text"]
        if not isinstance(text, str):
            raise InputError(f"the part {reprlib.repr(part)} holds no text")
        (texts if kind in _TEXT_PARTS else thoughts).append(text)
    return "".join(texts), "".join(thoughts)


def _calls(value: Any) -> list[dict[str, Any]]:
    calls = parse_embedded(value, "a tool call")
    result = []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function") or call if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
            raise InputError(f"a tool call needs a function's 'name', and {reprlib.repr(call)} has none")
        what = f"the arguments of {reprlib.repr(function['name'])}"
        arguments = parse_embedded(function.get("arguments") or function.get("parameters") or {}, what)
        if not isinstance(arguments, dict):
            raise InputError(f"{what} must be a JSON object, not {reprlib.repr(arguments)}")
        identity = {"id": call["id"]} if call.get("id") else {}
        result.append({**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return result
