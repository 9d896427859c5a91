"""Standard output and error: users' text cannot act on the terminal, and a dead stream cannot end a run."""

import io
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with its control characters spelled out, except for newlines and tabs."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


class OutputLost(Exception):
    """A command's results could not be written. The argument is the `OSError`."""


class _Guarded:
    """A text stream whose failed writes go to `on_failure`. A stream that was closed from the start is None."""

    def __init__(self, stream: Any, on_failure: Callable[[OSError], None]) -> None:
        self._stream = stream or io.StringIO()
        self._on_failure = on_failure

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError as error:
            self._on_failure(error)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._on_failure(error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _unguarded(stream: Any) -> Any:
    return _unguarded(stream._stream) if isinstance(stream, _Guarded) else stream


def _ignore(error: OSError) -> None:
    """A closed terminal, a pipe without a reader or a full disk loses the log, but must not lose the work."""


@contextmanager
def expendable_output() -> Iterator[None]:
    """Drop what standard output does not take, such as a callback's prints during a run."""
    guarded: Any = _Guarded(_unguarded(sys.stdout), _ignore)
    with redirect_stdout(guarded):
        yield


@contextmanager
def command_output() -> Iterator[None]:
    """For a whole command: raise `OutputLost` if its results cannot be written, and go on if its log cannot."""

    def lost(error: OSError) -> None:
        raise OutputLost(error) from None

    results: Any = _Guarded(sys.stdout, lost)
    with logging_to_stderr(), redirect_stdout(results):
        yield
        results.flush()


def settle_streams() -> None:
    """Point a stream that cannot be flushed at the null device. Python would fail on it again while it exits."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "w") as null:
                os.dup2(null.fileno(), stream.fileno())


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)  # a progress bar swaps the stream


def _is_on_stderr(handler: logging.Handler) -> bool:
    return isinstance(handler, logging.StreamHandler) and _unguarded(handler.stream) is _unguarded(sys.stderr)


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Show deltafold's notes and warnings, unless the caller has given its logger a handler. Rank 0 speaks for all."""
    logger = logging.getLogger("deltafold")
    guarded: Any = _Guarded(sys.stderr, _ignore)
    with redirect_stderr(guarded), ExitStack() as stack:
        if not logger.handlers:
            level = logging.INFO if is_first_rank() else logging.ERROR
            stack.callback(logger.setLevel, logger.level)
            if any(map(_is_on_stderr, logging.getLogger().handlers)):  # `logging.basicConfig()` shows them already
                logger.setLevel(logger.level or level)
            else:
                logger.setLevel(logger.level or logging.INFO)
                logger.addHandler(handler := _Handler(level))
                stack.callback(logger.removeHandler, handler)
        yield


def print_error(message: str) -> None:
    print(f"error: {printable(message)}", file=_Guarded(sys.stderr, _ignore))
