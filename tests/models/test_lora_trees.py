import dataclasses

import pytest
import torch

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.functional.ops.lora import LowRank
from deltafold.models import lora
from deltafold.models.lora.targets import select
from support.oracles import random_documents, relative_error

CONFIG = models.preset("tiny-moe", hidden_size=32, expert_size=16, shared_expert_size=16)
BATCH = F.pack(random_documents(9, 12), length=12)
MIXERS = {"q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"}
MLPS = {"gate_proj", "up_proj", "down_proj"}


def trained(adapter):
    torch.manual_seed(0)
    return F.tree.map(lambda leaf: leaf + 0.03 * torch.randn_like(leaf), adapter)


@pytest.mark.parametrize(
    ("targets", "expected", "count"),
    [
        ("attention", MIXERS, 19),
        ("language-linear", MIXERS | MLPS, 31),
        ("all-linear", MIXERS | MLPS | {"shared_expert_gate"}, 35),
        ("experts", {"gate_up_proj", "down_proj"}, 8),
        ("down_proj", {"down_proj"}, 4),
        ("mlp.experts.down_proj", {"down_proj"}, 4),
        (["q_proj, v_proj", "q_proj"], {"q_proj", "v_proj"}, 2),
        ("layers.[01].*.in_proj_?", {"in_proj_z", "in_proj_a", "in_proj_b"}, 6),
        (r"model\.language_model\.layers\.\d{1,2}\.self_attn\.(q|k)_proj", {"q_proj", "k_proj"}, 2),
        ("mtp.*.q_proj,mtp.fc", {"q_proj", "fc"}, 2),
    ],
)
def test_targets(targets, expected, count):
    chosen = select(CONFIG, targets)
    assert ({site.name for site in chosen}, len(chosen)) == (expected, count)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": "q_proj,qproj"}, "'qproj' matches no projection"),
        ({"targets": "proj"}, "'proj' matches no projection"),
        ({"targets": "lm_head"}, "LoRA on lm_head is not supported"),
        ({"targets": "embed_tokens"}, "LoRA on model.embed_tokens is not supported"),
        ({"targets": "gate"}, "mlp.gate is not supported"),
        ({"targets": []}, "at least one target"),
        ({"rank": 0}, "rank"),
        ({"alpha": float("nan")}, "alpha"),
        ({"dropout": 1.0}, "dropout"),
        ({"dropout": 0.1, "targets": "experts"}, "routed experts has no dropout"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(F.InputError, match=message):
        lora.init(CONFIG, **options)


def test_a_tied_head_is_refused_by_its_own_name():
    with pytest.raises(F.InputError, match="LoRA on lm_head is not supported"):
        lora.init(models.preset("tiny"), targets="lm_head")


def test_a_new_adapter_changes_nothing_and_alone_gets_gradients():
    params, adapter = models.init(CONFIG), lora.init(CONFIG, 2, targets="all-linear,experts")
    attached = lora.attach(params, adapter)
    assert torch.equal(models.logits(CONFIG, attached, BATCH), models.logits(CONFIG, params, BATCH))
    for parted, given in zip(lora.split(attached), (adapter, params), strict=True):
        assert F.tree.flatten(parted)[1] == F.tree.flatten(given)[1]
        assert all(a is b for a, b in zip(F.tree.leaves(parted), F.tree.leaves(given), strict=True))
    assert lora.split(params)[0] == {}

    _, grads = F.value_and_grad(lambda own: models.loss(CONFIG, lora.attach(params, own), BATCH)[0])(adapter)
    assert {path: bool(grad.any()) for path, grad in F.tree.paths(grads).items()} == {
        path: path.endswith(".b") for path in lora.audit(adapter)["tensors"]
    }
    with pytest.raises(F.InputError, match="already has an adapter"):
        lora.attach(attached, adapter)


def test_an_adapter_of_another_model_is_refused():
    with pytest.raises(F.InputError, match=r"changes layers\.0\.mlp\.gate_up, which"):
        lora.attach(models.init(CONFIG), lora.init(models.preset("tiny"), 2))


@pytest.mark.parametrize(
    ("changes", "targets"),
    [
        ({"shared_expert_size": 8}, "up_proj"),  # its rows would lie inside the gate's
        ({"shared_expert_size": 32}, "gate_proj"),  # its rows would cover the gate's and `up`'s
        ({"shared_expert_size": 8}, "down_proj"),
        ({"experts": 2 * CONFIG.experts}, "experts"),
    ],
)
def test_an_adapter_of_other_sizes_is_refused_wherever_it_goes(changes, targets, backend, tmp_path):
    params = lora.attach(models.init(CONFIG), lora.init(dataclasses.replace(CONFIG, **changes), 2, targets=targets))
    ckpt, run = runtime.Checkpoint(CONFIG, params, runtime.Tokenizer.byte_level()), F.Run(backend)
    block = dataclasses.replace(CONFIG, blocks=((models.MOE,),))
    alone = {**params, "layers": [{models.MOE.name: params["layers"][0][models.MOE.name]}]}
    for use in (
        lambda: models.logits(block, alone, BATCH, run=run),
        lambda: models.prefill(block, alone, models.init_cache(block, alone, 1, 16), [[1, 2]], run=run),
        lambda: lora.merge(params),
        lambda: runtime.save(ckpt, tmp_path / "model"),
        lambda: runtime.save_adapter(ckpt, tmp_path / "adapter"),
    ):
        with pytest.raises(F.InputError, match="was made for another"):
            use()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("a", "b", "start"), [((2, 4), (8, 2), 1), ((2, 4), (4, 2), -1), ((2, 4), (8, 3), 0), ((4,), (8,), 0)]
)
def test_a_pair_built_by_hand_must_fit(a, b, start, backend):
    pair = {"a": torch.ones(a), "b": torch.ones(b), "spec": LowRank(start, 1.0)}
    with pytest.raises(F.InputError, match=r"adapter of own .* a weight of shape \(8, 4\)"):
        F.linear({"weight": torch.ones(8, 4), "lora": {"own": pair}}, torch.ones(3, 4), run=F.Run(backend))


