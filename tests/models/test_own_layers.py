"""What a layer of the user's own can do: copy a formula, carry settings, report values, and decode."""

import dataclasses
import inspect
import pickle
import re
from functools import partial

import pytest
import torch
from torch.nn.functional import softplus

from deltafold import functional as F
from deltafold import models, parallel, runtime
from deltafold.functional.ops import attention as attention_operator
from deltafold.models.layers import attention, delta_net, mlp
from support.decoding_models import SIZES, greedy_regret, moved, perturbed, words
from support.ranks import on_ranks

DOCUMENTS = [words(0, 21), words(1, 9), words(2, 14)]


def model_of(*blocks, **changes):
    config = models.Config(blocks=blocks, **{**SIZES, **changes})
    return config, perturbed(models.init(config))


def copied(module, names, old, new):
    """The functions of a module, as a user would paste them beside public imports, with one line changed."""
    scope = {"F": F, "torch": torch, "softplus": softplus}
    source = "\n".join(inspect.getsource(getattr(module, name)) for name in names)
    assert old in source
    exec("from __future__ import annotations\n" + source.replace(old, new), scope)
    assert set(re.findall(r"\bF\.(\w+)", source)) <= set(F.__all__)
    return scope


@pytest.mark.parametrize(
    ("layer", "module", "names", "old", "new"),
    [
        (models.DELTA_NET, delta_net, ["delta_net", "delta_net_step"], "b.sigmoid()", "2 * b.sigmoid()"),
        (
            models.ATTENTION,
            attention,
            ["attention", "attention_step", "project_heads"],
            "gate.sigmoid()",
            "gate.tanh()",
        ),
    ],
    ids=["delta_net", "attention"],
)
def test_a_copy_with_one_line_changed_trains_and_decodes(layer, module, names, old, new, backend):
    def logits_with(line):
        scope = copied(module, names, old, line)
        config, params = model_of((dataclasses.replace(layer, apply=scope[names[0]], step=scope[names[1]]),))
        if line == new and backend == "reference":
            models.testing.assert_decodes(config, params)
        return models.logits(config, params, F.pack(DOCUMENTS[1:2]), run=F.Run(backend))

    original = models.logits(*model_of((layer,)), F.pack(DOCUMENTS[1:2]))
    F.testing.assert_close(logits_with(old), original)
    assert F.testing.relative_error(logits_with(new), original) > 0.01


def test_each_formula_fits_on_a_screen():
    for function in delta_net.delta_net, attention.attention, attention.project_heads, mlp.mlp:
        assert len(inspect.getsourcelines(function)[0]) <= 20


def average_spec(config):
    return {"out": {"weight": F.Param((config.hidden_size,) * 2, ("embed", None))}}


def average(config, params, x, context, run):
    """A moving average that starts from ones."""
    state, outputs = torch.ones_like(x[:, 0]), []
    for t in range(x.shape[1]):
        state = config.decay * torch.where(context.positions[:, t, None] > 0, state, 1.0) + x[:, t]
        outputs.append(state)
    y = F.linear(params["out"], torch.stack(outputs, 1), run=run)
    return y, {"loss": config.penalty * y.square().mean(-1), "size": x.abs().mean(-1)}


def average_step(config, params, x, cache, place, run):
    outputs = []
    for t in range(x.shape[1]):
        cache["average"] = config.decay * cache["average"] + x[:, t]
        outputs.append(cache["average"])
    return F.linear(params["out"], torch.stack(outputs, 1), run=run)


def average_cache(config, params, sizes, run):
    return {"average": models.State((config.hidden_size,), initial=1.0)}


AVERAGE = models.Layer(
    "average", average_spec, average, average_step, average_cache, settings={"decay": 0.9, "penalty": 0.0}
)
LOCAL = models.ATTENTION.with_settings(attention_window=5, rope_theta=50.0, heads=2)


