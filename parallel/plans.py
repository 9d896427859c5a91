"""A plan says where every leaf lives, and moves trees between their whole and their sharded form."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..functional import InputError, Param, Run, global_norm, tree
from ..functional.core.tree import Tree
from ..functional.ops.linear import Params
from ..functional.optim.shards import MatrixMap, ShardOrigin, mark
from .comm.collectives import Group
from .comm.layout import Span
from .comm.mesh import Mesh
from .sharding.gathering import Gathered, Sharded, unit_of
from .sharding.placement import (
    Index,
    Placement,
    check,
    copies,
    followed_weight,
    place_all,
    place_beside,
    without_side_leaves,
)
from .sharding.replicas import check_copies
from .tensor.exchange import MeshExchange
from .tensor.vocabulary import split_table, whole_table


class Plan:
    """Made by `parallel.plan`. `placements` maps each leaf's path to this rank's `Placement`.

    Supported are `mesh`, `placements`, `include`, `init`, `norm`, `whole` and `local`. The rest serves `runtime`.
    """

    mesh: Mesh
    placements: dict[str, Placement]

    def __init__(self, mesh: Mesh, spec: Tree) -> None:
        self.mesh = mesh
        self.placements = {}
        # What the transforms remember between calls. Neither changes a result.
        self.gradient_calls = itertools.count(1)  # decides when replicas are compared
        self.routes: dict[str, list[Any]] = defaultdict(list)  # the layers that each last visited, for prefetching
        self.include(spec)

    def include(self, spec: Tree) -> None:
        """Place more leaves, such as an adapter's. All ranks must do so together. `init` and loading do it for you."""
        layout = self.mesh.layout
        known = {path: place.param for path, place in self.placements.items()}
        new = {}
        for path, param in tree.paths(spec).items():
            if not isinstance(param, Param):
                raise InputError(
                    f"a plan places F.Param leaves, not a {type(param).__name__}. Use models.spec(config)."
                )
            if path in known and known[path].shape != param.shape:
                raise InputError(f"{path!r} is {param.shape} here, but {known[path].shape} in the plan. Make another.")
            if path not in known:
                new[path] = param
        if not new:
            return
        known |= new
        every = without_side_leaves(known)
        check(layout, known)
        places = place_all(every, layout, self.mesh.rank)
        for path in (path for path in new if path in every):
            place = self.placements[path] = places[path]
            repeats = [Span(copies(part, layout.tp), 1) for part in place.parts]
            # Groups are made here, because later not every rank will need every one.
            for span in filter(None, [place.shards, place.replicas, layout.tensor, *repeats]):
                self.mesh.group(span, background=True)

    def _find(self, path: str) -> Placement | None:
        if path not in self.placements and (weight := self.placements.get(followed_weight(path))):
            self.placements[path] = place_beside(path, weight)
        return self.placements.get(path)

    def placement(self, path: str, shape: Sequence[int] | None = None, whole: bool = False) -> Placement | None:
        """Where the leaf at `path` lives. `None` means that every rank holds all of it.

        Optimizer state lives with the parameter whose path it ends in, as `mu.embed.weight` does. Given the `shape` of
        this rank's tensor, or of the `whole` one, the parameter's path may lie anywhere, as in `embed.weight.mu`; and
        state of another shape than its parameter's, such as a factored moment, is not sharded.
        """
        if shape is None:
            return self._find(path) or next((place for _, at_end, place in self._parameters_in(path) if at_end), None)
        found = next(self._parameters_in(path), None)
        if found is None or not len(shape):
            return None
        run, at_end, place = found
        wanted, other_form = (place.param.shape, place.shape) if whole else (place.shape, place.param.shape)
        # A parameter itself must fit. So must state that is whole where a shard belongs, or the reverse.
        if run == path or (at_end and tuple(shape) == other_form):
            _check_shape(path, shape, place, whole)
        return place if tuple(shape) == wanted else None

    def _parameters_in(self, path: str) -> Iterator[tuple[str, bool, Placement]]:
        """Each run of the path's words that names a parameter, and whether it ends the path. The longest come first."""
        words = path.split(".")
        for length in range(len(words), 0, -1):
            for first in range(len(words) - length, -1, -1):
                if place := self._find(run := ".".join(words[first : first + length])):
                    yield run, first + length == len(words), place

    def marked(self, path: str, shard: Tensor, place: Placement) -> Tensor:
        """`shard`, which optimizers now know for a part of the leaf at `path`, unless it is all of it."""
        if place.shape != place.param.shape:
            mark(shard, ShardOrigin(self, path))
        return shard

    def init(self, spec: Tree, seed: int = 0, dtype: torch.dtype = torch.float32) -> Tree:
        """This rank's shards of `F.init(spec, seed, dtype)`. Only their rows are drawn."""
        self.include(spec)

        def leaf(path: str, param: Param) -> Tensor:
            def draw(index: Index) -> Tensor:
                return param.draw(seed, path, index[0].start, index[0].stop, dtype)[(slice(None), *index[1:])]

            place = self._known(path, param.shape, whole=True)
            return self.marked(path, place.take(draw, param.dtype or dtype, self.mesh.device), place)

        return tree.map_with_path(leaf, spec)

    def _known(self, path: str, shape: tuple[int, ...], whole: bool) -> Placement:
        if (place := self._find(path)) is None:
            raise InputError(f"the plan has no leaf {path!r}. Give its F.Param to parallel.plan or to plan.include.")
        _check_shape(path, shape, place, whole)
        return place

    def whole_shape(self, path: str, shard: Tensor) -> tuple[int, ...]:
        """The shape of the leaf that `shard` is this rank's part of."""
        place = self.placement(path, shard.shape)
        return tuple(place.param.shape if place else shard.shape)

    def whole(self, path: str, shard: Tensor) -> Tensor:
        """One whole leaf from its shards, on every rank. All ranks must ask for the same leaves in the same order."""
        if (place := self.placement(path, shard.shape)) is None:
            return shard
        x = Gathered(self.mesh, [Sharded(path, path, shard, place, False)]).wait()[path]
        if place.is_expert and self.mesh.experts.size > 1:
            x = _stacked(self.mesh.experts, x).flatten(0, 1)
        return self._joined_over_tp(place, x)

    def _joined_over_tp(self, place: Placement, x: Tensor) -> Tensor:
        if place.split_dim is None or self.mesh.tensor.size == 1:
            return x
        runs = _stacked(self.mesh.tensor, x).split([part.size for part in place.local_parts], place.split_dim + 1)
        steps = [copies(part, self.mesh.tensor.size) for part in place.parts]
        pieces = [piece for run, step in zip(runs, steps, strict=True) for piece in run[::step]]
        return torch.cat(pieces, place.split_dim)

    def shard_of(self, path: str, whole: Tensor) -> Tensor:
        """The inverse of `whole`, on the mesh's device."""
        if (place := self.placement(path, whole.shape, whole=True)) is None:
            return whole.to(self.mesh.device)
        return place.take(whole.__getitem__, whole.dtype, self.mesh.device)

    def map_matrices(
        self, f: MatrixMap, leaves: Iterable[tuple[str, ShardOrigin | None, Tensor]]
    ) -> Iterator[tuple[str, Tensor]]:
        """This rank's part of `f(name, whole matrices)` for each `(name, shard, x)`. `f` keeps shapes and dtypes.

        A rank works on its own experts. The other leaves are taken in rounds, of which each rank computes one.
        """
        waiting = []
        for name, shard, x in leaves:
            place = shard and shard.plan.placement(shard.path)
            if place and place.is_expert and x.ndim > 2:
                yield name, self._map_experts(f, name, place, x) if x.numel() else x
            else:
                waiting.append((name, shard, x))
            if len(waiting) == self.mesh.world.size:
                yield from self._map_round(f, waiting)
                waiting = []
        yield from self._map_round(f, waiting)

    def _map_experts(self, f: MatrixMap, name: str, place: Placement, x: Tensor) -> Tensor:
        result = f(name, self._joined_over_tp(place, x))
        if (dim := place.split_dim) is None or self.mesh.tensor.size == 1:
            return result
        return torch.cat([result.narrow(dim, run.start, len(run)) for run in place.ranges[dim]], dim)

    def _map_round(
        self, f: MatrixMap, leaves: list[tuple[str, ShardOrigin | None, Tensor]]
    ) -> Iterator[tuple[str, Tensor]]:
        rank, kept = self.mesh.rank, None
        for owner, (_, shard, x) in enumerate(leaves):
            whole = shard.plan.whole(shard.path, x) if shard else x
            if owner == rank:
                kept = whole
        if kept is not None:
            kept = f(leaves[rank][0], kept).contiguous()
        for owner, (name, shard, x) in enumerate(leaves):
            shape = shard.plan.whole_shape(shard.path, x) if shard else x.shape
            whole = kept if kept is not None and owner == rank else x.new_empty(shape)
            self.mesh.world.broadcast(whole.view(torch.uint8), owner)()
            yield name, shard.plan.shard_of(shard.path, whole) if shard else whole

    def check_copies(self, values: Tree) -> None:
        """Raise on every rank if ranks that should hold the same part of a sharded tree do not. It waits for them."""
        tensors = {path: leaf for path, leaf in tree.paths(values).items() if isinstance(leaf, Tensor)}
        check_copies(self.mesh, tensors, lambda path, leaf: self.placement(path, leaf.shape))

    def with_whole_leaves(self, shards: Tree, action: Callable[[Callable[[str], Tensor]], None]) -> None:
        """Run `action(whole)` on rank 0 alone. The other ranks serve each of its calls of `whole(path)`."""
        leaves = tree.paths(shards)

        def lead() -> None:
            try:
                action(lambda path: self.whole(self.mesh.broadcast(path), leaves[path]))
            except InputError:
                self.mesh.broadcast(None)
                raise
            self.mesh.broadcast(None)

        while self.mesh.rank and (path := self.mesh.broadcast("")) is not None:
            self.whole(path, leaves[path])
        self.mesh.on_first(lead)

    def norm(self, grads: Tree) -> Tensor:
        """The L2 norm of a sharded tree as if it were whole: values that several ranks hold count once."""
        return self._norm((self._known(path, x.shape, whole=False), x) for path, x in tree.paths(grads).items())

    def joint_norm(self, leaves: Iterable[tuple[ShardOrigin | None, Tensor]]) -> Tensor:
        """`norm` for tensors that are shards, or else the same on every rank."""
        return self._norm((shard and shard.plan.placement(shard.path), x) for shard, x in leaves)

    def _norm(self, leaves: Iterable[tuple[Placement | None, Tensor]]) -> Tensor:
        by_copies = defaultdict(list)
        for place, x in leaves:
            if place is None:
                by_copies[self.mesh.world.size].append(x)
                continue
            for rows, count in place.tensor_copies:
                by_copies[count * place.replicas.size].append(x if rows == slice(None) else x[rows])
        squares = [global_norm(views).square() / count for count, views in by_copies.items()]
        return self.mesh.world.all_reduce(sum(squares, torch.zeros((), device=self.mesh.device)))().sqrt()

    def on_any_rank(self, flag: Tensor) -> Tensor:
        return self.mesh.world.all_reduce(flag.to(self.mesh.device, torch.float32))() > 0

    def placeholders(self, params: Tree, trainable: bool) -> Tree:
        def leaf(path: str, shard: Tensor) -> Sharded:
            if trainable and not (shard.is_floating_point() and shard.itemsize > 1):
                raise InputError(f"cannot differentiate {path!r}, which is {shard.dtype}. Pass it in `frozen`.")
            place = self._known(path, shard.shape, whole=False)
            if trainable:
                self.marked(path, shard, place)
            return Sharded(path, unit_of(path, place.param), shard, place, trainable)

        return tree.map_with_path(leaf, params)

    def local(self, params: Tree, run: Run = Run()) -> tuple[Tree, Run]:
        """Gather once what this rank computes with, for inference: parameters and a `run` for any model function.

        Heads, MLPs and the vocabulary stay split over `tp`, and experts over `ep`. Tokens are not split. All ranks of
        those two axes must then make the same calls.
        """
        exchange = MeshExchange(self.mesh, whole_table, splits_tokens=False)
        sharded = self.placeholders(params, trainable=False)
        by_vocabulary = {}
        for key, node in sharded.items():
            if isinstance(node, dict) and list(node) == ["weight"] and self._splits_vocabulary(node["weight"].place):
                by_vocabulary[key] = self._split_table(node["weight"])
        rest = {key: node for key, node in sharded.items() if key not in by_vocabulary}
        ready = exchange.equip(rest, lambda leaf: Gathered(self.mesh, [leaf]).wait()[leaf.path]) | by_vocabulary
        return {key: ready[key] for key in sharded}, dataclasses.replace(run, exchange=exchange)

    def _splits_vocabulary(self, place: Placement) -> bool:
        return place.is_table and self.mesh.tensor.size > 1 and place.param.shape[0] % self.mesh.tensor.size == 0

    def _split_table(self, leaf: Sharded) -> Params:
        group = self.mesh.tensor
        rows = leaf.shard
        if leaf.place.shards != self.mesh.layout.tensor:
            rows = self.whole(leaf.path, rows).chunk(group.size)[group.index].clone()
        return split_table(group, rows)


