import numpy as np
import optax
import pytest
import torch

from deltafold import functional as F
from deltafold.functional.core.numerics import round_stochastically

BF16 = torch.bfloat16


def random(seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    w, b, norm = (torch.randn(shape, generator=generator) for shape in ((5, 7), (3,), ()))
    return {"layers": [{"b": b.to(dtype), "w": w.to(dtype)}], "norm": norm}


def gradients(number, dtype=torch.float32):
    """Alternately above and below the clipping limit."""
    return F.tree.map(lambda leaf: leaf * (0.05 if number % 2 else 3.0), random(100 + number, dtype))


def matrices(params):
    return {"layers": [{"b": False, "w": True}], "norm": False}


def trained(optimizer, dtype=torch.float32, steps=6, **options):
    params = random(0, dtype)
    state = optimizer.init(params)
    for number in range(steps):
        params, state, _ = F.step(optimizer, params, gradients(number, dtype), state, **options)
    return params, state


def unfused(optimizer):
    """The same optimizer, in a form that `step` does not recognise."""
    return F.Optimizer(optimizer.init, lambda *args: optimizer.update(*args))


def clipped_adamw(library=F, **options):
    return library.chain(library.clip_by_global_norm(1.0), library.adamw(0.05, weight_decay=0.3, **options))


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


RECIPES = {
    "adamw": lambda library: library.adamw(0.1),
    "adamw without momentum": lambda library: library.adamw(0.1, b1=0.0, b2=0.5, eps=0.1),
    "clipped, masked adamw": lambda library: clipped_adamw(library, mask=matrices),
    "scheduled adamw": lambda library: library.adamw(lambda count: 0.1 / (1 + count), mask=matrices(None)),
    "adamw, then clipping": lambda library: library.chain(library.adamw(0.1), library.clip_by_global_norm(0.2)),
    "sgd": lambda library: library.sgd(0.1),
    "clipped momentum": lambda library: library.chain(library.clip_by_global_norm(1.0), library.sgd(0.1, 0.9)),
}


@pytest.mark.parametrize("name", RECIPES)
def test_six_steps_match_optax(name):
    oracle, params = RECIPES[name](optax), F.tree.map(np.asarray, random(0))
    state = oracle.init(params)
    for number in range(6):
        updates, state = oracle.update(F.tree.map(np.asarray, gradients(number)), state, params)
        params = optax.apply_updates(params, updates)
    expected = F.tree.map(lambda leaf: torch.tensor(np.array(leaf)), params)
    for optimizer in RECIPES[name](F), unfused(RECIPES[name](F)):
        F.testing.assert_close(trained(optimizer)[0], expected, 1e-5)


@pytest.mark.parametrize("warmup", [0, 1, 4])
def test_schedules_match_optax(warmup):
    decays = {
        "cosine": optax.cosine_decay_schedule(2.0, 12 - warmup, alpha=0.25),
        "linear": optax.linear_schedule(2.0, 0.5, 12 - warmup),
        "constant": optax.constant_schedule(2.0),
    }
    for name, decay in decays.items():
        expected = [
            2.0 * (count + 1) / warmup if count < warmup else float(decay(count - warmup)) for count in range(15)
        ]
        assert F.schedule(2.0, 12, warmup, name, end=0.5)(torch.arange(15)).tolist() == pytest.approx(expected, 1e-6)


PRECISIONS = {
    "float32": (clipped_adamw(mask=matrices), torch.float32),
    "master weights": (F.master_weights(clipped_adamw()), BF16),
    "master weights of float16": (F.master_weights(clipped_adamw()), torch.float16),
    "clipping outside": (F.chain(F.clip_by_global_norm(1.0), F.master_weights(F.adamw(0.05))), BF16),
    "lean": (F.stochastic_rounding(clipped_adamw(moment_dtype=BF16)), BF16),
    "momentum": (F.master_weights(F.sgd(0.1, 0.9)), BF16),
}


@pytest.mark.parametrize("name", PRECISIONS)
def test_fused_donating_and_plain_steps_agree(name, backend):
    optimizer, dtype = PRECISIONS[name]
    pure = trained(optimizer, dtype, 3, run=F.Run(backend))
    assert_identical(trained(optimizer, dtype, 3, donate=True, run=F.Run(backend)), pure)
    # Triton's interpreter truncates to bfloat16 where a GPU rounds, so there the masters alone are compared.
    compared = slice(backend == "triton" and ("master" in name or "outside" in name), None)
    F.testing.assert_close(pure[compared], trained(unfused(optimizer), dtype, 3)[compared], 1e-6)
    F.testing.assert_pure(F.step, optimizer, pure[0], gradients(0, dtype), pure[1], run=F.Run(backend))
    kinds = F.tree.map(lambda leaf: (leaf.shape, leaf.dtype), [pure[1], optimizer.init(random(0, dtype))])
    assert kinds[0] == kinds[1]


def test_donation_overwrites_in_place():
    optimizer, params = clipped_adamw(), random(0)
    state = optimizer.init(params)
    after = F.step(optimizer, params, gradients(0), state, donate=True)[:2]
    assert all(F.tree.leaves(F.tree.map(lambda a, b: a is b, after, (params, state))))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", PRECISIONS)
def test_a_step_that_is_not_finite_changes_nothing(name, poison, backend):
    optimizer, dtype = PRECISIONS[name]
    before, grads = trained(optimizer, dtype, 1), gradients(1, dtype)
    grads["layers"][0]["b"][1] = poison
    for form in optimizer, unfused(optimizer):
        params, state = F.tree.map(torch.clone, before)
        *after, stats = F.step(form, params, grads, state, donate=True, run=F.Run(backend))
        assert stats["skipped"]
        assert_identical(after, before)


def test_stats_give_the_norm_before_clipping_and_this_step_s_rate():
    optimizer = F.chain(F.clip_by_global_norm(1.0), F.adamw(F.schedule(0.4, 10, warmup=4)))
    _, _, stats = F.step(optimizer, [torch.ones(2)], [torch.tensor([3.0, 4.0])], optimizer.init([torch.ones(2)]))
    assert {name: value.item() for name, value in stats.items()} == pytest.approx(
        {"grad_norm": 5.0, "lr": 0.1, "skipped": False}
    )


@pytest.mark.parametrize(
    "inner", [F.sgd(1e-4), F.adamw(1e-4, weight_decay=0.0, moment_dtype=BF16)], ids=["sgd", "adam"]
)
@pytest.mark.parametrize("wrapper", [F.master_weights, F.stochastic_rounding])
def test_updates_far_below_one_rounding_step_add_up(wrapper, inner):
    optimizer, ones = wrapper(inner), torch.ones(4096, dtype=BF16)
    params, state = ones, optimizer.init(ones)
    for _ in range(156):
        params, state, _ = F.step(optimizer, params, ones, state)
    assert 1 - params.double().mean().item() == pytest.approx(0.0156, rel=0.03)


def test_master_weights_follow_float32_exactly():
    params, state = trained(F.master_weights(clipped_adamw()), BF16)
    optimizer, wide = clipped_adamw(), F.tree.map(torch.Tensor.float, random(0, BF16))
    wide_state = optimizer.init(wide)
    for number in range(6):
        wide, wide_state, _ = F.step(optimizer, wide, gradients(number, BF16), wide_state)
    assert_identical(state["master"]["layers.0.w"], wide["layers"][0]["w"])
    assert_identical(params["layers"][0]["w"], wide["layers"][0]["w"].to(BF16))


@pytest.mark.parametrize("low", [1.0, -3.0, 2.0**-60])
@pytest.mark.parametrize("share", [0.0, 0.03, 0.5, 0.9])
def test_stochastic_rounding_is_unbiased_over_elements_and_over_keys(low, share):
    high = torch.tensor(low, dtype=BF16).view(torch.int16).add(1).view(BF16).item()
    value, count = torch.tensor(low + share * (high - low)), 40000
    over_elements = round_stochastically(value.expand(count), torch.tensor(7, dtype=torch.int32))
    over_keys = round_stochastically(value, torch.arange(count, dtype=torch.int32))
    for rounded in over_elements, over_keys:
        assert set(rounded.tolist()) <= {low, high}
        assert (rounded == high).double().mean() == pytest.approx(share, abs=4 * (share * (1 - share) / count) ** 0.5)


def test_leaves_round_independently():
    optimizer, params = F.stochastic_rounding(F.adamw(2e-3)), [torch.ones(4096, dtype=BF16) for _ in range(2)]
    stepped = F.step(optimizer, params, params, optimizer.init(params))[0]
    assert torch.stack(stepped).float().corrcoef()[0, 1].abs() < 0.07


@pytest.mark.parametrize("optimizer", [clipped_adamw(), F.sgd(0.1)], ids=["fused", "plain"])
def test_mistakes_are_refused_before_anything_is_overwritten(optimizer):
    wrong_shape = {**gradients(0), "norm": torch.ones(2)}
    for params, grads, message in (
        ({"norm": torch.ones(()), **random(0, BF16)}, gradients(0, BF16), "F.master_weights"),
        (random(0), wrong_shape, "'norm'"),
        (random(0), {"norm": torch.ones(())}, "different structures"),
    ):
        before = F.tree.map(torch.clone, params)
        with pytest.raises(F.InputError, match=message):
            F.step(optimizer, params, grads, optimizer.init(params), donate=True)
        assert_identical(params, before)


def test_one_tensor_cannot_be_donated_as_two_leaves():
    optimizer, params = F.adamw(0.1), dict.fromkeys(["embed", "head"], torch.ones(2))
    with pytest.raises(F.InputError, match="'embed' and 'head'"):
        F.step(optimizer, params, F.tree.map(torch.clone, params), optimizer.init(params), donate=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda: F.adamw(0.1, b2=1.0),
        lambda: F.adamw(0.1, moment_dtype=torch.float16),
        lambda: F.adamw(0.1).init({}),
        lambda: F.clip_by_global_norm(0.0),
        lambda: F.chain(),
        lambda: F.schedule(0.1, 10, warmup=11),
        lambda: F.schedule(0.1, 10, decay="step"),
        lambda: trained(F.stochastic_rounding(F.adamw(0.1)), torch.float16),
    ],
)
def test_bad_settings_are_refused(call):
    with pytest.raises(F.InputError):
        call()
