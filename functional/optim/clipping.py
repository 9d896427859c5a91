"""Clipping by the norm of all gradients together."""

from dataclasses import dataclass, replace

from torch import Tensor

from ..core import tree
from ..core.errors import InputError
from ..core.numerics import widen
from ..core.tree import Tree
from .buffers import Buffers, Norm
from .protocol import Optimizer, Update
from .step_info import StepInfo, global_norm


def custom_norm(norm: Norm | None) -> Norm | None:
    """None for `global_norm`, which on a mesh is taken to mean the norm of the whole tree."""
    return None if norm is global_norm else norm


@dataclass(frozen=True, eq=False)
class Clip(Update):
    limit: float
    _norm: Norm | None
    handles_shards = True

    def _factor(self, norm: Tensor) -> Tensor:
        return self.limit / norm.clamp(min=self.limit)

    def updates(self, grads: Tree, state: Tree, params: Tree, info: StepInfo) -> tuple[Tree, Tree]:
        factor = self._factor(info.measure(self._norm, grads))
        return tree.map(lambda grad: widen(grad) * factor, grads), state

    def scaled(self, buffers: Buffers, info: StepInfo) -> Buffers:
        """The clipped gradients, without a copy of them."""
        if buffers.known_norm and buffers.known_norm[0] == self._norm:
            factor = self._factor(buffers.known_norm[1])
        else:
            factor = self._factor(info.measure(self._norm, buffers.as_tree(buffers.grad)))
        return replace(buffers, scale=factor if buffers.scale is None else buffers.scale * factor, known_norm=None)


def clip_by_global_norm(limit: float, norm: Norm = global_norm) -> Optimizer:
    """Scale the gradients down when their joint norm is above `limit`. On a mesh it is that of the whole tree."""
    if not limit > 0:
        raise InputError(f"the clipping limit must be positive, not {limit}")
    return Optimizer(lambda params: {}, Clip(limit, custom_norm(norm)))
