import contextlib
import dataclasses
import json
import random
import resource
import signal

import pytest
import torch

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.runtime.checkpoint import weight_files
from deltafold.runtime.system import files
from support.model_folders import edit_settings, read_settings, write_folder

LAYER = "model.language_model.layers.0."
SHARD = "model.safetensors-1.safetensors"


def refused(source, message, **options):
    with pytest.raises(F.InputError, match=message):
        runtime.load(source, **options)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{LAYER}linear_attn.in_proj_z.weight", None, "lacks the tensor {}"),
        (f"{LAYER}mlp.experts.down_proj", None, "lacks the tensor {}"),
        ("mtp.layers.0.mlp.experts.0.gate_proj.weight", None, "lacks the tensor {}"),
        ("mtp.layers.0.mlp.experts.2.down_proj.weight", None, "lacks the tensor {}"),
        ("mtp.fc.weight", None, "lacks the tensor {}"),
        ("lm_head.weight", None, "lacks the tensor {}"),
        (f"{LAYER}mlp.experts.down_proj", torch.ones(3, 72, 136), r"{} in .* has the shape \[3, 72, 136\]"),
        (f"{LAYER}linear_attn.dt_bias", torch.ones(6, dtype=torch.int32), "{} in .* is I32"),
        (f"{LAYER}linear_attn.dt_bias", torch.ones(6).to(torch.float8_e4m3fn), "{} is stored in FP8"),
        (f"{LAYER}linear_attn.out_proj.bias", torch.ones(136), "'{}', which has no place"),
        ("model.language_model.layers.2.input_layernorm.weight", torch.ones(136), "'{}', which has no place"),
        ("model.norm.weight", torch.ones(136), "one weight twice"),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, published, name, tensor, message):
    tensors = {key: x for key, x in (published[0] | {name: tensor}).items() if x is not None}
    refused(write_folder(tmp_path, tensors, published[1]), message.format(name))


def lying(content, **changes):
    size = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + size])
    header[max(header)] |= changes
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + content[8 + size :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:100],
        lambda content: content[:-1],
        lambda content: (1 << 60).to_bytes(8, "little") + content[8:],
        lambda content: lying(content, shape=[1 << 40, 1 << 40]),
        lambda content: lying(content, data_offsets=[0, 1 << 50]),
        lambda content: lying(content, dtype="F7"),
        lambda content: (10**5).to_bytes(8, "little") + b"[" * 10**5,
    ],
)
def test_truncated_files_and_headers_that_lie(folder, damage):
    (folder / SHARD).write_bytes(damage((folder / SHARD).read_bytes()))
    refused(folder, f"{SHARD} is truncated or damaged")


def test_random_damage_loads_or_is_refused(folder):
    generator, refusals = random.Random(0), 0
    for path in [folder / name for name in ("config.json", weight_files.INDEX, SHARD)] * 25:
        content = path.read_bytes()
        place = generator.randrange(min(len(content), 2500))
        path.write_bytes(content[:place] + bytes([generator.choice(b'019-."[}\x00\xff')]) + content[place + 1 :])
        try:
            runtime.load(folder, device="meta")
        except F.InputError:
            refusals += 1
        path.write_bytes(content)
    assert refusals > 25


def test_missing_weights(folder):
    (folder / SHARD).write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(folder, "git lfs pull")
    (folder / SHARD).unlink()
    refused(folder, f"{SHARD} is missing")
    for path in folder.glob("model.*"):
        path.unlink()
    refused(folder, "model.safetensors is missing")
    (folder / "pytorch_model.bin").touch()
    refused(folder, "only pytorch_model.bin. Weights are read from safetensors alone")


@pytest.mark.parametrize("place", ["../outside.safetensors", "{}/outside.safetensors", "a\\..\\..\\b", "", "a\0b"])
def test_an_index_that_points_outside(folder, place):
    (folder.parent / "outside.safetensors").write_bytes((folder / SHARD).read_bytes())
    index = read_settings(folder, weight_files.INDEX)["weight_map"]
    moved = {name: place.format(folder.parent) if file == SHARD else file for name, file in index.items()}
    edit_settings(folder, weight_files.INDEX, weight_map=moved)
    refused(folder, "not a file inside its folder")


