"""A model's view of media: measures an item from its header, spells it as tokens, and decodes it when it is needed."""

import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...functional import InputError, Media
from ...functional.core.dispatch import say_once
from ..settings import VIDEO_PROMPTS, checked_number
from ..system.files import read_bytes
from ..text import Tokenizer
from ..text.attachments import ENCODER_OF, IMAGE, KIND_OF, SERIES, STAND_IN, VIDEO, Attachment, read_attachment
from ..text.marks import Report
from ..text.template import Rendered, Span
from . import images, series, video
from .preprocessing import FILES, Preprocessing, read_preprocessing, write_preprocessing
from .sources import Stored, checksum, located, name_of

WORKERS = 8  # threads. Pillow and FFmpeg release the GIL


@dataclass(frozen=True)
class Item:
    """All that is known of an image, a clip or a series before it is decoded."""

    kind: str
    sources: Sequence[Stored] = field(repr=False)  # one, or each frame of a clip that is given as images
    checksum: str  # of their bytes
    shape: Sequence[int]  # as stored: [height, width], [frames, height, width] or [steps, channels]
    grid: Sequence[int]  # slices, and the rows and columns of tokens in each
    frames: Sequence[int] = ()  # of a clip, those that are shown
    times: Sequence[float] = ()  # of its slices, in seconds
    rate: float | None = None  # of a series

    @property
    def token_count(self) -> int:
        return int(np.prod(self.grid))

    @property
    def identity(self) -> list[Any]:
        """What decides its values, wherever its bytes lie."""
        return [self.checksum, list(self.grid), list(self.frames), self.rate]


@dataclass(frozen=True)
class Encoded:
    """A chat's ids, with each item's placeholders in its place. Spans are ranges of tokens."""

    ids: list[int]
    targets: list[Span]
    places: list[Span]  # of each item, with the tokens that open and close it


def warn(event: str) -> None:
    say_once(f"There is a prompt {event}.")


