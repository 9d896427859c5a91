"""A time series [steps, channels], from an array, a table of numbers or a sound file."""

import csv
import io
import math
import reprlib
from array import array
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from ...functional.core.errors import InputError
from .sources import Stored, name_of, reading
from .video import opened

MAX_VALUES = 1 << 25
MAX_CHANNELS = 1024
MAX_TABLE_BYTES = 1 << 28
_SOUND_FORMATS = ("wav", "flac", "mp3")
_SOUND_STARTS = (b"RIFF", b"fLaC", b"ID3", b"\xff\xfb", b"\xff\xf3", b"\xff\xf2", b"\xff\xe3")
_SHAPE = "A series is [steps, channels], or just [steps]"


def read_series(stored: Stored) -> tuple[np.ndarray, float | None]:
    """Finite values [steps, channels], and a sound file's own rate."""
    with reading(stored, "a file") as stream:
        start = stream.read(len(npy.MAGIC_PREFIX))
    suffix = stored.suffix.lower() if isinstance(stored, Path) else ""
    rate = None
    if start == npy.MAGIC_PREFIX or suffix in (".npy", ".npz"):
        with reading(stored, "a .npy file") as stream:
            values = _read_array(stream)
    elif start.startswith(_SOUND_STARTS) or suffix[1:] in _SOUND_FORMATS:
        values, rate = _read_sound(stored)
    else:
        with reading(stored, "a UTF-8 table of numbers") as stream:
            values = _read_table(stream)
    values = values[:, None] if values.ndim == 1 else values
    if not (is_finite := np.isfinite(values)).all():
        step, channel = np.unravel_index(is_finite.argmin(), values.shape)
        raise InputError(
            f"{name_of(stored)} has {values[step, channel]} at step {step + 1} of channel {channel + 1}. "
            "Fill in the missing values, or cut them out"
        )
    return values, rate


def as_npy(values: Any) -> bytes:
    """The values that a record holds, as a file."""
    try:
        array = np.asarray(values.tolist() if hasattr(values, "tolist") else values, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{reprlib.repr(values)} is no array of numbers. {_SHAPE}") from None
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return file.getvalue()


def _read_array(stream: BinaryIO) -> np.ndarray:
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.kind not in "biuf":
        reason = ", and pickles are never read" if dtype.hasobject else ""
        raise InputError(f"holds values of the type {dtype}{reason}. Save it as floats")
    _check_shape(shape)
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False).astype(np.float64)


def _read_table(stream: BinaryIO) -> np.ndarray:
    if stream.seek(0, io.SEEK_END) > MAX_TABLE_BYTES:
        raise InputError(f"is larger than {MAX_TABLE_BYTES >> 20} MiB, the limit for a table. Shorten it")
    stream.seek(0)
    text = stream.read().decode("utf-8-sig")
    delimiter = next((mark for mark in "\t;" if mark in text), ",")
    if delimiter == ";" and "." not in text:  # as spreadsheets save it where decimals have a comma
        text = text.replace(",", ".")
    values, channels, blank, has_trailing_separator = array("d"), 0, 0, False
    for line, cells in enumerate(csv.reader(io.StringIO(text, None), delimiter=delimiter), 1):
        if cells and cells[0].startswith("# "):  # numpy's header. A spreadsheet's #N/A is no comment
            continue
        if not "".join(cells).strip():
            if not blank and (cells[:1] == [""] or channels == 1):  # a step without values, unless the file ends
                blank = line
            continue
        if blank:
            raise InputError(f"has no value on line {blank}. Fill in the missing values, or cut them out")
        if not channels:  # some loggers end every line with the separator
            has_trailing_separator = not cells[-1]
        if has_trailing_separator and not cells[-1]:
            cells.pop()
        if len(cells) != (channels := channels or len(cells)):
            raise InputError(f"has {len(cells)} values on line {line}, and {channels} on the lines before it")
        try:
            values.extend(map(float, cells))
        except ValueError:
            raise InputError(
                f"has {reprlib.repr(cells)} on line {line}. A series may hold only plain numbers, and no header"
            ) from None
    _check_shape((len(values) // max(channels, 1), channels))
    return np.frombuffer(values).reshape(-1, channels)


def _read_sound(stored: Stored) -> tuple[np.ndarray, float]:
    with opened(stored, _SOUND_FORMATS, "a sound file") as container:
        stream = container.streams.audio[0]
        channels = stream.layout.nb_channels
        _check_shape((math.ceil((container.duration or 1) / 1e6 * stream.rate), channels))
        blocks = []
        steps = 0
        for frame in container.decode(stream):
            samples = frame.to_ndarray()
            blocks.append(samples.T if frame.format.is_planar else samples.reshape(-1, channels))
            _check_shape((steps := steps + frame.samples, channels))
        return np.concatenate(blocks).astype(np.float64), float(stream.rate)


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) not in (1, 2) or 0 in shape:
        raise InputError(f"has the shape {list(shape)}. {_SHAPE}")
    if shape[1:] > (MAX_CHANNELS,):
        raise InputError(f"has {shape[1]:,} channels, over the limit of {MAX_CHANNELS:,}. {_SHAPE}")
    if math.prod(shape) > MAX_VALUES:
        raise InputError(f"has {math.prod(shape):,} values, over the limit of {MAX_VALUES:,}. Shorten it")
