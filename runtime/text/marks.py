"""Which answers of a chat are learned, by the marks that other trainers put on turns and on their parts."""

import re
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

from ...functional.core.errors import InputError
from .messages import CALLS, CONTENT, REASONING, Turn

Report = Callable[[str], None]  # takes words that complete "3 records ..."

# OpenAI; ms-swift and xtuner; ms-swift; axolotl, twice; LLaMA-Factory; slime. Each is 1 to learn and 0 for context.
MARKS = ("weight", "loss", "loss_scale", "train", "training", "loss_weight", "step_loss_mask")
_RANGES = ("train_detail", "training_detail")  # axolotl's lists of {begin_offset, end_offset, train}
_UNDERSTOOD = frozenset((*MARKS, *_RANGES, "name", "id", "tool_call_id", "signature", "cache_control"))
_FLAGS = {**dict.fromkeys(("1", "1.0", "true"), True), **dict.fromkeys(("0", "0.0", "false"), False)}
_ONLY_REASONING = re.compile(r"\s*(<think>((?!</think>).)*</think>\s*)?", re.DOTALL)


class Unlearned(NamedTuple):
    """Characters of a learned answer that are context only."""

    key: str  # CONTENT or REASONING
    start: int
    end: int


def join_split_answers(turns: list[Turn], report: Report) -> list[Turn]:
    """Reasoning in a message of its own belongs to the next. Apart, it would teach the model to stop after thinking."""
    joined = turns[:1]
    for turn in turns[1:]:
        last = joined[-1].message
        if not last["role"] == turn.message["role"] == "assistant":
            joined.append(turn)
        elif CALLS not in last and _ONLY_REASONING.fullmatch(last[CONTENT]) and _reasons(last) > _reasons(turn.message):
            joined[-1].absorb(turn)
        else:
            report("with two assistant messages in a row, each of which ends a turn")
            joined.append(turn)
    return joined


def _reasons(message: dict[str, Any]) -> bool:
    return REASONING in message or "</think>" in (message[CONTENT] or "")


def learned_answers(turns: list[Turn], report: Report) -> dict[int, list[Unlearned]]:
    """The index of each answer that is learned, with the stretches of it that are not."""
    answers = {}
    for index, turn in enumerate(turns):
        is_answer = turn.message["role"] == "assistant"
        extras = [extra for part in turn.parts for extra in part.extras]
        for key, value in extras:
            if key not in _UNDERSTOOD and value not in ("", [], {}) and (key, value) != ("is_error", False):
                report(f"with the key {reprlib.repr(key)} on a turn or a part, which is not understood")
            elif (
                not is_answer
                and key in (*MARKS, *_RANGES)
                and key != "step_loss_mask"
                and value
                and _flag(value) is not False
            ):
                report("with a turn that is marked to be learned, but is not the assistant's and stays context")
        if is_answer:
            try:
                unlearned = _unlearned(turn, report) if extras else []
            except InputError as error:
                raise InputError(f"message {index + 1} {error}") from None
            if unlearned is not None:
                answers[index] = unlearned
    return answers


def _unlearned(turn: Turn, report: Report) -> list[Unlearned] | None:
    """None if the whole turn is context."""
    masks = {key: bytearray(b"1" * len(turn.message.get(key) or "")) for key in (REASONING, CONTENT, CALLS)}
    is_marked = False
    for key, start, end, extras in turn.parts:
        if False in {_is_on(name, value) for name, value in extras if name in MARKS}:
            masks[key][start:end] = b"0" * (end - start)
            is_marked = True
        for name, ranges in extras:
            if name in _RANGES and ranges and key == CONTENT:
                masks[key][start:end] = map(min, masks[key][start:end], _mask_of(name, ranges, len(masks[key]))[start:])
                is_marked = True
    if is_marked and not any(b"1" in mask for mask in masks.values()):
        return None
    if b"0" in masks.pop(CALLS):
        report("with a tool call that is marked as context, which makes its whole turn context")
        return None
    return [Unlearned(key, *run.span()) for key, mask in masks.items() for run in re.finditer(b"0+", mask)]


def _flag(value: Any) -> bool | None:
    """A mark's meaning, or None if it has none. Files that came from a table spell it as text."""
    return _FLAGS.get(str(value).strip().lower())


def _is_on(name: str, value: Any) -> bool:
    if (flag := _flag(value)) is None:
        raise InputError(f"has the {name} {reprlib.repr(value)}; it can be 1 (learn it) or 0 (context only)")
    return flag


def _mask_of(name: str, ranges: Any, length: int) -> bytearray:
    """As in axolotl, a range includes its `end_offset`, and what no range covers is not learned."""
    mask = bytearray(b"0" * length)
    for entry in ranges if isinstance(ranges, list) else [ranges]:
        fields = entry if isinstance(entry, dict) else {}
        first, last = fields.get("begin_offset"), fields.get("end_offset")
        if type(first) is not int or type(last) is not int or not 0 <= first <= last:
            raise InputError(f"has {reprlib.repr(entry)} in its {name}; give begin_offset, end_offset and train")
        if _is_on("train", fields.get("train")):
            mask[first : last + 1] = b"1" * len(mask[first : last + 1])
    return mask
