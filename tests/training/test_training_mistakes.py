"""Bad settings and data are refused by name, before anything is written."""

import dataclasses
import math
import os
from pathlib import Path

import pytest
import torch

from deltafold import functional as F
from deltafold import runtime
from support.data_files import jsonl
from support.model_folders import read_tensors
from support.runs import logged, small_model


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lr": "1e-4"}, "--lr '1e-4' must be a finite number"),
        ({"lr": math.nan}, "--lr nan must be a finite"),
        ({"steps": 0}, "--steps 0 must be at least 1"),
        ({"batch": 1.5}, "--batch 1.5 must be a whole number"),
        ({"remat": "no"}, "--remat 'no' must be True or False"),
        ({"lora_rank": 2, "lora_dropout": 1}, "--lora-dropout 1 must be below 1"),
        ({"precision": "fp16"}, "Choose one of: mixed, lean"),
        ({"epochs": 1}, "--steps and --epochs cannot be used together"),
        ({"warmup": 9}, "--warmup 9 is longer than the run's 3 steps"),
        ({"eval_every": 1}, "--eval-every has nothing to evaluate"),
        ({"dtype": "float16"}, "float16 cannot train"),
        ({"dtype": "float8"}, "float8 is for frozen weights"),
        ({"dtype": "float32", "precision": "lean"}, "lean trains bfloat16"),
        ({"device": "tpu"}, "--device 'tpu' is unknown"),
        ({"device": "cuda:999"}, "--device cuda:999"),
        ({"lora_alpha": 4}, "--lora-alpha has no effect without an adapter"),
        ({"lora_rank": 2, "lora_targets": "q_proj,w3"}, "'w3' matches no projection"),
        ({"lora_rank": 2, "lora_targets": "mtp.*", "mtp_depth": 0}, "--mtp-depth 0 does not run"),
        ({"lora_rank": 2, "mtp_only": True}, "--mtp-only and --lora-rank cannot"),
        ({"lora_rank": 2, "mtp_heads": 2}, "an adapter cannot hold a new head"),
        ({"mtp_loss": "tv", "mtp_depth": 0}, "--mtp-loss has no effect at --mtp-depth 0"),
        ({"mtp_heads": 2, "mtp_depth": 3}, "one shared head or 3 separate ones"),
        ({"router_z_weight": 0.1}, "this model has no experts"),
        ({"freeze": "embed,nothing"}, "--freeze 'nothing' matches none of the leaves"),
        ({"freeze": "*"}, "--freeze leaves nothing to train"),
        ({"freeze": "mtp.1.norm", "mtp_heads": 2}, "part of a new MTP head"),
        ({"data_weights": "1,x"}, "must be numbers with commas between them"),
        ({"data_weights": [1, 2]}, "2 data weights cannot be matched with 1 source"),
        ({"extend": True}, "--extend continues a run"),
        ({"objective": "ppo"}, "--objective 'ppo' is unknown"),
        ({"objective": "json:dumps"}, "must be a runtime.Objective"),
        ({"revision": "main"}, "only a hub model has revisions"),
        ({"model": "absent"}, "'absent' does not exist"),
        ({"data": "absent.txt"}, "no data file or folder absent.txt"),
        ({"chat_template": "absent.jinja"}, "--chat-template absent.jinja"),
        ({"resume": True}, "there is no run in"),
    ],
)
def test_bad_settings(settings, changes, message):
    with pytest.raises(F.InputError, match=message):
        runtime.train(settings(**changes))
    assert os.listdir() == []


def test_a_rate_that_would_rise_is_reported(settings, caplog):
    runtime.train(settings(steps=1, final_lr=3e-3))
    assert "--final-lr" not in caplog.text
    runtime.train(settings(steps=1, final_lr=0.01))
    assert "--final-lr 0.01 is above --lr 0.003" in caplog.text


def test_a_missing_head_is_never_invented(settings, tmp_path):
    headless = small_model(tmp_path / "headless", mtp_heads=0)
    for changes in {"mtp_only": True}, {"mtp_depth": 1}:
        with pytest.raises(F.InputError, match=r"has no MTP head\. Add --mtp-heads 1"):
            runtime.train(settings(model=headless, **changes))


def test_bad_data(settings, tmp_path):
    (tmp_path / "empty.txt").touch()
    outside = jsonl(tmp_path, [{"input_ids": [1, 2]}, {"input_ids": [1, 272]}])
    for data, message in (tmp_path / "empty.txt", "empty.txt is empty"), (outside, "line 2.* 272"):
        run = settings(data=data)
        with pytest.raises(F.InputError, match=message):
            runtime.train(run)
        assert not Path(run.out).exists()


def test_truncation_that_leaves_no_target(settings, tmp_path, caplog):
    long, short = {"prompt": "p" * 200, "completion": "c"}, {"prompt": "p", "completion": "c"}
    run = settings(data=jsonl(tmp_path, [long, short]), seq_len=64, batch=1, accumulate=3, lora_rank=2)
    result = runtime.train(run)  # two of each step's three micro-batches are all padding
    assert "1 record skipped" in caplog.text and "data.jsonl, line 1" in caplog.text
    assert all(loss > 1 for loss in logged(result.out, "loss"))
    assert all(tensor.isfinite().all() for tensor in read_tensors(result.folder).values())
    with pytest.raises(F.InputError, match=r"nothing to learn.*Raise --seq-len"):
        runtime.train(settings(data=jsonl(tmp_path, [long, long]), seq_len=64))


def test_out_is_never_overwritten(settings, tmp_path):
    run = settings(steps=1)

    def meanwhile(metrics):
        with pytest.raises(F.InputError, match="is in use by another run"):
            runtime.train(dataclasses.replace(run, resume=True))

    out = runtime.train(run, on_step=meanwhile).out
    (tmp_path / "theirs/model").mkdir(parents=True)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    for folder, message in (out, "Add --resume"), ("theirs", r"holds a run \(model\)"), (out / "run.json", "is a file"):
        with pytest.raises(F.InputError, match=message):
            runtime.train(dataclasses.replace(run, out=folder))
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before
    assert len({runtime.train(settings(steps=1, save_every=0, out=None)).out for _ in range(2)}) == 2


def test_running_out_of_memory_gives_advice_and_leaves_the_folder_free(settings):
    def greedy(config, params, batch, **keywords):
        return torch.empty(1 << 60, dtype=torch.uint8)

    run = settings(remat=True)
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)--batch 1 --accumulate 2.*--lora-rank") as raised:
        runtime.train(run, greedy)
    assert "--remat" not in str(raised.value)
    assert runtime.train(dataclasses.replace(run, batch=1)).metrics["step"] == 3
