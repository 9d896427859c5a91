"""The engine and `generate`, against transformers and against each request running alone."""

import dataclasses
import gc
import json
import weakref

import pytest
import torch

from deltafold import functional as F
from deltafold import runtime
from deltafold.functional.core.dispatch import say_once
from deltafold.runtime.engine import Request
from deltafold.runtime.engine.runner import Runner
from deltafold.runtime.engine.streaming import GrowingText
from deltafold.runtime.text import Tokenizer
from support.decoding_models import (
    EXPERTS,
    finish,
    greedy_regret,
    in_fp8,
    moved,
    random_model,
    trained_model,
    with_adapter,
    words,
)
from support.oracles import random_documents, random_qwen


def transformers_tokens(model, prompt, count):
    ids = torch.tensor([prompt])
    out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return out[0, len(prompt) :].tolist()


@pytest.mark.parametrize("moe", [False, True])
def test_greedy_tokens_equal_transformers_on_qwen(tmp_path, moe):
    model, prompts = random_qwen(tmp_path, moe=moe), random_documents(3, 64, 70)
    done = runtime.generate(runtime.load(tmp_path), prompts, 12)
    assert [request.tokens for request in done] == [transformers_tokens(model, prompt, 12) for prompt in prompts]
    assert (done[0].finish_reason, done[0].text, done[0].tokens_per_round) == ("length", None, 1.0)


def test_greedy_tokens_equal_transformers_on_smollm2():
    import transformers

    name, chat = "HuggingFaceTB/SmolLM2-135M-Instruct", [{"role": "user", "content": "What is the capital of France?"}]
    done = runtime.generate(runtime.load(name, "float32"), [chat, "Once upon a time"], 12)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert [request.tokens for request in done] == [transformers_tokens(model, request.prompt, 12) for request in done]
    assert done[0].finish_reason == "stop"
    assert done[0].text.endswith("Paris.")


@pytest.mark.parametrize("experts", [{}, EXPERTS], ids=["dense", "moe"])
def test_adapters_and_fp8_decode_as_they_train(experts):
    ckpt = with_adapter(in_fp8(random_model(**experts)))
    done = runtime.generate(ckpt, random_documents(4, 30), 10, drafts=2, stop_tokens=[])
    assert [greedy_regret(ckpt, request) for request in done] == [0, 0]


@pytest.mark.skipif(torch.accelerator.is_available(), reason="the interpreter is off beside a device")
def test_the_triton_back_end_generates_the_same():
    ckpt = with_adapter(in_fp8(random_model(vocab_size=16, heads=2, kv_heads=1, delta_value_heads=2, mlp_size=16)))
    (request,) = runtime.generate(ckpt, [[1, 2, 3, 4, 5]], 2, drafts=1, run=F.Run("triton"))
    assert greedy_regret(ckpt, request) == 0


@pytest.mark.skipif(torch.accelerator.is_available(), reason="the interpreter is off beside a device")
def test_what_pads_the_inputs_of_graphs_changes_no_token(monkeypatch):
    monkeypatch.setattr("deltafold.runtime.engine.runner.Graph", lambda function, *_: function)
    monkeypatch.setattr("deltafold.runtime.engine.runner.PREFILL_TOKENS", (16,))
    ckpt = random_model(vocab_size=16, heads=2, kv_heads=1, delta_value_heads=2, mlp_size=16)
    engine = runtime.Engine(ckpt, max_batch=4, prefill_tokens=7, run=F.Run("triton"))
    engine._steps.runner._pool = "a pool"
    requests = [engine.submit(prompt, 2) for prompt in ([1, 2, 3, 4, 5, 6, 7, 8, 9], [3], [5, 4])]
    finish(engine)
    assert engine._steps.runner.graphs.keys() == {("prefill", 16, 0), ("round", 4, 0)}
    assert [greedy_regret(ckpt, request) for request in requests] == [0, 0, 0]


def test_rows_of_one_round_accept_different_numbers():
    engine = runtime.Engine(trained_model(), drafts=3)
    requests, gains = [engine.submit(words(seed, 9 + seed), 40, temperature=seed % 2) for seed in range(8)], []
    engine.step()
    for _ in range(8):
        before = [len(request.tokens) for request in requests]
        engine.step()
        gains.append({len(request.tokens) - count for request, count in zip(requests, before, strict=True)})
    assert set.union(*gains) == {1, 2, 3, 4}
    assert max(map(len, gains)) >= 3
    assert all(greedy_regret(trained_model(), request) == 0 for request in requests[::2])


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("named_by", ["config", "tokenizer"])
def test_the_end_tokens_of_the_config_and_of_the_tokenizer_both_stop(tmp_path, named_by, drafts):
    ckpt, prompt = trained_model(), words(3, 11)
    free = runtime.generate(ckpt, [prompt], 12)[0].tokens
    end = [token for token in dict.fromkeys(free) if chr(token).isalpha()][-1]
    ends = {"config": ord("#"), "tokenizer": ord("#"), named_by: end}
    ckpt.tokenizer.save(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": ends["config"]}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": chr(ends["tokenizer"])}))
    (done,) = runtime.generate(
        dataclasses.replace(ckpt, tokenizer=Tokenizer.from_folder(tmp_path)), [prompt], 12, drafts
    )
    kept = free[: free.index(end)]
    assert (done.tokens, done.text, done.finish_reason) == ([*kept, end], bytes(kept).decode(), "stop")


