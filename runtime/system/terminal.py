"""Messages on standard error, in which users' text cannot act on the terminal."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with its control characters spelled out, except for newlines and tabs."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)  # a progress bar swaps the stream


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Show deltafold's notes and warnings, unless the caller has given its logger a handler. Rank 0 speaks for all."""
    logger = logging.getLogger("deltafold")
    if logger.handlers:
        yield
        return
    handler, level = _Handler(logging.INFO if is_first_rank() else logging.ERROR), logger.level
    logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
