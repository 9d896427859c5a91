"""LoRA and quantised projections with no full-width temporaries, and kernels fused with the projection after them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ...core.autodiff import Grads, Kernel, Needs, Saved
from ...core.capture import fold_key
from ...core.compat import transforming
from ...core.dispatch import note_unfused
from ...core.numerics import autocasting
from ...core.run import Run
from ...ops.linear import Params, linear
from ...ops.lora import LowRank, add_low_rank, drops_out, is_adapted, low_rank_updates
from ...ops.weight_formats import weight_entries
from ..triton.matmuls import Matmuls, Weight
from ..triton.tiling import by_token
from . import matmuls
from .kernels import dequantize as fp8
from .kernels import low_rank, low_rank_dropout


def are_plain(x: Tensor, run: Run, *projections: Params) -> bool:
    """Whether each `linear` of `x` would be one matmul in its dtype, with no decoding, and no transform to batch it."""
    alone = all(params.keys() == {"weight"} and params["weight"].dtype == x.dtype for params in projections)
    return alone and not (run.decoding or transforming() or autocasting(x.device))


def obstacle(x: Tensor, run: Run, *projections: Params) -> str | None:
    """Why a node cannot take these projections of a tensor like `x` in: what else `linear` would do with them."""
    for params in projections:
        if "bias" in params:
            return "a projection has a bias"
        if "exchange" in params:
            return "ranks exchange a projection's input or result"
        if reason := _dropout_obstacle(x, params, run):
            return reason
    return None


def shared_input_obstacle(x: Tensor, run: Run, *projections: Params) -> str | None:
    """The same for a node in which all low-rank updates read one input."""
    if any(drops_out(params, run) for params in projections):
        return "LoRA has dropout"
    return obstacle(x, run, *projections)


def _dropout_obstacle(x: Tensor, params: Params, run: Run) -> str | None:
    if not drops_out(params, run):
        return None
    rank = max(len(update["a"]) for update in low_rank_updates(params))
    if x.element_size() == 2 and x.numel() and rank <= low_rank_dropout.HIGHEST_RANK and not autocasting(x.device):
        return None
    return f"LoRA's dropout needs 16 bits outside autocast, and a rank up to {low_rank_dropout.HIGHEST_RANK}"


class Projection:
    """`x @ weight.T` plus its low-rank updates, on rows [N, in], with its gradients in two steps.

    It passes through a kernel as the flat arguments `form, weight, *side leaves, a, b, a, b, ...`, because walking a
    tree for each node would cost too much host time. The updates are written first, and the large matmul adds them as
    it writes, so nothing as wide as the result is read or added apart.
    """

    def __init__(self, args: Sequence[Any]) -> None:
        """Read one projection from the front of a node's arguments. Those after it are in `rest`."""
        held_as, specs, products, masks = args[0]
        self._masks: tuple[low_rank_dropout.Mask, ...] = masks  # one for each update, or none without dropout
        self.specs: tuple[LowRank, ...] = specs
        self.matmuls: Matmuls = products
        self._first_factor = 2 + len(held_as.side_leaves)
        self.count = self._first_factor + 2 * len(specs)
        self.args, self.rest = tuple(args[: self.count]), tuple(args[self.count :])
        self.weight = Weight(args[1], held_as, self.args[2 : self._first_factor])
        self.a, self.b = self.args[self._first_factor :: 2], self.args[self._first_factor + 1 :: 2]
        self.ranks = [b.shape[1] for b in self.b]

    @staticmethod
    def arguments(params: Params, dtype: torch.dtype, run: Run) -> list[Any]:
        updates, weight = low_rank_updates(params), Weight.of(params)
        factors = [x if x.dtype == dtype else x.to(dtype) for update in updates for x in (update["a"], update["b"])]
        specs, masks = tuple([update["spec"] for update in updates]), []
        if run.key is not None and drops_out(params, run):
            for spec in specs:
                key = fold_key(run.key, spec.salt)
                masks.append(low_rank_dropout.Mask(spec.dropout, key, run.first_token, spec.first_column))
        form = weight.held_as, specs, matmuls.chosen_by(run), tuple(masks)
        return [form, weight.held, *weight.side, *factors]

    def as_arguments(
        self, d_weight: Tensor | None, d_a: Sequence[Tensor | None], d_b: Sequence[Tensor | None]
    ) -> Grads:
        """Gradients in the order of `arguments`."""
        return [None, d_weight, *[None] * len(self.weight.side), *chain.from_iterable(zip(d_a, d_b, strict=True))]

    def trains_weight(self, needs: Needs) -> bool:
        """`needs` starts at this projection's arguments."""
        return needs[1]

    def trains_factors(self, needs: Needs) -> bool:
        return any(needs[self._first_factor : self.count])

    def _updates(self, wide: Tensor, thin: Tensor) -> Iterator[tuple[float, Tensor, Tensor, Tensor]]:
        """Each update's scale, its `b`, and its columns of an [N, out] and of an [N, ranks] tensor."""
        if len(self.b) == 1 and self.b[0].shape[0] == wide.shape[1]:
            yield self.specs[0].scale, self.b[0], wide, thin
            return
        for spec, b, columns in zip(self.specs, self.b, thin.split_with_sizes(self.ranks, 1), strict=True):
            yield spec.scale, b, wide.narrow(1, spec.start, b.shape[0]), columns

    def apply_a(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Every update's `a`, stacked, and `thin = x @ a.T`: without dropout, all updates share one thin matmul."""
        a = self.a[0] if len(self.a) == 1 else torch.cat(self.a)
        if not self._masks:
            return a, torch.nn.functional.linear(x, a)
        thin = x.new_empty((len(x), len(a)))
        for factor, mask, columns in self._masked(thin):
            low_rank_dropout.forward(x, factor, mask, columns)
        return a, thin

    def _masked(self, thin: Tensor) -> Iterator[tuple[Tensor, low_rank_dropout.Mask, Tensor]]:
        """Each update's `a`, its mask, and its columns of an [N, ranks] tensor."""
        return zip(map(Tensor.contiguous, self.a), self._masks, thin.split_with_sizes(self.ranks, 1), strict=True)

    def apply_b(self, y: Tensor, thin: Tensor, add: bool = False) -> None:
        """Put each update into its columns of `y`."""
        for scale, b, y_part, thin_part in self._updates(y, thin):
            y_part.addmm_(thin_part, b.T, beta=int(add), alpha=scale)

    def result(self, x: Tensor, thin: Tensor) -> Tensor:
        """The result, given `thin = x @ a.T`."""
        outputs = self.weight.shape[0]
        if self.matmuls.adds_low_rank(self.weight, thin.shape[1]):
            stacked = thin.new_zeros(thin.shape[1], outputs).T
            for spec, b, columns in zip(self.specs, self.b, stacked.split_with_sizes(self.ranks, 1), strict=True):
                torch.mul(b, spec.scale, out=columns.narrow(0, spec.start, len(b)))
            return self.matmuls.forward_plus(x, self.weight, thin, stacked)
        covered = sum(b.shape[0] for b in self.b) == outputs
        y = (x.new_empty if covered else x.new_zeros)((x.shape[0], outputs))
        self.apply_b(y, thin)
        return self.matmuls.forward(x, self.weight, add_to=y)

    def forward(self, x: Tensor) -> tuple[Tensor, Saved]:
        """The result, and two tensors for the backward."""
        if not self.specs:
            return self.matmuls.forward(x, self.weight), (None, None)
        a, thin = self.apply_a(x)
        return self.result(x, thin), (a, thin)

    def low_rank_grads(self, dy: Tensor, thin: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The gradients of `thin` and of each `b`."""
        if self._fits_one_pass(dy):
            return low_rank.backward(dy, self.b, thin, self.specs[0].scale)
        d_thin = torch.empty_like(thin)
        for scale, b, dy_part, d_thin_part in self._updates(dy, d_thin):
            d_thin_part.addmm_(dy_part, b, beta=0, alpha=scale)
        d_b = [
            b.new_empty(b.shape).addmm_(dy_part.T, thin_part, beta=0, alpha=scale)
            for scale, b, dy_part, thin_part in self._updates(dy, thin)
        ]
        return d_thin, d_b

    def _fits_one_pass(self, dy: Tensor) -> bool:
        """Whether the updates fill the columns in whole blocks, with one low rank and one scale."""
        end = 0
        for spec, b, rank in zip(self.specs, self.b, self.ranks, strict=True):
            if (spec.start, spec.scale, rank) != (end, self.specs[0].scale, self.ranks[0]):
                return False
            end += b.shape[0]
            if end % low_rank.COLUMNS:
                return False
        return end == dy.shape[1] and self.ranks[0] <= low_rank.HIGHEST_RANK and dy.itemsize == 2 and dy.numel() > 0

    def pulled_back(self, dy: Tensor, a: Tensor, d_thin: Tensor) -> Tensor:
        """The gradient of `x`, given that of `thin = x @ a.T`."""
        if not self._masks:
            return self.matmuls.input_grad_plus(dy, self.weight, d_thin, a)
        dx = dy.new_empty((len(dy), a.shape[1]))
        for number, (factor, mask, columns) in enumerate(self._masked(d_thin)):
            low_rank_dropout.input_grad(columns, factor, mask, dx, add=number > 0)
        return self.matmuls.input_grad(dy, self.weight, add_to=dx)

    def input_grad(self, dy: Tensor, a: Any, thin: Any, needed: bool = True) -> tuple[Any, Any]:
        """The gradient of `x`, and those of `thin` and each `b`, which `parameter_grads` needs."""
        if not self.specs:
            return self.matmuls.input_grad(dy, self.weight) if needed else None, None
        d_thin, d_b = self.low_rank_grads(dy, thin)
        return self.pulled_back(dy, a, d_thin) if needed else None, (d_thin, d_b)

    def parameter_grads(self, needs: Needs, dy: Tensor, x: Any, low_rank_grads: Any) -> Grads:
        d_weight = self.matmuls.weight_grad(dy, x) if self.trains_weight(needs) else None
        if not self.trains_factors(needs):
            return self.as_arguments(d_weight, [None] * len(self.a), [None] * len(self.b))
        d_thin, d_b = low_rank_grads
        if self._masks:
            d_a = [low_rank_dropout.factor_grad(columns, x, mask) for _, mask, columns in self._masked(d_thin)]
            return self.as_arguments(d_weight, d_a, d_b)
        return self.as_arguments(d_weight, (d_thin.T @ x).split_with_sizes(self.ranks), d_b)


def _project_forward(*args: Any) -> tuple[Tensor, Saved]:
    y, kept = Projection(args).forward(args[-1])
    return y, (*args, *kept)


def _project_backward(saved: Saved, needs: Needs, dy: Tensor) -> Grads:
    projection = Projection(saved)
    x, a, thin = projection.rest
    dx, low_rank_grads = projection.input_grad(dy, a, thin, needs[-1])
    return *projection.parameter_grads(needs, dy, x, low_rank_grads), dx


_project = Kernel(_project_forward, _project_backward)


def _without_gradient(x: Tensor, params: Params, products: Matmuls) -> Tensor:
    y, rows = products.forward(x, Weight.of(params)), x.shape[:-1].numel()
    for update in low_rank_updates(params):
        spec, b = update["spec"], update["b"].to(x.dtype)
        thin = products.forward(x, Weight(update["a"].to(x.dtype)))
        y.view(rows, -1).narrow(1, spec.start, len(b)).addmm_(thin.view(rows, -1), b.T, alpha=spec.scale)
    return y


def matmul(x: Tensor, params: Params, *, run: Run = Run()) -> Tensor:
    if run.decoding:
        return _without_gradient(x, params, matmuls.chosen_by(run))
    if not (is_adapted(params) or Weight.of(params).held_as.quantized or run.matmul):
        return NotImplemented
    if reason := _dropout_obstacle(x, params, run):
        note_unfused("LoRA", reason)
        return add_low_rank(linear(weight_entries(params), x, run=run), x, params, run)
    y = _project(*Projection.arguments(params, x.dtype, run), by_token(x))
    return y.view(*x.shape[:-1], y.shape[1])


@dataclass(frozen=True)
class Replaying:
    """A kernel with a result [N, width] that its backward can write again cheaply, so that nothing need keep it.

    `backward(saved, needs, dy, replay)` returns the gradients, and with `replay` that result.
    """

    name: str
    forward: Callable[..., tuple[Tensor, Saved]]
    backward: Callable[[Saved, Needs, Tensor, bool], tuple[Grads, Tensor | None]]

    def __call__(self, like: Tensor, *args: Any, then: Params | None, run: Run) -> Tensor:
        """Run on `args`, then through the projection `then`. The result has the leading axes of `like` [..., width]."""
        if then is not None and not run.decoding:
            if (reason := obstacle(like, run, then)) is None:
                y = self._projected(*Projection.arguments(then, like.dtype, run), *args)
                return y.unflatten(0, like.shape[:-1])
            note_unfused(f"the projection after {self.name}", reason)
        y = self._alone(*args).unflatten(0, like.shape[:-1])
        return y if then is None else linear(then, y, run=run)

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
            a, thin, *kernel_saved = projection.rest
            dx, low_rank_grads = projection.input_grad(dy, a, thin)
            replay = projection.trains_weight(needs) or projection.trains_factors(needs)
            grads, x = self.backward(tuple(kernel_saved), needs[projection.count :], dx, replay)
            return *projection.parameter_grads(needs, dy, x, low_rank_grads), *grads

        return Kernel(forward, backward)


_dequantize = Kernel(lambda *args: (fp8.dequantize(*args), ()), lambda saved, needs, dy: ())


def dequantize(weight: Tensor, scale: Tensor, dtype: torch.dtype, *, run: Run = Run()) -> Tensor:
    return _dequantize(weight, scale, dtype)


OPERATORS: dict[str, Callable[..., Any]] = {"matmul": matmul, "dequantize": dequantize}
