"""From tokens to OpenAI's objects, whole or as the events of a stream."""

import json
import secrets
import time
from functools import partial
from typing import Any

from ..engine.request import Request
from ..engine.stop_strings import before_stop
from .engine_loop import Ticket
from .grammar import Grammars
from .jobs import Generation
from .parsing import CONTENT, REASONING, OutputParser, Piece
from .protocol import Body
from .tools import Call

LEAST_LOGPROB = -9999.0  # JSON has no infinity
DONE = "data: [DONE]\n\n"

dumps = json.JSONEncoder(separators=(",", ":")).encode


def event(value: Any) -> str:
    return f"data: {dumps(value)}\n\n"


class Choice:
    """One ticket's answer. `read` gives what is new since it was last called, as a choice of a stream's chunk."""

    def __init__(self, job: Generation, index: int, grammars: Grammars) -> None:
        self.index = index
        self.ticket: Ticket = job.tickets[index]
        self._options = job.options
        self._tokenizer = job.model.tokenizer
        self._grammars = grammars
        keywords = self.ticket.keywords
        self.token_count = 0
        self._stop_tokens = keywords["stop_tokens"]
        self._text = self._tokenizer.stream(after=keywords["prompt"])
        self._pending = ""  # what may still become a stop string
        self._parser = OutputParser(job.is_thinking, job.tools, job.has_format)
        self._think_end = self.ticket.constraint and self.ticket.constraint.think_end
        self._parser.reads_tags = self._think_end is None
        self._calls = 0
        self._is_first = True
        # For `text_offset`, which counts token by token, from the start of the prompt if that is echoed.
        self._spelling = self._tokenizer.stream(after=() if job.options.echo else keywords["prompt"])
        self._offset = 0

    def read(self, count: int, finish_reason: str | None) -> Body | None:
        request, start = self.ticket.request, self.token_count
        assert request is not None
        if self._options.max_tokens == 0:  # only the prompt is wanted, but the engine always makes a token
            count, finish_reason = 0, "length"
        tokens, self.token_count = request.tokens[start:count], count
        is_first, self._is_first = self._is_first, False
        choice: Body = {"index": self.index}
        if self._options.is_chat:
            choice["delta"] = news = self._delta(self._pieces(tokens, finish_reason), is_first)
            finish_reason = "tool_calls" if finish_reason == "stop" and self._calls else finish_reason
        else:
            echo = self._tokenizer.decode(request.prompt) if is_first and self._options.echo else ""
            choice["text"] = news = echo + self._new_text(tokens, finish_reason)  # type: ignore[assignment]
        choice["logprobs"] = None if self._options.logprobs is None else self._logprobs(request, start, count, is_first)
        choice["finish_reason"] = finish_reason
        return choice if news or finish_reason or choice["logprobs"] else None

    def _new_text(self, tokens: list[int], finish_reason: str | None) -> str:
        """All of a report's tokens are decoded at once, which costs about as much as one does."""
        is_last = finish_reason is not None
        if is_last and tokens and tokens[-1] in self._stop_tokens:
            tokens = tokens[:-1]
        text = self._pending + self._text.step(*tokens) + (self._text.flush() if is_last else "")
        piece = before_stop(text, self._options.stop, is_last)
        self._pending = text[len(piece) :]
        return piece

    def _pieces(self, tokens: list[int], finish_reason: str | None) -> list[Piece]:
        pieces = []
        if not self._parser.reads_tags and self._think_end in tokens:
            cut = tokens.index(self._think_end)
            pieces, tokens = self._parser.feed(self._new_text(tokens[:cut], None)), tokens[cut:]
            self._parser.reads_tags = True
        return pieces + self._parser.feed(self._new_text(tokens, finish_reason), finish_reason is not None)

    def _delta(self, pieces: list[Piece], is_first: bool) -> Body:
        delta: Body = {"role": "assistant"} if is_first else {}
        for kind, value in pieces:
            if isinstance(value, Call):
                call = {"index": self._calls, "id": f"call_{secrets.token_hex(12)}", "type": "function"}
                delta.setdefault("tool_calls", []).append(call | {"function": value._asdict()})
                self._calls += 1
            else:
                delta[kind] = delta.get(kind, "") + value
        if REASONING in delta:
            # Clients of vLLM read one name, and those of SGLang the other.
            delta["reasoning_content"] = delta[REASONING]
        return delta

    def _logprobs(self, request: Request, start: int, end: int, is_first: bool) -> Body:
        columns: list[list[Any]] = [request.tokens, request.logprobs, request.top_logprobs]
        rows: list[Any] = list(zip(*(column[start:end] for column in columns), strict=True))
        if self._options.is_chat:
            entry = self._entry
            return {CONTENT: [entry(t, p) | {"top_logprobs": [entry(*o) for o in top.items()]} for t, p, top in rows]}
        if is_first and self._options.echo:
            rows[:0] = zip(request.prompt, request.prompt_logprobs, request.prompt_top_logprobs, strict=True)
        result: Body = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, top in rows:
            result["tokens"].append(self._name(token))
            result["token_logprobs"].append(logprob and max(logprob, LEAST_LOGPROB))
            result["top_logprobs"].append(None if top is None else self._by_name({**top, token: logprob}))
            result["text_offset"].append(self._offset)
            self._offset += len(self._spelling.step(token))
        return result

    def _name(self, token: int) -> str:
        return self._grammars.bytes_of(token).decode(errors="replace")

    def _entry(self, token: int, logprob: float) -> Body:
        spelled = self._grammars.bytes_of(token)
        return {"token": spelled.decode(errors="replace"), "logprob": max(logprob, LEAST_LOGPROB), "bytes": [*spelled]}

    def _by_name(self, logprobs: dict[int, float]) -> dict[str, float]:
        """Of tokens that decode alike, the likeliest keeps the name."""
        named: dict[str, float] = {}
        for token, logprob in sorted(logprobs.items(), key=lambda pair: -pair[1]):
            named.setdefault(self._name(token), max(logprob, LEAST_LOGPROB))
        return named


