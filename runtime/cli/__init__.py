"""The `deltafold` command.

Each command is a function. It imports torch and the rest of the package, `InputError` included, in its body, so that
`--help` answers at once.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from ... import __version__
from ..system.terminal import logging_to_stderr, printable
from .command import Command

# Each command's module and function.
_COMMANDS = {
    "train": ("train", "train"),
    "data": ("data", "data"),
    "eval": ("eval", "evaluate"),
    "generate": ("generate", "generate"),
    "export": ("export", "export"),
    "plan": ("plan", "plan"),
    "doctor": ("doctor", "doctor"),
    "affinity": ("host", "affinity"),
    "decide": ("decisions", "decide"),
    "compare": ("decisions", "compare"),
    "calibrate": ("decisions", "calibrate"),
    "records": ("decisions", "records"),
    "irq": ("host", "irq"),
}


def _show_version(asked: bool) -> None:
    if asked:
        print(f"deltafold {__version__}")
        raise typer.Exit


def _overview(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Train and decode the Qwen3.5 family on Ascend NPUs, NVIDIA GPUs and CPUs.

    Any command also takes its options from a YAML file: deltafold train run.yaml --lr 1e-5
    """


def application() -> typer.Typer:
    app = typer.Typer(
        callback=_overview,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for name, (module, function) in _COMMANDS.items():
        app.command(name, cls=Command)(getattr(import_module(f".{module}", __name__), function))
    return app


def main(args: Sequence[str] | None = None) -> None:
    """Run a command line. Success returns, and failure raises `SystemExit`: 2 for a user's mistake."""
    try:
        _run(sys.argv[1:] if args is None else list(args))
    except Exception as error:
        from ...functional.core.errors import InputError
        from ..system.devices import is_out_of_memory, memory_advice
        from ..system.launch import RankFailed

        if isinstance(error, InputError):
            _fail(str(error), 2)
        if isinstance(error, RankFailed):
            _fail(str(error), 1)
        if isinstance(error, FloatingPointError):
            _fail(str(error), 1)
        if is_out_of_memory(error):
            _fail(memory_advice(error), 1)
        raise


def _run(args: list[str]) -> None:
    """Run a command here, or, if it turns out to ask for several ranks, on each of them."""
    try:
        with logging_to_stderr():
            typer.main.get_command(application()).main(args, prog_name="deltafold")
    except SystemExit as stop:
        if stop.code:
            raise
        return
    except Exception as error:
        from ..system.launch import RanksNeeded, spawn

        if not isinstance(error, RanksNeeded):
            raise
        nproc = error.nproc
    spawn(nproc, _run, args)


def _fail(message: str, code: int) -> NoReturn:
    print(f"error: {printable(message)}", file=sys.stderr)
    raise SystemExit(code) from None
