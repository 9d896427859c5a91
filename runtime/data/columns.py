"""Decides from a record's columns which shape it has, and which column plays which part."""

import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ...functional.core.errors import InputError
from ..text.messages import CALLS, CONTENT, REASONING_KEYS, ROLES, parse_embedded, role_of

Option = Callable[[str], str]  # spells a choice of columns as its user would write it

# Each part that a column can play, and the names that play it without being told to.
NAMES = {
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "messages": ("messages", "conversations", "conversation", "chat", "dialog", "dialogue"),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "user", "human"),
    "completion": (
        *("output", "completion", "response", "answer", "solution"),
        *("target", "targets", "outputs", "assistant"),
    ),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "tools": ("tools", "functions"),
    "variables": ("chat_template_kwargs",),
    "attention_mask": ("attention_mask",),
    "completion_mask": ("completion_mask", "loss_mask"),
    "assistant_masks": ("assistant_masks", "assistant_mask"),
    "text": ("text", "content", "document"),
}
# The required and the optional parts of each shape. The first that fits wins: Alpaca sets often have a `text` too.
_SHAPES = (
    (("input_ids",), ("labels", "attention_mask", "completion_mask", "assistant_masks")),
    (("messages",), ("system", "tools", "variables")),
    (("prompt", "completion"), ("input", "system", "history", "reasoning", "tools", "variables")),
    (("text",), ()),
)
REQUIRED = {part for required, _ in _SHAPES for part in required}
# These settle it when several columns could be the prompt or the completion.
_USUAL_PAIRS = (("instruction", "output"), ("prompt", "completion"), ("problem", "solution"), ("question", "answer"))

# The columns of files that are made for other objectives, in TRL, LLaMA-Factory, ms-swift, verl, slime and OpenAI.
_PREFERENCE = re.compile(r"(chosen|rejected)(_(response|messages|input_ids))?|(non_)?preferred_output")
_REWARD = ("ground_truth", "reference_answer", "answer", "solution", "label", "reward_model")
_APPROVALS = (("chosen", "true"), ("chosen", "1"), ("rejected", "false"), ("rejected", "0"))  # flags, not answers
_KTO_LABELS = ("true", "false", "desirable", "undesirable")
_PERHAPS_KTO_LABELS = ("0", "1", "-1", "0.0", "1.0", "-1.0")
_MESSAGE_BODIES = (CONTENT, "value", CALLS, "function_call", *REASONING_KEYS)


@lru_cache(maxsize=1024)
def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def by_plain_name(keys: Iterable[str]) -> dict[str, str]:
    """{plain name: key}. Two keys that differ only in case or spacing are refused."""
    present: dict[str, str] = {}
    for key in keys:
        if present.setdefault(plain(key), key) != key:
            raise InputError(f"it has both {present[plain(key)]!r} and {key!r}; keep one")
    return present


def is_message(value: Any) -> bool:
    """A role alone is not enough: a record or a JSON answer may have a `role` such as "developer" too."""
    return role_of(value) is not None and any(str(key).lower() in _MESSAGE_BODIES for key in value)


def is_assistant_turn(turn: Any) -> bool:
    role = role_of(turn)
    return role is not None and ROLES.get(role, "assistant") == "assistant"  # a call's role is not among the ROLES


