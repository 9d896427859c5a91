"""A Hugging Face folder's tokenizer and chat template, on the `tokenizers` library alone."""

import hashlib
import json
import logging
import re
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import tokenizers

from ...functional.core.dispatch import say_once
from ...functional.core.errors import InputError
from . import tokenizer_files
from .byte_level import byte_level_files, drop_word_cache
from .disguise import PRIVATE_USE, Markers
from .messages import normalize_messages, normalize_tools
from .template import ChatTemplate, Rendered, Span
from .tokenizer_files import TEMPLATE, TOKEN_FLAGS, TOOL_TEMPLATE

logger = logging.getLogger("deltafold")


class Tokenizer:
    """Text to ids and back. Get one from `from_folder`, from `byte_level` or as a checkpoint's `tokenizer`."""

    def __init__(self, files: Mapping[str, bytes], stop_tokens: Iterable[int] = (), folder: Path = Path()) -> None:
        self._files = dict(files)
        self.given_template: str | None = None  # set by `with_template`, so that a saved adapter can keep it
        try:
            self._backend = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        except Exception as error:  # the library has no exception class of its own
            raise InputError(f"{folder / 'tokenizer.json'} is not a tokenizer ({error}). Download it again") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        if files["tokenizer.json"] in (byte_level_files(media)["tokenizer.json"] for media in (False, True)):
            drop_word_cache(self._backend)
        settings = tokenizer_files.merged_settings(files, folder)
        tokenizer_files.register_tokens(self._backend, settings, folder)
        self._named_tokens = tokenizer_files.named_tokens(settings, folder)
        self._templates = tokenizer_files.template_sources(files, settings, folder)
        self._added = self._backend.get_added_tokens_decoder()
        self.controls = Markers(token.content for token in self._added.values() if token.special)
        self.eos_token = self._backend.token_to_id(self._named_tokens.get("eos_token", ""))
        self._declared_stops = _distinct([self.eos_token, *stop_tokens])

    @classmethod
    def from_folder(cls, path: str | Path) -> "Tokenizer | None":
        """The folder's tokenizer, or None if it has no tokenizer.json."""
        folder = Path(path)
        files = tokenizer_files.read_files(folder)
        if "tokenizer.json" not in files:
            if files.keys() & {"vocab.json", "tokenizer.model"}:
                logger.warning("%s has no tokenizer.json; saving its tokenizer with transformers writes one", folder)
            return None
        chosen, inherited = tokenizer_files.configured_stop_tokens(folder)
        tokenizer = cls(files, chosen, folder)
        if own_class := tokenizer_files.own_class(tokenizer_files.merged_settings(files, folder)):
            say_once(
                f"{folder} names a tokenizer class of its own ({own_class!r}), which is not run: tokenizer.json is "
                "used as it is. Text that the class treats specially gets other ids than the model was trained on. "
                "In Intern-S2 that is SMILES, and protein and nucleic-acid sequences. For those, tokenise with that "
                "class and give 'input_ids'."
            )
        # config.json often keeps the default of its class, or the id from an earlier vocabulary.
        stale = [token for token in inherited if tokenizer.eos_token is not None and tokenizer._is_text(token)]
        if stale and not chosen:
            logger.warning(
                "%s: the eos_token_id %d of config.json is ordinary text (%r), so generation does not stop at it",
                *(folder, stale[0], tokenizer.decode(stale[:1])),
            )
        tokenizer._declared_stops = _distinct([*tokenizer._declared_stops, *(t for t in inherited if t not in stale)])
        return tokenizer

    def _is_text(self, token: int) -> bool:
        return token not in self._added and self._backend.id_to_token(token) is not None

    @classmethod
    def byte_level(cls, media: bool = False) -> "Tokenizer":
        """The presets' tokenizer: ids 0 to 255 are bytes, then come <|endoftext|> and the chat tokens.

        With `media` it also has the tokens that `tiny-multimodal` writes for images, video and time series.
        """
        return cls(byte_level_files(media), stop_tokens=[256])

    def with_template(self, source: str) -> "Tokenizer":
        """The same tokenizer with another chat template, given as Jinja text."""
        files = {name: content for name, content in self._files.items() if name != TOOL_TEMPLATE}
        changed = Tokenizer({**files, TEMPLATE: source.encode()}, self._declared_stops)
        changed.given_template = source
        return changed

    def save(self, folder: str | Path) -> None:
        """Write the files that this was read from. The folder then holds no other template, and every stop token."""
        for name, content in self._files.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        tokenizer_files.keep_one_template(Path(folder), self._templates)
        tokenizer_files.write_stop_tokens(Path(folder), self.stop_tokens)

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        """The tokenizer's own end token, those of the model's configs, and the template's end of turn."""
        with suppress(InputError):  # a template that is missing or broken is reported where one is needed
            return _distinct([*self._declared_stops, *map(self._backend.token_to_id, self.template.stop_tokens)])
        return self._declared_stops

    @cached_property
    def vocab_size(self) -> int:
        """One more than the largest id. A model's embedding may have more rows."""
        return max(self._backend.get_vocab().values(), default=-1) + 1

    def has_vocabulary_of(self, other: "Tokenizer") -> bool:
        """Whether every id stands for the same token in both."""
        return self._backend.get_vocab() == other._backend.get_vocab()

    @cached_property
    def fingerprint(self) -> str:
        """Changes with anything that changes the ids of a text or a chat."""
        settings = json.dumps([self._named_tokens, self._templates, sorted(self._declared_stops)], sort_keys=True)
        return hashlib.sha256((self._backend.to_str() + settings).encode()).hexdigest()

    @cached_property
    def text_ends(self) -> tuple[list[int], list[int]]:
        """The ids that go before and after a plain text in training: the start token, if any, and the end token."""
        encoding = self._backend.encode("a")
        inner = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None] or [0]
        return encoding.ids[: inner[0]], encoding.ids[inner[-1] + 1 :] or list(self._declared_stops[:1])

    @property
    def has_template(self) -> bool:
        return "default" in self._templates

    @cached_property
    def template(self) -> ChatTemplate:
        if not self.has_template:
            raise InputError(
                "this model has no chat template. Use plain text, or put a chat_template.jinja in its folder "
                "(train, eval and data also take --chat-template FILE)"
            )
        stops = [self._added[token].content for token in self._declared_stops if token in self._added]
        added = {token.content for token in self._added.values()}
        return ChatTemplate(self._templates, self._named_tokens, self.controls, stops, added)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Ids of `text`, control tokens included. `add_special_tokens` adds a start token if the model uses one."""
        return self.encode_many([text], add_special_tokens)[0]

    def encode_many(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        """`encode` for each text, on all cores."""
        encodings = _encoded(self._backend.encode_batch_fast, texts, add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False, *, after: Sequence[int] = ()) -> str:
        """The text of `ids`. If they continue the tokens `after`, it keeps a first space that a text's start loses."""
        tokens = [int(token) for token in ids]
        if min(tokens, default=0) < 0:
            raise InputError(f"{min(tokens)} is no token id. To decode labels, leave out those that are ignored.")
        if lead := self._lead(after, skip_special_tokens):
            before = self._backend.decode(lead, skip_special_tokens)
            whole = self._backend.decode(lead + tokens, skip_special_tokens)
            if whole.startswith(before):
                return whole[len(before) :]
        return self._backend.decode(tokens, skip_special_tokens)

    def stream(self, skip_special_tokens: bool = False, *, after: Sequence[int] = ()) -> "TextStream":
        """`decode`, token by token."""
        decode = partial(self.decode, skip_special_tokens=skip_special_tokens)
        return TextStream(decode, self._lead(after, skip_special_tokens))

    def _lead(self, tokens: Sequence[int], skip_special_tokens: bool) -> list[int]:
        """The fewest last tokens that spell whole characters."""
        for count in range(1, min(len(tokens), 8) + 1):
            lead = [int(token) for token in tokens[-count:]]
            if (text := self._backend.decode(lead, skip_special_tokens)) and "\ufffd" not in text:
                return lead
        return []

    def render(self, messages: Any, tools: Any = None, add_generation_prompt: bool = False, **variables: Any) -> str:
        """The chat as text. To get ids use `encode_chat`: text cannot tell true control tokens from spelled ones."""
        chat = normalize_messages(messages), normalize_tools(tools)
        return self.template.text(*chat, add_generation_prompt, **variables)

    def encode_chat(
        self, messages: Any, tools: Any = None, add_generation_prompt: bool = False, **variables: Any
    ) -> list[int]:
        """Ids of the rendered chat. A control token spelled inside a message stays text."""
        chat = normalize_messages(messages), normalize_tools(tools)
        return self.encode_rendered([self.template.for_prompt(*chat, add_generation_prompt, variables)])[0][0]

    def encode_rendered(self, chats: Sequence[Rendered]) -> list[tuple[list[int], list[Span]]]:
        """For each chat its ids, and its targets as ranges of tokens."""
        results = []
        encodings = _encoded(self._backend.encode_batch, [chat.text for chat in chats], False)
        for chat, encoding in zip(chats, encodings, strict=True):
            if chat.controls is None:
                ids = encoding.ids
                characters_of = encoding.token_to_chars
            else:
                ids, offsets = self._encode_around(chat)
                characters_of = offsets.__getitem__
            results.append((ids, [_token_span(span, len(ids), characters_of) for span in chat.targets]))
        return results

    def _encode_around(self, chat: Rendered) -> tuple[list[int], list[Span]]:
        """Ids and offsets, with nothing but `chat.controls` read as control tokens."""
        backend, aliases, true_ids = self._aliased
        pieces = []
        position = 0
        for start, end in chat.controls or ():
            pieces += [chat.text[position:start], aliases[chat.text[start:end]]]
            position = end
        encoding = backend.encode("".join([*pieces, chat.text[position:]]), add_special_tokens=False)
        return [true_ids.get(token, token) for token in encoding.ids], encoding.offsets

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[int | None, int]]:
        """A tokenizer that knows each control token only by an alias that no text can guess; the aliases; the true ids.

        With it a chat is still encoded in one piece, as it must be for tokenizers that mark the start of a string.
        """
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        controls = {number: token for number, token in self._added.items() if token.special}
        aliases = {}
        added = []
        for token in controls.values():
            aliases[token.content] = "".join(chr(secrets.choice(PRIVATE_USE)) for _ in token.content)
            flags = {flag: getattr(token, flag) for flag in TOKEN_FLAGS} | {"special": False}
            added.append(tokenizers.AddedToken(aliases[token.content], **flags))
        backend.add_tokens(added)
        return backend, aliases, {backend.token_to_id(aliases[t.content]): number for number, t in controls.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self._files, self._declared_stops), {"given_template": self.given_template}


