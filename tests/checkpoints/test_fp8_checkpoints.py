import dataclasses
import os
import re

import pytest
import torch
import transformers

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.functional.core.dispatch import implementations
from deltafold.functional.ops.fp8 import dequantize
from deltafold.runtime import checkpoint
from deltafold.runtime.checkpoint.loading import _open
from support.model_folders import (
    QUANTIZED,
    assert_same_bytes,
    block_quantized,
    multiplied_out,
    read_settings,
    read_tensors,
    release,
    split_experts,
    write_folder,
)
from support.oracles import oracle_logits, random_documents, random_qwen, relative_error
from support.runs import command

FP8 = torch.float8_e4m3fn
BATCH = F.pack(random_documents(12))
TEXT = re.compile(rf"^(?!model\.visual).*{QUANTIZED.pattern}")
LAYOUTS = {
    "per expert, 16-bit scales": lambda t, s: block_quantized(split_experts(t), s, torch.bfloat16, TEXT),
    "fused, float32 scales": lambda t, s: block_quantized(t, s, torch.float32, TEXT),
    "experts only": lambda t, s: block_quantized(t, s, pattern=re.compile(r"\.experts\.")),
}


def finite_codes():
    """Every finite E4M3 code, and its value from the format's definition."""
    codes = [code for code in range(256) if code & 0x7F != 0x7F]
    fields = [(-1.0 if code >> 7 else 1.0, code >> 3 & 15, code & 7) for code in codes]
    values = [sign * (2.0 ** (e - 7) * (1 + m / 8) if e else 2.0**-9 * m) for sign, e, m in fields]
    return torch.tensor([codes], dtype=torch.uint8), torch.tensor([values])


def assert_codes_convert_exactly(device, backend):
    codes, values = finite_codes()
    assert codes.numel() == 254
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        scales = torch.ones(1, 2, device=device)
        converted = dequantize(codes.to(device).view(FP8), scales, dtype, run=F.Run(backend))
        assert_same_bytes({"codes": converted.cpu()}, {"codes": values.to(dtype)})
        flags = torch.tensor([True, False], device=device)
        assert flags.to(dtype).tolist() == [1, 0] and flags.to(dtype).bool().tolist() == [True, False]


@pytest.mark.parametrize("backend", ["reference", "triton"])  # the ascend back end uses the reference
def test_every_code_converts_exactly(backend):
    if backend != "reference" and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("without the interpreter, kernels run on the device alone")
    assert_codes_convert_exactly("cpu", backend)


@pytest.mark.device
@pytest.mark.usefixtures("fp8_on_device")
def test_every_code_converts_exactly_on_the_device(device):
    for backend in ("reference", "auto"):
        assert_codes_convert_exactly(device, backend)


def test_every_code_survives_a_file(tmp_path, published):
    (codes, values), name = finite_codes(), "model.language_model.layers.1.self_attn.o_proj.weight"
    tensors, settings = block_quantized(*published, pattern=TEXT)
    tensors[name].view(torch.uint8).view(-1)[:254] = codes[0]
    tensors[f"{name}_scale_inv"].fill_(1)
    ckpt = runtime.load(write_folder(tmp_path / "in", tensors, settings), "bfloat16")
    loaded = ckpt.params["layers"][1]["attention"]["out"]["weight"].flatten()[:254]
    assert_same_bytes({name: loaded}, {name: values[0].bfloat16()})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_kept_or_expanded_and_written_back(tmp_path, published, layout):
    tensors, settings = LAYOUTS[layout](*published)
    source = write_folder(tmp_path / "fp8", tensors, settings, shards=2)
    plain = runtime.load(write_folder(tmp_path / "plain", multiplied_out(tensors), published[1]), "float32")
    kept = runtime.load(source, "float32", fp8="keep")
    for expanded in (runtime.load(source, "float32").params, models.fp8.expand(kept.params)):
        assert_same_bytes(F.tree.paths(expanded), F.tree.paths(plain.params))
    held = sum(leaf.numel() for leaf in F.tree.leaves(kept.params) if leaf.dtype == FP8)
    assert held == sum(x.numel() for x in tensors.values() if x.dtype == FP8)
    assert relative_error(*(models.logits(c.config, c.params, BATCH) for c in (kept, plain))) < 1e-5

    runtime.save(runtime.load(source), tmp_path / "out")
    assert_same_bytes(read_tensors(tmp_path / "out"), tensors)
    assert read_settings(tmp_path / "out")["quantization_config"]["weight_block_size"] == [128, 128]