def as_messages(value: Any) -> Any:
    """The list of messages that `value` spells in JSON, as a table's cell does, or else `value` itself."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        with suppress(InputError):
            if (parsed := parse_embedded(value, "a cell")) and all(map(is_message, parsed)):
                return parsed
    return value


def parse_columns(columns: str | Mapping[str, str] | None) -> dict[str, str]:
    """{part: column} from a mapping or from "prompt=Frage,completion=Antwort"."""
    if isinstance(columns, str):
        columns = {part: name for part, _, name in (pair.partition("=") for pair in columns.split(",") if pair.strip())}
    result = {part.strip(): plain(name) for part, name in (columns or {}).items()}
    for part, name in result.items():
        if part not in NAMES or not name:
            raise InputError(
                f"columns are named by PART=COLUMN pairs, and {part!r} is not one. Parts: {', '.join(NAMES)}"
            )
    return result


def layout_of(keys: Iterable[str], chosen: Mapping[str, str], option: Option) -> dict[str, str]:
    """{part: key} for a record with these `keys`. `chosen` is what `parse_columns` gave."""
    present = by_plain_name(keys)
    if present.keys() == {"response"} and not chosen:  # ms-swift's form of plain text
        return {"text": present["response"]}
    candidates = _candidates(present, chosen)
    for required, optional in _SHAPES:
        if chosen.keys() <= {*required, *optional} and all(candidates[part] for part in required):
            for part in required:
                if len(candidates[part]) > 1:
                    first, second = (present[name] for name in candidates[part][:2])
                    raise InputError(
                        f"both {first!r} and {second!r} could be the {part}. Choose with {option(f'{part}={first}')}"
                    )
            return {part: present[candidates[part][0]] for part in (*required, *optional) if candidates[part]}
    listing = reprlib.Repr()
    listing.maxlist = 20
    found = listing.repr(list(present.values()))
    if chosen:
        asked = ",".join(f"{part}={name}" for part, name in chosen.items())
        raise InputError(f"{option(asked)} does not make text, a chat or a pair of its columns {found}")
    raise InputError(
        f"its columns {found} are no known shape. Expected 'text', 'messages', 'input_ids', or a pair such as 'prompt' "
        f"and 'completion'; name others with {option('text=NAME')} or {option('prompt=NAME,completion=NAME')}"
    )


def _candidates(present: Mapping[str, str], chosen: Mapping[str, str]) -> dict[str, list[str]]:
    """The names that could play each part."""
    free = present.keys() - chosen.values()
    candidates = {part: [name for name in names if name in free] for part, names in NAMES.items()}
    for prompt, completion in _USUAL_PAIRS:
        if prompt in free and completion in free:
            candidates.update(prompt=[prompt], completion=[completion])
            break
    if "text" in free:
        candidates["text"] = ["text"]
    if candidates["prompt"][1:] == ["input"]:
        candidates["prompt"].pop()
    candidates.update({part: [name] if name in present else [] for part, name in chosen.items()})
    candidates["input"] = [name for name in candidates["input"] if name not in candidates["prompt"]]
    return candidates


def refuse_other_objectives(record: Mapping[str, Any], chosen: Mapping[str, str], option: Option) -> None:
    """Refuse preference, KTO and RL records, whose answers may be wrong on purpose, or only there to be checked.

    `record` has plain names and no empty values. Naming the column to learn settles all but a label of true or false.
    """
    is_settled = not chosen.keys().isdisjoint(("messages", "completion", "text", "input_ids"))
    chat = next((name for name in NAMES["messages"] if name in record), None)
    prompt = chat or "prompt"
    roles = _roles(record.get(prompt))
    is_question = roles[-1:] == ["user"]
    answers = [name for name in NAMES["completion"] if name in record]

    if answers or chosen.keys() & {"messages", "completion"} or (chat and not is_question):
        label = str(record.get("label")).strip().lower()
        is_kto = "kto_tag" in record or label in _KTO_LABELS
        if is_kto or (label in _PERHAPS_KTO_LABELS and not is_settled):
            naming = option(f"messages={chat}" if chat else f"completion={''.join(answers[:1])}")
            raise InputError(
                f"its {'kto_tag' if 'kto_tag' in record else 'label'} marks the answer as good or bad, as in KTO data, "
                "and training would learn both kinds. Keep the good records and remove that column"
                + ("" if is_kto else f". If it means something else, say {naming}")
            )
    if is_settled:
        return
    preferences = filter(_PREFERENCE.fullmatch, record)
    if preference := next((name for name in preferences if (name, str(record[name]).lower()) not in _APPROVALS), None):
        raise InputError(
            f"its {preference!r} makes it a preference record, which is for the objective dpo. To learn the better "
            f"answer alone, name it as in {option('prompt=prompt,completion=chosen')} or {option('messages=messages')}"
        )
    is_prompt_alone = "prompt" in record and not (chat or answers or record.keys() & NAMES["text"])
    reward = next((name for name in _REWARD if name in record), None)
    has_reward_rule = not chat and isinstance(record.get("reward_model"), dict)  # as text, it just names a model
    if reward and (is_question or is_prompt_alone or has_reward_rule) and set(answers) <= set(_REWARD):
        naming = f"prompt={prompt},completion={reward}" if prompt in record else f"completion={reward}"
        cure = "" if isinstance(record[reward], dict) else f". If it should be learned, say so with {option(naming)}"
        if chat and "assistant" in roles:
            cure += f". To learn the chat's own answers, say {option(f'messages={chat}')}"
        raise InputError(
            f"it is a prompt for reinforcement learning, by the objective grpo: its {reward!r} is there to check an "
            f"answer, not to be learned{cure}"
        )


def _roles(turns: Any) -> list[str | None]:
    """The role of each turn, if `turns` is a list of messages."""
    turns = as_messages(turns)
    return [ROLES.get(role_of(turn) or "") for turn in turns] if isinstance(turns, list) else []
