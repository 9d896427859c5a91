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
from ..system.terminal import OutputLost, command_output, print_error, settle_streams
from .command import Command
from .options import on_each_rank

# Each command's module and function.
_COMMANDS = {
    "train": ("train", "train"),
    "data": ("data", "data"),
    "eval": ("eval", "evaluate"),
    "report": ("report", "report"),
    "generate": ("generate", "generate"),
    "chat": ("generate", "chat"),
    "serve": ("serve", "serve"),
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
_ON_EACH_RANK = ("generate", "chat", "serve", "export")  # commands that take `Settings` start their ranks themselves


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
        command = getattr(import_module(f".{module}", __name__), function)
        app.command(name, cls=Command)(on_each_rank(command) if name in _ON_EACH_RANK else command)
    return app


def main(args: Sequence[str] | None = None) -> None:
    """Run a command line. Success returns, and failure raises `SystemExit`: 2 for a user's mistake."""
    try:
        with command_output():
            _run(sys.argv[1:] if args is None else list(args))
    except Exception as error:
        _explain(error)
        raise
    finally:
        settle_streams()


def _run(args: list[str]) -> None:
    try:
        typer.main.get_command(application()).main(args, prog_name="deltafold")
    except SystemExit as stop:
        if stop.code:
            raise


def _explain(error: Exception) -> None:
    """End with one message, unless `error` is a fault of the program, which keeps its traceback."""
    if isinstance(error, OutputLost):
        if isinstance(error.args[0], BrokenPipeError):  # its reader has seen enough, as `head` does
            raise SystemExit(1) from None
        _fail(f"cannot write to standard output: {error.args[0].strerror}", 1)
    from ...functional.core.errors import InputError
    from ..system.devices import is_out_of_memory, memory_advice
    from ..system.launch import RankFailed

    if isinstance(error, InputError):
        _fail(str(error), 2)
    if isinstance(error, OSError) and error.filename is not None:
        _fail(f"{error.filename}: {error.strerror}", 2)
    if isinstance(error, RankFailed | FloatingPointError):
        _fail(str(error), 1)
    if is_out_of_memory(error):
        _fail(memory_advice(error), 1)


def _fail(message: str, code: int) -> NoReturn:
    print_error(message)
    raise SystemExit(code) from None
