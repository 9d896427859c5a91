"""The sizes and frames that a model is shown, by the rules and the files of transformers' Qwen3-VL processor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...functional.core.errors import InputError
from ...models.encoder_configs import Vision
from ..settings import VIDEO_PROMPTS, checked_number
from ..system.files import blaming, read_json, write_json

IMAGE_FILE = "preprocessor_config.json"
VIDEO_FILE = "video_preprocessor_config.json"
NESTING_FILE = "processor_config.json"  # transformers may save both inside this one, and then prefers it
FILES = (IMAGE_FILE, VIDEO_FILE, NESTING_FILE)
MAX_ASPECT_RATIO = 200

_SECTIONS = {IMAGE_FILE: "image_processor", VIDEO_FILE: "video_processor"}
_VIDEO_PROMPT = "deltafold_video_prompt"
_BICUBIC = 3
# These could say something else than is done here.
_FIXED = {"do_resize": True, "do_rescale": True, "do_normalize": True, "resample": _BICUBIC, "rescale_factor": 1 / 255}


@dataclass(frozen=True)
class Pixels:
    """The least and the largest area, of an image or of a clip's frames together, and how levels are normalised."""

    least: int
    most: int
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)

    def normalised(self, pixels: np.ndarray) -> np.ndarray:
        """The usual range of -1 to 1 is left to the device, so that a quarter as many bytes are sent there."""
        if {*self.mean, *self.std} == {0.5}:
            return pixels
        return ((pixels / 255).astype(np.float32) - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)


