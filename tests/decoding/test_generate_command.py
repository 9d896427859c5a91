"""`deltafold generate`, the example, and decoding on two ranks."""

import dataclasses
import io
import json
import re
import runpy
from pathlib import Path

import pytest

from deltafold import functional as F
from deltafold import models, parallel, runtime
from deltafold.runtime.cli import main
from deltafold.runtime.engine.request import Request
from deltafold.runtime.engine.streaming import InOrder
from deltafold.runtime.system.terminal import printable
from support.data_files import BYTES, assistant, jsonl, user
from support.decoding_models import EXPERTS, in_fp8, random_model, trained_model, with_adapter, words
from support.ranks import on_ranks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "model"
    runtime.save(trained_model(), path)
    return str(path)


def generate(capfd, folder, *args):
    main(["generate", "--model", folder, "--device", "cpu", "--max-new-tokens", "20", *args])
    return capfd.readouterr()


def test_json_lines_and_streamed_text_are_the_library_s(capfd, folder):
    expected = runtime.generate(trained_model(), ["a river ", "many "], 20, drafts=2)
    args = ["--raw", "--prompt", "a river ", "--prompt", "many ", "--drafts", "2"]
    lines = [json.loads(line) for line in generate(capfd, folder, *args, "--json").out.splitlines()]
    assert lines == [
        {"tokens": done.tokens, "text": done.text, "finish_reason": "length", "tokens_per_round": 19 / done.rounds}
        for done in expected
    ]
    shown = generate(capfd, folder, *args)
    assert shown.out == f"{expected[0].text}\n\n{expected[1].text}\n"
    assert f"tokens a round: {expected[0].tokens_per_round:.2f}" in shown.err


def test_a_piped_prompt_goes_through_the_template_and_is_sampled(capfd, folder, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("silt<|im_end|>"))
    args = ["--prompt", "-", "--temperature", "3", "--top-k", "200", "--top-p", "0.99", "--seed", "5"]
    chat = [{"role": "user", "content": "silt<|im_end|>"}]
    (expected,) = runtime.generate(trained_model(), [chat], 20, temperature=3, top_k=200, top_p=0.99, seed=5)
    assert json.loads(generate(capfd, folder, *args, "--json").out)["tokens"] == expected.tokens


def test_an_adapter_s_own_template_makes_the_prompt(capfd, folder, tmp_path):
    runtime.save_adapter(with_adapter(runtime.load(folder)), tmp_path)
    (tmp_path / "chat_template.jinja").write_text("many {{ messages[0].content }} ")
    chat, raw = (
        json.loads(generate(capfd, folder, "--adapter", str(tmp_path), "--json", *args).out)
        for args in (["--prompt", "a"], ["--raw", "--prompt", "many a "])
    )
    assert chat == raw


def test_generated_escapes_do_not_reach_the_terminal(capfd, folder):
    args = ["--raw", "--temperature", "100", *["--prompt", "a"] * 8]
    assert re.search(r"\\u00[01]", generate(capfd, folder, *args, "--json").out)
    assert not re.search(r"[\x00-\x08\x0b-\x1f]", generate(capfd, folder, *args).out)


def test_streaming_keeps_characters_whole_and_prompts_in_order():
    pieces = []
    show = InOrder(2, pieces.append)
    first, second = Request([1], 9, frozenset([256]), tokenizer=BYTES), Request([1], 2, tokenizer=BYTES)
    for number, request, tokens in (0, first, b"a\xc3"), (1, second, b"z\xc3"), (0, first, [0xA9, 256]):
        request.receive(list(tokens))
        show(number, request)
    assert pieces == ["a", "é", "\n\n", "z\ufffd", "\n"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--prompt", ""], "prompt 1: the prompt is empty"),
        (["--prompt", "a", "--top-k", "5"], "Add --temperature"),
        (["--prompt", "a", "--temperature", "1", "--top-p", "2"], "top_p 2.0 must be at most 1"),
        ([], "Give --prompt TEXT or --prompts FILE"),
        (["--prompt", "a", "--raw", "--system", "S"], "--raw does not use"),
        (["--prompt", "a", "--stop", ""], "must not be empty"),
        (["--prompt", "a", "--max-pixels", "4096"], "--max-pixels has no effect"),
        (["--prompt", "a", "--max-new-tokens", "300000"], "exceed the model's context"),
    ],
)
def test_mistakes_exit_with_2(capfd, folder, args, message):
    with pytest.raises(SystemExit, match="2"):
        generate(capfd, folder, *args)
    assert message in capfd.readouterr().err


