"""The Ascend back end: torch_npu's operators where they can train, and Triton-Ascend kernels for the rest."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from ...core.dispatch import say_once
from . import attention, experts, projection

_TRITON_MODULES = (".pointwise", ".delta_net", ".decoding", ".adamw", ".shared_kernels")


def _triton_operators() -> dict[str, Callable[..., Any]]:
    try:
        import_module("triton.backends.ascend")  # absent if plain triton has overwritten it
        tables = [import_module(name, __package__).OPERATORS for name in _TRITON_MODULES]
    except ImportError as error:
        say_once(
            f"triton-ascend is not usable ({error}), so all but attention and matmuls run on the slower reference."
        )
        return {}
    return {name: f for table in tables for name, f in table.items()}


OPERATORS = attention.OPERATORS | experts.OPERATORS | projection.OPERATORS | _triton_operators()
