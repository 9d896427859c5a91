"""A model, an optimizer, a choice of leaves, records and an objective that a script gives the trainer."""

import copy
import dataclasses
import json
import os
import re
import runpy
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.runtime.training.given import describe_objective
from support.data_files import jsonl
from support.model_folders import assert_same_bytes, read_settings, read_tensors
from support.ranks import quick_start
from support.runs import assert_identical, command, leaves, logged, stop_after


@pytest.fixture
def records(texts):
    return [json.loads(line) for line in texts.read_text().splitlines()]


@pytest.fixture
def scripted(settings):
    """Settings that leave the model and the data to the script."""
    return partial(settings, model="tiny", data=None)


def resuming(settings):
    return dataclasses.replace(settings, resume=True)


def changed(checkpoint):
    return dataclasses.replace(checkpoint, params=checkpoint.params | {"norm": checkpoint.params["norm"] + 0.1})


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2, "dtype": "bfloat16"}, {"precision": "lean"}])
def test_arguments_give_the_run_that_the_options_do(settings, scripted, dense, records, options):
    expected = runtime.train(settings(freeze="layers.0", beta2=0.9, **options))
    moments = torch.bfloat16 if "precision" in options else torch.float32
    model, run = runtime.load(dense), scripted(**options)
    arguments = {
        "model": model,
        "optimizer": lambda rate: F.adamw(rate, b2=0.9, weight_decay=0, moment_dtype=moments),
        "trainable": lambda path, leaf: not path.startswith("layers.0."),
    }
    runtime.train(run, on_step=stop_after(1), data=iter(records), **arguments)
    result = runtime.train(resuming(run), data=iter(records), **arguments)
    assert_same_bytes(read_tensors(result.folder), read_tensors(expected.folder))
    assert_identical(F.tree.paths(model.params), leaves(dense))
    assert result.settings.model == str(dense) and not (result.out / "initial-model").exists()


def test_a_config_trains_as_a_preset_does_and_its_run_stands_alone(scripted, dense, texts, capsys):
    config, run = runtime.load(dense).config, scripted(data=texts, seed=5, lr=None)
    whole = runtime.train(scripted(data=texts, seed=5, model=dense))  # whose weights were drawn from that seed
    out = runtime.train(run, on_step=stop_after(1), model=config).out
    assert leaves(out / "checkpoints/step-1").keys() == leaves(dense).keys()
    shutil.move(out, "moved")
    assert command(capsys, "train", "--out", "moved", "--resume", "--device", "cpu")[0] == 0
    assert_same_bytes(read_tensors(Path("moved/model")), read_tensors(whole.folder))


def test_an_edited_checkpoint_with_an_adapter_is_the_base_of_its_result(scripted, dense, records):
    base = changed(runtime.load(dense))
    adapter = F.tree.map(lambda leaf: leaf + 0.01, models.lora.init(base.config, 2))
    model, run = dataclasses.replace(base, params=models.lora.attach(base.params, adapter)), scripted(eval_split=19)
    runtime.train(run, on_step=stop_after(1), model=model, data=records)
    with pytest.raises(F.InputError, match="another adapter attached"):
        other = models.lora.attach(base.params, models.lora.init(base.config, 2))
        runtime.train(resuming(run), model=dataclasses.replace(base, params=other), data=records)
    result = runtime.train(resuming(run), model=model, data=records)
    named = read_settings(result.folder, "adapter_config.json")["base_model_name_or_path"]
    assert_identical(leaves(named), F.tree.paths(base.params))
    assert_identical(leaves(named, adapter=result.out / "initial-adapter"), F.tree.paths(model.params))
    assert read_tensors(result.folder).keys() == read_tensors(result.out / "initial-adapter").keys()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_attached_adapter_of_mixed_ranks_and_scales_resumes(scripted, moe, records, dtype):
    base = runtime.load(moe, dtype)
    wide = models.lora.init(base.config, 4, alpha=3, targets="q_proj,o_proj", dtype=dtype)
    narrow = models.lora.init(base.config, 2, alpha=7, targets="experts.down_proj", dtype=dtype)
    adapter = F.tree.map(lambda leaf: leaf + 0.01, F.tree.merge(wide, narrow))
    model, run = dataclasses.replace(base, params=models.lora.attach(base.params, adapter)), scripted()
    unbroken = runtime.train(scripted(), model=model, data=records)
    runtime.train(run, on_step=stop_after(1), model=model, data=records)
    result = runtime.train(resuming(run), model=model, data=records)
    assert_same_bytes(read_tensors(result.folder), read_tensors(unbroken.folder))


