"""The one place where a Triton kernel is launched, so that checks can record or redirect every launch."""

import os
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

# triton-ascend installs itself as `triton`. Each kernel file picks its tile sizes from this.
ASCEND = find_spec("triton.backends.ascend") is not None
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_CUDA_OPTIONS = ("num_warps", "num_stages", "maxnreg")


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first argument. An empty grid does nothing."""
    if all(grid):
        submit(kernel, grid, args, {k: v for k, v in constants.items() if not (ASCEND and k in _CUDA_OPTIONS)})


def submit(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, Any]) -> None:
    first: Tensor = args[0]
    if first.device.type != "cpu" and first.device.index != torch.accelerator.current_device_index():
        with torch.get_device_module(first.device).device(first.device):  # Triton launches on the current device
            kernel[grid](*args, **constants)
    else:
        kernel[grid](*args, **constants)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
