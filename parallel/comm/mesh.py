"""A mesh: this process's place among the ranks, its device, and its process groups."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import cache, cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ...functional import InputError, tree
from ...functional.core.tree import Tree
from .collectives import Group
from .layout import Layout, Span
from .network import set_network_defaults
from .stalls import watching_for_stalls

T = TypeVar("T")
BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
STORE_FILE = "DELTAFOLD_STORE"  # set for ranks on one host, which meet in this file and need no port
_numbers = itertools.count()
_latest: list["Mesh"] = []


class Mesh:
    """Made by `parallel.mesh`. `device_mesh` is torch's view of the same `dp x fsdp x sp x tp` grid.

    Supported are `rank`, `device`, `device_mesh`, `sum`, `collect` and `barrier`. The rest serves `runtime`.
    """

    rank: int
    device: torch.device

    def __init__(self, layout: Layout, device: torch.device, timeout: timedelta) -> None:
        self.layout = layout
        self.device = device
        self.rank = dist.get_rank()
        self._timeout = timeout
        self._on_host = dist.get_backend() == "gloo"
        self._groups: dict[tuple[Span, bool], Group] = {}
        self._device_mesh: DeviceMesh | None = None
        self.world = Group(dist.group.WORLD, layout.ranks, self.rank, self._on_host)
        self.tensor, self.sequence, self.batch, self.data, self.experts = (
            self.group(span) for span in (layout.tensor, layout.sequence, layout.batch, layout.data, layout.experts)
        )

    @property
    def device_mesh(self) -> DeviceMesh:
        if self._device_mesh is None:
            names = ("dp", "fsdp", "sp", "tp")
            shape = tuple(getattr(self.layout, name) for name in names)
            self._device_mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=names)
        return self._device_mesh

    @cached_property
    def host_group(self) -> Any:
        """All ranks over gloo, for messages that should neither wait for the device nor hold it up."""
        return dist.group.WORLD if self._on_host else dist.new_group(backend="gloo", timeout=self._timeout)

    def group(self, span: Span, background: bool = False) -> Group:
        """This rank's group of `span`. All ranks must ask for a new one together.

        Weights and gradients travel in the `background`, on groups of their own, where no activation queues.
        """
        if span.size == 1 and not (background and self.layout.ranks == 1):
            return Group(None, 1, 0, self._on_host)
        if (span, background) not in self._groups:
            handle, _ = dist.new_subgroups_by_enumeration(span.groups(self.layout.ranks), timeout=self._timeout)
            self._groups[span, background] = Group(handle, span.size, span.index(self.rank), self._on_host)
        return self._groups[span, background]

    def sum(self, values: Tree) -> Tree:
        """Add up a tree of tensors and numbers over the ranks that hold different batches."""
        if self.data.size == 1:
            return values
        leaves, structure = tree.flatten(values)
        by_dtype: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
        for number, leaf in enumerate(leaves):
            if leaf is not None:
                tensor = torch.as_tensor(leaf, device=self.device)
                by_dtype[tensor.dtype][number] = tensor
        for tensors in by_dtype.values():
            total = self.data.all_reduce(torch.cat([tensor.flatten() for tensor in tensors.values()]))()
            sums = total.split([tensor.numel() for tensor in tensors.values()])
            for (number, tensor), summed in zip(tensors.items(), sums, strict=True):
                leaves[number] = summed.view(tensor.shape) if isinstance(leaves[number], Tensor) else summed.item()
        return tree.unflatten(structure, leaves)

    def collect(self, value: T) -> list[T]:
        """The picklable `value` of each rank that holds a different batch, in order, on every rank."""
        if self.data.size == 1:
            return [value]
        values: list[Any] = [None] * self.data.size
        dist.all_gather_object(values, value, group=self.data.handle)
        return values

    def from_all(self, value: T) -> list[T]:
        """Every rank's picklable `value`, in order, on every rank."""
        values: list[Any] = [None] * self.layout.ranks
        dist.all_gather_object(values, value, group=self.host_group)
        return values

    def broadcast(self, value: T) -> T:
        """Rank 0's picklable `value`, on every rank."""
        box = [value]
        dist.broadcast_object_list(box, 0, group=self.host_group)
        return box[0]

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone. Every rank gets its picklable result, or raises its `InputError`."""
        value = error = None
        if self.rank == 0:
            try:
                value = action()
            except InputError as caught:
                error = caught
        value, message = self.broadcast((value, error and str(error)))
        if message is not None:
            raise error or InputError(message)
        return value  # type: ignore[return-value]

    def largest(self, number: int) -> int:
        """The largest of all ranks' numbers, found without the device."""
        value = torch.tensor(number, device="cpu")
        dist.all_reduce(value, dist.ReduceOp.MAX, group=self.host_group)
        return int(value)

    def host_barrier(self) -> None:
        """Wait for all ranks, after work that may take each a different time.

        HCCL connects a group at its first collective, and gives up on a rank that is still reading its files.
        """
        dist.barrier(self.host_group)

    def barrier(self) -> None:
        if self._on_host:
            dist.barrier()
        else:
            self.world.all_reduce(torch.zeros(1, device=self.device))().item()

    def _close(self) -> None:
        handles = [group.handle for group in self._groups.values()]
        handles += [self.host_group] if "host_group" in vars(self) else []
        for handle in [*handles, *(self._device_mesh.get_all_groups() if self._device_mesh else ())]:
            if handle is not dist.group.WORLD:
                dist.destroy_process_group(handle)


