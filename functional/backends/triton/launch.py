"""The one place where a Triton kernel is launched, so that checks can record or redirect every launch."""

import os
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
import triton
from torch import Tensor

from .variants import Variants, rules_hold_for

# triton-ascend installs itself as `triton`. Each kernel file picks its tile sizes from this.
ASCEND = find_spec("triton.backends.ascend") is not None
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_CUDA_OPTIONS = ("num_warps", "num_stages", "maxnreg")
_REMEMBERS_VARIANTS = not (ASCEND or INTERPRETED or torch.version.hip) and rules_hold_for(triton.__version__)
_variants: dict[tuple[Any, int], Variants] = {}


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first argument. An empty grid does nothing."""
    if ASCEND:
        constants = {name: value for name, value in constants.items() if name not in _CUDA_OPTIONS}
    if all(grid):
        submit(kernel, grid, args, constants)


def submit(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, Any]) -> None:
    first: Tensor = args[0]
    device = first.get_device()  # -1 on the CPU
    if device >= 0 and device != torch.accelerator.current_device_index():
        with torch.get_device_module(first.device).device(first.device):  # Triton launches on the current device
            submit(kernel, grid, args, constants)
    elif _REMEMBERS_VARIANTS:
        known = _variants.get((kernel.fn, device)) or _variants.setdefault((kernel.fn, device), Variants(kernel))
        known.launch(grid, args, constants)
    else:
        kernel[grid](*args, **constants)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@cache
def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
