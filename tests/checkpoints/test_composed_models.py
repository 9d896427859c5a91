"""Models that no Hugging Face architecture describes: hybrids of built-in layers, and models of registered ones."""

import dataclasses
import json
import runpy
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deltafold import functional as F
from deltafold import models, parallel, runtime
from deltafold.models import ATTENTION, DELTA_NET, MLP, MOE
from deltafold.models.families import composed
from deltafold.runtime import checkpoint
from support.model_folders import assert_same_bytes, edit_settings, read_settings, read_tensors
from support.oracles import random_documents, relative_error
from support.ranks import on_ranks
from support.runs import command, logged, phrases, stop_after
from support.small import lively

BATCH = F.pack(random_documents(9, 4))


def gate_spec(config):
    """Leaves of every kind, and two projections whose parts have one name."""
    hidden, width = config.hidden_size, config.width
    return {
        "up": {
            "weight": F.Param((width, hidden), (None, "embed"), parts=(F.Part("proj", width),)),
            "bias": F.Param((width,), (None,)),
        },
        "down": {"weight": F.Param((hidden, width), ("embed", None), parts=(F.Part("proj", hidden),))},
        "norm": {"weight": F.Param((width,), (None,))},
        "bank": {"weight": F.Param((2, hidden, hidden), (None, None, None), parts=(F.Part("bank_proj", hidden),))},
        "inv_freq": F.Param((2, 3, 2, 2), (None,) * 4),
    }


def gate(config, params, x, context, run):
    hidden = F.linear(params["up"], x, run=run).tanh() * params["norm"]["weight"]
    return F.linear(params["down"], hidden, run=run) * (config.gain + params["inv_freq"].mean())


def gate_step(config, params, x, cache, place, run):
    return gate(config, params, x, None, run)


GATE = models.Layer("gate", gate_spec, gate, gate_step, per_token=True, settings={"width": 24, "gain": 1.0})
SIZES = {"hidden_size": 32, "heads": 2, "kv_heads": 1, "head_dim": 16, "mlp_size": 16, "experts": 4, "expert_size": 16}
BUILT_IN = dataclasses.replace(
    models.preset("tiny-moe", **SIZES, shared_expert_size=16),
    blocks=((DELTA_NET, ATTENTION.with_settings(attention_window=3), MLP, MOE), (MLP,)),
)
CUSTOM = dataclasses.replace(
    BUILT_IN, blocks=((ATTENTION, GATE), (ATTENTION, GATE.with_settings(width=8, gain=0.5))), mtp_blocks=()
)


@pytest.fixture(autouse=True)
def registry(monkeypatch):
    """Keeps these tests' layers from other tests. Returns a function that forgets them, as a new process would."""
    built_in = {layer.name: layer for layer in (ATTENTION, DELTA_NET, MLP, MOE)}
    monkeypatch.setattr(composed, "_layers", dict(built_in))
    models.register(GATE)
    return lambda: monkeypatch.setattr(composed, "_layers", dict(built_in))


def saved(config, folder, dtype=None):
    ckpt = runtime.Checkpoint(config, lively(config), runtime.Tokenizer.byte_level())
    runtime.save(ckpt, folder, dtype)
    return ckpt


def logits(ckpt):
    return models.logits(ckpt.config, ckpt.params, BATCH)


def assert_same_model(actual, expected):
    assert actual.config == expected.config
    assert_same_bytes(F.tree.paths(actual.params), F.tree.paths(expected.params))


either_model = pytest.mark.parametrize("config", [BUILT_IN, CUSTOM], ids=["built-in", "custom"])


