"""Any two features work together, or are refused before a weight is read. docs/combinations.md lists them."""

import dataclasses
import math
from itertools import combinations
from unittest import mock

import pytest
import torch

from deltafold import functional as F
from deltafold import models, parallel, runtime
from deltafold.functional.ops import fp8_matmul
from deltafold.parallel.comm.layout import Layout
from deltafold.runtime.checkpoint import describe, export
from deltafold.runtime.checkpoint.leaf_reader import LeafReader
from deltafold.runtime.diagnostics.estimates import Estimator
from deltafold.runtime.training import train_step
from deltafold.runtime.training.defaults import with_defaults
from support.combinations import (
    FEATURES,
    LEAKY,
    REFUSED,
    is_exact,
    model_with,
    pairs_in,
    pairwise_cover,
    settings_of,
    write_files,
)
from support.decoding_models import finish, greedy_regret, perturbed, random_model, with_adapter, words
from support.media import write_records
from support.model_folders import read_tensors
from support.post_training import samples
from support.ranks import on_ranks, run_on
from support.runs import assert_identical, logged, stop_after

COVER = pairwise_cover(seed=2)
PLAIN = {name: choices[0] for name, choices in FEATURES.items()}


def in_fp8_at_any_width():
    return mock.patch.object(fp8_matmul, "LEAST_GAINFUL_WIDTH", 8)


@pytest.fixture(autouse=True)
def _at_any_width():
    with in_fp8_at_any_width():
        yield


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    write_files(folder := tmp_path_factory.mktemp("combinations"))
    runtime.save(random_model(mlp_size=3 * 128), folder / "three blocks")
    return folder


@pytest.fixture
def alone(files, tmp_path):
    """Makes the settings of a run in one process, from choices among the features and from other options."""

    def make(out="run", **changes):
        run = PLAIN | {name: changes.pop(name) for name in list(changes) if name in FEATURES}
        return dataclasses.replace(settings_of(run, files, tmp_path / out), **{"mesh": None, "batch": 2} | changes)

    return make


def name_of(run):
    return " ".join(choice if isinstance(choice, str) else name for name, choice in run.items() if choice)


def train_the_cover(files):
    with in_fp8_at_any_width():
        for run in COVER:
            settings = settings_of(run, files, files / name_of(run))
            if run["resumed"]:
                runtime.train(settings, on_step=stop_after(1))
            runtime.train(dataclasses.replace(settings, resume=run["resumed"]))


@pytest.fixture(scope="module")
def sharded(files):
    """The folder that holds each run of the cover, trained on two ranks."""
    run_on(2, train_the_cover, files)
    return files


def test_the_cover_lacks_only_the_pairs_that_are_refused():
    choices = [(name, choice) for name in FEATURES for choice in FEATURES[name]]
    every = {pair for pair in combinations(choices, 2) if pair[0][0] != pair[1][0]}
    assert every - set().union(*map(pairs_in, COVER)) == {pair for pairs in REFUSED.values() for pair in pairs}


@pytest.mark.parametrize("run", COVER, ids=name_of)
def test_two_ranks_train_as_one_process_on_the_reference_operators(sharded, alone, run):
    found = sharded / name_of(run)
    expected = runtime.train(alone(**run | {"remat": False, "backend": "reference"})).out
    ours, theirs = (logged(out, "loss", "grad_norm") for out in (found, expected))
    assert len(ours) == 2 and all(norm > 1e-2 for _, norm in ours)
    if is_exact(run):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)
    elif run["weights"] != "quantised":  # after an update, rounding to 8 bits magnifies differences in the last place
        torch.testing.assert_close(ours[0], theirs[0], rtol=5e-3, atol=1e-4)
    elif first_answers(found) == first_answers(expected):  # in bfloat16, rounding may also tip a draw
        torch.testing.assert_close(ours[0], theirs[0], rtol=0.05, atol=5e-3)


def first_answers(out):
    lines = samples(out) if (out / "samples.jsonl").exists() else []
    return [line["answer"] for line in lines if line["step"] == 1]


@pytest.fixture
def _no_weight_is_read(monkeypatch):
    monkeypatch.setattr(LeafReader, "read", mock.Mock(side_effect=AssertionError("a weight was read")))


@pytest.mark.usefixtures("_no_weight_is_read")
@pytest.mark.parametrize(("words", "pair"), [(words, pair) for words in REFUSED for pair in REFUSED[words]], ids=str)
def test_the_other_pairs_are_refused_at_once(alone, words, pair):
    settings = alone(**dict(pair))
    if "mesh" in dict(pair):
        settings = dataclasses.replace(settings, mesh=dict(pair)["mesh"], nproc=2)
    with pytest.raises(F.InputError, match=words):
        runtime.train(settings)


