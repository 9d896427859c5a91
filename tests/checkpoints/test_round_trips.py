import dataclasses
import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import ModelCard

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.runtime import checkpoint
from deltafold.runtime.checkpoint import weight_files
from deltafold.runtime.checkpoint.leaf_reader import LeafReader
from deltafold.runtime.cli import main
from support.model_folders import (
    assert_same_bytes,
    block_quantized,
    edit_settings,
    read_settings,
    read_tensors,
    release,
    split_experts,
    write_folder,
)
from support.oracles import oracle_logits, random_documents, random_qwen, relative_error


def text_only(tensors, settings, prefix):
    kept = {n.replace("model.language_model.", prefix): x for n, x in tensors.items() if "visual" not in n}
    return kept, settings["text_config"]


def intern_s2(tensors, settings):
    def renamed(name):
        if name.startswith("mtp.") and "layers" not in name:
            name = name.replace("mtp.", "mtp.layers.0.")
        return name.replace("mtp.", "mtp.normal.")

    extra = {
        "time_series.encoder.mask": torch.tensor([[True, False, True]]),
        "model.time_series.steps": torch.tensor(7),
        "time_series_forecaster.empty": torch.zeros(0, 3),
        "mtp.sci.layers.0.fc.weight": torch.full((2, 2), torch.nan),
    }
    changes = {"model_type": "intern_s2_preview", "architectures": ["InternS2PreviewForConditionalGeneration"]}
    return {renamed(n): x for n, x in tensors.items()} | extra, settings | changes | {"ts_config": {"d_model": 768}}


SPELLINGS = {
    "published": lambda *files: files,
    "text": lambda *files: text_only(*files, "model."),
    "text with the long prefix": lambda *files: text_only(*files, "model.language_model."),
    "intern-s2": intern_s2,
    "layouts mixed by layer": lambda t, s: (split_experts(t, "model.language_model.layers.1."), s),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_what_was_read_is_written_back(tmp_path, folder, published, spelling, monkeypatch):
    tensors, settings = SPELLINGS[spelling](*published)
    ckpt = runtime.load(write_folder(tmp_path / "in", tensors, settings, shards=2))
    assert_same_bytes(F.tree.paths(ckpt.params), F.tree.paths(runtime.load(folder).params))
    monkeypatch.setattr(weight_files, "SHARD_BYTES", 300_000)
    runtime.save(ckpt, tmp_path / "out")
    assert_same_bytes(read_tensors(tmp_path / "out"), tensors)
    assert read_settings(tmp_path / "out") == settings
    index = read_settings(tmp_path / "out", weight_files.INDEX)
    assert index["weight_map"].keys() == tensors.keys() and len(set(index["weight_map"].values())) > 2
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in tensors.values())
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1


@pytest.mark.parametrize("compute", ["bfloat16", "float16", torch.float32])
@pytest.mark.parametrize("vectors", [torch.float32, torch.bfloat16])
def test_each_tensor_keeps_its_dtype(tmp_path, published, compute, vectors):
    tensors = {n: x.to(vectors) if x.dtype == torch.float32 else x for n, x in published[0].items()}
    router = "model.language_model.layers.0.mlp.gate.weight"
    tensors[router] = tensors[router].float() + 1e-5  # which 16 bits cannot hold
    ckpt = runtime.load(write_folder(tmp_path / "in", tensors, published[1]), compute)
    assert ckpt.params["layers"][0]["delta_net"]["a_log"].dtype == torch.float32
    assert str(compute) in str(ckpt.params["layers"][0]["moe"]["router"]["weight"].dtype)
    runtime.save(ckpt, tmp_path / "out")
    assert_same_bytes(read_tensors(tmp_path / "out"), tensors)


@torch.no_grad()
def test_changed_weights_reach_transformers(tmp_path, folder, published):
    ckpt = runtime.load(folder, "float32")
    ckpt = dataclasses.replace(ckpt, params=F.tree.map(lambda x: x * 0.9, ckpt.params))
    runtime.save(ckpt, tmp_path / "out", "float32")
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    (ids,) = random_documents(20)
    assert relative_error(models.logits(ckpt.config, ckpt.params, F.pack([ids]))[0], oracle_logits(model, ids)) < 1e-4
    saved, vision = read_tensors(tmp_path / "out"), [name for name in published[0] if "visual" in name]
    assert_same_bytes(*({name: tensors[name] for name in vision} for tensors in (saved, published[0])))

    runtime.save(ckpt, tmp_path / "out")
    saved = read_tensors(tmp_path / "out")
    assert {n: x.dtype for n, x in saved.items()} == {n: x.dtype for n, x in published[0].items()}
    assert torch.equal(saved["mtp.fc.weight"], (published[0]["mtp.fc.weight"].float() * 0.9).bfloat16())


