"""A prompt with its settings, and what has been generated for it."""

import reprlib
import sys
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from ...functional.core.errors import InputError
from ..text import Tokenizer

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

    @property
    def text_tokens(self) -> list[int]:
        return self.tokens[:-1] if self.finish_reason == "stop" else self.tokens

    @property
    def text(self) -> str | None:
        """The new text without the stop token, or None if the model has no tokenizer."""
        return None if self.tokenizer is None else self.tokenizer.decode(self.text_tokens, after=self.prompt)

    @property
    def tokens_per_round(self) -> float:
        """From 1 to drafts + 1. The first token comes from the prefill, and does not count."""
        return (len(self.tokens) - 1) / self.rounds if self.rounds else 1.0

    def receive(self, tokens: list[int]) -> None:
        """Append `tokens`, up to the first that ends the request."""
        for token in tokens:
            self.tokens.append(token)
            if token in self.stop_tokens or len(self.tokens) == self.max_new_tokens:
                self.finish_reason = "stop" if token in self.stop_tokens else "length"
                return


def check_whole(name: str, value: Any, least: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {reprlib.repr(value)}")


def check_settings(max_new_tokens: Any, temperature: Any, top_k: Any, top_p: Any, seed: Any) -> None:
    check_whole("max_new_tokens", max_new_tokens, 1)
    check_whole("seed", seed, 0)
    if top_k is not None:
        check_whole("top_k", top_k, 1)
    if not isinstance(temperature, Real) or not 0 <= float(temperature) <= sys.float_info.max:
        raise InputError(f"temperature must be 0 (greedy) or a positive number, not {reprlib.repr(temperature)}")
    if not isinstance(top_p, Real) or not 0 < float(top_p) <= 1:
        raise InputError(f"top_p must be above 0 and at most 1, not {reprlib.repr(top_p)}")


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
