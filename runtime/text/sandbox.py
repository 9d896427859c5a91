"""Jinja's sandbox, set up as transformers sets it up, with limits on time and size.

Loops and calls look at the clock, and every new value is measured. One step can at most multiply the sizes of its
operands, so that product is checked before the step runs.
"""

import json
import re
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextvars import ContextVar
from datetime import datetime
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

_TOO_LARGE = f"the chat template builds too much text; the limit for one value is {MAX_CHARACTERS:,} characters"


class _Budget:
    """What one rendering may still use."""

    def __init__(self) -> None:
        self._characters = MAX_TOTAL
        self._deadline = time.thread_time() + MAX_SECONDS
        # The wall clock is cheaper to read but runs on while the process waits, so it only says when to ask the other.
        self._earliest = time.monotonic() + MAX_SECONDS

    def spend(self, size: int = 0) -> None:
        self._characters -= size
        if size > MAX_CHARACTERS or self._characters < 0:
            raise InputError(_TOO_LARGE)
        if time.monotonic() > self._earliest and time.thread_time() > self._deadline:
            raise InputError(f"the chat template did not end within {MAX_SECONDS:g} seconds; look for an endless loop")


_budget: ContextVar[_Budget] = ContextVar("budget")


def compile_template(source: str) -> Callable[[dict[str, Any]], str]:
    """A function from the template's variables to its text. Every failure, now or later, is an InputError."""
    if len(source) > MAX_SOURCE:
        raise InputError(f"the chat template has {len(source):,} characters; the limit is {MAX_SOURCE:,}")
    environment = _Sandbox()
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
            return _measured(None, template.render(variables))
        except InputError:
            raise
        except Exception as error:  # a template can fail in any way that Python can
            raise InputError(f"the chat template failed with {type(error).__name__}: {error}") from None

    return render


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


def _check_operands(name: str, subject: Any, arguments: Iterable[Any]) -> None:
    """A number among the `arguments` may be a count or a width, and so may one in a format string."""
    sizes = [_size(subject), *(abs(value) if isinstance(value, int) else _size(value) for value in arguments)]
    if name in ("%", "format", "format_map") and isinstance(subject, str):
        sizes += map(int, re.findall(r"[%:)][-+ #<>^.]*(\d+)", subject))
    *_, second, largest = sorted([1, *sizes])
    if largest > MAX_CHARACTERS or largest * second > 2 * MAX_TOTAL:
        raise InputError(_TOO_LARGE)


# pass_context keeps Jinja from evaluating these three while it compiles.
@jinja2.pass_context
def _timed(_: Context | None, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _budget.get().spend()
        yield item


@jinja2.pass_context
def _measured(_: Context | None, value: Any) -> Any:
    _budget.get().spend(len(value) if isinstance(value, str) else _size(value))
    return value


@jinja2.pass_context
def _filtered(context: Context, value: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return context.environment.call_filter(name, value, args, kwargs, context)


class _Guards(NodeTransformer):
    """Sends what the sandbox has no hook for through the three filters above."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        def through(name: str, inner: nodes.Node) -> nodes.Filter:
            return nodes.Filter(inner, name, [], [], None, None, lineno=inner.lineno)

        if isinstance(node, nodes.Concat):  # as a list, its parts are measured before they are joined
            node = through("join", nodes.List(node.nodes, lineno=node.lineno))
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = through("timed", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [through("measured", child) for child in node.nodes]
        elif isinstance(node, nodes.Filter):
            node.name, node.args = "filtered", [nodes.Const(node.name), *node.args]
        elif isinstance(node, nodes.List | nodes.Dict | nodes.Tuple) and getattr(node, "ctx", "load") == "load":
            return through("measured", node)
        return node


class _GenerationTag(Extension):
    """Accepts transformers' {% generation %} blocks. Assistant turns are found without them."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _OpaqueNamespace(Namespace):
    """Its contents cannot be measured, so it does not print them."""

    def __repr__(self) -> str:
        return "<Namespace>"


def _tojson(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """In place of Jinja's own, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise InputError(f"the chat template refuses this chat: {message}")


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, Generator) else value


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        self.filters.update(tojson=_tojson, timed=_timed, measured=_measured, filtered=_filtered)
        self.globals.update(namespace=_OpaqueNamespace, raise_exception=_raise_exception)
        self.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        del self.globals["lipsum"]

    def call_filter(self, name: str, value: Any, args: Any = None, kwargs: Any = None, *more: Any, **named: Any) -> Any:
        if args or kwargs:
            value = _listed(value)
            _check_operands(name, value, [*(args or ()), *(kwargs or {}).values()])
        if name == "sum":  # of lists, it takes quadratic time
            value = _timed(None, value)
        return _measured(None, super().call_filter(name, value, args, kwargs, *more, **named))

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        _budget.get().spend()  # `select` calls it in a loop of its own
        return super().call_test(*args, **kwargs)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _budget.get().spend()
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if isinstance(subject := getattr(method, "__self__", None), (str, bytes, int)):
            args = tuple(map(_listed, args))
            _check_operands(method.__name__, subject, [*args, *kwargs.values()])
        return _measured(None, super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            if max(left.bit_length(), right.bit_length()) > 64 or (operator == "**" and right > 64):
                raise InputError("the chat template computes a number of more than 64 bits")
        elif operator == "*" and isinstance(count := left if isinstance(left, int) else right, int):
            _budget.get().spend(max(count, 0) * (_size(left) + _size(right)))
        elif operator == "%" and isinstance(left, str):
            _check_operands(operator, left, [right])
        return _measured(None, super().call_binop(context, operator, left, right))
