"""Everything that differs between one process and a mesh of ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from ... import functional as F
from ...functional.tree import Tree
from ..checkpoint.reader import LeafReader
from ..devices import choose_device, device_module
from ..host import bound_to_device
from .objective import Loss
from .settings import Settings

T = TypeVar("T")
LossFunction = Callable[..., Loss]  # (params, micro-batch, *, run)


class Layout:
    """One process, with no process group. Every method is called by all ranks, in the same order."""

    ranks = 1
    data_ranks = 1  # how many ranks have different batches
    data_rank = 0
    writes = True  # whether this rank writes the run's files and shows its progress
    plan: Any = None  # where each leaf lives, for loading and saving

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.reads_late = device.type != "cpu"  # a step's metrics are read only once the next step is queued

    def read(self, reader: LeafReader, path: str) -> Tensor:
        """This rank's part of a stored leaf, on its device."""
        return reader.read(path).to(self.device)

    def place(self, whole: Tree) -> Tree:
        """This rank's part of whole parameters, on its device."""
        return F.tree.map(lambda leaf: leaf.to(self.device), whole)

    def own(self, parts: Sequence[T]) -> Sequence[T]:
        """This rank's micro-batches among a step's."""
        count = len(parts) // self.data_ranks
        return parts[self.data_rank * count : (self.data_rank + 1) * count]

    def value_and_grad(
        self, loss: LossFunction, trainable: Tree, frozen: Tree, batches: Sequence[Any], run: F.Run
    ) -> tuple[Loss, Tree]:
        """The whole step's loss and metrics, and the gradient of this rank's `trainable` leaves."""
        grad_fn = F.value_and_grad(lambda own, batch: loss(F.tree.merge(frozen, own), batch, run=run), has_aux=True)
        return F.accumulate(grad_fn)(trainable, batches)

    def value(self, loss: LossFunction, params: Tree, batches: Sequence[Any], run: F.Run) -> Loss:
        """The whole step's loss and metrics, without gradients."""
        with torch.no_grad():
            return F.tree.map(lambda *shares: sum(shares), *(loss(params, batch, run=run) for batch in batches))

    def norm(self, grads: Tree) -> Tensor:
        return F.global_norm(grads)

    def agree(self, number: int) -> int:
        """The largest of the ranks' numbers. It is asked every step, so it must not wait for the device."""
        return number

    def on_writer(self, action: Callable[[], T]) -> T:
        """Run `action` on the rank that writes. Every rank gets its result, or its error."""
        return action()


@contextmanager
def open_layout(settings: Settings) -> Iterator[Layout]:
    """Make the chosen device current, and hold this process on the cores near it."""
    if settings.nproc > 1 or settings.mesh:
        raise F.InputError("--nproc and --mesh are not available yet.")
    device = choose_device(settings.device)
    with (
        nullcontext() if device.type == "cpu" else device_module(device).device(device),
        bound_to_device(device.type, 0, 1, device_index=device.index, affinity=str(settings.affinity)),
    ):
        yield Layout(device)
