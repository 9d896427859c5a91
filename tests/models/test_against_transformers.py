import dataclasses

import pytest
import torch
import transformers

from deltafold import functional as F
from deltafold import models, runtime
from support.model_comparison import assert_logits_and_gradients_match
from support.oracles import oracle_logits, random_qwen, relative_error


@pytest.mark.parametrize(
    "options",
    [{}, {"tied": True, "multimodal": True}, {"moe": True, "num_hidden_layers": 4}, {"moe": True, "multimodal": True}],
    ids=str,
)
def test_qwen_logits_and_every_gradient(tmp_path, options):
    assert_logits_and_gradients_match(random_qwen(tmp_path, **options), tmp_path)


@pytest.mark.parametrize("per_token", [1, 2])
def test_all_tokens_on_the_same_experts(tmp_path, per_token):
    model = random_qwen(moe=True, num_experts_per_tok=per_token)
    with torch.no_grad():  # one channel of the stream is large for every token, and the routers read it
        model.model.embed_tokens.weight[:, 0] = 10
        for layer in model.model.layers:
            layer.mlp.gate.weight[:, 0] = torch.tensor([-1.0, -1.0, 1.0, -1.0, 0.9, -1.0])
            layer.mlp.gate.weight[:, 1:] *= 0.1
            if per_token == 1:  # its one weight is always 1, so the router's gradient is zero and rounding alone
                layer.mlp.gate.weight.register_hook(torch.zeros_like)
    model.save_pretrained(tmp_path)
    metrics, grads = assert_logits_and_gradients_match(model, tmp_path)
    used = metrics["expert_load"] > 0
    assert used.sum(1).tolist() == [per_token] * 2
    for layer, own in zip(grads["layers"], used, strict=True):
        assert not layer["moe"]["experts"]["gate_up"]["weight"][~own].any()


def test_llama_logits_and_every_gradient(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, initializer_range=0.2, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(tmp_path)
    assert_logits_and_gradients_match(model, tmp_path)


@torch.no_grad()
def test_smollm2_logits():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ckpt = runtime.load(name, "float32")
    ids = ckpt.tokenizer.encode("The capital of France is")
    logits = models.logits(ckpt.config, ckpt.params, F.pack([ids]))[0]
    model = transformers.AutoModelForCausalLM.from_pretrained(ckpt.source.folder, dtype=torch.float32)
    assert relative_error(logits, oracle_logits(model, ids)) < 1e-4
    assert ckpt.tokenizer.decode([logits[-1].argmax()]) == " Paris"


@pytest.mark.parametrize("preset", ["tiny", "tiny-moe"])
@torch.no_grad()
def test_transformers_loads_a_saved_preset(tmp_path, preset):
    ckpt = runtime.load(preset)
    torch.manual_seed(0)
    ckpt = dataclasses.replace(ckpt, params=F.tree.map(lambda x: x + 0.03 * torch.randn_like(x), ckpt.params))
    runtime.save(ckpt, tmp_path)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"] and all(key.startswith("mtp.") for key in report["unexpected_keys"])
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path).encode("Größe matters")
    assert ids == ckpt.tokenizer.encode("Größe matters")
    assert relative_error(models.logits(ckpt.config, ckpt.params, F.pack([ids]))[0], oracle_logits(model, ids)) < 1e-4
