import dataclasses
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.functional.core.dispatch import say_once
from deltafold.runtime.cli import main
from support.model_folders import assert_same_bytes, edit_settings, read_settings, read_tensors
from support.oracles import oracle_logits, random_documents, random_qwen, relative_error

(IDS,) = random_documents(24)
SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
GATE_UP, DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
ROUTED = {"target_modules": ["q_proj"], "target_parameters": [DOWN, GATE_UP]}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def logits(ckpt):
    return models.logits(ckpt.config, ckpt.params, F.pack([IDS]))[0]


def peft_adapter(model, folder, **options):
    """Wrap `model` and save the adapter, as if trained on text. Returns its logits."""
    torch.manual_seed(0)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 5, **options}))
    for name, weight in wrapped.named_parameters():
        if "lora_B" in name and "visual" not in name:
            weight.normal_(0, 0.1)
    wrapped.save_pretrained(folder)
    return oracle_logits(wrapped.eval(), IDS)


def as_a_server_merges(model, folder):
    """The logits under a reader that knows one rank and one scale, and needs both matrices of adapted experts."""
    settings, tensors = read_settings(folder, SETTINGS), read_tensors(folder)
    rank, scale = settings["r"], settings["lora_alpha"] / settings["r"]
    weights = dict(model.named_parameters())
    for key in [key for key in tensors if "lora_A" in key]:
        a, b = tensors[key], tensors[key.replace("lora_A", "lora_B")]
        module = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
        if ".experts" not in module:
            assert len(a) == rank
            weights[f"{module}.weight"] += scale * b @ a
            continue
        experts = module.removesuffix(".base_layer")
        assert {f"base_model.model.{experts}{inner}.lora_A.weight" for inner in ("", ".base_layer")} <= tensors.keys()
        update = torch.einsum("ore,eri->eoi", b.unflatten(1, (rank, -1)), a.unflatten(0, (-1, rank)))
        weights[f"{experts}.{'down_proj' if module == experts else 'gate_up_proj'}"] += scale * update
    return oracle_logits(model, IDS)


def with_adapter(ckpt, **options):
    torch.manual_seed(0)
    adapter = F.tree.map(lambda x: x + 0.05 * torch.randn_like(x), models.lora.init(ckpt.config, 3, **options))
    return dataclasses.replace(ckpt, params=models.lora.attach(ckpt.params, adapter))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({"tied": True}, {"target_modules": "all-linear", "lora_dropout": 0.1, "use_rslora": True}),
        ({"moe": True, "multimodal": True}, {"target_modules": "all-linear"}),
        ({}, {"target_modules": r".*\.(in_proj_.|up_proj)", "rank_pattern": {"in_proj_z": 5}}),
        ({}, {"target_modules": ["up_proj", "k_proj"], "alpha_pattern": {r"1\.mlp.up_proj": 0.7}}),
        ({}, {"target_modules": ["up_proj", "k_proj"], "layers_to_transform": [0]}),
        ({}, {"target_modules": ["up_proj", "down_proj"], "exclude_modules": ["0.mlp.up_proj"]}),
        *(({"moe": True, "moe_intermediate_size": width}, ROUTED) for width in (8, 16, 32)),
        ({"moe": True}, {"target_modules": [], "target_parameters": [GATE_UP]}),
        ({"moe": True, "multimodal": True}, {**ROUTED, "target_parameters": [f"1.{DOWN}"]}),
        ({"moe": True}, {**ROUTED, "rank_pattern": {"experts.down_proj": 2}, "alpha_pattern": {"gate_up_proj": 9}}),
    ],
    ids=str,
)
def test_from_peft_and_back(tmp_path, model, options):
    base, theirs, ours, merged = (tmp_path / name for name in ("base", "theirs", "ours", "merged"))
    expected = peft_adapter(random_qwen(base, **model), theirs, **options)
    ckpt = runtime.load(base, adapter=theirs)
    assert relative_error(logits(ckpt), expected) < 1e-4 and relative_error(logits(runtime.load(base)), expected) > 0.01

    runtime.save_adapter(ckpt, ours)
    if len(options.get("target_parameters", ())) != 1:
        assert read_tensors(ours).keys() == {key for key in read_tensors(theirs) if "visual" not in key}
    assert relative_error(as_a_server_merges(random_qwen(**model), ours), expected) < 1e-4
    reloaded = peft.PeftModel.from_pretrained(random_qwen(**model), ours)
    assert relative_error(oracle_logits(reloaded, IDS), expected) < 1e-4
    again = runtime.load(base, adapter=ours)
    assert F.tree.paths(again.params).keys() == F.tree.paths(ckpt.params).keys()
    if options.keys() & {"rank_pattern", "alpha_pattern"}:  # folding a scale into B rounds it
        assert relative_error(logits(again), logits(ckpt)) < 1e-5
    else:
        assert torch.equal(logits(again), logits(ckpt))

    main(["export", "--model", str(base), "--adapter", str(theirs), "--out", str(merged)])
    assert read_tensors(merged).keys() == read_tensors(base).keys()
    assert (
        relative_error(oracle_logits(transformers.AutoModelForCausalLM.from_pretrained(merged), IDS), expected) < 1e-4
    )


