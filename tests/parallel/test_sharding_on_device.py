"""One accelerator: a mesh of one rank on its own back end, and two gloo ranks that share it."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from deltafold import functional as F
from deltafold import models, parallel
from deltafold.parallel import Schedule
from support.ranks import run_on
from support.sharding_cases import packed, short_model

pytestmark = pytest.mark.device

BATCH = packed([[70, 41], [128], [9, 100], []], 128)  # the last micro-batch is all padding
CASES = [
    ("tiny", "fsdp=2", False, Schedule()),
    ("tiny", "fsdp=2", True, Schedule(lean=True, release=["embed"])),
    ("tiny", "sp=2", False, Schedule()),
    ("tiny", "tp=2", False, Schedule()),
    ("tiny-moe", "ep=2", False, Schedule()),
    ("tiny-moe", "ep=2", True, Schedule(interleave=True)),
]


def problem(name, dtype, device):
    config, params = short_model(name)
    params = F.tree.map(lambda x, own: x.to(device, own.dtype or dtype), params, models.spec(config))
    return config, params, partial(models.loss, config, options=models.LossOptions(mtp_depth=2))


def alone(name, dtype, device):
    _, params, loss = problem(name, dtype, device)
    (value, _), grads = F.value_and_grad(loss, has_aux=True)(params, BATCH.to(device))
    return F.tree.map(lambda x: x.float().cpu(), {"loss": value, "grads": grads})


def sharded(name, axes, remat, schedule, dtype, device, backend):
    config, params, loss = problem(name, dtype, device)
    with parallel.mesh(axes, device, backend) as mesh:
        plan = parallel.plan(mesh, models.spec(config))
        grad_fn = parallel.value_and_grad(loss, plan, True, schedule)
        for _ in range(2):  # the second time, it prefetches beyond each scan
            (value, _), grads = grad_fn(
                parallel.shard(plan, params), parallel.split(plan, BATCH, 2), run=F.Run(remat=remat)
            )
        return F.tree.map(lambda x: x.float().cpu(), {"loss": value, "grads": parallel.gather(plan, grads)})


def every_case(dtype, device):
    return [sharded(*case, dtype, device, "gloo") for case in CASES]


def assert_rounds_like_one_process(result, name, dtype, device, label):
    """Against the CPU's float32, a mesh may be off by little more than one process on this device is."""
    exact, plain = F.tree.paths(alone(name, torch.float32, "cpu")), F.tree.paths(alone(name, dtype, device))
    for path, value in F.tree.paths(result).items():
        error, usual = (value - exact[path]).norm(), (plain[path] - exact[path]).norm()
        allowed = 3 * usual + (2e-5 + 2 * torch.finfo(dtype).eps) * exact[path].norm()
        assert error <= allowed, f"{label}: {path} is off by {error:.3g}, and one process by {usual:.3g}"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_two_gloo_ranks_sharing_the_device_match_one_process(device, dtype):
    for case, result in zip(CASES, run_on(2, every_case, dtype, device), strict=True):
        assert_rounds_like_one_process(result, case[0], dtype, device, case)


@pytest.mark.parametrize(("name", "remat", "interleave"), [("tiny", False, False), ("tiny-moe", True, True)])
def test_a_mesh_of_one_rank_matches_no_mesh(device, name, remat, interleave):
    result = sharded(name, "fsdp=1", remat, Schedule(interleave=interleave), torch.bfloat16, device, None)
    assert_rounds_like_one_process(result, name, torch.bfloat16, device, "one rank")


def test_a_mesh_leaves_the_device_and_stream_as_they_were(device):
    module = getattr(torch, device.type)
    with module.stream(stream := module.Stream()):
        for _ in range(2):
            with parallel.mesh(None, device.type) as mesh:
                assert dist.get_backend() != "gloo"
                plan = parallel.plan(mesh, spec := {"w": F.Param((8, 8), ("embed", None))})
                assert torch.equal(parallel.gather(plan, plan.init(spec))["w"].cpu(), F.init(spec)["w"])
            assert (module.current_device(), module.current_stream()) == (device.index, stream)
