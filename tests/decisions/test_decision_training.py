import dataclasses
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from deltafold import runtime
from deltafold.functional import InputError
from deltafold.runtime import Settings
from deltafold.runtime.cli import main
from deltafold.runtime.decisions.audit import audit_trainable, checksums, require_unchanged
from deltafold.runtime.decisions.batches import QuestionSet
from deltafold.runtime.decisions.objective import Decision
from deltafold.runtime.decisions.prompt import encode
from deltafold.runtime.objectives.protocol import bound
from support.decision_cases import KILN, PLOT, case, questions_of, read_jsonl, varied_cases, write_jsonl
from support.ranks import run_on

EXAMPLES = Path(__file__).parents[2] / "examples"
MIXERS = {"q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"}


def adapter_of(out):
    return load_file(out / "adapter" / "adapter_model.safetensors")


def curve(out):
    names = ("loss", "grad_norm", "soft_target_mode_agreement", "eval_loss", "initial_eval_loss")
    return [{name: row[name] for name in names if name in row} for row in read_jsonl(out / "metrics.jsonl")]


def assert_same_run(first, second):
    torch.testing.assert_close(curve(first), curve(second), rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(adapter_of(first), adapter_of(second), rtol=1e-4, atol=1e-5)


def question_set(records):
    questions = questions_of(*records)
    return QuestionSet(questions, encode(runtime.Tokenizer.byte_level(), questions), range(65, 91), False)


def test_a_run_has_the_recipes_adapter_and_reports_its_audit(trained):
    settings = json.loads((trained.folder / "adapter_config.json").read_text())
    assert [settings[name] for name in ("r", "lora_alpha", "lora_dropout")] == [16, 32, 0.05]
    tensors = adapter_of(trained.out)
    assert {name.split(".")[-3] for name in tensors} == MIXERS
    assert all(tensor.any() for tensor in tensors.values())
    validation, rows = json.loads((trained.out / "validation.json").read_text()), curve(trained.out)
    assert validation["trainable"]["parameters"] == sum(tensor.numel() for tensor in tensors.values())
    assert (validation["before_loss"], validation["after_loss"]) == (rows[0]["initial_eval_loss"], rows[1]["eval_loss"])


def test_defaults_are_the_recipes():
    defaults = bound(Decision(), Settings(data="x"), None).defaults()
    names = ("steps", "batch", "accumulate", "lr", "schedule", "warmup", "save_every", "seq_len")
    assert [defaults[name] for name in names] == [120, 2, 4, 1e-4, "constant", 0, 50, 8192]


def test_accumulation_of_four_equals_the_large_batch_with_dropout_on(run_training, trained, data, tmp_path):
    run_training(tmp_path, batch=1, accumulate=4, eval_data=data / "test.jsonl")
    assert_same_run(tmp_path, trained.out)


def test_resume_equals_the_unbroken_run_and_refuses_other_targets(run_training, trained, data, tmp_path):
    out, held_out = tmp_path / "run", data / "test.jsonl"
    stopped = run_training(out, on_step=lambda metrics: True, eval_data=held_out)
    with pytest.raises(InputError, match="also a training case"):  # a checkpoint knows its cases too
        runtime.compare(Settings(model=stopped.folder, data=data / "train.jsonl", out=tmp_path / "comparison"))
    first, *rest = read_jsonl(data / "train.jsonl")
    changed = write_jsonl(tmp_path / "changed.jsonl", [first | {"targets": {"q": {"w": 1}}}, *rest])
    with pytest.raises(InputError, match="--data gives other"):
        run_training(out, resume=True, eval_data=held_out, data=changed)
    run_training(out, resume=True, eval_data=held_out)
    assert not torch.distributed.is_initialized()
    assert curve(out) == curve(trained.out)
    torch.testing.assert_close(adapter_of(out), adapter_of(trained.out), rtol=0, atol=0)


def train_and_compare(settings, adapter):
    """The comparison is of the given adapter, and has an odd number of questions, so one rank runs out."""
    runtime.train(settings)
    shared = {"model": settings.model, "mesh": settings.mesh, "data": settings.eval_data, "batch": 2}
    runtime.compare(Settings(**shared, adapter=adapter, out=Path(settings.out, "comparison")))


def on_each_mesh(settings, adapter, meshes):
    for mesh, batch in meshes.items():
        train_and_compare(dataclasses.replace(settings, mesh=mesh, batch=batch, out=f"{settings.out}-{mesh}"), adapter)


@pytest.mark.parametrize(("model", "meshes"), [("tiny", {"sp=2": 4}), ("tiny-moe", {"fsdp=2,ep=2": 2, "tp=2": 4})])
def test_two_ranks_equal_one_in_training_and_in_compare(trained, tmp_path, model, meshes):
    one = tmp_path / "run"
    settings = dataclasses.replace(trained.settings, model=model, lora_targets="language-linear", out=one)
    train_and_compare(settings, one / "adapter")
    run_on(2, on_each_mesh, settings, one / "adapter", meshes)
    for two in (tmp_path / f"run-{mesh}" for mesh in meshes):
        assert_same_run(two, one)
        expected, actual = (read_jsonl(out / "comparison" / "predictions.jsonl") for out in (one, two))
        assert [row.pop("case_id") + row.pop("question_id") for row in actual] == [
            row.pop("case_id") + row.pop("question_id") for row in expected
        ]
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
        assert (two / "adapter" / "training_cases.json").exists() and (two / "validation.json").exists()


def test_steps_are_full_unpadded_and_see_each_question_once_an_epoch():
    data = question_set(varied_cases(6, seed=0))
    steps = [data.batch(step, rows=4, seed=0) for step in range(3)]
    seen = [question.case.id for step in steps for question in step.questions]
    assert len(set(seen[:6])) == len(set(seen[6:])) == 6 and seen[:6] != seen[6:]
    parts = steps[0].micro_batches(2)
    assert sum(part.batch.tokens.numel() for part in parts) == sum(len(prompt.ids) for prompt in steps[0].prompts)


def test_a_held_out_share_keeps_the_questions_on_one_evidence_together():
    data = question_set([KILN, PLOT, case(PLOT["state"], gold="x")])
    sizes = {tuple(map(len, data.split(1, seed))) for seed in range(8)}
    assert sizes == {(3, 1), (1, 3)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "needs --data"),
        ({"lora_rank": 0}, "never the whole model"),
        ({"mtp_depth": 1}, "--mtp-depth has no effect"),
        ({"weighting": "sample"}, "--weighting has no effect"),
        ({"lora_targets": "lm_head", "model": "tiny-moe"}, "lm_head"),
        ({"lora_targets": "q_proj,mtp.*"}, "MTP head"),
        ({"seq_len": 100}, "line 1, question 'q': the prompt has"),
    ],
)
def test_what_cannot_be_a_decision_run_is_refused(run_training, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        run_training(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_held_out_cases_must_not_be_trained_on(run_training, data, tmp_path):
    with pytest.raises(InputError, match="overlap in 6 of 6 cases"):
        run_training(tmp_path, eval_data=data / "train.jsonl")


@pytest.mark.parametrize("path", ["layers.0.mlp.down.weight", "head.weight", "mtp.0.join.lora.fc.a"])
def test_the_audit_refuses_all_but_the_blocks_adapter(path):
    with pytest.raises(InputError, match=f"{path} would train"):
        audit_trainable({"layers.0.mlp.down.lora.down_proj.a": (2, 3), path: (2, 3)})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_the_audit_sees_any_flipped_bit_and_a_swap(dtype):
    weight = torch.arange(1.0, 7).view(2, 3).to(dtype)
    before = checksums({"w": weight})
    require_unchanged(before, {"w": weight.clone()})
    changed = [weight.view(torch.uint8).flip(0), *(weight.view(torch.uint8).clone() for _ in range(8 * dtype.itemsize))]
    for bit, damaged in enumerate(changed[1:]):
        damaged[1, bit // 8] ^= 1 << bit % 8
    for damaged in changed:
        with pytest.raises(RuntimeError, match="frozen weights changed"):
            require_unchanged(before, {"w": damaged.view(dtype)})


def test_a_run_that_changes_a_frozen_weight_fails_its_audit(run_training, tmp_path, monkeypatch):
    def careless(self, params, batch, *, run):
        params["norm"].add_(1e-3)
        return loss(self, params, batch, run=run)

    loss = Decision.loss
    monkeypatch.setattr(Decision, "loss", careless)
    with pytest.raises(RuntimeError, match="first norm"):
        run_training(tmp_path, steps=1, batch=1)


@pytest.mark.parametrize(("recipe", "model"), [("decision-lora-4b", "tiny"), ("decision-lora-35b-a3b", "tiny-moe")])
def test_the_recipes_run(data, tmp_path, recipe, model):
    files = [f"--data={data}/train.jsonl", f"--eval-data={write_jsonl(tmp_path / 'dev.jsonl', [KILN])}"]
    small = [f"--model={model}", "--nproc=1", "--mesh=fsdp=1", "--steps=1", "--batch=1", "--accumulate=1"]
    main(["train", str(EXAMPLES / "recipes" / f"{recipe}.yaml"), *files, *small, f"--out={tmp_path}/run"])
    assert json.loads((tmp_path / "run" / "validation.json").read_text())["after_loss"] > 0


def test_the_clinc150_example_learns_a_task_of_the_same_layout(tmp_path):
    from runpy import run_path

    def rows(*numbers):
        return [[f"{n} {word * 12}", intent] for n in numbers for word, intent in (("$", "pay"), ("z", "sleep"))]

    splits = {"train": rows(*range(5)), "val": rows(0), "test": [row for row in rows(7, 8, 9) for _ in range(10)]}
    (tmp_path / "data_small.json").write_text(json.dumps(splits))
    (tmp_path / "domains.json").write_text(json.dumps({"my_bank": ["pay"], "home": ["sleep"]}))
    small = ["--model=tiny", "--lora-targets=attention", "--steps=12", "--lr=3e-3", "--batch=2", "--accumulate=1"]
    run_path(EXAMPLES / "clinc150.py")["main"]([str(tmp_path), str(tmp_path / "out"), *small])
    assert len(read_jsonl(tmp_path / "out" / "train.jsonl")) == 8
    results = json.loads((tmp_path / "out" / "comparison" / "metrics.json").read_text())["results"]
    assert (results["base"]["correct"], results["adapter"]["correct"], results["adapter"]["total"]) == (3, 6, 6)