@pytest.mark.parametrize("targets", ["attention", "language-linear", "all-linear,experts", "layers.0.*.up_proj"])
def test_peft_reads_each_scope(tmp_path, targets):
    model = random_qwen(tmp_path / "base", moe=True)
    ckpt = with_adapter(runtime.load(tmp_path / "base"), targets=targets)
    runtime.save_adapter(ckpt, tmp_path / "adapter")
    wrapped = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
    assert relative_error(oracle_logits(wrapped, IDS), logits(ckpt)) < 1e-4
    assert peft.get_peft_model_state_dict(wrapped).keys() == read_tensors(tmp_path / "adapter").keys()


def test_both_spellings_apply(tmp_path, caplog):
    say_once.cache_clear()
    random_qwen(tmp_path / "base", multimodal=True)
    ckpt = with_adapter(runtime.load(tmp_path / "base"), dropout=0.25)
    for text_only in (None, True):
        runtime.save_adapter(ckpt, tmp_path / "adapter", text_only=text_only)
        assert all(("language_model" in key) != bool(text_only) for key in read_tensors(tmp_path / "adapter"))
        assert ("vLLM applies none" in caplog.text) == bool(text_only)
        again = runtime.load(tmp_path / "base", adapter=tmp_path / "adapter")
        assert F.tree.flatten(again.params)[1] == F.tree.flatten(ckpt.params)[1]
        assert torch.equal(logits(again), logits(ckpt))
    text_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    wrapped = peft.PeftModel.from_pretrained(text_model, tmp_path / "adapter")
    assert relative_error(oracle_logits(wrapped, IDS), logits(ckpt)) < 1e-4


def test_an_adapter_of_the_mtp_head(tmp_path, caplog):
    say_once.cache_clear()
    ckpt = with_adapter(runtime.load("tiny"), targets="q_proj,mtp.*")
    runtime.save_adapter(ckpt, tmp_path)
    assert "export it merged" in caplog.text
    torch.testing.assert_close(F.tree.paths(runtime.load("tiny", adapter=tmp_path).params), F.tree.paths(ckpt.params))


@pytest.fixture(scope="module")
def square(tmp_path_factory):
    """A base whose gate_up experts are square and whose down experts are not, a PEFT adapter, and its logits."""
    root = tmp_path_factory.mktemp("square")
    with torch.no_grad():
        model = random_qwen(root / "base", moe=True, moe_intermediate_size=16)
        return root / "base", root / "adapter", peft_adapter(model, root / "adapter", **ROUTED)


@pytest.fixture
def adapter(tmp_path, square):
    return shutil.copytree(square[1], tmp_path / "adapter")


