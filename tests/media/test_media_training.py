import dataclasses
import json
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.runtime.training.flops import tower_flops
from support.decision_cases import case
from support.media import chat, document, noise, packed, small_multimodal, wave, write_image, write_records, write_video
from support.model_folders import assert_same_bytes, read_tensors
from support.ranks import run_on
from support.runs import assert_identical, command, leaves, logged, stop_after

LORA = {"lora_rank": 2, "lora_dropout": 0.2}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Each record fills a row, so that some ranks and some steps get no media. The images lie across its middle."""
    folder = tmp_path_factory.mktemp("data")
    write_image(folder / "a.png", 128, 160), write_image(folder / "b.png", 96, 32), write_video(folder / "a.mp4", 3)
    return write_records(
        folder / "train.jsonl",
        chat("What is in this picture, I wonder? <image><image>", images=["a.png", "b.png"]),
        chat("<video>", videos=["a.mp4"]),
        chat("Does this rise, or does it fall? <time_series>", time_series=wave(40, 2).tolist()),
        *(chat("There are only words here. " * 2, answer) for answer in ("Yes.", "No.", "Perhaps.")),
    )


@pytest.fixture
def settings(dense, data, tmp_path):
    """One epoch of three steps. A large `eps` keeps Adam from blowing rounding noise up to whole steps."""

    def make(name="run", **changes):
        usual = {"model": dense, "data": data, "seq_len": 112, "batch": 2, "steps": 3, "lr": 1e-2, "eps": 1e-3}
        return runtime.Settings(**usual | {"out": tmp_path / name, "max_pixels": 20480, "device": "cpu"} | changes)

    return make


def of_encoders(tensors):
    return {name: tensor for name, tensor in tensors.items() if ".visual." in name or ".time_series." in name}


def test_encoders_are_frozen_unless_asked_for_and_are_exported_either_way(settings, dense):
    before = of_encoders(read_tensors(dense))
    frozen, trained = (
        runtime.train(settings(str(flag), train_encoders=flag, weight_decay=0.1)) for flag in (False, True)
    )
    assert_same_bytes(of_encoders(read_tensors(frozen.folder)), before)
    after = read_tensors(trained.folder)
    assert not [name for name, tensor in before.items() if torch.equal(after[name], tensor)]
    assert not transformers.AutoModelForImageTextToText.from_pretrained(trained.folder, output_loading_info=True)[1][
        "missing_keys"
    ]
    assert transformers.Qwen2VLImageProcessorPil.from_pretrained(trained.folder).size["longest_edge"] == 20480
    scores = [
        runtime.evaluate(runtime.Settings(model=model, data=settings().data, seq_len=112, max_pixels=pixels))["loss"]
        for model, pixels in ((dense, 20480), (trained.folder, 20480), (trained.folder, None))
    ]
    assert scores[0] > scores[1] == scores[2]  # the model remembers its --max-pixels


@pytest.mark.parametrize("options", [{}, {"train_encoders": True}, {"train_encoders": True, **LORA}], ids=str)
def test_resuming_recomputation_and_accumulation_change_nothing(settings, options):
    whole = runtime.train(settings("whole", **options))
    stopped = runtime.train(settings(**options), on_step=stop_after(1))
    assert "vision" in runtime.load(stopped.folder, encoders=True).params
    resumed = runtime.train(settings(**options, resume=True))
    assert_identical(read_tensors(resumed.folder), read_tensors(whole.folder))
    apart = runtime.train(settings("apart", **options, batch=1, accumulate=2, remat=True))
    torch.testing.assert_close(read_tensors(apart.folder), read_tensors(whole.folder), rtol=0, atol=2e-5)
    assert of_encoders(read_tensors(whole.folder))


@pytest.mark.parametrize(
    "options",
    [{"dtype": "float8", **LORA}, {"dtype": "bfloat16", "precision": "lean"}, {"optimizer": "muon", "eps": 1e-8}],
    ids=str,
)
def test_encoders_train_in_other_precisions_and_with_muon(settings, data, options):
    metrics = runtime.train(settings(train_encoders=True, eval_data=data, **options)).metrics
    assert metrics["eval_loss"] < metrics["initial_eval_loss"]


def test_a_part_of_an_encoder_can_stay_frozen(settings, dense):
    result = runtime.train(settings(train_encoders=True, freeze="vision.blocks.*"))
    before, after = (of_encoders(read_tensors(folder)) for folder in (dense, result.folder))
    assert all(torch.equal(before[name], after[name]) == (".visual.blocks." in name) for name in before)


def test_an_adapter_of_the_encoders_is_merged_with_its_limit_on_pixels(settings, data, capsys):
    adapter = runtime.train(settings(train_encoders=True, max_pixels=2048, **LORA)).folder
    status, _, error = command(capsys, "export", "--adapter", adapter, "--out", "merged")
    assert status == 0, error
    scoring = {"data": data, "seq_len": 112}
    attached = runtime.evaluate(runtime.Settings(model=settings().model, adapter=adapter, **scoring))
    merged = runtime.evaluate(runtime.Settings(model="merged", **scoring))
    assert merged["loss"] == pytest.approx(attached["loss"], rel=1e-5)


def train_each(runs):
    for run in runs:
        runtime.train(run)


@pytest.mark.parametrize(
    "options, meshes",
    [
        ({}, ["fsdp=2,ep=2", "sp=2"]),
        ({"train_encoders": True}, ["fsdp=2", "sp=2,ep=2", "tp=2"]),
        ({"train_encoders": True, "remat": True, **LORA}, ["dp=2", "fsdp=2,ep=2", "tp=2"]),
    ],
    ids=["frozen", "whole", "lora"],
)
def test_every_mesh_axis_equals_one_process(settings, moe, options, meshes):
    one = runtime.train(settings(model=moe, **options))
    runs = [settings(mesh, model=moe, mesh=mesh, batch=1 if "dp" in mesh else 2, **options) for mesh in meshes]
    run_on(2, train_each, runs)
    for out in (Path(run.out) for run in runs):
        torch.testing.assert_close(*(logged(each, "loss", "grad_norm") for each in (out, one.out)), rtol=1e-4, atol=0)
        torch.testing.assert_close(read_tensors(out / one.folder.name), read_tensors(one.folder), rtol=0, atol=2e-5)


def test_training_on_text_loads_no_encoder_and_refuses_the_options_of_media(settings, dense):
    text = {"data": write_records(Path("text.jsonl"), chat("Words?")), "max_pixels": None, "steps": 1}
    held = []
    result = runtime.train(settings(**text), on_step=lambda _, model: held.extend(model.params))
    assert sorted(held) == ["embed", "layers", "mtp", "norm"]
    assert_same_bytes(of_encoders(read_tensors(result.folder)), of_encoders(read_tensors(dense)))
    for option in {"train_encoders": True}, {"max_pixels": 4096}, {"video_prompt": "flat"}:
        with pytest.raises(F.InputError, match="has no effect"):
            runtime.train(settings("refused", **text | option))


def test_a_preset_trains_from_the_command_line_and_a_checkpoint_from_python(settings, data, capsys, dense):
    flags = "--data", data, "--steps", 1, "--seq-len", 112, "--max-pixels", 2048, "--video-prompt", "flat"
    status, _, error = command(
        capsys, "train", "--model", "tiny-multimodal", *flags, "--train-encoders", "--out", "cli"
    )
    assert status == 0 and "2 images and 1 video and 1 time series" in error, error
    assert runtime.load("cli/model").processor.preprocessing.video_prompt == "flat"
    status, out, error = command(capsys, "plan", "--model", "tiny-multimodal", *flags, "--train-encoders", "--json")
    assert json.loads(out)["trainable_parameters"] == sum(map(torch.numel, leaves("cli/model", encoders=True).values()))
    from_python = runtime.train(dataclasses.replace(settings("python"), model="tiny"), model=runtime.load(dense))
    assert logged(from_python.out, "loss") == logged(runtime.train(settings()).out, "loss")


def test_decisions_learn_from_images(dense):
    for seed in range(2):
        write_image(f"{seed}.png", seed=seed)
    cases = [case(target={gold: 1}, gold=gold) | {"images": [f"{seed}.png"]} for seed, gold in enumerate("xy")]
    file = write_records(Path("cases.jsonl"), *cases)
    options = {"steps": 30, "batch": 2, "accumulate": 1, "lr": 1e-2, "max_pixels": 4096, "train_encoders": True}
    result = runtime.train(runtime.Settings(objective="decision", model=dense, data=file, out="run", **options))
    first, *_, last = logged(result.out, "loss")
    assert last < 0.2 < 0.6 < first  # the two cases differ only in their images
    answers = runtime.decide(runtime.Settings(adapter=result.folder, model=dense, data=file))
    assert [answer["answer"] for answer in answers] == ["x", "y"]


def test_the_towers_arithmetic_is_what_torch_counts():
    ckpt = small_multimodal()
    items = [ckpt.config.vision.image(noise(64, 96)), ckpt.config.vision.video(noise(4, 64, 96))]
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        models.embed(ckpt.config, ckpt.params, packed([document(*items)]), run=F.Run("reference"))
    resizing = 2 * 16 * 8 * 4 * (8 + 6)  # of the table of positions, to 4 x 6 patches
    assert tower_flops(ckpt.config, runtime.Settings(), items) == counter.get_total_flops() - resizing
