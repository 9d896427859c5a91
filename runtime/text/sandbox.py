"""Jinja's sandbox, set up as transformers sets it up, with limits on time and size: a template is foreign code."""

import json
import re
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from ...functional.core.errors import InputError

MAX_SECONDS = 5.0  # of CPU time for one chat; real templates take well under a millisecond a message
MAX_CHARACTERS = 1 << 25  # in the result, and in any value on the way
MAX_TOTAL = 1 << 29  # characters in all the values made for one chat
MAX_SOURCE = 1 << 20
MAX_NUMBER = 1 << 64
MAX_WIDTH = 10_000  # of padding and indentation

_TOO_LARGE = f"the chat template builds too much text; the limit for one value is {MAX_CHARACTERS:,} characters"
_TAKES_A_WIDTH = {"center", "ljust", "rjust", "zfill", "indent", "batch", "slice", "round", "tojson", "strftime_now"}
_NOT_OFFERED = {"wordwrap", "urlize", "pprint", "translate", "expandtabs", "encode", "to_bytes"}  # hard to bound
_WIDE_FIELD = re.compile(r"%(\([^)]*\))?[-+ #0]*(\d*\.)?(\d{5}|\*)|\{[^{}]*:[^{}]*(\d{5}|\{)")


class _Budget:
    """What one rendering may still use."""

    def __init__(self) -> None:
        self._characters = MAX_TOTAL
        # The wall clock is cheap to read but runs on while the process waits, so it only says when to ask the other.
        self._next_look = time.monotonic() + 0.01
        self._deadline: float | None = None

    def spend(self, size: int = 0) -> None:
        self._characters -= size
        if size > MAX_CHARACTERS or self._characters < 0:
            raise InputError(_TOO_LARGE)
        if time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + 0.01
            self._deadline = self._deadline or time.thread_time() + MAX_SECONDS
            if time.thread_time() > self._deadline:
                raise InputError(
                    f"the chat template did not end within {MAX_SECONDS:g} seconds; look for an endless loop"
                )


_budget: ContextVar[_Budget] = ContextVar("budget")


def compile_template(source: str) -> Callable[[dict[str, Any]], str]:
    """A function from the template's variables to its text. Every failure, now or later, is an InputError."""
    if len(source) > MAX_SOURCE:
        raise InputError(f"the chat template has {len(source):,} characters; the limit is {MAX_SOURCE:,}")
    environment = _Sandbox()
    _budget.set(_Budget())  # Jinja evaluates constant expressions while it compiles
    try:
        tree = _Guards().visit(environment.parse(source))
        template = environment.from_string(tree.set_environment(environment))
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"line {error.lineno} of the chat template is not valid Jinja: {error.message}") from None
    except (RecursionError, SyntaxError, MemoryError):
        raise InputError("the chat template is nested too deeply to compile") from None

    def render(variables: dict[str, Any]) -> str:
        _budget.set(_Budget())
        try:
            return _join(template.generate(variables))
        except InputError:
            raise
        except Exception as error:  # a template can fail in any way that Python can
            raise InputError(f"the chat template failed with {type(error).__name__}: {error}") from None

    return render


