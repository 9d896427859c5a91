"""Muon: momentum, orthogonalised matrix by matrix with a Newton-Schulz iteration."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core import tree
from ..core.errors import InputError
from ..core.numerics import full_precision, scramble, widen
from ..core.params import Param
from ..core.tree import Tree
from ..ops.adamw import MU_KEY, stored
from ..ops.lora import is_adapter_path
from .buffers import Buffers, salt
from .combinators import partition
from .protocol import (
    Commit,
    Optimizer,
    Update,
    check_moment_dtype,
    check_state,
    unpack_optimizer,
    zero_count,
    zero_moments,
)
from .schedules import Rate, check_rate, rate_at
from .step_info import StepInfo, params_by_path

COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
# What the update of a matrix is multiplied by, from its rows and columns.
SCALES: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix of [..., rows, columns] near 1."""
    a, b, c = COEFFICIENTS
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.reshape(-1, *matrices.shape[-2:])
    x = x.mT if tall else x
    with full_precision(x.device):
        x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
        for _ in range(ITERATIONS):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).reshape(matrices.shape)


def _in_projection(path: str) -> bool:
    return path.endswith(".weight") or is_adapter_path(path)


def is_hidden_matrix(path: str, param: Param) -> bool:
    """Whether Muon suits a leaf. It does not suit vectors, the embedding, the LM head or a convolution's taps."""
    is_matrix = len(param.shape) > 1 and min(param.shape[-2:]) > 1
    return is_matrix and "vocab" not in param.axes and (_in_projection(path) or "embed" in param.axes)


def _check_matrix(path: str, leaf: Tensor) -> None:
    if leaf.ndim < 2:
        raise InputError(
            f"F.muon updates matrices, but {path!r} has the shape {tuple(leaf.shape)}. Give such leaves another "
            "optimizer, with F.muon(rate, spec=spec, others=F.adamw(rate)) or with F.partition."
        )


@dataclass(frozen=True, eq=False)
class Muon(Update):
    rate: Rate
    momentum: float
    weight_decay: float
    nesterov: bool
    scale: Callable[[int, int], float]
    dtype: torch.dtype
    spec: Mapping[str, Param]
    handles_shards = True

    def _part_rows(self, path: str, leaf: Tensor, info: StepInfo) -> list[int]:
        """The number of rows in each matrix that the whole leaf joins."""
        _check_matrix(path, leaf)
        shape = info.whole_shape(path, leaf)
        param = self.spec.get(path) or info.param(path)
        if param is None:
            if _in_projection(path):
                raise InputError(
                    f"F.muon cannot tell whether the projection {path!r} joins several matrices. Pass its F.Param in "
                    "`spec`, as in spec=models.spec(config), or models.lora.spec(config, ...) for an adapter."
                )
            return [shape[-2]]
        if tuple(param.shape) != shape:
            raise InputError(f"{path!r} is {shape}, but {param.shape} in the `spec` that F.muon was given")
        return [part.size for part in param.parts] or [shape[-2]]

    def _prepare(
        self, params: Mapping[str, Tensor], grad: Callable[[str], Tensor], state: Tree, info: StepInfo
    ) -> Callable[[Callable[[str, Tensor], None]], Iterator[tuple[str, Tensor]]]:
        """Check the leaves. The result yields each one's update, after it has passed the new momentum to `keep`."""
        check_state(state, "F.muon", "count", "momentum")
        momenta = tree.paths(state["momentum"])
        if momenta.keys() != params.keys():
            raise InputError("`state` was made for other parameters. Make it with optimizer.init(params).")
        rows = {path: self._part_rows(path, leaf, info) for path, leaf in params.items()}
        rate = info.rate = rate_at(self.rate, state["count"])
        key = scramble(state["count"]) ^ MU_KEY

        def directions(keep: Callable[[str, Tensor], None]) -> Iterator[tuple[str, Tensor]]:
            # By size, so that ranks that take consecutive leaves have equal work.
            for path in sorted(params, key=lambda path: math.prod(info.whole_shape(path, params[path]))):
                old = widen(momenta[path])
                gradient = grad(path).to(old.dtype)
                new = old.lerp(gradient, 1 - self.momentum)
                keep(path, stored(new, momenta[path].dtype, key ^ salt(path)))
                direction = gradient.lerp(new, self.momentum) if self.nesterov else new
                yield path, direction if direction.dtype == torch.float64 else direction.to(self.dtype)

        def by_part(path: str, matrices: Tensor) -> Tensor:
            return torch.cat([orthogonalize(part) for part in matrices.split(rows[path], -2)], -2)

        def updates(keep: Callable[[str, Tensor], None]) -> Iterator[tuple[str, Tensor]]:
            for path, direction in info.map_matrices(by_part, directions(keep)):
                scaled = self._scaled(path, widen(direction), rows[path], info)
                yield path, -rate * (scaled + self.weight_decay * widen(params[path]))

        return updates

    def _scaled(self, path: str, direction: Tensor, rows: list[int], info: StepInfo) -> Tensor:
        """Each part times its scale. This follows the exchange between ranks, which is in 16 bits."""
        shape = info.whole_shape(path, direction)
        scales = [self.scale(size, shape[-1]) for size in rows]
        if len(set(scales)) == 1:
            return direction * scales[0]
        by_row = torch.cat([direction.new_full((size, 1), scale) for size, scale in zip(rows, scales, strict=True)])
        return direction * info.shard_of(path, by_row.expand(shape))

    def updates(self, grads: Tree, state: Tree, params: Tree, info: StepInfo) -> tuple[Tree, Tree]:
        momenta: dict[str, Tensor] = {}
        produce = self._prepare(tree.paths(params), tree.paths(grads).__getitem__, state, info)
        by_path = dict(produce(momenta.__setitem__))
        updates = tree.map_with_path(lambda path, _: by_path[path], params)
        momentum = tree.map_with_path(lambda path, _: momenta[path], params)
        return updates, {"count": state["count"] + 1, "momentum": momentum}

    def _in_place(self, buffers: Buffers, state: Tree, info: StepInfo) -> Commit:
        buffers.check_precision()
        updates = self._prepare({path: buffers.value(path) for path in buffers.params}, buffers.grad, state, info)
        momenta = buffers.by_path(state["momentum"])

        def commit() -> Tree:
            for path, update in updates(lambda path, new: buffers.write(momenta[path], new)):
                buffers.add(path, update)
            state["count"].add_(buffers.live)
            return state

        return commit


