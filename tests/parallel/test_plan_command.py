"""`deltafold plan`, against what real ranks hold and send."""

import json

import pytest
import torch

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.parallel.comm.layout import Layout
from deltafold.runtime import Settings
from deltafold.runtime.checkpoint import describe
from deltafold.runtime.cli import main
from deltafold.runtime.diagnostics.estimates import Estimator
from deltafold.runtime.training.defaults import with_defaults
from deltafold.runtime.training.train_step import Stepper
from deltafold.runtime.training.worker import open_worker
from support.ranks import on_ranks
from support.traffic import watching


def planned(options, capsys):
    main(["plan", *options.split(), "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    "options",
    [
        {"mesh": "dp=2", "dtype": "bfloat16"},
        {"mesh": "sp=2", "model": "tiny-moe", "precision": "lean", "remat": True},
        {"mesh": "tp=2", "lora_rank": 4, "dtype": "float8"},
        {"mesh": "fsdp=2", "mtp_only": True},
        {"mesh": "ep=2", "model": "tiny-moe", "accumulate": 2, "sync": "micro-step"},
    ],
    ids=lambda options: options["mesh"],
)
@on_ranks(2)
def test_estimates_match_a_real_step(options):
    settings = runtime.Settings(**options, batch=1, seq_len=128, steps=1, device="cpu")
    source = describe(settings.model)
    with open_worker(settings) as worker:
        stepper = Stepper(source, settings, worker=worker)
        rows = worker.data_ranks * stepper.settings.accumulate
        with watching() as events:
            stepper.step(F.pack(list(torch.randint(256, (rows, 128), generator=torch.manual_seed(0))), 128))
    estimate = Estimator(source, stepper.settings).estimate(worker.plan.mesh.layout)
    for name, tree in ("weights", stepper.params), ("optimizer", stepper.state):
        assert estimate.memory[name] == pytest.approx(sum(x.nbytes for x in F.tree.leaves(tree)), rel=0.01)
    assert sum(estimate.traffic.values()) == pytest.approx(sum(event.sent for event in events), rel=0.15)


def test_full_training_takes_sixteen_bytes_a_parameter_spread_over_the_ranks(capsys):
    report = planned("--model qwen3.5-9b --devices 8 --mtp-depth 0 --remat", capsys)
    assert report["trainable_parameters"] == 8_953_803_264
    held = report["memory_gib"]["weights"] + report["memory_gib"]["optimizer"]
    assert held * 2**30 == pytest.approx(14 * 8_953_803_264 / 8, rel=0.001)
    assert report["peak_gib"] * 2**30 > 16 * 8_953_803_264 / 8


def test_the_suggestion_fits_and_its_options_reproduce_it(capsys):
    common = "--model intern-s2-preview --devices 16 --device-memory 64 --seq-len 32768 --accumulate 2"
    report = planned(common, capsys)
    assert not report["fits"] and report["suggestion"]["fits"]
    again = planned(f"{common} {report['suggestion']['options']}", capsys)
    assert again["peak_gib"] == report["suggestion"]["peak_gib"] < 64


def test_it_says_when_nothing_fits(capsys):
    main(["plan", "--model", "qwen3.5-27b", "--devices", "2", "--device-memory", "24GB"])
    assert "No mesh fits" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--device-memory lots", "not a size"),
        ("--device gpu", "is unknown"),
        ("--devices 4 --nproc 8", "not a multiple"),
        ("--devices 4 --mesh fsdp=8", "needs 8"),
        ("--mesh tp=3", "[1, 2, 4]"),
    ],
)
def test_mistakes(options, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *options.split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["mixed", "lean"])
def test_the_estimate_of_the_state_follows_muon_and_frozen_leaves(precision):
    settings = Settings(optimizer="muon", freeze="embed,layers.0", precision=precision, dtype="bfloat16", steps=1)
    stepper, source = Stepper(models.preset("tiny"), settings), describe("tiny")
    held = sum(leaf.nbytes for leaf in F.tree.leaves(stepper.state) if leaf.ndim)
    estimator = Estimator(source, with_defaults(settings, source, torch.device("cpu")))
    assert estimator.estimate(Layout()).memory["optimizer"] == held
