"""The functions that a chat offers, and calls of them as models write them."""

import json
import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from ...functional.core.errors import InputError
from ..text import Tokenizer
from .protocol import Body, field, refuse, reject_constant

Schema = dict[str, Any]

MAX_TOOLS = 128
MAX_ALTERNATIVES = 256  # of one argument's schema, references included
CALL_START, CALL_END = "<tool_call>", "</tool_call>"
XML, JSON = "xml", "json"  # Qwen3.5 writes <function=NAME><parameter=KEY>, and Qwen3 an object

_NAME = re.compile(r"[\w.:-]{1,128}")
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>\s*(.*)</function>\s*", re.DOTALL)
# Only a closing tag that the next parameter or the call's end follows ends a value, so that values may hold tags.
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>(.*?)</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as Qwen3.5's template writes them
_TYPES = {
    type(None): {"null"}, bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}, str: {"string"},
    list: {"array"}, dict: {"object"},
}  # fmt: skip


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Tools:
    offered: list[Body]  # as the template gets them
    schemas: dict[str, Schema]  # of the functions that may be called
    is_required: bool  # the answer must be calls
    is_single: bool  # at most one
    is_strict: bool  # arguments must follow their schemas

    @classmethod
    def of(cls, body: Body) -> "Tools | None":
        """None if no function may be called."""
        offered, choice = field(body, "tools", list, []), body.get("tool_choice", "auto")
        if len(offered) > MAX_TOOLS:
            refuse("tools", f"There are {len(offered):,} tools, over the limit of {MAX_TOOLS}.")
        functions = [_function(tool, "tools") for tool in offered]
        schemas = {function["name"]: field(function, "parameters", dict, {}) for function in functions}
        if len(schemas) < len(functions):
            refuse("tools", "Two tools have the same name.")
        for name, schema in schemas.items():
            if schema.get("type", "object") != "object":
                refuse(
                    "tools",
                    f"The 'parameters' of {name!r} must have the type object, not {reprlib.repr(schema['type'])}.",
                )
        is_single = not field(body, "parallel_tool_calls", bool, True)
        if isinstance(choice, dict):
            if (name := _function(choice, "tool_choice")["name"]) not in schemas:
                refuse("tool_choice", f"'tool_choice' names {name!r}, which is not among the 'tools'.")
            return cls(offered, {name: schemas[name]}, True, True, True)
        if choice not in ("auto", "none", "required"):
            refuse("tool_choice", f"'tool_choice' must be auto, none, required or a function: {reprlib.repr(choice)}.")
        if choice == "required" and not offered:
            refuse("tool_choice", "'tool_choice' is required, but there are no 'tools'.")
        if choice == "none" or not offered:
            return None
        is_strict = any(field(function, "strict", bool) for function in functions)
        return cls(offered, schemas, choice == "required", is_single, is_strict)

    @property
    def needs_grammar(self) -> bool:
        return self.is_required or self.is_single or self.is_strict

    def read_call(self, text: str) -> Call | None:
        """The call that `text`, which stood between the tags, spells in either syntax, if it is a whole one."""
        if function := _FUNCTION.fullmatch(text):
            name, rest, arguments, position = function[1], function[2], {}, 0
            while position < len(rest):
                if not (parameter := _PARAMETER.match(rest, position)):
                    return None
                value, position = parameter[2].removeprefix("\n").removesuffix("\n"), parameter.end()
                arguments[parameter[1]] = _typed(value, parameter[1], self.schemas.get(name, {}))
            return Call(name, json.dumps(arguments, ensure_ascii=False))
        try:
            call = _loads(text)
        except ValueError:
            return None
        if isinstance(call, dict) and isinstance(call.get("name"), str) and isinstance(call.get("arguments", {}), dict):
            return Call(call["name"], json.dumps(call.get("arguments", {}), ensure_ascii=False))
        return None


def _function(entry: Any, param: str) -> Body:
    function = entry.get("function") if isinstance(entry, dict) and entry.get("type") == "function" else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        refuse(param, f'\'{param}\' takes {{"type": "function", "function": {{"name": ...}}}}: {reprlib.repr(entry)}.')
    if not _NAME.fullmatch(function["name"]):
        refuse(param, f"The name {reprlib.repr(function['name'])} must be 1 to 128 letters, digits or any of _.:-")
    return function


def syntax_of(tokenizer: Tokenizer) -> str | None:
    """How the chat template writes a call, or None if it does so in no way that is known here."""
    call = {"type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    try:
        written = tokenizer.render(chat).rpartition(CALL_START)[2].partition(CALL_END)[0]
    except InputError:
        return None
    if Tools([], {}, False, False, False).read_call(written) != Call("probe", '{"key": "value"}'):
        return None
    return XML if _FUNCTION.fullmatch(written) else JSON


def _loads(text: str) -> Any:
    try:
        value = json.loads(text, parse_constant=reject_constant)
        json.dumps(value, allow_nan=False)  # 1e999 is read as infinity
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return value


def _typed(text: str, key: str, function: Schema) -> Any:
    """A value is written without quotes, so only the schema tells 123 from "123"."""
    properties = function.get("properties")
    schema = properties.get(key) if isinstance(properties, dict) else None
    branches = islice(alternatives(schema or function.get("additionalProperties"), function), MAX_ALTERNATIVES)
    try:
        value = _loads(_PYTHON_CONSTANTS.get(text.strip(), text))
    except ValueError:
        return text
    if isinstance(value, str):
        return text
    kinds = {branch["type"] for branch in branches if _is_listed(value, branch) or branch["type"] == "string"}
    return text if "string" in kinds and not kinds & _TYPES[type(value)] else value


def _is_listed(value: Any, schema: Schema) -> bool:
    """Whether the schema's `const` or `enum` allows `value`. A schema with neither allows any."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return not isinstance(values, list) or value in values


def alternatives(schema: Any, root: Schema) -> Iterator[Schema]:
    """Schemas whose union is `schema`. Each has a single `type`, or none if it could not be told."""
    pending = [schema]
    for _ in range(4 * MAX_ALTERNATIVES):  # references may form a cycle
        if not pending:
            return
        schema = pending.pop(0)
        schema = dict(schema) if isinstance(schema, dict) else {}
        kind = schema.get("type")
        if (target := _referenced(schema.get("$ref"), root)) is not None:
            del schema["$ref"]
            pending.append(schema | target)
        elif union := next((key for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list)), None):
            branches = schema.pop(union)
            pending += [schema | branch if isinstance(branch, dict) else schema for branch in branches]
        elif isinstance(parts := schema.get("allOf"), list) and len(parts) == 1 and isinstance(parts[0], dict):
            del schema["allOf"]
            pending.append(schema | parts[0])
        elif isinstance(kind, list):
            pending += [schema | {"type": each} for each in kind]
        elif isinstance(kind, str):
            yield schema
        elif isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
            pending.append(schema | {"type": sorted({max(_TYPES[type(value)]) for value in values})})
        else:
            yield schema | {"type": None}
    yield {"type": None, "$ref": "endless"}  # which no grammar accepts


def _referenced(reference: Any, root: Schema) -> Schema | None:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    target: Any = root
    for key in reference[2:].split("/"):
        target = target.get(key) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else None
