"""Two ways to train 16-bit leaves, from which a plain addition would round most of each update away."""

from dataclasses import replace

import torch
from torch import Tensor

from ..core import tree
from ..core.errors import InputError
from ..core.numerics import scramble, widen
from ..core.tree import Tree
from ..ops.adamw import stored
from .buffers import Buffers, Rounded, is_16_bit, salt
from .protocol import Commit, Optimizer, Wrapper, check_state, unpack_optimizer, zero_count
from .step_info import StepInfo


class MasterWeights(Wrapper):
    def updates(self, grads: Tree, state: Tree, params: Tree, info: StepInfo) -> tuple[Tree, Tree]:
        check_state(state, "F.master_weights", "master", "inner")
        masters = dict(state["master"])
        precise = tree.map_with_path(lambda path, leaf: masters.get(path, leaf), params)
        updates, inner = self.inner._checked(grads, state["inner"], precise, info)

        def leaf(path: str, param: Tensor, update: Tensor) -> Tensor | Rounded:
            if path not in masters:
                return update
            masters[path] = masters[path] + update
            return Rounded(masters[path].to(param.dtype))

        return tree.map_with_path(leaf, params, updates), {"master": masters, "inner": inner}

    def _in_place(self, buffers: Buffers, state: Tree, info: StepInfo) -> Commit:
        check_state(state, "F.master_weights", "master", "inner")
        buffers = replace(buffers, masters={**buffers.masters, **state["master"]})
        commit_inner = self.inner._in_place(buffers, state["inner"], info)
        return lambda: {"master": state["master"], "inner": commit_inner()}


def master_weights(optimizer: Optimizer) -> Optimizer:
    """Train a float32 copy of each 16-bit leaf, and round it for the model after every step.

    `init(params)` widens those leaves. `init(params, masters)` starts from the values that they were rounded from: a
    tree with their paths. Its float32 tensors become the state, without a copy.
    """
    inner_init, inner = unpack_optimizer(optimizer)

    def init(params: Tree, masters: Tree = None) -> Tree:
        given = tree.paths(params if masters is None else masters)
        copies = {}
        for path, leaf in tree.paths(params).items():
            if is_16_bit(leaf):
                if getattr(given.get(path), "shape", None) != leaf.shape:
                    raise InputError(f"`masters` needs a tensor of the shape {tuple(leaf.shape)} at {path!r}")
                copies[path] = given[path].to(leaf.device, torch.float32)
        precise = tree.map_with_path(lambda path, leaf: copies.get(path, leaf), params)
        return {"master": copies, "inner": inner_init(precise)}

    return Optimizer(init, MasterWeights(inner))


class StochasticRounding(Wrapper):
    def updates(self, grads: Tree, state: Tree, params: Tree, info: StepInfo) -> tuple[Tree, Tree]:
        check_state(state, "F.stochastic_rounding", "count", "inner")
        updates, inner = self.inner._checked(grads, state["inner"], params, info)
        key = scramble(state["count"])

        def leaf(path: str, param: Tensor, update: Tensor | Rounded) -> Tensor | Rounded:
            if param.dtype != torch.bfloat16 or isinstance(update, Rounded):
                return update
            return Rounded(stored(widen(param) + update, param.dtype, key ^ salt(path)))

        return tree.map_with_path(leaf, params, updates), {"count": state["count"] + 1, "inner": inner}

    def _in_place(self, buffers: Buffers, state: Tree, info: StepInfo) -> Commit:
        check_state(state, "F.stochastic_rounding", "count", "inner")
        commit_inner = self.inner._in_place(replace(buffers, rounding_count=state["count"]), state["inner"], info)

        def commit() -> Tree:
            inner = commit_inner()  # which reads the count
            return {"count": state["count"].add_(buffers.live), "inner": inner}

        return commit


def stochastic_rounding(optimizer: Optimizer) -> Optimizer:
    """Update bfloat16 leaves with no master copy, rounding at random so that small updates survive on average."""
    inner_init, inner = unpack_optimizer(optimizer)
    return Optimizer(
        lambda params: {"count": zero_count(params), "inner": inner_init(params)}, StochasticRounding(inner)
    )
