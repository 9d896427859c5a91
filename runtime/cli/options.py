"""The options that several commands share, and those that are made from the fields of `Settings`.

Use a shared option as an annotation: `device: Device = "auto"`.
"""

import inspect
import os
from collections.abc import Callable, Collection
from functools import wraps
from itertools import permutations
from typing import Annotated, Any

import typer
from typer import Option

from ..settings import ALTERNATIVES, MAX_NPROC, RULES, Settings, flag

_MODEL = "Model and device"

Model = Annotated[
    str,
    Option(
        metavar="SOURCE",
        help="A Hugging Face folder or hub id, a run's checkpoints/step-N, or a preset (random weights).",
        rich_help_panel=_MODEL,
    ),
]
Adapter = Annotated[
    str | None,
    Option(metavar="SOURCE", help="A PEFT LoRA folder, or a LoRA run's checkpoints/step-N.", rich_help_panel=_MODEL),
]
Dtype = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="float32 or bfloat16; float16 outside training; float8 for frozen or exported weights.",
        rich_help_panel=_MODEL,
    ),
]
Device = Annotated[
    str, Option(metavar="NAME", help="auto, cpu, cuda or npu, or one by number: cuda:1.", rich_help_panel=_MODEL)
]
Backend = Annotated[str, Option(metavar="NAME", help="auto, reference, triton or ascend.", rich_help_panel=_MODEL)]
Nproc = Annotated[
    int, Option(min=1, max=MAX_NPROC, metavar="N", help="Start this many local ranks.", rich_help_panel=_MODEL)
]
Mesh = Annotated[
    str | None,
    Option(
        metavar="AXES",
        help="Sizes of dp, fsdp, sp, tp and ep, as in fsdp=4,sp=2.",
        show_default="fsdp over all ranks",
        rich_help_panel=_MODEL,
    ),
]

Columns = Annotated[
    str | None,
    Option(metavar="ROLES", help="Name columns that are not recognised, as in prompt=Frage,completion=Antwort."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON alone on standard output.")]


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
    from ..training.run_record import recalled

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