def test_a_joined_weight_that_is_partly_fp8(tmp_path, published):
    tensors, settings = block_quantized(*published, pattern=re.compile(r"q_proj\.|visual.*qkv\.weight"))
    ckpt = runtime.load(write_folder(tmp_path / "in", tensors, settings))
    runtime.save(ckpt, tmp_path / "out")
    expected = {n: x if x is tensors[n] else x.bfloat16() for n, x in multiplied_out(tensors).items()}
    assert_same_bytes(read_tensors(tmp_path / "out"), expected)


def test_quantising_on_load_on_save_and_in_memory_agree(tmp_path, folder, published):
    ckpt, on_load = runtime.load(folder), runtime.load(folder, "float8")
    in_memory = models.fp8.quantize(ckpt.config, ckpt.params)
    assert_same_bytes(F.tree.paths(on_load.params["layers"]), F.tree.paths(in_memory["layers"]))
    runtime.save(ckpt, tmp_path / "out", "float8")
    saved = read_tensors(tmp_path / "out")
    apart = split_experts(published[0])
    assert_same_bytes(saved, block_quantized(apart, {}, pattern=TEXT)[0])
    left = read_settings(tmp_path / "out")["quantization_config"]["modules_to_not_convert"]
    wide = {n.removesuffix(".weight") for n, x in saved.items() if n.endswith("t") and x.ndim > 1 and x.dtype != FP8}
    assert sorted(left) == sorted(wide)

    runtime.save(on_load, tmp_path / "again")  # a block held rows of both gate and up, so those are quantised anew
    for name, weight in multiplied_out(read_tensors(tmp_path / "again")).items():
        assert relative_error(weight.float(), apart[name].float()) < 0.05, name


@pytest.mark.parametrize("with_head", [True, False])
@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_merging_into_an_fp8_base(tmp_path, published, dtype, with_head):
    tensors, settings = block_quantized(split_experts(published[0]), published[1], pattern=TEXT)
    ckpt = runtime.load(write_folder(tmp_path / "in", tensors, settings))
    adapter = models.lora.init(ckpt.config, 2, alpha=6, targets="v_proj,experts")
    adapter = F.tree.map(lambda leaf: leaf + 0.0625, adapter)
    params = {key: value for key, value in ckpt.params.items() if with_head or key != "mtp"}
    runtime.save(dataclasses.replace(ckpt, params=models.lora.attach(params, adapter)), tmp_path / "out", dtype)

    expected, layer = multiplied_out(tensors), "model.language_model.layers"
    pair = adapter["layers"][1]["attention"]["qkv"]["lora"]["v_proj"]
    expected[f"{layer}.1.self_attn.v_proj.weight"] += 3 * pair["b"] @ pair["a"]
    for number, block in enumerate(adapter["layers"]):
        pairs = [pair for own in block["moe"]["experts"].values() for pair in own["lora"].values()]
        gate_up, down = (3 * pair["b"] @ pair["a"] for pair in pairs)
        for name, updates in zip(("gate", "up", "down"), (*gate_up.chunk(2, 1), down), strict=True):
            for expert, update in enumerate(updates):
                expected[f"{layer}.{number}.mlp.experts.{expert}.{name}_proj.weight"] += update
    expected = {name: x.to(torch.bfloat16 if tensors[name].dtype == FP8 else x.dtype) for name, x in expected.items()}
    torch.testing.assert_close(read_tensors(tmp_path / "out"), expected, rtol=2**-7, atol=1e-7)
    assert read_settings(tmp_path / "out") == published[1]


