"""`F.jit`, and the padded batches that let it replay a step on documents of any lengths."""

import dataclasses
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from deltafold import functional as F
from deltafold import models, parallel, runtime
from deltafold.functional import graphs
from deltafold.functional.core.capture import DeviceKey
from deltafold.functional.core.context import has_whole_rows
from deltafold.functional.core.dispatch import say_once
from deltafold.models.losses.candidates import candidate_loss
from deltafold.runtime.decisions.batches import Packed
from deltafold.runtime.training.replay import should_replay
from deltafold.runtime.training.train_step import Stepper
from support.decoding_models import EXPERTS, perturbed, random_model, words


def random_batch(seed, rows=2, length=48):
    """Documents of random lengths, of which a random tail is supervised."""
    generator = np.random.default_rng(seed)
    packed = []
    for _ in range(rows):
        cuts = np.unique(generator.integers(1, length + 1, generator.integers(1, 5)))
        packed.append([words(int(cut), int(size)) for cut, size in zip(cuts, np.diff(cuts, prepend=0), strict=True)])
    starts = iter(generator.integers(0, length // 4, 4 * rows))
    labels = [[np.where(np.arange(len(ids)) < next(starts), -100, ids) for ids in row] for row in packed]
    return F.pack_rows(packed, length, labels)


def shapes(batch):
    leaves, structure = F.tree.flatten(batch)
    return structure, tuple(leaf.shape for leaf in leaves)


def test_padded_batches_have_few_shapes():
    batches = [random_batch(seed) for seed in range(60)]
    assert len(set(map(shapes, batches))) > 50
    assert len({shapes(F.pad_batches([batch])[0]) for batch in batches}) <= 8


@pytest.mark.parametrize(
    ("rows", "whole"),
    [([[8]], True), ([[8], [8]], True), ([[7]], False), ([[3, 5]], False), ([[8], [7, 1]], False), ([[7], [8]], False)],
)
def test_a_padded_batch_still_knows_whether_its_rows_are_whole(rows, whole):
    batch = F.pack_rows([[words(0, length) for length in row] for row in rows], 8)
    (padded,) = F.pad_batches([batch])
    assert has_whole_rows(batch.context) == has_whole_rows(padded.context) == whole
    assert len(padded.context.boundaries) == len(padded.context.cu_seqlens)


@pytest.mark.parametrize("mtp_loss", ["ce", "tv"])
@pytest.mark.parametrize("name", ["reference", "auto"])
def test_padding_changes_no_loss_metric_or_gradient(name, mtp_loss):
    ckpt = random_model(**EXPERTS)
    adapter = perturbed(models.lora.init(ckpt.config, 2, alpha=1, dropout=0.3, targets=["all-linear", "mtp.*q_proj"]))
    options = models.LossOptions(mtp_loss=mtp_loss, mtp_depth=2, router_z_weight=0.1)

    def loss(adapter, batch):
        params = models.lora.attach(ckpt.params, adapter)
        return models.loss(ckpt.config, params, batch, options=options, run=F.Run(name, key=5))

    step, parts = F.accumulate(F.value_and_grad(loss, has_aux=True)), F.split(random_batch(1), 2)
    F.testing.assert_close(step(adapter, F.pad_batches(parts)), step(adapter, parts), 1e-5)


def test_a_key_on_the_device_draws_the_host_s_masks(backend):
    config = models.preset("tiny", layers=1, hidden_size=32, mlp_size=32, mtp_heads=0, delta_value_heads=4)
    params = models.lora.attach(models.init(config), perturbed(models.lora.init(config, 2, dropout=0.5)))
    part = F.split(random_batch(2, length=12), 2)[1]
    key = DeviceKey(torch.zeros(64, dtype=torch.int32))

    def logits(batch, key):
        return models.logits(config, params, batch, run=F.Run(backend, key=key))

    (padded,) = F.pad_batches([part])
    logits(padded, key + 3)  # which notes the keys that it needs
    key.refill(4)
    F.testing.assert_close(logits(padded, key + 3), logits(part, 7), 1e-5)
    assert F.testing.relative_error(logits(part, 8), logits(part, 7)) > 0.01


@pytest.mark.parametrize("both_ways", [False, True])
def test_padded_questions_keep_their_loss(both_ways):
    ckpt = random_model(bidirectional_prompt=both_ways)
    targets = torch.tensor([[0.2, 0.8, -1.0], [0.5, 0.0, 0.5]])
    packed = Packed(F.pack([words(0, 9), words(1, 30)]), torch.tensor([65, 66, 67]), targets, torch.tensor([0.3, 0.2]))
    grad_fn = F.value_and_grad(partial(candidate_loss, ckpt.config), has_aux=True)
    got, expected = (grad_fn(ckpt.params, p.batch, p.letters, p.targets, p.weights) for p in (packed.padded(), packed))
    F.testing.assert_close(got, expected, 1e-5)


def preference(config, params, batch, **options):
    reference = batch.per_token["scores"] if options["kind"] in ("dpo", "ipo") else None
    return models.preference_loss(config, params, batch, reference, sft_weight=0.5, **options)


def policy(config, params, batch, **options):
    advantages, old = batch.per_document["advantages"], batch.per_token["scores"]
    return models.policy_loss(config, params, batch, advantages, old=old, max_new_tokens=9, **options)


def questions(config, params, batch):
    return candidate_loss(config, params, batch, torch.tensor([65, 66]), batch.per_document["targets"])


LOSSES_BY_DOCUMENT = {
    **{kind: partial(preference, kind=kind) for kind in ("dpo", "ipo", "simpo", "orpo")},
    "dpo in a larger step": partial(preference, kind="dpo", pairs=5, chosen_tokens=70),
    **{kind: partial(policy, kind=kind) for kind in ("dapo", "grpo", "dr_grpo", "gspo", "cispo")},
    "questions": questions,
}


@pytest.mark.parametrize("name", LOSSES_BY_DOCUMENT)
def test_the_empty_documents_of_padding_count_in_no_mean_over_documents(name):
    ckpt, documents = random_model(), [words(seed, length) for seed, length in enumerate([9, 14, 11, 6])]
    batch = F.pack(
        documents,
        24,
        per_token={"scores": [torch.full((len(ids),), -5.5) for ids in documents]},
        per_document={"advantages": [1.0, -1.0, 0.5, -0.25], "targets": [[0.3, 0.7], [0.9, 0.1]] * 2},
    )
    grad_fn = partial(F.value_and_grad(partial(LOSSES_BY_DOCUMENT[name], ckpt.config), has_aux=True), ckpt.params)
    F.testing.assert_close(grad_fn(*F.pad_batches([batch])), grad_fn(batch), 1e-5)


def test_padding_comes_last():
    (padded,) = F.pad_batches([random_batch(0)])
    for later in (
        partial(F.split, padded, 2),
        partial(F.normalize, [padded]),
        partial(F.pad_batches, [padded]),
        partial(parallel.per_example(lambda params, batch: batch.weights.sum()), {}, padded),
    ):
        with pytest.raises(F.InputError, match="Pad last"):
            later()


def test_on_the_cpu_it_is_just_the_function():
    calls = []
    double = F.jit(lambda x: calls.append(x) or 2 * x)
    assert [double(torch.tensor(x)).item() for x in range(4)] == [0, 2, 4, 6] and len(calls) == 4


@pytest.mark.parametrize(("model", "is_shorter"), [("qwen3.5-0.8b", False), ("qwen3.5-4b", True)])
def test_fp8_matmuls_get_a_larger_step_replayed_only_if_they_shorten_it(model, is_shorter):
    config, worker = models.preset(model), SimpleNamespace(device=torch.device("cuda"), mesh=None)
    flops = 4e12 * len(config.blocks)  # 8 ms a block at half of the peak
    replayed = [
        should_replay(config, runtime.Settings(matmul=matmul), worker, "triton", flops, 1e15)
        for matmul in (None, "float8")
    ]
    assert replayed == [False, is_shorter]


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("only NVIDIA GPUs replay graphs")
    say_once.cache_clear()
    return device


@pytest.mark.device
def test_results_stay_valid_and_follow_every_argument(gpu, caplog):
    calls = []

    def f(params, x, power=1):
        calls.append(power)
        return {"y": (x @ params["w"]) ** power, "w": params["w"], "power": power}

    jitted, params = F.jit(f), {"w": torch.randn(8, 8, device=gpu)}
    results = []
    for number in range(12):
        if number == 6:
            params["w"].mul_(2)
        if number == 9:
            params = {"w": torch.randn(8, 8, device=gpu)}
        x = torch.randn(4, 8, device=gpu)
        results.append((jitted(params, x, power=1 + number % 2), (x @ params["w"]) ** (1 + number % 2)))
        assert results[-1][0]["power"] == 1 + number % 2 and torch.equal(results[-1][0]["w"], params["w"])
    torch.testing.assert_close([got["y"] for got, _ in results], [expected for _, expected in results])
    assert len(calls) == 5 and not caplog.records  # the first call, and each graph before and after the weight moved


@pytest.mark.device
@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x, run: x * x.sum().item(), "waits for the device"),
        (lambda x, run: x[x > 0], "waits for the device"),
        (lambda x, run: x * (run.key % 3), "cannot be captured"),
    ],
)
def test_what_cannot_be_captured_is_said_and_still_right(gpu, caplog, f, message):
    jitted = F.jit(f)
    for key in range(4):
        x = torch.randn(5, device=gpu)
        assert torch.equal(jitted(x, F.Run(key=key)), f(x, F.Run(key=key)))
    assert [message in text for text in caplog.messages] == [True]


