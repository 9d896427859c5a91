"""The Triton back end on gloo ranks, in the interpreter. Its fused operators must leave room for a mesh's exchanges."""

from functools import partial

import pytest

from deltafold import functional as F
from deltafold import models, parallel
from support.ranks import run_on
from support.sharding_cases import assert_same, packed, short_model

BATCH = packed([[5, 3]], 10)


def problem(name):
    config, params = short_model(name)
    return config, params, partial(models.loss, config, options=models.LossOptions(mtp_depth=0))


def sharded(name, axes):
    config, params, loss = problem(name)
    with parallel.mesh(axes, "cpu") as mesh:
        plan = parallel.plan(mesh, models.spec(config))
        grad_fn = parallel.value_and_grad(loss, plan, has_aux=True)
        (value, _), grads = grad_fn(parallel.shard(plan, params), parallel.split(plan, BATCH), run=F.Run("triton"))
        return value, parallel.gather(plan, grads)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize(("name", "axes"), [("tiny", "tp=2"), ("tiny-moe", "sp=2,ep=2")])
def test_a_mesh_on_the_kernels_equals_one_process_on_the_reference(backend, name, axes):
    _, params, loss = problem(name)
    (value, _), grads = F.value_and_grad(loss, has_aux=True)(params, BATCH, run=F.Run("reference"))
    assert_same(run_on(2, sharded, name, axes), (value, grads), 1e-4)
