"""Strings that end a request. A token may hold only a part of one, or go on beyond it."""

import reprlib
from collections.abc import Iterable
from typing import Any

from ...functional.core.errors import InputError
from ..text.tokenizer import TextStream, Tokenizer


def stop_strings(stop: Any, tokenizer: Tokenizer | None) -> tuple[str, ...]:
    """The `stop` argument, checked."""
    strings = (
        () if stop is None else tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    )
    if not all(isinstance(string, str) for string in strings):
        raise InputError(
            f"stop must be a string or a list of strings, not {reprlib.repr(stop)}. For ids, use stop_tokens."
        )
    if "" in strings:
        raise InputError("a stop string must not be empty.")
    if strings and tokenizer is None:
        raise InputError("stop strings need a tokenizer, and this model has none. Use stop_tokens.")
    return strings


class StopStrings:
    """Watches the end of a growing text."""

    def __init__(self, strings: tuple[str, ...], stream: TextStream) -> None:
        self._strings = strings
        self._longest = max(map(len, strings))
        self._stream = stream
        self._recent = ""

    def is_reached_by(self, token: int) -> bool:
        self._recent = self._recent[-self._longest :] + self._stream.step(token)
        text = self._recent + self._stream.held_back().rstrip("\ufffd")
        return any(string in text for string in self._strings)


def before_stop(text: str, strings: tuple[str, ...], is_complete: bool) -> str:
    """`text` up to its first stop string. If it may still grow, also without an ending that could become one."""
    if found := [position for string in strings if (position := text.find(string)) >= 0]:
        return text[: min(found)]
    if is_complete or not strings:
        return text
    text = text.rstrip("\ufffd")  # a character whose bytes are incomplete
    starts = range(max(0, len(text) - max(map(len, strings))), len(text))
    return next((text[:start] for start in starts if any(s.startswith(text[start:]) for s in strings)), text)
