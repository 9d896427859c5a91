import gc
import hashlib
import json
import logging
import os
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from deltafold import runtime
from deltafold.functional import InputError
from deltafold.runtime import Settings
from deltafold.runtime.cli import main
from deltafold.runtime.cli.decisions import show
from deltafold.runtime.decisions import evaluation
from deltafold.runtime.decisions.model import DecisionModel
from deltafold.runtime.decisions.prompt import encode
from deltafold.runtime.decisions.questions import Question
from support.decision_cases import KILN, case, questions_of, read_jsonl, write_jsonl
from support.oracles import oracle_logits, random_qwen
from support.runs import small_model


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained.folder, tmp_path / "adapter")


def printed(capsys, *args):
    capsys.readouterr()
    main([*map(str, args)])
    return capsys.readouterr().out


@pytest.mark.parametrize("attention", ["causal", "bidirectional"])
def test_training_and_compare_agree_with_transformers_and_peft(run_training, data, tmp_path, attention):
    import peft

    folder, tokenizer = tmp_path / "model", runtime.Tokenizer.byte_level()
    # In the last block, attention would give a prompt's last token the same result either way.
    oracle = random_qwen(folder, vocab_size=272, layer_types=["full_attention", "linear_attention"])
    tokenizer.save(folder)
    config = json.loads((folder / "config.json").read_text()) | {"jev_prompt_attention": attention}
    (folder / "config.json").write_text(json.dumps(config))
    oracle.set_attn_implementation("sdpa")
    for module in oracle.modules():
        if hasattr(module, "q_proj"):
            module.is_causal = attention == "causal"

    result = run_training(tmp_path / "run", model=folder, eval_data=data / "test.jsonl", steps=1, batch=1)
    out = tmp_path / "comparison"
    metrics = runtime.compare(Settings(model=folder, adapter=result.folder, data=data / "test.jsonl", out=out))
    questions, predictions = questions_of(*read_jsonl(data / "test.jsonl")), read_jsonl(out / "predictions.jsonl")
    for name, loss in ("base", "initial_eval_loss"), ("adapter", "eval_loss"):
        oracle = oracle if name == "base" else peft.PeftModel.from_pretrained(oracle, result.folder).eval()
        for question, (ids, *_), row in zip(questions, encode(tokenizer, questions), predictions, strict=True):
            with torch.no_grad():
                expected = oracle_logits(oracle, ids.tolist())[-1, 65 : 65 + len(question.options)].softmax(0).tolist()
            assert row[name]["probabilities_t1"] == pytest.approx(expected + [0] * (26 - len(expected)), abs=2e-5)
        assert metrics["results"][name]["mean_soft_ce"] == pytest.approx(result.metrics[loss], rel=1e-5)
    assert metrics["probability_shift"]["max"] > 1e-2