@either_model
def test_a_folder_gives_the_model_back(tmp_path, config):
    ckpt = saved(config, tmp_path / "first")
    loaded = runtime.load(tmp_path / "first")
    assert_same_model(loaded, ckpt)
    changed = dataclasses.replace(loaded, params=lively(config, seed=1))
    runtime.save(changed, tmp_path / "second")
    assert_same_model(runtime.load(tmp_path / "second"), changed)
    checkpoint.export(tmp_path / "second", tmp_path / "third")
    assert_same_bytes(read_tensors(tmp_path / "third"), read_tensors(tmp_path / "second"))
    assert "library_name: deltafold" in (tmp_path / "third" / "README.md").read_text()


def test_the_stored_form(tmp_path):
    saved(CUSTOM, tmp_path)
    written = read_settings(tmp_path)
    assert (written["model_type"], written["version"]) == ("deltafold", 1)
    assert written["config"]["blocks"][1] == ["attention", {"name": "gate", "settings": {"gain": 0.5, "width": 8}}]
    names = {"attention.qkv.k_proj.weight", "attention.input_norm", "gate.up.proj.weight", "gate.up.bias"}
    assert {f"model.layers.1.{name}" for name in names} < read_tensors(tmp_path).keys()


@pytest.mark.parametrize(("config", "targets"), [(BUILT_IN, "all-linear,experts"), (CUSTOM, "all-linear,experts")])
def test_an_adapter_loads_and_merges(tmp_path, config, targets):
    base = saved(config, tmp_path / "base")
    torch.manual_seed(0)
    adapter = F.tree.map(lambda x: x + 0.1 * torch.randn_like(x), models.lora.init(config, 2, targets=targets))
    ckpt = runtime.load(tmp_path / "base")
    ckpt = dataclasses.replace(ckpt, params=models.lora.attach(ckpt.params, adapter))
    runtime.save_adapter(ckpt, tmp_path / "adapter")
    assert_same_model(runtime.load(tmp_path / "base", adapter=tmp_path / "adapter"), ckpt)
    checkpoint.export(tmp_path / "base", tmp_path / "merged", tmp_path / "adapter")
    assert relative_error(logits(runtime.load(tmp_path / "merged")), logits(ckpt)) < 1e-5
    assert relative_error(logits(base), logits(ckpt)) > 0.01


@either_model
def test_fp8(tmp_path, config):
    ckpt = saved(config, tmp_path / "wide")
    quantized = dataclasses.replace(ckpt, params=models.fp8.quantize(config, ckpt.params))
    assert_same_model(runtime.load(tmp_path / "wide", fp8="quantize"), quantized)
    checkpoint.export(tmp_path / "wide", tmp_path / "narrow", dtype="float8")
    narrow = runtime.load(tmp_path / "narrow", "float32", fp8="keep")
    assert F.tree.paths(narrow.params).keys() == F.tree.paths(quantized.params).keys()
    assert relative_error(logits(narrow), logits(quantized)) < 0.05
    with pytest.raises(F.InputError, match="cannot differentiate"):
        F.value_and_grad(lambda params: models.loss(config, params, BATCH)[0])(narrow.params)


def lookup(config, params, x, context, run):
    return x * params["table"]["weight"].to(x.dtype).sum(0)


def test_fp8_spares_a_weight_that_is_no_projection(tmp_path):
    table = {"table": {"weight": F.Param((3, 8), (None, "embed"))}}
    layer = models.register(models.Layer("lookup", lambda config: table, lookup))
    ckpt = saved(models.Config(vocab_size=272, hidden_size=8, blocks=((layer,),)), tmp_path / "wide")
    assert_same_model(runtime.load(tmp_path / "wide", fp8="quantize"), ckpt)
    runtime.save(ckpt, tmp_path / "narrow", "float8")
    assert {tensor.dtype for tensor in read_tensors(tmp_path / "narrow").values()} == {torch.bfloat16}


def test_a_published_model_with_a_changed_layer(tmp_path, folder):
    ckpt = runtime.load(folder)
    windowed = dataclasses.replace(ckpt, config=dataclasses.replace(ckpt.config, attention_window=4))
    runtime.save(windowed, tmp_path / "out")
    assert_same_model(runtime.load(tmp_path / "out"), windowed)
    headless = {key: value for key, value in ckpt.params.items() if key != "mtp"}
    runtime.save(dataclasses.replace(windowed, params=headless), tmp_path / "out")
    assert_same_bytes(F.tree.paths(runtime.load(tmp_path / "out").params), F.tree.paths(headless))


