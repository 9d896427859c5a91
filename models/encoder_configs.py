"""The sizes of the encoders, and how an image, a clip or a time series becomes an item of so many tokens."""

import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ..functional import InputError, Media


@dataclass(frozen=True, kw_only=True)
class Vision:
    """Qwen3.5's vision tower. Each square of `stride` pixels, in an image or in a pair of frames, becomes one token."""

    temporal_patch_size: ClassVar[int] = 2

    layers: int
    hidden_size: int
    heads: int
    mlp_size: int
    image_token: int
    video_token: int
    start_token: int
    end_token: int
    patch_size: int = 16
    merge_size: int = 2  # patches along each side of a token
    table_side: int = 48  # of the learned square of position embeddings

    def __post_init__(self) -> None:
        _check_sizes(self)
        if self.hidden_size % (4 * self.heads):
            raise InputError(
                f"the vision tower's hidden_size={self.hidden_size} must be a multiple of 4 x heads={self.heads}"
            )

    @property
    def stride(self) -> int:
        return self.patch_size * self.merge_size

    @property
    def placeholder_tokens(self) -> tuple[int, ...]:
        return self.image_token, self.video_token

    def grid(self, height: int, width: int, frames: int = 1) -> tuple[int, int, int]:
        """The slices, rows and columns of tokens for frames of this size."""
        if min(height, width, frames) < 1 or height % self.stride or width % self.stride:
            raise InputError(
                f"the vision tower needs one or more frames whose sides are multiples of {self.stride} pixels, not "
                f"{frames} of {height} x {width}. Resize them first."
            )
        return math.ceil(frames / self.temporal_patch_size), height // self.stride, width // self.stride

    def image(self, pixels: Any) -> Media:
        """An RGB image [H, W, 3]. Bytes are scaled to run from -1 to 1, and floats are taken as they are."""
        values = _pixels(pixels, "an image", ("height", "width"))
        return Media("vision", values[None], self.image_token, self.grid(*values.shape[:2]))

    def video(self, frames: Any) -> Media:
        """A clip [frames, H, W, 3], with values as in `image`. Each pair of frames is one slice of tokens."""
        values = _pixels(frames, "a clip", ("frames", "height", "width"))
        return Media("vision", values, self.video_token, self.grid(values.shape[1], values.shape[2], len(values)))


@dataclass(frozen=True, kw_only=True)
class TimeSeries:
    """Intern-S2-Preview's time-series encoder. A series is cut into windows that overlap by half, four to a token."""

    most_steps: ClassVar[int] = 240_000  # it reads no more of a series

    token: int
    start_token: int
    end_token: int
    layers: int = 17
    hidden_size: int = 768
    heads: int = 8
    mlp_size: int = 3072
    max_positions: int = 1500  # later tokens get no position embedding
    input_size: int = 80  # of the convolutions before the layers
    output_size: int = 1024  # of what the projector reads

    def __post_init__(self) -> None:
        _check_sizes(self)
        if self.hidden_size % self.heads:
            raise InputError(
                f"the time-series encoder's hidden_size={self.hidden_size} must be a multiple of heads={self.heads}"
            )

    @property
    def placeholder_tokens(self) -> tuple[int, ...]:
        return (self.token,)

    def _windows(self, steps: int, rate: float | None) -> tuple[int, int]:
        """How many windows there are, and the steps from one to the next."""
        steps = min(steps, self.most_steps)
        if rate is not None and not (isinstance(rate, int | float | np.number) and 0 < float(rate) < 1e30):
            raise InputError(f"a sampling rate must be a positive number, not {rate!r}")
        # The released model rounds in float32, and reaches 160 at lower rates than float64 does.
        scaled = torch.tensor(steps / 4 if rate is None else float(rate), dtype=torch.float32) / 100
        stride = int(160 / (1 + torch.exp(-scaled)) ** 6)
        if steps <= 2 * stride:
            raise InputError(f"a time series at this sampling rate needs more than {2 * stride} steps, not {steps}")
        return math.ceil(steps / stride) - 1, stride

    def token_count(self, steps: int, rate: float | None = None) -> int:
        """The tokens of a series of so many steps, sampled `rate` times a second. By default it lasts four seconds."""
        return (self._windows(steps, rate)[0] // 2 + 1) // 2

    def series(self, values: Any, rate: float | None = None) -> Media:
        """A series [steps] or [steps, channels], each channel of which is normalised. `rate` is as in `token_count`."""
        x = _tensor(values, "a time series")
        if x.ndim not in (1, 2) or not x.numel() or x.is_complex():
            raise InputError(f"a time series must be real numbers [steps] or [steps, channels], not {tuple(x.shape)}")
        x = x.cpu().double().reshape(len(x), -1)
        if len(bad := (~x.isfinite()).any(1).nonzero()):
            raise InputError(f"a time series holds NaN or an infinity at step {int(bad[0])}")
        count, stride = self._windows(len(x), rate)
        tokens = self.token_count(len(x), rate)
        x = ((x - x.mean(0)) / (x.std(0, correction=0) + 1e-8))[: self.most_steps].float()
        x = torch.nn.functional.pad(x, (0, 0, 0, (count + 1) * stride - len(x)))
        windows = x.unfold(0, 2 * stride, stride)[: count // 2 * 2]  # they are read in pairs
        return Media("time_series", windows.mT.contiguous(), self.token, (tokens, 1, 1))


Encoder = Vision | TimeSeries
ENCODERS = {"vision": Vision, "time_series": TimeSeries}  # by their fields of `Config` and keys of the parameters


def is_encoder_path(path: str) -> bool:
    """Whether the leaf or projection at `path`, or an adapter's there, belongs to an encoder."""
    return path.partition(".")[0] in ENCODERS


def _check_sizes(config: Encoder) -> None:
    for size in fields(config):
        value, least = getattr(config, size.name), 0 if size.name.endswith("token") else 1
        if type(value) is not int or value < least:
            raise InputError(f"{type(config).__name__}.{size.name} must be a whole number from {least}, not {value!r}")


def _tensor(values: Any, name: str) -> Tensor:
    try:
        return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from None


def _pixels(values: Any, name: str, axes: tuple[str, ...]) -> Tensor:
    x = _tensor(values, name)
    if x.shape[len(axes) :] != (3,) or not (x.dtype == torch.uint8 or x.is_floating_point()):
        raise InputError(f"{name} must be bytes or floats [{', '.join(axes)}, 3], not {x.dtype} {list(x.shape)}")
    return x
