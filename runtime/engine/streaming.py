"""Text as it is generated."""

import sys
from collections.abc import Callable
from pathlib import Path

from ..checkpoint import load
from ..system.devices import choose_device
from ..system.terminal import printable
from ..text import Tokenizer
from .completion import generate
from .request import Request


class InOrder:
    """An `on_tokens` for `generate` that writes one prompt's text at a time, while the later ones run ahead.

    Each text ends with a newline, and an empty line parts it from the next.
    """

    def __init__(self, tokenizer: Tokenizer, count: int, write: Callable[[str], None]) -> None:
        self._tokenizer, self._count, self._write = tokenizer, count, write
        self._requests: dict[int, Request] = {}
        self._current, self._shown, self._stream = 0, 0, tokenizer.stream()

    def __call__(self, number: int, request: Request) -> None:
        self._requests[number] = request
        while (current := self._requests.get(self._current)) is not None:
            new = current.text_tokens[self._shown :]
            self._shown += len(new)
            if text := "".join(map(self._stream.step, new)):
                self._write(text)
            if current.finish_reason is None:
                return
            self._current += 1
            self._write(self._stream.flush() + ("\n\n" if self._current < self._count else "\n"))
            self._shown, self._stream = 0, self._tokenizer.stream()


def write_out(text: str) -> None:
    """A model's text may hold terminal escapes, so they are spelled out."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def show_sample(folder: Path, device: str) -> None:
    """What the model in `folder` writes: the end of a run on the built-in text."""
    ckpt, opening = load(folder, device=choose_device(device)), "The value of"
    assert ckpt.tokenizer is not None
    write_out(f"\nA sample from the trained model:\n\n{opening}")
    show = InOrder(ckpt.tokenizer, 1, write_out)
    generate(ckpt, [opening], 200, stop_tokens=[], temperature=0.7, top_k=10, on_tokens=show)
