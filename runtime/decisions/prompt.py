"""The published decision prompt, and its tokens. It is made of evidence, instructions and options, and of no label."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...functional import InputError, Media
from ..media import Item, Processor
from ..text import Tokenizer
from ..text.attachments import IMAGE, attach
from .questions import LETTERS, MAX_QUESTIONS, Option, Question

SYSTEM = "Apply the criterion to the evidence. Choose exactly one listed option. Answer with its letter only."
NO_THINKING = "<think>\n\n</think>\n\n"
MAX_TOKENS = 8192

_IMAGE_MARKER = "<image>"
_INDEXED_FROM = 8  # elements
_LONGEST_TOKEN = 256  # characters
_BARE_ID = re.compile(r"\(?([a-z]|[0-9]{1,3})[).]?|opt(ion)?[_ ]?[0-9]{1,3}", re.IGNORECASE | re.ASCII)


def user_message(question: Question) -> str:
    """If the case has images and no `<image>` markers, these go before the evidence, or in its place if it is empty."""
    state = question.case.state
    lines = "\n".join(f"{letter}) {body}" for letter, body in zip(LETTERS, _bodies(question), strict=False))
    asked = f"Question: {question.instructions}\nOptions:\n{lines}"
    message = f"Evidence:\n{evidence(state)}\n\n{asked}"
    if not question.case.images or _IMAGE_MARKER in message:
        return message
    markers = _IMAGE_MARKER * len(question.case.images)
    return f"Evidence:\n{markers}\n\n{asked}" if _is_empty(state) else markers + message


def _is_empty(state: Any) -> bool:
    return state in (None, {}, []) or (isinstance(state, str) and not state.strip())


def evidence(state: Any) -> str:
    if _is_empty(state):
        return "(none)"
    return state if isinstance(state, str) else json.dumps(_indexed(state), ensure_ascii=False)


def _indexed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _indexed(child) for key, child in value.items()}
    if not isinstance(value, list):
        return value
    items = [_indexed(item) for item in value]
    if len(items) < _INDEXED_FROM:
        return items
    return [{"_index": i, **(item if isinstance(item, dict) else {"value": item})} for i, item in enumerate(items)]


def _bodies(question: Question) -> list[str]:
    options = question.options
    if question.type == "choice" and all(option.description and _BARE_ID.fullmatch(option.id) for option in options):
        return [option.description for option in options]
    names = ("yes", "no") if question.type == "noul" else [option.id for option in options]
    return [_body(name, option) for name, option in zip(names, options, strict=True)]


def _body(name: str, option: Option) -> str:
    def plain(text: str) -> str:
        return re.sub(r"[\s_-]+", " ", text.lower()).strip()

    says_more = option.description and plain(option.description) != plain(name)
    return f"{name}: {option.description}" if says_more else name


def _chat(user: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": user}]


def render(tokenizer: Tokenizer, user: str) -> str:
    """The whole prompt around a user's message, as text."""
    return tokenizer.render(_chat(user), add_generation_prompt=True, enable_thinking=False)


def letter_ids(tokenizer: Tokenizer, needs_empty_thought: bool = False) -> list[int]:
    """The tokens of A to Z, once it is certain that a model can answer a prompt with each as one token."""
    user = "Evidence:\n(none)\n\nQuestion: Which?\nOptions:\nA) this\nB) that"
    text = render(tokenizer, user)
    if SYSTEM not in text or user not in text:
        raise InputError("the model's chat template drops the system or the user message. Use another template")
    if needs_empty_thought and not text.endswith(NO_THINKING):
        raise InputError(
            f"a published decision model's prompt ends in {NO_THINKING!r}, but its chat template writes "
            f"{text[-40:]!r}. Restore the template that came with it"
        )
    prompt = tokenizer.encode(text, add_special_tokens=False)
    ids: list[int] = []
    for letter in LETTERS:
        alone, answered = tokenizer.encode_many([letter, text + letter], add_special_tokens=False)
        if len(alone) != 1 or alone[0] in ids or answered != prompt + alone:
            raise InputError(
                f"the letter {letter!r} is not one token of its own after the prompt (alone it is {alone}), so its "
                "probability cannot be read. Use a model whose tokenizer keeps A to Z apart"
            )
        ids += alone
    return ids


class Prompt(NamedTuple):
    ids: np.ndarray
    images: Sequence[Item] = ()  # measured, but not yet decoded
    where: str = ""


def decoded(prompts: Sequence[Prompt], processor: Processor) -> list[list[Media]] | None:
    return processor.decode_each([(prompt.images, prompt.where, True) for prompt in prompts])


def encode(
    tokenizer: Tokenizer, questions: Iterable[Question], limit: int = MAX_TOKENS, processor: Processor = Processor()
) -> list[Prompt]:
    """Each question's prompt. A control token that is spelled in a record stays text."""
    measure = lru_cache(MAX_QUESTIONS)(processor.measure)  # a case's questions share its images

    def prompt_of(question: Question) -> Prompt:
        user, images = user_message(question), question.case.images
        cure = f"Nothing is cut: shorten the evidence, {'lower --max-pixels, ' if images else ''}or raise --seq-len"
        if len(user) > limit * _LONGEST_TOKEN:
            raise InputError(f"the prompt has {len(user):,} characters, far over {limit:,} tokens. {cure}")
        items = list(map(measure, images))
        if items:
            chat = _chat(user)
            attach(chat, {IMAGE: list(images)}, images[0].folder)
            rendered = tokenizer.template.for_prompt(chat, None, True, {"enable_thinking": False})
            ids = processor.encode(tokenizer, rendered, items).ids
        else:
            ids = tokenizer.encode_chat(_chat(user), add_generation_prompt=True, enable_thinking=False)
        if len(ids) > limit:
            raise InputError(f"the prompt has {len(ids):,} tokens, over the limit of {limit:,}. {cure}")
        return Prompt(np.asarray(ids, dtype=np.int32), items, question.case.where)

    prompts = []
    for question in questions:
        try:
            prompts.append(prompt_of(question))
        except InputError as error:
            raise InputError(f"{question.where}: {error}") from None
    return prompts
