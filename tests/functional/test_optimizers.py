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


def by_shape(path, leaf):
    return "matrices" if leaf.ndim > 1 else "rest"


def trained(optimizer, dtype=torch.float32, steps=6, **options):
    params = random(0, dtype)
    state = optimizer.init(params)
    for number in range(steps):
        params, state, _ = F.step(optimizer, params, gradients(number, dtype), state, **options)
    return params, state


def unfused(optimizer):
    """The same optimizer as a plain function, of which `step` knows nothing."""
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
    "clipped twice": lambda library: library.chain(library.clip_by_global_norm(2.0), clipped_adamw(library)),
    "momentum, then adamw": lambda library: library.chain(library.sgd(-1.0, 0.5), clipped_adamw(library)),
    "clipped momentum": lambda library: library.chain(library.clip_by_global_norm(1.0), library.sgd(0.1, 0.9)),
}


def trained_by_optax(oracle):
    params = F.tree.map(np.asarray, random(0))
    state = oracle.init(params)
    for number in range(6):
        updates, state = oracle.update(F.tree.map(np.asarray, gradients(number)), state, params)
        params = optax.apply_updates(params, updates)
    return F.tree.map(lambda leaf: torch.tensor(np.array(leaf)), params)


@pytest.mark.parametrize("name", RECIPES)
def test_six_steps_match_optax(name):
    expected = trained_by_optax(RECIPES[name](optax))
    for optimizer in RECIPES[name](F), unfused(RECIPES[name](F)):
        for donate in False, True:
            F.testing.assert_close(trained(optimizer, donate=donate)[0], expected, 1e-5)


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
    "partition": (
        F.stochastic_rounding(F.partition({"matrices": F.muon(0.05, moment_dtype=BF16), "rest": F.sgd(0.1)}, by_shape)),
        BF16,
    ),
    "average": (F.master_weights(F.average_weights(clipped_adamw(), 0.5)), BF16),
}


@pytest.mark.parametrize("name", PRECISIONS)
def test_fused_donating_and_plain_steps_agree(name, backend):
    optimizer, dtype = PRECISIONS[name]
    pure = trained(optimizer, dtype, 3, run=F.Run(backend))
    assert_identical(trained(optimizer, dtype, 3, donate=True, run=F.Run(backend)), pure)
    # Triton's interpreter truncates to bfloat16 where a GPU rounds, so there the masters alone are compared.
    compared = slice(backend == "triton" and ("master" in name or name in ("clipping outside", "average")), None)
    F.testing.assert_close(pure[compared], trained(unfused(optimizer), dtype, 3)[compared], 1e-6)
    F.testing.assert_pure(F.step, optimizer, pure[0], gradients(0, dtype), pure[1], run=F.Run(backend))
    kinds = F.tree.map(lambda leaf: (leaf.shape, leaf.dtype), [pure[1], optimizer.init(random(0, dtype))])
    assert kinds[0] == kinds[1]


@pytest.mark.parametrize("form", [lambda optimizer: optimizer, unfused, lambda optimizer: tuple(unfused(optimizer))])
@pytest.mark.parametrize("name", PRECISIONS)
def test_any_optimizer_works_in_place_and_reports_its_rate(name, form):
    optimizer, dtype = PRECISIONS[name]
    params = random(0, dtype)
    state = optimizer.init(params)
    expected = F.step(form(optimizer), params, gradients(0, dtype), state)
    *after, stats = F.step(form(optimizer), params, gradients(0, dtype), state, donate=True)
    assert all(F.tree.leaves(F.tree.map(lambda a, b: a is b, after, [params, state])))
    assert_identical([*after, stats], expected)
    assert stats["lr"].item() == pytest.approx(0.1 if name == "momentum" else 0.05)


def test_donation_is_right_for_a_state_that_shares_its_tensors():
    def init(params):
        zeros = F.tree.map(torch.zeros_like, params)
        return {"start": params, "last": zeros, "before": zeros, "sum": zeros, "steps": 0}

    def update(grads, state, params):
        updates = F.tree.map(
            lambda *x: 0.1 * (x[0] + x[1] - x[2] - x[3]), state["start"], state["before"], params, grads
        )
        total = F.tree.map(torch.add, state["sum"], grads)
        return updates, state | {"last": params, "before": state["last"], "sum": total, "steps": state["steps"] + 1}

    for optimizer in F.Optimizer(init, update), F.chain((init, update), F.sgd(-1.0)):
        assert_identical(trained(optimizer, donate=True), trained(optimizer))


