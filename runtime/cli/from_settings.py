"""Give a command the fields of `Settings` as its options, so that the two cannot drift apart."""

import inspect
import os
from collections.abc import Callable, Collection
from functools import wraps
from itertools import permutations
from typing import Annotated, Any

import typer

from ..training.settings import ALTERNATIVES, RULES, Settings, flag

_PARSED_AS: dict[Any, Any] = {list: list[str], tuple: list[str], os.PathLike: str}
_METAVARS = {int: "N", float: "X", str: "TEXT", os.PathLike: "PATH", list: "PATH", tuple: "NAMES"}


def takes_settings(
    names: Collection[str] = tuple(RULES), **helps: str
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Decorate `command(settings, ...)`: it gains these options beside its own. `helps` rewords some of them."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def with_options(context: typer.Context, **values: Any) -> None:
            settings = _settings(context, {name: values.pop(name) for name in names})
            command(settings, **values)

        _, *own = inspect.signature(command).parameters.values()
        parameters = [inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)]
        parameters += [_parameter(name, helps.get(name)) for name in names]
        parameters += [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in own]
        with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_options

    return decorate


def _settings(context: typer.Context, values: dict[str, Any]) -> Settings:
    """Only the parser knows which values were typed, which stood in the YAML file, and which are its defaults."""
    sources = {name: getattr(context.get_parameter_source(name), "name", None) for name in values}
    named = {name: value for name, value in values.items() if sources[name] != "DEFAULT" and value not in ([], ())}
    for pair in ALTERNATIVES:
        for typed, filed in permutations(pair):
            if (sources.get(typed), sources.get(filed)) == ("COMMANDLINE", "DEFAULT_MAP"):
                named.pop(filed, None)
    settings = Settings(**named)
    if not settings.resume:
        return settings
    from ..training.record import recalled

    return recalled(settings, named)


def _parameter(name: str, reworded: str | None) -> inspect.Parameter:
    rule, default = RULES[name], getattr(Settings, name)
    kind = _PARSED_AS.get(rule.kind, rule.kind)
    option = typer.Option(
        f"{flag(name)}/--no-{flag(name)[2:]}" if kind is bool else flag(name),
        help=reworded or rule.help,
        metavar="|".join(rule.choices) or _METAVARS.get(rule.kind),
        show_default=(not reworded and rule.usually) or default not in (None, False),
        rich_help_panel=rule.section,
    )
    annotation: Any = Annotated[kind | None if default is None else kind, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
