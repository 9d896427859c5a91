"""A checkpoint's chat template: renders a whole chat once, and finds the assistant's turns in the result.

Rendering turn by turn goes wrong, since templates look at the whole chat (Qwen's drop the reasoning of earlier turns).
So a probe chat shows what the template writes around an answer, and those strings are then looked for in the real text,
in which messages cannot spell them. What is found there is then compared with the record's own answer.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from ...functional.core.errors import InputError
from .attachments import ATTACHED, IMAGE, KIND_OF, STAND_IN, STAND_INS, VIDEO
from .dialect import compile_template
from .disguise import Markers
from .marks import Unlearned
from .messages import CALLS, CONTENT, REASONING_KEYS, Message
from .omissions import THINK_TAG, lost_from_answer, lost_from_context, require_calls, thought_and_answer

Span = tuple[int, int]

ENDLESS_ANSWER = "with an answer that no stop token ends, so the model will not learn to stop"

_PROBE_TEXTS = ("Probe question", "Probe answer", "Probe follow-up", "Probe ending")
_PROBE = [{"role": role, CONTENT: text} for role, text in zip(("user", "assistant") * 2, _PROBE_TEXTS, strict=True)]
_PROBE_CALLS = [{"id": "probe0000", "type": "function", "function": {"name": "probe_function", "arguments": {}}}]
_OPEN = "\ufdd0"
_CLOSE = "\ufdd1"
# What the templates of Qwen's vision models write for a part.
_PLACEHOLDERS = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in (IMAGE, VIDEO)}
_BRACKETED = re.compile(f"{_OPEN}([^{_CLOSE}]*){_CLOSE}")


@dataclass(frozen=True)
class Rendered:
    """Text to encode. Spans are ranges of characters."""

    text: str
    targets: tuple[Span, ...] = ()  # what the model should learn to write
    controls: tuple[Span, ...] | None = None  # the true control tokens, if the text also spells false ones
    findings: tuple[str, ...] = ()  # how the text differs from the chat, in words that complete "3 records ..."


@dataclass(frozen=True)
class _Frame:
    """What a template writes around an answer."""

    opening: str  # "<|im_start|>assistant\n"
    prefills: tuple[str, ...]  # what generation prompts add to it, longest first: "<think>\n"
    closings: tuple[str, ...]  # what the template ends answers with: "<|im_end|>"
    ends: re.Pattern[str]  # those, or any other token that ends a turn
    next_turn: str | None  # the control token that opens a question: "<|im_start|>"
    markers: Markers


class ChatTemplate:
    def __init__(
        self,
        sources: Mapping[str, str],
        named_tokens: Mapping[str, str],
        controls: Markers,
        stops: Iterable[str],
        added_tokens: Collection[str],
    ) -> None:
        """
        Args:
            sources: Jinja text under "default", and perhaps under "tool_use".
            named_tokens: `eos_token` and the like, which templates read as variables.
            controls: The tokens that a message cannot spell.
            stops: The tokens at which the model's files say to stop.
            added_tokens: The strings that are always one token, and so can end generation.
        """
        self._renderers = {name: compile_template(source) for name, source in sources.items()}
        self._named_tokens = named_tokens
        self._controls = controls
        self._declared_stops = tuple(stops)
        self._added_tokens = added_tokens

    def text(self, messages: list[Message], tools: Any = None, prompt: bool = False, /, **variables: Any) -> str:
        if any(message[CONTENT] is None for message in messages) and not self._takes_null_content:
            messages = [message | {CONTENT: message[CONTENT] or ""} for message in messages]
        if not any(ATTACHED in message for message in messages) or not self._takes_media_parts:
            return self._render(messages, tools, prompt, variables)
        # Such a template may number the items, or refuse some. Any other one passes their stand-ins on as text.
        text = self._render(list(map(_in_parts, messages)), tools, prompt, variables)
        for kind, placeholder in _PLACEHOLDERS.items():
            text = text.replace(placeholder, STAND_INS[kind])
        return text

    def _render(self, messages: list[Message], tools: Any, prompt: bool, variables: dict[str, Any]) -> str:
        render = self._renderers["tool_use" if tools and "tool_use" in self._renderers else "default"]
        chat = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        return render({**self._named_tokens, "documents": None, **variables, **chat})

    def for_prompt(self, messages: list[Message], tools: Any, prompt: bool, variables: dict[str, Any]) -> Rendered:
        (messages, tools, variables), originals = self._controls.disguise((messages, tools, variables))
        return reveal(Rendered(self.text(messages, tools, prompt, **variables)), originals, self._controls)

    def for_training(
        self, messages: list[Message], answers: Mapping[int, list[Unlearned]], tools: Any, variables: dict[str, Any]
    ) -> Rendered:
        """The chat, with the `answers` that `marks.learned_answers` gave as its targets."""
        (messages, tools, variables), originals = self._frame.markers.disguise((messages, tools, variables))
        text = self.text(messages, tools, **variables)
        spans = self._answer_spans(text, messages, tools, variables)
        findings = lost_from_context(messages, tools, text, spans)
        last_question = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
        last_answer = max(spans, default=0)
        targets = []
        for index, (start, end) in spans.items():
            written = self._frame.ends.sub("", text[start:end])
            if CALLS in messages[index]:
                require_calls(messages[index], written, index)
            if index not in answers:
                continue
            lost = list(lost_from_answer(messages[index], written, index < last_question))
            findings += lost
            if not text.endswith(self.stop_tokens if index == last_answer else self._turn_ends, start, end):
                findings.append(ENDLESS_ANSWER)
            if written.strip() or not lost:  # an end token alone would teach the model to say nothing
                targets.append((start, end))
        if any(answers.values()):
            targets = list(_without(targets, self._unlearned_spans(text, messages, answers, tools, variables)))
        return reveal(Rendered(text, tuple(targets), None, tuple(dict.fromkeys(findings))), originals, self._controls)

    @cached_property
    def stop_tokens(self) -> tuple[str, ...]:
        """The declared ones, and the tokens with which this template teaches a model to end its turn."""
        thinking = self._probe([_PROBE[0], _PROBE[1] | dict.fromkeys(REASONING_KEYS, "Probe thought")])
        inside = thinking.partition("Probe thought")[2].partition(_PROBE_TEXTS[1])[0]
        return tuple(token for token in self._turn_ends if token in self._declared_stops or token not in inside)

    @cached_property
    def _turn_ends(self) -> tuple[str, ...]:
        return (*self._declared_stops, *(token for token in self._frame.closings if token in self._added_tokens))

    def _answer_spans(self, text: str, messages: list[Message], tools: Any, variables: Any) -> dict[int, Span]:
        """Where each assistant message stands, by its index."""
        indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        found = self._scan(text)
        if len(found) != len(indices):
            found = [self._locate(text, messages[:index], tools, variables) for index in indices]
        spans = {}
        following_starts = [*(start for start, _ in found[1:]), len(text)]
        for index, (start, end), following_start in zip(indices, found, following_starts, strict=False):
            position = _end_of_words(messages[index], text, start, following_start)
            if position > end:  # some templates also write an end token after the reasoning, and then go on
                so_far = self.text(messages[: index + 1], tools, **variables).rstrip()
                closing = self._frame.ends.search(text, position, len(so_far))
                end = closing.end() if closing and text.startswith(so_far) else end
            elif self._runs_on(text[position:end], text[end:following_start], messages[index + 1 : index + 2]):
                raise _cannot_place(index)
            spans[index] = start, end
        return spans

    def _runs_on(self, tail: str, gap: str, following: list[Message]) -> bool:
        """Whether the `tail` of an answer, after its words, holds the next message, which belongs in the `gap`."""
        if self._frame.next_turn and self._frame.next_turn in tail[:-1]:
            return True
        content = following[0][CONTENT].strip() if following and following[0]["role"] != "assistant" else ""
        return content in tail and content not in gap

    def _scan(self, text: str) -> list[Span]:
        spans: list[Span] = []
        opening = self._frame.opening
        position = 0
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
        raise _cannot_place(len(earlier))

    def _unlearned_spans(
        self, text: str, messages: list[Message], answers: Mapping[int, list[Unlearned]], tools: Any, variables: Any
    ) -> list[Span]:
        """Render the chat again with brackets around each unlearned stretch, and see where they land."""
        for between_tags in (False, True):  # a template that cuts the content at its think tags loses a bracket there
            bracketed = [_bracketed(message, answers.get(i, []), between_tags) for i, message in enumerate(messages)]
            again = self.text(bracketed, tools, **variables)
            if _BRACKETED.sub(r"\1", again) == text:
                matches = enumerate(_BRACKETED.finditer(again))
                return [(match.start() - 2 * count, match.end() - 2 * count - 2) for count, match in matches]
        raise InputError(
            "cannot tell where the chat template puts the parts that are marked as context. Mark whole turns instead"
        )

    def _probe(self, messages: list[Any]) -> str:
        """The text of a probe chat, or none if the template refuses it."""
        try:
            return self._render(messages, None, False, {})
        except InputError:
            return ""

    @cached_property
    def _takes_media_parts(self) -> bool:
        text = self._probe([{"role": "user", CONTENT: [{"type": kind} for kind in _PLACEHOLDERS]}])
        return "<|vision_start|>" in self._controls.strings and all(part in text for part in _PLACEHOLDERS.values())

    @cached_property
    def _takes_null_content(self) -> bool:
        """Some templates know a call by its null content. Others fail on that, or print "None"."""
        null, empty = (
            self._probe([_PROBE[0], _PROBE[1] | {CONTENT: none, CALLS: _PROBE_CALLS}]) for none in (None, "")
        )
        return bool(null) and all(null.count(word) <= empty.count(word) for word in ("None", "null"))

    @cached_property
    def _frame(self) -> _Frame:
        match = re.search("{}(.*?){}(.*?){}.*?{}(.*)".format(*_PROBE_TEXTS), self.text(_PROBE), re.DOTALL)
        if match is None:
            raise InputError("the chat template leaves out the text of messages, so it cannot be trained with")
        before, after, after_last = match.groups()

        def after_question(prompt: bool, **mode: bool) -> str:
            return self.text(_PROBE[:1], None, prompt, **mode).partition(_PROBE_TEXTS[0])[2]

        prompts = [after_question(True), *(after_question(True, enable_thinking=on) for on in (True, False))]
        has_prompt = prompts[0] != after_question(False)
        lead = _common_start(before, *prompts) if has_prompt else before
        prefills = sorted({prompt[len(lead) :] for prompt in prompts}, key=len, reverse=True)

        closing, last_closing = self._closings(match.string[: match.start()], after, after_last)
        if not (closing or after.strip()):
            raise InputError("the chat template writes nothing between turns, so cannot tell where an answer ends")
        closings = [text for text in dict.fromkeys([closing, last_closing]) if text]
        stops = [token for token in self._declared_stops if token in self._controls.strings]
        call = self._probe([_PROBE[0], _PROBE[1] | {CONTENT: "", CALLS: _PROBE_CALLS}]).partition("probe_function")[2]
        if closing and not any(end in call for end in (*closings, *stops)):  # a call has an end token of its own
            closings += self._controls.pattern.findall(call)[-1:]
        ends = Markers([*closings, *stops]).pattern.pattern
        if not closing:  # an answer just stops where the next turn or the text does
            ends += rf"|(?={re.escape(after.rstrip())}|{re.escape(after_last)}\Z)"
        # The end of the user's turn is no part of the opening: an answer may also follow a tool or a system message.
        opening = (lead.split(closing, 1)[-1] if closing else lead).lstrip().rstrip(" ")
        next_turn = self._controls.pattern.search(after.partition(closing)[2] if closing else after)
        plain = [text for text in (opening, closing or after.strip()) if not self._controls.pattern.search(text)]
        return _Frame(
            opening=opening,
            prefills=tuple(prefills),
            closings=tuple(closings),
            ends=re.compile(ends),
            next_turn=next_turn[0] if next_turn else None,
            markers=Markers([*self._controls.strings, *plain]),
        )

    def _closings(self, before_question: str, after: str, after_last: str) -> tuple[str, str]:
        """What ends an earlier answer and what ends the last, given what follows each. Either may be empty."""
        controls = self._controls.pattern
        shared = _common_start(after, after_last)
        if control := controls.search(shared):
            return control[0], control[0]
        last = controls.match(after_last.lstrip())
        if last is None:
            return shared.strip(), shared.strip()
        earlier = controls.match(after.lstrip())
        opens_question = len(controls.findall(after)) == 1 and before_question.rstrip().endswith(after.strip())
        return earlier[0] if earlier and not opens_question else "", last[0]


def _in_parts(message: Message) -> Message:
    if ATTACHED not in message:
        return message
    pieces = filter(None, STAND_IN.split(message[CONTENT]))
    parts = [
        {"type": kind} if (kind := KIND_OF.get(p)) in _PLACEHOLDERS else {"type": "text", "text": p} for p in pieces
    ]
    return message | {CONTENT: parts}


def _cannot_place(index: int) -> InputError:
    return InputError(
        f"cannot tell where the chat template puts message {index + 1}, so cannot tell what to learn. "
        "Give this record as 'input_ids' with 'labels', or use another template"
    )


def _end_of_words(answer: Message, text: str, start: int, limit: int) -> int:
    """Where the last of an answer's reasoning, text and called names ends, of those that `text` has in that order."""
    thoughts, reply = thought_and_answer(answer)
    for words in (*map(str.strip, thoughts), reply, *(call["function"]["name"] for call in answer.get(CALLS, ()))):
        if (found := text.find(words, start, limit)) >= 0:
            start = found + len(words)
    return start