def test_an_update_of_your_own_sees_the_parts_and_reports_its_rate():
    class FirstPartOnly(F.Update):
        def updates(self, grads, state, params, info):
            info.rate = 0.5
            rows = info.param("w").parts[0].size
            assert not info.is_shard("w")
            return {"w": -0.5 * grads["w"] * (torch.arange(3) < rows)[:, None]}, state

    spec = {"w": F.Param((3, 1), (None, None), parts=(F.Part("a", 2), F.Part("b", 1)))}
    optimizer, ones = F.Optimizer(lambda params: {}, FirstPartOnly()), {"w": torch.ones(3, 1)}
    params, _, stats = F.step(optimizer, ones, ones, {}, spec=spec)
    assert params["w"].flatten().tolist() == [0.5, 0.5, 1] and stats["lr"] == 0.5


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("name", PRECISIONS)
def test_a_step_can_be_told_to_skip(name, donate):
    optimizer, dtype = PRECISIONS[name]
    before, grads = trained(optimizer, dtype, 1), gradients(1, dtype)
    for skip in True, torch.tensor(True), torch.tensor(False):
        params, state = F.tree.map(torch.clone, before)
        *after, stats = F.step(optimizer, params, grads, state, donate, skip=skip)
        assert stats["skipped"] == skip
        assert_identical(after, before if skip else trained(optimizer, dtype, 2))


@pytest.mark.parametrize("name", PRECISIONS)
def test_a_step_never_reads_a_value_on_the_host(name):
    optimizer, dtype = PRECISIONS[name]
    params, grads = F.tree.map(lambda leaf: leaf.to("meta"), [random(0, dtype), gradients(0, dtype)])
    skip = torch.tensor(False, device="meta")  # a meta tensor has no values, so reading one would raise
    stats = F.step(optimizer, params, grads, optimizer.init(params), True, run=F.Run("reference"), skip=skip)[2]
    assert all(value.is_meta for value in stats.values())


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("as_tree", [False, True])
def test_a_partition_matches_optax(as_tree, donate):
    def recipe(library, labels):
        rest = library.chain(library.clip_by_global_norm(0.3), library.sgd(0.2, 0.9))
        members = {"matrices": library.adamw(0.1, weight_decay=0.3), "rest": rest, "unused": library.sgd(1.0)}
        return library.chain(library.clip_by_global_norm(4.0), library.partition(members, labels))

    labels = F.tree.map_with_path(by_shape, random(0))
    params, _ = trained(recipe(F, labels if as_tree else by_shape), donate=donate)
    F.testing.assert_close(params, trained_by_optax(recipe(optax, labels)), 1e-5)


def test_a_mask_of_the_whole_tree_serves_inside_a_partition():
    adamw = F.adamw(0.1, weight_decay=0.3, mask=matrices(None))
    assert_identical(trained(F.partition({"matrices": adamw, "rest": adamw}, by_shape))[0], trained(adamw)[0])


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("decay", [0.7, 1.0])
def test_the_average_of_the_weights_is_their_weighted_mean(decay, donate):
    history = [trained(F.sgd(0.1, 0.9), steps=steps)[0] for steps in range(1, 5)]
    weights = torch.tensor([decay**3, decay**2, decay, 1], dtype=torch.float64)
    expected = F.tree.map(lambda *x: (torch.stack(x, -1).double() @ weights / weights.sum()).float(), *history)
    optimizer = F.master_weights(F.average_weights(F.sgd(0.1, 0.9), decay))
    params, state = trained(optimizer, steps=4, donate=donate)
    assert_identical(params, history[-1])
    F.testing.assert_close(F.averaged(params, state), expected, 1e-6)


def test_master_weights_can_start_from_more_precise_values():
    precise, optimizer = random(0), F.master_weights(F.adamw(0.1))
    state = optimizer.init(random(0, BF16), precise)
    assert state["master"].keys() == {"layers.0.b", "layers.0.w"}
    assert state["master"]["layers.0.w"] is precise["layers"][0]["w"]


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


