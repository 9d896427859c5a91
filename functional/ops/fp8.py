"""Weights stored as block-scaled FP8 (E4M3).

A checkpoint has one scale for each 128 x 128 block. In memory it is repeated for each row, [out, ceil(in / 128)], so
that projections of any size can be joined and sharded.
"""

import torch
from torch import Tensor

from ..core.dispatch import operator
from ..core.run import Run

DTYPE = torch.float8_e4m3fn
BLOCK = 128
LARGEST = 448.0
LEAST_SCALE = 2.0**-100  # which a row of zeros gets


@operator()
def dequantize(weight: Tensor, scale: Tensor, dtype: torch.dtype, *, run: Run = Run()) -> Tensor:
    """`weight[..., i, j] * scale[..., i, j // 128]` as `dtype`. A table look-up, so the device needs no FP8 support."""
    table = torch.arange(256, dtype=torch.uint8, device="cpu").view(DTYPE).float()
    values = table.to(weight.device)[weight.view(torch.uint8).int()]
    return (values * scale.repeat_interleave(BLOCK, -1)[..., : weight.shape[-1]]).to(dtype)


def power_of_two_scale(peak: Tensor) -> Tensor:
    """The least power of two that brings a float32 `peak` within the range of E4M3."""
    bits = (peak / LARGEST).clamp(min=LEAST_SCALE).view(torch.int32)
    return ((bits + 0x7FFFFF) & 0x7F800000).view(torch.float32)


def quantize(weight: Tensor, power_of_two: bool = False) -> tuple[Tensor, Tensor]:
    """[..., out, in] to E4M3 values, and float32 scales [..., out, ceil(in / 128)] that are equal within a block.

    With `power_of_two` scales, FP8 matmuls can give the values other scales without rounding them again.
    """
    rows, columns = weight.shape[-2:]
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = padded.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))
    peak = blocks.abs().amax((-3, -1), keepdim=True)
    scale = power_of_two_scale(peak) if power_of_two else torch.where(peak > 0, peak / LARGEST, 1.0)
    values = (blocks / scale).clamp(-LARGEST, LARGEST).reshape(padded.shape)[..., :rows, :columns]
    by_row = scale.expand(*blocks.shape[:-1], 1).reshape(*padded.shape[:-1], -1)[..., :rows, :]
    return values.contiguous().to(DTYPE), by_row.contiguous()
