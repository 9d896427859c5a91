"""A wide and a narrow adapted projection of one input as one node, which reads that input once less each way.

The narrow weight is about as thin as LoRA's `a` factors, so it is stacked under them and shares their matmuls.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..kernel import Grads, Kernel, Needs, Saved
from ..kernels.tiling import by_token
from ..ops.linear import Params
from ..run import Run
from . import REFERENCES
from .cuda_projection import Projection


def _forward(*args: Any) -> tuple[tuple[Tensor, Tensor], Saved]:
    wide = Projection(args)
    narrow, x = Projection(wide.rest), args[-1]
    stacked = torch.cat([*wide.a, *narrow.a, narrow.weight])
    widths = [sum(wide.ranks), sum(narrow.ranks), narrow.weight.shape[0]]
    thin_wide, thin_narrow, base = linear(x, stacked).split_with_sizes(widths, 1)
    y_narrow = base.clone(memory_format=torch.contiguous_format)
    narrow.write_updates(y_narrow, thin_narrow, add=True)
    return (wide.widened(x, thin_wide), y_narrow), (*args, stacked, thin_wide, thin_narrow)


def _backward(saved: Saved, needs: Needs, d_wide: Tensor | None, d_narrow: Tensor | None) -> Grads:
    wide = Projection(saved)
    narrow, trains_wide_weight = Projection(wide.rest), needs[1]
    x, stacked, thin_wide, thin_narrow = narrow.rest
    d_wide = x.new_zeros((len(x), len(wide.weight))) if d_wide is None else d_wide
    d_narrow = x.new_zeros((len(x), len(narrow.weight))) if d_narrow is None else d_narrow
    d_thin_wide, d_b_wide = wide.low_rank_grads(d_wide, thin_wide)
    d_thin_narrow, d_b_narrow = narrow.low_rank_grads(d_narrow, thin_narrow)
    d_thin = torch.cat([d_thin_wide, d_thin_narrow, d_narrow], 1)
    *d_a, d_weight = (d_thin.T @ x).split_with_sizes([*wide.ranks, *narrow.ranks, d_narrow.shape[1]])
    return (
        *wide.as_arguments(d_wide.T @ x if trains_wide_weight else None, d_a[: len(wide.a)], d_b_wide),
        *narrow.as_arguments(d_weight, d_a[len(wide.a) :], d_b_narrow),
        wide.pulled_back(d_wide, stacked, d_thin) if needs[-1] else None,
    )


_pair = Kernel(_forward, _backward)


def linear_pair(x: Tensor, wide: Params, narrow: Params, *, run: Run = Run()) -> tuple[Tensor, Tensor]:
    adapted = all(own.get("lora") and Projection.is_all_of(own, run) for own in (wide, narrow))
    if not adapted or narrow["weight"].dtype != x.dtype or "scale" in narrow:
        return REFERENCES["linear_pair"](x, wide, narrow, run=run)  # the same operators, one by one
    first, second = _pair(*Projection.arguments(wide, x.dtype), *Projection.arguments(narrow, x.dtype), by_token(x))
    leading = x.shape[:-1]
    return first.view(*leading, first.shape[1]), second.view(*leading, second.shape[1])


OPERATORS: dict[str, Callable[..., Any]] = {"linear_pair": linear_pair}