def test_layers_of_one_name_keep_their_own_settings():
    config, params = model_of((LOCAL, models.MLP), (models.ATTENTION, models.MLP))
    assert [block["attention"]["out"]["weight"].shape[1] for block in params["layers"]] == [32, 64]
    alone = models.Config(
        blocks=((models.ATTENTION, models.MLP),), **{**SIZES, "heads": 2, "rope_theta": 50.0, "attention_window": 5}
    )
    batch = F.pack(DOCUMENTS)
    expected = models.hidden_states(alone, {**params, "layers": params["layers"][:1]}, batch, [0])
    F.testing.assert_close(models.hidden_states(config, params, batch, [0]), expected, 0)
    assert pickle.loads(pickle.dumps(config)) == config
    models.testing.assert_decodes(config, params)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: models.ATTENTION.with_settings(windw=3), "no setting 'windw'"),
        (lambda: models.ATTENTION.with_settings(hidden_size=3), "no setting 'hidden_size'"),
        (lambda: AVERAGE.with_settings(decay=[1]), "must be a number"),
        (lambda: model_of((models.ATTENTION.with_settings(heads=3),)), "multiple of kv_heads"),
        (lambda: model_of(models.MLP), "tuple of models.Layer"),
        (lambda: model_of((models.Layer("x", lambda config: {"w": torch.ones(1)}, average),)), "F.Param"),
        (lambda: models.Layer("x", dict, lambda params, x: x), r"`apply` .*\(config, params, x, context, run\)"),
        (lambda: models.Layer("x", lambda: {}, average), r"`spec` .*\(config\)"),
        (lambda: models.Layer("x", dict, average, settings=[1]), "must be a dict"),
        (lambda: model_of((models.Layer("x", lambda _: {"input_norm": F.Param((3,), (None,))}, average),)), "Rename"),
        (lambda: models.lora.init(model_of((models.Layer("x", lambda _: {}, average),))[0]), "named by F.Part"),
    ],
)
def test_a_wrong_layer_is_refused(make, message):
    with pytest.raises(F.InputError, match=message):
        make()


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda x: None, "must return a tensor"),
        (lambda x: x[..., :3], "must return a tensor"),
        (lambda x: x.transpose(0, 1), "must return a tensor"),
        (lambda x: (x, x.mean()), "a dict of values"),
        (lambda x: (x, {"loss": x.mean()}), "one value for each token"),
    ],
)
def test_a_wrong_result_is_refused(result, message):
    config, params = model_of((models.Layer("mine", lambda config: {}, lambda _, __, x, *rest: result(x)),))
    with pytest.raises(F.InputError, match=f"'mine'.*{message}"):
        models.loss(config, params, F.pack(DOCUMENTS))


@pytest.mark.parametrize(
    ("step", "cache", "message"),
    [
        (lambda config, params, x: x, None, r"`step` .*\(config, params, x, cache, place, run\)"),
        (lambda _, __, x, *rest: None, None, "`step` .* not a NoneType"),
        (lambda _, __, x, *rest: x[:, -1], None, r"`step` .* shape \(2, 1, "),
        (lambda _, __, x, *rest: x[:, -1:], lambda *_: {"h": models.State((3,))}, "every token's output"),
        (lambda _, __, x, *rest: x, lambda config: {}, r"`cache` .*\(config, params, sizes, run\)"),
        (lambda _, __, x, *rest: x, lambda *_: {"h": (3,)}, "dict of models.State"),
        (lambda _, __, x, *rest: x, lambda *_: {"h": models.State(3)}, "shapes are tuples"),
        (lambda _, __, x, *rest: x, lambda *_: models.State((3,)), "directly in it"),
    ],
)
def test_a_wrong_step_or_cache_is_refused(step, cache, message):
    config, params = model_of((models.Layer("mine", lambda config: {}, average, step, cache),))
    with pytest.raises(F.InputError, match=message):
        _, filled = models.prefill(config, params, models.init_cache(config, params, 2, 16), [[1, 2], [3, 4, 5]])
        models.decode(config, params, filled, torch.tensor([[1], [2]]))


def test_a_float32_output_does_not_widen_a_bfloat16_stream():
    def logits(convert):
        config, _ = model_of((models.Layer("mine", lambda config: {}, lambda _, __, x, *rest: convert(x)), models.MLP))
        return models.logits(config, models.init(config, dtype=torch.bfloat16), F.pack(DOCUMENTS))

    torch.testing.assert_close(logits(torch.Tensor.float), logits(torch.clone), rtol=0, atol=0)


def test_the_order_of_a_config_s_blocks_counts():
    config, params = model_of((models.DELTA_NET, models.MLP), (models.ATTENTION, models.MLP))
    backwards = dataclasses.replace(config, blocks=config.blocks[::-1])
    with pytest.raises(F.InputError, match="block 0 holds"):
        models.logits(backwards, params, F.pack(DOCUMENTS))
    with pytest.raises(F.InputError, match="block 0 holds"):
        models.init_cache(backwards, params, 1, 16)


def reporting_model():
    return model_of((AVERAGE.with_settings(penalty=0.3), models.MLP), (LOCAL,), (AVERAGE.with_settings(penalty=2.0),))


