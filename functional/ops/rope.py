"""Rotary position embeddings."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.dispatch import operator
from ..core.errors import InputError
from ..core.numerics import widen
from ..core.run import Run
from .norms import rms_norm

_USUAL_TURNS = {"yarn": (1.0, 32.0), "llama3": (1.0, 4.0)}


@dataclass(frozen=True)
class RopeScaling:
    """Stretches RoPE beyond the length that a model was first trained on: YaRN, or Llama 3's scaling.

    Both slow the channels that turn few times over that length, keep those that turn often, and blend those between.

    Args:
        kind: `yarn` or `llama3`.
        factor: How many times slower the slow channels become.
        original_positions: That length.
        slow_turns: Channels with fewer turns are slowed in full. `beta_slow` or `low_freq_factor` in a config.json.
        fast_turns: Channels with more turns stay. `beta_fast` or `high_freq_factor` there.
        attention_factor: Multiplies the cosines and sines. YaRN's default is `1 + 0.1 ln(factor)`.
        truncate: Whether YaRN's blend starts and ends at whole channels.

    The three numbers that are left at 0 take the values that are usual for the kind.
    """

    kind: str
    factor: float
    original_positions: int
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    attention_factor: float = 0.0
    truncate: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str) or self.kind not in _USUAL_TURNS:
            raise InputError(f"the RoPE scaling {self.kind!r} is unknown. Choose {' or '.join(_USUAL_TURNS)}.")
        numbers = (self.factor, self.original_positions, self.slow_turns, self.fast_turns, self.attention_factor)
        if not all(isinstance(x, int | float) and 0 <= x < math.inf for x in numbers) or min(numbers[:2]) < 1:
            raise InputError(f"RoPE scaling needs a factor and a length of at least 1, and no negative number: {self}")
        slow, fast = _USUAL_TURNS[self.kind]
        gain = 1 + 0.1 * math.log(self.factor) if self.kind == "yarn" else 1.0
        for name, usual in ("slow_turns", slow), ("fast_turns", fast), ("attention_factor", gain):
            object.__setattr__(self, name, getattr(self, name) or usual)
        if self.fast_turns < self.slow_turns:
            raise InputError(f"RoPE scaling needs fast_turns={self.fast_turns} to be at least {self.slow_turns}")

    def scale(self, frequencies: Tensor, theta: float) -> Tensor:
        """New frequencies [dim / 2] for the plain ones of the base `theta`."""
        turns_at_one = self.original_positions / (2 * math.pi)
        if self.kind == "llama3":  # the blend is linear in the turns
            slowed = (self.fast_turns - frequencies * turns_at_one) / (self.fast_turns - self.slow_turns or 1e-9)
        else:  # and here in the channel's number
            count = len(frequencies)
            first, last = (count * math.log(turns_at_one / n, theta) for n in (self.fast_turns, self.slow_turns))
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, 2 * count - 1)
            channels = torch.arange(count, dtype=frequencies.dtype, device=frequencies.device)
            slowed = (channels - first) / (last - first or 1e-3)
        return torch.lerp(frequencies, frequencies / self.factor, slowed.clamp(0, 1))


def rotary_angles(
    positions: Tensor, dim: int, theta: float, *, dtype: torch.dtype = torch.float32, scaling: RopeScaling | None = None
) -> tuple[Tensor, Tensor]:
    """The cosines and sines [B, T, dim / 2] that `norm_rope` takes.

    Args:
        positions: [B, T], such as `context.rotary_positions`. With three axes, [3, B, T], frequency j follows axis
            j % 3, as in Qwen3.5's interleaved M-RoPE.
        dim: How many channels of each head rotate.
        theta: The base of the frequencies.
        dtype: What the heads are computed in. The angles are never coarser than float32.
        scaling: Such as `config.rope_scaling`.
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
    frequencies = 1.0 / theta**exponents
    angles = by_frequency * (frequencies if scaling is None else scaling.scale(frequencies, theta))
    if scaling is None or scaling.attention_factor == 1:
        return angles.cos(), angles.sin()
    return angles.cos() * scaling.attention_factor, angles.sin() * scaling.attention_factor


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
