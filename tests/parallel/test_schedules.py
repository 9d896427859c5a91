"""When collectives start, how many there are, and what stays in memory."""

import gc
from collections import Counter
from functools import partial

import pytest
import torch

from deltafold import functional as F
from deltafold import models, parallel
from deltafold.functional.ops import experts
from deltafold.parallel import Schedule
from support.ranks import from_all, on_ranks
from support.sharding_cases import packed, short_model
from support.traffic import Event, started, watching

WIDTH, LAYERS = 64, 4
MATRIX = F.Param((WIDTH, WIDTH), ("embed", None))
LAYER = {"up": {"weight": MATRIX}, "down": {"weight": MATRIX}, "gain": F.Param((WIDTH,), ("embed",))}
SPEC = {"layers": [LAYER] * LAYERS, "head": {"weight": MATRIX}}
LETTERS = {"all_gather": "g", "reduce_scatter": "r", "all_reduce": "a", "all_to_all": "x"}


def toy_loss(note, params, rows, run):
    """`note(name, weight)` is called as each layer's forward and backward begin."""

    def block(layer, carry):
        x, number = carry
        weight, name = layer["up"]["weight"], int(number)
        note(f"F{name}", weight)
        y = F.linear(layer["down"], F.linear(layer["up"], x).tanh()) * layer["gain"]
        if y.requires_grad:
            y.register_hook(lambda _: note(f"B{name}", weight))
        return x + y, number + 1

    x, _ = F.scan(block, (rows, torch.tensor(0)), params["layers"], run=run)
    return F.linear(run.exchange.fetch(params["head"]), x).square().mean()


def toy_step(axes, schedule=Schedule(), accumulate=1, remat=False, trains=lambda path, _: True, note=None):
    """The events of a second step, which knows from the first what follows the scan."""
    with parallel.mesh(axes, "cpu") as mesh, watching() as events:
        plan = parallel.plan(mesh, SPEC)
        trainable, frozen = F.tree.partition(trains, plan.init(SPEC))
        loss = partial(toy_loss, note or (lambda name, _: events.append(Event(name))))
        grad_fn = parallel.value_and_grad(loss, plan, schedule=schedule)
        for _ in range(2):
            events.clear()
            grad_fn(trainable, [torch.ones(3, WIDTH)] * accumulate, frozen=frozen, run=F.Run(remat=remat))
        return list(events)


def story(events):
    """`g`, `r` and `a` start a gather, a scatter and an all-reduce, and their capitals wait for one."""
    words = (LETTERS.get(event.kind, event.kind) for event in events)
    return " ".join(word.upper() if event.done else word for word, event in zip(words, events, strict=True))


@on_ranks(2)
def test_gathers_and_scatters_overlap_with_compute_both_ways():
    forward = "g G  g G g F0  G g F1  G g F2  G F3"  # the head; then each layer runs while the next one arrives
    backward = "g B3 r  G g B2 R r  G g B1 R r  G B0 R r"  # the last layer is still there
    end = "R r R a A a A"  # the head's gradient, the vectors' together, and the loss
    assert story(toy_step("fsdp=2")).split() == f"{forward} {backward} {end}".split()
    assert "G g F2 B2 R r G g F1 B1 R r" in story(toy_step("fsdp=2", remat=True))

    released = story(toy_step("fsdp=2", Schedule(release=["head"])))
    assert released.startswith("g G g F0") and "G g F3 G r g B3" in released
    assert "G F3 g G r g B3" in story(toy_step("fsdp=2", Schedule(release=["head"], prefetch=False)))
    assert "B3 a B2 a B1 a B0 a" in story(toy_step("dp=2"))


@on_ranks(4)
def test_the_number_of_collectives_in_a_step():
    def counts(*args, **kwargs):
        events = toy_step(*args, **kwargs)
        return tuple(len(started(events, kind)) for kind in ("all_gather", "reduce_scatter", "all_reduce"))

    units, there_and_back = LAYERS + 1, 2 * (LAYERS - 1)  # the layer at each turn is not gathered again
    assert counts("fsdp=4") == (2 + there_and_back, units, 2)
    assert counts("fsdp=4", accumulate=3) == (2 + 3 * there_and_back, units, 2)
    assert counts("fsdp=4", Schedule(lean=True), 3) == (2 + 3 * there_and_back, 3 * units, 2)
    assert counts("dp=2,fsdp=2", Schedule(lean=True), 3) == (2 + 3 * there_and_back, 3 * units, units + 2)
    assert counts("dp=4", accumulate=3) == (0, 0, units + 2)
    assert counts("fsdp=4", Schedule(keep=["layers"]), 3) == (units, units, 2)
    assert counts("fsdp=4", Schedule(interleave=True), 4) == (2 + 2 * there_and_back, units, 2)
    # Frozen leaves are never reduced, and the backward stops at the first layer that trains.
    assert counts("fsdp=4", trains=lambda path, _: path == "layers.2.up.weight") == (units + 1, 1, 1)