def world_size() -> int:
    """The number of ranks that were started, whether or not they have met yet."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


@cache
def _store(timeout: timedelta) -> tuple[Any, int]:
    """Where the ranks meet, and this one's number. It outlives a mesh, since a slow rank may still be using it."""
    if "RANK" not in os.environ:
        return dist.HashStore(), 0
    if STORE_FILE in os.environ:
        store = dist.FileStore(os.environ[STORE_FILE], -1)
        store.set_timeout(timeout)
        return store, int(os.environ["RANK"])
    store, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
    return store, rank


def _rank_device(device: torch.device | str | None, backend: str | None) -> torch.device:
    if device is None:
        device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    device = torch.device(device or "cpu")
    if device.type == "cpu" or device.index is not None:
        return device
    if "LOCAL_RANK" not in os.environ:
        return torch.device(device.type, torch.accelerator.current_device_index())
    count, local = torch.accelerator.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if local > count and (backend != "gloo" or not count):
        raise InputError(f"{local} ranks on this machine need a {device.type} device each, but it has {count}")
    return torch.device(device.type, int(os.environ["LOCAL_RANK"]) % count)


@contextmanager
def mesh(
    axes: str | None = None,
    device: torch.device | str | None = None,
    backend: str | None = None,
    timeout: timedelta = timedelta(minutes=30),
) -> Iterator[Mesh]:
    """Join the ranks that torchrun or `runtime.spawn` started as a mesh.

    A process group that already exists is used, and left as it was. So are the current device and stream.

    Args:
        axes: the sizes, as in `"fsdp=4,sp=2"`. `fsdp` defaults to the ranks that are left over.
        device: by default this rank's accelerator, or the CPU.
        backend: by default the device's own: nccl, hccl or gloo.
        timeout: how long a collective waits before it fails. A stalled rank is named in the log within a minute.
    """
    layout = Layout.parse(axes, world_size())
    owned = not dist.is_initialized()
    if backend and not owned and backend not in dist.get_backend_config():
        raise InputError(f"this process's group runs on {dist.get_backend_config()}, not {backend}. Leave backend out.")
    device = _rank_device(device, backend if owned else dist.get_backend())
    with ExitStack() as stack:
        if device.type != "cpu":
            stack.callback(torch.accelerator.set_device_index, torch.accelerator.current_device_index())
            torch.accelerator.set_device_index(device.index)
        set_network_defaults(device.type, timeout)
        if owned:
            store, rank = _store(timeout)
            dist.init_process_group(
                backend or BACKENDS.get(device.type),
                store=dist.PrefixStore(f"deltafold-{next(_numbers)}", store),
                rank=rank,
                world_size=layout.ranks,
                timeout=timeout,
            )
        else:  # older torch does not hand out the store of a group that the caller made
            store = getattr(dist.group.WORLD, "get_group_store", lambda: None)()
        joined = Mesh(layout, device, timeout)
        # Older gloo groups deadlock if they are freed while a worker thread still needs the GIL to drop its last
        # tensor. So a mesh's groups stay referenced until the next mesh has been made.
        _latest[:] = [joined]
        close = dist.destroy_process_group if owned else joined._close
        if layout.ranks == 1:
            stack.callback(close)
            yield joined
            return
        with nullcontext() if store is None else watching_for_stalls(store, joined.rank, layout.ranks):
            yield joined
            joined.barrier()
        close()  # not after an error: the others may be inside a collective, and closing would wait