def test_an_index_that_disagrees_with_its_files(folder):
    index = read_settings(folder, weight_files.INDEX)["weight_map"]
    edit_settings(folder, weight_files.INDEX, weight_map=index | {"model.visual.extra": SHARD})
    refused(folder, f"'model.visual.extra' in {SHARD}, which does not hold it")
    edit_settings(folder, weight_files.INDEX, weight_map=[])
    refused(folder, "needs a weight_map")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"model_type": "qwen3_5",}', "not valid JSON.* line 1"),
        ('{"model_type": "llama", "model_type": "qwen3_5"}', "'model_type' has two different values"),
        ("[]", "must hold a JSON object"),
        ("[" * 10**5, "nests more than 32"),
        ('{"a":' * 40 + "1" + "}" * 40, "nests more than 32"),
        (" " * (files.MAX_CONFIG_BYTES + 1), "larger than 16 MiB"),
        ('{"model_type": "gpt2", "auto_map": {"AutoModel": "code.Model"}}', "config.json: the architecture 'gpt2'"),
    ],
    ids=range(7),
)
def test_bad_config_files(tmp_path, content, message):
    (tmp_path / "config.json").write_text(content)
    refused(tmp_path, message)


def test_bad_arguments(folder):
    refused("tinny", "'tinny' does not exist. Give .* tiny-moe")
    refused("", "'' does not exist")
    refused(folder / "config.json", "is a file")
    refused(folder.parent, "has no config.json")
    refused("tiny", "dtype 'int4'. Choose one of: float32", dtype="int4")
    refused("tiny", "fp8='expand' does not go with", dtype="float8", fp8="expand")


def test_values_beyond_float16(tmp_path, published):
    tensors = published[0] | {"mtp.norm.weight": torch.full((136,), 1e6)}
    refused(write_folder(tmp_path / "in", tensors, published[1]), "float16 cannot hold", dtype="float16")
    with pytest.raises(F.InputError, match=r"mtp\.norm\.weight has values that are not finite in float16"):
        runtime.save(runtime.load(tmp_path / "in"), tmp_path / "out", "float16")
    assert not (tmp_path / "out").exists()


@pytest.fixture
def saved(tmp_path):
    """A checkpoint with an adapter. What it saved in `tmp_path` must still be there after the test."""
    ckpt = runtime.load("tiny")
    ckpt = dataclasses.replace(ckpt, params=models.lora.attach(ckpt.params, models.lora.init(ckpt.config)))
    runtime.save(ckpt, tmp_path / "model")
    runtime.save_adapter(ckpt, tmp_path / "adapter")

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = contents()
    yield ckpt
    assert contents() == before


@contextlib.contextmanager
def files_of_at_most(size):
    """The kernel refuses writes past `size`, as it does on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_loses_nothing(tmp_path, saved, monkeypatch):
    monkeypatch.setattr(weight_files, "SHARD_BYTES", 1)  # so that the first shard fits, and a later one does not
    saved = dataclasses.replace(saved, config=models.preset("tiny", vocab_size=8), source=None)
    saved = dataclasses.replace(saved, params=saved.params | {"embed": {"weight": torch.ones(8, 128)}})
    for save, name in (runtime.save, "model"), (runtime.save_adapter, "adapter"), (runtime.save, "new"):
        with pytest.raises(F.InputError, match=r"cannot save to .*too large"), files_of_at_most(100_000):
            save(saved, tmp_path / name)


def test_a_source_that_lost_its_unused_tensors(tmp_path, folder):
    ckpt = runtime.load(folder)
    (folder / SHARD).unlink()
    with pytest.raises(F.InputError, match=r"'model\.visual.* is copied from .* no longer holds it"):
        runtime.save(ckpt, tmp_path / "out")


def test_a_folder_that_cannot_be_made(tmp_path, saved):
    with pytest.raises(F.InputError, match="cannot save to"):
        runtime.save(saved, tmp_path / "model" / "config.json" / "inside")


def test_broken_parameters_are_not_saved(tmp_path, saved):
    def poisoned(end):
        params = F.tree.map_with_path(lambda path, x: x * torch.nan if path.endswith(end) else x, saved.params)
        return dataclasses.replace(saved, params=params)

    for dtype in (None, "float8"):
        with pytest.raises(F.InputError, match=r"layers\.3\.self_attn\.o_proj\.weight has values that are not finite"):
            runtime.save(poisoned("attention.out.weight"), tmp_path / "model", dtype)
    with pytest.raises(F.InputError, match="not finite"):
        runtime.save_adapter(poisoned("q_proj.b"), tmp_path / "adapter")
    for params, message in [
        (saved.params | {"norm": torch.ones(3)}, r"norm has the shape \[3\]"),
        (saved.params | {"value_head": torch.ones(3)}, "hold value_head"),
        (saved.params | {"layers": saved.params["layers"][:2]}, "lack layers.2"),
    ]:
        with pytest.raises(F.InputError, match=message):
            runtime.save(dataclasses.replace(saved, params=params), tmp_path / "model")