@pytest.mark.device
def test_graphs_serve_whole_rows_and_packed_ones_in_turn(gpu, caplog):
    """The first call packs, so cuDNN, which takes whole rows, is first used inside a capture."""
    calls = []

    def gradients(qkv, context, backend="auto"):
        calls.append(backend)
        return F.value_and_grad(lambda qkv: F.attention(*qkv, context, run=F.Run(backend)).float().square().sum())(qkv)

    jitted = F.jit(gradients)
    for lengths in [[1000, 24], [1024], [1024], [300, 700], [1024], [1023]]:
        batch = F.pack_rows([[words(0, length) for length in lengths]] * 2, 1024)
        qkv = [torch.randn(2, 1024, heads, 256, device=gpu, dtype=torch.bfloat16) for heads in (8, 2, 2)]
        expected = gradients([x.float() for x in qkv], batch.context.to(gpu), "reference")
        F.testing.assert_close(jitted(qkv, F.pad_batches([batch])[0].context.to(gpu)), expected, 1e-2)
    assert calls.count("auto") == 3 and not caplog.records


@pytest.mark.device
def test_shapes_that_keep_changing_are_said(gpu, caplog):
    double = F.jit(lambda x: 2 * x)
    for size in range(graphs.MOST_GRAPHS + 5, 0, -1):
        assert double(torch.ones(size, device=gpu)).sum() == 2 * size
    assert ["F.pad_batches" in text for text in caplog.messages] == [True]


