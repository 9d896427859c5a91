"""Everything that differs between one process and a mesh of ranks."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, reduce
from typing import Any, TypeVar

import torch
from torch import Tensor

from ... import functional as F
from ... import models, parallel
from ...functional.core.transforms import add_values
from ...functional.core.tree import Tree
from ...parallel.comm.layout import Layout
from ...parallel.sharding.placement import check
from ...parallel.transforms import rank_share
from ..checkpoint.leaf_reader import LeafReader
from ..checkpoint.loading import read_shard
from ..objectives.protocol import Loss
from ..settings import SHARDING, Settings, words
from ..system import launch
from .defaults import open_model

log = logging.getLogger("deltafold")

T = TypeVar("T")
LossFunction = Callable[..., Loss]  # (params, micro-batch, *, run)


class Worker:
    """One process, with no process group. Every method is called by all ranks, in the same order."""

    ranks = 1
    data_ranks = 1  # how many ranks have different batches
    data_rank = 0
    writes = True  # whether this rank writes the run's files and shows its progress
    mesh: parallel.Mesh | None = None
    plan: Any = None  # where each leaf lives, for loading and saving

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.reads_late = device.type != "cpu"  # a step's metrics are read only once the next step is queued

    def include_encoders(self, config: models.Config) -> None:
        """Make room for the encoders of `config`, which are known only once the data has been read."""

    def check_placement(self, spec: Tree) -> None:
        """Refuse abstract leaves that could not be placed, before any of them is read."""

    def read(self, reader: LeafReader, path: str) -> Tensor:
        """This rank's part of a stored leaf, on its device."""
        return reader.read(path).to(self.device)

    def place(self, whole: Tree) -> Tree:
        """This rank's part of whole parameters, on its device."""
        return F.tree.map(lambda leaf: leaf.to(self.device), whole)

    def share(self, parts: Sequence[T]) -> Sequence[T]:
        """This rank's micro-batches among a step's."""
        return rank_share(parts, self.data_ranks, self.data_rank)

    def value_and_grad(
        self, loss: LossFunction, trainable: Tree, frozen: Tree, batches: Sequence[Any], run: F.Run
    ) -> tuple[Loss, Tree]:
        """The whole step's loss and metrics, and the gradient of this rank's `trainable` leaves."""
        grad_fn = F.value_and_grad(lambda part, batch: loss(F.tree.merge(frozen, part), batch, run=run), has_aux=True)
        return F.accumulate(grad_fn)(trainable, batches)

    def value(self, loss: LossFunction, params: Tree, batches: Sequence[Any], run: F.Run) -> Loss:
        """The whole step's loss and metrics, without gradients."""
        with torch.no_grad():
            return reduce(add_values, (loss(params, batch, run=run) for batch in batches))

    def norm(self, grads: Tree) -> Tensor:
        return F.global_norm(grads)

    def agree(self, number: int) -> int:
        """The largest of the ranks' numbers. It is asked every step, so it must not wait for the device."""
        return number

    def host_barrier(self) -> None:
        """Wait on the host until every rank has read its files."""

    def on_writer(self, action: Callable[[], T]) -> T:
        """Run `action` on the rank that writes. Every rank gets its result, or its error."""
        return action()


class MeshWorker(Worker):
    """One rank of several, each of which holds its shards of every tree."""

    mesh: parallel.Mesh

    def __init__(self, mesh: parallel.Mesh, config: models.Config, schedule: parallel.Schedule) -> None:
        super().__init__(mesh.device)
        self.ranks = mesh.layout.ranks
        self.data_ranks, self.data_rank = mesh.data.size, mesh.data.index
        self.writes = mesh.rank == 0
        self.mesh = mesh
        self.plan = parallel.plan(mesh, models.spec(config))
        self._config = config
        self._schedule = schedule
        self._with_grad = lru_cache(1)(lambda loss: parallel.value_and_grad(loss, self.plan, True, schedule))

    def include_encoders(self, config: models.Config) -> None:
        self._config = self._config.with_encoders(config.encoders)
        self.plan.include(models.spec(self._config))

    def check_placement(self, spec: Tree) -> None:
        self.plan.include(spec)

    def read(self, reader: LeafReader, path: str) -> Tensor:
        return read_shard(reader, path, self.plan)

    def place(self, whole: Tree) -> Tree:
        self.plan.include(models.lora.spec_of(self._config, whole))
        return parallel.shard(self.plan, whole)

    def value_and_grad(
        self, loss: LossFunction, trainable: Tree, frozen: Tree, batches: Sequence[Any], run: F.Run
    ) -> tuple[Loss, Tree]:
        return self._with_grad(loss)(trainable, batches, frozen=frozen, run=run)

    def value(self, loss: LossFunction, params: Tree, batches: Sequence[Any], run: F.Run) -> Loss:
        return self.mesh.sum(super().value(parallel.apply(loss, self.plan, self._schedule), params, batches, run))

    def norm(self, grads: Tree) -> Tensor:
        return self.plan.norm(grads)

    def agree(self, number: int) -> int:
        return self.mesh.largest(number)

    def host_barrier(self) -> None:
        self.mesh.host_barrier()

    def on_writer(self, action: Callable[[], T]) -> T:
        return self.mesh.on_first(action)


def schedule_of(settings: Settings) -> parallel.Schedule:
    if settings.interleave and settings.accumulate in (None, 1):
        raise F.InputError("--interleave runs micro-batches in pairs. Add --accumulate 2, or any larger number.")
    if not settings.prefetch and not words(settings.release):
        raise F.InputError("--no-prefetch concerns what --release names. Add --release head, or leave it out.")
    return parallel.Schedule(
        keep=words(settings.keep_gathered),
        release=words(settings.release),
        prefetch=settings.prefetch,
        lean=settings.sync == "micro-step",
        interleave=settings.interleave,
        reduce_dtype=torch.float32 if settings.reduce_in_float32 else None,
    )


def config_with_heads(config: models.Config, settings: Settings) -> models.Config:
    return config.with_mtp_heads(max(len(config.mtp_blocks), settings.mtp_heads or 0))


def check_mesh(config: models.Config, settings: Settings) -> None:
    """Refuse a mesh that cannot cut the model, or sharding options that do not suit it."""
    spec = models.spec(config_with_heads(config, settings))
    check(Layout.parse(settings.mesh, launch.rank_count(settings.nproc)), spec)
    schedule_of(settings).check(F.tree.paths(spec))


@contextmanager
def open_worker(settings: Settings, config: models.Config | None = None) -> Iterator[Worker]:
    """Make this rank's device current, and bind it to the cores nearby. `config` defaults to `settings.model`'s."""
    with launch.ranks(settings.nproc, settings.mesh, settings.device, str(settings.affinity)) as rank:
        if rank.mesh is None:
            if given := settings.given(*SHARDING):
                log.warning("%s has no effect on one rank.", given[0])
            yield Worker(rank.device)
        else:
            config = config or open_model(settings, weights=False).config
            check_mesh(config, settings)
            yield MeshWorker(rank.mesh, config_with_heads(config, settings), schedule_of(settings))
