"""Which implementation serves an operator, or a whole layer.

A back end has a table, `OPERATORS`, from a name to a function with the reference's signature. Before it does any work,
that function may leave the call to the reference in one of two ways:

    raise Declined(reason)   the reference is a slow path, so the reason is logged once as a warning
    return NotImplemented    the reference is the right way, because its own operators are served one by one
"""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, wraps
from importlib import import_module
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

from .context import Context
from .errors import InputError
from .native import NATIVE_BACKENDS

P = ParamSpec("P")
R = TypeVar("R")
log = logging.getLogger("deltafold")

REFERENCES: dict[str, Callable[..., Any]] = {}
_FOLDERS = {"triton": "cuda", "ascend": "ascend", "cpu": "cpu"}


class Declined(Exception):
    """A back end cannot serve these arguments. The message says why."""


@cache
def say_once(message: str, level: int = logging.WARNING) -> None:
    log.log(level, "%s", message)


def note_unfused(what: str, reason: str) -> None:
    """Say once that a fused path was missed. Its parts still run on tuned kernels, so this is not a warning."""
    say_once(f"{what} runs unfused ({reason})", logging.INFO)


@dataclass
class Calls:
    """The names of what a back end served, and of what it declined, with the reasons."""

    served: set[str] = field(default_factory=set)
    declined: dict[str, str] = field(default_factory=dict)


_recordings: list[Calls] = []


@contextmanager
def recording() -> Iterator[Calls]:
    """Note what back ends do with each call, instead of logging those that they decline."""
    _recordings.append(Calls())
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


@cache
def resolve(backend: str, device_type: str) -> str:
    """The back end that `backend` means on this kind of device."""
    if backend != "auto":
        return backend
    if lack := native_lack(device_type):
        say_once(lack)
        return "reference"
    return NATIVE_BACKENDS.get(device_type, "reference")


def native_lack(device_type: str) -> str | None:
    """Why the device's own back end cannot be used, if it cannot."""
    try:
        implementations(NATIVE_BACKENDS.get(device_type, "reference"), device_type)
    except InputError as error:
        return f"{error} Running the slower reference operators instead."
    return None


@cache
def implementations(backend: str, device_type: str) -> Mapping[str, Callable[..., Any]]:
    if backend == "reference":
        return {}
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"  # which Triton, too, reads once for the process
    if NATIVE_BACKENDS.get(device_type) != backend and device_type != "meta" and not interpreted:
        raise InputError(f"the {backend} back end does not run on {device_type}. Use the auto or reference back end.")
    try:
        return import_module(f"..backends.{_FOLDERS[backend]}.operators", __package__).OPERATORS
    except ImportError as error:
        extra = "cuda" if backend == "triton" else "npu"
        raise InputError(f"the {backend} back end needs deltafold's '{extra}' extra ({error}).") from error


def _register(name: str, reference: Callable[..., Any]) -> None:
    known = REFERENCES.setdefault(name, reference)
    if known.__module__ != reference.__module__:  # the same module may be reloaded
        raise InputError(f"{known.__module__} already defines the operator {name!r}")
    REFERENCES[name] = reference


def _try_back_end(name: str, choice: str, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The back end's result, or `NotImplemented` if the reference has to run."""
    if choice == "reference":
        return NotImplemented
    backend = resolve(choice, x.device.type)
    tuned = implementations(backend, x.device.type).get(name)
    if tuned is None:
        return NotImplemented
    try:
        result = tuned(*args, **kwargs)
    except Declined as reason:
        message = f"{name}: the {backend} back end declined, so the reference runs ({reason})"
        if _recordings:
            _recordings[-1].declined[name] = message
        else:
            say_once(message)
        return NotImplemented
    if _recordings and result is not NotImplemented:
        _recordings[-1].served.add(name)
    return result


def operator(check: Callable[..., None] | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a reference function an operator: the back end that its `run` keyword names may take its place.

    The first argument is a tensor, and decides the device. `check` sees the same arguments first, on every back end.
    """

    def register(reference: Callable[P, R]) -> Callable[P, R]:
        name = reference.__name__
        first_name = reference.__code__.co_varnames[0]
        _register(name, reference)

        @wraps(reference)
        def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
            first = args[0] if args else kwargs.get(first_name)
            if not isinstance(first, Tensor):
                raise TypeError(f"{name} needs a tensor as its argument {first_name!r}")
            for value in (*args, *kwargs.values()):
                if isinstance(value, Context):
                    value.check(first)
            if check is not None:
                check(*args, **kwargs)
            result = _try_back_end(name, getattr(kwargs.get("run"), "backend", "auto"), first, args, kwargs)
            return reference(*args, **kwargs) if result is NotImplemented else result

        return dispatch

    return register


@dataclass(frozen=True)
class Fusable:
    """A layer's `formula(config, params, x, ..., run)`, which a back end may replace whole, projections included.

    The formula itself stays a plain function, so a changed copy of it is never replaced by mistake.
    """

    name: str
    formula: Callable[..., Tensor]

    def __post_init__(self) -> None:
        _register(self.name, self.formula)

    def __call__(self, config: Any, params: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        run = kwargs["run"] if kwargs else args[-1]
        result = _try_back_end(self.name, run.backend, x, (config, params, x, *args), kwargs)
        return self.formula(config, params, x, *args, **kwargs) if result is NotImplemented else result
