"""In float32, a run does not depend on how its steps are split, on its ranks, or on being killed."""

import dataclasses
import os
import signal
import subprocess
import sys

import pytest
import torch
import yaml
from safetensors.torch import load_file

from deltafold import functional as F
from deltafold import runtime
from support.post_training import samples
from support.ranks import quick_start
from support.runs import assert_identical, logged, stop_after

CASES = {
    "dpo": ("dpo", {"sft_weight": 0.5}),
    "orpo with dropout": ("dpo", {"preference_loss": "orpo", "lora_rank": 2, "lora_dropout": 0.2}),
    "ipo with LoRA": ("dpo", {"preference_loss": "ipo", "lora_rank": 2}),
    "grpo": ("grpo", {"beta": 0.1, "updates": 2, "temperature": 0.6, "policy_loss": "gspo", "mask_truncated": True}),
    "grpo with experts": ("grpo", {"model": "moe", "lora_rank": 2, "beta": 0.1, "drafts": 1}),
    "distill": ("distill", {"group": 2}),
}
OF_THE_MACHINE = ("seconds", "per_s", "tflops", "memory_gib")


@pytest.fixture
def case(settings, files):
    def make(name, **changes):
        objective, options = CASES[name]
        options = options | {"model": files / options.get("model", "dense"), "eval_split": 3}
        return settings(objective, **options | changes)

    return make


def weights(result):
    (path,) = result.folder.glob("*.safetensors")
    return load_file(path)


def figures(result):
    rows = logged(result.out)
    return [{name: value for name, value in row.items() if not name.endswith(OF_THE_MACHINE)} for row in rows]


def assert_same_run(actual, expected):
    if expected.settings.objective != "dpo":
        assert samples(actual.out) == samples(expected.out)
    for row, wanted in zip(figures(actual), figures(expected), strict=True):
        assert wanted["grad_norm"] > 1e-3
        if wanted["step"] == 1:  # where every margin is zero, but for rounding
            row.pop("accuracy", None), wanted.pop("accuracy", None)
        assert row == pytest.approx(wanted, rel=1e-4, abs=1e-5)
    torch.testing.assert_close(weights(actual), weights(expected), rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", CASES)
def test_every_split_and_two_ranks_give_the_same_run(case, name):
    whole = runtime.train(case(name))
    assert (whole.best / next(whole.folder.glob("*.safetensors")).name).exists()
    assert_same_run(runtime.train(case(name, batch=1, accumulate=4, remat=True)), whole)
    with quick_start():
        assert_same_run(runtime.train(case(name, batch=1, accumulate=2, nproc=2)), whole)


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("dpo", "sp=2"),
        ("grpo", "tp=2"),
        ("grpo with experts", "sp=2"),
        ("grpo with experts", "fsdp=2,ep=2"),
        ("distill", "tp=2"),
    ],
)
def test_other_meshes_give_the_same_run(case, name, mesh):
    with quick_start():
        sharded = runtime.train(case(name, nproc=2, mesh=mesh, batch=2 if "fsdp" in mesh else 4))
    assert_same_run(sharded, runtime.train(case(name)))


@pytest.mark.parametrize("name", ["dpo", "grpo with experts", "distill"])
def test_a_stopped_run_resumes_to_the_same_weights(case, name):
    broken = case(name, steps=3)
    runtime.train(broken, on_step=stop_after(1))
    resumed, whole = runtime.train(dataclasses.replace(broken, resume=True)), runtime.train(case(name, steps=3))
    assert_identical(weights(resumed), weights(whole))
    assert figures(resumed) == figures(whole)


def test_a_killed_run_resumes_to_the_same_weights_and_samples(case, tmp_path):
    killed = case("grpo", steps=4, save_every=2)
    options = {name: list(value) if isinstance(value, tuple) else value for name, value in vars(killed).items()}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({name: x for name, x in options.items() if x is not None}))
    command = [sys.executable, "-m", "deltafold", "train", "run.yaml"]
    ended = subprocess.run(command, env=os.environ | {"KILLED_AT": "3"}, capture_output=True, text=True)
    assert ended.returncode == -signal.SIGKILL, ended.stderr
    assert samples(tmp_path / "run0")[-1]["step"] == 3

    resumed, whole = runtime.train(dataclasses.replace(killed, resume=True)), runtime.train(case("grpo", steps=4))
    assert_identical(weights(resumed), weights(whole))
    assert samples(resumed.out) == samples(whole.out)


def test_a_reward_that_fails_stops_all_ranks_after_a_checkpoint(settings, tmp_path):
    (tmp_path / "late.py").write_text(
        "def judge(number, trainer_state):\n    return number[trainer_state.global_step :]"
    )
    made = settings("grpo", reward=f"{tmp_path}/late.py:judge", nproc=2, batch=1, accumulate=2, interleave=True)
    with quick_start(), pytest.raises(F.InputError, match=r"judge returned 11 values.*saved in .*step-1"):
        runtime.train(made)
    assert (tmp_path / "run0/checkpoints/step-1").is_dir()
