"""Meshes over real NCCL, on ranks that share one GPU. With the CPU as `device`, the same tests run over gloo.

All work on the device is done by ranks, even that of one process, so that the time limit covers it.
"""

import dataclasses
import multiprocessing

import pytest
import torch
import torch.distributed as dist

from deltafold import functional as F
from deltafold import models, parallel, runtime
from deltafold.runtime.system import launch
from deltafold.runtime.training.train_step import Stepper
from deltafold.runtime.training.worker import open_worker
from support.decoding_models import finish, random_model, words
from support.one_card import ranks_on_one_card
from support.ranks import on_ranks, run_on
from support.runs import assert_identical, command, leaves, logged, phrases, refusing_to_wait
from support.sharding_cases import packed, short_model, stop_after_one_step

pytestmark = pytest.mark.device

SECONDS_FOR_A_TEST = 120
ROWS = 4  # in a step, on any mesh
STEPS = 4


@pytest.fixture(autouse=True)
def _shared_card(device):
    if device.type == "npu":
        pytest.skip("only NCCL is known to let ranks share a device")
    with ranks_on_one_card(SECONDS_FOR_A_TEST):
        yield


@pytest.fixture
def settings(tmp_path, device):
    """Makes the settings of a short run on one process."""

    def make(preset="tiny", **changes):
        config, params = short_model(preset)
        runtime.save(runtime.Checkpoint(config, params, runtime.Tokenizer.byte_level()), tmp_path / preset)
        return runtime.Settings(
            model=tmp_path / preset, data=phrases(tmp_path / "texts.jsonl", 120), out=tmp_path / "alone",
            seq_len=128, batch=ROWS, steps=STEPS, lr=3e-3, eps=1e-3, schedule="constant", save_every=0,
            dtype="bfloat16", device=device.type, affinity="off", **changes,
        )  # fmt: skip

    return make


def on_mesh(alone, mesh, nproc=2, out="mesh", **changes):
    return dataclasses.replace(alone, mesh=mesh, nproc=nproc, out=f"{alone.out}-on-{out}", **changes)


def assert_follow_one_process(alone, *results):
    """Ranks round their partial sums to bfloat16, so they come near one process without being equal to it."""
    expected = launch.spawn(1, runtime.train, alone)
    start, end = leaves(alone.model, dtype="bfloat16"), leaves(expected.folder)

    def distance(weights):
        return float(F.global_norm({path: weights[path].float() - leaf.float() for path, leaf in end.items()}))

    for result in results:
        mesh = result.settings.mesh
        assert logged(result.out, "loss") == pytest.approx(logged(expected.out, "loss"), rel=2e-3), mesh
        assert logged(result.out, "grad_norm") == pytest.approx(logged(expected.out, "grad_norm"), rel=2e-2), mesh
        assert distance(leaves(result.folder)) < 0.15 * distance(start), mesh


@pytest.mark.parametrize(
    ("preset", "mesh", "options"),
    [
        ("tiny", "dp=2", {"batch": 2}),
        ("tiny", "fsdp=2", {"batch": 1, "accumulate": 2, "sync": "micro-step"}),
        ("tiny", "sp=2", {}),
        ("tiny", "tp=2", {}),
        ("tiny-moe", "ep=2", {"batch": 1, "accumulate": 2, "interleave": True}),
        ("tiny-moe", "fsdp=2,sp=2,ep=2", {"nproc": 4, "batch": 2, "remat": True}),
    ],
)
def test_training_follows_one_process(settings, preset, mesh, options):
    alone = settings(preset)
    assert_follow_one_process(alone, runtime.train(on_mesh(alone, mesh, **options)))


def decode(ckpt, drafts, run=F.Run()):
    """The tokens of requests that leave the batch at different times, and how many graphs served them."""
    with runtime.Engine(ckpt, max_batch=2, cache_tokens=400, page_size=16, drafts=drafts, run=run) as engine:
        requests = [engine.submit(words(0, 5), 6, stop_tokens=[]), engine.submit(words(1, 63), 12, stop_tokens=[])]
        finish(engine)
        return [request.tokens for request in requests], len(engine._steps.runner.graphs)


@on_ranks(2)
def test_decoding_under_tp_with_graphs_gives_the_tokens_of_one_process(device):
    host = random_model()
    expected, _ = decode(host, drafts=0)
    with parallel.mesh("tp=2", device) as mesh:
        plan = parallel.plan(mesh, models.spec(host.config))
        params, run = plan.local(parallel.shard(plan, host.params))
        for drafts in 0, 2:
            tokens, graphs = decode(dataclasses.replace(host, params=params), drafts, run)
            assert tokens == expected, f"with {drafts} drafts"
            assert bool(graphs) == (device.type == "cuda")


