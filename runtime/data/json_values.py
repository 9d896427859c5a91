"""Streams the records of a JSON array, of JSON Lines, or of objects printed one after another."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from ...functional.core.errors import InputError
from ..system.files import nests_deeper
from .columns import is_message
from .files import MAX_RECORD

MAX_DEPTH = 64

_SPACE = re.compile(r"[\s\ufeff]*")  # files joined with `cat` have byte-order marks in the middle
_WRAPPED_ARRAY = re.compile(r'\{\s*"(data|train|records|examples|rows)"\s*:\s*(?=\[\s*\{)')
# What stands where parsing stopped, and what that usually means.
_CAUSES = {
    "\n": "a string is not closed on its line",
    "```": "remove the Markdown fence",
    "//|/\\*|#": "JSON has no comments",
    "['\u201c\u201d]": "strings need straight double quotes",
    "True|False|None": "write true, false and null, not Python's spellings",
    r"(?<=,)\s*[]}]|(?<=,\s)[]}]|,\s*[]}]": "remove the comma before the closing bracket",
    r"\s*\Z": "the file ends in the middle of it",
}


class SpelledFloat(float):
    """A number whose `spelling`, such as 1.50 or 1e3, Python would not give back."""

    spelling: str


def json_values(path: Path, blocks: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Each record with the line where it starts."""
    reader = _Reader(path, blocks)
    while first := reader.peek():
        if wrapper := reader.match(_WRAPPED_ARRAY):
            reader.advance(wrapper.end())
            yield from _elements(reader)
            reader.expect("}", f"expected the object to end after its {wrapper[1]!r} list. Keep the list alone")
        elif first == "[":
            yield from _records_or_chat(reader)
        else:
            yield reader.value()
        reader.accept(",")


def _records_or_chat(reader: "_Reader") -> Iterator[tuple[int, Any]]:
    """A list whose first element is a message is one chat."""
    line = reader.line
    start = reader.characters_read
    elements = _elements(reader)
    first = next(elements, None)
    if first is None:
        return
    if not is_message(first[1]):
        yield first
        yield from elements
        return
    turns = [first[1]]
    for _, turn in elements:
        turns.append(turn)
        if reader.characters_read - start > MAX_RECORD:
            reader.fail(f"the chat of line {line} is longer than the limit of {MAX_RECORD:,} characters. Split it")
    yield line, turns


def _elements(reader: "_Reader") -> Iterator[tuple[int, Any]]:
    reader.accept("[")
    while not reader.accept("]"):
        if not reader.peek():
            reader.fail("the file ends before the list's closing ']'; it may be cut short")
        yield reader.value()
        if reader.peek() not in ("]", ""):
            reader.expect(",", "expected ',' or ']' after a record")


def check_depth(value: Any) -> None:
    if nests_deeper(value, MAX_DEPTH):
        raise InputError(f"the record is nested more than {MAX_DEPTH} levels deep")


def _float(spelling: str) -> float:
    if repr(number := float(spelling)) != spelling:
        number = SpelledFloat(number)
        number.spelling = spelling
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise InputError(f"the key {key!r} appears twice in one object; keep one")
    return result


class _Reader:
    """A cursor over a window of the text."""

    def __init__(self, path: Path, blocks: Iterator[str]) -> None:
        self._path = path
        self._blocks = blocks
        self._text = ""
        self._position = 0
        self.line = 1
        self.characters_read = 0
        self._decoder = json.JSONDecoder(parse_float=_float, object_pairs_hook=_object)

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            if space := _SPACE.match(self._text, self._position):
                self.advance(space.end())
            if len(self._text) - self._position > 256 or not self._read_more():  # enough for `match`
                return self._text[self._position : self._position + 1]

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self._text, self._position)

    def advance(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self.characters_read += position - self._position
        self._position = position

    def accept(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def expect(self, character: str, problem: str) -> None:
        if not self.accept(character):
            self.fail(problem)

    def fail(self, problem: str) -> NoReturn:
        raise InputError(f"{self._path}, line {self.line}: {problem}") from None

    def value(self) -> tuple[int, Any]:
        value, end = self._decode()
        if self._text.count("[", self._position, end) + self._text.count("{", self._position, end) > MAX_DEPTH:
            try:
                check_depth(value)
            except InputError as error:
                self.fail(str(error))
        line = self.line
        self.advance(end)
        return line, value

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                cut_short = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if cut_short:
                    self._check_size(len(self._text))
                if not (cut_short and self._read_more()):
                    self.fail(self._describe(error))
            except RecursionError:
                self.fail(f"the record is nested more than {MAX_DEPTH} levels deep")
            except ValueError as error:
                self.fail(str(error))
            else:
                self._check_size(end)
                return value, end

    def _check_size(self, end: int) -> None:
        if end - self._position > MAX_RECORD:
            self.fail(f"the record is longer than the limit of {MAX_RECORD:,} characters. Split it")

    def _describe(self, error: json.JSONDecodeError) -> str:
        line = self.line + self._text.count("\n", self._position, error.pos)
        near = self._text[max(self._position, error.pos - 30) : error.pos + 20]
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        problem = next(
            (cause for sign, cause in _CAUSES.items() if re.compile(sign).match(self._text, error.pos)), problem
        )
        where = "" if line == self.line else f" on line {line}"
        return f"the record is not valid JSON: {problem}, near {near!r}{where}"

    def _read_more(self) -> bool:
        """Doubles what is unread, so that parsing a long record again and again stays linear."""
        parts = []
        missing = len(self._text) - self._position
        for block in self._blocks:
            parts.append(block)
            if (missing := missing - len(block)) <= 0:
                break
        if parts:
            self._text = self._text[self._position :] + "".join(parts)
            self._position = 0
        return bool(parts)
