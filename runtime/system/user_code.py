"""`--import`: run the user's own modules, which register layers or define objectives."""

import os
import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from ...functional.core.errors import InputError


def import_code(names: Iterable[str]) -> None:
    """Import Python files or modules, each at most once. An error in their code keeps its traceback."""
    for name in map(str, names):
        imported(name, f"--import {name}")


def imported(name: str, said: str) -> ModuleType:
    """The module of a file or a name. `said` is how the user asked for it."""
    if name.endswith(".py") or os.path.isfile(name):
        return _import_file(Path(name).resolve(), said)
    return _import_by_name(name, said)


def named_in_code(name: str, said: str) -> object:
    """What `FILE_OR_MODULE:NAME` stands for."""
    where, _, attribute = name.rpartition(":")
    module = imported(where, said)
    if not hasattr(module, attribute):
        raise InputError(f"{said}: {where} defines no {attribute!r}.")
    return getattr(module, attribute)


def _import_by_name(name: str, said: str) -> ModuleType:
    missing = InputError(f"{said}: there is no such module. Give a module's name, or a file that ends in .py.")
    if not all(word.isidentifier() for word in name.split(".")):
        raise missing
    _search_too(Path.cwd())
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise missing from None
        raise


def _import_file(path: Path, said: str) -> ModuleType:
    spec = spec_from_file_location(path.stem, path)
    if not os.path.isfile(path) or spec is None or spec.loader is None:
        raise InputError(f"{said}: there is no such Python file. Its name must end in .py.")
    for name in path.stem, "__main__":
        file = getattr(sys.modules.get(name), "__file__", None)
        if file is not None and Path(file).resolve() == path:
            return sys.modules[name]
    if path.stem in sys.modules:
        raise InputError(f"{said}: another module is already called {path.stem!r}. Rename the file.")
    _search_too(path.parent)  # so that it can import its neighbours, as a script can
    module = sys.modules[path.stem] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[path.stem]
        raise
    return module


def _search_too(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
