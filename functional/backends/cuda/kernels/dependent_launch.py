"""Programmatic dependent launch: from Hopper on, a kernel may start while the one before it still runs.

A decoding step is hundreds of kernels of a few microseconds, so the gaps between them count. A kernel that is launched
with `overlapped` must call `await_previous` before it touches anything that another kernel reads or writes.
"""

from functools import cache

import torch
import triton
import triton.language as tl

from ...triton.gpus import HOPPER, gpu_of
from ...triton.launch import ASCEND, INTERPRETED


@cache
def takes_hopper_ptx(device: torch.device) -> bool:
    """Whether kernels for `device` may hold the PTX of compute capability 9.0."""
    return not (ASCEND or INTERPRETED) and gpu_of(device).capability >= HOPPER


def overlapped(device: torch.device, wanted: bool = True) -> dict[str, bool]:
    """The launch constants of a kernel with an `OVERLAP` parameter."""
    return {"OVERLAP": True, "launch_pdl": True} if wanted and takes_hopper_ptx(device) else {"OVERLAP": False}


@triton.jit
def await_previous(OVERLAP: tl.constexpr):
    if OVERLAP:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def admit_next(OVERLAP: tl.constexpr):
    """Once every program has come here, the next kernel may start and wait."""
    if OVERLAP:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch(pointers, OVERLAP: tl.constexpr):
    """Ask for these addresses in the L2 cache. It reads no value, so it may come before `await_previous`."""
    if OVERLAP:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1)
