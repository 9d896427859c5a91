"""Tiny random Qwen3.5 models in transformers, as an independent oracle."""

import torch

SIZES = {
    "vocab_size": 272,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.5},
}
DENSE = {"intermediate_size": 48}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 4}


def random_qwen(folder=None, *, moe=False, multimodal=False, tied=False, seed=0, **sizes):
    """A float32 model, also saved in `folder` if one is given. `sizes` replace fields of its text config.

    At its default initialisation a state decays at once and every norm is neutral, which would hide most mistakes. So
    decay is slow here, and every weight is perturbed. transformers ignores document boundaries: give it one at a time.
    """
    import transformers

    family = "Qwen3_5Moe" if moe else "Qwen3_5"
    text = {**SIZES, **(EXPERTS if moe else DENSE), "tie_word_embeddings": tied, **sizes}
    if "num_hidden_layers" in sizes and "layer_types" not in sizes:
        del text["layer_types"]
    if multimodal:
        vision = {**VISION, "out_hidden_size": text["hidden_size"], "patch_size": 2}
        config = getattr(transformers, f"{family}Config")(
            text_config=text, vision_config=vision, tie_word_embeddings=tied
        )
    else:
        config = getattr(transformers, f"{family}TextConfig")(**text)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = getattr(transformers, family + ("ForConditionalGeneration" if multimodal else "ForCausalLM"))(config)
        for name, weight in model.named_parameters():
            weight += torch.randn_like(weight) * (0.3 if weight.ndim == 1 or "conv1d" in name else 0.1)
            if name.endswith("A_log"):
                weight -= 5
    if folder is not None:
        model.save_pretrained(folder)
    return model.eval()


def oracle_logits(model, document):
    """[T, V] for one list of ids."""
    return model(input_ids=torch.as_tensor(document)[None], use_cache=False).logits[0]


def random_documents(*lengths, vocabulary=256, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(vocabulary, (length,), generator=generator).tolist() for length in lengths]


def relative_error(actual, expected):
    return float((actual.detach().double() - expected.detach().double()).norm() / expected.norm().clamp(min=1e-30))
