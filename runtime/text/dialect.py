"""Jinja as transformers sets it up for chat templates."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.utils import Namespace

from ...functional.core.errors import InputError
from .sandbox import Sandbox, reset_budget

MAX_SOURCE = 1 << 20


def compile_template(source: str) -> Callable[[dict[str, Any]], str]:
    """A function from the template's variables to its text. Every failure, now or later, is an InputError."""
    if len(source) > MAX_SOURCE:
        raise InputError(f"the chat template has {len(source):,} characters; the limit is {MAX_SOURCE:,}")
    jinja = Sandbox({"tojson": _tojson}, trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    jinja.globals.update(namespace=_OpaqueNamespace, raise_exception=_raise_exception)
    jinja.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    del jinja.globals["lipsum"]
    reset_budget()
    try:
        template = jinja.compile_limited(source)
    except TemplateSyntaxError as error:
        raise InputError(f"line {error.lineno} of the chat template is not valid Jinja: {error.message}") from None
    except (RecursionError, SyntaxError, MemoryError):
        raise InputError("the chat template is nested too deeply to compile") from None

    def render(variables: dict[str, Any]) -> str:
        reset_budget()
        try:
            return template.render(variables)
        except InputError:
            raise
        except Exception as error:  # a template can fail in any way that Python can
            raise InputError(f"the chat template failed with {type(error).__name__}: {error}") from None

    return render


class _Generation(Extension):
    """Accepts transformers' {% generation %} blocks. Assistant turns are found without them."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _OpaqueNamespace(Namespace):
    """The sandbox cannot measure its contents, so it does not print them."""

    def __repr__(self) -> str:
        return "<Namespace>"


def _tojson(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """In place of Jinja's own, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise InputError(f"the chat template refuses this chat: {message}")
