"""`--import`: run the user's own modules, which register layers or define objectives."""

import os
import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from ...functional.core.errors import InputError


def import_code(names: Iterable[str]) -> None:
    """Import Python files or modules, each at most once. An error in their code keeps its traceback."""
    for name in map(str, names):
        if name.endswith(".py") or os.path.isfile(name):
            _import_file(Path(name).resolve(), name)
        else:
            _import_by_name(name)


def _import_by_name(name: str) -> None:
    missing = InputError(f"--import {name}: there is no such module. Give a module's name, or a file that ends in .py.")
    if not all(word.isidentifier() for word in name.split(".")):
        raise missing
    _search_too(Path.cwd())
    try:
        import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise missing from None
        raise


def _import_file(path: Path, given: str) -> None:
    spec = spec_from_file_location(path.stem, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"--import {given}: there is no such Python file. Its name must end in .py.")
    for name in path.stem, "__main__":
        file = getattr(sys.modules.get(name), "__file__", None)
        if file is not None and Path(file).resolve() == path:
            return
    if path.stem in sys.modules:
        raise InputError(f"--import {given}: another module is already called {path.stem!r}. Rename the file.")
    _search_too(path.parent)  # so that it can import its neighbours, as a script can
    module = sys.modules[path.stem] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[path.stem]
        raise


def _search_too(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
