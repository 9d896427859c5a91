"""Precision and randomness without hidden state."""

import hashlib
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from .native import on_ascend

# Odd multipliers of a well-tested 32-bit integer hash, as signed values. The Triton kernels use the same ones.
MIX_FIRST, MIX_SECOND = 0x7FEB352D, 0x846CA68B - (1 << 32)


def widen(x: Tensor) -> Tensor:
    """`x` in at least float32."""
    return x if x.dtype == torch.float64 else x.float()


def autocasting(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype of a projection of `x`."""
    return torch.get_autocast_dtype(x.device.type) if autocasting(x.device) else x.dtype


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Suspend the caller's autocast, if there is one."""
    return torch.autocast(device.type, enabled=False) if autocasting(device) else nullcontext()


def fold(*parts: int | str) -> int:
    """A 31-bit key that depends on every part, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little") >> 1


def _shift_right(x: Tensor, shift: int) -> Tensor:
    """The logical right shift of an int32."""
    # An NPU has `>>` only as a legacy graph operator. With the low bits cleared, the division is exact even in float32.
    shifted = (x & -(1 << shift)) // (1 << shift) if on_ascend(x) else x >> shift
    return shifted & ((1 << (32 - shift)) - 1)


def scramble(counter: Tensor) -> Tensor:
    """Random bits as a function of an int32 counter, the same on every device."""
    x = (counter ^ _shift_right(counter, 16)) * MIX_FIRST
    x = (x ^ _shift_right(x, 15)) * MIX_SECOND
    return x ^ _shift_right(x, 16)


def round_stochastically(x: Tensor, key: Tensor) -> Tensor:
    """float32 to bfloat16, rounding up with the probability that keeps the mean. `key` is an int32 scalar."""
    index = torch.arange(x.numel(), device=x.device).to(torch.int32).view(x.shape)
    bits = x.float().contiguous().view(torch.int32) + (scramble(index + key) & 0xFFFF)
    # The sum could carry out of a NaN's payload, and leave a number.
    return torch.where(x.isnan(), x, (bits & -0x10000).view(torch.float32)).to(torch.bfloat16)
