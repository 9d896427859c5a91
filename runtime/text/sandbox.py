"""Jinja's sandbox with limits on time and size: each step looks at the clock, and each new value is measured."""

import re
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from functools import partial, update_wrapper
from typing import Any

from jinja2 import Template, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from ...functional.core.errors import InputError

MAX_SECONDS = 5.0  # of CPU time for one chat; real templates take well under a millisecond a message
MAX_CHARACTERS = 1 << 25  # in the result, and in any value on the way
MAX_TOTAL = 1 << 29  # characters in all the values made for one chat

_PADS_OR_REPEATS = {
    "*", "%", "format", "format_map", "replace", "translate", "join", "indent", "tojson", "wordwrap", "urlize",
    "center", "ljust", "rjust", "zfill", "expandtabs", "batch", "slice", "round", "to_bytes",
}  # fmt: skip
_budget = threading.local()


def reset_budget() -> None:
    """Call this before each rendering, and before compiling, which works out constant expressions."""
    _budget.characters = MAX_TOTAL
    _budget.deadline = time.thread_time() + MAX_SECONDS
    _budget.earliest = time.monotonic() + MAX_SECONDS  # this clock is faster to read, and says when to ask the other


def _spend(size: int = 0) -> None:
    _budget.characters -= size
    if size > MAX_CHARACTERS or _budget.characters < 0:
        raise InputError(f"the chat template builds too much text; one value may have {MAX_CHARACTERS:,} characters")
    if time.monotonic() > _budget.earliest and time.thread_time() > _budget.deadline:
        raise InputError(f"the chat template did not end within {MAX_SECONDS:g} seconds; look for an endless loop")


def _size(value: Any) -> int:
    """Roughly len(str(value)). A list that holds itself twice, forty levels deep, is small until it is printed."""
    size = 0
    pending = [value]
    while pending and size <= MAX_CHARACTERS:
        item = pending.pop()
        if isinstance(item, (str, bytes, range)):
            size += len(item)
        elif isinstance(item, (list, tuple, dict)):
            size += 16 * (len(item) + 1)
            pending += [*item, *item.values()] if isinstance(item, dict) else item
    return size


def _measured(value: Any) -> Any:
    _spend(len(value) if isinstance(value, str) else _size(value))
    return value


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _spend()
        yield item


def _growth(name: str, subject: Any, *arguments: Any) -> int:
    """About the most that padding or repeating adds: the widest argument, for each place that `subject` has for it."""
    widths = [abs(value) if isinstance(value, int) else _size(value) for value in arguments] or [0]
    if name == "join" and arguments and isinstance(subject, Sized) and isinstance(arguments[0], Sized):
        return len(subject) * len(arguments[0])  # the items and the separator, whichever comes first
    if name == "replace" and len(arguments) > 1 and isinstance(subject, str):
        return subject.count(str(arguments[0])) * widths[1]
    if name in ("%", "format", "format_map") and isinstance(subject, str):
        spelled = map(int, re.findall(r"[%:)][-+<>^.]?(\d+)", subject))
        given = widths if re.search(r"%\*|:[^}]?{", subject) else map(_size, arguments)  # else no number is a width
        return (subject.count("%") + subject.count("{")) * max([0, *spelled, *given])
    return max(1, subject if name == "*" and isinstance(subject, int) else _size(subject)) * max(widths)


def _checked(name: str, operands: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
    """The operands to give to a step, unless its result would be too large to measure afterwards."""
    if name in ("*", "**", "%") and all(isinstance(number, int | float) for number in operands):
        if max(map(abs, operands)) >= 2**64 or (name == "**" and operands[1] > 64):
            raise InputError("the chat template computes a number of more than 64 bits")
    elif name in _PADS_OR_REPEATS:
        operands = tuple(list(value) if isinstance(value, Generator) else value for value in operands)
        _spend(_growth(name, *operands, *named.values()))
    return (_timed(operands[0]), *operands[1:]) if name == "sum" else operands  # a sum of lists takes quadratic time


def _step(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    first = int(hasattr(function, "jinja_pass_arg"))  # such a filter gets Jinja's state before its operands
    return _measured(function(*args[:first], *_checked(name, args[first:], kwargs), **kwargs))


class _Guards(NodeTransformer):
    """Limits the steps for which the sandbox has no hook."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        def through(name: str, inner: nodes.Node) -> nodes.Filter:
            return nodes.Filter(inner, name, [], [], None, None, lineno=inner.lineno)

        if isinstance(node, nodes.Concat):  # as a list, its parts are measured before they are joined
            node = through("join", nodes.List(node.nodes, lineno=node.lineno))
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = through("timed", node.iter)
        is_new = isinstance(node, nodes.List | nodes.Dict | nodes.Tuple) and getattr(node, "ctx", "load") == "load"
        return through("measured", node) if is_new else node


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(lambda pieces: "".join(_measured(list(pieces))))

    def __init__(self, filters: dict[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(finalize=_measured, **options)
        self.filters.update(filters)
        tables: list[dict[str, Any]] = [self.filters, self.tests, self.binop_table]
        for table in tables:
            table.update({name: update_wrapper(partial(_step, name, step), step) for name, step in table.items()})
        self.filters.update(timed=_timed, measured=_measured)

    def compile_limited(self, source: str) -> Template:
        return self.from_string(_Guards().visit(self.parse(source)).set_environment(self))

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if isinstance(subject := getattr(method, "__self__", None), (str, bytes, int)):
            args = _checked(method.__name__, (subject, *args), kwargs)[1:]
        _spend()
        return _measured(super().call(context, function, *args, **kwargs))
