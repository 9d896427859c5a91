"""`response_format` and `tool_choice` as llguidance grammars, and the masks that hold a request to one."""

import json
import logging
import re
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import llguidance
import numpy as np

from ...functional.core.errors import InputError
from ..engine.request import as_bitmask
from ..text.reasoning import THINK_END, THINK_START
from ..text.tokenizer import Tokenizer, as_json
from .protocol import Body, field, refuse
from .tools import CALL_END, CALL_START, XML, Schema, Tools, alternatives

log = logging.getLogger("deltafold")

MAX_SCHEMA_BYTES = 256 << 10
MAX_GRAMMAR_BYTES = 4 << 20  # definitions are repeated for each parameter

# Space is bounded, since a model that may write it without end sometimes does.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,20}", "coerce_one_of": False, "lenient": False}
_ANY = "/(?s:.*)/"
_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "format", "$schema", "$comment"}
_STRING_KEYWORDS = {"type", "enum", "const", "pattern", "minLength", "maxLength"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}


class Constraint(NamedTuple):
    """What every rank needs to make the same masks."""

    grammar: str
    think_start: int | None  # the token with which the model may open its reasoning; None if that is not its choice
    think_end: int | None  # the token that ends the reasoning, after which the grammar binds; None without reasoning
    ends: tuple[int, ...]  # the request's stop tokens


def format_of(body: Body) -> Schema | None:
    """The schema that `response_format` asks for."""
    given = field(body, "response_format", dict, {"type": "text"})
    if given.get("type") == "text":
        return None
    if given.get("type") == "json_object":
        return {"type": "object"}
    if given.get("type") != "json_schema":
        refuse(
            "response_format", f"The format {reprlib.repr(given.get('type'))} is not text, json_object or json_schema."
        )
    if (schema := field(field(given, "json_schema", dict, {}), "schema", dict)) is None:
        refuse("response_format", "'response_format' lacks its 'json_schema': {\"name\": ..., \"schema\": ...}.")
    return schema