@pytest.mark.parametrize("in_config", [False, True])
def test_a_dropped_mtp_head_is_still_exported(tmp_path, folder, published, in_config):
    ckpt = runtime.load(folder)
    params = {key: value for key, value in ckpt.params.items() if key != "mtp"}
    config = ckpt.config if in_config else ckpt.config.with_mtp_heads(0)
    runtime.save(dataclasses.replace(ckpt, config=config, params=params), tmp_path / "out")
    assert_same_bytes(read_tensors(tmp_path / "out"), published[0])
    assert read_settings(tmp_path / "out") == published[1]


def test_a_declared_head_without_tensors_is_not_made_up(tmp_path, published, caplog):
    bare = {name: x for name, x in published[0].items() if not name.startswith("mtp.")}
    ckpt = runtime.load(write_folder(tmp_path / "in", bare, published[1]))
    assert "mtp" not in ckpt.params and "declares 1 MTP heads but stores 0" in caplog.text
    runtime.save(ckpt, tmp_path / "out")
    assert read_settings(tmp_path / "out")["text_config"]["mtp_num_hidden_layers"] == 0

    config, params = models.add_mtp(ckpt.config, ckpt.params, heads=2)
    runtime.save(dataclasses.replace(ckpt, config=config, params=params), tmp_path / "out")
    assert read_settings(tmp_path / "out")["text_config"]["mtp_num_hidden_layers"] == 2
    assert_same_bytes(F.tree.paths(runtime.load(tmp_path / "out").params), F.tree.paths(params))


def test_later_heads_may_share_the_first_ones_projection(tmp_path, published):
    second = {n.replace("layers.0", "layers.1"): x for n, x in published[0].items() if n.startswith("mtp.layers")}
    first, later = runtime.load(write_folder(tmp_path, published[0] | second, published[1])).params["mtp"]
    torch.testing.assert_close(first, later, rtol=0, atol=0)


def test_a_tied_head_stored_twice_once_or_differently(tmp_path):
    tensors, settings = release(random_qwen(tied=True))
    embedding = tensors.pop("model.embed_tokens.weight")
    for tables, tied in [
        ({"lm_head.weight": embedding}, True),
        ({"lm_head.weight": embedding, "model.embed_tokens.weight": embedding}, True),
        ({"lm_head.weight": -embedding, "model.embed_tokens.weight": embedding}, False),
    ]:
        ckpt = runtime.load(write_folder(tmp_path / "in", tensors | tables, settings))
        runtime.save(ckpt, tmp_path / "out")
        assert ckpt.config.tied_head == read_settings(tmp_path / "out")["tie_word_embeddings"] == tied
        assert_same_bytes(read_tensors(tmp_path / "out"), tensors | tables)


