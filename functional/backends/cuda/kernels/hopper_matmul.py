"""What the matmuls with a fused last step share. Their tiles fill the shared memory of an H100 or H200.

Each launches one program a multiprocessor, whose loop over tiles is flattened so that loading never pauses.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton.gpus import HOPPER, gpu_of
from ...triton.tiling import ALIGNMENT, whole_units
from .dependent_launch import takes_hopper_ptx

DEPTH = 64  # of one step along the summed axis


@cache
def dtypes_served(device: torch.device) -> tuple[torch.dtype, ...]:
    tuned = takes_hopper_ptx(device) and gpu_of(device).capability == HOPPER
    return (torch.bfloat16,) if tuned else ()


def suits(first: Tensor, *others: Tensor) -> bool:
    """Whether these are matrices of one dtype and device that the kernels serve, in rows that `tiled` takes."""
    return first.dtype in dtypes_served(first.device) and all(
        (x.dtype, x.device, x.ndim) == (first.dtype, first.device, 2) and x.numel() and whole_units(x.shape[1], x.dtype)
        for x in (first, *others)
    )


def aligned(x: Tensor) -> Tensor:
    """`x`, or a copy if TMA could not read it."""
    return x if x.is_contiguous() and not x.data_ptr() % ALIGNMENT else x.clone(memory_format=torch.contiguous_format)


def tiled(x: Tensor, rows: int, columns: int) -> Any:
    """A matrix for TMA, which reads zeros and writes nothing beyond its edges. Outputs must be new."""
    from triton.tools.tensor_descriptor import TensorDescriptor  # which Ascend's Triton lacks

    return TensorDescriptor(aligned(x), list(x.shape), [x.shape[1], 1], [rows, columns])


@triton.jit
def halves(tile):
    """The left and right columns, without moving a value between threads."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))
