"""An optimizer on shards gives one process's result, or is refused."""

from functools import partial

import pytest
import torch

from deltafold import functional as F
from deltafold import models, parallel, runtime
from support.ranks import on_ranks, run_on
from support.sharding_cases import assert_same, packed, short_model

JOINED = (F.Part("q", 8, heads=4), F.Part("k", 2, heads=1))  # under tp, the ranks repeat `k`
EXPERTS = (F.Part("gate", 4), F.Part("up", 4))
SPEC = {
    "embed": {"weight": F.Param((11, 6), ("vocab", "embed"))},
    "qk": {"weight": F.Param((10, 6), ("heads", "embed"), parts=JOINED)},
    "out": {"weight": F.Param((6, 8), ("embed", "heads"))},
    "experts": {
        "gate_up": {"weight": F.Param((4, 8, 6), ("experts", "mlp", "embed"), parts=EXPERTS)},
        "down": {"weight": F.Param((4, 6, 4), ("experts", "embed", "mlp"))},
    },
    "router": {"weight": F.Param((3, 6), (None, "embed"))},
    "norm": F.Param((6,), ("embed",)),
}


def trained(optimizer, plan=None, spec=SPEC, donate=True, dtype=torch.float64):
    """Three steps. The gradients are copies of the tensors that the plan made, as after a user's `tree.map`."""

    def drawn(seed):
        whole = F.init(spec, seed, dtype)
        return parallel.shard(plan, whole) if plan else whole

    params, norms = drawn(0), []
    state = optimizer.init(params)
    for seed in range(1, 4):
        params, state, stats = F.step(optimizer, params, F.tree.map(torch.clone, drawn(seed)), state, donate)
        norms.append(stats["grad_norm"])
    return (parallel.gather(plan, [params, state]) if plan else [params, state]), norms


def clipped_muon(spec):
    muon = F.muon(0.1, spec=spec, others=F.adamw(0.01))
    return F.chain(F.clip_by_global_norm(0.05), F.average_weights(muon))


def plain(leaf):
    return F.Optimizer(lambda params: {}, lambda grads, state, params: (F.tree.map(leaf, grads, params), state))


class Normalized(F.Update):
    def updates(self, grads, state, params, info):
        def leaf(path, grad):
            whole = info.whole(path, grad)
            return info.shard_of(path, whole / whole.norm()) / info.norm(grads)

        return F.tree.map_with_path(leaf, grads), state


def check_meshes(*meshes):
    muon = clipped_muon(SPEC)
    wrapped = F.Optimizer(muon.init, lambda *args: muon.update(*args))
    for axes in meshes:
        with parallel.mesh(axes, "cpu") as mesh:
            plan = parallel.plan(mesh, SPEC)
            for optimizer in muon, wrapped, F.Optimizer(lambda params: {}, Normalized()):
                for donate in False, True:
                    assert_same(trained(optimizer, plan, donate=donate), trained(optimizer), 1e-11)
            mixed = F.master_weights(F.muon(0.1, spec=SPEC, others=F.adamw(0.01)))
            actual, expected = (trained(mixed, on, dtype=torch.bfloat16)[0] for on in (plan, None))
            assert_same(actual, expected, 1e-6)


@on_ranks(2)
def test_muon_and_clipping_equal_one_process_on_each_axis():
    check_meshes("dp=2", "fsdp=2", "tp=2", "ep=2")


@on_ranks(4)
def test_muon_and_clipping_equal_one_process_on_four_ranks():
    check_meshes("fsdp=2,tp=2,ep=2", "dp=2,fsdp=2,ep=4", "fsdp=4")


@on_ranks(2)
def test_muon_on_a_model_and_on_its_adapter_equals_one_process():
    config = models.preset("tiny-moe", layers=4, mtp_heads=0)
    specs = models.spec(config), models.lora.spec(config, rank=4, targets=["all-linear", "experts"])
    with parallel.mesh("tp=2", "cpu") as mesh:
        plan = parallel.plan(mesh, models.lora.attach(*specs))
        for spec in specs:
            actual, expected = (
                trained(F.muon(0.1, spec=spec, others=F.sgd(0.1)), on, spec)[0][0] for on in (plan, None)
            )
            assert_same(actual, expected, 1e-11)


@on_ranks(2)
def test_only_an_elementwise_or_shard_aware_optimizer_runs_on_shards():
    with parallel.mesh("fsdp=2", "cpu") as mesh:
        plan = parallel.plan(mesh, SPEC)
        for leaf in (
            lambda grad, param: grad * param.norm() / grad.norm(),
            lambda grad, param: grad / max(1.0, float(grad.abs().max())),
            lambda grad, param: grad - grad.mean(0, keepdim=True),
            lambda grad, param: grad @ (grad.mT @ grad) if grad.ndim > 1 else grad,
            lambda grad, param: torch.nn.functional.normalize(grad, dim=0),
        ):
            for optimizer in plain(leaf), F.master_weights(F.chain(plain(leaf), F.adamw(0.1))):
                with pytest.raises(F.InputError, match="not elementwise"):
                    trained(optimizer, plan)

        lion = plain(
            lambda grad, param: (
                torch.tensor(-0.1).to(grad) * torch.max(grad.sign() + param, grad.new_zeros(())).reshape(grad.shape)
            )
        )
        assert_same(trained(lion, plan), trained(lion), 1e-11)

        def normalized(norm):
            return F.Optimizer(lambda params: {}, lambda g, state, _: (F.tree.map(lambda x: x / norm(g), g), state))

        assert_same(trained(normalized(plan.norm), plan), trained(normalized(F.global_norm)), 1e-11)
        for norm in F.global_norm, lambda grads: torch.cat([x.flatten() for x in F.tree.leaves(grads)]).norm():
            with pytest.raises(F.InputError, match="not elementwise"):
                trained(normalized(norm), plan)
        with pytest.raises(F.InputError, match="not elementwise"):
            trained(F.chain(F.clip_by_global_norm(1.0, lambda grads: F.global_norm(grads)), F.sgd(0.1)), plan)

        clip = F.clip_by_global_norm(1.0)
        with pytest.raises(F.InputError, match="'0', which is not the path of a parameter"):
            trained(F.Optimizer(clip.init, lambda grads, state, _: clip.update(F.tree.leaves(grads), state)), plan)