def test_what_sampling_cannot_serve_is_refused_at_once(alone, tmp_path, request):
    mute = models.register(models.Layer("mute", LEAKY.spec, LEAKY.apply))
    config = dataclasses.replace(random_model().config, blocks=((mute,),))
    runtime.save(runtime.Checkpoint(config, models.init(config), runtime.Tokenizer.byte_level()), tmp_path / "mute")
    seeing = model_with("dense")
    config = seeing.config.with_encoders({})
    runtime.save(runtime.Checkpoint(config, models.init(config), seeing.tokenizer), tmp_path / "blind")
    request.getfixturevalue("_no_weight_is_read")
    with pytest.raises(F.InputError, match="'mute' cannot decode"):
        runtime.train(alone(objective="grpo", model=tmp_path / "mute"))
    with pytest.raises(F.InputError, match="has no time_series encoder"):
        runtime.train(alone(objective="distill", media="frozen", teacher=tmp_path / "blind"))


@on_ranks(2)
def test_what_a_mesh_cannot_serve_is_refused_at_once(files, tmp_path):
    odd = {"model": files / "three blocks"}
    for number, (run, options, message) in enumerate(
        [
            ({"objective": "grpo"}, {"sampler_cache": "keep"}, "does not work on a mesh"),
            ({"weights": "quantised", "lora": True, "mesh": "tp=2"}, odd, "inside their blocks"),
            ({"matmul": "float8", "lora": True, "mesh": "tp=2"}, odd, "inside their blocks"),
        ]
    ):
        settings = dataclasses.replace(settings_of(PLAIN | run, files, tmp_path / str(number)), **options)
        unread = mock.patch.object(LeafReader, "read", side_effect=AssertionError("a weight was read"))
        with in_fp8_at_any_width(), unread, pytest.raises(F.InputError, match=message):
            runtime.train(settings)


def estimator(settings):
    source = describe(settings.model)
    return Estimator(source, with_defaults(settings, source, torch.device("cpu")))


@pytest.mark.parametrize("weights", ["plain", "stored in FP8"])
def test_the_plan_counts_the_weights_that_fp8_matmuls_hold(alone, weights):
    settings, held = alone(matmul="float8", lora=True, layers="experts", weights=weights), []
    runtime.train(settings, on_step=lambda _, model: held.append(F.tree.leaves(model.params)))
    assert models.fp8.DTYPE in {leaf.dtype for leaf in held[0]}
    assert estimator(settings).estimate(Layout()).memory["weights"] == sum(leaf.nbytes for leaf in held[0])


def test_the_plan_knows_which_meshes_would_cut_fp8_blocks():
    options = {"model": "qwen3.5-0.8b", "lora_rank": 8}  # whose MLP has 28 blocks
    for dtype, largest in ("bfloat16", 8), ("float8", 4):
        assert (
            max(each.layout.tp for each in estimator(runtime.Settings(dtype=dtype, **options)).alternatives(8))
            == largest
        )


def test_the_plan_counts_every_answer_and_the_other_models(alone, files):
    def memory(**changes):
        return estimator(alone(seq_len=64, mtp_depth=0, **changes)).estimate(Layout()).memory

    def size(name):
        params = runtime.load(files / name).params
        return sum(leaf.nbytes for key in params.keys() - {"mtp"} for leaf in F.tree.leaves(params[key]))

    assert memory(objective="dpo") == memory(batch=4)
    assert memory(objective="grpo", beta=0) == memory(batch=6)
    assert memory(objective="grpo")["weights"] == 2 * size("dense")
    assert memory(objective="distill")["weights"] == size("dense") + size("teacher")


@pytest.mark.parametrize("lora", [False, True])
def test_scores_that_are_compared_are_rounded_alike_under_fp8_matmuls(alone, lora):
    options = {"matmul": "float8", "lora": lora, "steps": 1}
    pairs = runtime.train(alone("pairs", objective="dpo", eval_split=2, **options)).metrics
    assert [pairs["loss"], pairs["initial_eval_loss"]] == pytest.approx([math.log(2)] * 2, abs=1e-6)
    unmoved = runtime.train(alone(objective="grpo", policy_loss="gspo", updates=2, lr=0, **options)).metrics
    assert unmoved["clipped"] == 0 and unmoved["kl"] < 1e-8 < unmoved["sampler_gap"]


