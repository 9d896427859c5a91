"""A chat's output, split into reasoning, content and calls. The result does not depend on how the text is cut."""

import re
from collections.abc import Callable

from ..text.reasoning import THINK_END, THINK_START
from .tools import CALL_END, CALL_START, Call, Tools

REASONING, CONTENT, CALL = "reasoning", "content", "call"

Piece = tuple[str, str | Call]


class OutputParser:
    """Text that may still become a tag is held back, and so is the space that a template puts around tags.

    Args:
        is_thinking: Whether the prompt has opened the reasoning.
        tools: None if calls are plain text.
        has_format: Whether an answer that starts as content is JSON, in whose strings a tag is only text.
    """

    def __init__(self, is_thinking: bool, tools: Tools | None = None, has_format: bool = False) -> None:
        self.reads_tags = True  # a grammar starts at the token </think>, so until then other spellings do not count
        self._tools = tools
        self._has_format = has_format
        self._state: Callable[[bool], bool] = self._reasoning if is_thinking else self._opening
        self._skipped = "\n" if is_thinking else ""  # characters to drop before the next text
        self._held = ""
        self._gap = ""  # the space before a call, which is content if the call turns out to be none
        self._searched = 0  # how much of a call is known not to hold its end
        self._pieces: list[Piece] = []

    def feed(self, text: str, is_last: bool = False) -> list[Piece]:
        self._held += text
        while True:
            if self._skipped:
                self._held = self._held.lstrip(self._skipped)
                self._skipped = "" if self._held else self._skipped
            if not self._held or not self._state(is_last):
                break
        if is_last and self._state == self._call:
            self._give(CONTENT, self._gap + CALL_START + self._held)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _give(self, kind: str, text: str) -> None:
        if text:
            self._pieces.append((kind, text))

    # Each state takes what it can from `_held`, and says whether another state has taken over.

    def _opening(self, is_last: bool) -> bool:
        if self._held.startswith(THINK_START):
            self._held, self._state, self._skipped = self._held[len(THINK_START) :], self._reasoning, "\n"
        elif THINK_START.startswith(self._held) and not is_last:
            return False
        else:
            self._state = self._content
        return True

    def _reasoning(self, is_last: bool) -> bool:
        tags = () if not self.reads_tags else (THINK_END, CALL_START) if self._tools else (THINK_END,)
        tag = self._up_to(tags, REASONING, "\n", is_last)
        if tag == THINK_END:
            self._state, self._skipped = self._content, "\n"
        elif tag:
            self._state, self._gap, self._searched = self._call, "", 0
        return bool(tag)

    def _content(self, is_last: bool) -> bool:
        if self._has_format and not CALL_START.startswith(self._held.lstrip()[: len(CALL_START)]):
            self._tools = None
        if self._tools is None:
            self._give(CONTENT, self._held)
            self._held = ""
        elif self._up_to((CALL_START,), CONTENT, " \n", is_last):
            self._state, self._searched = self._call, 0
            return True
        return False

    def _call(self, is_last: bool) -> bool:
        assert self._tools is not None
        while (end := self._held.find(CALL_END, self._searched)) >= 0:
            self._searched = end + len(CALL_END)
            if call := self._tools.read_call(self._held[:end]):
                self._pieces.append((CALL, call))
                self._held, self._state, self._skipped = self._held[self._searched :], self._content, " \n"
                return True
        self._searched = max(self._searched, len(self._held) - len(CALL_END))
        return False

    def _up_to(self, tags: tuple[str, ...], kind: str, space: str, is_last: bool) -> str | None:
        """Give the text before the first of `tags`, less its last `space`, and return that tag if it has come."""
        held = self._held
        if tags and "<" in held and (found := re.search("|".join(tags), held)):
            text = held[: found.start()].rstrip(space)
            self._give(kind, text)
            self._gap, self._held = held[len(text) : found.start()], held[found.end() :]
            return found[0]
        start = held.rfind("<")
        may_be_tag = start >= 0 and any(tag.startswith(held[start:]) for tag in tags)
        text = held if is_last else (held[:start] if may_be_tag else held).rstrip(space)
        self._give(kind, text)
        self._held = held[len(text) :]
        return None
