"""Rotary position embeddings."""

import torch
from torch import Tensor

from ..core.dispatch import operator
from ..core.errors import InputError
from ..core.numerics import widen
from ..core.run import Run
from .norms import rms_norm


def rotary_angles(
    positions: Tensor, dim: int, theta: float, *, dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor]:
    """The cosines and sines [B, T, dim / 2] that `norm_rope` takes.

    Args:
        positions: [B, T], such as `context.rotary_positions`. With three axes, [3, B, T], frequency j follows axis
            j % 3, as in Qwen3.5's interleaved M-RoPE.
        dim: How many channels of each head rotate.
        theta: The base of the frequencies.
        dtype: What the heads are computed in. The angles are never coarser than float32.
    """
    if dim % 2 or (positions.ndim == 3 and len(positions) != 3) or positions.ndim > 3:
        raise InputError(
            f"rotary angles need an even dim, and positions [B, T] or [3, B, T]; got {dim} and {tuple(positions.shape)}"
        )
    dtype = torch.promote_types(dtype, torch.float32)
    exponents = torch.arange(0, dim, 2, dtype=dtype, device=positions.device) / dim
    if positions.ndim == 3:
        by_frequency = positions.movedim(0, -1)[..., torch.arange(dim // 2, device=positions.device) % 3]
    else:
        by_frequency = positions[..., None]
    angles = by_frequency * (1.0 / theta**exponents)
    return angles.cos(), angles.sin()


@operator()
def norm_rope(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    offset: float = 0.0,
    *,
    run: Run = Run(),
) -> Tensor:
    """Norm each head, then rotate channel j with channel j + R/2, for j < R/2.

    Args:
        x: Queries or keys, [B, T, H, D].
        weight: The norm's weight [D], or None for no norm.
        cos: [B, T, R/2], from `rotary_angles`.
        sin: [B, T, R/2].
        eps: The norm's epsilon.
        offset: The norm multiplies by this plus its weight.
        run: Chooses the back end.
    """
    wide = widen(x) if weight is None else rms_norm(widen(x), weight, eps, offset, run=run)
    half = cos.shape[-1]
    cos, sin = cos[..., None, :], sin[..., None, :]
    first, second, rest = wide.split([half, half, x.shape[-1] - 2 * half], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)