def _join(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        if (size := size + len(piece)) > MAX_CHARACTERS:
            raise InputError(_TOO_LARGE)
        kept.append(piece)
    _check_size(size)
    return "".join(kept)


def _check_size(size: int) -> None:
    _budget.get().spend(size)


def _printed_size(value: Any) -> int:
    """Roughly len(str(value)). A list that holds itself twice, forty levels deep, is small until it is printed."""
    size, pending = 0, [value]
    while pending and size <= MAX_CHARACTERS:
        item = pending.pop()
        if isinstance(item, str | bytes):
            size += len(item) + 1
        elif isinstance(item, Namespace):
            pending.append(item._Namespace__attrs)
        elif isinstance(item, list | tuple | dict):
            size += 16 * (len(item) + 1)
            pending += item.items() if isinstance(item, dict) else item
    return size


# pass_context keeps Jinja from folding these three into constants.
@jinja2.pass_context
def _timed(_: Context | None, items: Iterable[Any]) -> Iterator[Any]:
    spend = _budget.get().spend
    for item in items:
        spend()
        yield item


@jinja2.pass_context
def _sized(_: Context | None, value: Any) -> Any:
    _budget.get().spend(len(value) if isinstance(value, str) else _printed_size(value))
    return value


@jinja2.pass_context
def _joined(_: Context, values: list[Any]) -> str:
    return _join(map(str, values))


def _widest(arguments: list[Any]) -> int:
    """A width is a number, or the text to pad with."""
    widths = [len(value) if isinstance(value, str) else value for value in arguments]
    return max((abs(width) for width in widths if isinstance(width, int)), default=0)


def _check_call(name: str, subject: Any, arguments: list[Any]) -> None:
    """Refuse, before they allocate, the few built-in calls whose result can dwarf their arguments."""
    if name in _NOT_OFFERED:
        raise InputError(f"the chat template calls {name}, which is not offered: it can build too much text")
    if name in _TAKES_A_WIDTH and _widest(arguments) > MAX_WIDTH:
        raise InputError(f"the chat template calls {name} with a width over {MAX_WIDTH:,}")
    if name == "join" and arguments and isinstance(subject, Sized) and isinstance(arguments[0], Sized):
        _check_size(len(subject) * len(arguments[0]))  # the items and the separator, whichever comes first
    if not isinstance(subject, str):
        return
    if name in ("format", "format_map"):
        if _WIDE_FIELD.search(subject):
            raise InputError(f"the chat template formats a field of a computed width, or one over {MAX_WIDTH:,}")
        _check_size((subject.count("%") + subject.count("{")) * max([MAX_WIDTH, *map(_printed_size, arguments)]))
    elif name == "indent":
        _check_size(len(subject.splitlines()) * _widest(arguments))
    elif name == "replace" and len(arguments) > 1:
        _check_size(subject.count(str(arguments[0])) * len(str(arguments[1])))


def _listed(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """`join` is often given a generator, which has no size to check."""
    return tuple(list(arg) if name == "join" and isinstance(arg, Generator) else arg for arg in args)


def _checked_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = 1 if hasattr(function, "jinja_pass_arg") else 0  # such filters get Jinja's own state first

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        args = _listed(name, args)
        _check_call(name, args[first], [*args[first + 1 :], *kwargs.values()])
        if name == "sum":  # of lists, it takes quadratic time
            args = (*args[:first], _timed(None, args[first]), *args[first + 1 :])
        return function(*args, **kwargs)

    return checked


class _Guards(NodeTransformer):
    """Puts a time check into every loop and a size check on every expression that makes a new value."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._filtered(node.iter, "_timed")
        elif isinstance(node, nodes.Concat):
            return self._filtered(nodes.List(node.nodes, lineno=node.lineno), "_joined")
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return self._filtered(node, "_sized")
        elif isinstance(node, nodes.Add | nodes.List | nodes.Dict | nodes.Filter | nodes.Tuple):
            # A tuple of names that are assigned to must stay as it is.
            return node if getattr(node, "ctx", "load") != "load" else self._filtered(node, "_sized")
        return node

    @staticmethod
    def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _GenerationTag(Extension):
    """Accepts transformers' {% generation %} blocks. Assistant turns are found without them."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _tojson(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """In place of Jinja's own, which escapes HTML."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, **options)
    return _join(encoder.iterencode(value)) if indent or options else encoder.encode(value)


def _strftime_now(form: str) -> str:
    _check_call("strftime_now", None, [form])
    return datetime.now().strftime(form)


def _raise_exception(message: str) -> NoReturn:
    raise InputError(f"the chat template refuses this chat: {message}")


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})
    concat = staticmethod(_join)

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        self.filters.update(tojson=_tojson, _timed=_timed, _sized=_sized, _joined=_joined)
        for name in (_TAKES_A_WIDTH | _NOT_OFFERED | {"format", "replace", "join", "sum"}) & self.filters.keys():
            self.filters[name] = _checked_filter(name, self.filters[name])
        del self.globals["lipsum"]
        self.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)

    # `map` and `select` call these two for each item, in loops of their own.
    def call_filter(self, *args: Any, **kwargs: Any) -> Any:
        result = super().call_filter(*args, **kwargs)
        return _sized(None, list(result) if isinstance(result, Generator) else result)

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        _budget.get().spend()
        return super().call_test(*args, **kwargs)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _budget.get().spend()
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        name = getattr(method, "__name__", "")
        args = _listed(name, args)
        _check_call(name, getattr(method, "__self__", None), [*args, *kwargs.values()])
        return _sized(context, super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_call("format", left, [right])
        elif isinstance(left, int) and isinstance(right, int):
            if max(abs(left), abs(right)) > MAX_NUMBER or (operator == "**" and right > 64):
                raise InputError("the chat template computes a number of more than 64 bits")
        elif operator == "*":
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            _check_size(count * _printed_size(repeated))
        return _sized(context, super().call_binop(context, operator, left, right))
