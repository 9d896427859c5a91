"""The one place where a Triton kernel is launched, so that checks can record or redirect every launch."""

import os
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
import triton
from torch import Tensor

from ...core.dispatch import Declined, say_once
from .gpus import AMPERE, gpu_of
from .variants import Variants, rules_hold_for

# triton-ascend installs itself as `triton`. Each kernel file picks its tile sizes from this.
ASCEND = find_spec("triton.backends.ascend") is not None
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_CUDA_OPTIONS = ("num_warps", "num_stages", "maxnreg")
_DEFAULT_STAGES = 3  # Triton's
_REMEMBERS_VARIANTS = not (ASCEND or INTERPRETED) and rules_hold_for(triton.__version__)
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
        if (known := _variants.get((kernel.fn, device))) is None:
            known = _variants[kernel.fn, device] = Variants(kernel, fitted)
        known.launch(grid, args, constants)
    elif ASCEND or INTERPRETED:
        kernel[grid](*args, **constants)
    else:
        try:
            kernel[grid](*args, **constants)
        except triton.OutOfResources:
            kernel[grid](*args, **fitted(kernel, args, constants))


def fitted(kernel: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> dict[str, Any]:
    """`constants`, with fewer tiles loaded ahead if the compiled kernel would not fit the GPU's shared memory.

    The released shapes all fit as they are. Where even one stage is too large, the operator goes to its reference.
    """
    gpu = gpu_of(args[0].device)
    if gpu.capability < AMPERE:  # beside a newer GPU, for which the back end was chosen
        raise Declined(f"{args[0].device} is older than Ampere")
    name = "STAGES" if "STAGES" in constants else "num_stages"
    wanted = stages = constants.get(name, _DEFAULT_STAGES)
    while (needed := kernel.warmup(*args, grid=(1,), **constants).metadata.shared) > gpu.shared_memory:
        if stages == 1:
            raise Declined(f"{kernel.__name__} needs {needed:,} bytes of shared memory, of {gpu.shared_memory:,}")
        stages -= 1
        constants = {**constants, name: stages}
    if stages < wanted:
        say_once(f"{kernel.__name__} runs with {stages} of its {wanted} stages, to fit this GPU's shared memory")
    return constants


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@cache
def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
