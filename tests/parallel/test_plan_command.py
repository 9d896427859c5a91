"""`deltafold plan`, against what real ranks hold and send."""

import json

import pytest
import torch

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.parallel.comm.layout import Layout
from deltafold.runtime import Settings
from deltafold.runtime.checkpoint import Source, describe
from deltafold.runtime.cli import main
from deltafold.runtime.diagnostics.estimates import Estimator
from deltafold.runtime.training.defaults import with_defaults
from deltafold.runtime.training.train_step import Stepper
from deltafold.runtime.training.worker import open_worker
from support.post_training import REWARDS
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
        ("--devices 2 --objective grpo --sampler-cache keep", "does not work on a mesh"),
        ("--mesh tp=3", "[1, 2, 4]"),
        ("--device npu --matmul float8", "needs an NVIDIA GPU"),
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


def test_a_run_that_samples_needs_room_for_the_gathered_model(capsys):
    model = "--model qwen3.5-35b-a3b --lora-rank 16 --remat --devices 8 --device-memory 64"
    whole = planned("--model qwen3.5-35b-a3b --lora-rank 16", capsys)["memory_gib"]["weights"]
    report = planned(f"{model} --objective grpo --reward {REWARDS}:even_share", capsys)
    assert report["memory_gib"]["gathered_weights"] == pytest.approx(whole, rel=0.01)
    assert planned(model, capsys)["fits"] and not report["fits"]
    layout = Layout.parse(report["suggestion"]["mesh"])
    assert report["suggestion"]["fits"] and layout.tp * layout.ep > 1


def test_an_npu_holds_fp8_weights_expanded(capsys):
    def weights(options):
        return planned(f"--lora-rank 4 --objective distill --teacher tiny {options}", capsys)["memory_gib"]["weights"]

    assert weights("--dtype float8") < weights("--dtype bfloat16") == weights("--dtype float8 --device npu")


def test_a_users_layer_may_call_a_vector_its_weight():
    def spec(config):
        return {"gain": {"weight": F.Param((config.hidden_size,), (None,))}}

    layer = models.Layer("gain", spec, lambda config, params, x, context, run: params["gain"]["weight"] * x)
    config = models.Config(vocab_size=272, hidden_size=64, mlp_size=128, blocks=((layer, models.MLP),))
    source = Source.in_memory(config)
    estimator = Estimator(source, with_defaults(Settings(), source, torch.device("cpu")))
    held = sum(leaf.nbytes for leaf in F.tree.leaves(models.init(config)))
    assert estimator.estimate(Layout()).memory["weights"] == held
