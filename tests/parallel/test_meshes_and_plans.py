"""Geometry, which needs no processes; a mesh's life; and what is refused."""

import dataclasses
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist

from deltafold import functional as F
from deltafold import models, parallel
from deltafold.parallel.comm.layout import Layout
from deltafold.parallel.sharding.placement import Placement, check, place_beside
from support.ranks import from_all, on_ranks
from support.sharding_cases import packed, short_model


@pytest.mark.parametrize("axes", ["fsdp=5", "dp=2,fsdp=3,tp=4", "fsdp=3,sp=2,tp=2,ep=2", "dp=4,fsdp=2,ep=8"])
def test_shards_cover_each_leaf_once_when_weighted_by_their_copies(axes):
    layout = Layout.parse(axes)
    for path, param in F.tree.paths(models.spec(short_model("tiny-moe")[0])).items():
        cover = torch.zeros(param.shape)
        for place in (Placement(param, layout, rank) for rank in range(layout.ranks)):
            weights = torch.zeros(place.shape)
            for rows, count in place.tensor_copies:
                weights[rows] = 1 / (count * place.replicas.size)
            for whole, own in place.boxes():
                cover[whole] += weights[own]
        assert torch.allclose(cover, torch.ones(())), path


def test_a_rank_gets_its_query_heads_with_their_gates_and_their_key_head():
    config = models.preset("tiny")
    param, dim = models.spec(config)["layers"][3]["attention"]["qkv"]["weight"], config.head_dim
    rows = Placement(param, Layout(tp=4), 2).ranges[0]
    assert rows == [range(4 * dim, 6 * dim), range(9 * dim, 10 * dim), range(11 * dim, 12 * dim)]


def test_fsdp_takes_the_ranks_that_are_left():
    assert Layout.parse(" sp=2, ep=4", 8) == Layout(fsdp=4, sp=2, ep=4)
    assert str(Layout.parse(None, 3)) == "fsdp=3"


@pytest.mark.parametrize(
    ("axes", "ranks", "message"),
    [
        ("pp=2", 2, "cannot read 'pp=2'.*dp, fsdp, sp, tp, ep"),
        ("fsdp", 2, "cannot read 'fsdp'"),
        ("fsdp=99999999999", None, "more than 1,048,576 ranks"),
        pytest.param("fsdp=" + "9" * 5000, 2, "cannot read", id="5000 digits"),
        ("fsdp=0", 2, "cannot read 'fsdp=0'"),
        ("tp=2,tp=2", 4, "at most once"),
        ("fsdp=4,sp=2", 4, "needs 8 ranks.*there are 4.*fsdp=2"),
        ("tp=4", 6, r"needs 4 ranks.*\[1, 2, 3, 6\]"),
        ("tp=2,ep=4", 4, r"ep=4 does not fit.*\[1, 2\]"),
    ],
)
def test_a_mesh_that_does_not_fit_the_ranks(axes, ranks, message):
    with pytest.raises(F.InputError, match=message):
        Layout.parse(axes, ranks)


@pytest.mark.parametrize(
    ("name", "axes", "message"),
    [
        ("tiny", "tp=3", r"tp can be one of \[1, 2, 4\]"),
        ("tiny", "sp=4,tp=2", r"4 and 2 heads.*attention.qkv.*sp x tp can be one of \[1, 2, 4\]"),
        ("qwen3.5-27b", "sp=6", r"\[1, 2, 4, 8\]"),
        ("tiny", "fsdp=2,ep=2", "has none"),
        ("tiny-moe", "fsdp=6,ep=3", r"8 experts.*\[1, 2\]"),
    ],
)
def test_a_mesh_that_does_not_fit_the_model(name, axes, message):
    with pytest.raises(F.InputError, match=message):
        check(Layout.parse(axes), models.spec(models.preset(name)))


@pytest.mark.parametrize(("axis", "cutting", "harmless"), [("mlp", "tp=2", "sp=2"), ("heads", "sp=2", "fsdp=2")])
def test_a_layer_that_cutting_would_change_is_refused(axis, cutting, harmless):
    def gated(*parts):
        return {
            "up": {"weight": F.Param((8, 6), (axis, "embed"), parts=parts)},
            "down": {"weight": F.Param((6, 4), ("embed", axis))},
        }

    for layer, message in [
        ({"down": F.Param((8, 4), ("embed", axis))}, r"'layers\.0\.down'.*F\.linear"),
        ({"down": F.Param((8, 4), (None, axis))}, r"'layers\.0\.down'.*F\.linear"),
        (gated(), r"8 outputs of 'layers\.0\.up\.weight'.*reads 4.*F\.Part"),
        (gated(F.Part("up", 8)), "as one run"),
    ]:
        check(Layout.parse(harmless), {"layers": [layer]})
        with pytest.raises(F.InputError, match=message):
            check(Layout.parse(cutting), {"layers": [layer]})
    check(Layout.parse(cutting), [gated(F.Part("gate", 4), F.Part("up", 4)), gated(F.Part("pairs", 8, heads=4))])


