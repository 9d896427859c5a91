"""Tokenises records into documents of at most a row's length, and keeps count of all that is lost on the way."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...functional.batches.batch import IGNORE
from ...functional.core.errors import InputError
from ..media import Item, Processor
from ..media.processor import Encoded
from ..text import Tokenizer
from ..text.attachments import STAND_IN, attachments
from ..text.marks import Report
from ..text.template import Rendered, Span, reveal
from ..text.tokenizer import check_unicode
from .records import PlainText, Record, place
from .shapes import Chat, ReadyIds, Shapes

_BATCH = 1 << 18  # characters tokenised in one call: work for many cores, in some tens of MB
_PASSAGE = 1 << 14  # characters of long text tokenised as one string
_LONGEST_PASSAGE = 1 << 20
_AROUND_CUT = 64  # characters on each side of a cut that are taken to decide its tokens
_WORD_END = re.compile(r"\w(?= \w)|\w(?=[^\w'])")
_MAX_EVENTS = 50

TRUNCATED = "truncated"
SKIPPED_BY_TRUNCATION = "skipped, as truncation leaves nothing to learn"
SKIPPED_INSIDE_MEDIA = "skipped, as truncation would fall inside an image, a video or a time series"
SKIPPED_AS_EMPTY = "skipped, as there is no answer or text to learn"
CONTROL_TOKENS = "with control tokens spelled in a message, which stay text"
EMPTY_PROMPT = "with an empty user message"
NO_TEMPLATE = "joined as prompt + completion, as the model has no chat template"
ENDLESS_TEXT = "that no stop token ends, as the model has none, so it will not learn to stop"


class RecordPlace(NamedTuple):
    number: int  # among all the records, from 0
    path: Path
    line: int


class Document(NamedTuple):
    tokens: np.ndarray
    labels: np.ndarray | None  # None: the tokens themselves
    source: RecordPlace
    media: Sequence[Item] = ()


@dataclass(frozen=True)
class _Passage:
    """Part of a plain text."""

    text: str  # with the end of the passage before it in front, so that it does not start a string
    repeated: int  # the tokens of that end
    is_last: bool


@dataclass(frozen=True)
class _Pair:
    """A prompt and its completion, which get a text's start and end tokens."""

    joined: Rendered


@dataclass(frozen=True)
class _WithMedia:
    encoded: Encoded
    media: Sequence[Item]


_Item = _Passage | Rendered | _Pair | _WithMedia | ReadyIds


