"""Loading, saving and resuming, whichever mesh is on either side."""

import json
from functools import partial

import pytest
import torch

from deltafold import functional as F
from deltafold import models, parallel, runtime
from deltafold.runtime.checkpoint.weight_files import ShardReader
from deltafold.runtime.cli import main
from deltafold.runtime.training.evaluation import evaluate
from support.ranks import on_ranks, quick_start, run_on
from support.sharding_cases import assert_same, perturbed, short_model, stop_after_one_step


def assert_equal(actual, expected):
    as_bytes = partial(F.tree.map, lambda x: x.reshape(-1).view(torch.uint8) if isinstance(x, torch.Tensor) else x)
    torch.testing.assert_close(F.tree.paths(as_bytes(actual)), F.tree.paths(as_bytes(expected)), rtol=0, atol=0)


@pytest.fixture
def stored(tmp_path):
    config = models.preset("tiny-moe")
    params = models.lora.attach(base := perturbed(models.init(config)), perturbed(models.lora.init(config, rank=4)))
    runtime.save(runtime.Checkpoint(config, base), tmp_path / "base")
    runtime.save_adapter(runtime.Checkpoint(config, params), tmp_path / "adapter")
    return tmp_path


@on_ranks(4)
def test_each_rank_reads_only_its_slices_and_saves_the_same_files(stored):
    read, original = [], ShardReader.read
    with parallel.mesh("fsdp=2,tp=2,ep=2", "cpu") as mesh:
        plan = parallel.plan(mesh, models.spec(models.preset("tiny-moe")))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ShardReader, "read", lambda *args: read.append(original(*args)) or read[-1])
            own = runtime.load(stored / "base", plan=plan)
        assert sum(x.nbytes for x in read) == sum(x.nbytes for x in F.tree.leaves(own.params))
        assert sum(x.nbytes for x in read) < 0.27 * (stored / "base/model.safetensors").stat().st_size

        for name, dtype in ("plain", None), ("fp8", "float8"):
            own, whole = (runtime.load(stored / "base", dtype, "cpu", stored / "adapter", p) for p in (plan, None))
            assert_equal(parallel.gather(plan, own.params), whole.params)
            runtime.save(own, stored / name, plan=plan)
            runtime.save(whole, alone := stored / f"{name}-{mesh.rank}")
            assert (stored / name / "model.safetensors").read_bytes() == (alone / "model.safetensors").read_bytes()
        runtime.save_adapter(own, stored / "again", plan)
        assert len({(stored / name / "adapter_model.safetensors").read_bytes() for name in ("again", "adapter")}) == 1

        with pytest.raises(F.InputError, match="cannot save to"):  # on every rank, though only one writes
            runtime.save(own, stored / "base/config.json/inside", plan=plan)


def whole_state():
    params = short_model("tiny-moe")[1]
    optimizer = F.master_weights(F.adamw(1e-3)).init(F.tree.map(torch.Tensor.bfloat16, params))
    optimizer["inner"]["mu"] = perturbed(params, 5)
    return {"params": params, "optimizer": optimizer, "step": 7, "extra": torch.arange(3)}


def reshard(source, axes, target):
    with parallel.mesh(axes, "cpu") as mesh:
        plan = parallel.plan(mesh, models.spec(short_model("tiny-moe")[0]))
        state = runtime.load_state(source, plan=plan)
        assert_equal(state, parallel.shard(plan, whole_state()))
        runtime.save_state(target, state, plan=plan)


def test_a_state_moves_between_meshes_and_one_process(tmp_path):
    runtime.save_state(tmp_path / "0", whole_state())
    for number, (ranks, axes) in enumerate([(4, "tp=4"), (3, "fsdp=3"), (4, "dp=2,tp=2,ep=2")]):
        run_on(ranks, reshard, tmp_path / str(number), axes, tmp_path / str(number + 1))
    assert_equal(runtime.load_state(tmp_path / "3"), whole_state())
    sizes = [sum(path.stat().st_size for path in (tmp_path / name).glob("*.distcp")) for name in "03"]
    assert sizes[1] < 1.15 * sizes[0]  # copies are written once