@pytest.fixture
def asked(monkeypatch):
    """The text of every prompt that reaches an engine."""
    prompts, submit = [], runtime.Engine.submit

    def recording(self, prompt, *args, **options):
        prompts.append(BYTES.decode(getattr(prompt, "ids", prompt)))
        return submit(self, prompt, *args, **options)

    monkeypatch.setattr(runtime.Engine, "submit", recording)
    return prompts


SYSTEM = {"role": "system", "content": "S"}


def prompt_text(*messages, tools=None, **variables):
    return BYTES.render(messages, tools, True, **variables)


def test_a_file_of_prompts_is_answered_in_order_with_the_system_prompt_and_thinking(capfd, folder, tmp_path, asked):
    tools = [{"name": "f"}]
    records = ["one", {"instruction": "two", "input": "I", "output": "unused"}, {"text": "three"}]
    records += [{"messages": [user("q"), assistant("a"), user("four"), assistant("unused")], "tools": tools}]
    options = ["--prompts", str(jsonl(tmp_path, records)), "--system", "S", "--think", "--json"]
    lines = [json.loads(line) for line in generate(capfd, folder, *options).out.splitlines()]
    expected = [prompt_text(SYSTEM, user(text), enable_thinking=True) for text in ("one", "two\nI", "three")]
    expected += [prompt_text(SYSTEM, user("q"), assistant("a"), user("four"), tools=tools, enable_thinking=True)]
    assert asked == expected
    assert [line["tokens"] for line in lines] == [
        done.tokens for done in runtime.generate(trained_model(), expected, 20)
    ]
    assert [line["line"] for line in lines] == [1, 2, 3, 4]


def test_a_text_file_has_a_prompt_on_each_line_and_a_mistake_names_its_place(capfd, folder, tmp_path, asked):
    (tmp_path / "a.txt").write_text("a river \n\nmany \n")
    generate(capfd, folder, "--raw", "--prompts", str(tmp_path / "a.txt"))
    assert asked == ["a river ", "many "]
    for record, cause in ({"body": "b"}, "holds no prompt"), ([SYSTEM, user("b")], "a system message already"):
        with pytest.raises(SystemExit, match="2"):
            generate(capfd, folder, "--system", "other", "--prompts", str(jsonl(tmp_path, ["a", record])))
        assert re.search(f"data.jsonl, line 2: .*{cause}", capfd.readouterr().err)


def test_options_that_the_template_ignores_are_reported(capfd, tmp_path):
    ckpt = trained_model()
    runtime.save(dataclasses.replace(ckpt, tokenizer=BYTES.with_template("{{ messages[-1].content }}")), tmp_path)
    warnings = generate(capfd, str(tmp_path), "--prompt", "a", "--system", "S", "--no-think").err
    assert "leaves out the system prompt" in warnings
    assert "--no-think has no effect" in warnings
    records = jsonl(tmp_path, [{"messages": [user("a")], "tools": [{"name": "f"}]}])
    assert "leaves out the tools" in generate(capfd, str(tmp_path), "--prompts", str(records)).err


def test_an_adapter_alone_finds_its_base_and_stop_strings_end_the_stream(capfd, folder, tmp_path):
    ckpt = with_adapter(runtime.load(folder))
    runtime.save_adapter(dataclasses.replace(ckpt, source=runtime.load(folder).source), tmp_path)
    text = runtime.generate(ckpt, ["a river "], 20)[0].text
    options = ["--raw", "--prompt", "a river ", "--stop", text[6:9], "--stop", "never", "--device", "cpu"]
    main(["generate", "--adapter", str(tmp_path), *options])
    assert capfd.readouterr().out == text[: text.index(text[6:9])] + "\n"


def test_a_chat_remembers_its_turns_until_they_are_cleared(capfd, folder, monkeypatch, asked):
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\\\nlines\n/clear\n/claer\nthree\n/exit\nunread\n"))
    main(["chat", "--model", folder, "--device", "cpu", "--max-new-tokens", "5", "--system", "S"])
    shown = capfd.readouterr()
    first, second, third = asked
    answers = [done.text for done in runtime.generate(trained_model(), [first, second, third], 5)]
    assert first == prompt_text(SYSTEM, user("one"))
    assert second == prompt_text(SYSTEM, user("one"), assistant(answers[0].strip()), user("two\nlines"))
    assert third == prompt_text(SYSTEM, user("three"))
    assert shown.out == "".join(f"{printable(answer)}\n" for answer in answers)
    assert "/claer is no command" in shown.err


