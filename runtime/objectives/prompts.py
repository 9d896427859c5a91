"""Reads the prompts that a model answers in training, with the columns that their rewards need."""

from dataclasses import dataclass
from typing import Any

from ...functional import InputError
from ..checkpoint import Source
from ..data.columns import NAMES, plain
from ..data.prompts import ChatPrompt, EncodedPrompt, has_prompt, prompt_in, split_into_lines
from ..data.records import Record, read_records
from ..engine.request import encode_prompt
from ..media import Item
from ..text.attachments import ATTACHED, STAND_IN
from .examples import Examples, Tally

_TOO_LONG = "skipped, as there is no room for an answer"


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
    tally, tasks = Tally("prompt", {_TOO_LONG: cure}), []
    for number, record in enumerate(split_into_lines(read_records(data, is_header=has_prompt))):
        try:
            task = _task(number, record, model)
        except InputError as error:
            raise InputError(f"{record.where}: {error}") from None
        if len(task.ids) + max_new_tokens > min(length, model.config.max_positions):
            tally.note(_TOO_LONG, record)
        else:
            tasks.append(task)
    names = dict.fromkeys(name for task in tasks for name in task.columns)
    for task in tasks:  # so that a reward function gets the same arguments in every step
        task.columns.update({name: None for name in names if name not in task.columns})
    return tally.reported(tasks)


def _task(number: int, record: Record, model: Source) -> Task:
    tokenizer, value = model.tokenizer, record.value
    columns = dict(value) if isinstance(value, dict) else {"prompt": value}
    given = columns.pop("prompt", None)
    asking: Any
    if "input_ids" in columns and given is None and not has_prompt(list(columns)):
        asking = columns.pop("input_ids")
        if not isinstance(asking, list):
            raise InputError("its input_ids must be a list of token ids")
    else:
        chat = prompt_in(value, record.path.parent)
        is_chat = isinstance(given, list) or any(plain(name) in NAMES["messages"] for name in columns)
        if not isinstance(given, list) or len(given) != len(chat.messages):
            if is_chat:
                given = _as_written(chat)
            elif not (isinstance(given, str) and given):
                given = _as_written(chat)[-1]["content"]
        asking = _encoded(chat, model, is_text=not is_chat)
    encoded = encode_prompt(asking, tokenizer, model.processor, model.config.vocab_size)
    if given is None and tokenizer is not None:
        given = tokenizer.decode(encoded.ids)
    return Task(number, record.where, encoded.ids, list(encoded.items), given, columns)


def _as_written(chat: ChatPrompt) -> list[dict[str, Any]]:
    bare = ({key: value for key, value in message.items() if key != ATTACHED} for message in chat.messages)
    return [message | {"content": message["content"] and STAND_IN.sub("", message["content"])} for message in bare]


def _encoded(chat: ChatPrompt, model: Source, is_text: bool) -> EncodedPrompt | str:
    if model.tokenizer is None:
        raise InputError("this is text, and the model has no tokenizer.json. Add one, or give 'input_ids' records")
    if is_text and len(chat.messages) == 1 and not model.tokenizer.has_template:
        return chat.messages[0]["content"]
    return chat.encode(model.tokenizer, model.processor)