@on_ranks(2)
def test_all_ranks_skip_a_step_that_one_of_them_would():
    with parallel.mesh("fsdp=2", "cpu") as mesh:
        plan, optimizer = parallel.plan(mesh, SPEC), F.sgd(0.1)
        params, spoiled = plan.init(SPEC), plan.init(SPEC)
        spoiled["out"]["weight"][0, 0] = torch.nan if mesh.rank else 0
        for grads, skip in (spoiled, False), (params, mesh.rank == 1):
            assert F.step(optimizer, params, grads, optimizer.init(params), skip=skip)[2]["skipped"]


@on_ranks(2)
def test_state_of_any_structure_is_gathered_whole_or_refused():
    with parallel.mesh("fsdp=2", "cpu") as mesh:
        plan, whole = parallel.plan(mesh, SPEC), F.init(SPEC)

        def state(params, factored):
            nested = F.tree.map(lambda leaf: {"m": leaf, "norm": 2 * leaf, "step": torch.ones(1)}, params)
            return {"nested": nested, "columns": F.tree.map(lambda leaf: leaf.sum(0), factored)}

        shards = parallel.shard(plan, whole)
        assert_same(parallel.shard(plan, state(whole, whole)), state(shards, whole), 0)
        assert_same(parallel.gather(plan, state(shards, whole)), state(whole, whole), 0)
        for wrong, message in [
            (state(shards, shards), r"'columns\.embed\.weight' differs between ranks 0 and 1.*plan\.whole"),
            (F.tree.leaves(shards), "'0' differs between ranks 0 and 1"),
            ({f"of rank {mesh.rank}": torch.ones(1)}, "only one of ranks 0 and 1 has"),
        ]:
            with pytest.raises(F.InputError, match=message):
                parallel.gather(plan, wrong)


@pytest.mark.parametrize(("axes", "path"), [("dp=2", "out.weight"), ("fsdp=2", "norm"), ("tp=2", "qk.weight")])
@on_ranks(2)
def test_replicas_that_drift_apart_are_noticed(axes, path):
    with parallel.mesh(axes, "cpu") as mesh:
        plan = parallel.plan(mesh, SPEC)
        params = plan.init(SPEC)
        grad_fn = parallel.value_and_grad(lambda params, x, run: (params["norm"] * x).sum(), plan)
        grad_fn(params, [1.0])
        if mesh.rank:
            last = F.tree.paths(params)[path][-1]
            last.copy_(last.nextafter(torch.ones(())))
        for call in partial(grad_fn, params, [1.0]), partial(parallel.gather, plan, params):
            with pytest.raises(F.InputError, match=f"'{path}' differs between ranks 0 and 1.*same copy"):
                call()


def adapter_steps(axes, folder, steps):
    """Continue LoRA with Muon from `folder`, if it exists, and save there. Returns the whole adapter."""
    config, base = short_model("tiny")
    spec, base = models.lora.spec(config, rank=4), F.tree.map(torch.Tensor.double, base)
    optimizer = F.master_weights(F.chain(F.clip_by_global_norm(0.1), F.muon(0.01, spec=spec, others=F.adamw(0.01))))
    with parallel.mesh(axes, "cpu") as mesh:
        plan = parallel.plan(mesh, models.spec(config))
        adapter = plan.init(spec, dtype=torch.float64)
        state = optimizer.init(adapter)
        if folder.exists():
            adapter, state = runtime.load_state(folder, [adapter, state], plan)
        grad_fn = parallel.value_and_grad(lambda *args, run: models.loss(config, *args, run=run)[0], plan)
        for _ in range(steps):
            _, grads = grad_fn(
                adapter, parallel.split(plan, packed([[9], [4, 5]], 9)), frozen=parallel.shard(plan, base)
            )
            adapter, state, _ = F.step(optimizer, adapter, grads, state, donate=True)
        runtime.save_state(folder, [adapter, state], plan)
        return parallel.gather(plan, adapter)


def test_muon_resumes_on_another_mesh_to_one_process_s_weights(tmp_path):
    run_on(2, adapter_steps, "fsdp=2", tmp_path / "broken", 2)
    resumed = run_on(2, adapter_steps, "tp=2", tmp_path / "broken", 1)
    assert_same(resumed, run_on(1, adapter_steps, "fsdp=1", tmp_path / "unbroken", 3), 1e-9)