@on_ranks(2)
def test_a_weight_used_many_times_is_reduced_once_and_the_head_comes_last():
    config, params = short_model("tiny")
    loss = partial(models.loss, config, options=models.LossOptions(mtp_depth=3))
    with parallel.mesh("fsdp=2", "cpu") as mesh, watching() as events:
        plan = parallel.plan(mesh, models.spec(config))
        grad_fn = parallel.value_and_grad(loss, plan, True, Schedule(release=["embed"]))
        grad_fn(parallel.shard(plan, params), parallel.split(plan, packed([[9], [9]], 9)))
    half = {key: sum(x.nbytes for x in F.tree.leaves(params[key]) if x.ndim > 1) / 2 for key in ("embed", "mtp")}
    scattered = Counter(event.sent for event in started(events, "reduce_scatter"))
    assert scattered[half["embed"]] == scattered[half["mtp"]] == 1
    gathered = [event.sent for event in started(events, "all_gather")]
    assert gathered.count(half["mtp"]) == 1
    assert gathered[gathered.index(half["mtp"]) + 1] == half["embed"]


@pytest.mark.parametrize("remat", [False, True])
@on_ranks(2)
def test_whole_weights_are_freed_after_use(remat):
    storages, held = [], []

    def note(_, weight):
        storages.append(weight.untyped_storage())
        held.append(sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()))

    toy_step("fsdp=2", remat=remat, note=note)
    assert set(held) == {2 * WIDTH * WIDTH * 4}  # one layer's, whenever a layer runs
    assert not any(storage.nbytes() for storage in storages)


def live_bytes():
    tensors = [value for value in gc.get_objects() if type(value) is torch.Tensor]
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


@on_ranks(4)
def test_resident_bytes_fall_as_one_over_the_ranks():
    config, batch = short_model("tiny-moe")[0], packed([[5]] * 4, 5)
    whole = 4 * sum(x.nbytes for x in F.tree.leaves(models.init(config, device="meta")))  # with gradients and moments

    gc.disable()  # what a cycle keeps alive counts too

    def after_a_step(axes):
        gc.freeze()  # which hides the objects made so far
        with parallel.mesh(axes, "cpu") as mesh:
            plan = parallel.plan(mesh, models.spec(config))
            params, optimizer = models.init(config, plan=plan), F.adamw(1e-3)
            _, grads = parallel.value_and_grad(partial(models.loss, config), plan, True)(
                params, parallel.split(plan, batch)
            )
            params, state, _ = F.step(optimizer, params, grads, optimizer.init(params), donate=True, norm=plan.norm)
            return max(from_all(live_bytes())) / whole, state

    for axes, ranks in ("dp=4", 1), ("dp=2,fsdp=2", 2), ("fsdp=4", 4), ("fsdp=2,sp=2,ep=2", 4):
        assert after_a_step(axes)[0] == pytest.approx(1 / ranks, rel=0.02), axes


@on_ranks(2)
def test_interleaving_hides_each_exchange_behind_the_other_micro_batch():
    config, params = short_model("tiny-moe")
    batch, routers = packed([[9], [3], [7], []], 9), len(config.blocks) + 1
    original = experts._feed_forward
    with parallel.mesh("ep=2", "cpu") as mesh, watching() as events, pytest.MonkeyPatch.context() as patch:

        def noted(params, run, rows, *rest):
            events.append(Event("experts", sent=len(rows)))
            return original(params, run, rows, *rest)

        patch.setattr(experts, "_feed_forward", noted)
        plan = parallel.plan(mesh, models.spec(config))
        loss = partial(models.loss, config, options=models.LossOptions(mtp_loss="tv"))
        for interleave in False, True:
            events.clear()
            grad_fn = parallel.value_and_grad(loss, plan, True, Schedule(interleave=interleave))
            grad_fn(parallel.shard(plan, params), parallel.split(plan, batch, 2))
            in_flight, hidden = set(), []
            for event in events:
                if event.kind == "all_to_all":
                    in_flight ^= {event.number}
                elif event.kind == "experts":
                    hidden.append(bool(in_flight))
            assert hidden == [interleave] * 2 * (routers + 1)  # the prediction head runs again in the backward
            rows = sum(from_all(sum(event.sent for event in events if event.kind == "experts")))
            assert rows == 19 * config.experts_per_token * (routers + 1)  # no padding among them


@on_ranks(2)
def test_an_error_in_one_interleaved_micro_batch_ends_both():
    def loss(params, rows, run):
        value = toy_loss(lambda *_: None, params, rows, run)
        if len(rows) == 2:
            raise KeyError("the second micro-batch")
        return value

    with parallel.mesh("fsdp=2", "cpu") as mesh:
        plan = parallel.plan(mesh, SPEC)
        grad_fn = parallel.value_and_grad(loss, plan, schedule=Schedule(interleave=True))
        with pytest.raises(KeyError, match="second"):
            grad_fn(plan.init(SPEC), [torch.ones(1, WIDTH), torch.ones(2, WIDTH)])