@pytest.mark.parametrize("objective", ["lm", "decision"])
def test_the_padded_step_that_graphs_replay_is_the_plain_one(alone, monkeypatch, objective):
    options = {"objective": objective, "lora": True, "matmul": "float8", "media": "frozen", "layers": "experts"}
    options |= {"remat": True, "optimizer": "muon", "steps": 1}
    expected = runtime.train(alone("plain", **options)).metrics
    monkeypatch.setattr(train_step, "should_replay", replays := mock.Mock(return_value=True))
    found = runtime.train(alone(**options)).metrics
    assert replays.called
    assert [found["loss"], found["grad_norm"]] == pytest.approx([expected["loss"], expected["grad_norm"]], rel=1e-3)


@pytest.mark.parametrize("weights", ["plain", "stored in FP8"])
def test_a_run_with_fp8_matmuls_resumes_exactly_and_exports_onto_the_stored_base(alone, tmp_path, weights):
    options = {"matmul": "float8", "lora": True, "weights": weights}
    whole = runtime.train(alone("whole", **options))
    runtime.train(alone(**options), on_step=stop_after(1))
    resumed = runtime.train(alone(resume=True, remat=True, **options))
    assert_identical(read_tensors(resumed.folder), read_tensors(whole.folder))

    base, batch = whole.settings.model, F.pack([words(0, 20)])
    export(base, tmp_path / "merged", whole.folder, "float32")
    merged, attached = runtime.load(tmp_path / "merged"), runtime.load(base, "float32", adapter=whole.folder)
    torch.testing.assert_close(
        *(models.logits(each.config, each.params, batch) for each in (merged, attached)), rtol=0, atol=1e-4
    )


def test_a_weight_that_a_layer_reads_by_itself_is_never_quantised(tmp_path):
    def spec(config):
        return {"mix": {"weight": F.Param((config.hidden_size,) * 2, ("embed", None))}}

    def apply(config, params, x, context, run):
        return x @ params["mix"]["weight"]

    blocks = ((models.register(models.Layer("by_hand", spec, apply)), models.MLP),)
    config = dataclasses.replace(random_model().config, blocks=blocks)
    ckpt = runtime.Checkpoint(config, perturbed(models.init(config)), runtime.Tokenizer.byte_level())
    runtime.save(ckpt, tmp_path / "model")
    data = write_records(tmp_path / "data.jsonl", {"text": "Some words to learn."})
    for name, options in ("weights", {"dtype": "float8"}), ("matmuls", {"matmul": "float8"}):
        options |= {"data": data, "lora_rank": 2, "steps": 1, "seq_len": 32, "device": "cpu"}
        given = runtime.train(runtime.Settings(out=tmp_path / f"given {name}", **options), model=ckpt)
        stored = runtime.train(runtime.Settings(out=tmp_path / name, model=tmp_path / "model", **options))
        assert given.metrics["loss"] == stored.metrics["loss"]


def reusing(ckpt, run=F.Run()):
    """Greedy answers to a prompt, to a longer one, and to the first again, with drafts."""
    engine, requests = runtime.Engine(ckpt, drafts=2, page_size=16, run=run), []
    for prompt in words(0, 70), words(0, 70) + words(1, 30), words(0, 70):
        requests.append(engine.submit(prompt, 6, stop_tokens=[]))
        finish(engine)
    assert [request.cached_tokens > 32 for request in requests] == [False, True, True]
    return requests


@on_ranks(2)
def test_prefixes_are_reused_with_own_layers_adapters_and_fp8_weights_on_any_mesh():
    for layers in "experts", "own":
        ckpt = model_with(layers)
        config = ckpt.config.with_encoders({})
        params = models.fp8.quantize(config, perturbed(models.init(config)))
        ckpt = with_adapter(runtime.Checkpoint(config, params, ckpt.tokenizer))
        assert [greedy_regret(ckpt, request) for request in reusing(ckpt)] == [0, 0, 0]
        for axes in "tp=2", "fsdp=2,ep=2":
            with parallel.mesh(axes) as mesh:
                plan = parallel.plan(mesh, F.tree.merge(models.spec(config), models.lora.spec_of(config, ckpt.params)))
                params, run = plan.local(parallel.shard(plan, ckpt.params))
                requests = reusing(dataclasses.replace(ckpt, params=params), run)
            assert [greedy_regret(ckpt, request) for request in requests] == [0, 0, 0]
