"""Errors, limits, and how a server ends."""

import json
import socket
import threading

import pytest

from deltafold import runtime
from support.decision_cases import case
from support.runs import command
from support.serving import PATIENCE, RAIN, Served, eventually, serving, tool, user

ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": value}}}


def called(arguments):
    calls = [{"function": {"name": "f", "arguments": arguments}}]
    return {"messages": [*user("a"), {"role": "assistant", "tool_calls": calls}, *user("b")]}


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
WIDE = tool("f", **{f"p{number}": {"type": "integer"} for number in range(100)})
WIDE["function"]["parameters"]["$defs"] = {"unused": {"description": "a" * 50_000}}
BAD_CHATS = {
    "one or more messages": {"messages": []},
    "its role is 'king'": {"messages": [{"role": "king", "content": "a"}]},
    "system message is late": {"messages": [*user("a"), {"role": "developer", "content": "b"}]},
    "surrogate": {"messages": user("\ud800")},
    "must be valid JSON": called("{"),
    "64 levels": called(json.dumps({"a": nested(100)})),
    "nested more than": {"metadata": nested(64)},
    "exceed the model's context": {"max_tokens": 4096},
    "far over the context": {"messages": user("a" * 200_000)},
    "max_tokens 0": {"max_tokens": 0},
    "differ": {"max_tokens": 1, "max_completion_tokens": 2},
    "temperature -1": {"temperature": -1},
    "top_p 'most'": {"top_p": "most"},
    "n 129": {"n": 129},
    "at most 8 choices": {"n": 9},
    "'seed' must be a whole number": {"seed": 1.5},
    "'stop' takes": {"stop": [""]},
    "'stop_token_ids' holds 999": {"stop_token_ids": [999]},
    "top_logprobs 21": {"logprobs": True, "top_logprobs": 21},
    "'top_logprobs' needs": {"top_logprobs": 2},
    "'logit_bias' is not supported": {"logit_bias": {"1": 5}},
    "no variable 'reasoning_effort'": {"reasoning_effort": "low"},
    "no variable 'messages'": {"chat_template_kwargs": {"messages": []}},
    "'enable_thinking' must be true or false": {"chat_template_kwargs": {"enable_thinking": "false"}},
    "'nonsense' is not text": {"response_format": {"type": "nonsense"}},
    "lacks its 'json_schema'": {"response_format": {"type": "json_schema"}},
    "uniqueItems": schema({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}),
    "does not fetch": schema({"$ref": "other.json"}),
    "256 KiB": schema({"description": "a" * 300_000}),
    "4 MiB": {"tools": [WIDE], "tool_choice": "required"},
    "'cache_salt' may": {"cache_salt": "a" * 257},
    "'ignore_eos' cannot": schema({}) | {"ignore_eos": True},
    "no 'tools'": {"tool_choice": "required"},
    "not among": {"tools": [RAIN], "tool_choice": {"type": "function", "function": {"name": "snow"}}},
    "letters, digits": {"tools": [tool("a>b")]},
    "same name": {"tools": [RAIN, RAIN]},
    "limit of 128": {"tools": [tool(f"f{number}") for number in range(129)]},
    "'not' cannot be enforced": {"tools": [tool("f", a={"type": "string", "not": {}})], "tool_choice": "required"},
    "without a vision encoder": {"messages": user([IMAGE])},
    "limit of 32": {"messages": user([IMAGE] * 33)},
    "no video": {"messages": user([{"type": "video_url", "video_url": {"url": "data:,"}}])},
}


@pytest.mark.parametrize("name", ["temperature", "top_k", "top_p", "min_p", "repetition_penalty"])
def test_a_bad_sampling_setting_is_named_as_the_error_s_param(client, name):
    import openai

    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="base", prompt="a", seed=1, extra_body={"presence_penalty": 1, name: -2})
    assert caught.value.param == name


@pytest.mark.parametrize("words", BAD_CHATS)
def test_a_bad_chat_is_refused_before_any_stream_starts(server, words):
    status, answer = server.ask("/v1/chat/completions", {"messages": user("Hi"), "stream": True} | BAD_CHATS[words])
    assert status == 400 and words in answer["error"]["message"]
    assert answer["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/completions", b"{", 400, "not valid JSON"),
        ("/v1/completions", b"\xff", 400, "not valid JSON"),
        ("/v1/completions", b'{"prompt": "a", "top_p": NaN}', 400, "NaN"),
        ("/v1/completions", b"[]", 400, "object"),
        pytest.param("/v1/completions", b"[" * 100_000, 400, "nested", id="deep"),
        ("/v1/completions", {}, 400, "'prompt'"),
        ("/v1/completions", {"prompt": ""}, 400, "empty"),
        ("/v1/completions", {"prompt": [1, 999]}, 400, "999"),
        ("/v1/completions", {"prompt": user([IMAGE])}, 400, "'prompt'"),
        ("/v1/completions", {"prompt": ["a"] * 65, "n": 2}, 400, "128 choices"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, 400, "'suffix'"),
        ("/v1/decisions", {}, 400, "'records'"),
        ("/v1/decisions", {"records": [case(), 3]}, 400, "record 2"),
        ("/v1/decisions", {"records": [case()] * 257}, 400, "256 questions"),
        ("/v1/completions", None, 405, "POST /v1/completions"),
        ("/v1/embeddings", {}, 404, "POST /v1/completions"),
        ("/v1/models/three", None, 404, "base, one, two"),
    ],
)
def test_other_mistakes(server, path, body, status, words):
    actual, answer = server.ask(path, body)
    assert actual == status and words in answer["error"]["message"]