def test_a_run_resumes_on_another_mesh(settings):
    alone = settings()
    stopped = runtime.train(on_mesh(alone, "fsdp=2", batch=2), on_step=stop_after_one_step)
    assert stopped.metrics["step"] < STEPS
    assert_follow_one_process(alone, runtime.train(on_mesh(alone, "tp=2", resume=True)))


def train_each(runs):
    return [runtime.train(run) for run in runs]


def test_muon_follows_one_process(settings):
    """In float32, since in bfloat16 the rounding of one process already moves the last gradient norm by 3%."""
    alone = dataclasses.replace(settings(optimizer="muon"), dtype="float32")
    runs = [on_mesh(alone, "fsdp=2", out="fsdp", batch=2), on_mesh(alone, "tp=2", out="tp")]
    assert_follow_one_process(alone, *run_on(2, train_each, runs))


@on_ranks(2)
def test_a_step_on_shards_never_waits_for_the_device(device):
    config, _ = short_model("tiny")
    batch = packed([[70, 41], [128], [9, 100], [64]], 128)
    for optimizer in "adamw", "muon":
        run = runtime.Settings(steps=3, lr=0, batch=2, optimizer=optimizer, device=device.type, affinity="off")
        with open_worker(run, config) as worker:
            stepper = Stepper(config, run, worker=worker)
            for _ in range(2):  # these compare the replicas, which does wait
                expected = stepper.step(batch).wait()["loss"]
            with refusing_to_wait(device):
                reading = stepper.step(batch)
            assert reading.wait()["loss"] == pytest.approx(expected, rel=1e-3)


@on_ranks(2)
def test_replicas_are_compared_and_shards_are_saved_with_checksums(device, tmp_path):
    spec = {"weight": F.Param((6, 4), ("mlp", "embed")), "norm": F.Param((4,), ("embed",))}
    with parallel.mesh("fsdp=2", device) as mesh:
        assert dist.get_backend() == {"cuda": "nccl", "cpu": "gloo"}[device.type]
        plan = parallel.plan(mesh, spec)
        shards = plan.init(spec, dtype=torch.bfloat16)

        drifted = shards | {"norm": shards["norm"].clone()}
        drifted["norm"].view(torch.int16)[-1] += mesh.rank  # by one bit
        with pytest.raises(F.InputError, match="'norm' differs between ranks 0 and 1"):
            parallel.gather(plan, drifted)
        with pytest.raises(F.InputError, match="'norm' differs between ranks 0 and 1"):
            runtime.save_state(tmp_path / "state", drifted, plan)

        runtime.save_state(tmp_path / "state", shards, plan)
        assert_identical(runtime.load_state(tmp_path / "state", plan=plan), shards)
        assert_identical(runtime.load_state(tmp_path / "state"), F.init(spec, dtype=torch.bfloat16))

        file = max(tmp_path.glob("state/*.distcp"))
        mesh.barrier()
        mesh.on_first(lambda: file.write_bytes(file.read_bytes()[:-1] + b"?"))
        with pytest.raises(F.InputError, match=f"the checksum does not match for {file.name}"):
            runtime.load_state(tmp_path / "state", plan=plan)


KILL_RANK_1_IN_STEP_2 = """
import os, signal
from deltafold.runtime.training.train_step import Stepper

def step_or_die(self, batch, step=Stepper.step):
    if self.done == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return step(self, batch)

if os.environ.get("RANK") == "1":
    Stepper.step = step_or_die
"""


def test_a_killed_rank_ends_the_command_and_is_named(settings, tmp_path, capsys):
    run = settings()
    (tmp_path / "killer.py").write_text(KILL_RANK_1_IN_STEP_2)
    status, _, errors = command(
        capsys, "train", "--model", run.model, "--data", *run.data, "--out", run.out, "--seq-len", 128, "--batch", 2,
        "--steps", STEPS, "--save-every", 1, "--device", run.device, "--affinity", "off", "--nproc", 2,
        "--import", tmp_path / "killer.py",
    )  # fmt: skip
    assert status == 1
    assert "rank 1 was killed by SIGKILL" in errors
    assert not multiprocessing.active_children()
    assert runtime.load_state(tmp_path / "alone/checkpoints/step-1")["progress"]["step"] == 1
