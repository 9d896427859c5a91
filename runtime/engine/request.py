"""A prompt with its settings, and what has been generated for it."""

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...functional import InputError
from ...models.inference.prompt_media import PromptMedia
from ..data.prompts import ChatPrompt, EncodedPrompt, read_messages
from ..media import Processor
from ..settings import checked_number
from ..text import Tokenizer
from .stop_strings import StopStrings, before_stop

Prompt = Any  # a string, token ids, or a list of messages
Mask = Callable[[list[int]], Any]  # from the new tokens so far to those that may follow
MAX_TOP_LOGPROBS = 20


class Scores(NamedTuple):
    """For some tokens, each one's log-probability, and the likeliest tokens in its place with theirs."""

    tokens: list[int]
    logprobs: list[float]
    top_tokens: list[list[int]]
    top_logprobs: list[list[float]]

    def top(self, place: int, count: int) -> dict[int, float]:
        return dict(zip(self.top_tokens[place][:count], self.top_logprobs[place], strict=False))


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
    finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
    rounds: int = 0
    stop: tuple[str, ...] = field(default=(), repr=False)
    min_p: float = field(default=0.0, repr=False)
    presence_penalty: float = field(default=0.0, repr=False)
    frequency_penalty: float = field(default=0.0, repr=False)
    repetition_penalty: float = field(default=1.0, repr=False)
    mask: Mask | None = field(default=None, repr=False)
    adapter: str | None = field(default=None, repr=False)
    media: PromptMedia | None = field(default=None, repr=False)  # until the request ends
    top_count: int | None = field(default=None, repr=False)  # None if no log-probabilities are wanted
    prompt_top_count: int | None = field(default=None, repr=False)

    cached_tokens: int = field(default=0, repr=False)  # how much of the prompt was not computed again
    error: Exception | None = field(default=None, repr=False)
    logprobs: list[float] = field(default_factory=list, repr=False)  # of `tokens`
    top_logprobs: list[dict[int, float]] = field(default_factory=list, repr=False)
    prompt_logprobs: list[float | None] = field(default_factory=list, repr=False)  # the first token has none
    prompt_top_logprobs: list[dict[int, float] | None] = field(default_factory=list, repr=False)
    routes: Tensor | None = field(default=None, repr=False)  # the experts of each token that the model has read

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

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def needs_prompt_scores(self) -> bool:
        return self.prompt_top_count is not None and not self.tokens

    def receive(self, tokens: list[int], scores: Scores | None = None) -> None:
        """Append `tokens`, up to the first that ends the request."""
        for place, token in enumerate(tokens):
            self.tokens.append(token)
            if scores is not None and self.top_count is not None:
                self.logprobs.append(scores.logprobs[place])
                self.top_logprobs.append(scores.top(place, self.top_count))
            if token in self.stop_tokens or (self._watch is not None and self._watch.is_reached_by(token)):
                self.finish_reason = "stop"
                return
            if len(self.tokens) == self.max_new_tokens:
                self.finish_reason = "length"
                return

    def receive_prompt_scores(self, start: int, blocks: Sequence[Scores]) -> None:
        """Those of the tokens after the one at `start`."""
        if not start:  # also after a preemption
            self.prompt_logprobs, self.prompt_top_logprobs = [None], [None]
        for scores in blocks:
            self.prompt_logprobs += scores.logprobs
            self.prompt_top_logprobs += [scores.top(n, self.prompt_top_count or 0) for n in range(len(scores.tokens))]

    def allowed_after(self, drafts: list[int], producible: np.ndarray, vocabulary: int) -> Tensor:
        """What `mask` says of the token after `drafts`, as a bitmask. It must allow one of the bitmask `producible`."""
        assert self.mask is not None
        words, allowed = len(producible), self.mask(self.tokens + drafts)
        if allowed is None:
            return torch.full((words,), -1, dtype=torch.int32)
        allowed = np.asarray(allowed.cpu() if isinstance(allowed, Tensor) else allowed)
        if (allowed.dtype, allowed.shape) == (np.bool_, (vocabulary,)):
            allowed = as_bitmask(allowed)
        if (allowed.dtype, allowed.shape) != (np.int32, (words,)):
            raise InputError(
                f"a mask must give None, {vocabulary} booleans or {words} int32 words, "
                f"not {allowed.dtype} of the shape {allowed.shape}"
            )
        if not (allowed & producible).any():
            raise InputError("the mask allows no token that the model can generate")
        return torch.from_numpy(allowed.copy())


def as_bitmask(allowed: np.ndarray) -> np.ndarray:
    """Booleans [V] as int32 [ceil(V / 32)], in which token t is bit t % 32 of word t // 32."""
    return np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little").view(np.int32)


def check_settings(max_new_tokens: Any, temperature: Any, top_k: Any, top_p: Any, seed: Any) -> None:
    checked_number("max_new_tokens", max_new_tokens, int, least=1)
    checked_number("seed", seed, int, least=0)
    checked_number("temperature", temperature, float, least=0)
    checked_number("top_p", top_p, float, above=0, most=1)
    if top_k is not None:
        checked_number("top_k", top_k, int, least=1)


def check_adjustments(min_p: Any, presence: Any, frequency: Any, repetition: Any, **counts: Any) -> None:
    checked_number("min_p", min_p, float, least=0, most=1)
    checked_number("presence_penalty", presence, float, least=-1e6, most=1e6)
    checked_number("frequency_penalty", frequency, float, least=-1e6, most=1e6)
    checked_number("repetition_penalty", repetition, float, least=1e-6, most=1e6)
    for name, count in counts.items():
        if count is not None:
            checked_number(name, count, int, least=0, most=MAX_TOP_LOGPROBS)


def token_ids(values: Any, vocabulary: int, what: str) -> list[int]:
    """`values`, which may be an array or a tensor, as a list of ids that the model has."""
    ids = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(ids, Iterable) or isinstance(ids, str | bytes | Mapping):
        raise InputError(f"{what} must be a list of token ids, not {reprlib.repr(values)}")
    ids = list(ids)
    if ids and set(map(type, ids)) == {int} and 0 <= min(ids) <= max(ids) < vocabulary:
        return ids
    for token in ids:
        if not isinstance(token, Integral) or isinstance(token, bool) or not 0 <= int(token) < vocabulary:
            raise InputError(f"{what} holds {reprlib.repr(token)}, but the model's ids are 0 to {vocabulary - 1}")
    return [int(token) for token in ids]


def encode_prompt(prompt: Prompt, tokenizer: Tokenizer | None, processor: Processor, vocabulary: int) -> EncodedPrompt:
    """A string is taken as it is, and messages go through the chat template."""
    if isinstance(prompt, Set):
        raise InputError("the prompt is a set, which has no order. Give a list of token ids.")
    is_chat = isinstance(prompt, list | tuple) and any(issubclass(kind, Mapping) for kind in set(map(type, prompt)))
    if is_chat or (isinstance(prompt, str) and prompt):
        if tokenizer is None:
            raise InputError("this model has no tokenizer. Give the prompt as token ids, or add a tokenizer.json.")
        prompt = ChatPrompt(read_messages(prompt)).encode(tokenizer, processor) if is_chat else tokenizer.encode(prompt)
    ids, items = (prompt.ids, prompt.items) if isinstance(prompt, EncodedPrompt) else (prompt, ())
    ids = [] if isinstance(ids, str) else token_ids(ids, vocabulary, "the prompt")
    if not ids:
        raise InputError("the prompt is empty. Give it at least one token.")
    return EncodedPrompt(ids, items)
