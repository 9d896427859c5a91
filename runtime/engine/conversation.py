"""Turns what a user asks into a prompt's ids, and holds a conversation with a model."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from ... import functional as F
from ...functional.core.dispatch import say_once
from ..checkpoint import Checkpoint
from ..checkpoint.loading import with_encoders
from ..data.prompts import ChatPrompt, EncodedPrompt, read_messages
from ..media import Processor
from ..text import Tokenizer
from ..text.messages import CONTENT, REASONING, Message
from ..text.omissions import holds
from ..text.reasoning import THINK_END, THINK_START, opens_reasoning
from ..text.tokenizer import template_mentions
from .engine import TOKENS_PER_REQUEST, Engine
from .request import Request
from .streaming import GrowingText

log = logging.getLogger("deltafold")


def user_message(text: str, files: Sequence[tuple[str, str]]) -> Message:
    """A message that begins with some files, each given by its kind of part and its path."""
    parts = [{"type": kind, kind: path} for kind, path in files]
    return read_messages([{"role": "user", CONTENT: [*parts, {"type": "text", "text": text}] if parts else text}])[0]


class Prompter:
    """Applies the chat template with `--system` and `--think`, and says so if the template ignores either."""

    def __init__(self, tokenizer: Tokenizer, processor: Processor, system: str | None, think: bool | None) -> None:
        self._tokenizer = tokenizer
        self._processor = processor
        self._system = [] if system is None else [{"role": "system", CONTENT: system}]
        self._variables = {} if think is None else {"enable_thinking": think}
        chat = [*self._system, {"role": "user", CONTENT: "?"}]
        if system and not holds(tokenizer.render(chat, None, True), system):
            log.warning("the chat template leaves out the system prompt")
        if think is not None:
            on, off = (tokenizer.render(chat, None, True, enable_thinking=mode) for mode in (True, False))
            if on == off:
                log.warning("--%sthink has no effect: the chat template has no enable_thinking", "" if think else "no-")

    def encode(self, prompt: ChatPrompt) -> EncodedPrompt:
        if self._system and prompt.messages[0]["role"] == "system":
            raise F.InputError("it has a system message already. Remove that, or leave out --system")
        if prompt.tools and not template_mentions(self._tokenizer, "tools"):
            say_once("The chat template leaves out the tools that a prompt has.")
        messages = [*self._system, *prompt.messages]
        variables = prompt.variables | self._variables
        return ChatPrompt(messages, prompt.tools, variables).encode(self._tokenizer, self._processor)


class Conversation:
    """A chat and its engine. Each answer is prompted with the whole chat, of which the engine has cached most."""

    def __init__(
        self, ckpt: Checkpoint, prompter: Prompter, max_new_tokens: int, drafts: int, run: F.Run, **settings: Any
    ) -> None:
        """`settings` are keywords of `Engine.submit`. Each further answer samples with the next `seed`."""
        self.messages: list[Message] = []
        self._ckpt = ckpt
        self._prompter = prompter
        self._max_new_tokens = max_new_tokens
        self._drafts = drafts
        self._run = run
        self._settings = {"seed": 0, **settings}
        self._engine: Engine | None = None
        self._cache_tokens = 0

    def answer(self, question: Message, write: Callable[[str], None]) -> Request:
        """Write the answer as it grows. If this fails or is interrupted, the conversation stays as it was."""
        asked = [*self.messages, question]
        prompt = self._prompter.encode(ChatPrompt(asked))
        ids, context = prompt.ids, self._ckpt.config.max_positions
        if missing := prompt.encoders - self._ckpt.params.keys():
            self._ckpt, self._engine = with_encoders(self._ckpt, {*self._ckpt.config.encoders, *missing}), None
        if len(ids) >= context:
            raise F.InputError(f"the conversation has {len(ids):,} tokens, and the model's context is {context:,}.")
        new_tokens = min(self._max_new_tokens, context - len(ids))
        engine = self._engine_for(len(ids) + new_tokens)
        request = engine.submit(prompt, new_tokens, **self._settings)
        self._settings["seed"] += 1
        text = GrowingText(request)
        try:
            while engine.busy:
                engine.step()
                write(text.new())
        finally:
            engine.cancel(request)
        if request.error is not None:
            raise request.error
        self.messages = [*asked, _as_message(request)]
        return request

    def _engine_for(self, tokens: int) -> Engine:
        if self._engine is None or tokens > self._cache_tokens:
            self._engine = None  # frees the old cache before the new one is made
            self._cache_tokens = min(max(2 * tokens, TOKENS_PER_REQUEST), self._ckpt.config.max_positions)
            self._engine = Engine(
                self._ckpt, drafts=self._drafts, max_batch=1, cache_tokens=self._cache_tokens, run=self._run
            )
        return self._engine


def _as_message(request: Request) -> Message:
    """The reasoning goes under its own key, since the prompt may have opened it, and templates may drop it later."""
    assert request.tokenizer is not None
    text = (request.text or "").strip()
    if not (text.startswith(THINK_START) or opens_reasoning(request.tokenizer, request.prompt)):
        return {"role": "assistant", CONTENT: text}
    thought, _, answer = text.removeprefix(THINK_START).partition(THINK_END)
    return {"role": "assistant", CONTENT: answer.strip(), REASONING: thought.strip()}
