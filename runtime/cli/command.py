"""What every command shares: options from a YAML file, errors of one message, and help in sections."""

import difflib
import os
import re
from pathlib import Path
from typing import Any, NoReturn

import typer
from typer.core import TyperCommand

from ..settings import ALTERNATIVES, user_path
from ..system.terminal import print_error

MAX_YAML_BYTES = 1 << 20
YAML_PATH = "deltafold.yaml"  # the key of the file's path in the context's `meta`
# Typing the first option drops the file's value for the second. A file's revision is that of the file's model.
_OVERRIDES = (*ALTERNATIVES, *(pair[::-1] for pair in ALTERNATIVES), ("model", "revision"))
TYPED, FROM_FILE, DEFAULT = "COMMANDLINE", "DEFAULT_MAP", "DEFAULT"  # click's names for where a value came from
_PATH_METAVARS = ("PATH", "FILE", "FILE...", "FOLDER", "RUN...")
_UsageError: Any = typer.BadParameter.__base__  # click's, which typer does not export and newer versions hold a copy of


class Command(TyperCommand):
    """The file's values become the parser's defaults, so flags override them and one parser checks both."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        path = self._take_yaml_path(args)
        places: dict[str, str] = {}
        if path is not None:
            ctx.default_map, places = self._read(path)
            ctx.meta[YAML_PATH] = path
        ctx.allow_extra_args = True
        see_help = f"See `deltafold {self.name} --help`."
        try:
            extra = super().parse_args(ctx, list(args))
        except typer.BadParameter as error:
            flags = {arg.partition("=")[0] for arg in args}
            place = error.param and not flags & set(error.param.opts) and places.get(error.param.name or "")
            _refuse(f"{place}: {error.format_message()}" if place else error.format_message())
        except _UsageError as error:
            _refuse(f"{error.format_message().rstrip('.')}. {see_help}")
        if extra:
            _refuse(f"{extra[0]!r} belongs to no option. Put one before each value, and quote spaces. {see_help}")
        for typed, filed in _OVERRIDES:
            if (source_of(ctx, typed), source_of(ctx, filed)) == (TYPED, FROM_FILE):
                ctx.params[filed] = None
        return extra

    def invoke(self, ctx: Any) -> Any:
        """Expand ~ in every path, as the shell would have but for quotes or a YAML file."""
        params: list[Any] = self.params
        for param in params:
            value = ctx.params.get(param.name)
            if value and param.metavar in _PATH_METAVARS:
                ctx.params[param.name] = _expanded(value, param.opts[0])
        try:
            return super().invoke(ctx)
        except ValueError as error:
            from ...functional.core.errors import InputError

            if not isinstance(error, InputError) or YAML_PATH not in ctx.meta or ctx.meta[YAML_PATH].name in str(error):
                raise
            raise InputError(f"{str(error).rstrip('.')}. (Options were read from {ctx.meta[YAML_PATH]}.)") from None

    def _take_yaml_path(self, args: list[str]) -> Path | None:
        valued = {flag for option in self.params if not getattr(option, "is_flag", True) for flag in option.opts}
        for index, arg in enumerate(args):
            is_value = arg.startswith("-") or (index > 0 and args[index - 1] in valued)
            if arg.lower().endswith((".yaml", ".yml")) and not is_value:
                return Path(os.path.expanduser(args.pop(index)))
        return None

    def _read(self, path: Path) -> tuple[dict[str, Any], dict[str, str]]:
        """Each parameter's value as it was written, and the place where it stands."""
        options = {_spelling(flag): option for option in self.params for flag in option.opts}
        values: dict[str, Any] = {}
        places: dict[str, str] = {}
        for key, node in _yaml_entries(path):
            place = f"{path}, line {key.start_mark.line + 1}"
            name = key.value if key.id == "scalar" else ""
            option = options.get(_spelling(name))
            if option is None or option.name is None:
                close = difflib.get_close_matches(_spelling(name), options, 1)
                cure = f"Did you mean {close[0]!r}?" if close else f"See `deltafold {self.name} --help`."
                _refuse(f"{place}: {self.name} has no option {name!r}. {cure}")
            if option.name in places:
                _refuse(f"{place}: {name!r} is given twice. Remove one.")
            places[option.name] = place
            many = option.multiple or option.nargs == -1
            items = node.value if node.id == "sequence" and many else [node]
            if any(item.id != "scalar" for item in items):
                _refuse(f"{place}: {name!r} takes {'a value or a list of values' if many else 'a single value'}.")
            if not node.tag.endswith(":null"):
                values[option.name] = [item.value for item in items] if many else node.value
        return values, places

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            if record := param.get_help_record(ctx):
                usual = "Arguments" if param.param_type_name == "argument" else "Options"
                text = re.sub(r"\[default: \((.*)\)(?=[];])", r"[default: \1", record[1])  # click's parentheses
                sections.setdefault(getattr(param, "rich_help_panel", None) or usual, []).append((record[0], text))
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def source_of(ctx: Any, name: str) -> str | None:
    """`TYPED`, `FROM_FILE` or `DEFAULT`; or None if the command has no such option."""
    return getattr(ctx.get_parameter_source(name), "name", None)


def _expanded(value: Any, name: str) -> Any:
    if isinstance(value, list | tuple):
        return [_expanded(path, name) for path in value]
    return type(value)(user_path(value, name))


def _spelling(name: str) -> str:
    return name.lstrip("-").replace("_", "-")


def _yaml_entries(path: Path) -> list[tuple[Any, Any]]:
    """Nodes rather than values: they keep their lines, `no` and `1e-4` stay as typed, and aliases are not expanded."""
    import yaml

    try:
        with path.open("rb") as file:
            content = file.read(MAX_YAML_BYTES + 1)
        if len(content) > MAX_YAML_BYTES:
            _refuse(f"{path} is larger than {MAX_YAML_BYTES >> 20} MiB, too large for a file of options.")
        root = yaml.compose(content, yaml.SafeLoader)
    except OSError as error:
        _refuse(f"cannot read {path}: {error.strerror}.")
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        _refuse(f"{path}{line}: this is not valid YAML: {error.problem}.")
    except yaml.YAMLError:
        _refuse(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.")
    except RecursionError:
        _refuse(f"{path} is nested too deeply. Write one `option: value` a line.")
    if root is None or not root.value:
        _refuse(f"{path} holds no options. Write one `option: value` a line, such as `lr: 1e-5`.")
    if not isinstance(root, yaml.MappingNode):
        _refuse(f"{path} must hold one `option: value` a line, such as `lr: 1e-5`.")
    return root.value


def _refuse(message: str) -> NoReturn:
    print_error(message)
    raise typer.Exit(2)