def test_export_multiplies_out_on_the_back_end_that_is_named(tmp_path, published, capsys, monkeypatch):
    source = write_folder(tmp_path / "in", *block_quantized(*published, pattern=TEXT))
    export = "export", "--model", source, "--dtype", "bfloat16"
    status, _, error = command(capsys, *export, "--out", tmp_path / "out", "--backend", "fastest")
    assert status == 2 and "'fastest' is unknown" in error and not (tmp_path / "out").exists()

    calls = []
    own = implementations("cpu", "cpu")
    monkeypatch.setitem(own, "dequantize", lambda *args, run: calls.append(run) or dequantize.__wrapped__(*args))
    assert command(capsys, *export, "--out", tmp_path / "plain", "--backend", "reference")[0] == 0 and not calls
    assert command(capsys, *export, "--out", tmp_path / "tuned")[0] == 0 and calls


def test_an_adapter_exported_as_fp8(tmp_path, published):
    tensors, settings = LAYOUTS["per expert, 16-bit scales"](*published)
    ckpt = runtime.load(write_folder(tmp_path / "in", tensors, settings))
    adapter = F.tree.map(lambda leaf: leaf + 0.2, models.lora.init(ckpt.config, 2, targets="k_proj"))
    runtime.save_adapter(dataclasses.replace(ckpt, params=models.lora.attach(ckpt.params, adapter)), tmp_path / "lora")
    checkpoint.export(tmp_path / "in", tmp_path / "out", tmp_path / "lora", "float8")
    saved, name = read_tensors(tmp_path / "out"), "model.language_model.layers.1.self_attn.k_proj.weight"
    assert_same_bytes(*({n: x for n, x in held.items() if not n.startswith(name)} for held in (saved, tensors)))
    pair = adapter["layers"][1]["attention"]["qkv"]["lora"]["k_proj"]
    expected = multiplied_out(tensors)[name] + 2 * pair["b"] @ pair["a"]
    assert relative_error(multiplied_out(saved)[name], expected) < 0.04


@torch.no_grad()
def test_transformers_loads_an_fp8_export(tmp_path):
    heads = {"head_dim": 32, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    widths = {"hidden_size": 128, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 256}
    write_folder(tmp_path / "in", *release(random_qwen(moe=True, num_experts=3, **heads, **widths)))
    checkpoint.export(tmp_path / "in", tmp_path / "out", dtype="float8")
    ckpt = runtime.load(tmp_path / "out", "float32", fp8="keep")
    expanded = transformers.FineGrainedFP8Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", dtype=torch.float32, quantization_config=expanded
    )
    expected = oracle_logits(model, BATCH.tokens[0])
    assert relative_error(models.logits(ckpt.config, ckpt.params, BATCH)[0], expected) < 1e-4


def test_a_preset_in_fp8(tmp_path):
    ckpt = runtime.load("tiny", "float8")
    expected = models.fp8.quantize(ckpt.config, models.init(ckpt.config, dtype=torch.bfloat16))
    runtime.save(ckpt, tmp_path)
    for params in (ckpt.params, runtime.load(tmp_path).params):
        assert_same_bytes(F.tree.paths(params), F.tree.paths(expected))


def test_an_npu_gets_expanded_weights(tmp_path, published):
    source = checkpoint.describe(write_folder(tmp_path, *block_quantized(*published)))
    reader, _ = _open(source, None, None, "npu:1", "keep")
    assert {reader.dtype(path) for path in F.tree.paths(reader.spec)} == {torch.bfloat16, torch.float32}


SCALE = "mtp.layers.0.mlp.experts.1.up_proj.weight_scale_inv"


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (None, f"lacks the tensor {SCALE}"),
        (torch.ones(2, 1), rf"{SCALE} in .* has the shape \[2, 1\], but config.json implies \[1, 2\]"),
        (torch.ones(1, 2, dtype=torch.uint8), f"{SCALE} in .* is U8"),
        (torch.full((1, 2), torch.inf), f"{SCALE} in .* not finite"),
    ],
)
def test_bad_scales(tmp_path, published, scale, message):
    tensors, settings = block_quantized(*published)
    tensors = {name: x for name, x in (tensors | {SCALE: scale}).items() if x is not None}
    with pytest.raises(F.InputError, match=message):
        runtime.load(write_folder(tmp_path, tensors, settings))


def test_a_scale_beside_a_weight_that_is_not_fp8(tmp_path, published):
    with pytest.raises(F.InputError, match=SCALE):
        runtime.load(write_folder(tmp_path, published[0] | {SCALE: torch.ones(1, 2)}, published[1]))
