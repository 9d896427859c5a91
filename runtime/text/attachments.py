"""The images, videos and time series that a chat names, and where in its text each one stands. Nothing is opened."""

import json
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...functional.core.errors import InputError

IMAGE = "image"
VIDEO = "video"
SERIES = "time series"
ENCODER_OF = {IMAGE: "vision", VIDEO: "vision", SERIES: "time_series"}

# In a message's content, one character stands for each item. They are lone surrogates, which no valid text holds.
STAND_INS = {IMAGE: "\udff0", VIDEO: "\udff1", SERIES: "\udff2"}
KIND_OF = {stand_in: kind for kind, stand_in in STAND_INS.items()}
STAND_IN = re.compile(f"([{''.join(KIND_OF)}])")
ATTACHED = "Attached"  # a message's list of them. The keys that users give are put in lower case, so none can be this

# The names of a record's columns, and the types of a message's parts.
COLUMNS = {
    **dict.fromkeys(("images", "image", "image_url"), IMAGE),
    **dict.fromkeys(("videos", "video", "video_url"), VIDEO),
    **dict.fromkeys(("time_series", "time_series_url"), SERIES),
}
PART_TYPES = {**COLUMNS, "input_image": IMAGE, "input_video": VIDEO}
_MARKERS = {IMAGE: "<image>", VIDEO: "<video>", SERIES: "<time_series>"}
_XTUNER_MARKERS = {IMAGE: "<IMG_CONTEXT>", VIDEO: "<VIDEO_CONTEXT>", SERIES: "<TS_CONTEXT>"}
_SOURCE_KEYS = ("bytes", "url", "path", "data", "source", "value", *PART_TYPES)
_RATE_KEYS = {IMAGE: (), VIDEO: ("fps", "sample_fps"), SERIES: ("sampling_rate",)}
_HINTS = ("type", "media_type", "detail", "image_wh")  # what the item's own header says better


@dataclass(frozen=True, eq=False)
class Attachment:
    kind: str
    source: Any = None  # a path, a URL, bytes, an object, or a list of frames. None until a column gives it
    rate: Any = None  # a series' steps a second, or the frames a second to take from a video
    folder: Path = Path()  # where a relative path starts


def read_attachment(kind: str, value: Any) -> tuple[Attachment, dict[str, Any]]:
    """The item that a part or a column's entry describes, and those of its keys that are not understood."""
    rate = None
    unread: dict[str, Any] = {}
    while isinstance(value, Mapping):
        fields = {key: entry for key, entry in value.items() if entry is not None}
        if fields.get("type") == "base64" and isinstance(fields.get("data"), str):  # Anthropic's
            fields["data"] = "data:;base64," + fields["data"]
        if "bytes" in fields:  # as `datasets` stores a file, with the name that it once had
            fields.pop("path", None)
        sources = [key for key in _SOURCE_KEYS if key in fields]
        if len(sources) > 1:
            raise InputError(f"one {kind} is given by both {sources[0]!r} and {sources[1]!r}; keep one")
        value = fields.pop(sources[0]) if sources else None
        rate = next((fields.pop(key) for key in _RATE_KEYS[kind] if key in fields), rate)
        unread |= {key: entry for key, entry in fields.items() if key not in _HINTS}
    return Attachment(kind, value, rate), unread


def media_columns(record: Mapping[str, Any], report: Callable[[str], None]) -> dict[str, list[Attachment]]:
    """By kind, the items that a record lists beside its text. `record` has plain names."""
    listed: dict[str, list[Attachment]] = {}
    for name, kind in COLUMNS.items():
        value = record.get(name)
        if isinstance(value, str) and re.fullmatch(r'\s*\[\s*([\["{\d-].*)?\]\s*', value, re.DOTALL):
            value = _parsed_cell(value, name)
        if value is None or (isinstance(value, str | list) and not value):
            continue
        if kind in listed:
            raise InputError(f"it has {name!r}, and another column of the same kind; keep one")
        # Under these names, a list may be one video's frames, or one series' values.
        is_one = not isinstance(value, list) or (kind == SERIES and _is_table(value))
        listed[kind] = []
        for entry in [value] if is_one else value:
            attachment, unread = read_attachment(kind, entry)
            if attachment.source is None:
                raise InputError(f"its {name!r} has {reprlib.repr(entry)}, which names no file and holds no data")
            listed[kind].append(attachment)
            for key in unread:
                report(f"with the key {reprlib.repr(key)} in {name!r}, which is not understood")
        if name == "video" and len(listed[kind]) > 1 and all(_names_an_image(entry) for entry in value):
            listed[kind] = [Attachment(kind, value)]
    return listed


