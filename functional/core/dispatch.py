"""Which implementation serves an operator.

A back end is a module with a table, `OPERATORS`, from an operator's name to a function with the reference's signature.
That function may raise `Declined` before it does any work; the reason is logged once, and the reference runs.
"""

import logging
import os
from collections.abc import Callable, Mapping
from functools import cache, wraps
from importlib import import_module
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

from .context import Context
from .errors import InputError

P = ParamSpec("P")
R = TypeVar("R")
log = logging.getLogger("deltafold")

REFERENCES: dict[str, Callable[..., Any]] = {}
_FOLDERS = {"triton": "cuda", "ascend": "ascend", "cpu": "cpu"}
_NATIVE = {"cuda": "triton", "npu": "ascend", "cpu": "cpu"}


class Declined(Exception):
    """A back end cannot serve these arguments. The message says why."""


@cache
def say_once(message: str) -> None:
    log.warning("%s", message)


@cache
def resolve(backend: str, device_type: str) -> str:
    """The back end that `backend` means on this kind of device."""
    if backend != "auto":
        return backend
    native = _NATIVE.get(device_type, "reference")
    try:
        implementations(native, device_type)
    except InputError as error:
        say_once(f"{error} Running the slower reference operators instead.")
        return "reference"
    return native


@cache
def implementations(backend: str, device_type: str) -> Mapping[str, Callable[..., Any]]:
    if backend == "reference":
        return {}
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if _NATIVE.get(device_type) != backend and device_type != "meta" and not interpreted:
        raise InputError(f"the {backend} back end does not run on {device_type}. Use the auto or reference back end.")
    try:
        return import_module(f"..backends.{_FOLDERS[backend]}.operators", __package__).OPERATORS
    except ImportError as error:
        extra = "cuda" if backend == "triton" else "npu"
        raise InputError(f"the {backend} back end needs deltafold's '{extra}' extra ({error}).") from error


def operator(check: Callable[..., None] | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a reference function an operator: the back end that its `run` keyword names may take its place.

    The first argument is a tensor, and decides the device. `check` sees the same arguments first, on every back end.
    """

    def register(reference: Callable[P, R]) -> Callable[P, R]:
        name = reference.__name__
        first_name = reference.__code__.co_varnames[0]
        REFERENCES[name] = reference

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
            backend = resolve(getattr(kwargs.get("run"), "backend", "auto"), first.device.type)
            if tuned := implementations(backend, first.device.type).get(name):
                try:
                    return tuned(*args, **kwargs)
                except Declined as reason:
                    say_once(f"{name}: the {backend} back end declined, so the reference runs ({reason})")
            return reference(*args, **kwargs)

        return dispatch

    return register
