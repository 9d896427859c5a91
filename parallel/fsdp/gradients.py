"""Whole gradients become shards of their sum over every rank that holds a copy of the leaf."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...functional.core.numerics import widen
from ..comm.collectives import Pending
from ..comm.layout import Span
from ..comm.mesh import Mesh
from ..sharding.gathering import Sharded, padded

SLOT = 16  # elements; each gradient starts at a multiple, so that optimizer kernels load it in wide words


@dataclass(eq=False)
class _Bucket:
    """Leaves that are reduced together: scattered over `shards`, then summed over `replicas`."""

    shards: Span | None
    replicas: Span
    dtype: torch.dtype
    leaves: list[Sharded]
    total: Tensor | None = None  # this rank's flat part of all that has been scattered so far
    result: Pending | None = None

    def __post_init__(self) -> None:
        self.sizes = [leaf.place.padded_rows * math.prod(leaf.place.shape[1:]) for leaf in self.leaves]
        self.slots = [math.ceil(size / SLOT) * SLOT for size in self.sizes]


class GradientReducer:
    """The gradients of one step. Small leaves belong to no unit here: they are summed together by `finish`."""

    def __init__(self, mesh: Mesh, leaves: Iterable[Sharded], dtype: torch.dtype | None) -> None:
        self._mesh = mesh
        self._leaves = list(leaves)
        self._whole: dict[str, Tensor] = {}
        self._summed: set[str] = set()
        self._scattering: list[tuple[_Bucket, Pending, bool]] = []
        alike = defaultdict(list)
        for leaf in self._leaves:
            place = leaf.place
            if place.shards or place.replicas.size > 1:
                wide = torch.promote_types(leaf.shard.dtype, torch.float32)
                unit, travels_as = (None, wide) if place.is_small else (leaf.unit, dtype or leaf.shard.dtype)
                alike[unit, place.shards, place.replicas, travels_as].append(leaf)
        self._buckets: dict[str | None, list[_Bucket]] = defaultdict(list)
        for (unit, shards, replicas, travels_as), members in alike.items():
            self._buckets[unit].append(_Bucket(shards, replicas, travels_as, members))

    def add(self, path: str, grad: Tensor) -> None:
        """Add to the gradient of a leaf's local part. Sums are kept in at least float32."""
        if path in self._summed:
            self._whole[path].add_(grad)
        elif path in self._whole:
            self._whole[path] = widen(self._whole[path]) + grad
            self._summed.add(path)
        else:
            self._whole[path] = grad

    def _pack(self, bucket: _Bucket) -> Tensor:
        ranks = bucket.shards.size if bucket.shards else 1
        rows = []
        for leaf, size, slot in zip(bucket.leaves, bucket.sizes, bucket.slots, strict=True):
            grad = self._whole.pop(leaf.path, None)
            self._summed.discard(leaf.path)
            flat = leaf.shard.new_zeros(ranks * size) if grad is None else grad.reshape(-1)
            rows.append(padded(padded(flat.to(bucket.dtype), ranks * size).view(ranks, size), slot))
        # Scattering only reads its input. Summing overwrites it, and autograd may have shared a gradient.
        return rows[0] if len(rows) == 1 and bucket.shards else torch.cat(rows, 1)

    def reduce(self, unit: str | None, last: bool) -> None:
        """Start to reduce what `unit` has gathered. Replicas are summed only the `last` time."""
        self._finish_scatters()  # so that one unit's whole gradient is in flight at most
        for bucket in self._buckets[unit]:
            if bucket.shards:
                group = self._mesh.group(bucket.shards, background=True)
                self._scattering.append((bucket, group.reduce_scatter(self._pack(bucket)), last))
            elif last:
                self._sum_replicas(bucket, self._pack(bucket)[0])

    def _finish_scatters(self) -> None:
        while self._scattering:
            bucket, arrival, last = self._scattering.pop(0)
            bucket.total = arrival() if bucket.total is None else widen(bucket.total).add_(arrival())
            if last:
                self._sum_replicas(bucket, bucket.total)

    def _sum_replicas(self, bucket: _Bucket, flat: Tensor) -> None:
        bucket.result = self._mesh.group(bucket.replicas, background=True).all_reduce(flat)

    def finish(self, used: Iterable[str]) -> dict[str, Tensor]:
        """Every leaf's shard of the step's gradient. Units that were never `used` get zeros, and send nothing."""
        self._finish_scatters()
        for unit in [*used, None]:
            if any(bucket.result is None for bucket in self._buckets[unit]):
                self.reduce(unit, last=True)
        self._finish_scatters()
        grads = {path: grad.contiguous() for path, grad in self._whole.items()}
        for bucket in (bucket for buckets in self._buckets.values() for bucket in buckets if bucket.result):
            assert bucket.result is not None
            for leaf, slot in zip(bucket.leaves, bucket.result().split(bucket.slots), strict=True):
                grads[leaf.path] = slot[: leaf.shard.numel()].view(leaf.shard.shape)
        grads |= {leaf.path: torch.zeros_like(leaf.shard) for leaf in self._leaves if leaf.path not in grads}
        if self._mesh.tensor.size > 1:
            self._sum_tensor_copies(grads)
        return grads

    def _sum_tensor_copies(self, grads: dict[str, Tensor]) -> None:
        by_count = defaultdict(list)
        for leaf in self._leaves:
            for rows, count in leaf.place.tensor_copies:
                if count > 1:
                    by_count[count].append(grads[leaf.path][rows])
        for count, views in sorted(by_count.items()):
            flat = torch.cat([widen(view).flatten() for view in views])
            total = self._mesh.group(Span(count, 1), background=True).all_reduce(flat)()
            for view, summed in zip(views, total.split([view.numel() for view in views]), strict=True):
                view.copy_(summed.view(view.shape))