def _stacked(group: Group, x: Tensor) -> Tensor:
    """Every rank's `x`. It travels as bytes, since not every back end knows FP8."""
    return group.all_gather(x.contiguous().view(torch.uint8))().view(x.dtype)


def _check_shape(path: str, shape: Sequence[int], place: Placement, whole: bool) -> None:
    wanted = place.param.shape if whole else place.shape
    if tuple(shape) != wanted:
        cure = "Was it sharded already?" if whole else "Shard it with parallel.shard, or load or init it with plan=."
        kind = "whole leaf" if whole else "rank's shard"
        raise InputError(f"{path!r} has the shape {tuple(shape)}, but in the plan this {kind} is {wanted}. {cure}")


def plan(mesh: Mesh, spec: Tree) -> Plan:
    """Place a tree of `F.Param` on `mesh`. A mesh that cannot cut it is refused, with the sizes that can."""
    return Plan(mesh, spec)


def shard(plan: Plan, values: Tree) -> Tree:
    """This rank's shards of a whole tree, such as parameters or an optimizer's state, on the mesh's device."""

    def leaf(path: str, value: Tensor) -> Tensor:
        if not isinstance(value, Tensor):
            return value
        part = plan.shard_of(path, value)
        place = plan.placement(path)
        return plan.marked(path, part, place) if place and part.shape == place.shape else part

    return tree.map_with_path(leaf, values)


def gather(plan: Plan, values: Tree) -> Tree:
    """The inverse of `shard`: the whole tree on every rank. `plan.whole` does one leaf at a time.

    Copies of a tensor that differ between ranks are refused, since the result would differ between them too.
    """
    plan.check_copies(values)
    return tree.map_with_path(lambda path, x: plan.whole(path, x) if isinstance(x, Tensor) else x, values)