class Encoder:
    def __init__(
        self, tokenizer: Tokenizer | None, shapes: Shapes, length: int, vocab_size: int | None, processor: Processor
    ) -> None:
        self._processor = processor
        self._optional_tokenizer = tokenizer
        self._shapes = shapes
        self._length = length
        # Tokenising takes some 200 bytes a token, so what is far beyond the end of a row is left out.
        self._longest_text = max(1 << 20, 16 * length)
        self._vocab_size = vocab_size or (tokenizer.vocab_size if tokenizer else 1 << 31)
        self._text: np.ndarray | None = None  # the tokens of the current plain text that fill no row yet
        self._text_has_rows = False
        self._text_ends = tokenizer.text_ends if tokenizer else ([], [])
        # What happened: to how many records, and the first of them.
        self.events: dict[str, tuple[int, RecordPlace]] = {}

    def documents(self, records: Iterable[Record]) -> Iterator[Document]:
        waiting: list[tuple[_Item, RecordPlace]] = []
        size = 0
        for number, record in enumerate(records):
            source = RecordPlace(number, record.path, record.line)
            for item, cost in self._items(record, source):
                waiting.append((item, source))
                if (size := size + cost + 64) > _BATCH:
                    yield from self._encode(waiting)
                    waiting = []
                    size = 0
        yield from self._encode(waiting)

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._optional_tokenizer is None:
            raise InputError("this is text, and the model has no tokenizer.json. Add one, or give 'input_ids' records")
        return self._optional_tokenizer

    def _note(self, event: str, source: RecordPlace) -> None:
        count, first = self.events.get(event, (0, source))
        self.events[event] = count + 1, min(first, source)

    def _items(self, record: Record, source: RecordPlace) -> Iterator[tuple[_Item, int]]:
        """What is to be tokenised for one record, with its size."""
        findings: set[str] = set()

        def report(event: str) -> None:
            if event not in findings:
                findings.add(event)
                is_room = event in self.events or len(self.events) < _MAX_EVENTS  # each unknown key is an event
                self._note(event if is_room else "with further keys or marks that are not understood", source)

        try:
            example = self._shapes.example(record.value, report, record.path.parent)
            if isinstance(example, ReadyIds):
                self._check_ids(example)
                yield example, len(example.tokens)
                return
            tokenizer = self._tokenizer
            if isinstance(example, Chat):
                if attachments(example.messages):
                    yield from self._with_media(example, source, report)
                elif rendered := self._render(tokenizer, example, source):
                    yield rendered if tokenizer.has_template else _Pair(rendered), len(rendered.text)
                return
            if not isinstance(record.value, PlainText):  # JSON can spell what no text file can hold
                check_unicode("".join(example.blocks))
        except InputError as error:
            raise InputError(f"{record.where}: {error}") from None
        except RecursionError:
            raise InputError(f"{record.where}: the JSON inside one of its strings is nested too deeply") from None
        for passage in _passages(example.blocks, tokenizer):
            yield passage, len(passage.text)

    def _with_media(self, chat: Chat, source: RecordPlace, report: Report) -> Iterator[tuple[_WithMedia, int]]:
        media = [self._processor.measure(attachment, report) for attachment in attachments(chat.messages)]
        if rendered := self._render(self._tokenizer, replace(chat, is_pair=False), source):
            if len(rendered.text) == self._longest_text:
                media = media[: len(STAND_IN.findall(rendered.text))]
            encoded = self._processor.encode(self._tokenizer, rendered, media)
            embedded = sum(len(stored) for item in media for stored in item.sources if isinstance(stored, bytes))
            yield _WithMedia(encoded, media), len(encoded.ids) + embedded

    def _render(self, tokenizer: Tokenizer, chat: Chat, source: RecordPlace) -> Rendered | None:
        answers = (message for message in chat.messages if message["role"] == "assistant")
        if not any(a.get("tool_calls") or a.get("reasoning_content") or a["content"].strip() for a in answers):
            self._note(SKIPPED_AS_EMPTY, source)
            return None
        if any(message["role"] == "user" and not message["content"].strip() for message in chat.messages):
            self._note(EMPTY_PROMPT, source)
        if chat.is_pair and not tokenizer.has_template:
            self._note(NO_TEMPLATE, source)
            rendered = self._join_pair(tokenizer, chat)
        else:
            rendered = tokenizer.template.for_training(chat.messages, chat.answers, chat.tools, chat.variables)
        check_unicode(STAND_IN.sub("", rendered.text) if attachments(chat.messages) else rendered.text)
        if rendered.controls is not None:
            self._note(CONTROL_TOKENS, source)
        for event in rendered.findings:
            self._note(event, source)
        if len(rendered.text) > (limit := self._longest_text):
            controls = rendered.controls and tuple(span for span in rendered.controls if span[1] <= limit)
            rendered = replace(rendered, text=rendered.text[:limit], controls=controls)
        return rendered

    def _join_pair(self, tokenizer: Tokenizer, chat: Chat) -> Rendered:
        prompt, completion = (turn["content"] for turn in chat.messages)
        between = "" if not prompt or prompt[-1].isspace() or completion[0].isspace() else "\n"
        text, originals = tokenizer.controls.disguise(prompt + between + completion)
        findings = () if self._text_ends[1] else (ENDLESS_TEXT,)
        joined = Rendered(text, ((len(prompt + between), len(text)),), None, findings)
        return reveal(joined, originals, tokenizer.controls)

    def _check_ids(self, ids: ReadyIds) -> None:
        targets = [label for label in ids.labels or () if label != IGNORE]
        for name, values in (("input_ids", ids.tokens), ("labels", targets)):
            for value in (min(values, default=0), max(values, default=0)):
                if not 0 <= value < self._vocab_size:
                    raise InputError(
                        f"its {name} hold {value}, outside the model's vocabulary of 0 to {self._vocab_size - 1}. "
                        "Tokenise the data with this model's tokenizer"
                    )
        if ids.labels and len(set(targets)) > 3:
            pairs = zip(ids.labels, ids.tokens[1:], strict=False)
            if all(label in (IGNORE, following) for label, following in pairs):
                raise InputError("its labels are shifted by one. Line them up with input_ids: the loss does the shift")

    def _encode(self, items: list[tuple[_Item, RecordPlace]]) -> Iterator[Document]:
        texts = [item.text for item, _ in items if isinstance(item, _Passage)]
        chats = [i.joined if isinstance(i, _Pair) else i for i, _ in items if isinstance(i, Rendered | _Pair)]
        text_ids = iter(self._tokenizer.encode_many(texts, add_special_tokens=False) if texts else ())
        chat_ids = iter(self._tokenizer.encode_rendered(chats) if chats else ())
        for item, source in items:
            if isinstance(item, _Passage):
                yield from self._cut(item, next(text_ids)[item.repeated :], source)
            elif isinstance(item, _WithMedia):
                yield from self._truncate_around_media(item, source)
            elif not isinstance(item, ReadyIds):
                ids, spans = next(chat_ids)
                if isinstance(item, _Pair):
                    before, after = self._text_ends
                    ids = before + ids + after
                    spans = [(len(before) + spans[0][0], len(ids))]
                yield from self._truncate(*self._labelled(ids, spans, source), source)
            elif item.labels is None:
                yield from self._rows(np.array(item.tokens, np.int32), source, is_last=True)
            else:
                yield from self._truncate(np.array(item.tokens, np.int32), np.array(item.labels, np.int32), source)

    def _labelled(self, ids: list[int], targets: Iterable[Span], source: RecordPlace) -> tuple[np.ndarray, np.ndarray]:
        tokens = self._checked(ids, source)
        labels = np.full_like(tokens, IGNORE)
        for start, end in targets:
            labels[start:end] = tokens[start:end]
        return tokens, labels

    def _truncate_around_media(self, chat: _WithMedia, source: RecordPlace) -> Iterator[Document]:
        places = chat.encoded.places
        if any(start < self._length < end for start, end in places):
            self._note(SKIPPED_INSIDE_MEDIA, source)
            return
        kept = [item for item, (_, end) in zip(chat.media, places, strict=True) if end <= self._length]
        for document in self._truncate(*self._labelled(chat.encoded.ids, chat.encoded.targets, source), source):
            yield document._replace(media=kept)

    def _checked(self, ids: list[int], source: RecordPlace) -> np.ndarray:
        tokens = np.array(ids, np.int32)
        if ids and tokens.max() >= self._vocab_size:
            raise InputError(
                f"{place(source.path, source.line)}: the tokenizer gives the id {tokens.max()}, outside the model's "
                f"vocabulary of 0 to {self._vocab_size - 1}. The tokenizer and the model do not belong together"
            )
        return tokens

    def _truncate(self, tokens: np.ndarray, labels: np.ndarray, source: RecordPlace) -> Iterator[Document]:
        if is_long := len(tokens) > self._length:
            self._note(TRUNCATED, source)
        if (labels[1 : self._length] != IGNORE).any():  # nothing predicts a document's first token
            yield Document(tokens[: self._length], labels[: self._length], source)
        else:
            self._note(SKIPPED_BY_TRUNCATION if is_long else SKIPPED_AS_EMPTY, source)

    def _cut(self, passage: _Passage, ids: list[int], source: RecordPlace) -> Iterator[Document]:
        start, end = self._text_ends
        if self._text is None and passage.is_last and not passage.text.strip():
            ids = []
        else:  # a text that was formatted beforehand may have them already
            if self._text is None and ids[: len(start)] != start:
                ids = start + ids
            if passage.is_last and ids[-len(end) :] != end:
                ids = ids + end
        yield from self._rows(self._checked(ids, source), source, passage.is_last)

    def _rows(self, tokens: np.ndarray, source: RecordPlace, is_last: bool) -> Iterator[Document]:
        """Full rows of a text in which every token is learned; what is left waits for the text's next passage."""
        if self._text is not None:
            tokens = np.concatenate([self._text, tokens])
        while len(tokens) >= (2 if is_last else self._length):  # a lone last token could not be predicted
            yield Document(tokens[: self._length], None, source)
            tokens = tokens[self._length :]
            self._text_has_rows = True
        self._text = tokens
        if is_last:
            if not self._text_has_rows:
                self._note(SKIPPED_AS_EMPTY, source)
            self._text = None
            self._text_has_rows = False


def _passages(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[_Passage]:
    """The text, cut where the tokenizer shows that this changes no token."""
    text = ""
    repeated = 0
    tried = _PASSAGE  # where to look for the next cut
    for block in blocks:
        text += block
        start = 0
        while len(text) - tried > 3 * _AROUND_CUT:
            word = _WORD_END.search(text, tried, tried + 2 * _AROUND_CUT)
            cut = word.end() if word else tried
            lead = max(start, cut - _AROUND_CUT)
            left, both = (tokenizer.encode(text[lead:end], False) for end in (cut, cut + _AROUND_CUT))
            # Inside a word, what lies further away may matter too, so a cut there is a late resort.
            is_safe = both[: len(left)] == left and (word is not None or cut - start > 4 * _PASSAGE)
            if is_safe or cut - start > _LONGEST_PASSAGE:
                yield _Passage(text[start:cut], repeated, is_last=False)
                start = lead if is_safe else cut  # a token across the cut would otherwise lose its second half
                repeated = len(left) if is_safe else 0
                tried = cut + _PASSAGE
            else:
                tried = cut + _PASSAGE // 16
        text = text[start:]
        tried -= start
    yield _Passage(text, repeated, is_last=True)