def test_the_older_layout_of_experts(square, adapter):
    tensors = read_tensors(adapter)
    for key in [key for key in tensors if "experts" in key and "lora_A" in key]:
        a, b = tensors[key].view(6, 3, -1), tensors[key.replace("lora_A", "lora_B")].unflatten(1, (3, 6))
        tensors[key] = b.permute(2, 1, 0).flatten(0, 1).contiguous()
        tensors[key.replace("lora_A", "lora_B")] = a.permute(2, 1, 0).flatten(1).contiguous()
    save_file(tensors, adapter / WEIGHTS)
    edit_settings(adapter, SETTINGS, peft_version="0.18.1")
    assert relative_error(logits(runtime.load(square[0], adapter=adapter)), square[2]) < 1e-4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "'bias'='all'"),
        ({"fan_in_fan_out": True}, "fan_in_fan_out"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa"}, "'pissa'"),
        ({"an_option_of_the_future": 1}, "an_option_of_the_future"),
        ({"peft_type": "IA3"}, "'IA3'"),
        ({"task_type": "SEQ_CLS"}, "'SEQ_CLS'"),
        ({"lora_alpha": None}, "lora_alpha is missing"),
        ({"lora_alpha": "5"}, "lora_alpha '5' must be a finite number"),
        ({"use_rslora": "false"}, "use_rslora cannot be 'false'"),
        ({"r": 4}, "but rank 4 on this model needs"),
        ({"r": 3.5}, "whole number"),
        ({"alpha_pattern": {"(.*)*x": 1}}, "not a simple regular expression"),
        ({"target_modules": ["q_proj", "qproj"]}, "'qproj', which matches no projection"),
        ({"target_modules": ["q_proj", "v_proj"]}, "v_proj', but the adapter has no weights"),
        ({"target_modules": ".*v_proj"}, "does not target it"),
        ({"layers_to_transform": 0}, "does not target it"),
        ({"peft_version": None}, "cannot be told without peft_version"),
    ],
)
def test_refused_options(square, adapter, changes, message):
    assert read_settings(adapter, SETTINGS)["peft_type"] == "LORA"
    edit_settings(adapter, SETTINGS, **changes)
    with pytest.raises(F.InputError, match=message):
        runtime.load(square[0], adapter=adapter)


def pair(module, a=(3, 32), b=(272, 3)):
    return {f"base_model.model.{module}.lora_{k}.weight": torch.ones(s) for k, s in (("A", a), ("B", b)) if s}


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (pair("lm_head"), "LoRA on lm_head is not supported"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(3, 272)}, "lora_embedding_A"),
        (pair("model.layers.7.self_attn.q_proj"), "layers.7.self_attn.q_proj', which matches no projection"),
        (pair("model.layers.0.mlp.experts.2.up_proj"), "experts.2.up_proj', which matches no projection"),
        (pair("model.visual.merger.linear_fc1"), "visual.merger.linear_fc1', which matches no projection"),
        (pair("model.layers.1.self_attn.q_proj"), "trained on another model"),
        (pair("model.layers.1.self_attn.k_proj", b=None), "lacks lora_B"),
    ],
)
def test_weights_that_cannot_be_placed(square, adapter, extra, message):
    save_file(read_tensors(adapter) | extra, adapter / WEIGHTS)
    with pytest.raises(F.InputError, match=message):
        runtime.load(square[0], adapter=adapter)


def test_folders_of_the_wrong_kind(square, tmp_path):
    with pytest.raises(F.InputError, match="holds an adapter"):
        runtime.load(square[1])
    with pytest.raises(F.InputError, match="not an adapter's folder"):
        runtime.load(square[0], adapter=square[0])
    with pytest.raises(F.InputError, match="no adapter to save"):
        runtime.save_adapter(runtime.load(square[0]), tmp_path)


def test_an_adapter_alone_finds_its_base(square, adapter, tmp_path, capsys):
    def export(name):
        main(["export", "--adapter", str(adapter), "--out", str(tmp_path / name)])
        return logits(runtime.load(tmp_path / name))

    edit_settings(adapter, SETTINGS, base_model_name_or_path=str(square[0]))
    assert relative_error(export("merged"), square[2]) < 1e-4
    for base, message in (None, "does not name its base"), (str(tmp_path / "moved"), "moved', which is not here"):
        edit_settings(adapter, SETTINGS, base_model_name_or_path=base)
        with pytest.raises(SystemExit, match="2"):
            export("refused")
        assert message in " ".join(capsys.readouterr().err.split())


def test_an_adapter_alone_finds_its_presets_seed(tmp_path):
    ckpt = with_adapter(runtime.load("tiny", seed=5))
    runtime.save_adapter(ckpt, tmp_path / "adapter")
    runtime.save(ckpt, tmp_path / "expected")
    main(["export", "--adapter", str(tmp_path / "adapter"), "--out", str(tmp_path / "merged")])
    assert_same_bytes(read_tensors(tmp_path / "merged"), read_tensors(tmp_path / "expected"))