def test_evaluate_takes_a_model_and_records(scripted, dense, texts, records):
    scoring = runtime.Settings(seq_len=40, device="cpu", seed=5)
    expected = runtime.evaluate(dataclasses.replace(scoring, model=dense, data=texts))
    model = runtime.load(dense)
    assert runtime.evaluate(scoring, model=model, data=records) == expected
    assert runtime.evaluate(scoring, model=model.config, data=iter(records)) == expected
    assert runtime.evaluate(scoring, model=changed(model), data=records)["loss"] != expected["loss"]
    adapter = runtime.train(scripted(lora_rank=2), model=model, data=records).folder
    adapted = runtime.evaluate(dataclasses.replace(scoring, model=dense, adapter=adapter), data=records)
    assert runtime.evaluate(scoring, model=runtime.load(dense, adapter=adapter), data=records) == adapted != expected


def test_a_resume_notices_other_arguments(scripted, dense, records):
    def plain_descent(size):
        def update(grads, state, params):
            return F.tree.map(lambda grad: -size * grad, grads), {"taken": state["taken"] + 1}

        return lambda rate: (lambda params: {"taken": 0}, update)

    model, run = changed(runtime.load(dense)), scripted()
    arguments = {"model": model, "data": records, "optimizer": plain_descent(0.1), "trainable": lambda _, x: x.ndim > 1}
    out = runtime.train(run, on_step=stop_after(1), **arguments).out
    for change, message in [
        ({"optimizer": plain_descent(0.2)}, "`optimizer` given in Python was one with size=0.1 and is now .*0.2"),
        ({"optimizer": lambda rate: F.adamw(rate)}, "is now one with .*b1=0.9"),
        ({"optimizer": lambda rate: (lambda _: {}, plain_descent(0.1)(rate)[1])}, "Is `optimizer` the one"),
        ({"optimizer": None}, "is now unset"),
        ({"trainable": lambda _, leaf: leaf.ndim == 1}, "`trainable` given in Python was a choice of"),
        ({"data": records[1:]}, "`data` given in Python has other records"),
        ({"model": changed(model)}, "`model` has another config, tokenizer or weights"),
        ({"model": dataclasses.replace(model.config, norm_eps=0.1)}, "`model` has another config"),
    ]:
        with pytest.raises(F.InputError, match=message) as refusal:
            runtime.train(resuming(run), **arguments | change)
        assert "--" not in str(refusal.value)
    for stop in stop_after(2), None:
        runtime.train(resuming(run), on_step=stop, **arguments | {"model": None})
    assert runtime.load_state(out / "checkpoints/step-3")["optimizer"]["inner"][1] == {"taken": 3}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizer": F.adamw(1e-3)}, "`optimizer` must be a function like .* not an optimizer that is already made"),
        ({"optimizer": lambda: None}, r"not one that takes \(\)"),
        ({"optimizer": lambda rate: F.adamw}, r"the result of `optimizer\(rate\)` must be a pair"),
        ({"optimizer": lambda rate: (lambda params: {"seen": set()}, F.sgd(rate)[1])}, "state of `optimizer`"),
        ({"optimizer": torch.optim.AdamW}, "Those of torch.optim and optax cannot be used"),
        ({"optimizer": lambda rate: F.adamw(rate)[::-1]}, r"`init\(params\)` failed"),
        ({"optimizer": lambda rate: F.adamw(0.1 * rate)}, "a function of the steps taken, not as a number"),
        ({"loss": lambda params, batch: 0}, r"`loss` must be a function like .* takes \(params, batch\)"),
        ({"model": models.Config(vocab_size=272, hidden_size=8, blocks=())}, "`model` has no blocks"),
        ({"trainable": lambda path: True}, "`trainable` must be a function like"),
        ({"trainable": lambda path, leaf: False}, "`trainable` leaves nothing to train"),
        ({"trainable": lambda path, leaf: leaf.sum() > 0}, "it is not shown the values"),
        ({"on_step": lambda metrics, model, more: None}, "`on_step` must be a function like"),
        ({"data": [{"text": "a"}, {"text": object()}]}, r"data\[1\]"),
        ({"data": [{"text": "a"}, {"input_ids": [1, 9999]}]}, r"data\[1\]"),
        ({"data": [{"frage": "a", "antwort": "b"}]}, r"data\[0\]"),
        ({"data": "texts.jsonl"}, "data must be an iterable of records"),
        ({"model": "tiny"}, "`model` must be a models.Config or a runtime.Checkpoint, not str"),
        ({"model": runtime.Checkpoint(models.preset("tiny"), {})}, "its params lack it"),
        ({"objective": runtime.Objective}, "`objective` cannot be made as it is"),
    ],
)
def test_a_wrong_argument_is_refused_in_pythons_words(scripted, dense, records, arguments, message):
    with pytest.raises(F.InputError, match=message) as refusal:
        runtime.train(scripted(), **{"model": changed(runtime.load(dense)), "data": records} | arguments)
    assert "--" not in str(refusal.value) and os.listdir() == []


