"""The options that several commands share, and those that are made from the fields of `Settings`.

Use a shared option as an annotation: `device: Device = "auto"`.
"""

import inspect
import logging
import os
from array import array
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from ..settings import RULES, Settings, flag
from ..system.terminal import command_output
from .command import DEFAULT, FROM_FILE, YAML_PATH, source_of

_FIRST_SECTION = "For a first run"
_PARSED_AS: dict[Any, Any] = {list: list[str], tuple: list[str], array: list[str], os.PathLike: str}
_METAVARS = {int: "N", float: "X", str: "TEXT", os.PathLike: "PATH", list: "PATH", tuple: "NAMES", array: "X,X"}


def option(name: str, reworded: str | None = None, section: str | None = None) -> Any:
    """The command line's option for a field of `Settings`."""
    rule = RULES[name]
    return typer.Option(
        f"{flag(name)}/--no-{flag(name)[2:]}" if rule.kind is bool else flag(name),
        help=reworded or rule.help,
        metavar="|".join(rule.choices) or _METAVARS.get(rule.kind),
        show_default=(not reworded and rule.usually) or getattr(Settings, name) not in (None, False),
        rich_help_panel=section or rule.section,
    )


Model = Annotated[str, option("model")]
Adapter = Annotated[str | None, option("adapter")]
Revision = Annotated[str | None, option("revision")]
Dtype = Annotated[str | None, option("dtype", "The dtype of the weights.")]
Device = Annotated[str, option("device")]
Backend = Annotated[str, option("backend")]
Nproc = Annotated[int, option("nproc")]
Mesh = Annotated[str | None, option("mesh")]
AsJson = Annotated[bool, Option("--json", help="Print JSON alone on standard output.")]


def on_each_rank(command: Callable[..., None]) -> Callable[..., None]:
    """A command that runs a model without `Settings`: it gains `--import`, and runs on the ranks of its `--nproc`."""

    @wraps(command)
    def here_or_on_ranks(imports: list[str] | None, **values: Any) -> None:
        from ..system.launch import must_start, spawn

        where = Settings(
            imports=imports, **{name: values[name] for name in ("nproc", "mesh", "device") if name in values}
        )
        if must_start(where.nproc, where.mesh, where.device):
            spawn(where.nproc, _run_imported, command, imports or (), values)
        else:
            _run_imported(command, imports or (), values)

    _set_parameters(here_or_on_ranks, [*inspect.signature(command).parameters.values(), _parameter("imports")])
    return here_or_on_ranks


def _run_imported(command: Callable[..., None], imports: Collection[str], values: dict[str, Any]) -> None:
    from ..system.user_code import import_code

    with command_output():
        import_code(imports)
        command(**values)


def takes_settings(
    names: Collection[str] = tuple(RULES), first: Collection[str] = (), **helps: str
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Decorate `command(settings, ...)`: it gains these options beside its own.

    Args:
        names: Fields of `Settings`.
        first: Those of them that open the help, in a section of their own.
        helps: Other words for some of them.
    """
    names = tuple(dict.fromkeys([*first, *names, *(("revision", "imports") if "model" in names else ())]))

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def with_options(context: typer.Context, **values: Any) -> None:
            settings = _settings(context, {name: values.pop(name) for name in names})
            command(settings, **values)

        _, *others = inspect.signature(command).parameters.values()
        context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
        options = [_parameter(name, helps.get(name), _FIRST_SECTION if name in first else None) for name in names]
        _set_parameters(with_options, [context, *options, *others])
        return with_options

    return decorate


def _settings(context: typer.Context, values: dict[str, Any]) -> Settings:
    """Only the parser knows which values were typed, which stood in the YAML file, and which are its defaults."""
    sources = {name: source_of(context, name) for name in values}
    named = {name: value for name, value in values.items() if sources[name] != DEFAULT and value not in (None, [], ())}
    if sources.get("out") == FROM_FILE and "out" in named:
        named["out"] = _out_of_file(context.meta[YAML_PATH], named["out"])
    settings = Settings(**named)
    if YAML_PATH in context.meta:
        _refuse_code_of_a_run(context.meta[YAML_PATH], settings, sources)
    if settings.resume:
        from ..training.resuming import resumed_on_command_line

        return resumed_on_command_line(settings, named)
    if settings.adapter and "model" not in named:
        return replace(settings, model=_base_of(str(settings.adapter)))
    return settings


def _refuse_code_of_a_run(path: Path, settings: Settings, sources: dict[str, str | None]) -> None:
    """A run's `settings.yaml` records the code that it imported, but only the user may ask for that to run."""
    from ...functional import InputError
    from ..training.resuming import code_named_by
    from ..training.run_record import RECORD

    filed = [flag(name) for name in code_named_by(settings) if sources[name] == FROM_FILE]
    if filed and (path.parent / RECORD).exists():
        raise InputError(
            f"{path} is in a run's folder, and a folder cannot name code to run. Read what it gives for "
            f"{' and '.join(filed)}. If you trust that code, give it on the command line."
        )


def _base_of(adapter: str) -> str:
    """The adapter's own base. If that is unknown or gone, the default model serves an adapter that fits it."""
    from ... import models
    from ...functional import InputError
    from ..checkpoint import base_of
    from ..checkpoint.peft_reading import read_adapter

    try:
        return base_of(adapter)
    except InputError as error:
        try:
            read_adapter(adapter, models.preset(str(Settings.model)))
        except InputError:
            raise error from None
        logging.getLogger("deltafold").warning("%s Using the preset %s, which it fits.", error, Settings.model)
        return str(Settings.model)


def _out_of_file(path: Path, out: str) -> str:
    """The `out` of a YAML file. A run's own file means the folder that it is in now, unless that line was edited."""
    if path.name != "settings.yaml":
        return out
    from ..training.run_record import RECORD, RunRecord

    if (path.parent / RECORD).is_file() and RunRecord.read(path.parent).settings.out == out:
        return str(path.parent)
    return out


def _parameter(name: str, reworded: str | None = None, section: str | None = None) -> inspect.Parameter:
    default = getattr(Settings, name)
    kind = _PARSED_AS.get(RULES[name].kind, RULES[name].kind)
    annotation: Any = Annotated[kind | None if default is None else kind, option(name, reworded, section)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _set_parameters(function: Callable[..., None], parameters: list[inspect.Parameter]) -> None:
    """typer reads a command's options from its signature."""
    keywords = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    function.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