class Answer:
    """A request's response.

    `progress` is the latest token count and finish reason of each choice that has advanced.
    """

    def __init__(self, job: Generation, grammars: Grammars) -> None:
        self._job = job
        self._choices = list(map(partial(Choice, job, grammars=grammars), range(len(job.tickets))))
        is_chat, is_stream = job.options.is_chat, job.options.stream
        self.head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": ("chat.completion.chunk" if is_stream else "chat.completion") if is_chat else "text_completion",
            "created": int(time.time()),
            "model": job.model.name,
        }
        usage = {"usage": None} if job.options.include_usage else {}
        # Every chunk starts alike, so that part is serialised once.
        self._opening = f'data: {dumps(self.head | usage)[:-1]},"choices":['

    def events(self, progress: dict[int, tuple[int, str | None]]) -> str:
        news = (self._choices[index].read(*state) for index, state in progress.items())
        return "".join([f"{self._opening}{dumps(choice)}]}}\n\n" for choice in news if choice is not None])

    def last_events(self) -> str:
        usage = event(self.head | {"choices": [], "usage": self._usage()}) if self._job.options.include_usage else ""
        return usage + DONE

    def whole(self, progress: dict[int, tuple[int, str | None]]) -> Body:
        choices: list[Any] = [choice.read(*progress[choice.index]) for choice in self._choices]
        for choice in choices if self._job.options.is_chat else ():
            message = choice.pop("delta")
            for call in message.get("tool_calls", ()):
                del call["index"]
            has_reasoned = self._job.is_thinking or REASONING in message
            is_unanswered = "tool_calls" in message or (has_reasoned and choice["finish_reason"] == "length")
            choice["message"] = {CONTENT: None if is_unanswered else "", **message}
        return self.head | {"choices": choices, "usage": self._usage()}

    def _usage(self) -> Body:
        prompt, new = self._job.prompt_tokens, sum(choice.token_count for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": cached_tokens(self._job)},
        }


def cached_tokens(job: Generation) -> int:
    """A prompt counts once, however many samples share it."""
    return sum(ticket.request.cached_tokens for ticket in job.tickets[:: job.options.n] if ticket.request is not None)