@on_ranks(2)
def test_a_sharded_state_is_saved_whole_or_refused_on_every_rank(tmp_path):
    with parallel.mesh("fsdp=2", "cpu") as mesh:
        spec = {"weight": F.Param((6, 4), ("mlp", "embed"))}
        plan = parallel.plan(mesh, spec)
        shard = plan.init(spec)["weight"]
        for state, message in [
            ({"moments": [shard]}, "differs between ranks 0 and 1"),
            ({"moments": [torch.zeros_like(shard)]}, "has the shape of a shard"),
            ({"flat": shard.flatten()}, "differs between ranks 0 and 1"),
            ({"norm": {"weight": shard.norm()}}, "differs between ranks 0 and 1"),
            ({"row_means": {"weight": shard.mean(1)}}, "differs between ranks 0 and 1"),
            ({"weight": shard[: 3 - mesh.rank]}, "has the shape"),
            ({f"rank{mesh.rank}": torch.ones(1)}, "only one of ranks 0 and 1 has"),
        ]:
            with pytest.raises(F.InputError, match=message):
                runtime.save_state(tmp_path / "state", state, plan)
        assert not list(tmp_path.iterdir())
        with pytest.raises(F.InputError, match="Save to a shared file system"):
            runtime.save_state(tmp_path / f"disk-{mesh.rank}/state", {"weight": shard}, plan)

        state = {"weight": shard, "same": torch.arange(6.0).view(2, 3).T, "none": torch.zeros(0)}
        state["nested"] = {"weight": {"moment": 2 * shard, "row_means": plan.whole("weight", shard).mean(1)}}
        runtime.save_state(tmp_path / "state", state, plan)
        torch.testing.assert_close(runtime.load_state(tmp_path / "state", plan=plan), state, rtol=0, atol=0)
        whole = runtime.load_state(tmp_path / "state")["nested"]["weight"]["moment"]
        assert torch.equal(whole, 2 * F.init(spec)["weight"])
        for path in sorted(tmp_path.glob("state/*.distcp")):
            sound = path.read_bytes()
            mesh.barrier()
            mesh.on_first(partial(path.write_bytes, sound[:-1] + b"?"))
            with pytest.raises(F.InputError, match=path.name):
                runtime.load_state(tmp_path / "state", plan=plan)
            mesh.on_first(partial(path.write_bytes, sound))


@pytest.fixture
def data(tmp_path):
    lines = [json.dumps({"text": f"{number} times {number} is {number * number}."}) for number in range(41)]
    (tmp_path / "squares.jsonl").write_text("\n".join(lines))
    return tmp_path / "squares.jsonl"


def losses(out):
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return [{key: torch.tensor(row[key]) for key in ("loss", "grad_norm", "eval_loss") if key in row} for row in rows]


@pytest.mark.parametrize(
    ("options", "first", "second"),
    [
        (
            {"model": "tiny-moe", "mtp_loss": "tv"},
            {"mesh": "ep=2", "batch": 1, "accumulate": 2, "interleave": True, "release": "embed,head"},
            {"nproc": 2, "mesh": "tp=2", "batch": 4},
        ),
        ({"lora_rank": 4, "lora_dropout": 0.1}, {"mesh": "sp=2", "batch": 4, "remat": True}, {"batch": 4}),
    ],
)
def test_a_run_continues_on_another_mesh_as_if_it_had_been_alone(tmp_path, data, options, first, second):
    common = {"data": data, "seq_len": 24, "steps": 2, "eps": 1e-3, "eval_split": 3, "device": "cpu", **options}
    alone = runtime.train(runtime.Settings(**common, batch=4, out=tmp_path / "alone"))
    with quick_start():
        runtime.train(runtime.Settings(**common, **first, nproc=2, out=tmp_path / "run"), on_step=stop_after_one_step)
        resumed = runtime.train(runtime.Settings(**common, **second, out=tmp_path / "run", resume=True))
    assert_same(losses(resumed.out), losses(alone.out))
    trained = [
        runtime.load("tiny", adapter=run.folder) if "lora_rank" in options else runtime.load(run.folder)
        for run in (resumed, alone)
    ]
    assert_same(*(own.params for own in trained))


def test_eval_and_export_on_two_ranks(stored, data):
    settings = partial(
        runtime.Settings, model="tiny-moe", adapter=stored / "adapter", data=data, seq_len=300, device="cpu"
    )
    export = ["export", "--model", str(stored / "base"), "--adapter", str(stored / "adapter"), "--out"]
    with quick_start():
        assert evaluate(settings(nproc=2, mesh="ep=2")) == pytest.approx(evaluate(settings()), rel=1e-5)
        main([*export, str(stored / "two"), "--nproc", "2"])
    main([*export, str(stored / "one")])
    assert (stored / "two/model.safetensors").read_bytes() == (stored / "one/model.safetensors").read_bytes()
