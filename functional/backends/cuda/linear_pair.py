"""A wide and a narrow projection of one input as one node, in which the wide matmul adds up that input's gradient.

The narrow weight is about as thin as LoRA's `a` factors. Where there are any, it joins them and shares their matmuls.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.autodiff import Grads, Kernel, Needs, Saved
from ...core.dispatch import note_unfused
from ...core.numerics import full_precision
from ...core.run import Run
from ...ops.linear import Params, linear
from ...ops.lora import is_adapted
from ...ops.weight_formats import format_of
from ..triton.matmuls import Matmuls, Weight
from ..triton.tiling import by_token
from . import matmuls
from .projection import Projection, are_plain, shared_input_obstacle


def _plain_forward(x: Tensor, wide: Tensor, narrow: Tensor, products: Matmuls) -> tuple[tuple[Tensor, Tensor], Saved]:
    return (products.forward(x, Weight(wide)), torch.nn.functional.linear(x, narrow)), (x, wide, narrow, products)


def _plain_backward(saved: Saved, needs: Needs, *cotangents: Tensor | None) -> Grads:
    x, wide, narrow, products = saved
    needs_dx, trains_wide, trains_narrow, _ = needs
    d_wide, d_narrow = _or_zeros(cotangents, x, wide, narrow)
    with full_precision(x.device):
        dx = products.input_grad_plus(d_wide, Weight(wide), d_narrow, narrow) if needs_dx else None
    return dx, products.weight_grad(d_wide, x) if trains_wide else None, d_narrow.T @ x if trains_narrow else None


def _or_zeros(cotangents: Sequence[Tensor | None], x: Tensor, *weights: Tensor) -> list[Tensor]:
    pairs = zip(cotangents, weights, strict=True)
    return [x.new_zeros((len(x), len(weight))) if dy is None else dy for dy, weight in pairs]


def _adapted_forward(*args: Any) -> tuple[tuple[Tensor, Tensor], Saved]:
    wide = Projection(args)
    narrow, x = Projection(wide.rest), args[-1]
    stacked = torch.cat([*wide.a, *narrow.a, narrow.weight.held])
    widths = [sum(wide.ranks), sum(narrow.ranks), narrow.weight.shape[0]]
    thin_wide, thin_narrow, base = torch.nn.functional.linear(x, stacked).split_with_sizes(widths, 1)
    y_narrow = base.clone(memory_format=torch.contiguous_format)
    narrow.apply_b(y_narrow, thin_narrow, add=True)
    return (wide.result(x, thin_wide), y_narrow), (*args, stacked, thin_wide, thin_narrow)


def _adapted_backward(saved: Saved, needs: Needs, *cotangents: Tensor | None) -> Grads:
    wide = Projection(saved)
    narrow = Projection(wide.rest)
    x, stacked, thin_wide, thin_narrow = narrow.rest
    d_wide, d_narrow = _or_zeros(cotangents, x, wide.weight.held, narrow.weight.held)
    d_thin_wide, d_b_wide = wide.low_rank_grads(d_wide, thin_wide)
    d_thin_narrow, d_b_narrow = narrow.low_rank_grads(d_narrow, thin_narrow)
    d_thin = torch.cat([d_thin_wide, d_thin_narrow, d_narrow], 1)
    *d_a, d_weight = (d_thin.T @ x).split_with_sizes([*wide.ranks, *narrow.ranks, d_narrow.shape[1]])
    d_wide_weight = wide.matmuls.weight_grad(d_wide, x) if wide.trains_weight(needs) else None
    return (
        *wide.as_arguments(d_wide_weight, d_a[: len(wide.a)], d_b_wide),
        *narrow.as_arguments(d_weight, d_a[len(wide.a) :], d_b_narrow),
        wide.pulled_back(d_wide, stacked, d_thin) if needs[-1] else None,
    )


_plain = Kernel(_plain_forward, _plain_backward)
_adapted = Kernel(_adapted_forward, _adapted_backward)


def _adapted_obstacle(x: Tensor, wide: Params, narrow: Params) -> str | None:
    if not (is_adapted(wide) and is_adapted(narrow)):
        return "it needs adapters on both, or two plain weights outside autocast and transforms"
    if narrow["weight"].dtype != x.dtype or format_of(narrow).quantized:
        return "the narrow weight is not held in the input's dtype"
    return None


def linear_pair(x: Tensor, wide: Params, narrow: Params, run: Run) -> tuple[Tensor, Tensor]:
    """`linear(wide, x)` and `linear(narrow, x)`."""
    if are_plain(x, run, wide, narrow):
        first, second = _plain(by_token(x), wide["weight"], narrow["weight"], matmuls.chosen_by(run))
    elif reason := shared_input_obstacle(x, run, wide, narrow) or _adapted_obstacle(x, wide, narrow):
        note_unfused("GatedDeltaNet's pair of input projections", reason)
        return linear(wide, x, run=run), linear(narrow, x, run=run)
    else:
        arguments = *Projection.arguments(wide, x.dtype, run), *Projection.arguments(narrow, x.dtype, run)
        first, second = _adapted(*arguments, by_token(x))
    return first.view(*x.shape[:-1], first.shape[1]), second.view(*x.shape[:-1], second.shape[1])
