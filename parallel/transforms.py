"""Turn a function written for one device into the same function on a mesh."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..functional import Batch, InputError, Run, tree
from ..functional.batches.batch import part
from ..functional.core.context import send
from ..functional.core.transforms import add_values, check_weighted_together, scalar_of
from ..functional.core.tree import Tree
from .fsdp.schedule import Schedule, ShardedCall
from .plans import Plan

T = TypeVar("T")


def rank_share(micro_batches: Sequence[T], data_ranks: int, data_rank: int) -> Sequence[T]:
    """Which of a step's micro-batches a data rank takes: consecutive ones, so that the ranks' rows stay in order."""
    count = len(micro_batches) // data_ranks
    return micro_batches[data_rank * count : (data_rank + 1) * count]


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
        share = [part(batch, number, parts) for number in rank_share(range(parts), data.size, data.index)]
    elif not batch or len(batch) % data.size or accumulate not in (1, len(batch) // data.size):
        raise InputError(
            f"cannot divide {len(batch)} micro-batches among {data.size} data ranks with accumulate={accumulate}"
        )
    else:
        check_weighted_together(batch)
        share = list(rank_share(batch, data.size, data.index))
    return tree.map(lambda leaf: send(leaf, plan.mesh.device) if isinstance(leaf, Tensor) else leaf, share)


def value_and_grad(
    f: Callable[..., Any], plan: Plan, has_aux: bool = False, schedule: Schedule = Schedule()
) -> Callable[..., tuple[Any, Tree]]:
    """`F.accumulate(F.value_and_grad(f))` on a mesh, for `f(params, batch, *args, run, **kwargs)`.

    Args:
        f: the loss, as it is written for one device. It sees `params` merged with `frozen`.
        plan: where the parameters live.
        has_aux: whether `f` returns `(value, aux)`.
        schedule: when weights are gathered and gradients are reduced.

    Returns:
        A function of `(params, micro_batches, *args, frozen=None, run=F.Run(), **kwargs)`, to call with shards and with
        the micro-batches from `split`. The value and `aux` come back summed over micro-batches and data ranks, and the
        gradients as shards of their sum.
    """
    schedule.check({path: place.param for path, place in plan.placements.items()})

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
        call = ShardedCall(plan.mesh, merged, schedule, plan.routes["value_and_grad"])

        def job(batch: Any, params: Tree, run: Run) -> Any:
            result = f(params, batch, *args, run=run, **kwargs)
            value = scalar_of(result, has_aux)
            # Both interleaved forwards must have counted their uses before a gradient is called complete.
            call.interleaver.switch()
            if value.requires_grad:
                # Every rank of sp and tp computes this same value, and the collectives' transposes add their shares.
                share = torch.full_like(value, 1 / plan.mesh.batch.size)
                torch.autograd.grad(value, call.anchor, share, allow_unused=True)
            return tree.map(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, result)

        width = 2 if schedule.interleave else 1
        results = []
        for first in range(0, len(batches), width):
            jobs = [partial(job, batch) for batch in batches[first : first + width]]
            with torch.enable_grad():
                results += call.run(jobs, run, last=first + width >= len(batches))
        call.close()
        grads = call.gradients.finish(call.used)
        total = plan.mesh.sum(reduce(add_values, results))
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
    schedule.check({path: place.param for path, place in plan.placements.items()})

    def applied(params: Tree, *args: Any, run: Run = Run(), **kwargs: Any) -> Any:
        _refuse_shards(plan, [*args, *kwargs.values()])
        call = ShardedCall(plan.mesh, plan.placeholders(params, False), schedule, plan.routes["apply"])
        with torch.no_grad():
            (result,) = call.run([lambda params, run: f(params, *args, run=run, **kwargs)], run, last=True)
        call.close()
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