class TextStream:
    """Decodes token by token. The pieces from `step`, then `flush`, join to the decoding of all the tokens."""

    def __init__(self, decode: Callable[[list[int]], str], lead: Sequence[int] = ()) -> None:
        self._decode = decode
        self._window = list(lead)  # the last tokens shown, which give the next their spacing, then those held back
        self._shown = len(lead)

    def step(self, *tokens: int) -> str:
        """The new text; empty while a character's bytes are incomplete."""
        self._window += tokens
        text = self._decode(self._window)
        return "" if text.endswith("\ufffd") else self._advance(text)

    def flush(self) -> str:
        """What is still held back. The library's own DecodeStream has no way to ask for it."""
        return self._advance(self._decode(self._window))

    def held_back(self) -> str:
        """What `flush` would give, without giving it up."""
        if self._shown == len(self._window):
            return ""
        return self._decode(self._window)[len(self._decode(self._window[: self._shown])) :]

    def _advance(self, text: str) -> str:
        piece = text[len(self._decode(self._window[: self._shown])) :]
        if piece:
            self._window = self._window[self._shown :]
            self._shown = len(self._window)
        return piece


def with_template_in(folder: Path, tokenizer: Tokenizer) -> Tokenizer:
    """`tokenizer` with the template that an adapter's `folder` holds, if that is another one.

    Its template for tools and its own `eos_token` are written into the one Jinja text, so that they travel with it.
    """
    files = tokenizer_files.read_files(folder)
    settings = tokenizer_files.merged_settings(files, folder)
    templates = tokenizer_files.template_sources(files, settings, folder) or tokenizer._templates
    if "default" not in templates:
        return tokenizer
    source = templates["default"]
    if "tool_use" in templates:
        with_tools, without = (templates[name].removesuffix("\n") for name in ("tool_use", "default"))
        source = f"{{% if tools %}}\n{with_tools}{{% else %}}\n{without}{{% endif %}}"
    eos = tokenizer_files.named_tokens(settings, folder).get("eos_token")
    if eos and eos != tokenizer._named_tokens.get("eos_token") and "eos_token" in source:
        return tokenizer.with_template(f"{{% set eos_token = {json.dumps(eos, ensure_ascii=False)} %}}\n{source}")
    return tokenizer if templates == tokenizer._templates else tokenizer.with_template(source)


def as_json(tokenizer: Tokenizer) -> str:
    """Its tokenizer.json, with the tokens that only its other files list."""
    return tokenizer._backend.to_str()


def template_mentions(tokenizer: Tokenizer, variable: str) -> bool:
    return any(re.search(rf"\b{re.escape(variable)}\b", source) for source in tokenizer._templates.values())


def _distinct(tokens: Iterable[int | None]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(token for token in tokens if token is not None))


def _token_span(span: Span, count: int, characters_of: Callable[[int], Span]) -> Span:
    """The tokens, of `count`, that overlap a range of characters."""
    first = bisect_right(range(count), span[0], key=lambda token: characters_of(token)[1])
    return first, bisect_left(range(count), span[1], first, key=lambda token: characters_of(token)[0])


def _encoded(encode: Callable[..., list[Any]], texts: Sequence[str], add_special_tokens: bool) -> list[Any]:
    for text in texts:
        check_unicode(text)
    return encode(list(texts), add_special_tokens=add_special_tokens)


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        lone = ascii(text[error.start])
        raise InputError(f"the text holds {lone}, half of a surrogate pair, which is no character. Remove it") from None
