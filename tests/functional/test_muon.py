import pytest
import torch

from deltafold import functional as F
from deltafold import models
from support.sharding_cases import packed, short_model

needs_oracle = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")


def random(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def by_torch(weight, grads, **options):
    weight = weight.clone()
    oracle = torch.optim.Muon([weight], lr=0.05, **options)
    for grad in grads:
        weight.grad = grad.clone()
        oracle.step()
    return weight


def trained(optimizer, weight, grads, **options):
    params = {"w": weight.clone()}
    state = optimizer.init(params)
    for grad in grads:
        params, state, _ = F.step(optimizer, params, {"w": grad}, state, **options)
    return params["w"]


@needs_oracle
@pytest.mark.parametrize("shape", [(12, 20), (20, 12), (9, 9), (1, 5)])
@pytest.mark.parametrize("options", [{}, {"nesterov": False, "momentum": 0.5, "weight_decay": 0.0}])
@pytest.mark.parametrize("scale", ["original", "match_rms_adamw"])
def test_a_single_matrix_matches_torch(shape, options, scale):
    weight, *grads = random((5, *shape), 0)
    expected = by_torch(weight, grads, adjust_lr_fn=scale, **options)
    for donate in False, True:
        actual = trained(F.muon(0.05, scale=scale, **options), weight, grads, donate=donate)
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


@needs_oracle
def test_each_part_of_each_expert_is_a_matrix_by_itself():
    parts = F.Part("q", 16), F.Part("k", 4), F.Part("k", 4)
    spec = {"w": F.Param((3, 24, 8), ("experts", None, "embed"), parts=parts)}
    weight, *grads = random((4, 3, 24, 8), 1)
    expected = torch.empty_like(weight)
    for expert in range(3):
        for rows in slice(16), slice(16, 20), slice(20, 24):
            expected[expert, rows] = by_torch(weight[expert, rows], [grad[expert, rows] for grad in grads])
    torch.testing.assert_close(trained(F.muon(0.05, spec=spec), weight, grads), expected, rtol=0, atol=1e-6)
    torch.testing.assert_close(trained(F.muon(0.05), weight, grads, spec=spec), expected, rtol=0, atol=1e-6)


def test_hidden_matrices_get_muon_and_the_other_leaves_do_not():
    spec = models.spec(models.preset("tiny-moe"))
    state = F.muon(0.02, spec=spec, others=F.adamw(1e-3)).init(F.init(spec, device="meta"))

    def names(paths):
        return {path.removesuffix(".weight").rpartition(".")[2] for path in paths}

    assert names(state["muon"]["momentum"]) == {"qkvz", "gates", "qkv", "out", "router", "gate_up", "down", "join"}
    assert {"embed", "conv", "a_log", "norm", "shared_gate"} <= names(state["others"]["mu"])


def test_an_adapter_learns_in_bfloat16_as_in_float32():
    """The first gradients of A are zero, which must not become NaN."""
    (config, base), batch = short_model("tiny"), packed([[9, 6]], 15)
    spec = models.lora.spec(config, rank=4)
    grad_fn = F.value_and_grad(lambda adapter: models.loss(config, models.lora.attach(base, adapter), batch)[0])
    muon = F.muon(0.003, spec=spec, others=F.adamw(0.003), scale="match_rms_adamw")

    def falls(optimizer, dtype):
        adapter, losses = F.init(spec, dtype=dtype), []
        state = optimizer.init(adapter)
        for _ in range(3):
            loss, grads = grad_fn(adapter)
            adapter, state, _ = F.step(optimizer, adapter, grads, state, donate=True)
            losses.append(loss)
        return -torch.stack(losses).diff()

    expected = falls(muon, torch.float32)
    assert (expected > 0).all()
    for wrapper in F.master_weights, F.stochastic_rounding:
        torch.testing.assert_close(falls(wrapper(muon), torch.bfloat16), expected, rtol=0.02, atol=0)


def test_members_of_an_ensemble_step_as_they_do_alone():
    weights, grads = random((2, 3, 6, 4), 2).double()

    def step(rate, weight, grad):
        return trained(F.muon(rate), weight, [grad, grad])

    rates = torch.tensor([0.1, 0.2, 0.3], dtype=torch.float64)
    alone = [step(*member) for member in zip(rates, weights, grads, strict=True)]
    torch.testing.assert_close(torch.func.vmap(step)(rates, weights, grads), torch.stack(alone))


def step_on(optimizer, params):
    return F.step(optimizer, params, params, optimizer.init(params))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.muon(0.1).init({"gain": torch.ones(3)}), r"'gain' has the shape \(3,\).*others="),
        (lambda: step_on(F.muon(0.1), {"qkv": {"weight": torch.ones(4, 4)}}), "'qkv.weight' joins.*`spec`"),
        (lambda: step_on(F.muon(0.1, spec=[F.Param((2, 4), (None, None))]), [torch.ones(4, 4)]), r"but \(2, 4\)"),
        (lambda: F.muon(0.1, spec={}, others=F.sgd(0.1)).init([torch.ones(2)]), "has no leaf '0'"),
        (lambda: F.muon(0.1, spec=[torch.ones(2, 2)]), "F.Param leaves"),
        (lambda: F.muon(0.1, others=F.sgd(0.1)), "needs `spec`"),
        (lambda: F.muon(0.1, spec={}, others=F.sgd), "`others` must be a pair"),
        (lambda: F.muon(0.1, momentum=1.0), "`momentum`"),
        (lambda: F.muon(0.1, scale="rms"), "'original', 'match_rms_adamw'"),
        (lambda: F.muon(0.1, dtype=torch.float16), "`dtype`"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(F.InputError, match=message):
        call()