class Grammars:
    """A model's vocabulary as llguidance sees it. If llguidance cannot read it, only constraints are refused."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer = tokenizer
        self._size = vocabulary
        self._vocabulary: Any = None
        ends = [token for token in tokenizer.stop_tokens if token < vocabulary]
        try:
            self._vocabulary = llguidance.LLTokenizer(
                as_json(tokenizer), n_vocab=max(vocabulary, tokenizer.vocab_size), eos_token=ends or None
            )
        except ValueError as error:
            log.warning("llguidance cannot read this tokenizer (%s). Formats and forced calls are refused.", error)

    def bytes_of(self, token: int) -> bytes:
        if self._vocabulary is None:
            return self._tokenizer.decode([token]).encode()
        return self._vocabulary.decode_bytes([token]) if token < self._tokenizer.vocab_size else b""

    def token_of(self, tag: str) -> int | None:
        ids = self._tokenizer.encode(tag, add_special_tokens=False)
        return ids[0] if len(ids) == 1 else None

    def constraint(
        self,
        schema: Schema | None,
        tools: Tools | None,
        syntax: str | None,
        is_thinking: bool,
        ends: Sequence[int],
        may_think: bool = False,
    ) -> Constraint:
        """The answer is JSON under `schema`, or calls, or with tools that are not required either of them.

        Reasoning comes first if the prompt has opened it (`is_thinking`), or if the model `may_think` and opens it.
        """
        if self._vocabulary is None:
            refuse(None, "llguidance cannot read this model's tokenizer, so no format or call can be enforced.")
        if not ends:
            refuse("stop_token_ids", "This model has no stop token to end a format or a call. Give 'stop_token_ids'.")
        if len(json.dumps([schema, tools and tools.schemas])) > MAX_SCHEMA_BYTES:
            refuse(None, f"The schemas to enforce are larger than the limit of {MAX_SCHEMA_BYTES >> 10} KiB.")
        think_start = self.token_of(THINK_START) if may_think and not is_thinking else None
        can_reason = is_thinking or think_start is not None
        think_end = self.token_of(THINK_END) if can_reason else None
        if can_reason and think_end is None:
            refuse(None, f"This model's {THINK_END} is not one token, so a format needs enable_thinking: false.")
        lark, answers = _Lark(), []
        if schema is not None and not (tools and tools.is_required):
            answers.append(lark.json(schema))
        if tools is not None:
            call = lark.rule(f"{self._tag(CALL_START)} ({lark.functions(tools, syntax)}) {self._tag(CALL_END)}")
            calls = call if tools.is_single else f'{call} ("\\n" {call})*'
            if tools.is_required or schema is not None:
                answers.append(calls)
            else:
                answers.append(f"{lark.terminal(f'{_ANY} & ~/(?s:.*){CALL_START}(?s:.*)/')}? ({calls})?")
        gap = r"/\n{1,2}/? " if can_reason else ""
        grammar = "\n".join([f"start: {gap}({' | '.join(answers)})", *lark.lines])
        return Constraint(grammar, think_start, think_end, tuple(ends))

    def _tag(self, tag: str) -> str:
        """llguidance never lets a special token match text, so one must be named by its id."""
        token = self.token_of(tag)
        return f"<[{token}]>" if token is not None and self._vocabulary.is_special_token(token) else _literal(tag)

    def masks(self, constraint: Constraint, count: int) -> list["GrammarMask"]:
        """A mask for each of `count` choices. The grammar is compiled once."""
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._vocabulary, constraint.grammar, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # the first is the slowest, and finds a grammar that nothing satisfies
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0].partition("): ")
            refuse(None, f"The schema cannot be enforced: {(reason[2] or reason[0])[:500]}")
        skip_the_answer = {*constraint.ends, self.token_of(CALL_START)} - {constraint.think_end}
        sets = _TokenSets(
            reasoning=~self._bits(skip_the_answer),
            think_start=self._bits([constraint.think_start]),
            base_ends=self._bits(self._vocabulary.eos_tokens),
            ends=self._bits(constraint.ends),
        )
        return [GrammarMask(matcher.deep_copy(), constraint, sets) for _ in range(count)]

    def _bits(self, tokens: Iterable[int | None]) -> np.ndarray:
        chosen = np.zeros(self._size, bool)
        chosen[[token for token in tokens if token is not None and token < self._size]] = True
        return as_bitmask(chosen)


class _TokenSets(NamedTuple):
    """Each is a bitmask of int32 words."""

    reasoning: np.ndarray  # what the model may write while it reasons
    think_start: np.ndarray
    base_ends: np.ndarray  # with which llguidance ends every grammar: the base model's stop tokens
    ends: np.ndarray  # the request's, which differ if its adapter has another chat template


class GrammarMask:
    """A `mask` for `Engine.submit`. Each call may take back drafts that the one before was asked about."""

    def __init__(self, matcher: Any, constraint: Constraint, sets: _TokenSets) -> None:
        self._matcher = matcher
        self._constraint = constraint
        self._sets = sets
        self._consumed: list[int] = []

    def __call__(self, tokens: list[int]) -> np.ndarray:
        think_start, think_end = self._constraint.think_start, self._constraint.think_end
        if think_start is not None and not tokens:
            return self._after([]) | self._sets.think_start
        if think_end is None or (think_start is not None and tokens[0] != think_start):
            return self._after(tokens)
        if think_end not in tokens:
            return self._sets.reasoning
        return self._after(tokens[tokens.index(think_end) + 1 :])

    def _after(self, answer: list[int]) -> np.ndarray:
        """What the grammar allows after these tokens of the answer."""
        matcher, sets = self._matcher, self._sets
        kept = min(len(answer), len(self._consumed))
        while answer[:kept] != self._consumed[:kept]:
            kept -= 1
        if kept < len(self._consumed):
            matcher.rollback(len(self._consumed) - kept)
        if kept < len(answer):
            matcher.consume_tokens(answer[kept:])
        self._consumed = list(answer)
        words = np.frombuffer(matcher.compute_bitmask(), np.int32)[: len(sets.ends)]
        if matcher.is_error():
            raise InputError(f"the schema could not be followed: {matcher.get_error().splitlines()[0][:500]}")
        return (words & ~sets.base_ends) | sets.ends if matcher.is_accepting() else words


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Lark:
    """Collects a grammar's definitions. Each method returns an expression that refers to them."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._size = 0

    def _define(self, prefix: str, expression: str) -> str:
        name, self._size = f"{prefix}{len(self.lines)}", self._size + len(expression)
        if self._size > MAX_GRAMMAR_BYTES:
            refuse("tools", f"The tools' grammar is larger than the limit of {MAX_GRAMMAR_BYTES >> 20} MiB.")
        self.lines.append(f"{name}: {expression}")
        return name

    def rule(self, expression: str) -> str:
        return self._define("rule", expression)

    def terminal(self, expression: str) -> str:
        return self._define("TEXT", expression)

    def json(self, schema: Schema) -> str:
        return self.rule("%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS}))

    def functions(self, tools: Tools, syntax: str | None) -> str:
        spell = self._xml_call if syntax == XML else self._json_call
        return " | ".join(self.rule(spell(name, schema)) for name, schema in tools.schemas.items())

    def _json_call(self, name: str, schema: Schema) -> str:
        arguments = self.json({"type": "object", "additionalProperties": False} | schema)
        opening = _literal(f'{{"name": {_literal(name)}, "arguments": ')
        return f'"\\n"? {opening} {arguments} "}}" "\\n"?'

    def _xml_call(self, name: str, schema: Schema) -> str:
        """The parameters come in the schema's order, and no others do."""
        _require_known(schema, _OBJECT_KEYWORDS, f"the parameters of {name!r}")
        properties, required = field(schema, "properties", dict, {}), field(schema, "required", list, [])
        if not all(isinstance(key, str) for key in required):
            refuse("tools", f"'required' of {name!r} must list names.")
        parts = [_literal(f"\n<function={name}>\n")]
        for key, value in (properties | {key: {} for key in required if key not in properties}).items():
            if not key or ">" in key or "\n" in key:
                refuse("tools", f"This model cannot write the parameter name {reprlib.repr(key)}.")
            values = " | ".join(filter(None, (self._xml_value(each, schema) for each in alternatives(value, schema))))
            if values and value is not False:
                opening = _literal(f"<parameter={key}>\n")
                parts.append(self.rule(f"{opening} ({values})") + ("" if key in required else "?"))
            elif key in required:
                refuse("tools", f"{name!r} requires the parameter {reprlib.repr(key)}, whose schema allows no value.")
        return " ".join([*parts, _literal("</function>\n")])

    def _xml_value(self, schema: Schema, root: Schema) -> str:
        """A value with its closing tag. Strings stand without quotes, and all else is JSON."""
        closing, kind = _literal("\n</parameter>\n"), schema["type"]
        if kind not in ("string", None):
            value = self.json(schema | {key: root[key] for key in _DEFINITIONS if key in root})
            is_free = not schema.keys() & {"enum", "const"}
            python = {"boolean": ' | "True" | "False"', "null": ' | "None"'}.get(kind, "") if is_free else ""
            return f"({value}{python}) {closing}"
        _require_known(schema, _STRING_KEYWORDS, "a string parameter")
        conditions = [_ANY, r"~/(?s:.*)<\/parameter>(?s:.*)/"]
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else field(schema, "enum", list, [])
            if not (texts := [_literal(value) for value in values if isinstance(value, str)]):
                return ""
            conditions.append(f"({' | '.join(texts)})")
        if schema.keys() & {"minLength", "maxLength"}:
            conditions.append(f"/(?s:.){{{field(schema, 'minLength', int, 0)},{field(schema, 'maxLength', int, '')}}}/")
        if pattern := field(schema, "pattern", str):
            conditions.append(_searched(pattern))
        return self.terminal(f"({' & '.join(conditions)}) {closing}")


def _searched(pattern: str) -> str:
    """A schema's pattern matches anywhere in a string, unless it is anchored. A terminal matches all of it."""
    branches, depth = [""], 0
    for part in re.findall(r"\\.|\[(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            branches.append("")
        else:
            branches[-1] += part
    whole = []
    for branch in branches:
        has_start, has_end = branch.startswith("^"), re.search(r"(?<!\\)(\\\\)*\$\Z", branch) is not None
        inner = llguidance.regex_to_lark(branch[has_start : len(branch) - has_end], "dw")
        whole.append(f"{'' if has_start else '(?s:.*)'}(?:{inner}){'' if has_end else '(?s:.*)'}")
    return f"/{'|'.join(whole)}/"


def _require_known(schema: Schema, keywords: set[str], where: str) -> None:
    if unknown := sorted(key for key in schema.keys() - keywords - _ANNOTATIONS if not key.startswith("x-")):
        refuse("tools", f"The keyword {reprlib.repr(unknown[0])} cannot be enforced on {where}.")
