"""A request's body: its limits, its options, and the errors that refuse it."""

import json
import reprlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from ...functional.core.errors import InputError
from ..engine.request import MAX_TOP_LOGPROBS, check_adjustments, check_settings
from ..settings import checked_number
from ..system.files import nests_deeper

Body = dict[str, Any]

MAX_BODY_BYTES = 32 << 20
MAX_DEPTH = 64
MAX_CHOICES = 128  # prompts times `n`
MAX_STOPS = 32
MAX_STRING = 256  # characters of a stop string, or of a salt, which the cache keeps

SAMPLING = {
    "temperature": 1.0, "top_p": 1.0, "top_k": None, "min_p": 0.0,
    "presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0,
}  # fmt: skip

# Options of OpenAI, vLLM and SGLang that would change the answer, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,), "add_special_tokens": (), "allowed_token_ids": (), "audio": (),
    "bad_words": ([],), "best_of": (1,), "chat_template": (), "continue_final_message": (False,), "documents": ([],),
    "ebnf": (), "function_call": (), "functions": ([],), "guided_choice": (), "guided_grammar": (), "guided_json": (),
    "guided_regex": (), "include_reasoning": (True,), "include_stop_str_in_output": (False,), "json_schema": (),
    "length_penalty": (1,), "logit_bias": ({},), "logits_processors": ([],), "lora_path": (), "min_tokens": (0,),
    "mm_processor_kwargs": ({},), "modalities": (["text"],), "prediction": (), "priority": (0,), "prompt_embeds": (),
    "prompt_logprobs": (), "regex": (), "return_token_ids": (False,), "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (False,), "store": (False,), "structured_outputs": (), "suffix": ("",),
    "thinking_token_budget": (), "truncate_prompt_tokens": (), "typical_p": (1,), "use_beam_search": (False,),
    "verbosity": ("medium",), "web_search_options": (),
}  # fmt: skip
_NOT_IN_CHATS: dict[str, tuple[Any, ...]] = {"echo": (False,), "prompt": (), "images": (), "enable_thinking": ()}
_ONLY_IN_CHATS: dict[str, tuple[Any, ...]] = {
    "messages": (), "tools": ([],), "tool_choice": ("none",), "top_logprobs": (), "chat_template_kwargs": ({},),
    "reasoning_effort": (),
}  # fmt: skip
_KINDS = {bool: "true or false", str: "a string", list: "a list", dict: "an object", int: "a whole number"}


class Refusal(Exception):
    """An answer that is an error."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def refuse(param: str | None, message: str) -> NoReturn:
    raise Refusal(400, message, param)


def read_body(content: bytes) -> Body:
    """The request's object, without its nulls."""
    try:
        body = json.loads(content, parse_constant=reject_constant)
    except ValueError as error:
        refuse(None, f"The body is not valid JSON: {error}.")
    except RecursionError:
        _refuse_depth()
    if not isinstance(body, dict):
        refuse(None, "The body must be a JSON object.")
    check_depth(body)
    return {key: value for key, value in body.items() if value is not None}


def reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


def check_depth(value: Any) -> None:
    if nests_deeper(value, MAX_DEPTH):
        _refuse_depth()


def _refuse_depth() -> NoReturn:
    refuse(None, f"The request is nested more than {MAX_DEPTH} levels deep.")


def field(body: Mapping[str, Any], name: str, kind: type, default: Any = None) -> Any:
    if (value := body.get(name)) is None:
        return default
    if type(value) is not kind:
        refuse(name, f"'{name}' must be {_KINDS[kind]}, not {reprlib.repr(value)}.")
    return value


def _count(body: Body, name: str, least: int, most: int | None = None) -> int | None:
    try:
        return checked_number(name, body[name], int, least=least, most=most) if name in body else None
    except InputError as error:
        refuse(name, str(error))