def muon(
    learning_rate: Rate,
    momentum: float = 0.95,
    weight_decay: float = 0.1,
    *,
    spec: Tree = None,
    others: Optimizer | None = None,
    nesterov: bool = True,
    scale: str = "original",
    dtype: torch.dtype = torch.bfloat16,
    moment_dtype: torch.dtype = torch.float32,
) -> Optimizer:
    """Muon, with the defaults of `torch.optim.Muon`. Each `F.Part` and each expert is a matrix by itself, on any mesh.

    Args:
        learning_rate: a number, or a function of the steps taken, such as `F.schedule` returns.
        momentum: the decay of the gradients' running mean.
        weight_decay: the share of each weight that a step removes, times the rate.
        spec: the leaves' `F.Param`, such as `models.spec(config)`. Projections need it, here or in `F.step`.
        others: the optimizer of the leaves of `spec` that are not hidden matrices, usually AdamW.
        nesterov: whether the gradient is blended with the running mean once more.
        scale: `"original"` multiplies an update by `sqrt(max(1, rows / columns))`. `"match_rms_adamw"` multiplies it
            by `0.2 * sqrt(max(rows, columns))`, so that AdamW's rate and weight decay carry over.
        dtype: what the iteration runs in: bfloat16 or float32. float64 leaves always use float64.
        moment_dtype: `torch.bfloat16` halves the state of 16-bit leaves. Such momenta are rounded stochastically.
    """
    check_rate(learning_rate)
    check_moment_dtype(moment_dtype)
    if not 0 <= momentum < 1:
        raise InputError(f"the `momentum` of F.muon must be at least 0 and below 1, not {momentum}")
    if scale not in SCALES:
        raise InputError(f"the `scale` of F.muon is one of {', '.join(map(repr, SCALES))}, not {scale!r}")
    if dtype not in (torch.bfloat16, torch.float32):
        raise InputError(f"the `dtype` of F.muon is bfloat16 or float32, not {dtype}")
    known = {} if spec is None else params_by_path(spec)

    def init(params: Tree) -> Tree:
        for path, leaf in tree.paths(params).items():
            _check_matrix(path, leaf)
        return {"count": zero_count(params), "momentum": zero_moments(params, moment_dtype)}

    optimizer = Optimizer(init, Muon(learning_rate, momentum, weight_decay, nesterov, SCALES[scale], dtype, known))
    if others is None:
        return optimizer
    unpack_optimizer(others, "`others`")
    if spec is None:
        raise InputError("F.muon needs `spec` to tell the hidden matrices from the leaves that go to `others`")
    labels = {path: "muon" if is_hidden_matrix(path, param) else "others" for path, param in known.items()}

    def label(path: str, leaf: Tensor) -> str:
        if path not in labels:
            raise InputError(f"the `spec` of F.muon has no leaf {path!r}. For an adapter, use models.lora.spec.")
        return labels[path]

    return partition({"muon": optimizer, "others": others}, label)