@on_ranks(2)
def test_a_plan_loads_and_saves_shards(tmp_path):
    models.register(GATE)
    with parallel.mesh("fsdp=2", "cpu") as mesh:
        whole = saved(CUSTOM, tmp_path / f"whole-{mesh.rank}")
        plan = parallel.plan(mesh, models.spec(CUSTOM))
        shards = runtime.load(tmp_path / f"whole-{mesh.rank}", plan=plan)
        assert len(shards.params["embed"]["weight"]) < CUSTOM.vocab_size
        runtime.save(shards, tmp_path / "again", plan=plan)
        assert_same_model(runtime.load(tmp_path / "again"), whole)


def test_a_run_resumes_and_its_checkpoint_is_a_model(tmp_path):
    saved(CUSTOM, tmp_path / "base")
    options = {"model": tmp_path / "base", "data": phrases(tmp_path / "data.jsonl"), "steps": 2, "seq_len": 32}
    runtime.train(runtime.Settings(**options, out=tmp_path / "run"), on_step=stop_after(1))
    runtime.train(runtime.Settings(**options, out=tmp_path / "run", resume=True))
    assert logged(tmp_path / "run", "step") == [1, 2]
    result = runtime.load(tmp_path / "run" / "model")
    assert_same_model(runtime.load(max((tmp_path / "run" / "checkpoints").glob("step-*"))), result)
    assert not torch.equal(logits(result), logits(runtime.load(tmp_path / "base")))


