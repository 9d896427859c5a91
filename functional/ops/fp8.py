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


@operator()
def dequantize(weight: Tensor, scale: Tensor, dtype: torch.dtype, *, run: Run = Run()) -> Tensor:
    """`weight[..., i, j] * scale[..., i, j // 128]` as `dtype`. A table look-up, so the device needs no FP8 support."""
    table = torch.arange(256, dtype=torch.uint8, device="cpu").view(DTYPE).float()
    values = table.to(weight.device)[weight.view(torch.uint8).int()]
    return (values * scale.repeat_interleave(BLOCK, -1)[..., : weight.shape[-1]]).to(dtype)


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[..., out, in] to E4M3 values, and float32 scales [..., out, ceil(in / 128)] that are equal within a block."""
    rows, columns = weight.shape[-2:]
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = padded.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))
    peak = blocks.abs().amax((-3, -1), keepdim=True)
    scale = torch.where(peak > 0, peak / LARGEST, 1.0)
    values = (blocks / scale).clamp(-LARGEST, LARGEST).reshape(padded.shape)[..., :rows, :columns]
    by_row = scale.expand(*blocks.shape[:-1], 1).reshape(*padded.shape[:-1], -1)[..., :rows, :]
    return values.contiguous().to(DTYPE), by_row.contiguous()
