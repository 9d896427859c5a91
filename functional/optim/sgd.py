"""Gradient descent with momentum."""

from dataclasses import dataclass

from ..core import tree
from ..core.numerics import widen
from ..core.tree import Tree
from .buffers import Buffers
from .protocol import Commit, Optimizer, Update, check_state, zero_count, zero_moments
from .schedules import Rate, check_rate, rate_at
from .step_info import StepInfo


@dataclass(frozen=True, eq=False)
class SGD(Update):
    rate: Rate
    momentum: float
    handles_shards = True

    def _check(self, state: Tree) -> None:
        check_state(state, "F.sgd", *(("count", "trace") if self.momentum else ("count",)))

    def updates(self, grads: Tree, state: Tree, params: Tree, info: StepInfo) -> tuple[Tree, Tree]:
        self._check(state)
        rate = info.rate = rate_at(self.rate, state["count"])
        new_state = {"count": state["count"] + 1}
        if self.momentum:
            grads = new_state["trace"] = tree.map(lambda old, grad: self.momentum * old + grad, state["trace"], grads)
        return tree.map(lambda grad: -rate * widen(grad), grads), new_state

    def _in_place(self, buffers: Buffers, state: Tree, info: StepInfo) -> Commit:
        self._check(state)
        buffers.check_precision()
        rate = info.rate = rate_at(self.rate, state["count"])
        traces = buffers.by_path(state["trace"]) if self.momentum else {}

        def commit() -> Tree:
            for path in buffers.params:
                direction = buffers.grad(path)
                if self.momentum:
                    direction = self.momentum * traces[path] + direction
                    buffers.write(traces[path], direction.to(traces[path].dtype))
                buffers.add(path, -rate * widen(direction))
            state["count"].add_(buffers.live)
            return state

        return commit


def sgd(learning_rate: Rate, momentum: float = 0.0) -> Optimizer:
    """Gradient descent, with heavy-ball momentum if asked for."""
    check_rate(learning_rate)

    def init(params: Tree) -> Tree:
        return {"count": zero_count(params), **({"trace": zero_moments(params)} if momentum else {})}

    return Optimizer(init, SGD(learning_rate, momentum))
