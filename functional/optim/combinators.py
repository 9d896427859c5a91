"""Optimizers made of others: one after another, side by side, or with an average of the weights."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core import tree
from ..core.errors import InputError
from ..core.numerics import widen
from ..core.tree import Tree
from .buffers import Buffers, Rounded
from .clipping import Clip
from .protocol import Commit, Optimizer, Update, Wrapper, check_new_state, check_state, unpack_optimizer, zero_count
from .step_info import StepInfo

Labels = Tree | Callable[[str, Tensor], str]
_AVERAGE = "weight_average"


class Chain(Update):
    handles_shards = True  # each stage is checked by itself

    def __init__(self, stages: Sequence[Update]) -> None:
        self.stages = stages
        self._norm = stages[0]._norm
        self._fused = stages[-1]._fused and all(isinstance(stage, Clip) for stage in stages[:-1])

    def _check(self, state: Tree) -> None:
        if not isinstance(state, list | tuple) or len(state) != len(self.stages):
            raise InputError(
                f"`state` does not belong to this optimizer: F.chain keeps a list of {len(self.stages)} states. "
                "Make it with optimizer.init(params)."
            )

    def updates(self, grads: Tree, state: Tree, params: Tree, info: StepInfo) -> tuple[Tree, Tree]:
        self._check(state)
        states = []
        for stage, old in zip(self.stages, state, strict=True):
            _refuse_rounded(grads)
            grads, new = stage._checked(grads, old, params, info)
            states.append(new)
        return grads, states

    def _in_place(self, buffers: Buffers, state: Tree, info: StepInfo) -> Commit:
        self._check(state)
        commits: list[Commit] = []
        for stage, old in zip(self.stages[:-1], state, strict=False):
            if isinstance(stage, Clip):
                buffers = stage.scaled(buffers, info)
                commits.append(dict)  # its state is empty
            else:
                grads, new = stage._checked(buffers.as_tree(buffers.grad), old, buffers.as_tree(buffers.value), info)
                _refuse_rounded(grads)
                check_new_state(old, new)
                commits.append(partial(buffers.write_state, old, new, grads))
                buffers = buffers.with_grads(grads)
        commits.append(self.stages[-1]._in_place(buffers, state[-1], info))
        return lambda: [commit() for commit in commits]


def _refuse_rounded(node: Tree) -> None:
    if isinstance(node, Rounded):
        raise InputError(
            "F.master_weights and F.stochastic_rounding give the new weights, so nothing can follow them in a chain. "
            "Wrap the whole chain instead."
        )
    if isinstance(node, dict | list | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            _refuse_rounded(child)


def chain(*optimizers: Optimizer) -> Optimizer:
    """Feed each optimizer's updates to the next. The state is a list of theirs."""
    if not optimizers:
        raise InputError("chain needs at least one optimizer")
    pairs = [unpack_optimizer(optimizer, "each argument of F.chain") for optimizer in optimizers]
    return Optimizer(lambda params: [init(params) for init, _ in pairs], Chain([update for _, update in pairs]))


class Partition(Update):
    handles_shards = True  # each member is checked by itself

    def __init__(self, members: Mapping[str, Update], labels: Labels) -> None:
        self.members = members
        self._labels = labels if callable(labels) else tree.paths(labels)
        self._fused = all(member._fused for member in members.values())

    def groups(self, params: Mapping[str, Tensor]) -> dict[str, list[str]]:
        """The paths of each label that has any. The first label comes last, so that its rate is the one reported."""
        groups: dict[str, list[str]] = {label: [] for label in reversed(list(self.members))}
        for path, leaf in params.items():
            label = self._labels(path, leaf) if callable(self._labels) else self._labels.get(path)
            if not isinstance(label, str) or label not in groups:
                raise InputError(
                    f"`labels` gives {label!r} for the leaf {path!r}, but F.partition has optimizers for "
                    f"{', '.join(map(repr, self.members))}"
                )
            groups[label].append(path)
        return {label: paths for label, paths in groups.items() if paths}

    def updates(self, grads: Tree, state: Tree, params: Tree, info: StepInfo) -> tuple[Tree, Tree]:
        flat_grads = tree.paths(grads)
        flat_params = flat_grads if params is None else tree.paths(params)
        groups = self.groups(flat_params)
        check_state(state, "F.partition", *groups)
        updates: dict[str, Any] = {}
        states = dict(state)
        for label, paths in groups.items():
            member_grads, member_params = ({path: flat[path] for path in paths} for flat in (flat_grads, flat_params))
            result, states[label] = self.members[label]._checked(member_grads, state[label], member_params, info)
            updates |= result
        return tree.map_with_path(lambda path, _: updates[path], grads), states

    def _in_place(self, buffers: Buffers, state: Tree, info: StepInfo) -> Commit:
        groups = self.groups({path: buffers.value(path) for path in buffers.params})
        check_state(state, "F.partition", *groups)
        commits = {
            label: self.members[label]._in_place(buffers.only(paths), state[label], info)
            for label, paths in groups.items()
        }
        return lambda: state | {label: commit() for label, commit in commits.items()}


