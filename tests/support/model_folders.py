"""Model folders in the layouts of the published checkpoints, written without deltafold."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

QUANTIZED = re.compile(r"(_proj|in_proj_qkv|in_proj_z)(\.weight)?$")


def read_tensors(folder):
    return {name: x.clone() for path in sorted(folder.glob("*.safetensors")) for name, x in load_file(path).items()}


def read_settings(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def edit_settings(folder, name="config.json", **changes):
    (folder / name).write_text(json.dumps(read_settings(folder, name) | changes))


def write_folder(folder, tensors, settings, shards=1):
    """Shards get irregular names, and neighbouring tensors go to different ones."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(settings))
    files = [f"model.safetensors-{n}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    index = {name: files[number % shards] for number, name in enumerate(tensors)}
    for file in files:
        save_file({name: x.contiguous().clone() for name, x in tensors.items() if index[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    return folder


def assert_same_bytes(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(x.contiguous().flatten().view(torch.uint8) for x in (actual[name], tensor))), name


def split_experts(tensors, where=""):
    result = {}
    for name, tensor in tensors.items():
        if not (name.startswith(where) and name.endswith(("experts.gate_up_proj", "experts.down_proj"))):
            result[name] = tensor
            continue
        module, kind = name.rsplit(".", 1)
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, matrix in enumerate(tensor):
            result |= {f"{module}.{expert}.{p}.weight": x for p, x in zip(parts, matrix.chunk(len(parts)), strict=True)}
    return result


def release(model, dtype=torch.bfloat16):
    """A transformers model's tensors and config as Qwen publishes them.

    That is: an MTP head, experts fused in the backbone but apart in the head, and two kinds of vector in float32.
    """
    generator = torch.Generator().manual_seed(1)
    tensors, settings = dict(model.state_dict()), json.loads(model.config.to_json_string(use_diff=False))
    text = settings.get("text_config", settings)
    hidden, last = text["hidden_size"], f"layers.{text['num_hidden_layers'] - 1}."
    shapes = {f"layers.0.{name.split(last)[1]}": x.shape for name, x in tensors.items() if last in name}
    shapes |= {f"{norm}.weight": (hidden,) for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    shapes["fc.weight"] = (hidden, 2 * hidden)
    tensors |= {f"mtp.{name}": 0.15 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    text |= {"mtp_num_hidden_layers": 1, "dtype": str(dtype).removeprefix("torch.")}
    if settings["tie_word_embeddings"]:
        del tensors["lm_head.weight"]
    wide = ("A_log", "linear_attn.norm.weight")
    cast = {name: x.to(torch.float32 if name.endswith(wide) else dtype) for name, x in tensors.items()}
    return split_experts(cast, "mtp."), settings


def block_quantized(tensors, settings, scale_dtype=torch.float32, pattern=QUANTIZED):
    result = dict(tensors)
    for name in filter(pattern.search, tensors):
        weight = tensors[name].float()
        peaks = [[block.abs().amax((-2, -1)) for block in band.split(128, -1)] for band in weight.split(128, -2)]
        scale = (torch.stack([torch.stack(band, -1) for band in peaks], -2) / 448).to(scale_dtype)
        result[name] = (weight / _spread(scale, weight)).clamp(-448, 448).to(torch.float8_e4m3fn)
        result[f"{name}_scale_inv"] = scale
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return result, settings | {"quantization_config": quantization}


def multiplied_out(tensors):
    return {
        name: x.float() * _spread(tensors[f"{name}_scale_inv"], x) if x.dtype == torch.float8_e4m3fn else x
        for name, x in tensors.items()
        if not name.endswith("_scale_inv")
    }


def _spread(scale, weight):
    rows, columns = (torch.arange(size) // 128 for size in weight.shape[-2:])
    return scale.float()[..., rows[:, None], columns]
