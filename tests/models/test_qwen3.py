"""Qwen3, dense and with experts, against transformers and PEFT."""

import dataclasses

import peft
import pytest
import torch
import transformers

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.models.families.config_json import from_json, to_json
from deltafold.models.families.qwen3 import qwen3
from support.model_comparison import assert_logits_and_gradients_match
from support.model_folders import assert_same_bytes, read_settings, read_tensors
from support.oracles import oracle_logits, random_documents, relative_error
from support.ranks import quick_start
from support.runs import logged, phrases

SIZES = {
    "vocab_size": 272,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rope_theta": 1000.0,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
MODELS = {
    "dense": {"tie_word_embeddings": True},
    "experts": {**EXPERTS, "norm_topk_prob": True},
    "mixed": {**EXPERTS, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]},
}
(IDS,) = random_documents(20)


def random_qwen3(name, folder=None):
    """Every weight is perturbed, since neutral norms would hide mistakes."""
    family = "Qwen3" if name == "dense" else "Qwen3Moe"
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}ForCausalLM")(
        getattr(transformers, f"{family}Config")(**SIZES | MODELS[name])
    )
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * (0.3 if weight.ndim == 1 else 0.1)
    if folder is not None:
        model.save_pretrained(folder)
        runtime.Tokenizer.byte_level().save(folder)
    return model.eval()


def logits(ckpt):
    return models.logits(ckpt.config, ckpt.params, F.pack([IDS]))[0]


def train(folder, out, **options):
    data = phrases(folder.parent / "data.jsonl")
    settings = {"steps": 3, "batch": 2, "seq_len": 32, "lr": 1e-2, "dtype": "float32", **options}
    runtime.train(runtime.Settings(model=folder, data=data, out=out, **settings))
    return logged(out, "loss", "grad_norm")


@pytest.mark.parametrize("name", MODELS)
def test_logits_gradients_and_greedy_tokens(tmp_path, name):
    model = random_qwen3(name, tmp_path)
    assert_logits_and_gradients_match(model, tmp_path)
    expected = model.generate(torch.tensor([IDS]), max_new_tokens=8, do_sample=False)[0, len(IDS) :]
    (completion,) = runtime.generate(runtime.load(tmp_path), [IDS], 8, stop_tokens=[])
    assert list(completion.tokens) == expected.tolist()


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_transformers_loads_what_is_saved(tmp_path, name):
    model = random_qwen3(name, tmp_path / "source")
    ckpt = runtime.load(tmp_path / "source")
    runtime.save(ckpt, tmp_path / "copy")
    assert read_settings(tmp_path / "copy") == read_settings(tmp_path / "source")
    runtime.save(dataclasses.replace(ckpt, source=None), tmp_path / "new")
    for saved in ("copy", "new"):  # with one tensor for each expert, as published
        assert_same_bytes(read_tensors(tmp_path / saved), read_tensors(tmp_path / "source"))
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "new", output_loading_info=True)
    assert type(loaded) is type(model) and not any(report.values())
    assert torch.equal(oracle_logits(loaded, IDS), oracle_logits(model, IDS))


@pytest.mark.parametrize(
    ("name", "targets"), [("dense", "all-linear"), ("mixed", "all-linear"), ("mixed", "all-linear,experts")]
)
def test_peft_loads_a_trained_adapter(tmp_path, name, targets):
    model = random_qwen3(name, tmp_path / "base")
    train(tmp_path / "base", tmp_path / "run", lora_rank=2, lora_targets=targets)
    with torch.no_grad():
        ours = logits(runtime.load(tmp_path / "base", adapter=tmp_path / "run" / "adapter"))
        assert relative_error(ours, oracle_logits(model, IDS)) > 0.01
        tuned = peft.PeftModel.from_pretrained(model, tmp_path / "run" / "adapter")
        assert relative_error(ours, oracle_logits(tuned, IDS)) < 1e-4
    assert peft.get_peft_model_state_dict(tuned).keys() == read_tensors(tmp_path / "run" / "adapter").keys()


@torch.no_grad()
def test_an_adapter_from_peft_loads(tmp_path):
    options = peft.LoraConfig(r=2, target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"])
    tuned = peft.get_peft_model(random_qwen3("mixed", tmp_path / "base"), options)
    for name, weight in tuned.named_parameters():
        if "lora_B" in name:
            weight.normal_(0, 0.1)
    tuned.save_pretrained(tmp_path / "adapter")
    ours = logits(runtime.load(tmp_path / "base", adapter=tmp_path / "adapter"))
    assert relative_error(ours, oracle_logits(tuned.eval(), IDS)) < 1e-4


@pytest.mark.parametrize("mesh", ["fsdp=2,ep=2", "tp=2"])
def test_a_mesh_trains_as_one_process_does(tmp_path, mesh):
    random_qwen3("mixed", tmp_path / "base")
    expected = train(tmp_path / "base", tmp_path / "alone")
    with quick_start():
        actual = train(tmp_path / "base", tmp_path / "sharded", nproc=2, mesh=mesh, batch=2 if mesh == "tp=2" else 1)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


MOE_SETTINGS = {"model_type": "qwen3_moe", **SIZES, **EXPERTS}


def test_keys_that_are_left_out_have_transformers_defaults():
    for model_type, reference in ("qwen3", transformers.Qwen3Config), ("qwen3_moe", transformers.Qwen3MoeConfig):
        sizes = {key: value for key, value in (SIZES | EXPERTS).items() if key not in ("head_dim", "rope_theta")}
        config, theirs = from_json({"model_type": model_type, **sizes}), reference(**sizes)
        assert config.head_dim == getattr(theirs, "head_dim", 32 // 4)
        assert config.normalize_top_k == getattr(theirs, "norm_topk_prob", True)
        assert config.max_positions == theirs.max_position_embeddings
        assert config.rope_theta == theirs.rope_parameters["rope_theta"]


def test_any_mix_of_blocks_is_described():
    config = qwen3([True, False, False, True], 8, mtp_heads=1, vocab_size=9, hidden_size=8, heads=2, kv_heads=1,
                   mlp_size=4, experts=3, experts_per_token=2, expert_size=4)  # fmt: skip
    for original in (None, MOE_SETTINGS | {"decoder_sparse_step": 2, "num_local_experts": 6}):
        written = to_json(config, original)
        assert (written["model_type"], written["mlp_only_layers"]) == ("qwen3_moe", [1, 2])
        assert from_json(written) == config


@pytest.mark.parametrize(
    "changes",
    [
        {"use_sliding_window": True},
        {"layer_types": ["full_attention", "sliding_attention"]},
        {"attention_bias": True},
        {"partial_rotary_factor": 0.5},
        {"mlp_only_layers": "0"},
        {"decoder_sparse_step": 0},
        {"norm_topk_prob": "yes"},
    ],
    ids=str,
)
def test_refusals(changes):
    (key,) = changes
    with pytest.raises(F.InputError, match=key.replace("layer_types", "sliding_attention")):
        from_json(MOE_SETTINGS | changes)
