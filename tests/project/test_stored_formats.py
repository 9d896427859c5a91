"""Files that 0.2.0 wrote, which every later release must open. Those of 0.1.0 are opened beside their readers' tests.

A fixture is never written again. A format that changes gets a higher version and a further fixture.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.runtime.system.checksums import with_checksum
from support.runs import assert_identical, leaves, logged

FIXTURES = Path(__file__).parents[1] / "fixtures"
RECORDS = [{"text": text} for text in ("A run of 0.2.0", "goes on in every", "later release.")]
SETTINGS = runtime.Settings(
    seq_len=16, steps=3, lora_rank=1, lora_targets="o_proj", optimizer="muon", eval_split=1, eval_every=1, lr=1e-3,
    device="cpu",
)  # fmt: skip


@pytest.fixture
def run(tmp_path):
    return Path(shutil.copytree(FIXTURES / "run-v2", tmp_path / "run"))


def resumed(out):
    return runtime.train(dataclasses.replace(SETTINGS, out=out, resume=True), data=RECORDS)


def adapter_of(folder):
    return models.lora.split(runtime.load("tiny", adapter=folder).params)[0]


def test_a_version_2_run_resumes_with_its_best_evaluation(run, tmp_path):
    stored = logged(run)
    assert_identical(leaves("tiny", adapter=run / "best"), leaves(run / "checkpoints/step-2"))
    result = resumed(run)
    fresh = runtime.train(dataclasses.replace(SETTINGS, out=tmp_path / "fresh"), data=RECORDS)
    assert logged(run)[:2] == stored
    assert logged(run, "eval_loss") == pytest.approx(logged(fresh.out, "eval_loss"), rel=1e-5)
    F.testing.assert_close(adapter_of(result.folder), adapter_of(fresh.folder), 1e-2)  # Muon iterates in bfloat16


def test_what_is_written_today_has_a_fixture_of_its_version(tmp_path):
    out = runtime.train(dataclasses.replace(SETTINGS, out=tmp_path / "run"), data=RECORDS, on_step=lambda _: True).out
    for name in "run.json", "best.json", "checkpoints/step-*/state.json":
        written, stored = (json.loads(next(folder.glob(name)).read_text()) for folder in (out, FIXTURES / "run-v2"))
        assert (written["version"], written.keys()) == (stored["version"], stored.keys())


@pytest.mark.parametrize("name", ["run.json", "best.json"])
def test_a_newer_record_is_refused(run, name):
    stored = json.loads((run / name).read_text())
    del stored["checksum"]
    (run / name).write_text(json.dumps(with_checksum(stored | {"version": stored["version"] + 1})))
    with pytest.raises(F.InputError, match=rf"{name} has version {stored['version'] + 1}.*Upgrade"):
        resumed(run)


def test_stored_checksums_of_weights_still_count_and_newer_ones_are_refused(run):
    path = run / "best/adapter_model.safetensors"
    sound = path.read_bytes()
    newer = sound.replace(b'version":"1"', b'version":"2"').replace(b"tensor_checksums", b"another_checksum")
    for content, message in (sound[:-1] + bytes([sound[-1] ^ 1]), "is damaged"), (newer, "has version 2.*Upgrade"):
        path.write_bytes(content)
        with pytest.raises(F.InputError, match=f"{path.name} {message}"):
            adapter_of(run / "best")


def mix_spec(config):
    size = config.hidden_size
    return {"mix": {"weight": F.Param((size, size), (None, "embed"), parts=(F.Part("mix_proj", size),))}}


def mix(config, params, x, context, run):
    return config.gain * F.linear(params["mix"], x, run=run)


def test_a_version_1_model_of_registered_layers_loads():
    layer = models.register(models.Layer("stored_mix", mix_spec, mix, settings={"gain": 1.0}))
    config = models.Config(
        vocab_size=8, hidden_size=4, mlp_size=4, heads=1, kv_heads=1, head_dim=4, rotary_dim=4,
        rope_scaling=F.RopeScaling("yarn", 2.0, 16),
        blocks=((models.ATTENTION.with_settings(attention_window=2), layer.with_settings(gain=0.5)), (models.MLP,)),
    )  # fmt: skip
    ckpt = runtime.load(FIXTURES / "composed_model-v1")
    assert ckpt.config == config
    F.testing.assert_close(ckpt.params, models.init(config, seed=1), 1e-6)


def test_an_adapter_s_settings_for_media_are_read():
    found = runtime.load("tiny-multimodal", adapter=FIXTURES / "media_adapter-v1").processor.preprocessing
    assert (found.video_prompt, found.image.most, found.frame_tokens) == ("flat", 4096, 4)