def test_seeds_repeat_and_differ():
    def texts(seed):
        return [done.text for done in runtime.generate(trained_model(), ["the "] * 2, 16, 2, temperature=1, seed=seed)]

    first, second = texts(0)
    assert first != second
    assert texts(0) == [first, second]
    assert texts(1)[0] == second


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "prompt is empty"),
        ([], {}, "prompt is empty"),
        ([1, 272], {}, "holds 272"),
        ([1.5], {}, "holds 1.5"),
        ({1, 2}, {}, "no order"),
        (7, {}, "list of token ids"),
        ([1] * 40, {"max_new_tokens": 30}, "exceed the cache .* of 64. Ask for at most 24"),
        ([1] * 100, {}, "exceed the model's context of 100. Shorten"),
        ([1], {"max_new_tokens": 0}, "max_new_tokens"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"top_k": 0}, "top_k"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"stop_tokens": "\n"}, "stop_tokens"),
        ([1], {"min_p": 2}, "min_p"),
        ([1], {"presence_penalty": float("inf")}, "presence_penalty"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty"),
        ([1], {"logprobs": True}, "logprobs"),
        ([1], {"prompt_logprobs": 21}, "at most 20"),
        ([1], {"adapter": "other"}, "no adapter 'other'"),
        ([1], {"mask": [1, 2]}, "must be a function"),
        ([1], {"stop": [10]}, "stop must be a string or a list of strings"),
    ],
)
def test_a_bad_request_is_refused_and_the_others_go_on(prompt, options, message):
    ckpt = random_model(max_positions=100)
    engine = runtime.Engine(ckpt, drafts=1, cache_tokens=64, page_size=16)
    filling = engine.submit([2] * 61, 3, stop_tokens=[])
    engine.step()
    with pytest.raises(F.InputError, match=message):
        engine.submit(prompt, **options)
    finish(engine)
    assert (len(filling.tokens), greedy_regret(ckpt, filling)) == (3, 0)


def test_what_generate_refuses():
    ckpt = random_model(mtp_heads=0)
    with pytest.raises(F.InputError, match="drafts=2 needs a multi-token prediction \\(MTP\\) head"):
        runtime.generate(ckpt, ["a"], drafts=2)
    with pytest.raises(F.InputError, match="prompt 2: the prompt is empty"):
        runtime.generate(ckpt, ["a", ""])
    message = {"role": "user", "content": "a"}
    for one_prompt in "a", [1, 2], [message], message, {"a"}, None:
        with pytest.raises(F.InputError, match=r"write \[prompt\]"):
            runtime.generate(ckpt, one_prompt)
    with pytest.raises(F.InputError, match="no tokenizer"):
        runtime.generate(dataclasses.replace(ckpt, tokenizer=None), ["a"])


def test_stop_tokens_that_can_be_read_only_once_serve_every_prompt():
    done = runtime.generate(random_model(), ["a", "b"], 3, stop_tokens=iter(range(272)))
    assert [request.finish_reason for request in done] == ["stop", "stop"]


def test_separate_heads_give_plain_decodings_text_and_one_warning(caplog):
    ckpt = random_model(mtp_heads=2)
    say_once.cache_clear()
    runtime.generate(ckpt, ["a"], 2, drafts=1)
    assert not caplog.text
    assert [greedy_regret(ckpt, runtime.generate(ckpt, ["a"], 6, drafts)[0]) for drafts in (2, 3)] == [0, 0]
    assert [(record.levelname, "only the first drafts" in record.message) for record in caplog.records] == [
        ("WARNING", True)
    ]


def test_a_failed_step_cancels_the_admitted_and_keeps_the_waiting(monkeypatch):
    engine = runtime.Engine(trained_model(), max_batch=1)
    admitted, waiting = engine.submit("the ", 4), engine.submit("cat ", 4)
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "prefill", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.step()
    finish(engine)
    assert (admitted.finish_reason, waiting.finish_reason) == ("cancelled", "length")
    assert greedy_regret(trained_model(), waiting) == 0


@pytest.mark.parametrize(("drafts", "steps"), [(0, 0), (0, 1), (2, 1)])
def test_nan_logits_are_an_error_and_not_a_token(drafts, steps):
    ckpt = random_model()
    engine = runtime.Engine(ckpt, drafts=drafts)
    request = engine.submit("a", temperature=1.0, top_k=3)
    for _ in range(steps):
        engine.step()
    ckpt.params["norm"][5] = torch.nan
    assert engine.step() == [request]
    assert (len(request.tokens), request.finish_reason, engine.busy) == (steps, "error", False)
    with pytest.raises(FloatingPointError, match="NaN"):
        runtime.generate(ckpt, ["a"], drafts=drafts)