def _parsed_cell(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"its {name!r} must be a path or valid JSON, and {reprlib.repr(text)} is neither ({error})"
        ) from None


def _is_table(values: list[Any]) -> bool:
    first = values[0][0] if isinstance(values[0], list) and values[0] else values[0]
    return isinstance(first, int | float)


def _names_an_image(entry: Any) -> bool:
    return isinstance(entry, str) and bool(re.search(r"^data:image/|\.(jpe?g|png|webp|bmp|tiff?)$", entry, re.I))


def attach(messages: Sequence[dict[str, Any]], listed: Mapping[str, list[Attachment]], folder: Path) -> None:
    """Give each item its place and its source, in `messages` themselves.

    Text is searched for markers only if the record has items that lack a place, and never in the assistant's turns.
    """
    asking = [message for message in messages if message["role"] in ("user", "tool")]
    for kind in STAND_INS:
        parts = [item for item in attachments(asking) if item.kind == kind]
        column = list(listed.get(kind, ()))
        open_parts = sum(item.source is None for item in parts)
        if open_parts:
            _require_equal(open_parts, f'parts of {{"type": "{kind.replace(" ", "_")}"}} without a file', column, kind)
            _fill(asking, kind, column)
        elif column:
            marker = _MARKERS[kind] if _count(asking, _MARKERS[kind]) else _XTUNER_MARKERS[kind]
            count = _count(asking, marker)
            _require_equal(count, f"{marker if count else _MARKERS[kind]} markers in the user's text", column, kind)
            _put_at(marker, asking, column)
        elif parts and (count := _count(asking, _XTUNER_MARKERS[kind])):  # the parts say what, and the markers where
            _require_equal(count, f"{_XTUNER_MARKERS[kind]} markers", parts, kind)
            for message in asking:
                message["content"] = message["content"].replace(STAND_INS[kind], "")
                message[ATTACHED] = [item for item in message.get(ATTACHED, ()) if item.kind != kind]
            _put_at(_XTUNER_MARKERS[kind], asking, parts)
    for message in asking:
        if items := message.pop(ATTACHED, None):
            message[ATTACHED] = [replace(item, folder=folder) for item in items]


def attachments(messages: Sequence[Mapping[str, Any]]) -> list[Attachment]:
    """A chat's items, in the order of their places."""
    return [item for message in messages for item in message.get(ATTACHED, ())]


def has_marker(messages: Sequence[dict[str, Any]], kind: str) -> bool:
    return _count([message for message in messages if message["role"] == "user"], _MARKERS[kind]) > 0


def _count(messages: Sequence[dict[str, Any]], marker: str) -> int:
    return sum(message["content"].count(marker) for message in messages)


def _require_equal(places: int, what: str, items: list[Attachment], kind: str) -> None:
    if places != len(items):
        raise InputError(
            f"the number of its {what} is {places}, and that of its {kind} items is {len(items)}. Give each one place"
        )


def _fill(messages: Sequence[dict[str, Any]], kind: str, column: list[Attachment]) -> None:
    for items in (message.get(ATTACHED, []) for message in messages):
        for index, part in enumerate(items):
            if part.kind == kind and part.source is None:
                given = column.pop(0)
                items[index] = given if part.rate is None else replace(given, rate=part.rate)


def _put_at(marker: str, messages: Sequence[dict[str, Any]], items: list[Attachment]) -> None:
    remaining = iter(items)
    for message in messages:
        first, *others = message["content"].split(marker)
        for text in others:
            item = next(remaining)
            message.setdefault(ATTACHED, []).insert(len(STAND_IN.findall(first)), item)
            first += STAND_INS[item.kind] + text
        message["content"] = first