def test_side_files_are_kept(tmp_path, folder, caplog):
    runtime.Tokenizer.byte_level().save(folder)
    edit_settings(folder, jev_prompt_attention="bidirectional")
    for name in ("decision_config.json", "preprocessor_config.json", "LICENSE"):
        (folder / name).write_text("{ }")
    kept = {p.name: p.read_bytes() for p in folder.iterdir() if "safetensors" not in p.name and p.name != "config.json"}
    (folder / "pytorch_model.bin").write_text("older weights")
    (tmp_path / "private").write_text("not the model's")
    (folder / "notes.txt").symlink_to(tmp_path / "private")
    runtime.save(runtime.load(folder), tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {*kept, "config.json", "model.safetensors"}
    assert all((tmp_path / "out" / name).read_bytes() == content for name, content in kept.items())
    assert "notes.txt links to a file outside" in caplog.text
    assert checkpoint.describe(tmp_path / "out").config.bidirectional_prompt


def test_an_export_has_a_card_of_its_own(tmp_path, folder):
    source = folder.rename(tmp_path / "a `b`\n# c")
    (source / "README.md").write_text(
        "---\nlicense: apache-2.0\nmodel-index: [scores]\n---\nThe best model, by its makers"
    )
    checkpoint.export(source, tmp_path / "out", dtype="float8")
    card = ModelCard((tmp_path / "out" / "README.md").read_text())
    assert card.data.to_dict() == {"library_name": "transformers", "license": "apache-2.0"}
    assert "its makers" not in card.text and str(tmp_path) not in card.text
    assert "the folder `` a `b`\\n# c ``" in card.text and "block FP8" in card.text

    ckpt = runtime.load(source)
    runtime.save(ckpt, tmp_path / "saved")
    assert "saved by deltafold" in (tmp_path / "saved" / "README.md").read_text()
    (tmp_path / "saved" / "README.md").write_text("My own words")
    runtime.save(ckpt, tmp_path / "saved")
    assert (tmp_path / "saved" / "README.md").read_text() == "My own words"


def test_a_stale_end_token_is_not_written_again(tmp_path, folder, published):
    tokenizer = runtime.Tokenizer.byte_level()
    tokenizer.save(folder)
    end = tokenizer.eos_token
    edit_settings(folder, eos_token_id=ord("e"), text_config=published[1]["text_config"] | {"eos_token_id": [2, 256]})
    runtime.save(dataclasses.replace(runtime.load(folder), tokenizer=tokenizer), tmp_path / "out")
    saved = read_settings(tmp_path / "out")
    assert (saved["eos_token_id"], saved["text_config"]["eos_token_id"]) == (end, [256])


def test_saving_over_the_source(folder, published):
    (folder / "notes.txt").write_text("mine")
    ckpt = runtime.load(folder)
    for _ in range(2):
        runtime.save(ckpt, folder)
        assert {path.name for path in folder.iterdir()} == {"config.json", "model.safetensors", "notes.txt"}
        assert_same_bytes(read_tensors(folder), published[0])


def test_loaded_weights_outlive_their_files(tmp_path, published):
    tensors, settings = text_only(*published, "model.")
    ckpt = runtime.load(write_folder(tmp_path / "in", tensors, settings))
    (tmp_path / "in" / "model.safetensors").write_bytes(b"")
    shutil.rmtree(tmp_path / "in")
    runtime.save(ckpt, tmp_path / "out")
    assert_same_bytes(read_tensors(tmp_path / "out"), tensors)


def test_describing_needs_no_weights(folder):
    config = runtime.load(folder, device="meta").config
    for path in folder.glob("*.safetensors"):
        path.unlink()
    found = checkpoint.describe(folder)
    assert (found.config, found.tokenizer, found.folder, found.dtype) == (config, None, folder, torch.bfloat16)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(folder, encoding):
    config = checkpoint.describe(folder).config
    for name in ("config.json", weight_files.INDEX):
        text = json.dumps(read_settings(folder, name), indent=1)
        (folder / name).write_text(text, encoding=encoding, newline="\r\n")
    assert runtime.load(folder).config == config


def test_a_preset_is_its_seeds_initial_values():
    ckpt = runtime.load("tiny-moe", "bfloat16", seed=3)
    assert_same_bytes(F.tree.paths(ckpt.params), F.tree.paths(models.init(ckpt.config, 3, torch.bfloat16)))
    assert ckpt.tokenizer.has_template


@pytest.mark.parametrize(("stored_fp8", "mode"), [(0, "keep"), (0, "quantize"), (1, "keep"), (1, "expand")])
def test_ranges_of_a_leaf_equal_its_slices(tmp_path, published, stored_fp8, mode):
    folder = write_folder(tmp_path, *(block_quantized(*published) if stored_fp8 else published))
    reader = LeafReader(checkpoint.describe(folder), None, mode)
    for path, param in F.tree.paths(reader.spec).items():
        ranges = [[(size * 15 // 16, size), (size // 4, size * 3 // 4)] for size in param.shape]
        expected = reader.read(path).float()
        for axis, runs in enumerate(ranges):
            expected = torch.cat([expected.narrow(axis, start, stop - start) for start, stop in runs], axis)
        assert torch.equal(reader.read(path, *ranges).float(), expected), path


def test_the_export_command(tmp_path, folder, published, capsys):
    command = ["export", "--model", str(folder), "--out", str(tmp_path / "out"), "--json"]
    main(command)
    assert json.loads(capsys.readouterr().out)["tensors"] == len(published[0])
    with pytest.raises(SystemExit, match="2"):
        main([*command, "--dtype", "float32"])
    assert "already exists" in capsys.readouterr().err
    assert_same_bytes(read_tensors(tmp_path / "out"), published[0])
