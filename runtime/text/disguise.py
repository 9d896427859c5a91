"""Keeps the strings that give a chat its structure from being spelled by the chat's own text."""

import re
from collections.abc import Iterable
from typing import Any

from ...functional.core.errors import InputError

PRIVATE_USE = range(0xF0000, 0x10FFFE)


class Markers:
    """A set of strings, such as control tokens, that only a template may write."""

    def __init__(self, markers: Iterable[str]) -> None:
        self.strings = sorted(set(filter(None, markers)), key=lambda marker: (-len(marker), marker))
        self.pattern = re.compile("|".join(map(re.escape, self.strings)) or "(?!)")
        # A template may finish what a string begins: '<parameter=' + '<|im_end|' + '>'.
        tags = [marker for marker in self.strings if not marker[0].isalnum()]
        self._beginnings = tuple({marker[:size] for marker in tags for size in range(2, len(marker))})

    def disguise(self, value: Any) -> tuple[Any, dict[int, str]]:
        """`value` with each marker's first character swapped for an unused one, and the table that swaps them back.

        Lengths are kept, so a position in the text rendered from the result is a position in the true text.
        """
        strings: list[str] = []
        _collect(value, strings)
        if not any(text.endswith(self._beginnings) or self.pattern.search(text) for text in strings):
            return value, {}
        used = set().union(*strings)
        unused = (chr(code) for code in PRIVATE_USE if chr(code) not in used)
        stand_ins: dict[str, str] = {}

        def swap(text: str) -> str:
            if text[0] not in stand_ins:
                stand_ins[text[0]] = next(unused, "")
            if not stand_ins[text[0]]:
                raise InputError("the chat uses every private-use character, so its control tokens cannot be escaped")
            return stand_ins[text[0]] + text[1:]

        def walk(item: Any) -> Any:
            if isinstance(item, dict):
                return {walk(key): walk(entry) for key, entry in item.items()}
            if isinstance(item, list | tuple):
                return [walk(entry) for entry in item]
            if not isinstance(item, str):
                return item
            while self.pattern.search(item):  # again, in case markers overlap
                item = self.pattern.sub(lambda match: swap(match[0]), item)
            size = max((len(start) for start in self._beginnings if item.endswith(start)), default=0)
            return item[:-size] + swap(item[-size:]) if size else item

        return walk(value), {ord(stand_in): original for original, stand_in in stand_ins.items()}


def _collect(value: Any, strings: list[str]) -> None:
    if isinstance(value, str):
        strings.append(value)
    elif isinstance(value, dict):
        strings += (key for key in value if isinstance(key, str))
        for entry in value.values():
            _collect(entry, strings)
    elif isinstance(value, list | tuple):
        for entry in value:
            _collect(entry, strings)