@pytest.mark.device
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("tiny", {"lora_rank": 8, "lora_dropout": 0.2, "lr": 3e-3}),
        ("tiny", {"lora_rank": 8, "lora_dropout": 0.2, "lr": 3e-3, "remat": True, "accumulate": 2, "batch": 1}),
        ("tiny-moe", {"mtp_depth": 2, "mtp_loss": "tv", "precision": "lean"}),
        ("tiny", {"optimizer": "muon"}),
    ],
    ids=["dropout", "remat and accumulation", "experts and MTP", "muon"],
)
def test_the_trainer_s_curve_is_the_same_with_graphs(gpu, caplog, monkeypatch, model, options):
    replays = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    settings = runtime.Settings(**{"steps": 40, "lr": 1e-3, "batch": 2, "dtype": "bfloat16", **options})

    def curve(jit):
        stepper = Stepper(models.preset(model), dataclasses.replace(settings, jit=jit))
        readings = [stepper.step(random_batch(seed, length=200)) for seed in range(settings.steps)]
        return torch.tensor([[step[name] for name in ("loss", "grad_norm")] for step in (r.wait() for r in readings)])

    expected = curve(jit=False)
    assert not replays
    found = curve(jit=True)
    assert len(replays) == settings.steps * options.get("accumulate", 1) - 1, caplog.text
    assert expected[-5:, 0].mean() < 0.97 * expected[0, 0]
    torch.testing.assert_close(found[:, 0], expected[:, 0], rtol=5e-3, atol=0)
    torch.testing.assert_close(found[:8, 1], expected[:8, 1], rtol=1e-2, atol=0)
