"""What a model's exchange points do on a mesh, and the hooks that make its projections parallel."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...functional import Context, InputError, Part, tree
from ...functional.core.context import require_unpadded
from ...functional.core.native import on_ascend
from ...functional.core.run import Exchange
from ...functional.core.tree import Tree
from ...functional.ops.linear import Around, Params
from ...functional.ops.lora import LowRank
from ...functional.ops.weight_formats import weight_entries
from ..comm.collectives import all_gather, all_reduce, all_to_all, reorder, uneven_all_to_all
from ..comm.mesh import Mesh
from ..sharding.gathering import Sharded
from ..sharding.placement import SPLIT_AXES, Placement, copies, share, share_ranges
from .pending_exchanges import EXPERT_COLUMNS, EXPERTS, Joins


@dataclass(frozen=True, eq=False)
class MeshExchange(Exchange):
    """Tokens are split over `sp` only once `at` has named their context. Until then each rank computes them all."""

    mesh: Mesh
    fetcher: Callable[["MeshExchange", Tree], Tree]
    meanwhile: Callable[[], None] = lambda: None
    joins: Joins = field(default_factory=Joins)
    splits_tokens: bool = True
    context: Context | None = None

    def at(self, context: Context) -> "MeshExchange":
        require_unpadded(context, "a mesh")
        return (
            dataclasses.replace(self, context=context) if self.splits_tokens and self.mesh.sequence.size > 1 else self
        )

    def unsplit(self) -> "MeshExchange":
        return dataclasses.replace(self, splits_tokens=False, context=None) if self.context else self

    @property
    def waits_for_device(self) -> bool:
        return self.mesh.experts.size > 1 or (self.mesh.tensor.size > 1 and self.mesh.tensor.on_host)

    def fetch(self, params: Tree) -> Tree:
        return self.fetcher(self, params)

    def heads(self, count: int) -> int:
        return max(1, count // (self.mesh.batch if self.context else self.mesh.tensor).size)

    @cached_property
    def _own(self) -> range:
        """This rank's run of the batch's flattened tokens. The last rank's may reach past their end."""
        assert self.context is not None
        size = math.ceil(self.context.rows * self.context.length / self.mesh.sequence.size)
        return range(self.mesh.sequence.index * size, (self.mesh.sequence.index + 1) * size)

    def _by_rank(self, x: Tensor) -> Tensor:
        """[B, T, ...] -> [sp, own tokens, ...]."""
        flat, ranks = x.flatten(0, 1), self.mesh.sequence.size
        if missing := ranks * len(self._own) - len(flat):
            flat = torch.cat([flat, flat.new_zeros(missing, *flat.shape[1:])])
        return flat.unflatten(0, (ranks, -1))

    def _as_batch(self, x: Tensor) -> Tensor:
        """The inverse of `_by_rank`."""
        assert self.context is not None
        flat, shape = x.flatten(0, 1), (self.context.rows, self.context.length)
        return (flat if len(flat) == math.prod(shape) else flat[: math.prod(shape)]).unflatten(0, shape)

    def own_tokens(self, x: Tensor) -> Tensor:
        return self._by_rank(x)[self.mesh.sequence.index][None] if self.context else x

    def all_tokens(self, x: Tensor, context: Context) -> Tensor:
        return self._as_batch(all_gather(self.mesh.sequence, x.squeeze(0))) if self.context else x

    @cached_property
    def _real(self) -> Tensor:
        assert self.context is not None
        spans = self.context.spans
        first, last = (
            sum(min(end, edge) - start for start, end in spans if start < edge)
            for edge in (self._own.start, self._own.stop)
        )
        return self.context.real[first:last] - self._own.start

    def real_tokens(self, context: Context) -> Tensor:
        return self._real if self.context else context.real

    def first_token(self, context: Context) -> int:
        return context.first_token + (self._own.start if self.context else 0)

    def own_rows(self, index: Tensor) -> Tensor:
        return index.tensor_split(self.mesh.batch.size)[self.mesh.batch.index]

    def sum_rows(self, x: Tensor) -> Tensor:
        return all_reduce(self.mesh.batch, x)

    def sum_tokens(self, x: Tensor) -> Tensor:
        return all_reduce(self.mesh.sequence, x) if self.context else x

    def sum_features(self, x: Tensor) -> Tensor:
        self.joins.note(EXPERT_COLUMNS)
        return all_reduce(self.mesh.tensor, x)

    def sum_batches(self, x: Tensor) -> Tensor:
        return all_reduce(self.mesh.data, x)

    def experts(self, compute: Callable[..., Tensor], rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        group = self.mesh.experts
        if group.size == 1:
            return compute(rows, weights, counts)
        self.joins.note(EXPERTS)
        sent = counts.view(group.size, -1)
        arriving = group.all_to_all(sent)()  # [ranks, own experts]
        send, receive = torch.stack([sent.sum(1), arriving.sum(1)]).tolist()  # the layer's one wait for the device
        rows, weights = uneven_all_to_all(group, send, receive, self.meanwhile, rows, weights)
        by_expert, by_rank = _transposition(arriving, len(rows)), _transposition(arriving.T, len(rows))
        rows = compute(reorder(rows, by_expert, by_rank), reorder(weights, by_expert, by_rank), arriving.sum(0))
        return uneven_all_to_all(group, receive, send, self.meanwhile, reorder(rows, by_rank, by_expert))[0]

    def equip(self, node: Tree, value: Callable[[Sharded], Tensor]) -> Tree:
        """`node` with each `Sharded` leaf replaced by its `value`, and with hooks in the projections that are split."""
        if isinstance(node, Sharded):
            return self._own_heads(node.place, self._local(node, value))
        weight = node.get("weight") if isinstance(node, dict) else None
        if (
            isinstance(weight, Sharded)
            and self.mesh.batch.size > 1
            and len(weight.place.shape) > 1
            and weight.place.parts
        ):
            return self._projection(node, weight, value)
        return tree.map_children(partial(self.equip, value=value), node)

    def _local(self, leaf: Sharded, value: Callable[[Sharded], Tensor]) -> Tensor:
        if leaf.place.is_expert and self.mesh.experts.size > 1:
            self.joins.expect(EXPERTS, leaf.path)
        if leaf.place.is_expert and self.mesh.tensor.size > 1 and leaf.place.parts:
            self.joins.expect(EXPERT_COLUMNS, leaf.path)
        return value(leaf)

    def _own_heads(self, place: Placement, x: Tensor) -> Tensor:
        if not self.context or "heads" not in place.param.axes:
            return x
        group, dim = self.mesh.sequence, place.param.axes.index("heads")
        runs = share_ranges(place.local_parts, group.size, group.index)
        return torch.cat([x.narrow(dim, run.start, len(run)) for run in runs], dim)

    def _projection(self, node: Params, weight: Sharded, value: Callable[[Sharded], Tensor]) -> Params:
        def factors(leaf: Any) -> Any:
            return self._local(leaf, value) if isinstance(leaf, Sharded) else leaf

        # Under sp the product has all local heads. Anything else here, such as a bias, comes after the exchange.
        place = weight.place
        in_product = {*weight_entries(node), "lora"}
        params = {
            key: tree.map(factors, child) if key in in_product else self.equip(child, value)
            for key, child in node.items()
        }
        for pair in params.get("lora", {}).values():
            pair["spec"] = _local_low_rank(pair["spec"], place)
        if place.is_expert:  # their partial sums are added once the picks are combined, by `sum_features`
            return params
        outputs, inputs = place.param.axes[-2:]
        hooks: dict[str, Any] = {}
        if self.context and outputs == "heads":
            hooks["after"] = partial(self._to_heads, place.local_parts)
        if self.context and inputs == "heads":
            hooks["before"] = self._to_tokens
        if self.mesh.tensor.size > 1 and inputs in SPLIT_AXES:
            hooks["after"] = partial(all_reduce, self.mesh.tensor)
        if not hooks:
            return params
        self.joins.expect(weight.path, weight.path)
        noting = {when: partial(self._noting, weight.path, hook) for when, hook in hooks.items()}
        return {**params, "exchange": Around(before=noting.get("before"), after=noting.get("after"))}

    def _noting(self, path: str, hook: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        self.joins.note(path)
        return hook(x)

    def _to_heads(self, parts: tuple[Part, ...], x: Tensor) -> Tensor:
        """Own tokens and all heads, [1, n, features], to all tokens and own heads, [B, T, features / sp]."""
        group, shares = self.mesh.sequence, []
        for part, run in zip(parts, x.squeeze(0).split([part.size for part in parts], -1), strict=True):
            by_rank = run.unflatten(-1, (-1, share(part, group.size).size)).transpose(0, 1)
            repeats = copies(part, group.size)
            shares.append(by_rank if repeats == 1 else by_rank[:, None].expand(-1, repeats, -1, -1).flatten(0, 1))
        return self._as_batch(all_to_all(group, torch.cat(shares, -1)))

    def _to_tokens(self, x: Tensor) -> Tensor:
        """The way back: [B, T, features / sp] -> [1, n, features]."""
        return all_to_all(self.mesh.sequence, self._by_rank(x)).transpose(0, 1).flatten(1)[None]


def _transposition(counts: Tensor, total: int) -> Tensor:
    """The order that takes runs of `counts[i, j]` rows, laid out by i and then j, to their layout by j and then i."""
    starts = (counts.flatten().cumsum(0).view(counts.shape) - counts).T.flatten()
    sizes = counts.T.flatten()
    ends, rows = sizes.cumsum(0), torch.arange(total, device=counts.device)
    shifts = starts - (ends - sizes)
    if on_ascend(counts):  # where `repeat_interleave` is listed only for fewer than 2 ** 22 results
        return rows + shifts.index_select(0, torch.searchsorted(ends, rows, right=True))
    return rows + shifts.repeat_interleave(sizes, output_size=total)


def _local_low_rank(spec: LowRank, weight: Placement) -> LowRank:
    """An adapter's place in this rank's part of `weight`."""
    if weight.split_dim == len(weight.shape) - 1:
        return dataclasses.replace(spec, first_column=weight.local_ranges[-1][0].start)
    whole, local = (
        accumulate((part.size for part in parts), initial=0) for parts in (weight.parts, weight.local_parts)
    )
    starts = dict(zip(whole, local, strict=True))
    if spec.start not in starts or spec.outputs not in (None, weight.param.shape[-2]):
        raise InputError(f"an adapter was made for another model: it does not fit a weight of {weight.param.shape}")
    return dataclasses.replace(spec, start=starts[spec.start], outputs=weight.local_shape[-2])
