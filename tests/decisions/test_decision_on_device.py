import dataclasses
import shutil

import pytest
import torch
from safetensors.torch import load_file

from deltafold import runtime
from support.decision_cases import read_jsonl


def weights_in(folder):
    tensors = load_file(folder / "adapter_model.safetensors")
    return torch.cat([tensor.flatten() for _, tensor in sorted(tensors.items())])


@pytest.mark.parametrize("model", ["tiny", pytest.param("qwen3.5-4b", marks=pytest.mark.device)])
def test_accumulate_save_and_resume_in_bfloat16(model, data, tmp_path, request):
    settings = runtime.Settings(
        model=model,
        device="cpu" if model == "tiny" else str(request.getfixturevalue("device")),
        dtype="bfloat16",
        objective="decision",
        data=data / "train.jsonl",
        steps=2 if model == "tiny" else 4,
        batch=1 if model == "tiny" else 2,
        accumulate=4,
        save_every=1 if model == "tiny" else 2,
        out=tmp_path,
    )
    expected = weights_in(runtime.train(settings).folder)
    unbroken, halfway = read_jsonl(tmp_path / "metrics.jsonl"), settings.save_every
    second_half = expected - weights_in(tmp_path / "checkpoints" / f"step-{halfway}")

    for folder in ("adapter", f"checkpoints/step-{settings.steps}"):  # as if the run had died after its first save
        shutil.rmtree(tmp_path / folder)
    resumed = []
    actual = weights_in(runtime.train(dataclasses.replace(settings, resume=True), on_step=resumed.append).folder)

    # On a GPU attention's backward adds with atomics, so two runs differ by rounding.
    error = float((actual - expected).norm() / second_half.norm())
    print(f"{model}: the resumed adapter differs by {error:.2e} of what the second half of the run learned")
    print("losses:", *([row["loss"] for row in rows] for rows in (unbroken, resumed)))
    assert [row["step"] for row in resumed] == list(range(halfway + 1, settings.steps + 1))
    assert [row["loss"] for row in resumed] == pytest.approx([row["loss"] for row in unbroken[halfway:]], rel=2e-2)
    assert error < 0.1
