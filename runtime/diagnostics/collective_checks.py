"""The checks of `doctor --check --nproc N`: each collective that a mesh uses, in each type that it sends."""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from ... import parallel
from ...parallel.comm.collectives import Group
from ..checkpoint.dtypes import dtype_name
from ..system.devices import choose_device
from .checks import FAILED, Check, checked

TIMEOUT = timedelta(minutes=2)
WIDTH = 1000
Make = Callable[[int], Tensor]  # a rank's tensor [ranks, WIDTH], on the host
Send = Callable[[Tensor], Tensor]  # to this rank's device


def _all_reduce(group: Group, make: Make, send: Send) -> tuple[Tensor, Tensor]:
    return group.all_reduce(send(make(group.index)))(), _total(group, make)


def _broadcast(group: Group, make: Make, send: Send) -> tuple[Tensor, Tensor]:
    return group.broadcast(send(make(group.index)), group.size - 1)(), make(group.size - 1)


def _all_gather(group: Group, make: Make, send: Send) -> tuple[Tensor, Tensor]:
    """In place, as the weights are gathered."""
    out = send(make(group.index))
    expected = torch.stack([make(rank)[rank] for rank in range(group.size)])
    return group.all_gather(out[group.index], out)(), expected


def _reduce_scatter(group: Group, make: Make, send: Send) -> tuple[Tensor, Tensor]:
    return group.reduce_scatter(send(make(group.index)))(), _total(group, make)[group.index]


def _all_to_all(group: Group, make: Make, send: Send) -> tuple[Tensor, Tensor]:
    expected = torch.stack([make(rank)[group.index] for rank in range(group.size)])
    return group.all_to_all(send(make(group.index)))(), expected


def _uneven_all_to_all(group: Group, make: Make, send: Send) -> tuple[Tensor, Tensor]:
    """As tokens go to experts. Rank 0 gets none, and rank 1 gets two rows from each."""
    sizes = [0, 2, *[1] * (group.size - 2)]
    start, count = list(accumulate(sizes, initial=0))[group.index], sizes[group.index]
    expected = torch.cat([make(rank)[start : start + count] for rank in range(group.size)])
    return group.all_to_all(send(make(group.index)), sizes, [count] * group.size)(), expected


def _total(group: Group, make: Make) -> Tensor:
    return torch.stack([make(rank) for rank in range(group.size)]).sum(0)


_FLOATS = torch.bfloat16, torch.float32
_COLLECTIVES = {
    "all-reduce": (_all_reduce, (*_FLOATS, torch.int64)),
    "broadcast": (_broadcast, _FLOATS),
    "all-gather": (_all_gather, (*_FLOATS, torch.int8, torch.int64)),
    "reduce-scatter": (_reduce_scatter, _FLOATS),
    "all-to-all": (_all_to_all, (*_FLOATS, torch.int64)),
    "uneven all-to-all": (_uneven_all_to_all, _FLOATS),
}


def check_collectives(device_choice: str) -> list[Check]:
    """All ranks call this. A check fails if it fails on any of them."""
    with parallel.mesh(None, choose_device(device_choice), timeout=TIMEOUT) as mesh:
        results = [
            checked(f"{name}, {dtype_name(dtype)}", 0.0, partial(_errors, mesh, collective, dtype), None)
            for name, (collective, dtypes) in _COLLECTIVES.items()
            for dtype in dtypes
        ]
        return [_worst(by_rank) for by_rank in zip(*mesh.from_all(results), strict=True)]


def _errors(
    mesh: parallel.Mesh, collective: Callable[..., tuple[Tensor, Tensor]], dtype: torch.dtype
) -> dict[str, float]:
    def make(rank: int) -> Tensor:
        """Values of -1, 0 and 1, whose sums are exact even in bfloat16."""
        return torch.randint(-1, 2, (mesh.world.size, WIDTH), generator=torch.Generator().manual_seed(rank)).to(dtype)

    found, expected = collective(mesh.world, make, lambda x: x.to(mesh.device))
    return {"wrong values": float((found.cpu() != expected).sum())}


def _worst(by_rank: tuple[Check, ...]) -> Check:
    for rank, check in enumerate(by_rank):
        if check.status == FAILED:
            return replace(check, notes=[f"on rank {rank}"])
    return by_rank[0]
