"""Turn a function written for one device into the same function on a mesh."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from ..functional import Batch, InputError, Run, tree
from ..functional.batches.batch import part
from ..functional.core.context import send
from ..functional.core.transforms import check_weighted_together, scalar_of
from ..functional.core.tree import Tree
from .fsdp.schedule import Schedule, Step, Visit
from .plans import Plan


def split(plan: Plan, batch: Batch | Sequence[Tree], accumulate: int = 1) -> list[Any]:
    """This rank's `accumulate` micro-batches of a step, on its device.

    `batch` is the step's whole `F.Batch`, the same on every rank. It may also be a list of all ranks' micro-batches,
    trees of any kind that are already weighted together; then their number decides `accumulate`.
    """
    data = plan.mesh.data
    if isinstance(batch, Batch):
        parts = data.size * accumulate
        if accumulate < 1 or batch.context.rows % parts:
            raise InputError(
                f"cannot split {batch.context.rows} rows over {data.size} data ranks (dp x fsdp) and "
                f"accumulate={accumulate}. Give a step a multiple of {max(parts, data.size)} rows."
            )
        own = [part(batch, number, parts) for number in range(data.index, parts, data.size)]
    elif not batch or len(batch) % data.size or accumulate not in (1, len(batch) // data.size):
        raise InputError(
            f"cannot deal {len(batch)} micro-batches to {data.size} data ranks with accumulate={accumulate}"
        )
    else:
        check_weighted_together(batch)
        own = list(batch[data.index :: data.size])
    return tree.map(lambda leaf: send(leaf, plan.mesh.device) if isinstance(leaf, Tensor) else leaf, own)


def value_and_grad(
    f: Callable[..., Any], plan: Plan, has_aux: bool = False, schedule: Schedule = Schedule()
) -> Callable[..., tuple[Any, Tree]]:
    """`F.accumulate(F.value_and_grad(f))` on a mesh, for `f(params, batch, *args, run, **kwargs)`.

    The result is called as `(params, micro_batches, *args, frozen=None, run=F.Run(), **kwargs)`, with shards and with
    the micro-batches from `split`. `f` sees `params` merged with `frozen`. The value and `aux` come back summed over
    micro-batches and data ranks, and the gradients as shards of their sum.
    """
    schedule.check(plan.placements)
    route: list[Visit] = []

    def with_grad(
        params: Tree, batches: Sequence[Any], *args: Any, frozen: Tree = None, run: Run = Run(), **kwargs: Any
    ) -> tuple[Any, Tree]:
        if not isinstance(batches, list | tuple) or not batches:
            raise InputError("on a mesh, pass this rank's list of micro-batches: parallel.split(plan, batch)")
        check_weighted_together(batches)
        _refuse_shards(plan, [*args, *kwargs.values()])
        merged = tree.merge(plan.placeholders(frozen or {}, False), plan.placeholders(params, True))
        if _is_due(next(plan.gradient_calls)):
            plan.check_copies(params)
        step = Step(plan.mesh, merged, schedule, route)

        def job(batch: Any, params: Tree, run: Run) -> Any:
            result = f(params, batch, *args, run=run, **kwargs)
            value = scalar_of(result, has_aux)
            step.lanes.switch()  # so that both forwards have counted their uses before a gradient is called complete
            if value.requires_grad:
                # Every rank of sp and tp computes this same value, and the collectives' transposes add their shares.
                share = torch.full_like(value, 1 / plan.mesh.batch.size)
                torch.autograd.grad(value, step.anchor, share, allow_unused=True)
            return tree.map(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, result)

        width, results = 2 if schedule.interleave else 1, []
        for first in range(0, len(batches), width):
            jobs = [partial(job, batch) for batch in batches[first : first + width]]
            with torch.enable_grad():
                results += step.run(jobs, run, last=first + width >= len(batches))
        step.close()
        grads = step.gradients.finish(step.used)
        total = plan.mesh.sum(reduce(partial(tree.map, lambda a, b: a if a is None else a + b), results))
        return total, tree.map_with_path(lambda path, _: plan.marked(path, grads[path], plan.placements[path]), params)

    return with_grad


def _is_due(call: int) -> bool:
    """Whether to compare the replicas, which waits for the device: in calls 1, 2, 4, ... 64, and then every 64th."""
    return call.bit_count() == 1 or call % 64 == 0


def apply(f: Callable[..., Any], plan: Plan, schedule: Schedule = Schedule()) -> Callable[..., Any]:
    """`f(params, batch, *args, run, **kwargs)` on shards, without gradients.

    The result takes this rank's batch and returns its own value; `mesh.sum` and `mesh.collect` join those of the data
    ranks. All ranks must call it equally often, if need be on a batch of padding.
    """
    schedule.check(plan.placements)
    route: list[Visit] = []

    def applied(params: Tree, *args: Any, run: Run = Run(), **kwargs: Any) -> Any:
        _refuse_shards(plan, [*args, *kwargs.values()])
        step = Step(plan.mesh, plan.placeholders(params, False), schedule, route)
        with torch.no_grad():
            (result,) = step.run([lambda params, run: f(params, *args, run=run, **kwargs)], run, last=True)
        step.close()
        return result

    return applied


def _refuse_shards(plan: Plan, arguments: list[Any]) -> None:
    """Only the parameters are gathered. A model could run on another argument's shards, and be silently wrong."""
    for tensors in (tree.paths(argument) for argument in arguments if isinstance(argument, dict)):
        for path, leaf in tensors.items():
            place = plan.placements.get(path)
            if place and isinstance(leaf, Tensor) and leaf.shape == place.shape != place.param.shape:
                raise InputError(
                    f"a further argument holds a shard of {path!r}, but only the first one and `frozen` are gathered. "
                    "Score a second model beforehand with parallel.apply, or pass it whole and call it without `run`."
                )
