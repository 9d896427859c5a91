"""A Hugging Face folder's tokenizer and chat template, on the `tokenizers` library alone."""

import hashlib
import json
import logging
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from ...functional.core.errors import InputError
from .byte_level import byte_level_files
from .disguise import Markers
from .messages import normalize_messages, normalize_tools
from .template import ChatTemplate, Rendered, Span

logger = logging.getLogger("deltafold")

MAX_FILE_BYTES = 256 << 20
TEMPLATE = "chat_template.jinja"
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model", TEMPLATE, "chat_template.json", _TOOL_TEMPLATE),
)
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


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
        settings = {}
        for name in ("chat_template.json", "special_tokens_map.json", "tokenizer_config.json"):
            settings.update(_json_object(files.get(name, b"{}"), folder / name))
        try:
            self._named_tokens = _register_tokens(self._backend, settings)
            self._templates = _template_sources(files, settings)
        except (TypeError, KeyError, AttributeError, ValueError) as error:
            raise InputError(f"{folder / 'tokenizer_config.json'} has a malformed token or template: {error}") from None
        added = self._backend.get_added_tokens_decoder().items()
        self._control_ids = {token.content: number for number, token in added if token.special}
        self.controls = Markers(self._control_ids)
        self.eos_token = self._backend.token_to_id(self._named_tokens.get("eos_token", ""))
        ends = dict.fromkeys(token for token in (self.eos_token, *stop_tokens) if token is not None)
        self.stop_tokens: tuple[int, ...] = tuple(ends)  # the tokenizer's own end token first

    @classmethod
    def from_folder(cls, path: str | Path) -> "Tokenizer | None":
        """The folder's tokenizer, or None if it has no tokenizer.json."""
        folder = Path(path)
        files = {name: _read(folder / name) for name in _FILES if (folder / name).is_file()}
        if "tokenizer.json" not in files:
            if files.keys() & {"vocab.json", "tokenizer.model"}:
                logger.warning("%s has no tokenizer.json; saving its tokenizer with transformers writes one", folder)
            return None
        return cls(files, _configured_ends(folder), folder)

    @classmethod
    def byte_level(cls) -> "Tokenizer":
        """The presets' tokenizer: ids 0 to 255 are bytes, then come <|endoftext|> and the chat tokens."""
        return cls(byte_level_files(), stop_tokens=[256])

    def with_template(self, source: str) -> "Tokenizer":
        """The same tokenizer with another chat template, given as Jinja text."""
        files = {name: content for name, content in self._files.items() if name != _TOOL_TEMPLATE}
        changed = Tokenizer({**files, TEMPLATE: source.encode()}, self.stop_tokens)
        changed.given_template = source
        return changed

    def save(self, folder: str | Path) -> None:
        """Write the files that this was read from, unchanged, and the stop tokens if the folder does not name them."""
        for name, content in self._files.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        generation = Path(folder, "generation_config.json")
        if len(self.stop_tokens) > 1 and not generation.exists():
            generation.write_text(json.dumps({"eos_token_id": self.stop_tokens}, indent=2) + "\n")

    @cached_property
    def vocab_size(self) -> int:
        """One more than the largest id. A model's embedding may have more rows."""
        return max(self._backend.get_vocab().values(), default=-1) + 1

    @cached_property
    def fingerprint(self) -> str:
        """Changes with anything that changes the ids of a text or a chat."""
        settings = json.dumps([self._named_tokens, self._templates, sorted(self.stop_tokens)], sort_keys=True)
        return hashlib.sha256((self._backend.to_str() + settings).encode()).hexdigest()

    @cached_property
    def text_ends(self) -> tuple[list[int], list[int]]:
        """The ids that go before and after a plain text in training: the start token, if any, and the end token."""
        encoding = self._backend.encode("a")
        inner = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None] or [0]
        return encoding.ids[: inner[0]], encoding.ids[inner[-1] + 1 :] or list(self.stop_tokens[:1])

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
        ends = [token for token, number in self._control_ids.items() if number in self.stop_tokens]
        return ChatTemplate(self._templates, self._named_tokens, self.controls, ends)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Ids of `text`, control tokens included. `add_special_tokens` adds a start token if the model uses one."""
        return self.encode_many([text], add_special_tokens)[0]

    def encode_many(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        """`encode` for each text, on all cores."""
        encodings = _encoded(self._backend.encode_batch_fast, texts, add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        return self._backend.decode([int(token) for token in ids], skip_special_tokens)

    def stream(self, skip_special_tokens: bool = False) -> "TextStream":
        return TextStream(lambda ids: self.decode(ids, skip_special_tokens))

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
                ids, characters_of = encoding.ids, encoding.token_to_chars
            else:
                ids, offsets = self._encode_around(chat)
                characters_of = offsets.__getitem__
            results.append((ids, [_token_span(span, len(ids), characters_of) for span in chat.targets]))
        return results

    def _encode_around(self, chat: Rendered) -> tuple[list[int], list[Span]]:
        """Ids and offsets, with nothing but `chat.controls` read as control tokens."""
        ids: list[int] = []
        offsets: list[Span] = []
        position = 0
        for start, end in (*(chat.controls or ()), (len(chat.text), len(chat.text))):
            encoding = self._without_controls.encode(chat.text[position:start], add_special_tokens=False)
            ids += encoding.ids
            offsets += [(position + first, position + last) for first, last in encoding.offsets]
            if end > start:
                ids.append(self._control_ids[chat.text[start:end]])
                offsets.append((start, end))
            position = end
        return ids, offsets

    @cached_property
    def _without_controls(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        return backend

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self._files, self.stop_tokens), {"given_template": self.given_template}


class TextStream:
    """Decodes token by token. The pieces from `step`, then `flush`, join to the decoding of all the tokens."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        self._window: list[int] = []  # the last tokens shown, which give the next their spacing, then those held back
        self._shown = 0

    def step(self, token: int) -> str:
        """The new text; empty while a character's bytes are incomplete."""
        self._window.append(token)
        text = self._decode(self._window)
        return "" if text.endswith("\ufffd") else self._advance(text)

    def flush(self) -> str:
        """What is still held back. The library's own DecodeStream has no way to ask for it."""
        return self._advance(self._decode(self._window))

    def _advance(self, text: str) -> str:
        piece = text[len(self._decode(self._window[: self._shown])) :]
        if piece:
            self._window = self._window[self._shown :]
            self._shown = len(self._window)
        return piece