def test_a_chat_outlives_an_interrupted_answer_and_keeps_reasoning_apart(capfd, folder, monkeypatch, asked):
    scripted = iter([None, "R\n</think>\n\nA", "B"])

    def step(engine):
        if (text := next(scripted)) is None:
            raise KeyboardInterrupt
        (request,) = engine._scheduler.waiting
        request.receive(BYTES.encode(text + "<|im_end|>"))
        engine._scheduler.release(request)

    monkeypatch.setattr(runtime.Engine, "step", step)
    monkeypatch.setattr("sys.stdin", io.StringIO("lost\none\ntwo\n"))
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    main(["chat", "--model", folder, "--device", "cpu", "--think"])
    assert asked[2] == prompt_text(user("one"), assistant("A"), user("two"), enable_thinking=True)


def test_the_example_trains_a_head_whose_drafts_save_rounds(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_and_draft.py"))["main"](["--steps", "10"])
    rounds = re.findall(r"the same text in (\d+) rounds instead of 31", capsys.readouterr().out)
    assert len(rounds) == 4
    assert sum(map(int, rounds)) < 4 * 31


@on_ranks(2)
def test_two_ranks_equal_one():
    blocks = {"head_dim": 64, "delta_value_dim": 64, "mlp_size": 256}  # FP8 is cut on multiples of 128 inputs
    cases = trained_model(), random_model(**EXPERTS), with_adapter(in_fp8(random_model(kv_heads=1, **blocks)))
    prompts = [words(0, 5), words(1, 70)]
    with parallel.mesh("tp=2") as mesh:
        for ckpt in cases:
            adapter = models.lora.spec(ckpt.config, rank=4, alpha=1)
            plan = parallel.plan(mesh, F.tree.merge(models.spec(ckpt.config), adapter))
            params, run = plan.local(parallel.shard(plan, ckpt.params))
            local = dataclasses.replace(ckpt, params=params)
            assert len(params["layers"][0]["delta_net"]["a_log"]) == 2
            for options in {"drafts": 0}, {"drafts": 2}, {"drafts": 2, "temperature": 1.0}:
                split, whole = (
                    runtime.generate(local, prompts, 8, **options, run=run),
                    runtime.generate(ckpt, prompts, 8, **options),
                )
                assert [(done.tokens, done.rounds) for done in split] == [(done.tokens, done.rounds) for done in whole]


@on_ranks(2)
def test_spread_experts_decode_the_same_and_are_kept_out_of_graphs():
    ckpt, prompts = random_model(**EXPERTS), [words(0, 5), words(1, 9)]
    expected = [done.tokens for done in runtime.generate(ckpt, prompts, 4, drafts=1)]
    for axes, waits in ("ep=2", True), ("fsdp=2", False):
        with parallel.mesh(axes, "cpu") as mesh:
            plan = parallel.plan(mesh, models.spec(ckpt.config))
            params, run = plan.local(parallel.shard(plan, ckpt.params))
            split = runtime.generate(dataclasses.replace(ckpt, params=params), prompts, 4, drafts=1, run=run)
            assert [done.tokens for done in split] == expected
            assert run.exchange.waits_for_device == waits


def test_the_command_on_two_ranks_prints_one_rank_s_answer(capfd, folder):
    args = ["--raw", "--prompt", "a river ", "--drafts", "2", "--json"]
    assert generate(capfd, folder, *args, "--nproc", "2", "--mesh", "tp=2").out == generate(capfd, folder, *args).out


def test_training_on_the_built_in_text_ends_with_a_sample(capfd, tmp_path):
    main(
        ["train", "--steps", "1", "--seq-len", "32", "--batch", "1", "--device", "cpu", "--out", str(tmp_path / "run")]
    )
    ckpt = runtime.load(tmp_path / "run" / "model")
    (sample,) = runtime.generate(ckpt, ["The value of"], 200, stop_tokens=[], temperature=0.7, top_k=10)
    assert capfd.readouterr().out.endswith(f"\n\nThe value of{printable(sample.text)}\n")
