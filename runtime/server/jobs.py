"""From a request's body to work for the engine. All of this runs in the pool, and refuses whatever it can."""

import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...functional.core.errors import InputError
from ..data.prompts import ChatPrompt, EncodedPrompt
from ..decisions import prompt as decision_prompt
from ..decisions import readout
from ..decisions.model import DecisionModel
from ..decisions.questions import Question, parse_case
from ..engine.engine import check_fits
from ..engine.request import encode_prompt, token_ids
from ..media import Item
from ..text.attachments import IMAGE, attachments
from ..text.messages import read_turns
from ..text.reasoning import allows_reasoning, opens_reasoning
from ..text.tokenizer import template_mentions
from .catalog import Catalog, Model
from .engine_loop import Ticket
from .grammar import Constraint, Grammars, format_of
from .protocol import MAX_CHOICES, Body, Options, Refusal, check_depth, field, read_body, refuse
from .tools import Tools

MAX_IMAGES = 32
MAX_IMAGE_TOKENS = 1 << 15
MAX_QUESTIONS = 256
CHARACTERS_PER_TOKEN = 32  # a text with more for each token of the context is refused before it is tokenised
_QUESTIONS_PER_PASS = 8
_TOKENS_PER_PASS = 4096


@dataclass
class Job:
    model: Model
    tickets: list[Ticket]
    prompt_tokens: int
    media_bytes: int


@dataclass
class Generation(Job):
    """A ticket for each choice: `n` for the first prompt, then `n` for the next."""

    options: Options
    is_thinking: bool = False
    tools: Tools | None = None
    has_format: bool = False


@dataclass
class Decisions(Job):
    questions: list[Question]

    def answers(self) -> list[dict[str, Any]]:
        assert isinstance(self.model.decisions, DecisionModel)
        logits = np.concatenate([ticket.scores for ticket in self.tickets])
        if not np.isfinite(logits).all():
            raise Refusal(500, "The model's scores are not finite. Try --dtype float32, or check the weights.")
        probabilities = self.model.decisions.readout.probabilities(logits, self.questions)
        return list(map(readout.answer, self.questions, probabilities))


