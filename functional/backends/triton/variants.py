"""Remember which compiled variant of a kernel serves which arguments. For CUDA.

Triton works that out anew at each launch, which takes longer than the launch itself, and a step has a thousand. This
module repeats Triton's rules and reads its private attributes. A new rule would select a wrong binary in silence, so
any release but those that the rules were checked against launches through Triton itself.
"""

from typing import Any

from torch import Tensor

CHECKED_RELEASES = ("3.6.0",)


def rules_hold_for(version: str) -> bool:
    return version in CHECKED_RELEASES


class Variants:
    """The variants of one `triton.jit` function that have run on one device."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._unspecialized = frozenset(param.num for param in kernel.params if param.do_not_specialize)
        self._compiled: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}

    def key(self, args: tuple[Any, ...], constants: dict[str, Any]) -> tuple[Any, ...]:
        """Equal only for launches that Triton would give the same variant. It may tell more of them apart."""
        key = [*constants, *constants.values(), *map(type, constants.values())]
        for index, arg in enumerate(args):
            if isinstance(arg, Tensor):
                key += arg.dtype, arg.data_ptr() % 16
            elif type(arg) is int and index in self._unspecialized:
                key += "bits", arg >> 31  # only its width counts
            elif hasattr(arg, "block_shape"):
                key += arg.base.dtype, arg.padding, *arg.block_shape
            else:
                key += type(arg), arg
        return tuple(key)

    def launch(self, grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, Any]) -> None:
        key = self.key(args, constants)
        if known := self._compiled.get(key):
            compiled, other_args = known
            compiled[(*grid, 1, 1)[:3]](*args, *other_args)
        else:
            other_args = [constants.get(param.name, param.default) for param in self._kernel.params[len(args) :]]
            self._compiled[key] = self._kernel[grid](*args, **constants), other_args