@dataclass(frozen=True)
class Processor:
    """Get one as a checkpoint's `processor`. It reads none of the model's files until an item needs them."""

    encoders: Mapping[str, Any] = field(default_factory=dict)  # their configs, by name
    refusals: Mapping[str, str] = field(default_factory=dict)  # why there is none of another name
    folders: Sequence[Path] = ()  # that may hold the processor's files; the model's own is the last
    usual_video_prompt: str = "nested"
    max_pixels: int | None = None
    video_prompt: str | None = None

    def changed(self, max_pixels: int | None = None, video_prompt: str | None = None) -> "Processor":
        """The same with `--max-pixels` and `--video-prompt`. None keeps a value."""
        if max_pixels is not None:
            checked_number("--max-pixels", max_pixels, int, least=1)
        if video_prompt not in (None, *VIDEO_PROMPTS):
            raise InputError(f"--video-prompt {video_prompt!r} is unknown. Choose one of: {', '.join(VIDEO_PROMPTS)}.")
        return replace(self, max_pixels=max_pixels or self.max_pixels, video_prompt=video_prompt or self.video_prompt)

    def with_folder(self, folder: Path) -> "Processor":
        """The same, but any of the processor's files in `folder`, such as an adapter's, come first."""
        return replace(self, folders=(folder, *self.folders))

    def refusal(self, encoder: str) -> str:
        return self.refusals.get(
            encoder, "this model has no such encoder" if self.encoders else "this model reads only text"
        )

    def _encoder(self, kind: str) -> Any:
        name = ENCODER_OF[kind]
        if name not in self.encoders:
            raise InputError(f"it has {'an' if kind == IMAGE else 'a'} {kind}, but {self.refusal(name)}")
        return self.encoders[name]

    @cached_property
    def preprocessing(self) -> Preprocessing:
        stored = read_preprocessing(Preprocessing(self._encoder(IMAGE), self.usual_video_prompt), self.folders)
        stored = replace(stored, video_prompt=self.video_prompt or stored.video_prompt)
        return stored.with_max_pixels(self.max_pixels) if self.max_pixels else stored

    def _files_in(self, folders: Sequence[Path]) -> list[Path]:
        return [folder / name for folder in folders for name in FILES if (folder / name).is_file()]

    @cached_property
    def fingerprint(self) -> str:
        """Changes with anything that changes an item's tokens or values."""
        settings = repr((self.encoders, self.usual_video_prompt, self.max_pixels, self.video_prompt))
        return checksum([settings.encode(), *map(read_bytes, self._files_in(self.folders))])

    def save(self, folder: Path, base: Path | None, is_needed: bool = False) -> None:
        """Write the processor's files, if they differ from those in the model folder `base`, or that lacks them."""
        differs = self.max_pixels or self.video_prompt or self._files_in([f for f in self.folders if f != base])
        if "vision" in self.encoders and (differs or (is_needed and not self._files_in(self.folders))):
            write_preprocessing(self.preprocessing, self.folders, folder)

    def measure(self, attachment: Attachment, report: Report = warn) -> Item:
        """Find an item and read its header. A series is small, and is read whole, to find any NaN."""
        encoder = self._encoder(attachment.kind)
        rate = attachment.rate
        if rate is not None:
            rate = checked_number("the sampling_rate" if attachment.kind == SERIES else "the fps", rate, float, above=0)
        if attachment.kind == SERIES:
            return _measure_series(encoder, attachment, rate, report)
        if attachment.kind == VIDEO:
            return self._measure_video(attachment, rate)
        stored = _image_file(attachment.source, attachment.folder)
        *shape, has_more_frames = images.read_header(stored)
        if has_more_frames:
            report("with an image of several frames or pages, of which only the first is read")
        size = _about(stored, self.preprocessing.image_size, *shape)
        return Item(IMAGE, [stored], checksum([stored]), shape, encoder.grid(*size))

    def _measure_video(self, attachment: Attachment, fps: float | None) -> Item:
        preprocessing = self.preprocessing
        if isinstance(attachment.source, list | tuple):  # frames that are chosen already
            if not 0 < len(attachment.source) <= preprocessing.max_frames:
                raise InputError(
                    f"a video may list 1 to {preprocessing.max_frames} frames, and one has {len(attachment.source):,}"
                )
            frames = (read_attachment(IMAGE, frame)[0].source for frame in attachment.source)
            sources = [_image_file(frame, attachment.folder) for frame in frames]
            (height, width), *others = sizes = [images.read_header(stored)[:2] for stored in sources]
            if set(others) - {sizes[0]}:
                odd = next(stored for stored, size in zip(sources, sizes, strict=True) if size != sizes[0])
                raise InputError(f"{name_of(odd)} has another size than the first frame of its video")
            times = np.arange(len(sources)) / (fps or video.USUAL_RATE)
            chosen = list(range(len(sources)))
        else:
            sources = [located(attachment.source, attachment.folder)]
            height, width, rate, times = video.read_header(sources[0])
            chosen = preprocessing.frame_indices(len(times), rate, fps)
        size = _about(sources[0], preprocessing.video_size, len(chosen), height, width)
        pair = preprocessing.vision.temporal_patch_size
        slices = (chosen[start : start + pair] for start in range(0, len(chosen), pair))
        stamps = [float(times[frames[0]] + times[frames[-1]]) / 2 for frames in slices]
        grid = preprocessing.vision.grid(size[0], size[1], len(chosen))
        return Item(VIDEO, sources, checksum(sources), [len(times), height, width], grid, chosen, stamps)

    def summary(self, item: Item) -> dict[str, Any]:
        """What `deltafold data` shows. Sizes are a width and a height."""
        path = str(item.sources[0]) if isinstance(item.sources[0], Path) else None
        facts: dict[str, Any] = {"kind": item.kind, "path": path, "tokens": item.token_count}
        if item.kind == SERIES:
            return facts | {"steps": item.shape[0], "channels": item.shape[1], "rate": item.rate}
        facts |= {"size": [item.shape[-1], item.shape[-2]], "resized": self._size(item)[::-1]}
        clip = {"frames": item.shape[0], "frames_shown": item.frames, "times": item.times}
        return facts | clip if item.kind == VIDEO else facts

    def _size(self, item: Item) -> tuple[int, int]:
        stride = self._encoder(item.kind).stride
        return item.grid[1] * stride, item.grid[2] * stride

    def placeholder(self, item: Item) -> int:
        return getattr(self._encoder(item.kind), "token" if item.kind == SERIES else f"{item.kind}_token")

    def encode(self, tokenizer: Tokenizer, chat: Rendered, items: Sequence[Item]) -> Encoded:
        """The text between the items is tokenised piece by piece, as it would be between control tokens."""
        stand_ins = list(STAND_IN.finditer(chat.text))
        if [KIND_OF[match[0]] for match in stand_ins] != [item.kind for item in items]:
            raise InputError("the chat template leaves out, repeats or moves some of its media. Use another template")
        cuts = [-1, *(match.start() for match in stand_ins), len(chat.text)]
        pieces = tokenizer.encode_rendered([_between(chat, start + 1, end) for start, end in pairwise(cuts)])
        placeholders = set(map(self.placeholder, items))
        result = Encoded([], [], [])
        for (ids, targets), item in zip(pieces, [*items, None], strict=True):
            if spelled := placeholders.intersection(ids):
                raise InputError(
                    f"its text spells {tokenizer.decode(spelled)!r}, which the tokenizer cannot tell from the tokens "
                    "of its media. Remove that"
                )
            result.targets.extend((len(result.ids) + start, len(result.ids) + end) for start, end in targets)
            result.ids.extend(ids)
            if item is not None:
                spelling = self._spelling(tokenizer, item)
                result.places.append((len(result.ids), len(result.ids) + len(spelling)))
                result.ids.extend(spelling)
        return result

    def _spelling(self, tokenizer: Tokenizer, item: Item) -> list[int]:
        encoder = self._encoder(item.kind)

        def enclosed(ids: list[int]) -> list[int]:
            return [encoder.start_token, *ids, encoder.end_token]

        if item.kind != VIDEO:
            return enclosed([self.placeholder(item)] * item.token_count)
        stamps = tokenizer.encode_many([f"<{time:.1f} seconds>" for time in item.times], add_special_tokens=False)
        one_slice = enclosed([self.placeholder(item)] * (item.token_count // len(stamps)))
        ids = [token for stamp in stamps for token in (*stamp, *one_slice)]
        return enclosed(ids) if self.preprocessing.video_prompt == "nested" else ids

    def decode(self, item: Item) -> Media:
        if checksum(item.sources) != item.checksum:
            raise InputError(f"{name_of(item.sources[0])} has changed since the data was read. Put it back")
        encoder = self._encoder(item.kind)
        if item.kind == SERIES:
            return encoder.series(series.read_series(item.sources[0])[0], item.rate)
        size = self._size(item)
        if item.kind == IMAGE:
            pixels = images.read_pixels(item.sources[0], *size)
            return encoder.image(torch.from_numpy(self.preprocessing.image.normalised(pixels)))
        if item.sources[1:]:
            frames = np.stack([images.read_pixels(stored, *size) for stored in item.sources])
        else:
            frames = video.read_frames(item.sources[0], item.frames, *size)
        return encoder.video(torch.from_numpy(self.preprocessing.video.normalised(frames)))

    def decode_each(self, documents: Sequence[tuple[Sequence[Item], str, bool]]) -> list[list[Media]] | None:
        """Each document's media, decoded on several threads, or None if there are none at all.

        A document is its items, its record's place, and whether its values are wanted. One that is not wanted belongs
        to another rank: its items get no values, but still give its positions.
        """
        if not any(items for items, _, _ in documents):
            return None

        def decoded(item: Item, where: str, is_wanted: bool) -> Media:
            if not is_wanted:
                slices, rows, columns = item.grid
                return Media(ENCODER_OF[item.kind], torch.empty(0), self.placeholder(item), (slices, rows, columns))
            try:
                return self.decode(item)
            except InputError as error:
                raise InputError(f"{where}: {error}") from None

        with ThreadPoolExecutor(min(WORKERS, os.cpu_count() or 1), "decode") as workers:
            pending = [
                [workers.submit(decoded, item, where, wanted) for item in items] for items, where, wanted in documents
            ]
            return [[future.result() for future in futures] for futures in pending]


def _image_file(source: Any, folder: Path) -> Stored:
    return images.as_png(source) if images.is_image_object(source) else located(source, folder)


def _measure_series(encoder: Any, attachment: Attachment, rate: float | None, report: Report) -> Item:
    source = attachment.source
    is_inline = isinstance(source, list | tuple) or hasattr(source, "tolist")
    stored = series.as_npy(source) if is_inline else located(source, attachment.folder)
    values, own_rate = series.read_series(stored)
    if own_rate and rate not in (None, own_rate):
        raise InputError(f"its sampling_rate is {reprlib.repr(rate)}, but that of {name_of(stored)} is {own_rate:g}")
    if len(values) > encoder.most_steps:
        report(f"with a time series of which only the first {encoder.most_steps:,} steps are read")
    tokens = _about(stored, encoder.token_count, len(values), rate or own_rate)
    return Item(SERIES, [stored], checksum([stored]), values.shape, (tokens, 1, 1), rate=rate or own_rate)


def _about(stored: Stored, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`, and name the item in its refusal."""
    try:
        return function(*arguments)
    except InputError as error:
        raise InputError(f"{name_of(stored)}: {error}") from None


def _between(chat: Rendered, start: int, end: int) -> Rendered:
    def inside(spans: Sequence[Span]) -> tuple[Span, ...]:
        return tuple((max(a, start) - start, min(b, end) - start) for a, b in spans if a < end and b > start)

    return Rendered(
        chat.text[start:end], inside(chat.targets), None if chat.controls is None else inside(chat.controls)
    )
