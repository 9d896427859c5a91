"""Saved and exported folders hold the encoders that the model computed with."""

import dataclasses
import re

import pytest
import torch

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.runtime import checkpoint
from support.media import chat, small_multimodal, wave, write_records
from support.model_folders import block_quantized, read_settings, read_tensors, write_folder
from support.oracles import relative_error
from support.runs import assert_identical, leaves

WEIGHT = "model.visual.blocks.0.attn.qkv.weight"


@pytest.fixture
def fp8_tower(tmp_path):
    """A folder that stores a projection of the tower in FP8, as well as the MLPs of the text model."""
    runtime.save(small_multimodal(), plain := tmp_path / "plain")
    pattern = re.compile(rf"{WEIGHT}|layers.*mlp.*_proj\.weight")
    return write_folder(tmp_path / "fp8", *block_quantized(read_tensors(plain), read_settings(plain), pattern=pattern))


def test_an_encoder_that_is_quantised_again_gets_its_new_scales(tmp_path, fp8_tower):
    ckpt = runtime.load(fp8_tower, "float32", encoders=True)
    adapter = F.tree.map(torch.ones_like, models.lora.init(ckpt.config, rank=2, targets="vision"))
    adapted = models.lora.attach(ckpt.params, adapter)
    runtime.save_adapter(dataclasses.replace(ckpt, params=adapted), tmp_path / "adapter")
    checkpoint.export(fp8_tower, tmp_path / "merged", tmp_path / "adapter", "float8")
    assert read_tensors(tmp_path / "merged")[WEIGHT].dtype == torch.float8_e4m3fn
    path = "vision.blocks.0.attn.qkv.weight"
    exported = leaves(tmp_path / "merged", dtype="float32", encoders=True)[path]
    assert relative_error(exported, F.tree.paths(models.lora.merge(adapted))[path]) < 2**-4  # E4M3's rounding


def test_an_encoder_that_is_saved_expanded_leaves_its_scales_behind(tmp_path, fp8_tower):
    runtime.save(runtime.load(fp8_tower, encoders=True), tmp_path / "saved")
    saved = read_tensors(tmp_path / "saved")
    assert saved[WEIGHT].itemsize > 1 and f"{WEIGHT}_scale_inv" not in saved


def test_the_export_of_a_presets_checkpoint_has_the_frozen_encoder_that_the_run_used(tmp_path, monkeypatch):
    monkeypatch.setenv("DELTAFOLD_CACHE", str(tmp_path / "cache"))
    data = write_records(tmp_path / "series.jsonl", chat("<time_series>Rising?", time_series=wave(300).tolist()))
    result = runtime.train(runtime.Settings(model="tiny", data=data, steps=1, seq_len=128, out=tmp_path / "run"))
    checkpoint.export(result.out / "checkpoints" / "step-1", tmp_path / "exported")
    assert_identical(*(leaves(folder, encoders=["time_series"]) for folder in (tmp_path / "exported", result.folder)))
