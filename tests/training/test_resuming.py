"""Stopping, crashing and continuing."""

import dataclasses
import errno
import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.runtime.checkpoint import export
from deltafold.runtime.system.checksums import with_checksum
from deltafold.runtime.training.resuming import resumed_on_command_line
from deltafold.runtime.training.run_record import RunRecord
from deltafold.runtime.training.worker import Worker
from support.media import small_multimodal, write_image
from support.model_folders import assert_same_bytes, read_settings, read_tensors
from support.ranks import quick_start
from support.reward_functions import even_share
from support.runs import assert_identical, command, leaves, logged, phrases, small_model, stop_after

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXACT = "step", "loss", "grad_norm", "lr", "tokens"


def resumed(run, **changes):
    return runtime.train(dataclasses.replace(run, resume=True, **changes))


def checkpoints(out):
    return sorted(path.name for path in (Path(out) / "checkpoints").iterdir())


@pytest.fixture
def reading_late(monkeypatch):
    """As on an accelerator, where a step's metrics are read after the next step has been queued."""
    monkeypatch.setattr(Worker, "reads_late", property(lambda _: True, lambda *_: None), raising=False)


@pytest.mark.parametrize(
    "options",
    [{}, {"lora_rank": 2, "lora_dropout": 0.2, "dtype": "bfloat16"}, {"precision": "lean", "eval_split": 1}],
)
def test_three_shuffled_epochs_stopped_at_step_7(settings, options):
    unbroken = runtime.train(settings(steps=None, epochs=3, **options))
    assert logged(unbroken.out, "epoch")[4::5] == [1, 2, 3]
    run = settings(steps=None, epochs=3, **options)
    stopped = runtime.train(run, on_step=stop_after(7))
    assert stopped.folder == stopped.out / "checkpoints/step-7" and not torch.distributed.is_initialized()
    result = resumed(run)
    assert logged(result.out, *EXACT) == logged(unbroken.out, *EXACT)
    assert result.metrics.get("initial_eval_loss") == unbroken.metrics.get("initial_eval_loss")
    assert_same_bytes(read_tensors(result.folder), read_tensors(unbroken.folder))
    tokens = logged(result.out, "tokens")
    assert tokens[:5] != tokens[5:10] and sum(tokens[:5]) == sum(tokens[5:10]) == sum(tokens[10:])


def test_late_reading_logs_and_saves_the_same(settings, request):
    options = {"steps": 7, "save_every": 3, "keep": 2, "eval_split": 2, "eval_every": 5}
    prompt = runtime.train(settings(**options))
    request.getfixturevalue("reading_late")
    run = settings(**options)
    assert runtime.train(run, on_step=stop_after(1)).metrics["step"] == 2
    late = resumed(run)
    assert logged(late.out, *EXACT) == logged(prompt.out, *EXACT)
    assert [row.get("eval_loss") for row in logged(late.out)] == [row.get("eval_loss") for row in logged(prompt.out)]
    assert checkpoints(late.out) == checkpoints(prompt.out) == ["step-6", "step-7"]