def test_unregistered_layers_are_refused_by_name(tmp_path, registry, capsys):
    ckpt = saved(CUSTOM, tmp_path / "model")
    registry()
    (tmp_path / "model" / "gate.py").write_text("raise SystemExit('code in a folder was run')")
    edit_settings(tmp_path / "model", auto_map={"AutoModel": "gate.Model"})
    status, _, error = command(capsys, "export", "--model", tmp_path / "model", "--out", tmp_path / "out")
    assert status == 2 and "'gate'" in error and "--import" in error
    with pytest.raises(F.InputError, match=r"not registered: 'gate'.*models\.register"):
        runtime.save(ckpt, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_name_belongs_to_one_layer(tmp_path):
    changed_attention = dataclasses.replace(ATTENTION, apply=gate)
    for layer in (changed_attention, dataclasses.replace(GATE, apply=partial(gate))):
        with pytest.raises(F.InputError, match=f"already registered as '{layer.name}'"):
            models.register(layer)
    tiny = models.preset("tiny", mtp_heads=0)
    with pytest.raises(F.InputError, match="'attention' is not the one that is registered"):
        saved(dataclasses.replace(tiny, blocks=((changed_attention, MLP),)), tmp_path)
    for wrong, message in (gate, "takes a models.Layer"), (dataclasses.replace(GATE, name="a.b"), "use letters"):
        with pytest.raises(F.InputError, match=message):
            models.register(wrong)


def test_fields_of_a_subclass_are_not_dropped(tmp_path):
    extended = dataclasses.make_dataclass("Extended", [("width", int, 8)], bases=(models.Config,), frozen=True)
    with pytest.raises(F.InputError, match="cannot keep the field width"):
        saved(extended(vocab_size=272, hidden_size=8, blocks=((GATE,),)), tmp_path)


def test_a_definition_may_run_twice(tmp_path):
    (tmp_path / "layer.py").write_text(
        "from deltafold import functional as F, models\n"
        "def apply(config, params, x, context, run):\n    return x * params['gain']\n"
        "LAYER = models.register(models.Layer('gain', lambda config: {'gain': F.Param((1,), (None,))}, apply))\n"
    )
    first, second = (runpy.run_path(str(tmp_path / "layer.py"), run_name=name)["LAYER"] for name in ("one", "two"))
    saved(models.Config(vocab_size=272, hidden_size=8, blocks=((first,),)), tmp_path / "model")
    assert runtime.load(tmp_path / "model").config.blocks == ((second,),)


def test_a_function_that_makes_a_layer_may_run_twice_with_the_same_arguments():
    def scaled_by(gain):
        def times(x, count):
            return times(gain * x, count - 1) if count else x

        return models.Layer("scaled", lambda config: {}, lambda config, params, x, context, run: times(x, 2))

    for _ in range(2):
        models.register(scaled_by(2.0))
    with pytest.raises(F.InputError, match="already registered as 'scaled'"):
        models.register(scaled_by(3.0))


def test_a_new_rank_takes_the_layers_that_it_is_sent():
    def shifted():
        shift = object()
        return models.Layer("shifted", lambda config: {}, lambda config, params, x, context, run: x + id(shift))

    models.register(shifted())  # as the script does when the rank imports it
    sent = models.Config(vocab_size=272, hidden_size=8, mlp_size=8, blocks=((shifted(), MLP),))
    composed.register_copies(sent)
    assert composed.config_from_json(composed.config_to_json(sent)) == sent


def test_a_layer_may_gain_settings_but_not_lose_them(tmp_path):
    saved(CUSTOM, tmp_path)
    models.register(dataclasses.replace(GATE, settings={"width": 1, "gain": 1.0, "mode": "new"}))
    assert dict(runtime.load(tmp_path).config.blocks[1][1].settings) == {"width": 8, "gain": 0.5, "mode": "new"}
    models.register(dataclasses.replace(GATE, settings={"width": 1}))
    with pytest.raises(F.InputError, match="'gate' has no setting 'gain'"):
        runtime.load(tmp_path)


@pytest.mark.parametrize(
    ("outer", "inner", "message"),
    [
        ({"version": 2}, {}, "has version 2.*Upgrade"),
        ({"version": None}, {}, "format version is None"),
        ({"config": None}, {}, "must be an object"),
        ({}, {"a_later_field": 1}, "no model setting 'a_later_field'"),
        ({}, {"hidden_size": "32"}, "hidden_size must be a whole number"),
        ({}, {"qk_norm": "no"}, "qk_norm is 'no'"),
        ({}, {"rope_theta": float("nan")}, "rope_theta must be a finite number"),
        ({}, {"blocks": [[{"name": "gate"}]]}, "must be a name, or a name with settings"),
        ({}, {"blocks": [["attention", "gate"]] * 2}, "has the shape"),
    ],
)
def test_a_wrong_config_is_refused(tmp_path, outer, inner, message):
    saved(CUSTOM, tmp_path)
    edit_settings(tmp_path, **{"config": read_settings(tmp_path)["config"] | inner, **outer})
    with pytest.raises(F.InputError, match=message) as refusal:
        runtime.load(tmp_path)
    assert "config.json" in str(refusal.value)


def test_any_json_is_a_config_or_an_input_error():
    plain = json.loads(json.dumps(composed.config_to_json(CUSTOM)))
    assert composed.config_from_json(plain) == CUSTOM
    words = st.sampled_from(["name", "settings", "gate", "mlp", "width", "heads", "vocab_size"])
    atoms = st.none() | st.booleans() | st.integers(-1, 40) | st.floats() | words
    values = st.recursive(
        atoms, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner), max_leaves=4
    )
    accepted = []

    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(list(plain)), st.integers(0, 2) | values)
    def check(key, value):
        try:
            config = composed.config_from_json(plain | {key: value})
        except F.InputError:
            accepted.append(False)
            return
        accepted.append(True)
        assert composed.config_from_json(composed.config_to_json(config)) == config

    check()
    assert 10 < sum(accepted) < len(accepted) - 10