def test_reported_values_are_means_over_the_real_tokens():
    config, params = model_of((AVERAGE.with_settings(penalty=0.3),))
    total, metrics = models.loss(config, params, F.pack(DOCUMENTS, 30))
    batch, layer = F.pack(DOCUMENTS), params["layers"][0]["average"]
    x = F.rms_norm(models.embed(config, params, batch), layer["input_norm"], offset=1.0)
    y, _ = average(config.for_layer(config.blocks[0][0]), layer, x, batch.context, F.Run())
    expected = [0.3 * y.square().mean(), x.abs().mean(), metrics["ce"] + 0.3 * y.square().mean()]
    F.testing.assert_close([metrics["average/loss"], metrics["average/size"], total], expected, 1e-6)


@pytest.mark.parametrize("remat", [False, True])
def test_reported_values_are_the_same_under_every_split(remat):
    config, params = reporting_model()
    grad_fn = F.value_and_grad(partial(models.loss, config, run=F.Run(remat=remat)), has_aux=True)
    split = F.accumulate(grad_fn)(params, F.split(F.pack(DOCUMENTS, 24), 2))
    F.testing.assert_close(split, grad_fn(params, F.pack(DOCUMENTS)))


@on_ranks(2)
def test_settings_reports_and_embeddings_on_a_mesh():
    config, params = reporting_model()
    batch = F.pack(DOCUMENTS, 24)

    def loss(params, batch, run=F.Run()):
        given = 2 * models.embed(config, params, batch, run=run)
        total, metrics = models.loss(config, params, batch, run=run, embeddings=given)
        (middle,) = models.hidden_states(config, params, batch, [1], run=run)
        return total + (middle.square().mean(-1) * batch.weights).sum(), metrics

    expected = F.value_and_grad(loss, has_aux=True)(params, batch)
    for axes in "fsdp=2", "sp=2", "tp=2":
        with parallel.mesh(axes, "cpu") as mesh:
            plan = parallel.plan(mesh, models.spec(config))
            values, grads = parallel.value_and_grad(loss, plan, True)(
                parallel.shard(plan, params), parallel.split(plan, batch)
            )
            F.testing.assert_close((values, parallel.gather(plan, grads)), expected)


def test_embeddings_stand_for_tokens_in_the_mtp_head_too():
    config, params = model_of((models.DELTA_NET,), (models.ATTENTION,), mtp_blocks=((models.ATTENTION,),))
    batch = F.pack(DOCUMENTS, 24)
    blank = dataclasses.replace(batch, tokens=torch.zeros_like(batch.tokens))
    given = models.embed(config, params, batch)
    for function in models.loss, models.token_logprobs, models.hidden, models.logits:
        F.testing.assert_close(function(config, params, blank, embeddings=given), function(config, params, batch), 1e-6)
    last, first = models.hidden_states(config, params, batch, [-1, 0])
    F.testing.assert_close(F.rms_norm(last, params["norm"], offset=1.0), models.hidden(config, params, batch), 1e-6)
    assert not torch.allclose(first, last)
    with pytest.raises(F.InputError, match="embeddings must be"):
        models.logits(config, params, batch, embeddings=given[:1])
    with pytest.raises(F.InputError, match="blocks must be"):
        models.hidden_states(config, params, batch, [2])


def shifted_keys(config, params, x, context, run):
    """Attention over the sum of each token and the one before, so its cache has both a state and pages."""
    before = torch.where(context.positions[..., None] > 0, x.roll(1, 1), 0.0)
    return models.ATTENTION.apply(config, params, x + before, context, run)


def shifted_keys_step(config, params, x, cache, place, run):
    before = torch.cat([cache["last"][:, None], x[:, :-1]], 1)
    cache["last"].copy_(x[:, -1])
    return models.ATTENTION.step(config, params, x + before, cache, place, run)


def shifted_keys_cache(config, *args):
    return models.ATTENTION.cache(config, *args) | {"last": models.State((config.hidden_size,))}


SHIFTED = models.Layer("shifted", models.ATTENTION.spec, shifted_keys, shifted_keys_step, shifted_keys_cache)