KILLER = """
import json, os, random, signal, sys, time
from pathlib import Path
import torch._dynamo, torch.distributed.checkpoint, torch.distributed.tensor
from deltafold import runtime

options, train = json.loads(sys.argv[1]), runtime.train
out, rng, kills = Path(options["out"]), random.Random(0), []
def attempt():
    if not (child := os.fork()):
        train(runtime.Settings(**options, resume=(out / "run.json").exists()))
        os._exit(0)
    return child
for moment in ["run.json", *["checkpoints/.step-*.partial"] * 2, *["metrics.jsonl"] * 4, "model/.partial"]:
    seen, child = {path: path.stat().st_mtime_ns for path in out.glob(moment)}, attempt()
    def arrived():
        try:
            return any(seen.get(path) != path.stat().st_mtime_ns for path in out.glob(moment))
        except FileNotFoundError:
            return True
    while not (ended := os.waitpid(child, os.WNOHANG)[0]) and not arrived():
        time.sleep(0.001)
    if not ended:
        time.sleep(rng.uniform(0, 0.25 if moment == "metrics.jsonl" else 0.005))
        os.kill(child, signal.SIGKILL)
        kills.append([os.waitpid(child, 0)[1], any(out.glob("checkpoints/.step-*.partial"))])
print(json.dumps([kills, os.waitpid(attempt(), 0)[1]]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_sigkill_at_arbitrary_moments(settings):
    run = settings(steps=10, save_every=1, keep=1)
    options = {name: value for name, value in dataclasses.asdict(run).items() if name != "resume"}
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    done = subprocess.run(
        [sys.executable, "-c", KILLER, json.dumps(options)], env=environment, capture_output=True, timeout=300
    )
    assert done.returncode == 0 and b"Traceback" not in done.stderr, done.stderr.decode()
    kills, status = json.loads(done.stdout)
    assert status == 0 and sum(code == signal.SIGKILL for code, _ in kills) >= 5
    assert any(during_a_save for _, during_a_save in kills)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        unbroken = runtime.train(settings(steps=10))
    finally:
        torch.set_num_threads(threads)
    assert logged(Path(run.out), *EXACT) == logged(unbroken.out, *EXACT)
    assert_same_bytes(read_tensors(Path(run.out, "model")), read_tensors(unbroken.folder))


def test_changes_are_refused_by_name_or_allowed(settings, dense, texts, tmp_path):
    run = settings(steps=4)
    out = runtime.train(run, on_step=stop_after(2)).out
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    retrained = runtime.train(settings(steps=1)).folder
    for changes, message in [
        ({"lr": 1e-3, "seed": 1}, "--lr was 0.003 and is now 0.001\n  --seed was 0 and is now 1"),
        ({"steps": 5}, "--steps was 4 and is now 5"),
        ({"accumulate": 2}, "data ranks was 2 and is now 4"),
        ({"lora_rank": 2}, "--lora-rank was 0 and is now 2"),
        ({"data": phrases(tmp_path / "other.jsonl", seed=1)}, "--data gives other tokens"),
        ({"model": retrained}, "--model gives other weights"),
    ]:
        with pytest.raises(F.InputError, match=message):
            resumed(run, **changes)
    with pytest.raises(F.InputError, match="was unset and is now loss"):
        runtime.train(dataclasses.replace(run, resume=True), models.loss)
    assert {path: path.read_bytes() for path in before} == before

    moved = {"data": shutil.copy(texts, tmp_path / "moved.jsonl"), "model": shutil.copytree(dense, tmp_path / "moved")}
    result = resumed(run, batch=1, accumulate=2, remat=True, save_every=1, **moved)
    assert logged(result.out, "loss") == pytest.approx(logged(runtime.train(settings(steps=4)).out, "loss"), rel=1e-5)


def test_a_copied_run_resumes_in_its_own_folder(settings, capsys):
    original = runtime.train(settings(), on_step=stop_after(1)).out
    before = {path: path.read_bytes() for path in original.rglob("*") if path.is_file()}
    shutil.copytree(original, "copy")
    assert command(capsys, "train", "copy/settings.yaml", "--resume")[0] == 0
    assert logged(Path("copy"), "step") == [1, 2, 3]
    assert {path: path.read_bytes() for path in original.rglob("*") if path.is_file()} == before

    edited = Path("copy/settings.yaml")
    edited.write_text(re.sub(r"(?m)^out: .*$", "out: elsewhere", edited.read_text()))
    assert command(capsys, "train", edited, "--steps", 1)[0] == 0
    assert logged(Path("elsewhere"), "step") == [1]


def test_a_pattern_is_found_again_in_a_folder_whose_name_has_brackets(settings, monkeypatch):
    Path("work [old]").mkdir()
    monkeypatch.chdir("work [old]")
    phrases(Path("texts.jsonl"))
    out = runtime.train(settings(data="*.jsonl"), on_step=stop_after(1)).out
    assert runtime.train(runtime.Settings(out=out, resume=True, device="cpu")).metrics["step"] == 3


@pytest.mark.parametrize("objective", ["lm", "dpo"])
def test_an_image_that_changes_during_a_run_loses_no_step(settings, objective):
    runtime.save(small_multimodal(), "sighted")
    answers = {"completion": "A"} if objective == "lm" else {"chosen": "A", "rejected": "B"}
    records = [{"prompt": "<image>Q", "images": [write_image("a.png")], **answers}]
    run = settings(model="sighted", data=None, objective=objective, seq_len=256, batch=1, steps=6, max_pixels=4096)
    with pytest.raises(F.InputError, match=r"Put it back\. The run is saved in .*step-[1-4]"):
        runtime.train(run, on_step=lambda metrics: os.replace(write_image("b.png", seed=1), "a.png"), data=records)
    write_image("a.png")
    result = runtime.train(dataclasses.replace(run, resume=True), data=records)
    unbroken = runtime.train(dataclasses.replace(run, out="unbroken"), data=records)
    assert logged(result.out, *EXACT) == logged(unbroken.out, *EXACT)


def replace_image(metrics):
    if os.environ.get("RANK", "0") == "0":
        os.replace(write_image("c.png", seed=1), "b.png")


@pytest.mark.parametrize("objective", ["lm", "dpo", "grpo"])
def test_an_image_that_only_one_rank_reads_loses_no_step(settings, objective):
    runtime.save(small_multimodal(), "sighted")
    answers = {"lm": {"completion": "A"}, "dpo": {"chosen": "A", "rejected": "B"}, "grpo": {}}[objective]
    records = [
        {"prompt": "<image>" + name * 30, "images": [write_image(name)], **answers} for name in ("a.png", "b.png")
    ]
    run = settings(model="sighted", data=None, seq_len=256, batch=1, steps=6, max_pixels=4096, nproc=2)
    given = {"data": records, "on_step": replace_image}
    if objective == "grpo":
        run, given["objective"] = dataclasses.replace(run, group=2, max_new_tokens=2), runtime.GRPO(even_share)
    else:
        run = dataclasses.replace(run, objective=objective)
    with quick_start(), pytest.raises(F.InputError, match=r"(?s)b\.png.*The run is saved in .*step-[1-4]"):
        runtime.train(run, **given)
    assert checkpoints(run.out) == [f"step-{logged(Path(run.out), 'step')[-1]}"]


def test_a_held_out_image_that_changes_during_a_run_loses_no_step(settings):
    runtime.save(small_multimodal(), "sighted")
    for name in "ab":
        record = {"prompt": "<image>Q", "images": [write_image(f"{name}.png")], "completion": "A"}
        Path(f"{name}.jsonl").write_text(json.dumps(record))
    run = settings(model="sighted", data="a.jsonl", eval_data="b.jsonl", seq_len=256, batch=1, max_pixels=4096)
    with pytest.raises(F.InputError, match=r"b\.png.*The run is saved in .*step-3"):
        runtime.train(run, on_step=replace_image)


def test_options_that_are_left_out_are_the_runs_own(settings, texts, capsys):
    out = runtime.train(settings(lora_rank=1, seed=4, weight_decay=0.1), on_step=stop_after(1)).out
    resume = "train", "--out", out, "--resume", "--device", "cpu"
    status, _, error = command(capsys, *resume, "--lr", 0.5)
    assert status == 2 and re.findall(r"\n  (.*)", error) == ["--lr was 0.003 and is now 0.5"]
    with pytest.raises(F.InputError, match=r":\n  --lr was 0.003 and is now 0.5\nContinue"):
        runtime.train(runtime.Settings(out=out, resume=True, lr=0.5, device="cpu"))
    with pytest.raises(F.InputError, match="--seed was 4 and is now 0"):
        runtime.train(settings(out=out, resume=True, weight_decay=0.1))
    assert command(capsys, *resume, "--data", shutil.copy(texts, "moved.jsonl"), "--accumulate", 2)[0] == 0
    now = RunRecord.read(out).settings
    assert (now.batch, now.accumulate, now.seed, now.data) == (1, 2, 4, (os.path.abspath("moved.jsonl"),))


def test_a_run_of_two_ranks_resumes_from_its_folder_alone(settings):
    with quick_start():
        run = settings(batch=1, nproc=2)
        out = runtime.train(run, on_step=lambda metrics: metrics["step"] == 1).out
    bare = runtime.Settings(out=out, resume=True, device="cpu")
    assert resumed_on_command_line(bare, ["out", "resume", "device"]).nproc == 2
    alone = resumed_on_command_line(bare, ["out", "resume", "device", "nproc"])
    assert (alone.nproc, alone.batch, alone.accumulate) == (1, 1, 2)
    runtime.train(bare)
    assert logged(out, "loss") == pytest.approx(logged(runtime.train(settings()).out, "loss"), rel=1e-5)


def test_a_runs_settings_can_train_its_adapter_further(settings, capsys):
    first = runtime.train(settings(lora_rank=2, lora_alpha=3, lora_dropout=0.1, lora_targets="attention", steps=1))
    further = "train", first.out / "settings.yaml", "--adapter", first.folder, "--out"
    assert command(capsys, *further, "further")[0] == 0
    for change in ("--lora-rank", 4), ("--lora-alpha", 4), ("--lora-dropout", 0), ("--lora-targets", "q_proj"):
        status, _, error = command(capsys, *further, "refused", *change)
        assert status == 2 and error.startswith(f"error: {change[0]}") and "cannot change the adapter" in error
    scoring = "eval", "--adapter", "further/adapter", "--data", *first.settings.data, "--device", "cpu"
    assert command(capsys, *scoring)[:2] == command(capsys, *scoring, "--model", first.settings.model)[:2]


def test_an_extended_run_goes_on_through_the_data_on_a_new_schedule(settings, caplog):
    caplog.set_level(logging.INFO)
    steady = {"schedule": "constant", "warmup": 0}
    longer, short = runtime.train(settings(steps=7, **steady)), runtime.train(settings(steps=3, **steady))
    with pytest.raises(F.InputError, match="To train for longer, add --extend"):
        resumed(short.settings, steps=7)
    with pytest.raises(F.InputError, match="--extend needs a new total above the run's 3 steps"):
        resumed(short.settings, extend=True)
    with pytest.raises(F.InputError, match="--seed was 0"):
        resumed(short.settings, extend=True, steps=7, seed=1)
    shutil.copytree(short.out, "copy")
    assert_same_bytes(read_tensors(resumed(short.settings, extend=True, steps=7).folder), read_tensors(longer.folder))

    bare = runtime.Settings(out="copy", resume=True, device="cpu")
    extension = dataclasses.replace(bare, extend=True, steps=9, lr=0.004, warmup=2, schedule="linear")
    runtime.train(extension, on_step=stop_after(4))
    runtime.train(extension, on_step=stop_after(6))
    runtime.train(bare)
    assert logged(Path("copy"), "lr") == pytest.approx([0.003] * 3 + [0.002, 0.004, 0.004, 0.003, 0.002, 0.001])
    assert "steps 4 to 9 have a schedule of their own: 2 steps of warm-up to 0.004, then linear" in caplog.text


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}])
def test_best_keeps_the_best_evaluation_through_a_resume(settings, dense, tmp_path, caplog, options):
    def overshooting(rate):  # two steps downhill, and then uphill
        return F.sgd(lambda count: torch.where(count < 2, 0.05, -0.05))

    held = phrases(tmp_path / "held.jsonl", 4, seed=1)
    run = settings(steps=4, eval_data=held, eval_every=1, **options)
    runtime.train(run, on_step=stop_after(3), optimizer=overshooting)
    result = runtime.train(dataclasses.replace(run, resume=True), optimizer=overshooting)
    losses = logged(result.out, "eval_loss")
    assert min(losses) == losses[1] < losses[3] and result.best == result.out / "best"
    noted = json.loads((result.out / "best.json").read_text())
    assert (noted["step"], noted["eval_loss"]) == (2, losses[1])
    best = {"model": dense, "adapter": result.best} if options else {"model": result.best}
    scores = runtime.evaluate(runtime.Settings(**best, data=held, seq_len=40, device="cpu"))
    assert scores["loss"] == pytest.approx(losses[1], rel=1e-6)
    assert f"is worse than step 2's, {losses[1]:.4f}" in caplog.text

    (result.out / "best.json").write_text(json.dumps(noted | {"eval_loss": 9.0}))
    with pytest.raises(F.InputError, match=r"best\.json is damaged"):
        runtime.train(dataclasses.replace(run, resume=True), optimizer=overshooting)


def test_a_damaged_checkpoint_is_passed_over(settings, caplog):
    run = settings(save_every=1)
    first = runtime.train(run)
    rows, weights = logged(first.out, *EXACT), read_tensors(first.folder)
    os.truncate(next(first.out.glob("checkpoints/step-3/*.distcp")), 1000)
    (first.out / "checkpoints/step-2/state.json").unlink()
    with (first.out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    for _ in "after step 1", "when it is finished":
        assert_same_bytes(read_tensors(resumed(run).folder), weights)
        assert logged(first.out, *EXACT) == rows
    assert caplog.text.count("Passing over") == 2


@pytest.mark.parametrize("target", ["torch.save", "os.fsync", "pathlib.Path.write_text"])
def test_a_full_disk_loses_nothing(settings, monkeypatch, target):
    def full(*args, **keywords):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = settings(save_every=1, keep=1)
    with pytest.raises(F.InputError, match=r"No space left on device\. What was saved before is unharmed"):
        runtime.train(run, on_step=lambda metrics: monkeypatch.setattr(target, full) if metrics["step"] == 2 else None)
    monkeypatch.undo()
    assert checkpoints(run.out) == ["step-1"]
    assert runtime.load_state(Path(run.out, "checkpoints/step-1"))["progress"]["step"] == 1


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_a_value_that_is_not_finite_stops_the_run_before_any_file(settings, request, fault, late):
    if late:
        request.getfixturevalue("reading_late")
    calls = []

    def failing(config, params, batch):
        calls.append(None)
        loss, _ = models.loss(config, params, batch)
        if len(calls) != 3:
            return loss
        return loss + (float("inf") if fault == "loss" else (0 * params["norm"].sum()).sqrt())

    run = settings(steps=6, save_every=2)
    with pytest.raises(FloatingPointError, match=r"step 3 has the loss .* not applied. \S+step-2 is sound"):
        runtime.train(run, failing)
    assert checkpoints(run.out) == ["step-2"] and logged(Path(run.out), "step") == [1, 2]
    assert not Path(run.out, "model").exists()


def test_a_loss_that_is_not_finite_skips_the_update(settings, dense):
    from deltafold.runtime.training.train_step import Stepper

    model = runtime.load(dense)
    stepper = Stepper(model, settings(), lambda config, params, batch: params["norm"].sum() + float("inf"))
    assert stepper.step(F.pack([[1, 2, 3]])).wait()["skipped"]
    assert_identical(F.tree.paths(stepper.params), F.tree.paths(model.params))


def test_weights_that_overflow_are_not_saved(settings):
    run = settings(steps=1, lr=1e38, weight_decay=1e3)
    with pytest.raises(FloatingPointError, match="weights are not finite"):
        runtime.train(run)
    assert not list(Path(run.out).glob("checkpoints/*")) and not Path(run.out, "model").exists()


def test_a_full_checkpoint_opens_as_a_model(settings, tmp_path):
    base, template = small_model(tmp_path / "base"), tmp_path / "own.jinja"
    template.write_text("{% for message in messages %}[{{ message.content }}]{% endfor %}")
    first = runtime.train(settings(model=base, dtype="bfloat16", mtp_depth=0, chat_template=template))
    step = first.out / "checkpoints/step-3"
    export(step, tmp_path / "exported")
    assert_same_bytes(read_tensors(tmp_path / "exported"), read_tensors(first.folder))
    for source in step, first.folder:
        assert runtime.load(source).tokenizer.render([{"role": "user", "content": "x"}]) == "[x]"

    second = runtime.train(settings(model=step, mtp_only=True, steps=1))
    assert_identical(leaves(second.out / "checkpoints/step-1"), leaves(second.folder))
    shutil.rmtree(base)
    with pytest.raises(F.InputError, match="needs the model that its run began with"):
        runtime.load(step)
    shutil.copytree(first.folder, base)
    with pytest.raises(F.InputError, match="has changed since"):
        runtime.load(step)


def test_a_lora_checkpoint_opens_as_a_model_or_an_adapter(settings):
    result = runtime.train(settings(model="tiny", seed=3, lora_rank=2, steps=1, batch=1))
    step, expected = result.out / "checkpoints/step-1", leaves("tiny", seed=3, adapter=result.folder)
    assert_identical(leaves(step), expected)
    assert_identical(leaves("tiny", adapter=step), expected)  # the adapter knows its preset's seed
    assert_identical(expected["embed.weight"], leaves("tiny", seed=3)["embed.weight"])
    with pytest.raises(F.InputError, match="brings its own adapter"):
        runtime.load(step, adapter=result.folder)
    further = runtime.train(settings(model="tiny", adapter=result.folder, steps=1, batch=1))
    assert_identical(leaves(further.out / "checkpoints/step-1")["embed.weight"], expected["embed.weight"])


def test_an_adapter_keeps_the_template_that_it_was_trained_with(settings, dense, tmp_path):
    template = "{% for m in messages %}<|im_start|>{{ m.role | upper }}: {{ m.content }}<|im_end|>{% endfor %}"
    Path("own.jinja").write_text(template)
    Path("pairs.csv").write_text("question,answer\nQ,A\n")
    result = runtime.train(settings(data="pairs.csv", chat_template="own.jinja", lora_rank=1, steps=1))
    export(dense, tmp_path / "merged", result.folder)
    assert (tmp_path / "merged/chat_template.jinja").read_text() == template
    scoring = {"model": dense, "adapter": result.folder, "data": "pairs.csv", "seq_len": 40, "device": "cpu"}
    told = runtime.evaluate(runtime.Settings(**scoring, chat_template="own.jinja"))
    assert runtime.evaluate(runtime.Settings(**scoring)) == told

    plain = runtime.train(settings(lora_rank=1, steps=1))
    runtime.save_adapter(runtime.load(dense, adapter=plain.folder), result.folder)
    assert not (result.folder / "chat_template.jinja").exists()


def test_an_adapter_of_the_head_trains_further_at_depth_1(settings):
    first = runtime.train(settings(lora_rank=1, lora_targets="mtp.*", steps=1))
    assert runtime.train(settings(adapter=first.folder, steps=1)).settings.mtp_depth == 1


@pytest.mark.parametrize("options", [{"mtp_only": True}, {"mtp_depth": 0}])
def test_what_trained_is_never_rounded_back_into_fp8(settings, tmp_path, options):
    base = small_model(tmp_path / "fp8", dtype="float8")
    result = runtime.train(settings(model=base, steps=1, **options))
    export(result.out / "checkpoints/step-1", tmp_path / "exported")
    saved, stored = read_tensors(result.folder), read_tensors(base)
    assert_same_bytes(read_tensors(tmp_path / "exported"), saved)
    narrow = {name for name, tensor in saved.items() if tensor.itemsize == 1}
    frozen = {name for name, tensor in stored.items() if tensor.itemsize == 1 and not name.startswith("mtp.")}
    assert narrow == (frozen if "mtp_only" in options else set())
    assert_same_bytes({name: saved[name] for name in narrow}, {name: stored[name] for name in narrow})


def test_a_version_1_run_resumes(tmp_path):
    out = Path(shutil.copytree(FIXTURES / "run-v1", tmp_path / "run"))
    Path("data.txt").write_text("A run that an older release began goes on in this one.\n")
    options = {"data": "data.txt", "seq_len": 16, "steps": 3, "lora_rank": 1, "lora_targets": "o_proj", "device": "cpu"}
    stored = runtime.load(out / "checkpoints/step-2")
    assert stored.params["layers"][3]["attention"]["out"]["lora"]["o_proj"]["b"].abs().min() > 0
    result = runtime.train(runtime.Settings(**options, out=out, resume=True))
    fresh = runtime.train(runtime.Settings(**options))
    assert logged(out, "loss") == pytest.approx(logged(fresh.out, "loss"), rel=1e-5)
    torch.testing.assert_close(read_tensors(result.folder), read_tensors(fresh.folder), rtol=0, atol=1e-5)

    for name in "checkpoints/step-3/state.json", "run.json":
        newer = {key: value for key, value in read_settings(out, name).items() if key != "checksum"} | {"version": 3}
        (out / name).write_text(json.dumps(with_checksum(newer)))
        with pytest.raises(F.InputError, match=f"{name} has version 3"):
            runtime.train(runtime.Settings(**options, out=out, resume=True))
