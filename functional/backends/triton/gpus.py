"""What a GPU offers to kernels: the one place that reads its compute capability and shared memory.

With TRITON_OVERRIDE_ARCH=sm80, Triton generates Ampere's code on any newer GPU. The answers here are then Ampere's too,
so that one GPU can run what another would. This module imports no Triton.
"""

import os
import re
from functools import cache
from typing import Any, NamedTuple

import torch

from ...core.errors import InputError

AMPERE, ADA, HOPPER = 80, 89, 90
# The bytes that one program may use, on each architecture for which the tests compile every launch.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}


class Gpu(NamedTuple):
    capability: int  # 86 for compute capability 8.6; 0 for a GPU that is not NVIDIA's
    shared_memory: int  # the bytes that one program may use

    @property
    def has_large_matmuls(self) -> bool:
        """Whether the tensor cores read their operands from shared memory, as on an H100 or a B200.

        Other GPUs, the RTX 50 among them, multiply out of registers as Ampere does, and get Ampere's code.
        """
        return HOPPER <= self.capability < 110


def _overridden() -> int | None:
    if not (name := os.environ.get("TRITON_OVERRIDE_ARCH")) or torch.version.hip:
        return None
    if not (match := re.fullmatch(r"sm(\d+)", name)):
        raise InputError(f"TRITON_OVERRIDE_ARCH is {name!r}. Name an architecture as in sm80, or unset it.")
    return int(match[1])


@cache
def gpu_of(device: torch.device) -> Gpu:
    """The GPU that kernels for `device` are made for. Meta tensors and Triton's interpreter stand in for an H100."""
    gpu = Gpu(HOPPER, SHARED_MEMORY[HOPPER])
    if device.type == "cuda":
        found: Any = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return Gpu(0, 0)
        gpu = Gpu(10 * found.major + found.minor, found.shared_memory_per_block_optin)
    if (capability := _overridden()) is None:
        return gpu
    return Gpu(capability, min(gpu.shared_memory, SHARED_MEMORY.get(capability, min(SHARED_MEMORY.values()))))


def require_fp8_matmuls(device: torch.device) -> None:
    """Refuse a device that has none. The CPU stands in for one, slowly, so that results can be checked there."""
    if device.type == "npu":
        raise InputError("FP8 matmuls need an NVIDIA GPU: Ascend's 910 series has none. Leave out matmul float8.")
    if (capability := gpu_of(device).capability) < ADA:
        raise InputError(
            f"FP8 matmuls need compute capability 8.9 (Ada) or above, and {device} has {capability / 10}. "
            "Leave out matmul float8."
        )
