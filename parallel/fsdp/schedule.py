"""When weights are gathered and freed, and when gradients are reduced.

A *unit* is an element of a list in the parameter tree, such as `layers.3`, or else a top-level entry, such as `embed`.
An entry of optional leaves, such as an encoder, is one unit whatever lists it holds.
The model runs on plain autograd. Two markers around each layer tell the backward when to gather and when to reduce.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ...functional import InputError, Param, Run, remat, tree
from ...functional.core.tree import Tree
from ..comm.mesh import Mesh
from ..sharding.gathering import Gathered, Sharded, unit_of
from ..tensor.exchange import MeshExchange
from ..tensor.pending_exchanges import Joins
from .gradients import GradientReducer
from .interleaving import Interleaver


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Trades between memory and traffic. None of them changes the result beyond rounding."""

    keep: Collection[str] = ()  # lists, such as "mtp" or "layers", whose weights stay gathered for the whole step
    release: Collection[str] = ()  # other entries, such as "embed" or "head", that are gathered only while in use
    prefetch: bool = True  # start to gather a released entry during the layer before it
    lean: bool = False  # scatter the gradients after every micro-batch, instead of holding them whole until the last
    interleave: bool = False  # run micro-batches in pairs, one computing while the other's tokens go to their experts
    reduce_dtype: torch.dtype | None = None  # what gradients travel as; None: their weights' dtype

    def check(self, params: Mapping[str, Param]) -> None:
        """Refuse a name that these parameters, by path, do not have."""
        units = {unit_of(path, param) for path, param in params.items()}
        lists = {unit.rpartition(".")[0] for unit in units} - {""}
        for option, known in ("keep", lists), ("release", {unit for unit in units if "." not in unit}):
            if unknown := set(getattr(self, option)) - known:
                raise InputError(f"cannot {option} {sorted(unknown)}: this model offers {sorted(known)}")


@dataclass(frozen=True)
class Visit:
    """The units that a layer needs together, or that one `fetch` asks for."""

    units: tuple[str, ...]
    fetched: bool = False