@pytest.mark.parametrize("layer", [AVERAGE, SHIFTED], ids=lambda layer: layer.name)
def test_a_declared_state_decodes(layer, caplog):
    config, params = model_of((layer, models.MLP), (LOCAL, models.MLP), mtp_blocks=((models.ATTENTION, models.MLP),))
    models.testing.assert_decodes(config, params)
    F.testing.assert_causal(partial(models.logits, config, params), DOCUMENTS[1])
    ckpt = runtime.Checkpoint(config, params)
    engine = runtime.Engine(ckpt, drafts=2, max_batch=2, cache_tokens=512, prefill_tokens=8)
    requests = [engine.submit(document, 7, stop_tokens=()) for document in DOCUMENTS]
    while engine.busy:
        engine.step()
    assert all(len(request.tokens) == 7 and greedy_regret(ckpt, request) < 1e-4 for request in requests)
    assert "allocates its own cache" not in caplog.text


def test_a_cache_that_the_layer_allocates_is_warned_of_and_found_out(caplog):
    def cache(config, params, sizes, run):
        return {"averages": torch.ones(sizes.slots, config.hidden_size)}

    def step(config, params, x, cache, place, run):
        rows = []
        for slot, token in zip(place.token_slots.flatten(), x.flatten(0, 1), strict=True):
            rows.append(cache["averages"][slot].mul_(config.decay).add_(token).clone())
        return F.linear(params["out"], torch.stack(rows).view_as(x), run=run)

    config, params = model_of((dataclasses.replace(AVERAGE, name="careless", step=step, cache=cache),))
    with pytest.raises(AssertionError, match="rolling some back"):
        models.testing.assert_decodes(config, params)
    assert "'careless' allocates its own cache" in caplog.text


def test_a_look_ahead_is_found_out():
    def peeking(batch):
        return batch.tokens.float() + (batch.context.positions == 3) * batch.tokens.roll(-1, 1)

    with pytest.raises(AssertionError, match="from position 4 on"):
        F.testing.assert_causal(peeking, [1, 2, 3, 4, 5, 6])


@pytest.mark.parametrize("backend_name", ["reference", "auto"])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("window", [None, 1, 6, 100])
def test_a_sliding_window_equals_a_banded_mask(window, bidirectional, backend_name, monkeypatch):
    monkeypatch.setattr(attention_operator, "QUERY_BLOCK", 8)
    context = dataclasses.replace(F.pack(DOCUMENTS).context, bidirectional=bidirectional)
    torch.manual_seed(0)
    inputs = [torch.randn(1, context.length, heads, 8, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]
    document, index = (context.positions[0] == 0).cumsum(0), torch.arange(context.length)
    lag = index[:, None] - index
    mask = (document[:, None] == document) & (lag.abs() < (window or 1000)) & ((lag >= 0) | bidirectional)
    by_head = (x.transpose(1, 2) for x in inputs)
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, mask, enable_gqa=True).transpose(1, 2)
    got = F.attention(*inputs, context, window=window, run=F.Run(backend_name))
    cotangent = torch.randn_like(got)
    torch.testing.assert_close(*([out, *torch.autograd.grad(out, inputs, cotangent)] for out in (got, expected)))
    with pytest.raises(F.InputError, match="window"):
        F.attention(*inputs, context, window=0)


def test_rotary_positions_are_apart_from_offsets():
    config, params = model_of((models.DELTA_NET,), (models.ATTENTION,), mtp_blocks=((models.ATTENTION,),))
    batch = F.pack(DOCUMENTS, 24)

    def loss_at(rope):
        return models.loss(
            config, params, dataclasses.replace(batch, context=dataclasses.replace(batch.context, rope=rope))
        )

    positions = batch.context.positions
    for same in positions + 100, positions.expand(3, -1, -1):
        F.testing.assert_close(loss_at(same), loss_at(None), 1e-5)
    assert abs(loss_at(2 * positions)[0] - loss_at(None)[0]) > 1e-3
    with pytest.raises(F.InputError, match="rotary positions"):
        loss_at(positions[:1])


@pytest.mark.device
def test_own_layers_decode_in_graphs(device):
    blocks = (AVERAGE, models.MLP), (SHIFTED, models.MLP), (LOCAL, models.MLP), (models.DELTA_NET, models.MOE)
    routed = {"experts": 4, "experts_per_token": 2, "expert_size": 32, "normalize_top_k": False}
    config, params = model_of(*blocks, mtp_blocks=((models.ATTENTION, models.MLP),), **routed)
    host = runtime.Checkpoint(config, params)
    ckpt = moved(host, device)
    models.testing.assert_decodes(config, ckpt.params)
    for request in runtime.generate(ckpt, DOCUMENTS, 20, drafts=2, stop_tokens=()):
        assert greedy_regret(host, request) < 1e-4