@pytest.mark.parametrize(
    "optimizer",
    [
        clipped_adamw(),
        F.sgd(0.1),
        unfused(F.sgd(0.1)),
        F.partition({"matrices": F.sgd(0.1), "rest": F.sgd(0.1)}, by_shape),
    ],
    ids=["adamw", "sgd", "plain", "partition"],
)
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


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda grads, state, params: (state, grads), "with updates like `params`"),
        (lambda grads, state, params: (grads, {"count": torch.ones(())}), "a state like the one that `init` made"),
    ],
)
def test_an_update_that_returns_other_trees_is_refused(update, message, donate):
    with pytest.raises(F.InputError, match=message):
        F.step((lambda params: {}, update), random(0), gradients(0), {}, donate)


def test_one_tensor_cannot_be_donated_as_two_leaves():
    optimizer, params = F.adamw(0.1), dict.fromkeys(["embed", "head"], torch.ones(2))
    with pytest.raises(F.InputError, match="'embed' and 'head'"):
        F.step(optimizer, params, F.tree.map(torch.clone, params), optimizer.init(params), donate=True)


def one_step(optimizer, state=None, **options):
    return F.step(optimizer, random(0), gradients(0), {} if state is None else state, **options)


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: F.adamw(0.1, b2=1.0), "b1 and b2"),
        (lambda _: F.adamw(0.1, moment_dtype=torch.float16), "float32 or bfloat16"),
        (lambda _: F.adamw(0.1).init({}), "nothing to optimize"),
        (lambda _: F.adamw("1e-3"), "`learning_rate` must be a number"),
        (lambda _: F.clip_by_global_norm(0.0), "must be positive"),
        (lambda _: F.chain(), "at least one"),
        (lambda _: F.chain(F.adamw), "each argument of F.chain.*Call it"),
        (lambda _: F.schedule(0.1, 10, warmup=11), "does not fit"),
        (lambda _: F.schedule(0.1, 10, decay="step"), "cosine, linear"),
        (lambda _: F.partition([F.sgd(0.1)], by_shape), "by name"),
        (lambda _: F.partition({"all": F.sgd(0.1)}, matrices), r"take \(path, leaf\)"),
        (lambda _: F.partition({"rest": F.sgd(0.1)}, by_shape).init(random(0)), "'matrices' for the leaf 'layers.0.w'"),
        (lambda _: F.average_weights(F.sgd(0.1), 1.5), "`decay`"),
        (lambda _: F.averaged(*trained(F.sgd(0.1))), "no average"),
        (lambda _: F.master_weights(F.sgd(0.1)).init(random(0, BF16), {}), "`masters`.*'layers.0.b'"),
        (lambda donate: trained(F.stochastic_rounding(F.adamw(0.1)), torch.float16, donate=donate), "round most"),
        (lambda donate: trained(F.adamw(0.1, mask={"norm": True}), donate=donate), "`mask`.*'layers.0.b'"),
        (lambda donate: trained(F.sgd(0.1), skip=torch.ones(2), donate=donate), "`skip`"),
        (
            lambda donate: trained(
                F.chain(F.master_weights(F.clip_by_global_norm(1.0)), F.adamw(0.1)), BF16, donate=donate
            ),
            "Wrap the whole chain",
        ),
        (lambda donate: one_step(torch.optim.SGD([torch.ones(1)]), donate=donate), "`optimizer`.*torch.optim"),
        (lambda donate: one_step(F.adamw(0.1), F.sgd(0.1).init(random(0)), donate=donate), "`state` does not belong"),
        (lambda donate: one_step(clipped_adamw(), donate=donate), "`state` does not belong"),
        (lambda donate: one_step((dict, lambda grads, state: (grads, state)), donate=donate), "must take"),
        (lambda donate: one_step((dict, lambda grads, state, params: grads), donate=donate), "must return"),
        (
            lambda donate: one_step((dict, lambda grads, *_: (grads | {"norm": torch.ones(2)}, {})), donate=donate),
            "update of 'norm'",
        ),
    ],
)
def test_mistakes_are_named(call, message, donate):
    with pytest.raises(F.InputError, match=message):
        call(donate)