class _Marker(Function):
    """Passes tensors through, and calls `hook(*gradients)` in the backward.

    The hook returns the gradients to pass on, or None if it keeps them. Gathered weights require no gradient
    themselves, so their marker also takes the `anchor`, which does and so draws the backward through it.
    """

    @staticmethod
    def forward(ctx: Any, hook: Callable[..., Any], anchor: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.hook = hook
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *(ctx.hook(*grads) or [None] * len(grads))


@dataclass(eq=False)
class _MicroBatch:
    """One micro-batch's way through the units."""

    visits: list[Visit] = field(default_factory=list)
    taped: list[Visit] = field(default_factory=list)  # those that the backward will come back to
    needed: set[str] = field(default_factory=set)
    joins: Joins = field(default_factory=Joins)
    inside_layer: bool = False


class ShardedCall:
    """One call of a sharded function.

    `route` holds the last call's visits, which tell what to prefetch after a scan. This call replaces them by its own.
    """

    def __init__(self, mesh: Mesh, params: Tree, schedule: Schedule, route: list[Visit]) -> None:
        self.mesh = mesh
        self.params = params
        self.schedule = schedule
        self.route = route
        self.units: dict[str, list[Sharded]] = defaultdict(list)
        for leaf in tree.leaves(params):
            self.units[leaf.unit].append(leaf)
        trainable = [leaf for leaves in self.units.values() for leaf in leaves if leaf.trainable]
        self.gradients = GradientReducer(mesh, trainable, schedule.reduce_dtype)
        self.anchor = torch.zeros((), device=mesh.device, requires_grad=True)
        self.interleaver = Interleaver(mesh.device)
        self.resident = [unit for unit in self.units if self._is_resident(unit)]
        self.last = False  # whether the running micro-batches end the step
        self.used = dict.fromkeys(self.resident)
        self._running: list[_MicroBatch] = []
        self._copies: dict[tuple[str, bool], Gathered] = {}
        self._live: dict[str, Gathered] = {}
        self._open_uses: Counter[str] = Counter()

    def _is_resident(self, unit: str) -> bool:
        # Under sp a projection's hooks depend on the batch, so it has to wait for `scan` or `fetch`.
        by_batch = self.mesh.sequence.size > 1 and any("heads" in leaf.place.param.axes for leaf in self.units[unit])
        return not (unit.rpartition(".")[2].isdecimal() or unit in self.schedule.release or by_batch)

    def _copy(self, unit: str, fetched: bool = False) -> Gathered:
        if (unit, fetched) not in self._copies:
            self._copies[unit, fetched] = Gathered(self.mesh, self.units[unit])
        return self._copies[unit, fetched]

    def run(self, jobs: Sequence[Callable[[Tree, Run], Any]], run: Run, last: bool) -> list[Any]:
        """Call each `job(params, run)` as a micro-batch of its own."""
        self.last = last
        self._running = [_MicroBatch() for _ in jobs]
        self._open_uses.clear()
        for unit in self.resident:
            self._copy(unit).start()

        def start(job: Callable[[Tree, Run], Any], micro_batch: _MicroBatch) -> Any:
            exchange = MeshExchange(
                self.mesh, partial(self._fetch, micro_batch), self.interleaver.switch, micro_batch.joins
            )
            tensors = self._hand_out(micro_batch, {unit: self._copy(unit) for unit in self.resident})
            params = self._with_resident(self.params, exchange, tensors)
            return job(params, dataclasses.replace(run, exchange=exchange, scan=partial(self._scan, micro_batch)))

        results = self.interleaver.run([partial(start, *pair) for pair in zip(jobs, self._running, strict=True)])
        self.route[:] = self._running[0].visits
        if self.schedule.lean and not last:
            for unit in self.resident:
                self.gradients.reduce(unit, last=False)
        return results

    def _with_resident(self, params: Tree, exchange: MeshExchange, tensors: dict[str, Tensor]) -> Tree:
        leaves = tree.leaves(params)
        resident = [leaf.path in tensors for leaf in leaves]
        if all(resident):
            return exchange.equip(params, lambda leaf: tensors[leaf.path])
        if not any(resident):
            return params
        return {key: self._with_resident(child, exchange, tensors) for key, child in params.items()}

    def close(self) -> None:
        """Wait for prefetches that nothing used, and drop the weights. Results that view them stay valid."""
        for unit, fetched in self._copies:
            if fetched or unit in self._live:
                self._copies[unit, fetched].free()
        self._copies.clear()
        self._live.clear()

    def _hand_out(self, micro_batch: _MicroBatch, copies: dict[str, Gathered]) -> dict[str, Tensor]:
        """The units' tensors by path, the trainable ones behind a marker that receives their gradients."""
        tensors: dict[str, Tensor] = {}
        for unit, copy in copies.items():
            tensors |= copy.wait()
            paths = [leaf.path for leaf in self.units[unit] if leaf.trainable]
            if paths and torch.is_grad_enabled():
                receive = partial(self._receive, micro_batch, unit, paths)
                marked = _Marker.apply(receive, self.anchor, *map(tensors.get, paths))
                tensors.update(zip(paths, marked, strict=True))
                self._open_uses[unit] += 1
                self.used[unit] = None
        return tensors

    def _receive(self, micro_batch: _MicroBatch, unit: str, paths: list[str], *grads: Tensor | None) -> None:
        for path, grad in zip(paths, grads, strict=True):
            if grad is not None:
                micro_batch.joins.check([path])  # outside layers, only a gradient shows that a weight was used
                self.gradients.add(path, grad)
        self._open_uses[unit] -= 1
        # A loss may use a resident leaf on some ranks only, so those wait until all ranks have left the backward.
        if not self._open_uses[unit] and unit not in self.resident and (self.last or self.schedule.lean):
            self.gradients.reduce(unit, self.last)

    def _prefetch(self, visit: Visit | None) -> None:
        if visit is None or (visit.fetched and not self.schedule.prefetch):
            return
        for unit in filter(self.units.__contains__, visit.units):  # the last call may have had other parameters
            copy = self._copy(unit, visit.fetched)
            copy.start()
            if not visit.fetched and unit not in self.resident:
                self._live[unit] = copy

    def _arrive(self, micro_batch: _MicroBatch, visit: Visit, upcoming: Visit | None) -> dict[str, Gathered]:
        """Free what no micro-batch needs any more, wait for `visit`, and start to gather what comes next."""
        micro_batch.needed = set(visit.units)
        self.interleaver.switch()
        needed = set(upcoming.units if upcoming else ()).union(*(other.needed for other in self._running))
        for unit in [unit for unit in self._live if unit not in needed and not self._is_kept(unit)]:
            self._live.pop(unit).free()
        self._prefetch(visit)
        copies = {unit: self._copy(unit) for unit in visit.units}
        for copy in copies.values():
            copy.wait()
        self._prefetch(upcoming)
        return copies

    def _is_kept(self, unit: str) -> bool:
        return unit.rpartition(".")[0] in self.schedule.keep

    def _record(self, micro_batch: _MicroBatch, visit: Visit) -> Visit | None:
        """Note a visit. Returns the different one that came after it last time."""
        if micro_batch.inside_layer:
            raise InputError(f"a layer uses {visit.units[0]!r}, which it was not given. Pass it to F.scan in `shared`.")
        micro_batch.visits.append(visit)
        count = len(micro_batch.visits)
        if self.route[count - 1 : count] != [visit]:
            return None
        return next((later for later in self.route[count:] if later != visit), None)

    def _fetch(self, micro_batch: _MicroBatch, exchange: MeshExchange, params: Tree) -> Tree:
        if not (units := _units_of(params)):
            return params
        upcoming = self._record(micro_batch, Visit(units, fetched=True))
        # These copies are never emptied: they go when the caller and autograd have dropped them.
        copies = {unit: self._copy(unit, fetched=True) for unit in units}
        for unit in units:
            del self._copies[unit, True]
        tensors = self._hand_out(micro_batch, copies)
        self._prefetch(upcoming)
        return exchange.equip(params, lambda leaf: tensors[leaf.path])

    def _scan(
        self,
        micro_batch: _MicroBatch,
        block: Callable[..., Tree],
        carry: Tree,
        layers: Sequence[Tree],
        shared: Tree,
        run: Run,
    ) -> Tree:
        assert isinstance(run.exchange, MeshExchange)
        block = remat(block) if run.remat else block
        common = _units_of(shared)
        visits = [Visit(tuple(dict.fromkeys(_units_of(layer) + common))) for layer in layers]
        for layer, visit, following in zip(layers, visits, [*visits[1:], None], strict=False):
            if not visit.units:
                carry = block(layer, carry, shared)
                continue
            remembered = self._record(micro_batch, visit)
            copies = self._arrive(micro_batch, visit, following or remembered)
            equip = partial(run.exchange.equip, value=partial(_tensor_of, self._hand_out(micro_batch, copies)))
            micro_batch.inside_layer = True
            try:
                result = block(equip(layer), carry, equip(shared) if common else shared)
            finally:
                micro_batch.inside_layer = False
            micro_batch.joins.check(leaf.path for leaf in tree.leaves(layer) if isinstance(leaf, Sharded))
            carry = self._leave(micro_batch, visit, copies.values(), carry, result)
        return carry

    def _leave(
        self, micro_batch: _MicroBatch, visit: Visit, copies: Collection[Gathered], carry: Tree, result: Tree
    ) -> Tree:
        """Mark a layer's results, so that the backward gathers its weights again before it reads them."""
        given = {id(leaf) for leaf in tree.leaves(carry)}
        leaves, structure = tree.flatten(result)
        new = [number for number, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and id(leaf) not in given]
        for number in new:
            if any(copy.holds(leaves[number]) for copy in copies):
                leaves[number] = leaves[number].clone()
        if tracked := [number for number in new if leaves[number].requires_grad]:
            before = next((earlier for earlier in reversed(micro_batch.taped) if earlier != visit), None)
            micro_batch.taped.append(visit)

            def come_back(*grads: Tensor | None) -> tuple[Tensor | None, ...]:
                self._arrive(micro_batch, visit, before)
                return grads

            marked = _Marker.apply(come_back, None, *(leaves[number] for number in tracked))
            for number, leaf in zip(tracked, marked, strict=True):
                leaves[number] = leaf
        return tree.unflatten(structure, leaves)


def _units_of(params: Tree) -> tuple[str, ...]:
    return tuple(dict.fromkeys(leaf.unit for leaf in tree.leaves(params) if isinstance(leaf, Sharded)))


def _tensor_of(tensors: dict[str, Tensor], leaf: Sharded) -> Tensor:
    return tensors[leaf.path]
