"""Seeded fuzzing: a body is served or refused as the client's mistake, and a grammar allows only what can be read."""

import json
import random
from contextlib import suppress
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from deltafold import functional as F
from deltafold import runtime
from deltafold.runtime.checkpoint import describe
from deltafold.runtime.media.sources import data_url
from deltafold.runtime.server.catalog import Catalog, Model
from deltafold.runtime.server.grammar import Grammars
from deltafold.runtime.server.jobs import Reader
from deltafold.runtime.server.parsing import CALL, OutputParser
from deltafold.runtime.server.protocol import Refusal
from deltafold.runtime.server.tools import JSON, XML, Tools
from deltafold.runtime.training.defaults import with_given_inputs
from support.damage import ROUNDS, assert_read_or_refused, damaged, mutants
from support.decision_cases import KILN, PLOT
from support.media import small_multimodal, write_image
from support.serving import ERRAND, RAIN, TEMPLATE, tool, user

REFUSALS = Refusal, F.InputError
SCHEMA = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "minLength": 1, "maxLength": 3, "pattern": "^[a-c]+$|x"},
        "count": {"type": ["integer", "null"], "minimum": 0, "maximum": 9},
        "unit": {"enum": ["cm", "1", 2, None]},
        "either": {"anyOf": [{"type": "boolean"}, {"const": "no"}]},
        "more": {"type": "array", "items": {"$ref": "#/$defs/flag"}, "maxItems": 2},
        "flag": {"allOf": [{"$ref": "#/$defs/flag"}]},
    },
    "required": ["word", "unit"],
    "additionalProperties": False,
    "$defs": {"flag": {"type": "boolean"}},
}
VALUES = ["#", "#/properties", "(", "[", "\\", "/", "^", "a\n", "</parameter>", 1e308, "number", "string", "object"]