@pytest.mark.parametrize(
    "given",
    [{"model": models.preset("tiny")}, {"optimizer": F.adamw}, {"optimizer": F.sgd(0.1)}, {"data": [{"text": "a"}]}],
)
def test_an_object_among_the_settings_is_sent_to_its_argument(given):
    with pytest.raises(F.InputError, match=rf"runtime\.train\(settings, {next(iter(given))}=\.\.\.\)"):
        runtime.Settings(**given)


def test_a_loss_that_is_no_scalar_is_refused(settings):
    with pytest.raises(F.InputError, match=r"`loss` must return a scalar .* shape \(2,\)"):
        runtime.train(settings(), loss=lambda config, params, batch, **_: params["norm"][:2])


def test_a_loss_of_one_element_is_a_scalar_and_its_metrics_may_have_any_name(settings):
    def loss(config, params, batch, shape):
        return models.loss(config, params, batch)[0].reshape(shape), {"expert_load": torch.tensor(2.0)}

    boxed, plain = (runtime.train(settings(eval_split=2), partial(loss, shape=shape)) for shape in ((1,), ()))
    assert logged(boxed.out, "loss", "expert_load") == [(value, 2) for value in logged(plain.out, "loss")]
    assert boxed.metrics["eval_loss"] == plain.metrics["eval_loss"]


@pytest.mark.parametrize(
    ("answer", "steps"), [(np.True_, 1), (torch.tensor(True), 1), (np.False_, 2), (12, 2), (torch.ones(2).bool(), 2)]
)
def test_a_callback_stops_the_run_with_a_true_of_any_library(settings, answer, steps):
    assert runtime.train(settings(steps=2), on_step=lambda metrics: answer).metrics["step"] == steps


@pytest.mark.parametrize(
    ("one", "other"), [(np.int64(1), np.int64(2)), ({"a", "b"}, {"a", "c"}), (partial(min, 1), partial(max, 1))]
)
def test_a_resume_can_tell_an_objectives_fields_apart(one, other):
    described = [describe_objective(SelfTraining(field)) for field in (one, copy.deepcopy(one), other)]
    assert described[0] == described[1] != described[2]


def test_a_callback_that_raises_loses_no_step(settings):
    def fail_at_2(metrics):
        if metrics["step"] == 2:
            raise KeyError("mine")

    run = settings(steps=4, save_every=0)
    with pytest.raises(KeyError, match="mine"):
        runtime.train(run, on_step=fail_at_2)
    assert os.listdir(Path(run.out, "checkpoints")) == ["step-2"]
    resumed, unbroken = runtime.train(dataclasses.replace(run, resume=True)), runtime.train(settings(steps=4))
    assert_identical(leaves(resumed.folder), leaves(unbroken.folder))


def test_a_layer_that_is_not_registered_is_refused_before_the_run(scripted, dense, records):
    config = dataclasses.replace(runtime.load(dense).config, blocks=((dataclasses.replace(models.MLP, name="mine"),),))
    with pytest.raises(F.InputError, match=r"not registered: 'mine'.* models\.register") as refusal:
        runtime.train(scripted(), model=config, data=records)
    assert "--" not in str(refusal.value) and os.listdir() == []


def test_an_argument_and_the_setting_that_it_replaces_are_refused_together(settings, dense, records):
    for arguments in {"model": runtime.load(dense)}, {"data": records}, {"optimizer": F.sgd}:
        with pytest.raises(F.InputError, match=rf"`{next(iter(arguments))}` takes the place of `Settings\."):
            runtime.train(settings(weight_decay=0.1), **arguments)


def test_the_average_that_an_optimizer_keeps_is_saved(settings):
    seen = []
    result = runtime.train(
        settings(),
        on_step=lambda metrics, model: seen.append(F.tree.map(torch.clone, model.params)),
        optimizer=lambda rate: F.average_weights(F.adamw(rate), decay=1),
    )
    mean = F.tree.map(lambda *steps: torch.stack(steps).mean(0), *seen)
    torch.testing.assert_close(leaves(result.out / "average"), F.tree.paths(mean))


