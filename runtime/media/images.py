"""An image as a viewer shows it: upright, on white where it is transparent, and with eight bits a channel."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...functional.core.errors import InputError
from .sources import Stored, library, reading

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 1 << 27
# Pillow knows more, but reads some of them by starting another program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")

_ORIENTATION = 0x0112  # the EXIF tag
_TRANSPOSES = {
    2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE",
    8: "ROTATE_90",
}  # fmt: skip
_END_OF_JPEG = b"\xff\xd9"


class ImageHeader(NamedTuple):
    height: int
    width: int
    has_more_frames: bool


def read_header(stored: Stored) -> ImageHeader:
    """The upright size. A file that is cut short is refused here, which for JPEG and PNG takes no decoding."""
    with _opened(stored) as (image, stream):
        width, height = image.size if _orientation(image) < 5 else image.size[::-1]
        # A camera's MPO file is a JPEG with previews after it.
        has_more_frames = image.format != "MPO" and getattr(image, "is_animated", False)
        if image.format == "PNG":
            image.verify()
        elif image.format not in ("JPEG", "MPO") or not _ends_with(stream, _END_OF_JPEG):
            image.load()
    return ImageHeader(height, width, has_more_frames)


def read_pixels(stored: Stored, height: int, width: int) -> np.ndarray:
    """[height, width, 3] in uint8."""
    with _opened(stored) as (image, _):
        return resized(as_shown(image), height, width)


def resized(image: "Image", height: int, width: int) -> np.ndarray:
    return np.array(image.resize((width, height), library("PIL.Image").Resampling.BICUBIC))


def as_shown(image: "Image") -> "Image":
    pillow = library("PIL.Image")
    transpose = _TRANSPOSES.get(_orientation(image))
    if image.mode.startswith("I"):  # converting would clip every level above 255
        levels = np.asarray(image)
        is_clear = levels == image.info.get("transparency", -1)
        image = pillow.fromarray(np.where(is_clear, 255, np.rint(levels / 257)).astype(np.uint8))
    elif image.has_transparency_data:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    return image.transpose(pillow.Transpose[transpose]) if transpose else image


def is_image_object(value: Any) -> bool:
    return any(kind.__module__ == "PIL.Image" and kind.__name__ == "Image" for kind in type(value).__mro__)


def as_png(image: "Image") -> bytes:
    """An image from Python as a file, without loss."""
    try:
        _check(image)
    except InputError as error:
        raise InputError(f"the image {error}") from None
    file = io.BytesIO()
    as_shown(image).save(file, "PNG", compress_level=1)
    return file.getvalue()


@contextmanager
def _opened(stored: Stored) -> Iterator[tuple["Image", Any]]:
    pillow = library("PIL.Image")
    known = pillow.registered_extensions().values()
    with reading(stored, f"an image in one of the formats {', '.join(FORMATS)}") as stream:
        try:
            image = pillow.open(stream, formats=[name for name in FORMATS if name in known])
        except pillow.DecompressionBombError:
            raise InputError(f"has more pixels than the limit of {MAX_PIXELS:,}. Scale it down") from None
        _check(image)
        yield image, stream


def _check(image: "Image") -> None:
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"has {image.width} x {image.height} pixels, over the limit of {MAX_PIXELS:,}. Scale it down")
    if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
        raise InputError("has signed or 32-bit values, which have no agreed brightness. Save it with 8 or 16 bits")


def _orientation(image: "Image") -> int:
    if image.format == "TIFF":  # which Pillow turns by itself
        return 1
    # PNG's own method would decode the whole image, to look for a tag after the pixels. Browsers do not look there.
    orientation = library("PIL.Image").Image.getexif(image).get(_ORIENTATION)
    return orientation if orientation in _TRANSPOSES else 1


def _ends_with(stream: Any, ending: bytes) -> bool:
    stream.seek(-len(ending), io.SEEK_END)
    return bool(stream.read() == ending)