def with_template_in(folder: Path, tokenizer: Tokenizer) -> Tokenizer:
    """`tokenizer` with the template that `folder` holds, if that is another one."""
    if not (folder / TEMPLATE).is_file():
        return tokenizer
    try:
        source = _read(folder / TEMPLATE).decode("utf-8-sig")
    except UnicodeError:
        raise InputError(f"{folder / TEMPLATE} is not UTF-8 text. Save it as UTF-8") from None
    return tokenizer if source == tokenizer._templates.get("default") else tokenizer.with_template(source)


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


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for a tokenizer's file")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _json_object(content: bytes, path: Path) -> dict[str, Any]:
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object")
    return value


def _configured_ends(folder: Path) -> list[int]:
    ends = []
    for path in filter(Path.is_file, (folder / "generation_config.json", folder / "config.json")):
        config = _json_object(_read(path), path)
        for section in (config, config.get("text_config")):
            value = section.get("eos_token_id") if isinstance(section, dict) else None
            tokens = [] if value is None else value if isinstance(value, list) else [value]
            if not all(type(token) is int and 0 <= token < 1 << 31 for token in tokens):
                raise InputError(f"{path}: eos_token_id must be a token id or a list of them, not {value!r}")
            ends += tokens
    return ends


def _register_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> dict[str, str]:
    """Add the tokens that only tokenizer_config.json lists, as transformers does. Returns `eos_token` and its kin."""

    def content(entry: Any) -> str:
        return entry if isinstance(entry, str) else entry["content"]

    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for _, entry in sorted((settings.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0])):
        if entry["content"] not in known:
            flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
            backend.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])
            known.add(entry["content"])
    named = {
        name: content(entry)
        for name, entry in settings.items()
        if name.endswith("_token") and entry and isinstance(entry, str | dict)
    }
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    listed = [*named.values(), *map(content, extra.values() if isinstance(extra, dict) else extra)]
    backend.add_special_tokens([token for token in listed if token not in known])
    return named


def _template_sources(files: Mapping[str, bytes], settings: dict[str, Any]) -> dict[str, str]:
    if TEMPLATE in files:
        names = {"default": TEMPLATE, "tool_use": _TOOL_TEMPLATE}
        return {name: files[file].decode("utf-8-sig") for name, file in names.items() if file in files}
    source = settings.get("chat_template") or []
    if isinstance(source, str):
        return {"default": source}
    return {entry["name"]: "" + entry["template"] for entry in source if entry["name"] in ("default", "tool_use")}
