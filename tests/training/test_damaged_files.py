"""Changed bytes in whatever a run stores: the outcome is the unbroken run's weights, or a message with the file."""

import dataclasses
import json
import os
import random
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from deltafold import functional as F
from deltafold import runtime
from deltafold.runtime.checkpoint import export, trained
from deltafold.runtime.data import store
from support.model_folders import assert_same_bytes, read_tensors
from support.runs import assert_identical, command, logged, small_model, stop_after

ROUNDS = int(os.environ.get("DAMAGE_ROUNDS", "2"))


def change_bytes(path, rng):
    content = bytearray(path.read_bytes())
    for position in rng.sample(range(len(content)), rng.randint(1, 3)):
        content[position] ^= rng.choice([1, 2, 32, rng.randint(1, 255)])
    path.write_bytes(content)


def stored_files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)


@pytest.mark.parametrize(
    "options", [{}, {"lora_rank": 1, "lora_targets": "o_proj", "eval_split": 1}], ids=["full", "lora"]
)
def test_random_damage_to_every_stored_file(settings, tmp_path, monkeypatch, capsys, options):
    work, sound = tmp_path / "work", tmp_path / "sound"
    monkeypatch.setenv("DELTAFOLD_CACHE", str(work / "cache"))
    result = runtime.train(settings(out=work / "run", save_every=1, keep=0, mtp_depth=0, **options))
    weights, losses = read_tensors(result.folder), logged(result.out, "loss")
    shutil.rmtree(result.out / "checkpoints/step-3")
    shutil.copytree(work, sound)
    files = [path for path in stored_files(work) if path.parent.name != "step-1"]
    kinds = {"run.json", "settings.yaml", "metrics.jsonl", "state.json", ".metadata", "ids.bin", "summary.json"}
    assert kinds <= {path.name for path in files}

    rng = random.Random(0)
    for path in files:
        for _ in range(1 if path.parent in (result.folder, result.best) else ROUNDS):  # no resume reads results
            shutil.rmtree(work)
            shutil.copytree(sound, work)
            change_bytes(path, rng)
            run = [path] if path.name == "settings.yaml" else ["--out", result.out]
            status, _, messages = command(capsys, "train", *run, "--resume", "--device", "cpu")
            if status:
                assert status == 2 and path.name in messages, messages
                assert path.parent == result.out, messages  # a checkpoint is passed over instead
                continue
            assert_same_bytes(read_tensors(result.folder), weights)
            if path.name != "metrics.jsonl":
                assert logged(result.out, "loss") == losses
            if path.suffix in (".bin", ".distcp") or path.name == ".metadata":
                assert path.name in messages


@pytest.mark.parametrize("options", [{}, {"lora_rank": 1}], ids=["full", "lora"])
def test_random_damage_to_the_weights_of_results_and_exports(settings, dense, tmp_path, options):
    result = runtime.train(settings(steps=1, eval_split=1, **options))
    export(result.out / "checkpoints/step-1", tmp_path / "exported")
    rng = random.Random(0)
    for folder in result.folder, result.best, tmp_path / "exported":
        (path,) = folder.glob("*.safetensors")
        model, adapter = (dense, folder) if path.name.startswith("adapter") else (folder, None)
        weights = F.tree.paths(runtime.load(model, adapter=adapter).params)
        sound = path.read_bytes()
        header = 8 + int.from_bytes(sound[:8], "little")
        for end in [header, len(sound)] * 3 * ROUNDS:
            path.write_bytes(sound[:end])
            change_bytes(path, rng)
            path.write_bytes(path.read_bytes() + sound[end:])
            try:
                assert_identical(F.tree.paths(runtime.load(model, adapter=adapter).params), weights)
            except F.InputError as error:
                assert str(path) in str(error)
                with pytest.raises(F.InputError, match=path.name):
                    export(model, tmp_path / "again", adapter)


def test_a_damaged_version_in_a_checkpoint_falls_back_to_the_one_before(settings, caplog):
    run = settings(save_every=1)
    manifest = runtime.train(run, on_step=stop_after(2)).folder / "state.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 3'))
    with caplog.at_level("INFO", "deltafold"):
        runtime.train(dataclasses.replace(run, resume=True))
    assert f"{manifest} is damaged" in caplog.text and "resuming after step 1" in caplog.text