def test_fp8_blocks_are_never_cut():
    weight = F.Param((8, 384), ("embed", "mlp"))
    assert place_beside("down.scale", Placement(weight, Layout(tp=3), 2)).ranges[1] == [range(2, 3)]
    with pytest.raises(F.InputError, match="inside their blocks"):
        place_beside("down.scale", Placement(weight, Layout(tp=2), 0))


@on_ranks(2)
def test_one_mesh_after_another_and_inside_the_callers_process_group():
    for axes in "fsdp=2", "tp=2":
        with parallel.mesh(axes, "cpu") as mesh:
            assert mesh.collect(mesh.rank) == ([0, 1] if axes == "fsdp=2" else [mesh.rank])
            with parallel.mesh("dp=2", "cpu") as inner:
                assert inner.sum({"n": 3, "x": torch.ones(2)})["n"] == 6
                assert inner.device_mesh["dp"].size() == 2
            assert from_all(mesh.rank) == [0, 1]
            assert mesh.largest(mesh.rank) == 1
        assert not dist.is_initialized()


@on_ranks(4)
def test_initial_values_are_the_same_on_any_mesh():
    config = short_model("tiny-moe")[0]
    with parallel.mesh("fsdp=2,tp=2,ep=2", "cpu") as mesh:
        plan = parallel.plan(mesh, models.spec(config))
        shards = [models.init(config, 3, torch.bfloat16, plan=plan), models.lora.init(config, seed=3, plan=plan)]
        wholes = [parallel.gather(plan, own) for own in shards]
    expected = [models.init(config, 3, torch.bfloat16), models.lora.init(config, seed=3)]
    torch.testing.assert_close(F.tree.paths(wholes), F.tree.paths(expected), rtol=0, atol=0)


@on_ranks(2)
def test_mistakes_in_a_script_are_named():
    (config, whole), batch = short_model("tiny"), packed([[5], [5]], 5)
    loss = partial(models.loss, config)
    with parallel.mesh("fsdp=2", "cpu") as mesh:
        plan = parallel.plan(mesh, models.spec(config))
        params, parts = parallel.shard(plan, whole), parallel.split(plan, batch)
        grad_fn = parallel.value_and_grad(loss, plan, has_aux=True)

        def differentiated(f):
            return lambda: parallel.value_and_grad(f, plan)(params, parts)

        mistakes = {
            "Shard it with parallel.shard": lambda: grad_fn(whole, parts),
            "sharded already": lambda: parallel.shard(plan, params),
            r"parallel\.split": lambda: grad_fn(params, batch),
            "multiple of 4 rows": lambda: parallel.split(plan, batch, accumulate=2),
            r"F\.normalize": lambda: parallel.split(plan, [batch, batch]),
            "no leaf 'extra'": lambda: grad_fn({**params, "extra": torch.ones(2)}, parts),
            r"cannot release \['head'\].*embed": lambda: parallel.apply(
                loss, plan, parallel.Schedule(release=["head"])
            ),
            "Make another": lambda: plan.include(models.spec(dataclasses.replace(config, mlp_size=8))),
            "not a Tensor.*models.spec": lambda: parallel.plan(mesh, whole),
            "written as text": parallel.mesh({"fsdp": 2}).__enter__,
            "gloo, not nccl": parallel.mesh(None, "cpu", "nccl").__enter__,
            "further argument holds a shard": lambda: grad_fn(params, parts, teacher=params),
            "returns a scalar": differentiated(loss),
            "is sharded here.*pass `run` on": differentiated(lambda own, batch, run: loss(own, batch)[0]),
            "'layers.0.mlp.down.weight' is sharded": differentiated(
                lambda own, batch, run: torch.sum(own["layers"][0]["mlp"]["down"]["weight"])
            ),
        }
        for message, mistake in mistakes.items():
            with pytest.raises(F.InputError, match=message):
                mistake()
        assert math.isfinite(grad_fn(params, parts)[0][0])


@on_ranks(2)
def test_a_rank_takes_consecutive_rows():
    batch = F.pack([[number] for number in range(4)], 1)
    with parallel.mesh("fsdp=2", "cpu") as mesh:
        plan = parallel.plan(mesh, {})
        for given in batch, F.split(batch, 4):
            parts = parallel.split(plan, given, accumulate=2)
            assert mesh.collect([int(part.document_ids) for part in parts]) == [[0, 1], [2, 3]]
