"""LoRA and FP8 projections with no full-width temporaries, and kernels fused with the projection after them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...core.autodiff import Grads, Kernel, Needs, Saved
from ...core.compat import transforming
from ...core.numerics import autocasting
from ...core.run import Run
from ...ops.linear import Params, then_linear
from ...ops.lora import LowRank, add_low_rank, drops_out, low_rank_updates
from ..triton.tiling import by_token
from .kernels import dequantize as fp8
from .kernels import low_rank


def expanded(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """An FP8 weight is expanded once in each direction, and never kept."""
    return weight if scale is None else fp8.dequantize(weight, scale, dtype)


def are_plain(x: Tensor, run: Run, *projections: Params) -> bool:
    """Whether each `linear` of `x` would be one matmul in its dtype, with no decoding, and no transform to batch it."""
    alone = all(own.keys() == {"weight"} and own["weight"].dtype == x.dtype for own in projections)
    return alone and not (run.decoding or transforming() or autocasting(x.device))


class Projection:
    """`x @ weight.T` plus its low-rank updates, on rows [N, in], with its gradients in two steps.

    It passes through a kernel as the flat arguments `specs, weight, scale, a, b, a, b, ...`. The updates are written
    first, and the large matmul adds them as it writes, so nothing as wide as the result is read or added apart.
    """

    def __init__(self, args: Sequence[Any]) -> None:
        self.specs: tuple[LowRank, ...] = args[0]
        self.count = 3 + 2 * len(self.specs)
        self.args, self.rest = tuple(args[: self.count]), tuple(args[self.count :])
        self.weight, self.scale, self.a, self.b = args[1], args[2], self.args[3::2], self.args[4::2]
        self.ranks = [b.shape[1] for b in self.b]

    @staticmethod
    def is_all_of(params: Params, run: Run) -> bool:
        """Whether `linear` would do nothing else with these parameters, so that a kernel may take them in."""
        return params.keys() <= {"weight", "scale", "lora"} and not (drops_out(params, run) or run.decoding)

    @staticmethod
    def arguments(params: Params, dtype: torch.dtype) -> list[Any]:
        pairs = low_rank_updates(params)
        factors = [x if x.dtype == dtype else x.to(dtype) for pair in pairs for x in (pair["a"], pair["b"])]
        return [tuple([pair["spec"] for pair in pairs]), params["weight"], params.get("scale"), *factors]

    @staticmethod
    def as_arguments(d_weight: Tensor | None, d_a: Sequence[Tensor | None], d_b: Sequence[Tensor | None]) -> Grads:
        """Gradients in the order of `arguments`."""
        return [None, d_weight, None, *chain.from_iterable(zip(d_a, d_b, strict=True))]

    def _pairs(self, wide: Tensor, thin: Tensor) -> Iterator[tuple[float, Tensor, Tensor, Tensor]]:
        """Each update's scale, its `b`, and its columns of an [N, out] and of an [N, ranks] tensor."""
        if len(self.b) == 1 and self.b[0].shape[0] == wide.shape[1]:
            yield self.specs[0].scale, self.b[0], wide, thin
            return
        for spec, b, columns in zip(self.specs, self.b, thin.split_with_sizes(self.ranks, 1), strict=True):
            yield spec.scale, b, wide.narrow(1, spec.start, b.shape[0]), columns

    def dense(self, dtype: torch.dtype) -> Tensor:
        return expanded(self.weight, self.scale, dtype)

    def narrowed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Every update's `a`, stacked, and `x @ a.T`: all updates share one thin matmul."""
        a = self.a[0] if len(self.a) == 1 else torch.cat(self.a)
        return a, linear(x, a)

    def write_updates(self, y: Tensor, thin: Tensor, add: bool = False) -> None:
        """Put each update into its columns of `y`, given `thin = x @ a.T`."""
        for scale, b, y_part, thin_part in self._pairs(y, thin):
            y_part.addmm_(thin_part, b.T, beta=int(add), alpha=scale)

    def widened(self, x: Tensor, thin: Tensor) -> Tensor:
        """The result, given `thin = x @ a.T`."""
        weight = self.dense(x.dtype)
        covered = sum(b.shape[0] for b in self.b) == weight.shape[0]
        y = (x.new_empty if covered else x.new_zeros)((x.shape[0], weight.shape[0]))
        self.write_updates(y, thin)
        return y.addmm_(x, weight.T)

    def forward(self, x: Tensor) -> tuple[Tensor, Saved]:
        """The result, and two tensors for the backward."""
        if not self.specs:
            return linear(x, self.dense(x.dtype)), (None, None)
        a, thin = self.narrowed(x)
        return self.widened(x, thin), (a, thin)

    def low_rank_grads(self, dy: Tensor, thin: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The gradients of `thin` and of each `b`."""
        if self._fits_one_pass(dy):
            return low_rank.backward(dy, self.b, thin, self.specs[0].scale)
        d_thin = torch.empty_like(thin)
        for scale, b, dy_part, d_thin_part in self._pairs(dy, d_thin):
            d_thin_part.addmm_(dy_part, b, beta=0, alpha=scale)
        pairs = self._pairs(dy, thin)
        return d_thin, [b.new_empty(b.shape).addmm_(part.T, own, beta=0, alpha=scale) for scale, b, part, own in pairs]

    def _fits_one_pass(self, dy: Tensor) -> bool:
        """Whether the updates fill the columns in whole blocks, with one low rank and one scale."""
        end = 0
        for spec, b, rank in zip(self.specs, self.b, self.ranks, strict=True):
            if (spec.start, spec.scale, rank) != (end, self.specs[0].scale, self.ranks[0]):
                return False
            if (end := end + b.shape[0]) % low_rank.COLUMNS:
                return False
        return end == dy.shape[1] and self.ranks[0] <= low_rank.HIGHEST_RANK and dy.itemsize == 2 and dy.numel() > 0

    def pulled_back(self, dy: Tensor, a: Tensor, d_thin: Tensor) -> Tensor:
        """The gradient of `x`, given that of `thin = x @ a.T`."""
        return (d_thin @ a).addmm_(dy, self.dense(dy.dtype))

    def input_grad(self, dy: Tensor, a: Any, thin: Any, needed: bool = True) -> tuple[Any, Any]:
        """The gradient of `x`, and what `own_grads` needs."""
        if not self.specs:
            return dy @ self.dense(dy.dtype) if needed else None, None
        d_thin, d_b = self.low_rank_grads(dy, thin)
        return self.pulled_back(dy, a, d_thin) if needed else None, (d_thin, d_b)

    def reads_input(self, needs: Needs) -> bool:
        return needs[1] or any(needs[3 : self.count])

    def own_grads(self, needs: Needs, dy: Tensor, x: Any, found: Any) -> Grads:
        d_weight = dy.T @ x if needs[1] else None
        if not any(needs[3 : self.count]):
            return self.as_arguments(d_weight, [None] * len(self.a), [None] * len(self.b))
        d_thin, d_b = found
        return self.as_arguments(d_weight, (d_thin.T @ x).split_with_sizes(self.ranks), d_b)


def _project_forward(*args: Any) -> tuple[Tensor, Saved]:
    y, kept = Projection(args).forward(args[-1])
    return y, (*args, *kept)


def _project_backward(saved: Saved, needs: Needs, dy: Tensor) -> Grads:
    projection = Projection(saved)
    x, a, thin = projection.rest
    dx, found = projection.input_grad(dy, a, thin, needs[-1])
    return *projection.own_grads(needs, dy, x, found), dx


_project = Kernel(_project_forward, _project_backward)


def matmul(x: Tensor, params: Params, *, run: Run = Run()) -> Tensor:
    if "lora" not in params and "scale" not in params:
        return linear(x, params["weight"])
    if drops_out(params, run):  # each adapter then reads an input of its own
        frozen = {name: value for name, value in params.items() if name != "lora"}
        return add_low_rank(matmul(x, frozen, run=run), x, params, run)
    y = _project(*Projection.arguments(params, x.dtype), by_token(x))
    return y.view(*x.shape[:-1], y.shape[1])


@dataclass(frozen=True)
class Replaying:
    """A kernel with a result [N, width] that its backward can write again cheaply, so that nothing need keep it.

    `backward(saved, needs, dy, replay)` returns the gradients, and with `replay` that result.
    """

    forward: Callable[..., tuple[Tensor, Saved]]
    backward: Callable[[Saved, Needs, Tensor, bool], tuple[Grads, Tensor | None]]

    def __call__(self, like: Tensor, *args: Any, then: Params | None, run: Run) -> Tensor:
        """Run on `args`, then through the projection `then`. The result has the leading axes of `like` [..., width]."""
        if then is None or not Projection.is_all_of(then, run):
            return then_linear(self._alone(*args).unflatten(0, like.shape[:-1]), then, run)
        return self._projected(*Projection.arguments(then, like.dtype), *args).unflatten(0, like.shape[:-1])

    @cached_property
    def _alone(self) -> Kernel:
        return Kernel(self.forward, lambda saved, needs, dy: self.backward(saved, needs, dy.contiguous(), False)[0])

    @cached_property
    def _projected(self) -> Kernel:
        def forward(*args: Any) -> tuple[Tensor, Saved]:
            projection = Projection(args)
            x, saved = self.forward(*projection.rest)
            y, kept = projection.forward(x)
            return y, (*projection.args, *kept, *saved)

        def backward(saved: Saved, needs: Needs, dy: Tensor) -> Grads:
            projection = Projection(saved)
            a, thin, *own = projection.rest
            dx, found = projection.input_grad(dy, a, thin)
            grads, x = self.backward(tuple(own), needs[projection.count :], dx, projection.reads_input(needs))
            return *projection.own_grads(needs, dy, x, found), *grads

        return Kernel(forward, backward)


_dequantize = Kernel(lambda *args: (fp8.dequantize(*args), ()), lambda saved, needs, dy: ())


def dequantize(weight: Tensor, scale: Tensor, dtype: torch.dtype, *, run: Run = Run()) -> Tensor:
    return _dequantize(weight, scale, dtype)


OPERATORS: dict[str, Callable[..., Any]] = {"matmul": matmul, "dequantize": dequantize}
