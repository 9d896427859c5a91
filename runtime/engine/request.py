"""A prompt with its settings, and what has been generated for it."""

import reprlib
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from ...functional.core.errors import InputError
from ..settings import checked_number
from ..text import Tokenizer
from .stop_strings import StopStrings, before_stop

Prompt = Any  # a string, token ids, or a list of messages


@dataclass(eq=False)
class Request:
    """`tokens` grows as the engine steps, and includes the stop token. `finish_reason` is None until the end."""

    prompt: list[int] = field(repr=False)
    max_new_tokens: int = field(repr=False)
    stop_tokens: frozenset[int] = field(default=frozenset(), repr=False)
    temperature: float = field(default=0.0, repr=False)
    top_k: int | None = field(default=None, repr=False)
    top_p: float = field(default=1.0, repr=False)
    seed: int = field(default=0, repr=False)
    tokenizer: Tokenizer | None = field(default=None, repr=False)
    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None  # "stop", "length" or "cancelled"
    rounds: int = 0
    stop: tuple[str, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        self._watch = None
        if self.stop and self.tokenizer is not None:
            self._watch = StopStrings(self.stop, self.tokenizer.stream(after=self.prompt))

    @property
    def text_tokens(self) -> list[int]:
        return self.tokens[:-1] if self.tokens and self.tokens[-1] in self.stop_tokens else self.tokens

    @property
    def text(self) -> str | None:
        """The new text up to the stop token or string, or None if the model has no tokenizer.

        While the request runs, an ending that may still become a stop string is left out.
        """
        if self.tokenizer is None:
            return None
        text = self.tokenizer.decode(self.text_tokens, after=self.prompt)
        return before_stop(text, self.stop, is_complete=self.finish_reason is not None)

    @property
    def tokens_per_round(self) -> float:
        """From 1 to drafts + 1. The first token comes from the prefill, and does not count."""
        return (len(self.tokens) - 1) / self.rounds if self.rounds else 1.0

    def receive(self, tokens: list[int]) -> None:
        """Append `tokens`, up to the first that ends the request."""
        for token in tokens:
            self.tokens.append(token)
            if token in self.stop_tokens or (self._watch is not None and self._watch.is_reached_by(token)):
                self.finish_reason = "stop"
                return
            if len(self.tokens) == self.max_new_tokens:
                self.finish_reason = "length"
                return


def check_settings(max_new_tokens: Any, temperature: Any, top_k: Any, top_p: Any, seed: Any) -> None:
    checked_number("max_new_tokens", max_new_tokens, int, least=1)
    checked_number("seed", seed, int, least=0)
    checked_number("temperature", temperature, float, least=0)
    checked_number("top_p", top_p, float, above=0, most=1)
    if top_k is not None:
        checked_number("top_k", top_k, int, least=1)


def token_ids(values: Any, vocabulary: int, what: str) -> list[int]:
    """`values`, which may be an array or a tensor, as a list of ids that the model has."""
    ids = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(ids, Iterable) or isinstance(ids, str | bytes | Mapping):
        raise InputError(f"{what} must be a list of token ids, not {reprlib.repr(values)}")
    ids = list(ids)
    for token in ids:
        if not isinstance(token, Integral) or isinstance(token, bool) or not 0 <= int(token) < vocabulary:
            raise InputError(f"{what} holds {reprlib.repr(token)}, but the model's ids are 0 to {vocabulary - 1}")
    return [int(token) for token in ids]


def encode_prompt(prompt: Prompt, tokenizer: Tokenizer | None, vocabulary: int) -> list[int]:
    """A string is taken as it is, and messages go through the chat template."""
    if isinstance(prompt, Set):
        raise InputError("the prompt is a set, which has no order. Give a list of token ids.")
    is_chat = isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt)
    if is_chat or (isinstance(prompt, str) and prompt):
        if tokenizer is None:
            raise InputError("this model has no tokenizer. Give the prompt as token ids, or add a tokenizer.json.")
        prompt = tokenizer.encode_chat(prompt, add_generation_prompt=True) if is_chat else tokenizer.encode(prompt)
    ids = [] if isinstance(prompt, str) else token_ids(prompt, vocabulary, "the prompt")
    if not ids:
        raise InputError("the prompt is empty. Give it at least one token.")
    return ids