def sampling_of(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords of `Engine.submit`, checked."""
    values = {name: default if given.get(name) is None else given[name] for name, default in defaults.items()}
    if type(values["top_k"]) is int:
        values["top_k"] = None if values["top_k"] in (0, -1) else min(values["top_k"], 1 << 24)
    check_settings(1, values["temperature"], values["top_k"], values["top_p"], 0)
    check_adjustments(values["min_p"], *(values[f"{kind}_penalty"] for kind in ("presence", "frequency", "repetition")))
    return values


@dataclass(frozen=True)
class Options:
    """What chats and completions have in common."""

    is_chat: bool
    n: int
    max_tokens: int | None  # None is the rest of the context
    seed: int
    sampling: dict[str, Any]
    stop: tuple[str, ...]
    stop_token_ids: list[Any]
    ignore_eos: bool
    logprobs: int | None
    echo: bool
    stream: bool
    include_usage: bool
    cache_salt: str | None

    @classmethod
    def of(cls, body: Body, is_chat: bool, defaults: Mapping[str, Any]) -> "Options":
        for name, neutral in (_UNSUPPORTED | (_NOT_IN_CHATS if is_chat else _ONLY_IN_CHATS)).items():
            if name in body and body[name] not in neutral:
                raise Refusal(400, f"'{name}' is not supported here. Leave it out.", name, "unsupported_parameter")
        echo, stream = field(body, "echo", bool, False), field(body, "stream", bool, False)
        lengths = {_count(body, name, 0 if echo else 1) for name in ("max_tokens", "max_completion_tokens")} - {None}
        if len(lengths) > 1:
            refuse("max_tokens", "'max_tokens' and 'max_completion_tokens' differ. Give one of them.")
        stream_options = field(body, "stream_options", dict, {})
        if stream_options.get("continuous_usage_stats"):
            refuse("stream_options", "'continuous_usage_stats' is not supported. Use 'include_usage'.")
        if len(salt := field(body, "cache_salt", str, "")) > MAX_STRING:
            refuse("cache_salt", f"'cache_salt' may have at most {MAX_STRING} characters.")
        return cls(
            is_chat=is_chat,
            n=_count(body, "n", 1, MAX_CHOICES) or 1,
            max_tokens=lengths.pop() if lengths else None if is_chat else 16,
            seed=field(body, "seed", int, secrets.randbits(62)) % (1 << 64),
            sampling=_sampling(body, defaults),
            stop=_stop(body.get("stop", [])),
            stop_token_ids=field(body, "stop_token_ids", list, []),
            ignore_eos=field(body, "ignore_eos", bool, False),
            logprobs=_chat_logprobs(body) if is_chat else _count(body, "logprobs", 0, MAX_TOP_LOGPROBS),
            echo=echo,
            stream=stream,
            include_usage=field(stream_options, "include_usage", bool, False),
            cache_salt=salt or None,
        )


def _sampling(body: Body, defaults: Mapping[str, Any]) -> dict[str, Any]:
    given = [name for name in defaults if name in body]
    for name in given:  # Each is checked alone, so that the refusal can name its field.
        try:
            sampling_of({name: body[name]}, defaults)
        except InputError as error:
            refuse(name, str(error))
    return sampling_of(body, defaults)


def _chat_logprobs(body: Body) -> int | None:
    count = _count(body, "top_logprobs", 0, MAX_TOP_LOGPROBS)
    if field(body, "logprobs", bool):
        return count or 0
    if count:
        refuse("top_logprobs", "'top_logprobs' needs \"logprobs\": true.")
    return None


def _stop(value: Any) -> tuple[str, ...]:
    strings = value if isinstance(value, list) else [value]
    if len(strings) > MAX_STOPS or not all(isinstance(s, str) and 0 < len(s) <= MAX_STRING for s in strings):
        refuse("stop", f"'stop' takes up to {MAX_STOPS} strings, each of 1 to {MAX_STRING} characters.")
    return tuple(strings)
