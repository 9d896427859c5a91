"""Remember which compiled variant of a kernel serves which arguments. For CUDA.

Triton works that out anew at each launch, which takes longer than the launch itself, and a step has a thousand. This
module repeats Triton's rules and reads its private attributes. A new rule would select a wrong binary in silence, so
any release but those that the rules were checked against launches through Triton itself.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

CHECKED_RELEASES = ("3.6.0",)


def rules_hold_for(version: str) -> bool:
    return version in CHECKED_RELEASES


class Variants:
    """The variants of one `triton.jit` function that have run on one device.

    `fit(kernel, args, constants)` gives the constants with which a new variant is really compiled.
    """

    def __init__(self, kernel: Any, fit: Callable[[Any, tuple[Any, ...], dict[str, Any]], dict[str, Any]]) -> None:
        self._kernel = kernel
        self._fit = fit
        self._unspecialized = frozenset(param.num for param in kernel.params if param.do_not_specialize)
        self._compiled: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}

    def key(self, args: tuple[Any, ...], constants: dict[str, Any]) -> tuple[Any, ...]:
        """Equal only for launches that Triton would give the same variant. It may tell more of them apart."""
        key = [*constants, *constants.values(), *map(type, constants.values())]
        for index, arg in enumerate(args):
            if isinstance(arg, Tensor):
                key += arg.dtype, arg.data_ptr() % 16
            elif type(arg) is int:
                key += ("bits", arg >> 31) if index in self._unspecialized else (int, arg)  # its width, or its value
            elif hasattr(arg, "block_shape"):
                key += arg.base.dtype, arg.padding, *arg.block_shape
            elif isinstance(arg, tuple):  # a tensor with its layout, in integers and integer constants
                key += arg[0].dtype, arg[0].data_ptr() % 16, type(arg), *[getattr(n, "value", n) for n in arg[1:]]
            else:
                key += type(arg), arg
        return tuple(key)

    def launch(self, grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, Any]) -> None:
        key = self.key(args, constants)
        if known := self._compiled.get(key):
            compiled, other_args = known
            compiled[(*grid, 1, 1)[:3]](*args, *other_args)
        else:
            constants = self._fit(self._kernel, args, constants)
            other_args = [constants.get(param.name, param.default) for param in self._kernel.params[len(args) :]]
            self._compiled[key] = self._kernel[grid](*args, **constants), other_args
