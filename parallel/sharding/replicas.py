"""Check that ranks which should hold the same values do. Only one copy is ever saved, so a difference would be lost."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ...functional import InputError
from ..comm.mesh import Mesh
from .placement import Placement

_CHUNK = 1 << 22  # elements summed at once, which bounds the temporary memory
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_UNPLACED = (
    "the plan does not know how it is cut. Keep a shard in its parameter's shape and under that parameter's path, as "
    "F.tree.map over the parameters does. Keep anything else, such as factored moments, whole and the same on every "
    "rank: compute it from plan.whole(path, shard)."
)
_DRIFTED = (
    "they should hold the same copy. Every rank must start from the same values and take the same steps: with the "
    "same rate, the same random numbers, and norms from plan.norm."
)


def _checksum(x: Tensor) -> Tensor:
    """The sum of the elements' bits, each weighted by its place. It is computed where `x` lies."""
    total = torch.zeros((), dtype=torch.int64, device=x.device)
    if not x.numel():
        return total
    words = x.detach().contiguous().reshape(-1).view(_WORDS[min(x.itemsize, 8)])
    for number, chunk in enumerate(words.split(_CHUNK)):
        first = number * _CHUNK + 1
        total += (chunk.long() * torch.arange(first, first + len(chunk), device=x.device)).sum()
    return total


def _copies(x: Tensor, place: Placement | None) -> Iterator[tuple[Any, Tensor]]:
    """The pieces of `x` that another rank may hold too, each under a key that such ranks share."""
    if place is None:
        yield None, x
    elif place.replicas.size > 1 or any(count > 1 for _, count in place.tensor_copies):
        for whole, local in place.boxes():
            yield tuple(run.start for run in whole), x[local]


def check_copies(
    mesh: Mesh, tensors: Mapping[str, Tensor], place_of: Callable[[str, Tensor], Placement | None]
) -> None:
    """Raise on every rank unless all copies agree bit for bit. A tensor with no placement is a copy on every rank."""
    if mesh.layout.ranks == 1:
        return
    report: str | tuple[list[str], dict[Any, Any]]
    try:
        pieces = {(path, key): piece for path, x in tensors.items() for key, piece in _copies(x, place_of(path, x))}
        sums = [_checksum(piece).to(mesh.device) for piece in pieces.values()]
        numbers = torch.stack(sums).tolist() if sums else []
        summaries = zip(pieces.items(), numbers, strict=True)
        report = list(tensors), {key: (tuple(x.shape), str(x.dtype), number) for (key, x), number in summaries}
    except InputError as error:  # perhaps on this rank alone, while the others wait below
        report = str(error)
    reports: list[Any] = mesh.from_all(report)
    if errors := [report for report in reports if isinstance(report, str)]:
        raise InputError(errors[0])
    first_seen: dict[Any, tuple[int, Any]] = {}
    for rank, (paths, held) in enumerate(reports):
        if odd := sorted(set(paths) ^ set(reports[0][0])):
            raise InputError(f"only one of ranks 0 and {rank} has {odd[0]!r}. Give all ranks' trees one structure.")
        for (path, key), summary in held.items():
            other, expected = first_seen.setdefault((path, key), (rank, summary))
            if summary != expected:
                cure = _UNPLACED if key is None else _DRIFTED
                raise InputError(f"{path!r} differs between ranks {other} and {rank}, but {cure}")
