"""A checkpoint's chat template: renders a whole chat once, and finds the assistant's turns in the result.

Rendering turn by turn goes wrong, since templates look at the whole chat (Qwen's drop the reasoning of earlier turns).
So a probe chat shows what the template writes around an answer, and those strings are then looked for in the real text,
in which messages cannot spell them.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from ...functional.core.errors import InputError
from .disguise import Markers
from .messages import Message
from .sandbox import compile_template

Span = tuple[int, int]


@dataclass(frozen=True)
class Rendered:
    """Text to encode. Spans are ranges of characters."""

    text: str
    targets: tuple[Span, ...] = ()  # what the model should learn to write
    controls: tuple[Span, ...] | None = None  # the true control tokens, if the text also spells false ones
    dropped: tuple[str, ...] = ()  # the kinds of thing in the chat that the template left out


@dataclass(frozen=True)
class _Frame:
    """What a template writes around an answer."""

    opening: str  # "<|im_start|>assistant\n"
    prefills: tuple[str, ...]  # what generation prompts add to it, longest first: "<think>\n"
    ends: re.Pattern[str]  # "<|im_end|>", or any other token that ends a turn
    markers: Markers


class ChatTemplate:
    def __init__(
        self, sources: Mapping[str, str], named_tokens: Mapping[str, str], controls: Markers, ends: Iterable[str]
    ) -> None:
        """`sources` has "default" and perhaps "tool_use"; `named_tokens` has `eos_token` and the like."""
        self._renderers = {name: compile_template(source) for name, source in sources.items()}
        self._named_tokens = named_tokens
        self._controls = controls
        self._ends = tuple(ends)

    def text(self, messages: list[Message], tools: Any = None, prompt: bool = False, /, **variables: Any) -> str:
        render = self._renderers["tool_use" if tools and "tool_use" in self._renderers else "default"]
        chat = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        return render({**self._named_tokens, "documents": None, **variables, **chat})

    def for_prompt(self, messages: list[Message], tools: Any, prompt: bool, variables: dict[str, Any]) -> Rendered:
        (messages, tools, variables), originals = self._controls.disguise((messages, tools, variables))
        return reveal(Rendered(self.text(messages, tools, prompt, **variables)), originals, self._controls)

    def for_training(self, messages: list[Message], tools: Any, variables: dict[str, Any]) -> Rendered:
        """The chat with its assistant turns as targets, less those that are marked as context only."""
        (messages, tools, variables), originals = self._frame.markers.disguise((messages, tools, variables))
        text = self.text(messages, tools, **variables)
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        spans = self._scan(text)
        if len(spans) != len(turns):
            spans = [self._locate(text, messages[:index], tools, variables) for index in turns]
        targets = []
        for index, (start, end) in zip(turns, spans, strict=True):
            if "tool_calls" in messages[index]:
                _check_calls(messages[index], self._frame.ends.sub("", text[start:end]), index)
            if _is_learned(messages[index], index):
                targets.append((start, end))
        return reveal(
            Rendered(text, tuple(targets), dropped=_dropped(messages, tools, text)), originals, self._controls
        )

    def _scan(self, text: str) -> list[Span]:
        spans: list[Span] = []
        opening, position = self._frame.opening, 0
        while opening and (found := text.find(opening, position)) >= 0:
            if (span := self._turn_from(text, found + len(opening))) is None:
                break
            spans.append(span)
            position = span[1]
        return spans

    def _turn_from(self, text: str, start: int) -> Span | None:
        # What a generation prompt supplies is never the model's to write.
        start += next((len(prefill) for prefill in self._frame.prefills if text.startswith(prefill, start)), 0)
        end = self._frame.ends.search(text, start)
        return (start, end.end()) if end else None

    def _locate(self, text: str, earlier: list[Message], tools: Any, variables: dict[str, Any]) -> Span:
        """For templates that open some answers differently, as after a tool's result: go by the prompt's length."""
        prompt = self.text(earlier, tools, True, **variables)
        if text.startswith(prompt) and (span := self._turn_from(text, len(prompt))):
            return span
        raise InputError(
            f"cannot tell where the chat template puts message {len(earlier) + 1}, so cannot tell what to learn. "
            "Give this record as 'input_ids' with 'labels', or use another template"
        )

    @cached_property
    def _frame(self) -> _Frame:
        texts = ("Probe question", "Probe answer", "Probe follow-up", "Probe ending")
        chat = [{"role": role, "content": text} for role, text in zip(("user", "assistant") * 2, texts, strict=True)]
        match = re.search("{}(.*?){}(.*?){}.*?{}(.*)".format(*texts), self.text(chat), re.DOTALL)
        if match is None:
            raise InputError("the chat template leaves out the text of messages, so it cannot be trained with")
        before, after, after_last = match.groups()

        def after_question(prompt: bool, **mode: bool) -> str:
            return self.text(chat[:1], None, prompt, **mode).partition(texts[0])[2]

        prompts = [after_question(True), *(after_question(True, enable_thinking=on) for on in (True, False))]
        has_prompt = prompts[0] != after_question(False)
        lead = _common_start(before, *prompts) if has_prompt else before
        prefills = sorted({prompt[len(lead) :] for prompt in prompts}, key=len, reverse=True)

        ending = _common_start(after, after_last)
        control = self._controls.pattern.search(ending)
        closing = control[0] if control else ending.strip()
        ends = Markers([closing, *self._ends]).pattern.pattern
        if not closing:  # an answer just stops where the next turn or the text does
            ends += rf"|(?={re.escape(after.rstrip())}|{re.escape(after_last)}\Z)"
        # The end of the user's turn is no part of the opening: an answer may also follow a tool or a system message.
        opening = (lead.split(closing, 1)[-1] if closing else lead).lstrip().rstrip(" ")
        if not (closing or after.strip()):
            raise InputError("the chat template writes nothing between turns, so cannot tell where an answer ends")
        plain = [text for text in (opening, closing or after.strip()) if not self._controls.pattern.search(text)]
        return _Frame(opening, tuple(prefills), re.compile(ends), Markers([*self._controls.strings, *plain]))


def _common_start(*texts: str) -> str:
    return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False)))


def reveal(chat: Rendered, originals: dict[int, str], controls: Markers) -> Rendered:
    """Undo a disguise, and note which control tokens were there with it on."""
    if not originals:
        return chat
    text = chat.text.translate(originals)
    true_controls = tuple(match.span() for match in controls.pattern.finditer(chat.text))
    is_spelled = len(controls.pattern.findall(text)) != len(true_controls)
    return replace(chat, text=text, controls=true_controls if is_spelled else None)


def _dropped(messages: list[Message], tools: Any, text: str) -> tuple[str, ...]:
    """Earlier turns' reasoning is not looked for: templates drop that on purpose."""
    functions = (tool.get("function", tool) for tool in tools or ())
    expected = {
        "tool definitions": [str(function.get("name", "")) for function in functions if isinstance(function, dict)],
        "a system prompt": [message["content"] for message in messages[:1] if message["role"] == "system"],
        "reasoning": [messages[-1].get("reasoning_content", "")],
    }
    return tuple(kind for kind, parts in expected.items() if any(part.strip() not in text for part in parts))


def _check_calls(message: Message, turn: str, index: int) -> None:
    for prose in (message.get("reasoning_content", ""), *re.split("</?think>", message["content"])):
        turn = turn.replace(prose.strip(), "", 1)  # it may name the function too
    for name, count in Counter(call["function"]["name"] for call in message["tool_calls"]).items():
        if turn.count(name) < count:
            raise InputError(
                f"the chat template drops the tool call {name!r} of message {index + 1}. "
                "Use a model whose template supports tool calls, or remove the records that have them"
            )


def _is_learned(message: Message, index: int) -> bool:
    weight = next((message[key] for key in ("weight", "loss", "loss_scale", "train") if key in message), 1)
    if weight not in (0, 1):
        raise InputError(f"message {index + 1} has the weight {weight!r}; it can be 1 (learn it) or 0 (context only)")
    return bool(weight)
