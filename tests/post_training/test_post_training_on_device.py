"""Training on what the engine's graphs and kernels sample, in bfloat16."""

import pytest

from deltafold import models, runtime
from support.runs import logged

pytestmark = pytest.mark.device


@pytest.mark.parametrize(
    ("preset", "options"),
    [
        ("tiny", {"lora_rank": 16, "lr": 1e-2, "steps": 20}),
        ("tiny-moe", {"drafts": 1, "updates": 2, "beta": 0.01, "remat": True}),
    ],
)
def test_rewards_rise_and_the_sampler_follows_the_weights(settings, device, tmp_path, preset, options):
    config = models.preset(preset, tied_head=False)
    params = models.init(config)
    params["norm"] += 2  # an adapter could not make logits as flat as the preset's prefer anything
    runtime.save(runtime.Checkpoint(config, params, runtime.Tokenizer.byte_level()), tmp_path / "model")
    run = {"device": str(device), "steps": 12, "batch": 2, "group": 16, "temperature": 0.8, "lr": 3e-3, "eps": 1e-8}
    result = runtime.train(settings("grpo", model=tmp_path / "model", **run | options))
    rewards = logged(result.out, "reward")
    assert rewards[-1] > rewards[0] + 0.1
    assert max(logged(result.out, "sampler_gap")) < 0.03


@pytest.mark.parametrize("objective", ["dpo", "distill"])
def test_the_loss_falls(settings, device, objective):
    result = runtime.train(settings(objective, model="tiny", device=str(device), steps=8, lr=3e-3))
    losses = logged(result.out, "loss")
    assert losses[-1] < losses[0]