class Reader:
    """`chat`, `completion` and `decisions` each turn the body of their route into a job."""

    def __init__(self, catalog: Catalog, grammars: Grammars) -> None:
        self._catalog = catalog
        self._grammars = grammars

    def model(self, name: str | None) -> Model:
        models = self._catalog.models
        if name is not None and name not in models:
            message = f"There is no model {reprlib.repr(name)}. This server has: {', '.join(models)}."
            raise Refusal(404, message, "model", "model_not_found")
        return self._catalog.base if name is None else models[name]

    def _body_and_model(self, content: bytes) -> tuple[Body, Model]:
        body = read_body(content)
        return body, self.model(field(body, "model", str))

    def chat(self, content: bytes) -> Generation:
        body, model = self._body_and_model(content)
        options, tools = Options.of(body, True, model.sampling), Tools.of(body)
        if tools is not None and model.syntax is None:
            refuse("tools", "This model's chat template does not write calls as Qwen's do, so it cannot take 'tools'.")
        # Each image is a part of its own, so text is not searched for the markers that training data may have.
        messages = [turn.message for turn in read_turns(field(body, "messages", list))]
        check_depth([message.get("tool_calls") for message in messages])  # arguments come as JSON inside a string
        self._check_images([(item.kind, item.source) for item in attachments(messages)])
        chat = ChatPrompt(messages, tools.offered if tools else None, _variables(body, model))
        self._check_characters([messages, chat.tools, chat.variables])
        prompt = chat.encode(model.tokenizer, model.processor)
        is_thinking = opens_reasoning(model.tokenizer, prompt.ids)
        if is_thinking and chat.variables.get("enable_thinking") is False:
            refuse(None, "This model's chat template always opens the reasoning, so thinking cannot be turned off.")
        return self._generation(body, model, options, [prompt], tools, is_thinking)

    def completion(self, content: bytes) -> Generation:
        body, model = self._body_and_model(content)
        options, given = Options.of(body, False, model.sampling), body.get("prompt")
        prompts: Any = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
        if len(prompts) * options.n > MAX_CHOICES:
            refuse(
                "prompt", f"{len(prompts):,} prompts times n={options.n} is over the limit of {MAX_CHOICES} choices."
            )
        vocabulary, encoded = self._catalog.config.vocab_size, []
        for prompt in prompts:
            if isinstance(prompt, str):
                self._check_characters(prompt)
            else:
                prompt = token_ids(prompt, vocabulary, "'prompt', if it is no string,")
            encoded.append(encode_prompt(prompt, model.tokenizer, model.processor, vocabulary))
        return self._generation(body, model, options, encoded, None, False)

    def _generation(
        self,
        body: Body,
        model: Model,
        options: Options,
        prompts: list[EncodedPrompt],
        tools: Tools | None,
        is_thinking: bool,
    ) -> Generation:
        context, schema = self._catalog.context, format_of(body)
        try:
            check_fits(max(len(prompt.ids) for prompt in prompts), options.max_tokens or 1, context, None)
        except InputError as error:
            param = "messages" if options.is_chat else "prompt"
            raise Refusal(400, str(error), param, "context_length_exceeded") from None
        vocabulary = self._catalog.config.vocab_size
        ends = list({*token_ids(options.stop_token_ids, vocabulary, "'stop_token_ids'")})
        ends += [token for token in model.tokenizer.stop_tokens if token < vocabulary and not options.ignore_eos]
        constraint: Constraint | None = None
        masks: Sequence[Any] = [None] * (len(prompts) * options.n)
        if schema is not None or (tools is not None and tools.needs_grammar):
            if options.ignore_eos:
                refuse("ignore_eos", "'ignore_eos' cannot go with a format or with forced calls, which have an end.")
            may_think = options.is_chat and allows_reasoning(model.tokenizer, prompts[0].ids)
            constraint = self._grammars.constraint(schema, tools, model.syntax, is_thinking, ends, may_think)
            masks = self._grammars.masks(constraint, len(masks))
        _check_image_tokens([item for prompt in prompts for item in prompt.items])
        shared = {
            **options.sampling, "stop_tokens": ends, "stop": options.stop, "logprobs": options.logprobs,
            "prompt_logprobs": options.logprobs if options.echo else None, "adapter": model.adapter,
            "cache_salt": options.cache_salt,
        }  # fmt: skip
        tickets: list[Ticket] = []
        media_bytes = 0
        for prompt in prompts:
            media = list(map(model.processor.decode, prompt.items))
            media_bytes += _bytes_of(media)
            length = context - len(prompt.ids) if options.max_tokens is None else max(options.max_tokens, 1)
            keywords = {**shared, "prompt": prompt.ids, "max_new_tokens": length, "media": media}
            for _ in range(options.n):
                seed = (options.seed + len(tickets)) % (1 << 64)
                tickets.append(Ticket(keywords | {"seed": seed}, constraint, masks[len(tickets)]))
        tokens = sum(len(prompt.ids) for prompt in prompts)
        return Generation(model, tickets, tokens, media_bytes, options, is_thinking, tools, schema is not None)

    def decisions(self, content: bytes) -> Decisions:
        body, model = self._body_and_model(content)
        if isinstance(model.decisions, str):
            refuse("model", f"This model cannot answer decisions: {model.decisions}")
        if field(body, "stream", bool):
            refuse("stream", "Decisions are not streamed.")
        if not (records := field(body, "records", list)):
            refuse("records", "Give 'records', a list of one or more decision records.")
        images = [field(record, "images", list, []) for record in records if isinstance(record, dict)]
        self._check_images([(IMAGE, image) for listed in images for image in listed])  # parse_case would open files
        questions: list[Question] = []
        for number, record in enumerate(records, 1):
            questions += parse_case(record, f"record {number}", {})
            if len(questions) > MAX_QUESTIONS:
                refuse("records", f"The records have more than the limit of {MAX_QUESTIONS} questions.")
        prompts = model.decisions.prompts(questions)
        _check_image_tokens([item for prompt in prompts for item in prompt.images])
        media = decision_prompt.decoded(prompts, model.processor)
        tickets = [
            Ticket({"name": model.name, "prompts": prompts[rows], "media": media and media[rows]}, is_scoring=True)
            for rows in _passes([len(prompt.ids) for prompt in prompts])
        ]
        tokens = sum(len(prompt.ids) for prompt in prompts)
        return Decisions(model, tickets, tokens, sum(map(_bytes_of, media or ())), questions)

    def _check_images(self, items: list[tuple[str, Any]]) -> None:
        """The media pipeline also opens paths, which no request may make it do."""
        if len(items) > MAX_IMAGES:
            refuse(None, f"There are {len(items):,} images, over the limit of {MAX_IMAGES}.")
        for kind, source in items:
            if kind != IMAGE:
                refuse(None, f"This server takes text and images, and no {kind}.")
            if not isinstance(source, str) or not source.startswith("data:"):
                refuse(None, "An image must be a data: URL. This server reads no file and fetches no address.")
            if not self._catalog.images or "vision" not in self._catalog.config.encoders:
                refuse(
                    None, "This model is served without a vision encoder, or with --no-images, so it takes no images."
                )

    def _check_characters(self, value: Any) -> None:
        if (count := _characters(value)) > CHARACTERS_PER_TOKEN * self._catalog.context:
            message = f"The prompt has {count:,} characters, far over the context of {self._catalog.context:,} tokens."
            raise Refusal(400, message, None, "context_length_exceeded")


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return len(value) if isinstance(value, str) else sum(map(_characters, value)) if isinstance(value, list) else 1


def _check_image_tokens(items: list[Item]) -> None:
    if (count := sum(item.token_count for item in items)) > MAX_IMAGE_TOKENS:
        refuse(None, f"The images take {count:,} tokens, over the limit of {MAX_IMAGE_TOKENS:,}. Scale them down.")


def _bytes_of(media: Sequence[Any]) -> int:
    return sum(item.values.nbytes for item in media)


def _passes(lengths: list[int]) -> list[slice]:
    """Groups of prompts for one forward pass each. Running streams wait for a pass, so it is kept short."""
    starts = [0]
    for end in range(1, len(lengths)):
        if end - starts[-1] == _QUESTIONS_PER_PASS or sum(lengths[starts[-1] : end + 1]) > _TOKENS_PER_PASS:
            starts.append(end)
    return list(map(slice, starts, [*starts[1:], len(lengths)]))


def _variables(body: Body, model: Model) -> dict[str, Any]:
    variables = dict(field(body, "chat_template_kwargs", dict, {}))
    if (effort := field(body, "reasoning_effort", str)) is not None:
        variables = ({"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}) | variables
    field(variables, "enable_thinking", bool)  # a template would take the string "false" for true
    for name, value in variables.items():
        is_reserved = name in ("messages", "tools", "add_generation_prompt") or not re.fullmatch(r"\w{1,64}", name)
        is_moot = name == "enable_thinking" and value is False  # most templates without the switch never think
        if is_reserved or not (is_moot or template_mentions(model.tokenizer, name)):
            refuse("chat_template_kwargs", f"This model's chat template has no variable {reprlib.repr(name)} to set.")
    return variables
