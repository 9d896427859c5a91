import dataclasses

import pytest
import torch

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.runtime.training.train_step import Stepper
from support.decoding_models import finish, moved
from support.media import document, noise, packed, wave
from support.oracles import relative_error
from support.runs import refusing_to_wait
from support.small import lively

pytestmark = pytest.mark.device

TINY = models.preset("tiny-multimodal")


def images(*sizes):
    return lambda config: [config.vision.image(noise(*size, seed=seed)) for seed, size in enumerate(sizes)]


def ragged(config):
    return [*images((96, 160), (32, 32))(config), config.vision.video(noise(3, 64, 96))]


def series(config):
    cases = (wave(700, 3), 100), (wave(4000), 250), (wave(90, 2), 10)
    return [config.time_series.series(*case) for case in cases]


@pytest.mark.parametrize(
    "name, head_size, make_items",
    [
        *(("vision", size, items) for size in (64, 72) for items in (ragged, images((512, 512), (512, 512)))),
        *(("time_series", size, series) for size in (64, 96)),
    ],
    ids=["64-ragged", "64-equal", "72-ragged", "72-equal", "series-64", "series-96"],
)
def test_an_encoder_in_bfloat16_follows_the_reference_in_float32(device, caplog, name, head_size, make_items):
    sizes = dataclasses.replace(TINY.encoders[name], hidden_size=4 * head_size, heads=4, mlp_size=1072)
    config = TINY.with_encoders({name: sizes})
    params = F.tree.map(torch.Tensor.bfloat16, lively(config))
    batch = packed([document(item, 2) for item in make_items(config)])
    cotangent = torch.randn(*batch.tokens.shape, config.hidden_size, generator=torch.Generator().manual_seed(0))

    def vectors_and_gradients(where, dtype, run):
        held = F.tree.map(lambda leaf: leaf.to(where, dtype), params)

        def projected(encoder):
            vectors = models.embed(config, held | {name: encoder}, batch.to(where), run=run).float()
            return (vectors * cotangent.to(where)).sum(), vectors

        (_, vectors), grads = F.value_and_grad(projected, has_aux=True)(held[name])
        return {path: leaf.cpu() for path, leaf in F.tree.paths({"vectors": vectors, **grads}).items()}

    expected = vectors_and_gradients("cpu", torch.float32, F.Run("reference"))
    rounded = vectors_and_gradients(device, torch.bfloat16, F.Run("reference"))
    found = vectors_and_gradients(device, torch.bfloat16, F.Run(remat=True))
    assert "declined" not in caplog.text
    assert relative_error(found["vectors"], expected["vectors"]) < 2e-2
    for path, exact in expected.items():  # no worse than plain torch in the same type
        assert relative_error(found[path], exact) < min(0.15, 1e-2 + 2 * relative_error(rounded[path], exact)), path


def changing_batch(step):
    """Media of other shapes in each step, and none in every third."""
    image = TINY.vision.image(noise(32 * (1 + step % 4), 64, seed=step))
    items = [image, TINY.time_series.series(wave(30 + step), 10)] if step % 3 else []
    return packed([document(3, *items, 150), document(*items[:1], 180)], 256)


@pytest.mark.parametrize("options", [{}, {"lora_rank": 8}, {"accumulate": 2}], ids=str)
def test_replayed_steps_with_frozen_encoders_equal_eager_ones(device, monkeypatch, options):
    if device.type != "cuda":
        pytest.skip("only CUDA replays steps")
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))

    def curve(jit):
        settings = runtime.Settings(steps=12, lr=1e-3, dtype="bfloat16", jit=jit, **options)
        stepper = Stepper(runtime.Checkpoint(TINY, lively(TINY)), settings)
        readings = [stepper.step(changing_batch(step)).wait() for step in range(settings.steps)]
        return torch.tensor([[reading["loss"], reading["grad_norm"]] for reading in readings])

    expected = curve(jit=False)
    assert not replays
    found = curve(jit=True)
    assert len(replays) >= 9
    torch.testing.assert_close(found[:, 0], expected[:, 0], rtol=5e-3, atol=0)
    torch.testing.assert_close(found[:8, 1], expected[:8, 1], rtol=2e-2, atol=0)


@pytest.mark.parametrize("options", [{"jit": False}, {"train_encoders": True}], ids=str)
def test_a_step_with_media_never_waits_for_the_device(device, options):
    if device.type != "cuda":
        pytest.skip("only CUDA can report a synchronisation")
    stepper = Stepper(TINY, runtime.Settings(steps=2, lr=0, **options))
    stepper.step(changing_batch(1)).wait()
    batch = changing_batch(2)
    with refusing_to_wait(device):
        reading = stepper.step(batch)
    assert 5 < reading.wait()["ce"] < 6


@pytest.mark.parametrize("drafts", [0, 2])
def test_the_engine_decodes_with_media_as_the_training_forward_does(device, drafts):
    ckpt = runtime.Checkpoint(TINY, lively(TINY))
    engine = runtime.Engine(moved(ckpt, device, torch.bfloat16), drafts=drafts, prefill_tokens=64)
    prompts = [
        document(5, TINY.vision.image(noise(320, 288)), 4),
        document(20),
        document(TINY.vision.video(noise(4, 64, 128)), TINY.time_series.series(wave(60), 10), 3),
    ]
    requests = [engine.submit(ids, 24, media=items, stop_tokens=[], logprobs=0) for ids, items in prompts]
    finish(engine)
    for request, (ids, items) in zip(requests, prompts, strict=True):
        logits = models.logits(TINY, ckpt.params, packed([(ids + request.tokens[:-1], items)]))[0, len(ids) - 1 :]
        scores = logits.index_fill(1, torch.tensor(TINY.placeholder_tokens), -torch.inf).log_softmax(1)
        chosen = scores[range(24), request.tokens]
        assert (scores.amax(1) - chosen).max() < 0.15
        assert (torch.tensor(request.logprobs) - chosen).abs().mean() < 0.05