def test_a_callback_sees_the_model_of_its_step_and_generates_from_it(settings, monkeypatch):
    from deltafold.runtime.training.worker import Worker

    monkeypatch.setattr(Worker, "reads_late", property(lambda _: True, lambda *_: None), raising=False)
    seen = {}

    def on_step(metrics, model):
        answers = model.generate(["fold"], 5)[0].tokens, runtime.generate(model, ["fold"], 5)[0].tokens
        seen[metrics["step"]] = F.tree.paths(F.tree.map(torch.clone, model.params)), answers

    result = runtime.train(settings(lr=0.05, save_every=2), on_step=on_step)
    shorter = runtime.train(settings(lr=0.05), on_step=lambda metrics, model: model.step == 1)
    for step, folder in (1, shorter.folder), (3, result.folder):
        assert_identical(seen[step][0], leaves(folder))
        assert seen[step][1] == (runtime.generate(runtime.load(folder), ["fold"], 5)[0].tokens,) * 2
    assert logged(result.out, "loss") == logged(runtime.train(settings(lr=0.05)).out, "loss")

    defaults = []
    runtime.train(settings(steps=1), on_step=lambda metrics, extra="mine": defaults.append(extra))
    assert defaults == ["mine"]


@dataclasses.dataclass(frozen=True)
class SelfTraining(runtime.Objective):
    """Learns the model's own continuation of each text."""

    temperature: float = 1.0

    def prepare(self, records, model):
        prompts = [model.tokenizer.encode(record["text"])[:6] for record in records]
        answers = model.generate(prompts, 4, temperature=self.temperature, stop_tokens=[])
        return [prompt + answer.tokens for prompt, answer in zip(prompts, answers, strict=True)]

    def split(self, documents, parts):
        rows = [[document] for document in documents] + [[]] * (-len(documents) % parts)
        return F.split(F.pack_rows(rows, 10), parts)

    def weight(self, documents):
        return sum(len(document) - 1 for document in documents)

    def loss(self, params, batch, *, run):
        loss, _ = models.loss(self.model.config, params, batch, options=models.LossOptions(mtp_depth=0), run=run)
        return loss, {"sum_of_ids": batch.tokens.sum()}


def test_an_objective_that_samples_its_data_resumes_exactly(settings, records):
    options, objective = {"steps": 4, "lr": 0.05, "eval_split": 3}, SelfTraining(temperature=0.5)
    unbroken, run = runtime.train(settings(**options), objective=objective), settings(data=None, **options)
    runtime.train(run, on_step=stop_after(2), objective=objective, data=records)
    with pytest.raises(F.InputError, match=r"was SelfTraining\(temperature=0.5\) and is now .*temperature=1.0"):
        runtime.train(resuming(run), objective=SelfTraining, data=records)
    result = runtime.train(resuming(run), objective=objective, data=records)
    assert logged(result.out, "loss", "sum_of_ids") == logged(unbroken.out, "loss", "sum_of_ids")
    assert_same_bytes(read_tensors(result.folder), read_tensors(unbroken.folder))

    still = runtime.train(settings(**options | {"lr": 0}), objective=objective)
    sampled, unlearned = logged(result.out, "sum_of_ids"), logged(still.out, "sum_of_ids")
    with pytest.raises(F.InputError, match="SelfTraining needs records"):
        runtime.train(settings(data=None), objective=objective)
    assert sampled[0] == unlearned[0] and sampled[1:] != unlearned[1:]
    with pytest.raises(F.InputError, match="--weighting has no effect with the objective SelfTraining"):
        runtime.train(settings(weighting="sqrt"), objective=objective)


def test_decisions_take_records_too(scripted, settings, dense, tmp_path):
    question = {"type": "choice", "instructions": "Which?", "criteria": ["tea", "milk"]}
    cases = [{"state": word, "questions": {"drink": question}, "gold": {"drink": word}} for word in ("tea", "milk")]
    options = {"objective": "decision", "model": dense, "seq_len": None, "steps": 1, "accumulate": 1, "lora_rank": 1}
    from_file = runtime.train(settings(data=jsonl(tmp_path, cases), **options))
    assert_same_bytes(
        read_tensors(runtime.train(scripted(**options), data=cases).folder), read_tensors(from_file.folder)
    )