def test_audit():
    abstract = lora.spec(CONFIG, 2, targets="o_proj")
    pair = "layers.3.attention.out.lora.o_proj"
    assert lora.audit(abstract) == {"parameters": 320, "tensors": {f"{pair}.a": 256, f"{pair}.b": 64}}
    with pytest.raises(F.InputError, match=r"embed\.weight would train"):
        lora.audit(lora.attach(models.spec(CONFIG), abstract))
    with pytest.raises(F.InputError, match="nothing would train"):
        lora.audit({})


@pytest.mark.parametrize("quantized", [False, True])
def test_merging_keeps_the_logits_and_its_inputs(quantized):
    params = models.fp8.quantize(CONFIG, models.init(CONFIG)) if quantized else models.init(CONFIG)
    attached = lora.attach(params, trained(lora.init(CONFIG, 3, targets="all-linear,experts")))
    before = models.logits(CONFIG, attached, BATCH)
    assert relative_error(models.logits(CONFIG, lora.merge(attached), BATCH), before) < 1e-5
    assert relative_error(models.logits(CONFIG, params, BATCH), before) > 0.1
    assert torch.equal(models.logits(CONFIG, attached, BATCH), before)


def test_dropout_depends_on_the_key_and_not_on_the_split():
    attached = lora.attach(models.init(CONFIG), trained(lora.init(CONFIG, 2, dropout=0.5)))

    def loss(batch, key):
        return models.loss(CONFIG, attached, batch, run=F.Run(key=key))[0]

    assert len({float(loss(BATCH, key)) for key in (None, 1, 1, 2)}) == 3
    torch.testing.assert_close(sum(loss(part, 1) for part in F.split(BATCH, 2)), loss(BATCH, 1), rtol=1e-6, atol=0)


def test_a_layer_of_ones_own_gets_lora():
    weight = F.Param((32, 32), ("embed", None))
    own = models.Layer("mix", lambda _: {"proj": {"weight": weight}}, lambda _, p, x, *rest: F.linear(p["proj"], x))
    config = dataclasses.replace(CONFIG, blocks=((own,),), mtp_blocks=())
    attached = lora.attach(models.init(config), trained(lora.init(config, 2, targets="mix.proj")))
    torch.testing.assert_close(*(models.logits(config, p, BATCH) for p in (attached, lora.merge(attached))))


def test_fp8_leaves_a_vector_called_weight_alone():
    spec = {"gain": {"weight": F.Param((32,), ("embed",))}, "proj": {"weight": F.Param((32, 32), ("embed", None))}}
    config = dataclasses.replace(CONFIG, blocks=((models.Layer("own", lambda _: spec, None),),), mtp_blocks=())
    own = models.fp8.quantize(config, models.init(config))["layers"][0]["own"]
    assert (own["gain"]["weight"].dtype, own["proj"]["weight"].dtype) == (torch.float32, torch.float8_e4m3fn)
