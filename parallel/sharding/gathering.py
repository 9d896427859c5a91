"""Shards become whole weights for a moment: one packed all-gather for each unit of leaves."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...functional import InputError, Param
from ...functional.core.native import on_ascend
from ..comm.collectives import Group, Pending
from ..comm.layout import Span
from ..comm.mesh import Mesh
from .placement import Placement

BYTE = torch.int8  # HCCL does not list uint8
ALIGNMENT = 256  # bytes; matmul kernels are slower on weights that start anywhere else


def unit_of(path: str, param: Param) -> str:
    """The path up to the first list index, or else its first word, as also for a leaf that only some batches use."""
    words = path.split(".")
    if param.optional:
        return words[0]
    return ".".join(words[: next((number + 1 for number, word in enumerate(words) if word.isdecimal()), 1)])


@dataclass(frozen=True, eq=False)
class Sharded:
    """Stands in the tree for a leaf that is not gathered, so that no shard is ever mistaken for the weight."""

    path: str
    unit: str
    shard: Tensor
    place: Placement
    trainable: bool

    def _refuse(self, *_: Any) -> NoReturn:
        raise _NotGathered(
            f"{self.path!r} is sharded here. Use it inside F.scan, or gather it with run.exchange.fetch(subtree); "
            "and pass `run` on to every model function."
        )

    __getattr__ = __len__ = __getitem__ = __neg__ = __pow__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __matmul__ = __rmatmul__ = _refuse

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        given = [*args, *(kwargs or {}).values()]
        flat = [item for value in given for item in (value if isinstance(value, list | tuple) else [value])]
        next(item for item in flat if isinstance(item, cls))._refuse()


class _NotGathered(InputError, AttributeError):
    """Also an AttributeError, so that `hasattr` on a placeholder answers."""


def padded(x: Tensor, size: int) -> Tensor:
    """`x` [..., n] with zeros after it, as [..., size]."""
    return x if x.shape[-1] == size else torch.cat([x, x.new_zeros(*x.shape[:-1], size - x.shape[-1])], -1)


class _Packet:
    """The leaves that one collective gathers. They travel as bytes, so their dtypes may differ."""

    def __init__(self, group: Group, leaves: list[Sharded]) -> None:
        self.group = group
        self.sizes = [leaf.place.padded_rows * math.prod(leaf.place.shape[1:]) * leaf.shard.itemsize for leaf in leaves]
        self.sources = [leaf.shard.detach().reshape(-1).view(BYTE) for leaf in leaves]
        *starts, total = accumulate((-(-size * group.size // ALIGNMENT) * ALIGNMENT for size in self.sizes), initial=0)
        memory = self.sources[0].new_empty(total)
        # Refilling goes through `.data`, whose version counter is not the one that autograd checks.
        writable = memory.data
        self.targets = [
            writable[start : start + size * group.size].view(group.size, size)
            for start, size in zip(starts, self.sizes, strict=True)
        ]
        self.tensors = {}
        for leaf, start in zip(leaves, starts, strict=True):
            local = memory[start : start + math.prod(leaf.place.local_shape) * leaf.shard.itemsize]
            self.tensors[leaf.path] = local.view(leaf.shard.dtype).view(leaf.place.local_shape)
        self.storage, self.bytes = memory.untyped_storage(), total
        self.storage.resize_(0)

    def start(self) -> Pending:
        sources = [padded(source, size) for source, size in zip(self.sources, self.sizes, strict=True)]
        if len(sources) == 1:  # already in its final order
            self.storage.resize_(self.bytes)
            return self.group.all_gather(sources[0], self.targets[0])
        by_rank = sources[0].new_empty(self.group.size, sum(self.sizes))
        local = by_rank[self.group.index]
        # Copy kernels move words much faster than single bytes.
        word = BYTE if any(len(x) % 4 or x.storage_offset() % 4 for x in sources) else torch.int32
        torch.cat([source.view(word) for source in sources], out=local.view(word))
        return self.group.all_gather(local, by_rank)

    def unpack(self, by_rank: Tensor) -> None:
        if len(self.sources) > 1:
            self.storage.resize_(self.bytes)
            sizes, targets = self.sizes, self.targets
            # A GPU splits bytes in one fused kernel. An NPU makes a strided copy of each leaf, which words speed up.
            if on_ascend(by_rank) and not any(size % 4 for size in sizes):
                by_rank, sizes = by_rank.view(torch.int32), [size // 4 for size in sizes]
                targets = [target.view(torch.int32) for target in targets]
            torch.split_with_sizes_copy(by_rank, sizes, 1, out=targets)


class Gathered:
    """The local parts of some leaves. `free` empties their memory in place and `wait` refills it, so that the views
    which autograd saved in the forward cost nothing until the backward needs them."""

    def __init__(self, mesh: Mesh, leaves: Iterable[Sharded]) -> None:
        self.tensors: dict[str, Tensor] = {}
        by_span: dict[Span, list[Sharded]] = defaultdict(list)
        for leaf in leaves:
            if leaf.place.shards:
                by_span[leaf.place.shards].append(leaf)
            else:
                self.tensors[leaf.path] = leaf.shard.detach()
        self._packets = [_Packet(mesh.group(span, background=True), alike) for span, alike in by_span.items()]
        for packet in self._packets:
            self.tensors |= packet.tensors
        self._arrivals: list[tuple[_Packet, Pending]] | None = None

    def start(self) -> None:
        if self._arrivals is None:
            self._arrivals = [(packet, packet.start()) for packet in self._packets]

    def wait(self) -> dict[str, Tensor]:
        self.start()
        while self._arrivals:
            packet, arrival = self._arrivals.pop()
            packet.unpack(arrival())
        return self.tensors

    def free(self) -> None:
        for _, arrival in self._arrivals or ():
            arrival()
        self._arrivals = None
        for packet in self._packets:
            packet.storage.resize_(0)

    def holds(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a view of memory that `free` takes away."""
        return any(tensor.untyped_storage().data_ptr() == packet.storage.data_ptr() for packet in self._packets)