def _common_start(*texts: str) -> str:
    return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False)))


def _bracketed(message: Message, stretches: list[Unlearned], between_tags: bool) -> Message:
    """Brackets stay inside the white space that a template might trim."""
    result = dict(message)
    for key, start, end in reversed(stretches):
        text = message[key]
        tags = [tag.span() for tag in THINK_TAG.finditer(text)] if between_tags else []
        for first, last in reversed(list(_without([(0, len(text))], tags))):
            piece = text[first:last]
            first, last = max(start, last - len(piece.lstrip())), min(end, first + len(piece.rstrip()))
            if first < last:
                result[key] = result[key][:first] + _OPEN + text[first:last] + _CLOSE + result[key][last:]
    return result


def _without(spans: list[Span], holes: list[Span]) -> Iterator[Span]:
    for start, end in spans:
        for first, last in holes:
            if first < end and last > start:
                if first > start:
                    yield start, first
                start = last
        if start < end:
            yield start, end


def reveal(chat: Rendered, originals: dict[int, str], controls: Markers) -> Rendered:
    """Undo a disguise, and note which control tokens were there with it on."""
    if not originals:
        return chat
    text = chat.text.translate(originals)
    true_controls = tuple(match.span() for match in controls.pattern.finditer(chat.text))
    is_spelled = len(controls.pattern.findall(text)) != len(true_controls)
    return replace(chat, text=text, controls=true_controls if is_spelled else None)