def partition(optimizers: Mapping[str, Optimizer], labels: Labels) -> Optimizer:
    """Give each leaf to one of several optimizers, such as the same one at different rates.

    `labels` names each leaf's key in `optimizers`: it is a function of `(path, leaf)`, or a tree of strings like the
    parameters. Each optimizer gets its leaves as one dict by path. The state is a dict of theirs, without those that
    have no leaves, and the rate reported is the first one's.
    """
    if not isinstance(optimizers, Mapping) or not optimizers or not all(isinstance(key, str) for key in optimizers):
        raise InputError('F.partition takes its `optimizers` by name, as in {"fast": F.adamw(1e-3), "slow": ...}')
    if callable(labels):
        try:
            inspect.signature(labels).bind("path", "leaf")
        except TypeError:
            raise InputError("the `labels` function of F.partition must take (path, leaf)") from None
    pairs = {label: unpack_optimizer(member, f"`optimizers[{label!r}]`") for label, member in optimizers.items()}
    update = Partition({label: member for label, (_, member) in pairs.items()}, labels)

    def init(params: Tree) -> Tree:
        leaves = tree.paths(params)
        groups = update.groups(leaves)
        members = ((label, {path: leaves[path] for path in groups[label]}) for label in pairs if label in groups)
        return {label: pairs[label][0](member_params) for label, member_params in members}

    return Optimizer(init, update)


class AverageWeights(Wrapper):
    def __init__(self, inner: Update, decay: float) -> None:
        super().__init__(inner)
        self.decay = decay

    def _blend(self, count: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Moves an average toward new weights, by the share that leaves no bias toward its initial value."""
        steps = (count + 1).float()
        share = 1 / steps if self.decay == 1 else (self.decay - 1) / (steps * math.log(self.decay)).expm1()
        return lambda average, new: average + share * (new.to(average.dtype) - average)

    def updates(self, grads: Tree, state: Tree, params: Tree, info: StepInfo) -> tuple[Tree, Tree]:
        check_state(state, "F.average_weights", "count", _AVERAGE, "inner")
        updates, inner = self.inner._checked(grads, state["inner"], params, info)
        blend = self._blend(state["count"])

        def leaf(param: Tensor, update: Tensor | Rounded, average: Tensor) -> Tensor:
            return blend(average, update.value if isinstance(update, Rounded) else widen(param) + update)

        average = tree.map(leaf, params, updates, state[_AVERAGE])
        return updates, {"count": state["count"] + 1, _AVERAGE: average, "inner": inner}

    def _in_place(self, buffers: Buffers, state: Tree, info: StepInfo) -> Commit:
        check_state(state, "F.average_weights", "count", _AVERAGE, "inner")
        commit_inner = self.inner._in_place(buffers, state["inner"], info)
        averages = buffers.by_path(state[_AVERAGE])

        def commit() -> Tree:
            inner = commit_inner()
            blend = self._blend(state["count"])
            for path, average in averages.items():
                buffers.write(average, blend(average, buffers.value(path)))
            state["count"].add_(buffers.live)
            return state | {"inner": inner}

        return commit


def average_weights(optimizer: Optimizer, decay: float = 0.999) -> Optimizer:
    """`optimizer`, with a float32 moving average of the weights after each step. `F.averaged` reads it.

    The weights of k steps ago count `decay ** k` times as much as the newest, so `decay=1` gives the plain mean.
    """
    inner_init, inner = unpack_optimizer(optimizer)
    if not 0 < decay <= 1:
        raise InputError(f"the `decay` of F.average_weights must be above 0 and at most 1, not {decay}")

    def init(params: Tree) -> Tree:
        average = tree.map(
            lambda leaf: leaf.detach().to(torch.promote_types(leaf.dtype, torch.float32), copy=True), params
        )
        return {"count": zero_count(params), _AVERAGE: average, "inner": inner_init(params)}

    return Optimizer(init, AverageWeights(inner, decay))


def averages_in(state: Tree) -> dict[str, Tensor]:
    """The averages that an optimizer's state holds at any depth, by the path of their parameter."""
    found = {}
    for state_path, leaf in tree.paths(state).items():
        _, marker, path = f".{state_path}.".partition(f".{_AVERAGE}.")
        if marker:
            found[path.removesuffix(".")] = leaf
    return found


def averaged(params: Tree, state: Tree) -> Tree:
    """`params`, with a copy of its average in place of each leaf for which `F.average_weights` keeps one in `state`."""
    averages = averages_in(state)
    if not averages.keys() & tree.paths(params).keys():
        raise InputError("`state` holds no average of these parameters. Wrap the optimizer in F.average_weights.")
    return tree.map_with_path(
        lambda path, leaf: averages[path].to(leaf.dtype, copy=True) if path in averages else leaf, params
    )