def test_nulls_unknown_fields_and_options_that_ask_for_nothing_are_accepted(server):
    extras = {"stop": None, "tools": None, "user": "me", "novel": 1, "logit_bias": {}, "best_of": 1, "seed": -1}
    assert server.ask("/v1/chat/completions", {"messages": user("Hi"), "max_tokens": 1, **extras})[0] == 200


def test_a_large_body_is_refused_whether_or_not_its_length_is_declared(server):
    assert server.ask("/v1/completions", b"", headers={"Content-Length": str(1 << 30)})[0] == 413
    assert server.ask("/v1/completions", iter([b" " * (1 << 20)] * 32 + [b" "]))[0] == 413


def test_the_client_raises_its_own_errors_and_the_key_guards_all_but_health(server, client):
    import openai

    with pytest.raises(openai.NotFoundError) as caught:
        client.completions.create(model="three", prompt="a")
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="base", prompt="a" * 5000)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")
    with pytest.raises(openai.AuthenticationError), server.client("wrong") as stranger:
        stranger.completions.create(model="base", prompt="a")
    paths = "/health", "/metrics", "/v1/models", "/v1/decisions", "/health/"
    assert [server.ask(path, key=None)[0] for path in paths] == [200, 401, 401, 401, 401]


def test_a_full_queue_gives_429_and_closed_connections_free_it(server, client):
    import openai

    finished = server.metric("request_success_total")
    holders = [server.open("/v1/completions", ENDLESS | {"n": 4, "stream": stream}) for stream in (True, False)]
    eventually(lambda: server.metric("num_requests_waiting") == 4)
    with pytest.raises(openai.RateLimitError):
        client.completions.create(model="base", prompt="a")
    for holder in holders:
        holder.close()
    server.wait_until_idle()
    assert server.metric("request_success_total") == finished
    assert client.completions.create(model="base", prompt="a", max_tokens=1).usage.completion_tokens == 1


def test_sigterm_admits_no_more_and_lets_a_running_request_end(folders, tmp_path):
    with serving(tmp_path, "--model", folders / "base", "--dtype", "float8") as server:
        running = server.open("/v1/completions", ENDLESS | {"max_tokens": 300, "stream": True}).getresponse()
        holder = server.open("/v1/completions", ENDLESS)  # which keeps the server up until it leaves
        eventually(lambda: server.metric("num_requests_running") == 2)
        server.process.terminate()
        eventually(lambda: server.ask("/health")[0] == 503)
        assert server.ask("/v1/completions", {"prompt": "a"})[0] == 503
        *_, last, done = running.read().decode().strip().split("\n\n")
        assert '"finish_reason":"length"' in last and done == "data: [DONE]"
        holder.close()
        assert server.process.wait(PATIENCE) == 0


def test_an_engine_that_runs_out_of_memory_goes_on_and_one_that_breaks_ends_the_server(ckpt, monkeypatch):
    import torch

    from deltafold.runtime.engine.runner import Runner
    from deltafold.runtime.server.catalog import Catalog, Model
    from deltafold.runtime.server.running import Server, bind

    faults, prefill, statuses = [torch.OutOfMemoryError(), None, RuntimeError("broken")], Runner.prefill, []

    def faulty(*arguments):
        if fault := faults.pop(0):
            raise fault
        return prefill(*arguments)

    monkeypatch.setattr(Runner, "prefill", faulty)
    catalog = Catalog(runtime.Engine(ckpt), ckpt.config, {"base": Model("base", None, ckpt.tokenizer, ckpt.processor)})
    with bind("127.0.0.1", 0, False) as listener:
        server, served = Server(catalog, listener, 8), Served(listener.getsockname()[1])
        asking = (served.ask("/v1/completions", {"prompt": "a", "max_tokens": 2})[0] for _ in range(3))
        thread = threading.Thread(target=statuses.extend, args=[asking])
        thread.start()
        with pytest.raises(RuntimeError, match="broken"):
            server.run()
        thread.join()
    assert statuses == [503, 200, 500]


def test_only_a_network_without_a_key_is_warned_of(caplog):
    from deltafold.runtime.server.running import warn_if_open

    for address, has_key in ("127.0.0.1", False), ("::1", False), ("0.0.0.0", True), ("0.0.0.0", False):
        warn_if_open(address, has_key)
    assert ["anyone who can reach 0.0.0.0" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--lora", "x"], "NAME=FOLDER"),
        (["--lora", "tiny=x"], "another model has the name"),
        (["--api-key", ""], "not empty"),
        (["--port", "{port}"], "cannot listen"),
    ],
)
def test_the_command_refuses_bad_options(capsys, options, words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = [option.format(port=taken.getsockname()[1]) for option in options]
        code, _, error = command(capsys, "serve", "--model", "tiny", *options)
    assert code == 2 and words in error