@pytest.mark.parametrize("options", [{}, {"lora_rank": 1}], ids=["full", "lora"])
def test_a_damaged_checkpoint_is_neither_loaded_nor_exported(settings, dense, tmp_path, options):
    run = settings(steps=1, **options)
    step = runtime.train(run).out / "checkpoints/step-1"
    uses = [
        lambda: runtime.load(step),
        lambda: export(step, tmp_path / "exported"),
        lambda: runtime.train(dataclasses.replace(run, resume=True)),
    ]
    if options:
        uses.append(lambda: runtime.load(dense, adapter=step))
    for path in stored_files(step):
        sound = path.read_bytes()
        path.write_bytes(sound[:-3] + bytes([sound[-3] ^ 1]) + sound[-2:])
        for use in uses:
            with pytest.raises(F.InputError, match=path.name):
                use()
        path.write_bytes(sound)
    assert not (tmp_path / "exported").exists()


@pytest.mark.parametrize("damaged", [b'{"step": 1, "lo\xff', b'{"step": 9}', b'{"stop": 1}', b"[]"])
def test_a_damaged_line_of_metrics_costs_only_that_line(settings, caplog, damaged):
    run = settings(steps=4)
    out = runtime.train(run, on_step=stop_after(3)).out
    _, *lines = (out / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (out / "metrics.jsonl").write_bytes(b"".join([damaged, b"\n", *lines, b'{"step": 4, "torn']))
    runtime.train(dataclasses.replace(run, resume=True))
    assert logged(out, "step") == [2, 3, 4] and logged(out)[:2] == list(map(json.loads, lines))
    assert [path.read_bytes() for path in out.glob("damaged-metrics-*")] == [damaged + b"\n"]
    assert "metrics.jsonl has damaged lines (1)" in caplog.text


def test_a_lora_run_notices_one_changed_number_in_its_base(settings, tmp_path):
    base = small_model(tmp_path / "base")
    path = base / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})  # as another program writes it, with no checksums
    run = settings(model=base, lora_rank=1)
    step = runtime.train(run, on_step=stop_after(1)).folder
    before = trained.folder_fingerprint(base)
    sound = path.read_bytes()
    for name in sorted(name for name in tensors if "norm" in name):
        edited = tensors[name].clone()
        edited[0] += 1
        save_file(tensors | {name: edited}, path, {"format": "pt"})
        if (after := trained.folder_fingerprint(base))[:32] == before[:32]:
            break
    assert after[:32] == before[:32] and after != before, "no edit escaped the samples"
    with pytest.raises(F.InputError, match="--model gives other weights"):
        runtime.train(dataclasses.replace(run, resume=True))
    with pytest.raises(F.InputError, match="has changed since"):
        runtime.load(step)
    path.write_bytes(sound)
    assert runtime.train(dataclasses.replace(run, resume=True)).metrics["step"] == 3


def test_the_first_releases_fingerprints_still_verify(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_bytes(bytes(range(251)) * 2000)
    released = "18ca1e8c63b4f938f6c8fb3d2649bd89"
    for is_unchanged in True, False:
        assert trained.has_fingerprint([tmp_path], released) == is_unchanged
        assert trained.same_fingerprint(released, trained.folder_fingerprint(tmp_path)) == is_unchanged
        (tmp_path / "config.json").write_text("[]")


@pytest.mark.parametrize("change", ["in the same instant", "and back"])
def test_a_file_that_changes_while_it_is_read_never_reaches_the_cache(tmp_path, monkeypatch, change):
    monkeypatch.setenv("DELTAFOLD_CACHE", str(tmp_path / "cache"))
    path = Path("data.txt")
    path.write_text("old")
    os.utime(path, (1, 1))

    def build(folder):
        path.write_text("new")
        if change == "and back":
            path.write_text("old")
        else:
            os.utime(path, (1, 1))
        return {}

    with pytest.raises(F.InputError, match=r"data\.txt changed while it was being read"):
        store.cached("key", build, [path])
    assert not any(entry.is_dir() for entry in store.cache_folder().iterdir())
