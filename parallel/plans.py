"""A plan says where every leaf lives, and moves trees between their whole and their sharded form."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from ..functional import InputError, Param, Run, global_norm, tree
from ..functional.core.tree import Tree
from ..functional.ops.linear import Params
from .comm.collectives import Group
from .comm.layout import Span
from .comm.mesh import Mesh
from .sharding.gathering import Gathered, Sharded, unit_of
from .sharding.placement import Index, Placement, check, copies, followed_weight, place_all, place_beside
from .tensor.exchange import MeshExchange
from .tensor.vocabulary import split_table, whole_table


class Plan:
    """Made by `parallel.plan`. `placements` maps each leaf's path to this rank's `Placement`.

    Supported are `mesh`, `placements`, `include`, `init`, `norm`, `whole` and `local`. The rest serves `runtime`.
    """

    mesh: Mesh
    placements: dict[str, Placement]

    def __init__(self, mesh: Mesh, spec: Tree) -> None:
        self.mesh, self.placements = mesh, {}
        self.include(spec)

    def include(self, spec: Tree) -> None:
        """Place more leaves, such as an adapter's. All ranks must do so together. `init` and loading do it for you."""
        layout, known = self.mesh.layout, {path: place.param for path, place in self.placements.items()}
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
        every = {path: param for path, param in known.items() if followed_weight(path) not in known}
        check(layout, every)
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

    def placement(self, path: str) -> Placement | None:
        """Where the leaf at `path` lives. A path that only ends in a parameter's, as an optimizer's moments do, lives
        with that parameter. `None` means that every rank holds all of it."""
        words = path.split(".")
        return next(filter(None, (self._find(".".join(words[first:])) for first in range(len(words)))), None)

    def init(self, spec: Tree, seed: int = 0, dtype: torch.dtype = torch.float32) -> Tree:
        """This rank's shards of `F.init(spec, seed, dtype)`. Only their rows are drawn."""
        self.include(spec)

        def leaf(path: str, param: Param) -> Tensor:
            def draw(index: Index) -> Tensor:
                return param.draw(seed, path, index[0].start, index[0].stop, dtype)[(slice(None), *index[1:])]

            return self._known(path, param.shape, whole=True).take(draw, param.dtype or dtype, self.mesh.device)

        return tree.map_with_path(leaf, spec)

    def _known(self, path: str, shape: tuple[int, ...], whole: bool) -> Placement:
        if (place := self._find(path)) is None:
            raise InputError(f"the plan has no leaf {path!r}. Give its F.Param to parallel.plan or to plan.include.")
        _check_shape(path, shape, place, whole)
        return place

    def whole_shape(self, path: str, shard: Tensor) -> tuple[int, ...]:
        """The shape of the leaf that `shard` is this rank's part of."""
        if (place := self.placement(path)) is None or not shard.ndim:
            return tuple(shard.shape)
        _check_shape(path, shard.shape, place, whole=False)
        return place.param.shape

    def whole(self, path: str, shard: Tensor) -> Tensor:
        """One whole leaf from its shards, on every rank. All ranks must ask for the same leaves in the same order."""
        if not self.whole_shape(path, shard) or (place := self.placement(path)) is None:
            return shard
        x = Gathered(self.mesh, [Sharded(path, path, shard, place, False)]).wait()[path]
        if place.is_expert and self.mesh.experts.size > 1:
            x = _stacked(self.mesh.experts, x).flatten(0, 1)
        if place.split_dim is None or self.mesh.tensor.size == 1:
            return x
        runs = _stacked(self.mesh.tensor, x).split([part.size for part in place.local_parts], place.split_dim + 1)
        steps = [copies(part, self.mesh.tensor.size) for part in place.parts]
        return torch.cat([own for run, step in zip(runs, steps, strict=True) for own in run[::step]], place.split_dim)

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
        by_copies = defaultdict(list)
        for path, grad in tree.paths(grads).items():
            place = self._known(path, grad.shape, whole=False)
            for rows, count in place.tensor_copies:
                by_copies[count * place.replicas.size].append(grad if rows == slice(None) else grad[rows])
        squares = [global_norm(views).square() / count for count, views in by_copies.items()]
        return self.mesh.world.all_reduce(sum(squares, torch.zeros((), device=self.mesh.device)))().sqrt()

    def placeholders(self, params: Tree, trainable: bool) -> Tree:
        def leaf(path: str, shard: Tensor) -> Sharded:
            if trainable and not (shard.is_floating_point() and shard.itemsize > 1):
                raise InputError(f"cannot differentiate {path!r}, which is {shard.dtype}. Pass it in `frozen`.")
            return Sharded(path, unit_of(path), shard, self._known(path, shard.shape, whole=False), trainable)

        return tree.map_with_path(leaf, params)

    def local(self, params: Tree, run: Run = Run()) -> tuple[Tree, Run]:
        """Gather once what this rank computes with, for inference: parameters and a `run` for any model function.

        Heads, MLPs and the vocabulary stay split over `tp`, and experts over `ep`. Tokens are not split. All ranks of
        those two axes must then make the same calls.
        """
        exchange = MeshExchange(self.mesh, whole_table, splits_tokens=False)
        marked, tables = self.placeholders(params, trainable=False), {}
        for key, node in marked.items():
            if isinstance(node, dict) and list(node) == ["weight"] and self._splits_vocabulary(node["weight"].place):
                tables[key] = self._split_table(node["weight"])
        rest = {key: node for key, node in marked.items() if key not in tables}
        ready = exchange.equip(rest, lambda leaf: Gathered(self.mesh, [leaf]).wait()[leaf.path]) | tables
        return {key: ready[key] for key in marked}, dataclasses.replace(run, exchange=exchange)

    def _splits_vocabulary(self, place: Placement) -> bool:
        return place.is_table and self.mesh.tensor.size > 1 and place.param.shape[0] % self.mesh.tensor.size == 0

    def _split_table(self, leaf: Sharded) -> Params:
        group = self.mesh.tensor
        own = leaf.shard
        if leaf.place.shards != self.mesh.layout.tensor:
            own = self.whole(leaf.path, own).chunk(group.size)[group.index].clone()
        return split_table(group, own)


def _stacked(group: Group, x: Tensor) -> Tensor:
    """Every rank's `x`. It travels as bytes, since not every back end knows FP8."""
    return group.all_gather(x.contiguous().view(torch.uint8))().view(x.dtype)


def _check_shape(path: str, shape: tuple[int, ...], place: Placement, whole: bool) -> None:
    if tuple(shape) != (wanted := place.param.shape if whole else place.shape):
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
        if (place := plan.placement(path)) is None or not value.ndim:
            return value.to(plan.mesh.device)
        _check_shape(path, value.shape, place, whole=True)
        return place.take(value.__getitem__, value.dtype, plan.mesh.device)

    return tree.map_with_path(leaf, values)


def gather(plan: Plan, values: Tree) -> Tree:
    """The inverse of `shard`: the whole tree on every rank. `plan.whole` does one leaf at a time."""
    return tree.map_with_path(lambda path, x: plan.whole(path, x) if isinstance(x, Tensor) else x, values)