@pytest.mark.parametrize("experts", [{}, EXPERTS], ids=["dense", "moe"])
def test_a_nan_ends_its_request_alone_and_is_not_cached(experts, caplog):
    ckpt = random_model(**experts)
    ckpt.params["embed"]["weight"][270] = torch.nan
    prompts = [words(0, 9), [*words(1, 70), 270, 5], words(2, 30), [*words(1, 70), 6, 5]]
    done = runtime.generate(ckpt, prompts, 6, drafts=2, stop_tokens=[], max_batch=3)
    assert [request.finish_reason for request in done] == ["length", "error", "length", "length"]
    assert [greedy_regret(ckpt, done[number]) for number in (0, 2, 3)] == [0, 0, 0]
    assert "1 of 4 requests failed" in caplog.text


def test_closing_or_dropping_an_engine_frees_its_cache_at_once():
    closed, dropped = (runtime.Engine(trained_model(), drafts=1) for _ in range(2))
    requests = [engine.submit("the ") for engine in (closed, dropped)]
    closed.step(), dropped.step()
    caches = [weakref.ref(engine._steps.runner.cache["mtp"]["attention"]["keys"]) for engine in (closed, dropped)]
    gc.disable()
    try:
        closed.close()
        del dropped
        assert [cache() for cache in caches] == [None, None]
    finally:
        gc.enable()
    assert requests[0].finish_reason == "cancelled"
    with pytest.raises(F.InputError, match="closed"):
        closed.submit("a")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_later_requests_see_an_update_in_place_of_every_leaf(dtype):
    ckpt = with_adapter(moved(random_model(), "cpu", dtype))
    engine = runtime.Engine(ckpt, max_batch=1)
    before = engine.submit("a river", 8)
    finish(engine)
    for path, leaf in F.tree.paths(ckpt.params).items():
        leaf.mul_(4 if ".lora." in path else 1.25)
    after = engine.submit("a river", 8)
    finish(engine)
    assert before.tokens != after.tokens == runtime.generate(ckpt, ["a river"], 8)[0].tokens


@pytest.mark.parametrize(
    "size", [{"max_batch": 10**10}, {"max_batch": 10**30, "cache_tokens": 64}, {"cache_tokens": 10**15}]
)
def test_a_cache_larger_than_the_device_is_refused(size):
    with pytest.raises(F.InputError, match="Lower max_batch or cache_tokens"):
        runtime.Engine(random_model(), **size)


def test_cancelling_a_waiting_request_looks_at_no_other(monkeypatch):
    engine = runtime.Engine(random_model(), max_batch=1)
    requests = [engine.submit([1], 1) for _ in range(50)]
    monkeypatch.setattr(Request, "__eq__", lambda *_: pytest.fail("the queue was searched"), raising=False)
    for request in requests[:0:-1]:
        engine.cancel(request)
    finish(engine)
    assert [request.finish_reason for request in requests] == ["length", *["cancelled"] * 49]


@pytest.mark.parametrize("drafts", [0, 3])
def test_a_stop_string_ends_text_and_tokens_even_inside_a_round(drafts):
    ckpt = trained_model()
    (whole,) = runtime.generate(ckpt, ["a river "], 20)
    stops = [whole.text[start : start + 3] for start in range(2, 8)]
    with runtime.Engine(ckpt, drafts=drafts) as engine:
        requests = [engine.submit("a river ", 20, stop=stop) for stop in stops]
        finish(engine)
    for request, position in zip(requests, map(whole.text.index, stops), strict=True):
        assert (request.text, request.tokens) == (whole.text[:position], whole.tokens[: position + 3])
        assert request.finish_reason == "stop"
    assert (
        runtime.generate(ckpt, ["a river "], 20, stop=["river", "a r"])[0].text
        == whole.text.split("river")[0].split("a r")[0]
    )


@pytest.mark.parametrize(
    ("written", "limit", "pieces", "reason"),
    [
        ("aéxé!b", 99, ["a", "", "", "éx", "", "", ""], "stop"),
        ("aé", 3, ["a", "", "é"], "length"),
        ("é!", 3, ["", "", ""], "stop"),
    ],
)
def test_a_stream_holds_back_what_may_become_a_stop_string(written, limit, pieces, reason):
    request = Request([1], limit, tokenizer=Tokenizer.byte_level(), stop=("é!",))
    text, shown = GrowingText(request), []
    for token in written.encode()[: len(pieces)]:
        request.receive([token])
        shown.append(text.new())
        assert request.text.rstrip("\ufffd") == "".join(shown)
    assert (shown, request.finish_reason) == (pieces, reason)