def test_compare_prints_what_it_writes(adapter, data, tmp_path, capsys):
    command = ["compare", "--adapter", adapter, "--data", data / "test.jsonl", "--out"]
    metrics = json.loads(printed(capsys, *command, tmp_path / "first", "--json"))
    assert metrics == json.loads((tmp_path / "first" / "metrics.json").read_text())
    for name, path in ("data", data / "test.jsonl"), ("adapter", adapter / "adapter_model.safetensors"):
        assert metrics[f"{name}_sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert metrics["overlap"] == {"checked": True, "same_evidence": 0}
    nll = f"{metrics['results']['adapter']['nll']:.3f}"
    assert nll in printed(capsys, *command, tmp_path / "second")
    assert nll in (tmp_path / "second" / "report.html").read_text()


def test_compare_refuses_and_writes_nothing(adapter, data, tmp_path):
    def refused(message, train_data=(), **options):
        settings = Settings(**{"adapter": adapter, "data": data / "test.jsonl", "out": tmp_path / "out"} | options)
        with pytest.raises(InputError, match=message):
            runtime.compare(settings, train_data)
        assert not (tmp_path / "out").exists()

    refused("Give --adapter", adapter=None)
    refused("Give --data", data=None)
    refused("--lr is an option of training", lr=1)
    refused("already exists", out=adapter)
    refused("not a folder that you may write to", out=data / "test.jsonl" / "out")
    refused("no gold", data=write_jsonl(tmp_path / "soft.jsonl", [case(target={"x": 1})]))
    refused(r"train\.jsonl, line 1: .*training case", data=data / "train.jsonl")
    refused(r"test\.jsonl, line 1: .*kiln\.jsonl, line 1", write_jsonl(tmp_path / "kiln.jsonl", [KILN]))
    weights = adapter / "adapter_model.safetensors"
    save_file({name: torch.full_like(x, 1e30) for name, x in load_file(weights).items()}, weights)
    refused("line 1, question 'desk': the model's scores are not finite")


def test_an_adapter_of_unknown_training_is_said_to_be_unchecked(adapter, data, tmp_path, caplog):
    (adapter / "training_cases.json").unlink()
    metrics = runtime.compare(Settings(adapter=adapter, data=data / "test.jsonl", out=tmp_path / "out"))
    assert not metrics["overlap"]["checked"] and "--train-data" in caplog.text


def test_decide_uses_what_calibrate_fitted_also_after_a_merge(adapter, data, tmp_path, capsys):
    files = ["--adapter", adapter, "--data", data / "test.jsonl", "--json"]
    before = list(map(json.loads, printed(capsys, "decide", *files).splitlines()))
    temperatures = json.loads(printed(capsys, "calibrate", *files))["temperature_by_type"]
    assert abs(temperatures["choice"] - 1) > 0.1
    main(["export", "--model", "tiny", "--adapter", str(adapter), "--out", str(tmp_path / "merged")])
    merged = Settings(model=tmp_path / "merged", data=data / "test.jsonl", out=tmp_path / "answers.jsonl")
    assert runtime.decide(merged) == read_jsonl(tmp_path / "answers.jsonl")
    for after in (
        read_jsonl(tmp_path / "answers.jsonl"),
        map(json.loads, printed(capsys, "decide", *files).splitlines()),
    ):
        for old, new in zip(before, after, strict=True):
            scaled = torch.tensor(list(old["probabilities"].values())).log() / temperatures[old["type"]]
            assert list(new["probabilities"].values()) == pytest.approx(scaled.softmax(0).tolist(), abs=1e-4)
            assert new["answer"] == old["answer"]
    with pytest.raises(InputError, match="also a training case"):
        runtime.calibrate(Settings(model=tmp_path / "merged", data=data / "train.jsonl", out=tmp_path / "again"))


def test_temperatures_are_stale_after_each_training_until_refitted(run_training, adapter, tmp_path, caplog):
    def decided(**options):
        caplog.clear()
        runtime.decide(Settings(data=kiln, **options))
        assert caplog.text.count("second pass is not offered") == 1
        return "stale" if "fitted before this training" in caplog.text else "fresh"

    base, merged, kiln = tmp_path / "base", tmp_path / "merged", write_jsonl(tmp_path / "kiln.jsonl", [KILN])
    runtime.save(runtime.load("tiny"), base)
    published = {"letter_token_ids": list(range(65, 91)), "temperature_by_type": {"choice": 2}, "auto_think": {}}
    (base / "decision_config.json").write_text(json.dumps(published))
    runtime.save(runtime.load(base, adapter=adapter), merged)
    tuned = [{"model": base, "adapter": adapter}, {"model": merged}]
    assert [decided(model=base), *(decided(**options) for options in tuned)] == ["fresh", "stale", "stale"]
    foreign = shutil.copytree(adapter, tmp_path / "foreign", ignore=shutil.ignore_patterns("training_cases.json"))
    shutil.copy(base / "decision_config.json", foreign)
    assert decided(model=base, adapter=foreign) == "stale"
    (foreign / "decision_config.json").write_text(json.dumps(published | {"temperature_by_type": {"choice": 3}}))
    assert decided(model=base, adapter=foreign) == "fresh"
    runtime.calibrate(Settings(data=kiln, **tuned[0]))
    runtime.calibrate(Settings(data=kiln, **tuned[1], out=merged))
    assert [decided(**options) for options in tuned] == ["fresh", "fresh"]

    again = run_training(tmp_path / "again", model=merged, steps=1, batch=1).folder
    runtime.save(runtime.load(merged, adapter=again), tmp_path / "twice")
    assert decided(model=merged, adapter=again) == decided(model=tmp_path / "twice") == "stale"


def test_a_calibration_may_be_named_by_a_string(tmp_path):
    kiln = Settings(data=write_jsonl(tmp_path / "kiln.jsonl", [KILN]))
    cold = {"format": "deltafold", "letter_token_ids": list(range(65, 91)), "temperature_by_type": {"choice": 1e-6}}
    (tmp_path / "decision_config.json").write_text(json.dumps(cold))
    assert runtime.decide(kiln, str(tmp_path))[0]["confidence"] == 1


def test_calibrate_replaces_only_the_file_that_it_read(adapter, data, tmp_path):
    (tmp_path / "decision_config.json").write_text("another model's")
    with pytest.raises(InputError, match="already exists"):
        runtime.calibrate(Settings(adapter=adapter, data=data / "test.jsonl", out=tmp_path))
    with pytest.raises(InputError, match="give --out"):
        runtime.calibrate(Settings(data=data / "test.jsonl"))
    kiln = Settings(adapter=adapter, data=write_jsonl(tmp_path / "kiln.jsonl", [KILN]))
    first, second = runtime.calibrate(kiln), runtime.calibrate(kiln)
    assert second["before_loss"] == first["after_loss"] < first["before_loss"]


def test_a_full_disk_keeps_the_earlier_calibration(adapter, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    kiln = Settings(adapter=adapter, data=write_jsonl(tmp_path / "kiln.jsonl", [KILN]))
    runtime.calibrate(kiln)
    before = {path: path.read_bytes() for path in adapter.iterdir()}
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(InputError, match="No space left"):
        runtime.calibrate(kiln)
    assert {path: path.read_bytes() for path in adapter.iterdir()} == before


def test_decide_answers_repeats_and_keeps_text_as_text(tmp_path, capsys):
    path = write_jsonl(tmp_path / "cases.jsonl", [case(criteria=["[red]x", "\x1b[2Jy"])] * 2)
    _, first, second = printed(capsys, "decide", "--data", path).splitlines()
    assert "[red]x" in first and "\\x1b[2Jy" in first and second == first.replace("line 1", "line 2")


def test_decide_holds_few_questions_at_once_and_checks_all_before_loading(tmp_path, monkeypatch):
    cases = [case(f"evidence {'!' * (number * 5 % 7)}") for number in range(7)]
    settings = Settings(model=small_model(tmp_path / "model"), data=write_jsonl(tmp_path / "cases.jsonl", cases))
    at_once = runtime.decide(settings)

    def count_questions():
        return sum(type(thing) is Question for thing in gc.get_objects())

    held = []
    score, before = DecisionModel.logits, count_questions()
    monkeypatch.setattr(evaluation, "_QUESTIONS_IN_MEMORY", 3)
    monkeypatch.setattr(DecisionModel, "logits", lambda *args: held.append(count_questions() - before) or score(*args))
    for answer, expected in zip(runtime.decide(settings), at_once, strict=True):
        assert answer["source"] == expected["source"]
        assert answer["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-6)
    assert len(held) == 3 and max(held) <= 3

    monkeypatch.delattr(evaluation, "load")
    write_jsonl(tmp_path / "cases.jsonl", [*cases, case("x" * 9000)])
    with pytest.raises(InputError, match=r"line 8.* over the limit"):
        runtime.decide(settings)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_that_is_not_utf8(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("deltafold"), "propagate", False)  # pytest-xdist cannot send such a name
    data, out = (tmp_path / os.fsdecode(name) for name in (b"caf\xe9.jsonl", b"r\xe9ponses.jsonl"))
    write_jsonl(data, [case("Grüße", criteria=["é", "y"])])
    assert "caf\\udce9.jsonl, line 1" in printed(capsys, "decide", "--data", data)
    printed(capsys, "decide", "--data", data, "--out", out)
    (answer,) = read_jsonl(out)
    assert answer["source"] == f"{data}, line 1" and list(answer["probabilities"]) == ["é", "y"]


def test_table_cells_stay_text_and_line_up(capsys):
    show([["名前", "x"], ["[red]a\x1b\nb", "y"]])
    assert capsys.readouterr().out == "名前          x\n[red]a\\x1b b  y\n"
