"""Reads the prompts that a model answers in training, with the columns that their rewards need."""

from dataclasses import dataclass
from typing import Any

from ...functional import InputError
from ..checkpoint import Source
from ..data.columns import NAMES, as_messages, is_assistant_turn, plain
from ..data.documents import CONTROL_TOKENS, EMPTY_PROMPT
from ..data.prompts import ChatPrompt, EncodedPrompt, has_prompt, prompt_in, split_into_lines
from ..data.records import Record, read_records
from ..engine.request import encode_prompt
from ..media import Item
from ..text.attachments import ATTACHED, STAND_IN
from ..text.marks import Report
from .examples import Examples, Tally

_TOO_LONG = "skipped, as there is no room for an answer"
_WITH_INPUT = "whose 'input' or 'context' column is added to the prompt"
_ENDS_IN_ANSWER = "whose last message is the assistant's, and is dropped"
_CURES = {
    _WITH_INPUT: "If only the reward should see that column, rename it.",
    CONTROL_TOKENS: "The chat template is applied to every prompt, so give one that is formatted already as input_ids.",
}


@dataclass(frozen=True, eq=False)
class Task:
    number: int  # among the records
    where: str
    ids: list[int]
    items: list[Item]
    prompt: Any  # as reward functions get it: a string, or a list of messages
    columns: dict[str, Any]

    @property
    def identity(self) -> list[Any]:
        return [self.ids, self.columns]


def read_tasks(data: Any, model: Source, length: int, max_new_tokens: int) -> Examples:
    """Prompts that leave room for a whole answer within `length` tokens."""
    cure = f"Raise --seq-len from {length}, or lower --max-new-tokens from {max_new_tokens}."
    tally = Tally("prompt", {_TOO_LONG: cure, **_CURES})
    tasks = []
    for number, record in enumerate(split_into_lines(read_records(data, is_header=has_prompt))):
        findings: list[str] = []
        try:
            task = _task(number, record, model, findings.append)
        except InputError as error:
            raise InputError(f"{record.where}: {error}") from None
        if len(task.ids) + max_new_tokens > min(length, model.config.max_positions):
            findings = [_TOO_LONG]
        else:
            tasks.append(task)
        tally.note(findings, record)
    names = dict.fromkeys(name for task in tasks for name in task.columns)
    for task in tasks:  # so that a reward function gets the same arguments in every step
        task.columns.update({name: None for name in names if name not in task.columns})
    return tally.reported(tasks)


def _task(number: int, record: Record, model: Source, report: Report) -> Task:
    tokenizer = model.tokenizer
    columns = dict(record.value) if isinstance(record.value, dict) else {"prompt": record.value}
    key = next((key for key in columns if plain(key) == "prompt"), "prompt")
    written = as_messages(columns.pop(key, None))
    asking: Any
    if "input_ids" in columns and written is None and not has_prompt(list(columns)):
        asking = columns.pop("input_ids")
        if not isinstance(asking, list):
            raise InputError("its input_ids must be a list of token ids")
    else:
        chat = prompt_in(columns | {key: written}, record.path.parent, report)
        filled = {plain(name): value for name, value in columns.items() if value not in (None, "")}
        is_chat = isinstance(written, list) or any(name in filled for name in NAMES["messages"])
        while isinstance(written, list) and written and is_assistant_turn(written[-1]):
            written = written[:-1]
            report(_ENDS_IN_ANSWER)
        if written and not is_chat and any(isinstance(filled.get(name), str | int | float) for name in NAMES["input"]):
            report(_WITH_INPUT)
        if any(message["role"] == "user" and not message["content"].strip() for message in chat.messages):
            report(EMPTY_PROMPT)
        written = _for_rewards(written, chat, is_chat)
        asking = _encoded(chat, model, is_chat, report)
    encoded = encode_prompt(asking, tokenizer, model.processor, model.config.vocab_size)
    if written is None and tokenizer is not None:
        written = tokenizer.decode(encoded.ids)
    return Task(number, record.where, encoded.ids, list(encoded.items), written, columns)


def _for_rewards(written: Any, chat: ChatPrompt, is_chat: bool) -> Any:
    """The `prompt` column as it was `written` if that has the right form, and otherwise `chat` without its media."""
    if isinstance(written, list) and len(written) == len(chat.messages):
        return written
    if isinstance(written, str) and written and not is_chat:
        return written
    bare = ({key: value for key, value in message.items() if key != ATTACHED} for message in chat.messages)
    messages = [message | {"content": message["content"] and STAND_IN.sub("", message["content"])} for message in bare]
    return messages if is_chat else messages[-1]["content"]


def _encoded(chat: ChatPrompt, model: Source, is_chat: bool, report: Report) -> EncodedPrompt | str:
    if model.tokenizer is None:
        raise InputError("this is text, and the model has no tokenizer.json. Add one, or give 'input_ids' records")
    if not is_chat and len(chat.messages) == 1 and not model.tokenizer.has_template:
        return chat.messages[0]["content"]
    return chat.encode(model.tokenizer, model.processor, report)
