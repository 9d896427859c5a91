"""LoRA and FP8 projections with no full-width temporaries, and kernels fused with the projection after them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernel import Grads, Kernel, Needs, Saved
from ..kernels import dequantize as fp8
from ..kernels.tiling import by_token
from ..ops.linear import Params, add_low_rank, then_linear
from ..run import Run


def expanded(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """An FP8 weight is expanded once in each direction, and never kept."""
    return weight if scale is None else fp8.dequantize(weight, scale, dtype)


class _Projection(NamedTuple):
    """`x @ weight.T + x @ a.T @ b.T` on rows [N, in], with its gradients in two steps."""

    weight: Tensor
    scale: Tensor | None
    a: Tensor | None  # [ranks, in]: every adapter of a joined projection shares one thin matmul
    b: Tensor | None  # [out, ranks]

    @classmethod
    def of(cls, params: Params, dtype: torch.dtype) -> "_Projection":
        weight, pairs = params["weight"], list(params.get("lora", {}).values())
        if not pairs:
            return cls(weight, params.get("scale"), None, None)
        a, b = [pair["a"] for pair in pairs], []
        for pair in pairs:
            margins = (0, 0, pair["spec"].start, len(weight) - pair["spec"].start - len(pair["b"]))
            scaled = pair["b"] * pair["spec"].scale
            b.append(torch.nn.functional.pad(scaled, margins) if any(margins) else scaled)
        joined = (a[0], b[0]) if len(pairs) == 1 else (torch.cat(a), torch.cat(b, 1))
        return cls(weight, params.get("scale"), *(factor.to(dtype) for factor in joined))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        weight = expanded(self.weight, self.scale, x.dtype)
        if self.a is None or self.b is None:
            return x @ weight.T, None
        thin = x @ self.a.T
        return (thin @ self.b.T).addmm_(x, weight.T), thin  # the large matmul adds the update as it writes

    def input_grad(self, dy: Tensor, needed: bool = True) -> tuple[Tensor | None, Tensor | None]:
        d_thin = None if self.b is None else dy @ self.b
        if not needed:
            return None, d_thin
        weight = expanded(self.weight, self.scale, dy.dtype)
        return (dy @ weight if d_thin is None or self.a is None else (d_thin @ self.a).addmm_(dy, weight)), d_thin

    def own_grads(self, needs: Needs, dy: Tensor, x: Any, thin: Any, d_thin: Any) -> Grads:
        return (
            dy.T @ x if needs[0] else None,
            None,
            d_thin.T @ x if needs[2] else None,
            dy.T @ thin if needs[3] else None,
        )


_FIELDS = len(_Projection._fields)


def _project_forward(weight: Tensor, scale: Any, a: Any, b: Any, x: Tensor) -> tuple[Tensor, Saved]:
    y, thin = _Projection(weight, scale, a, b).forward(x)
    return y, (weight, scale, a, b, x, thin)


def _project_backward(saved: Saved, needs: Needs, dy: Tensor) -> Grads:
    projection, (x, thin) = _Projection(*saved[:_FIELDS]), saved[_FIELDS:]
    dx, d_thin = projection.input_grad(dy, needs[_FIELDS])
    return *projection.own_grads(needs, dy, x, thin, d_thin), dx


_project = Kernel(_project_forward, _project_backward)


def _drops_out(params: Params, run: Run) -> bool:
    return run.key is not None and any(pair["spec"].dropout for pair in params.get("lora", {}).values())


def matmul(x: Tensor, params: Params, *, run: Run = Run()) -> Tensor:
    if _drops_out(params, run):  # each adapter then reads an input of its own
        frozen = {name: value for name, value in params.items() if name != "lora"}
        return add_low_rank(matmul(x, frozen, run=run), x, params, run)
    return _project(*_Projection.of(params, x.dtype), by_token(x)).unflatten(0, x.shape[:-1])


@dataclass(frozen=True)
class Replaying:
    """A kernel with a result [N, width] that its backward can write again cheaply, so that nothing need keep it.

    `backward(saved, needs, dy, replay)` returns the gradients, and with `replay` that result.
    """

    forward: Callable[..., tuple[Tensor, Saved]]
    backward: Callable[[Saved, Needs, Tensor, bool], tuple[Grads, Tensor | None]]

    def __call__(self, like: Tensor, *args: Any, then: Params | None, run: Run) -> Tensor:
        """Run on `args`, then through the projection `then`. The result has the leading axes of `like` [..., width]."""
        fused = then is not None and then.keys() <= {"weight", "scale", "lora"}
        if then is None or not fused or _drops_out(then, run) or run.decoding:
            return then_linear(self._alone(*args).unflatten(0, like.shape[:-1]), then, run)
        return self._projected(*_Projection.of(then, like.dtype), *args).unflatten(0, like.shape[:-1])

    @cached_property
    def _alone(self) -> Kernel:
        return Kernel(self.forward, lambda saved, needs, dy: self.backward(saved, needs, dy.contiguous(), False)[0])

    @cached_property
    def _projected(self) -> Kernel:
        def forward(*args: Any) -> tuple[Tensor, Saved]:
            x, saved = self.forward(*args[_FIELDS:])
            y, thin = _Projection(*args[:_FIELDS]).forward(x)
            return y, (*args[:_FIELDS], thin, *saved)

        def backward(saved: Saved, needs: Needs, dy: Tensor) -> Grads:
            projection, thin = _Projection(*saved[:_FIELDS]), saved[_FIELDS]
            dx, d_thin = projection.input_grad(dy)
            assert dx is not None
            grads, x = self.backward(saved[_FIELDS + 1 :], needs[_FIELDS:], dx, needs[0] or needs[2])
            return *projection.own_grads(needs, dy, x, thin, d_thin), *grads

        return Kernel(forward, backward)


_dequantize = Kernel(lambda *args: (fp8.dequantize(*args), ()), lambda saved, needs, dy: ())


def dequantize(weight: Tensor, scale: Tensor, dtype: torch.dtype, *, run: Run = Run()) -> Tensor:
    return _dequantize(weight, scale, dtype)


OPERATORS: dict[str, Callable[..., Any]] = {"matmul": matmul, "dequantize": dequantize}
