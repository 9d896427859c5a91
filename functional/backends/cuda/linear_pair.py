"""A wide and a narrow projection of one input as one node, in which the wide matmul adds up that input's gradient.

The narrow weight is about as thin as LoRA's `a` factors. Where there are any, it joins them and shares their matmuls.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...core.autodiff import Grads, Kernel, Needs, Saved
from ...core.dispatch import REFERENCES
from ...core.numerics import full_precision
from ...core.run import Run
from ...ops.linear import Params
from ..triton.tiling import by_token
from .projection import Projection, are_plain


def _plain_forward(x: Tensor, wide: Tensor, narrow: Tensor) -> tuple[tuple[Tensor, Tensor], Saved]:
    return (linear(x, wide), linear(x, narrow)), (x, wide, narrow)


def _plain_backward(saved: Saved, needs: Needs, *cotangents: Tensor | None) -> Grads:
    x, wide, narrow = saved
    d_wide, d_narrow = _or_zeros(cotangents, x, wide, narrow)
    with full_precision(x.device):
        dx = (d_narrow @ narrow).addmm_(d_wide, wide) if needs[0] else None
    return dx, d_wide.T @ x if needs[1] else None, d_narrow.T @ x if needs[2] else None


def _or_zeros(cotangents: Sequence[Tensor | None], x: Tensor, *weights: Tensor) -> list[Tensor]:
    pairs = zip(cotangents, weights, strict=True)
    return [x.new_zeros((len(x), len(weight))) if dy is None else dy for dy, weight in pairs]


def _adapted_forward(*args: Any) -> tuple[tuple[Tensor, Tensor], Saved]:
    wide = Projection(args)
    narrow, x = Projection(wide.rest), args[-1]
    stacked = torch.cat([*wide.a, *narrow.a, narrow.weight])
    widths = [sum(wide.ranks), sum(narrow.ranks), narrow.weight.shape[0]]
    thin_wide, thin_narrow, base = linear(x, stacked).split_with_sizes(widths, 1)
    y_narrow = base.clone(memory_format=torch.contiguous_format)
    narrow.write_updates(y_narrow, thin_narrow, add=True)
    return (wide.widened(x, thin_wide), y_narrow), (*args, stacked, thin_wide, thin_narrow)


def _adapted_backward(saved: Saved, needs: Needs, *cotangents: Tensor | None) -> Grads:
    wide = Projection(saved)
    narrow, trains_wide_weight = Projection(wide.rest), needs[1]
    x, stacked, thin_wide, thin_narrow = narrow.rest
    d_wide, d_narrow = _or_zeros(cotangents, x, wide.weight, narrow.weight)
    d_thin_wide, d_b_wide = wide.low_rank_grads(d_wide, thin_wide)
    d_thin_narrow, d_b_narrow = narrow.low_rank_grads(d_narrow, thin_narrow)
    d_thin = torch.cat([d_thin_wide, d_thin_narrow, d_narrow], 1)
    *d_a, d_weight = (d_thin.T @ x).split_with_sizes([*wide.ranks, *narrow.ranks, d_narrow.shape[1]])
    return (
        *wide.as_arguments(d_wide.T @ x if trains_wide_weight else None, d_a[: len(wide.a)], d_b_wide),
        *narrow.as_arguments(d_weight, d_a[len(wide.a) :], d_b_narrow),
        wide.pulled_back(d_wide, stacked, d_thin) if needs[-1] else None,
    )


_plain = Kernel(_plain_forward, _plain_backward)
_adapted = Kernel(_adapted_forward, _adapted_backward)


def linear_pair(x: Tensor, wide: Params, narrow: Params, *, run: Run = Run()) -> tuple[Tensor, Tensor]:
    adapted = all(own.get("lora") and Projection.is_all_of(own, run) for own in (wide, narrow))
    if are_plain(x, run, wide, narrow):
        first, second = _plain(by_token(x), wide["weight"], narrow["weight"])
    elif adapted and narrow["weight"].dtype == x.dtype and "scale" not in narrow:
        arguments = *Projection.arguments(wide, x.dtype), *Projection.arguments(narrow, x.dtype)
        first, second = _adapted(*arguments, by_token(x))
    else:
        return REFERENCES["linear_pair"](x, wide, narrow, run=run)  # the same operators, one by one
    return first.view(*x.shape[:-1], first.shape[1]), second.view(*x.shape[:-1], second.shape[1])


OPERATORS: dict[str, Callable[..., Any]] = {"linear_pair": linear_pair}