@dataclass(frozen=True)
class Preprocessing:
    """The defaults are those of the released models."""

    vision: Vision
    video_prompt: str
    image: Pixels = Pixels(1 << 16, 1 << 24)
    video: Pixels = Pixels(1 << 12, 3 << 23)
    fps: float = 2.0
    min_frames: int = 4
    max_frames: int = 768
    frame_tokens: int | None = None  # the most in one frame, if that has a limit of its own

    def with_max_pixels(self, pixels: int) -> "Preprocessing":
        token = self.vision.stride**2
        if pixels < token:
            raise InputError(
                f"--max-pixels {pixels} is less than the {token:,} of one token. It is an area, not a side"
            )
        return replace(
            self,
            image=replace(self.image, least=min(self.image.least, pixels), most=pixels),
            video=replace(self.video, least=min(self.video.least, int(pixels / 1.05))),
            frame_tokens=pixels // token,
        )

    def image_size(self, height: int, width: int) -> tuple[int, int]:
        return self._fitted(height, width, 1, 1, self.image.least, self.image.most)

    def video_size(self, frames: int, height: int, width: int) -> tuple[int, int]:
        stride, pair = self.vision.stride, self.vision.temporal_patch_size
        if frames < pair:
            raise InputError(f"it has {frames} of the {pair} frames that a video needs. Give it as an image")
        if min(height, width) < stride:
            scale = stride / min(height, width)
            height, width = int(height * scale), int(width * scale)
        most = self.video.most
        if self.frame_tokens is not None:
            most = frames * max(min(self.frame_tokens * stride**2, most // frames), int(1.05 * self.video.least))
        return self._fitted(height, width, frames, round(frames / pair) * pair, self.video.least, most)

    def frame_indices(self, frames: int, rate: float, fps: float | None = None) -> list[int]:
        count = int(min(max(frames / rate * (fps or self.fps), self.min_frames), self.max_frames, frames))
        return np.linspace(0, frames - 1, count).round().astype(int).tolist()

    def _fitted(self, height: int, width: int, frames: int, counted: int, least: int, most: int) -> tuple[int, int]:
        """Multiples of the stride with nearly the same aspect ratio, whose area times `counted` is within limits."""
        if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
            raise InputError(
                f"it is {width} x {height}, and one side may be at most {MAX_ASPECT_RATIO} times the other"
            )
        stride = self.vision.stride
        rows, columns = (round(side / stride) for side in (height, width))
        if (area := counted * rows * columns * stride**2) > most:
            shrink = math.sqrt(frames * height * width / most)
            rows, columns = (max(1, math.floor(side / shrink / stride)) for side in (height, width))
        elif area < least:
            grow = math.sqrt(least / (frames * height * width))
            rows, columns = (math.ceil(side * grow / stride) for side in (height, width))
        return rows * stride, columns * stride


def read_preprocessing(defaults: Preprocessing, folders: Sequence[Path]) -> Preprocessing:
    """`defaults` with what the files say, each from the first of `folders` that has it."""
    path, settings = _stored(IMAGE_FILE, folders)
    with blaming(path):
        image = _pixels(settings, defaults.image, defaults.vision)
    path, settings = _stored(VIDEO_FILE, folders)
    with blaming(path):
        video = _pixels(settings, defaults.video, defaults.vision)
        if (prompt := settings.get(_VIDEO_PROMPT, defaults.video_prompt)) not in VIDEO_PROMPTS:
            raise InputError(f"{_VIDEO_PROMPT} must be one of {', '.join(VIDEO_PROMPTS)}, not {prompt!r}")
        counts = {"min_frames": defaults.min_frames, "max_frames": defaults.max_frames, "max_video_tokens": 768}
        least, most, tokens = (checked_number(key, settings.get(key, n), int, least=1) for key, n in counts.items())
        fps = checked_number("fps", settings.get("fps", defaults.fps), float, above=0)
    frame_tokens = tokens if settings.get("cap_pixels_per_frame") else None
    return Preprocessing(defaults.vision, prompt, image, video, fps, least, most, frame_tokens)


def _stored(name: str, folders: Sequence[Path]) -> tuple[Path, dict[str, Any]]:
    for folder in folders:
        for path in filter(Path.is_file, (folder / NESTING_FILE, folder / name)):
            settings = read_json(path) if path.name == name else read_json(path).get(_SECTIONS[name])
            if isinstance(settings, dict):
                return path, {key: value for key, value in settings.items() if value is not None}
    return Path(name), {}


def _pixels(settings: dict[str, Any], defaults: Pixels, vision: Vision) -> Pixels:
    for key, value in (_FIXED | _patch_sizes(vision)).items():
        if settings.get(key, value) != value:
            raise InputError(f"its {key} is {settings[key]!r}, and this model needs {value!r}")
    size = settings.get("size", {})
    if not isinstance(size, dict):
        raise InputError(f"its size must have a shortest_edge and a longest_edge, and is {size!r}")

    def area(key: str, edge: str, default: int) -> int:
        return checked_number(key, settings.get(key) or size.get(edge) or size.get(key) or default, int, least=1)

    def by_channel(key: str, default: tuple[float, ...], **limits: float) -> tuple[float, ...]:
        values = settings.get(key, list(default))
        if len(values := values if isinstance(values, list) else [values] * 3) != 3:
            raise InputError(f"its {key} must be three numbers, not {values!r}")
        return tuple(checked_number(key, value, float, **limits) for value in values)

    return Pixels(
        area("min_pixels", "shortest_edge", defaults.least),
        area("max_pixels", "longest_edge", defaults.most),
        by_channel("image_mean", defaults.mean, least=-255, most=255),
        by_channel("image_std", defaults.std, least=1e-6, most=255),
    )


def _patch_sizes(vision: Vision) -> dict[str, int]:
    return {name: getattr(vision, name) for name in ("patch_size", "temporal_patch_size", "merge_size")}


def write_preprocessing(preprocessing: Preprocessing, folders: Sequence[Path], folder: Path) -> None:
    """Write the files into `folder`, over the copies that may be there. Other keys of those in `folders` are kept."""
    video = {name: getattr(preprocessing, name) for name in ("fps", "min_frames", "max_frames")}
    video |= {_VIDEO_PROMPT: preprocessing.video_prompt, "cap_pixels_per_frame": preprocessing.frame_tokens is not None}
    if preprocessing.frame_tokens is not None:
        video["max_video_tokens"] = preprocessing.frame_tokens
    sections = {}
    for name, pixels, kind, extra in (
        (IMAGE_FILE, preprocessing.image, {"image_processor_type": "Qwen2VLImageProcessorFast"}, {}),
        (VIDEO_FILE, preprocessing.video, {"video_processor_type": "Qwen3VLVideoProcessor"}, video),
    ):
        kept = {key: value for key, value in _stored(name, folders)[1].items() if not key.endswith("_pixels")}
        sections[_SECTIONS[name]] = {
            **{"processor_class": "Qwen3VLProcessor", **kind, **kept, **_patch_sizes(preprocessing.vision), **extra},
            "size": {"longest_edge": pixels.most, "shortest_edge": pixels.least},
            "image_mean": list(pixels.mean),
            "image_std": list(pixels.std),
        }
        write_json(folder / name, sections[_SECTIONS[name]])
    if (folder / NESTING_FILE).is_file():
        write_json(folder / NESTING_FILE, read_json(folder / NESTING_FILE) | sections)