def test_the_command_line_takes_an_objective_from_a_file(dense, texts, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("backwards.py").write_text(
        "from deltafold import functional as F, models, runtime\n"
        "class Backwards(runtime.Objective):\n"
        "    def prepare(self, records, model):\n"
        "        return F.pack([model.tokenizer.encode(record['text'])[::-1] for record in records])\n"
        "    def loss(self, params, batch, *, run):\n"
        "        return models.loss(self.model.config, params, batch, run=run)[0]\n"
    )
    options = "--model", dense, "--data", texts, "--batch", 10, "--lr", 0.01, "--out", "run", "--device", "cpu"
    assert "defines no 'Forwards'" in command(capsys, "train", *options, "--objective", "backwards.py:Forwards")[2]
    assert command(capsys, "train", *options, "--objective", "backwards.py:Backwards")[0] == 0
    first, second = logged(Path("run"), "loss")
    assert second < first


@pytest.mark.parametrize("option", ["imports", "objective"])
def test_a_runs_folder_cannot_name_code_to_run(settings, option, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    module = f"code_of_{option}"
    Path(f"{module}.py").write_text("from deltafold.runtime.objectives.language_model import LanguageModel as Mine")
    flag, value = ("--import", f"{module}.py") if option == "imports" else ("--objective", f"{module}:Mine")
    out = runtime.train(settings(**{option: value}), on_step=stop_after(1)).out
    suggested = capsys.readouterr().err.rpartition("Continue with: deltafold ")[2].split()
    del sys.modules[module]
    yaml = out / "settings.yaml"
    for words in ["train", "--out", out, "--resume"], ["train", yaml, "--resume"], ["plan", yaml]:
        status, _, error = command(capsys, *words)
        assert status == 2 and "a folder cannot name code to run" in error and flag in error
    with pytest.raises(F.InputError, match="a folder cannot name code to run"):
        runtime.train(runtime.Settings(out=out, resume=True))
    assert module not in sys.modules
    assert command(capsys, *suggested)[0] == 0 and module in sys.modules and len(logged(out)) == 3


def test_a_plain_run_does_not_put_the_working_directory_on_the_import_path(settings):
    runtime.train(settings(steps=1))
    assert str(Path.cwd()) not in sys.path


def test_two_ranks_that_a_script_starts_follow_one_process(scripted, dense, records):
    spec = models.spec(runtime.load(dense).config)

    @dataclasses.dataclass(frozen=True)
    class Greedy(runtime.Objective):  # local, so that it travels by value
        def prepare(self, records, model):
            answers = model.generate([record["text"][:3] for record in records], 6, stop_tokens=[])
            return F.pack([answer.tokens for answer in answers], 6)

        def loss(self, params, batch, *, run):
            return models.loss(self.model.config, params, batch, run=run)

    def on_step(metrics, model):
        Path(f"{model.step}-{metrics['tokens']}-{model.params['embed']['weight'].shape[0]}").touch()

    arguments = {
        "on_step": on_step,
        "model": changed(runtime.load(dense)),
        "optimizer": lambda rate: F.muon(rate, spec=spec, others=F.sgd(rate), dtype=torch.float32),
        "trainable": lambda path, leaf: leaf.shape != (32, 32),
        "objective": Greedy(),
    }
    alone = runtime.train(scripted(steps=2), data=records, **arguments)
    scoring = runtime.Settings(seq_len=40, device="cpu")
    with quick_start():
        sharded = runtime.train(scripted(steps=2, batch=1, nproc=2), data=iter(records), **arguments)
        scores = runtime.evaluate(dataclasses.replace(scoring, nproc=2), model=arguments["model"], data=records)
    torch.testing.assert_close(read_tensors(sharded.folder), read_tensors(alone.folder), rtol=0, atol=1e-5)
    assert sorted(path.name for path in Path().glob("?-*")) == ["1-12-272", "2-12-272"]
    assert scores == pytest.approx(runtime.evaluate(scoring, model=arguments["model"], data=records), rel=1e-5)


def test_the_manuals_examples_run(capsys):
    page = (Path(__file__).parents[2] / "docs/training-from-python.md").read_text()
    Path("page.py").write_text("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)))
    result = runpy.run_path("page.py")["result"]
    assert result.metrics["eval_loss"] < result.metrics["initial_eval_loss"]
    assert sorted(len(logged(out)) for out in Path("runs").iterdir()) == [2, 4]
    assert "'records': 40" in capsys.readouterr().out
