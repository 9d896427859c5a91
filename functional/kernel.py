"""Join a hand-written forward and backward into a function that every transform accepts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .node import NO_SECOND_DERIVATIVE, as_node, transforming

Saved = tuple[Any, ...]
Needs = Sequence[bool]
Grads = Sequence[Tensor | None]


@dataclass(frozen=True)
class Kernel:
    """A differentiable function from two halves that only ever see plain tensors.

    `forward(*args)` returns `(result, saved)`: a tensor or a tuple of tensors, and a tuple for the backward.
    `backward(saved, needs, *cotangents)` returns the gradients of the leading arguments, in order. `needs[i]` says
    whether argument `i` wants one; the cotangent of an unused result is `None`. Second derivatives raise.
    """

    forward: Callable[..., tuple[Any, Saved]]
    backward: Callable[..., Grads]

    def __call__(self, *args: Any) -> Any:
        if transforming():
            return as_node(partial(_Apply.apply, self), *args)
        return _Apply.apply(self, *args) if torch.is_grad_enabled() else self.forward(*args)[0]


class _Apply(Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, *args: Any) -> Any:
        result, saved = kernel.forward(*args)
        ctx.kernel = kernel
        ctx.constants = [None if isinstance(value, Tensor) else value for value in saved]
        ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in saved])
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(NO_SECOND_DERIVATIVE)
        needs = ctx.needs_input_grad[1:]
        grads: Grads = ()
        if any(cotangent is not None for cotangent in cotangents):
            pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
            grads = ctx.kernel.backward(tuple([c if t is None else t for t, c in pairs]), needs, *cotangents)
        if any(needs[len(grads) :]) and grads:
            raise NotImplementedError(f"this kernel has gradients only for its first {len(grads)} arguments")
        return None, *[grads[index] if need and grads else None for index, need in enumerate(needs)]
