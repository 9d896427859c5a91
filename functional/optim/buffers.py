"""How updates reach the parameters: as new tensors, or written over the ones that a step was donated."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from ..core import tree
from ..core.errors import InputError
from ..core.numerics import fold, scramble, widen
from ..core.tree import Tree
from ..ops.adamw import stored

Norm = Callable[[Tree], Tensor]
salt = lru_cache(1 << 16)(fold)  # of a leaf's path, which every step would hash again


@tree.record("value")
@dataclass(frozen=True)
class Rounded:
    """An update that is a 16-bit leaf's new value, already rounded in a way that loses nothing on average."""

    value: Tensor


def is_16_bit(leaf: Tensor) -> bool:
    return leaf.dtype in (torch.bfloat16, torch.float16)


def _refuse_rounding_away(path: str, param: Tensor) -> None:
    if is_16_bit(param):
        raise InputError(
            f"adding an update to the {param.dtype} leaf {path!r} would round most of it away. Wrap the optimizer in "
            "F.master_weights, or for bfloat16 in F.stochastic_rounding."
        )


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """`params + updates`. A 16-bit leaf needs `master_weights` or `stochastic_rounding`."""

    def leaf(path: str, param: Tensor, update: Tensor | Rounded) -> Tensor:
        if isinstance(update, Rounded):
            return update.value
        _refuse_rounding_away(path, param)
        return (param + update).to(param.dtype)

    return tree.map_with_path(leaf, params, updates)


@dataclass(frozen=True)
class Buffers:
    """The parameters that a step overwrites, with their gradients. Each stage of an optimizer hands them to the next.

    Every write is conditional on `live`, so a step is skipped without the host's knowing.
    """

    structure: tree.Structure
    params: dict[str, Tensor]  # by path, in the order of `structure`
    grads: dict[str, Tensor]
    live: Tensor  # boolean scalar
    dtype: torch.dtype  # of the step's scalars: float32, or float64 beside such leaves
    scale: Tensor | None = None  # clipping's factor, which is applied as each gradient is read
    known_norm: tuple[Norm | None, Tensor] | None = None  # which norm (None: L2), and its value for these gradients
    masters: Mapping[str, Tensor] = field(default_factory=dict)
    rounding_count: Tensor | None = None  # the steps taken, if bfloat16 leaves are rounded stochastically

    def grad(self, path: str) -> Tensor:
        return self.grads[path] if self.scale is None else widen(self.grads[path]) * self.scale

    def value(self, path: str) -> Tensor:
        """A leaf at its best precision."""
        return self.masters.get(path, self.params[path])

    def as_tree(self, leaf: Callable[[str], Any]) -> Tree:
        return tree.unflatten(self.structure, map(leaf, self.params))

    def by_path(self, values: Tree) -> dict[str, Any]:
        """The leaves of a tree that has the parameters' structure."""
        return dict(zip(self.params, tree.leaves_like(self.structure, values), strict=True))

    def with_grads(self, grads: Tree) -> "Buffers":
        return replace(self, grads=self.by_path(grads), scale=None, known_norm=None)

    def only(self, paths: Collection[str]) -> "Buffers":
        """Some of the leaves, as a flat dict by path."""
        params = {path: self.params[path] for path in paths}
        grads = {path: self.grads[path] for path in paths}
        return replace(self, structure=tree.flatten(params)[1], params=params, grads=grads, known_norm=None)

    def check_precision(self, rounded: Collection[str] = ()) -> None:
        """Refuse a 16-bit leaf that would lose its updates. Those of the `rounded` leaves need no help."""
        for path, param in self.params.items():
            if path not in self.masters and path not in rounded and not self._rounds(param):
                _refuse_rounding_away(path, param)

    def _rounds(self, param: Tensor) -> bool:
        return self.rounding_count is not None and param.dtype == torch.bfloat16

    @cached_property
    def _rounding_key(self) -> Tensor:
        assert self.rounding_count is not None
        return scramble(self.rounding_count)

    def write(self, old: Tensor, new: Tensor) -> None:
        torch.where(self.live, new, old, out=old)

    def add(self, path: str, update: Tensor | Rounded) -> None:
        """Add `update` to a leaf, and to its master copy."""
        param = self.params[path]
        if isinstance(update, Rounded):
            new = update.value
        elif path in self.masters:
            new = self.masters[path] + update
            self.write(self.masters[path], new.to(torch.float32))
        elif self._rounds(param):
            new = stored(widen(param) + update, param.dtype, self._rounding_key ^ salt(path))
        else:
            new = param + update
        self.write(param, new.to(param.dtype))

    def write_state(self, old: Tree, new: Tree, updates: Tree) -> Tree:
        """The state `new`, in the tensors of `old`. Call it before the parameters are written.

        A state may hold one tensor twice, or the parameters themselves. Such tensors are replaced, not overwritten.
        """
        held = tree.leaves([old, new, updates, self.params, self.grads, dict(self.masters)])
        uses = Counter(leaf.untyped_storage().data_ptr() for leaf in held if isinstance(leaf, Tensor))

        def leaf(after: Any, before: Any) -> Any:
            if not isinstance(after, Tensor):
                return after
            alike = isinstance(before, Tensor) and (before.shape, before.dtype) == (after.shape, after.dtype)
            if not alike or before.device != self.live.device or not before.is_contiguous():
                return torch.where(self.live, after, before)
            if uses[before.untyped_storage().data_ptr()] > 1:
                return torch.where(self.live, after, before)
            self.write(before, after)
            return before

        return tree.map(leaf, new, old)