def function_of(schema):
    return {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A reader of bodies, and the engine that it makes work for."""
    ckpt = small_multimodal()
    tokenizer = ckpt.tokenizer.with_template(TEMPLATE)
    runtime.save(runtime.Checkpoint(ckpt.config, ckpt.params, tokenizer), folder := tmp_path_factory.mktemp("model"))
    settings = runtime.Settings(max_pixels=4096)
    model = Model.of("base", with_given_inputs(describe(folder), settings).with_encoders(["vision"]), settings, False)
    catalog = Catalog(runtime.Engine(ckpt, cache_tokens=4096), ckpt.config, {"base": model})
    return Reader(catalog, Grammars(tokenizer, ckpt.config.vocab_size)), catalog.engine


@pytest.fixture
def bodies(tmp_path):
    url = data_url(write_image(tmp_path / "a.png", 8, 8).read_bytes())
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "presence_penalty": 1, "seed": 1}
    sampling |= {"repetition_penalty": 1.1, "frequency_penalty": 1}
    streaming = {"stream": True, "stream_options": {"include_usage": True}, "cache_salt": "a", "model": "base", "n": 2}
    shaped = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "array"}}}
    return {
        "chat": [
            {"messages": ERRAND[:3], "tools": [RAIN], "tool_choice": RAIN, "parallel_tool_calls": False},
            {"messages": user([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}])},
            {"messages": user("Hi"), "response_format": shaped, "chat_template_kwargs": {"enable_thinking": False}},
            {"messages": user("Hi"), "logprobs": True, "top_logprobs": 2, "max_tokens": 2, "stop": ["a"], **sampling},
        ],
        "completion": [
            {"prompt": ["a", [1, 2]], "echo": True, "logprobs": 1, "max_tokens": 0, **streaming},
            {"prompt": [1, 2], "stop_token_ids": [3], "ignore_eos": True, "stop": "a", **sampling},
        ],
        "decisions": [{"records": [KILN, PLOT | {"images": [url]}]}],
    }


@pytest.mark.parametrize("route", ["chat", "completion", "decisions"])
def test_bodies_with_wrong_values(served, bodies, route):
    reader, engine = served

    def read(body):
        job = getattr(reader, route)(body if isinstance(body, bytes) else json.dumps(body).encode())
        for ticket in (ticket for ticket in job.tickets[:1] if not ticket.is_scoring):
            request = engine.submit(**ticket.keywords | {"max_new_tokens": 1}, mask=ticket.mask)
            while engine.busy:
                engine.step()
            assert request.error is None and len(request.tokens) == 1, request.error

    values = [*VALUES, 1e-320, 1e-40, 1e39, 10**400, "\udff0", "<|image_pad|>", [267], "data:"]
    assert_read_or_refused(read, mutants(bodies[route], values, rounds=ROUNDS // 2), REFUSALS)
    whole = json.dumps(bodies[route][0]).encode()
    splinters = [b"", b"\xff", b"\0", b'"', b"\\", b"\\ud800", b"[", b"{", b"1e999", b"9" * 5000]
    assert_read_or_refused(read, [whole, *damaged(whole, splinters, rounds=ROUNDS // 4)], REFUSALS)


def reader_with(served, prompt_ending):
    """The same model, with a template that writes a user's message and then `prompt_ending`."""
    catalog, grammars = served[0]._catalog, served[0]._grammars
    tokenizer = catalog.base.tokenizer.with_template("{{ messages[0].content }}" + prompt_ending)
    return Reader(replace(catalog, models={"base": replace(catalog.base, tokenizer=tokenizer)}), grammars)


def chat_job(reader, content="Hi", **options):
    return reader.chat(json.dumps({"messages": user(content), **options}).encode())


def test_thinking_cannot_be_turned_off_where_the_template_always_opens_it(served):
    with pytest.raises(Refusal, match="cannot be turned off"):
        chat_job(reader_with(served, "<think>"), reasoning_effort="none")
    assert not chat_job(reader_with(served, ""), reasoning_effort="none").is_thinking


def test_a_format_lets_the_model_open_its_reasoning_if_the_template_leaves_that_to_it(served):
    like_qwen3 = reader_with(served, "{% if enable_thinking is false %}<think></think>{% endif %}")
    (think,) = runtime.Tokenizer.byte_level().encode("<think>")

    def may_open(reader, **options):
        (ticket,) = chat_job(reader, response_format={"type": "json_object"}, **options).tickets
        return bool(ticket.mask([])[think // 32] >> think % 32 & 1)

    assert may_open(like_qwen3)
    assert not may_open(like_qwen3, reasoning_effort="none") and not may_open(reader_with(served, ""))


def test_the_markers_of_training_data_stay_text_beside_an_image(served, bodies):
    image, _ = bodies["chat"][1]["messages"][0]["content"]
    (ticket,) = chat_job(served[0], [image, {"type": "text", "text": "What is <IMG_CONTEXT>?"}]).tickets
    assert "<|vision_end|>What is <IMG_CONTEXT>?" in runtime.Tokenizer.byte_level(True).decode(
        ticket.keywords["prompt"]
    )


def random_answer(mask, rng, end):
    """Tokens that `mask` allows, or None if they have not ended soon. Closing marks are preferred."""
    tokens = []
    while len(tokens) < 400:
        allowed = np.flatnonzero(np.unpackbits(mask(tokens).view(np.uint8), bitorder="little")).tolist()
        if end in allowed:
            return tokens
        closing = [token for token in allowed if token in list(b'"]}\n')]
        tokens.append(rng.choice(closing if closing and rng.random() < 0.4 else allowed))
    return None


@pytest.mark.parametrize("syntax", [XML, JSON])
def test_whatever_a_grammar_allows_is_read_as_a_call_that_fits_the_schema(syntax):
    tokenizer, rng = runtime.Tokenizer.byte_level(), random.Random(0)
    grammars, (end, *_) = Grammars(tokenizer, tokenizer.vocab_size), tokenizer.stop_tokens
    calls = []

    def read(schema):
        tools = Tools.of({"tools": [function_of(schema)], "tool_choice": "required"})
        (mask,) = grammars.masks(grammars.constraint(None, tools, syntax, False, [end]), 1)
        if (tokens := random_answer(mask, rng, end)) is not None:
            ((kind, call),) = pieces = OutputParser(False, tools).feed(tokenizer.decode(tokens), True)
            assert kind == CALL, pieces
            calls.append(arguments := json.loads(call.arguments))
            with suppress(jsonschema.SchemaError):  # a damaged schema may say nothing that could be checked
                jsonschema.validate(arguments, schema or {})

    schemas = (
        json.loads(json.dumps(schema).replace("NaN", "1")) for schema in mutants([SCHEMA], VALUES, rounds=ROUNDS // 4)
    )
    assert_read_or_refused(read, [SCHEMA, *schemas], REFUSALS)
    assert len(calls) > ROUNDS // 40


def test_calls_with_damage_are_text_or_valid_json():
    tools = Tools.of({"tools": [tool("f", text={"type": "string"}, items={"type": "array"})]})
    outputs = [
        '<tool_call>\n{"name": "f", "arguments": {"text": "a", "items": [1.5]}}\n</tool_call>',
        "<tool_call>\n<function=f>\n<parameter=items>\n[1.5]\n</parameter>\n</function>\n</tool_call>",
    ]
    splinters = ["", "[" * 2000, "NaN", "e999", "9" * 5000, '"', "\\ud800", "\\", "<", ">", "\n", "</tool_call>", "{}"]
    kinds = set()
    for text in (text for output in outputs for text in damaged(output, splinters)):
        pieces = OutputParser(False, tools).feed(text, True)
        kinds |= {kind for kind, _ in pieces}
        for call in (value for kind, value in pieces if kind == CALL):
            assert isinstance(json.loads(call.arguments, parse_constant=pytest.fail), dict)
        if not any(kind == CALL for kind, _ in pieces):
            assert "".join(value for _, value in pieces) == text
    assert kinds == {"content", CALL}
