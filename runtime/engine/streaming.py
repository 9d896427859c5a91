"""Text as it is generated."""

import sys
from collections.abc import Callable
from pathlib import Path

from ..checkpoint import load
from ..system.devices import choose_device
from ..system.terminal import printable
from .completion import generate
from .request import Request
from .stop_strings import before_stop


class GrowingText:
    """The text of one request in pieces, none of which is ever taken back."""

    def __init__(self, request: Request) -> None:
        assert request.tokenizer is not None
        self._request = request
        self._stream = request.tokenizer.stream(after=request.prompt)
        self._tokens_read = 0
        self._characters_given = 0
        self._pending = ""  # what may still become a stop string

    def new(self) -> str:
        request = self._request
        if request.finish_reason is not None:
            piece = (request.text or "")[self._characters_given :]
        else:
            self._pending += "".join(map(self._stream.step, request.tokens[self._tokens_read :]))
            self._tokens_read = len(request.tokens)
            piece = before_stop(self._pending, request.stop, is_complete=False)
            self._pending = self._pending[len(piece) :]
        self._characters_given += len(piece)
        return piece


class InOrder:
    """An `on_tokens` for `generate` that writes one prompt's answer at a time, while the later ones run ahead.

    Each text ends with a newline, and an empty line parts it from the next. With `as_line`, a finished request is
    written as the line that `as_line(number, request)` gives.
    """

    def __init__(
        self, count: int, write: Callable[[str], None], as_line: Callable[[int, Request], str] | None = None
    ) -> None:
        self._count = count
        self._write = write
        self._as_line = as_line
        self._requests: dict[int, Request] = {}
        self._current = 0
        self._text: GrowingText | None = None

    def __call__(self, number: int, request: Request) -> None:
        self._requests[number] = request
        while (current := self._requests.get(self._current)) is not None:
            if self._as_line is None:
                self._text = self._text or GrowingText(current)
                if piece := self._text.new():
                    self._write(piece)
            if current.finish_reason is None:
                return
            if self._as_line is not None:
                self._write(self._as_line(self._current, current) + "\n")
            else:
                self._write("\n\n" if self._current + 1 < self._count else "\n")
            self._current += 1
            self._text = None


def write_out(text: str) -> None:
    """A model's text may hold terminal escapes, so they are spelled out."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def show_sample(folder: Path, device: str) -> None:
    """What the model in `folder` writes: the end of a run on the built-in text."""
    ckpt = load(folder, device=choose_device(device))
    opening = "The value of"
    write_out(f"\nA sample from the trained model:\n\n{opening}")
    show = InOrder(1, write_out)
    generate(ckpt, [opening], 200, stop_tokens=[], temperature=0.7, top_k=10, on_tokens=show)
