import dataclasses
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deltafold import functional as F
from deltafold import models
from deltafold.models import stored_names
from deltafold.models.families import PRESETS
from deltafold.models.families.config_json import encoder_from_json, from_json, to_json
from deltafold.models.families.llama import llama

# The published checkpoints' parameters: the text model's, and the prediction head's.
COUNTS = {
    "qwen3.5-0.8b": (752_393_024, 20_452_864),
    "qwen3.5-2b": (1_881_825_088, 60_828_160),
    "qwen3.5-4b": (4_205_751_296, 120_599_552),
    "qwen3.5-9b": (8_953_803_264, 243_290_624),
    "qwen3.5-27b": (26_895_998_464, 424_699_392),
    "qwen3.5-35b-a3b": (34_660_610_688, 844_640_768),
    "qwen3.5-122b-a10b": (122_111_526_912, 2_523_679_232),
    "qwen3.5-397b-a17b": (396_346_350_336, 6_595_568_128),
}
TINY = to_json(models.preset("tiny-moe"))


@pytest.mark.parametrize("name", COUNTS)
def test_parameter_counts(name):
    spec = F.tree.paths(models.spec(models.preset(name)))
    sizes = {p.name: math.prod(p.shape) for path, param in spec.items() for p in stored_names.pieces(path, param)}
    head = sum(size for stored, size in sizes.items() if stored.startswith("mtp."))
    assert (sum(sizes.values()) - head, head) == COUNTS[name]


def test_every_config_survives_writing():
    sizes = {"vocab_size": 9, "hidden_size": 8, "heads": 2, "kv_heads": 1, "mlp_size": 4}
    unusual = [
        llama(2, 4, **sizes).with_mtp_heads(1),
        models.preset("tiny", head_dim=44, rotary_dim=30, bidirectional_prompt=True, mtp_heads=3),
        models.preset("tiny", rope_scaling=F.RopeScaling("yarn", 4.0, 512, truncate=False)),
    ]
    for config in [*map(models.preset, PRESETS), *unusual]:
        written = to_json(config)
        assert (
            from_json(written).with_encoders({name: encoder_from_json(written, name) for name in config.encoders})
            == config
        )


def test_a_multimodal_config_keeps_what_did_not_change():
    text = {key: value for key, value in TINY.items() if key not in ("tie_word_embeddings", "layer_types")}
    original = {"model_type": "intern_s2_preview", "text_config": text, "ts_config": {"layers": 17}}
    config = from_json(original)
    assert config == models.preset("tiny-moe")
    assert to_json(config, original) == original
    assert from_json(original | {"tie_word_embeddings": True}).tied_head
    assert from_json(original | {"jev_prompt_attention": "bidirectional"}).bidirectional_prompt
    changed = to_json(dataclasses.replace(config, vocab_size=300), original)
    assert changed == original | {"text_config": text | {"vocab_size": 300}}


def test_older_spellings_of_rope():
    old = TINY | {"rope_parameters": None, "rope_scaling": None, "rope_theta": 5000, "partial_rotary_factor": 0.25}
    assert (from_json(old).rope_theta, from_json(old).rotary_dim) == (5000, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "interns2_mobius"}, "architecture 'interns2_mobius'"),
        ({"model_type": "qwen3_5", "text_config": TINY}, "model_type is 'qwen3_5_moe_text'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "RoPE type 'longrope'"),
        ({"rope_scaling": {"type": "linear"}}, "RoPE type 'linear'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "method 'gptq'"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 32]}}, "weight_block_size"),
        ({"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}, "'static'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings is 'false'"),
        ({"jev_prompt_attention": "prefix"}, "jev_prompt_attention is 'prefix'"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "128"}, "hidden_size must be a whole number"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers must be a whole number from 1 to 1024"),
        ({"rms_norm_eps": math.nan}, "rms_norm_eps"),
        ({"layer_types": ["sliding_attention"] * 4}, "'sliding_attention'"),
        ({"num_hidden_layers": 5}, "each of the 5 layers"),
        ({"num_key_value_heads": 3}, "multiple of kv_heads=3"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(F.InputError, match=message):
        from_json(TINY | changes)


CHANGES = {
    "blocks": ((models.DELTA_NET, models.ATTENTION),),
    "mtp_blocks": ((models.ATTENTION.with_settings(attention_window=4), models.MOE),),
    "qk_norm": False,
    "norm_offset": 0.5,
    "attention_window": 8,
    "normalize_top_k": False,
    "shared_expert_size": 0,
}


@pytest.mark.parametrize("name", CHANGES)
def test_no_architecture_describes_what_it_would_lose(name):
    config = dataclasses.replace(models.preset("tiny-moe"), **{name: CHANGES[name]})
    for original in (None, TINY):
        written = to_json(config, original)
        assert written["model_type"] == "deltafold" and from_json(written) == config


def test_sizes_that_no_layer_reads_need_not_be_stored():
    assert to_json(models.preset("tiny-moe", mlp_size=77)) == TINY


@pytest.mark.parametrize(
    ("key", "value", "name", "expected"),
    [
        ("vocab_size", 300.0, "vocab_size", 300),
        ("max_position_embeddings", None, "max_positions", 32768),
        ("linear_conv_kernel_dim", 3, "conv_width", 3),
        ("num_experts_per_tok", 5, "experts_per_token", 5),
        ("shared_expert_intermediate_size", 7, "shared_expert_size", 7),
        ("rms_norm_eps", 1e-5, "norm_eps", 1e-5),
        ("initializer_range", 0, "init_std", 0.0),
        ("router_aux_loss_coef", 0.5, "balance_weight", 0.5),
        ("rope_parameters", {"rope_theta": 1e7}, "rotary_dim", 8),
        ("mtp_num_hidden_layers", 0, "mtp_blocks", ()),
    ],
)
def test_a_key_changes_its_own_field_and_no_other(key, value, name, expected):
    assert from_json(TINY | {key: value}) == dataclasses.replace(models.preset("tiny-moe"), **{name: expected})


KEYS = st.sampled_from([*TINY, *TINY["rope_parameters"], "text_config", "quantization_config", "quant_method"])
ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "fp8", "llama", "qwen3_5"])
VALUES = st.recursive(ATOMS, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner), max_leaves=4)


def test_any_json_is_a_model_or_an_input_error():
    accepted = []

    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(st.dictionaries(KEYS, VALUES, min_size=1, max_size=2))
    def check(changes):
        try:
            config = from_json(TINY | changes)
        except F.InputError:
            accepted.append(False)
            return
        accepted.append(True)
        models.spec(config)
        assert to_json(config, TINY | changes)["model_type"] != "deltafold"
        assert from_json(to_json(config, TINY | changes)) == config

    check()
    assert 15 < sum(accepted) < len(accepted) - 15


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("tiny", {"hiden_size": 8}, "no setting 'hiden_size'.*hidden_size"),
        ("tiny", {"mlp_size": 0}, "'mlp', 'embed'.*empty shape"),
        ("tiny-moe", {"expert_size": 0, "mlp_size": 8}, "empty shape"),
        ("tiny-moe", {"experts_per_token": 0}, "Set experts_per_token"),
    ],
)
def test_a_misspelled_or_missing_size_is_refused(name, changes, message):
    with pytest.raises(F.InputError, match=message):
        models.spec(models.preset(name, **changes))
