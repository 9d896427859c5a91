"""A clip's frames and their times, through PyAV."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ...functional.core.errors import InputError
from .images import resized
from .sources import Stored, library, reading

MAX_FRAMES = 1 << 18  # nearly two and a half hours, at 30 a second
MAX_FRAME_PIXELS = 8192 * 4320
USUAL_RATE = 24.0  # of a clip that does not state its own, as in transformers
_CONTAINERS = ("mp4", "mov", "matroska", "webm", "avi", "mpeg", "mpegts", "flv", "ogg", "gif")


class VideoHeader(NamedTuple):
    height: int
    width: int
    rate: float  # frames a second
    times: np.ndarray  # [frames], in seconds


@contextmanager
def opened(stored: Stored, formats: Sequence[str], what: str) -> Iterator[Any]:
    """FFmpeg also knows playlists, which name other files and addresses. It gets only `formats`, and no protocol."""
    av = library("av")
    options = {"format_whitelist": ",".join(formats), "protocol_whitelist": "none"}
    with (
        reading(stored, f"{what} in one of the formats {', '.join(formats)}") as stream,
        av.open(stream, "r", container_options=options, metadata_errors="replace") as container,
    ):
        yield container


def read_header(stored: Stored) -> VideoHeader:
    """Frames are counted from their packets, as many files state no count. The first is decoded, for its rotation."""
    with opened(stored, _CONTAINERS, "a video") as container:
        stream = _video_stream(container)
        rate = float(stream.average_rate or stream.guessed_rate or USUAL_RATE)
        _check_size(stream.width, stream.height, stream.frames or (container.duration or 0) / 1e6 * rate)
        stamps: list[int | None] = []
        first = None
        count = 0
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise InputError("is damaged or cut short. Copy or download it again")
            count += packet.size > 0
            _check_size(0, 0, count)
            if packet.size and not packet.is_discard and (stamps or packet.is_keyframe):
                stamps.append(packet.pts)
            if first is None and (stamps or packet.is_discard):
                first = next(iter(packet.decode()), None)
        # An AVI file also counts the frames that it leaves out, and an edit list may hide some of an MP4 file's.
        if first is None or (count < len(stream.index_entries) and "mp4" in container.format.name):
            raise InputError("is damaged or cut short. Copy or download it again")
        _check_size(first.width, first.height, count)
        height, width = (first.width, first.height) if _quarter_turns(first) % 2 else (first.height, first.width)
        return VideoHeader(height, width, rate, _times(stamps, float(stream.time_base or 0), rate))


def _times(stamps: list[Any], time_base: float, rate: float) -> np.ndarray:
    """`index / rate`, as transformers has it, unless the frames' own times show that the rate varies."""
    if None in stamps or not time_base:
        return np.arange(len(stamps)) / rate
    # A clip that was cut from another may begin with frames that need earlier ones, and are never shown.
    stated = np.array(sorted(stamp - stamps[0] for stamp in stamps if stamp >= stamps[0])) * time_base
    even = np.arange(len(stated)) / rate
    return even if np.abs(stated - even).max() <= 1 / rate else stated


def read_frames(stored: Stored, indices: Sequence[int], height: int, width: int) -> np.ndarray:
    """[indices, height, width, 3] in uint8. Only one frame is held at its full size."""
    frames = np.empty((len(indices), height, width, 3), np.uint8)
    pillow = library("PIL.Image")
    found = 0
    with opened(stored, _CONTAINERS, "a video") as container:
        stream = _video_stream(container)
        stream.thread_type = "AUTO"
        for index, frame in enumerate(container.decode(stream)):
            if index == indices[found]:
                upright = np.rot90(frame.to_ndarray(format="rgb24"), _quarter_turns(frame))
                frames[found] = resized(pillow.fromarray(upright), height, width)
                if (found := found + 1) == len(indices):
                    return frames
        raise InputError(f"is damaged: its frame {indices[found] + 1} cannot be decoded")


def _video_stream(container: Any) -> Any:
    if not container.streams.video:
        raise InputError("holds no video")
    return container.streams.video[0]


def _quarter_turns(frame: Any) -> int:
    """Anticlockwise. A phone stores an upright clip on its side."""
    return round(frame.rotation / 90) % 4


def _check_size(width: int, height: int, frames: float) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise InputError(
            f"has frames of {width} x {height} pixels, over the limit of {MAX_FRAME_PIXELS:,}. Scale it down"
        )
    if frames > MAX_FRAMES:
        raise InputError(f"has more frames than the limit of {MAX_FRAMES:,}. Cut it into shorter clips")
