"""A projection with its LoRA updates, in a number of launches that barely grows with the number of updates.

The updates' A matrices are stacked, and their B matrices become the blocks of one matrix. All of them then share each
thin matmul, and no operand is a run of columns, which torch_npu would copy first.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ...core.autodiff import Grads, Kernel, Needs, Saved
from ...core.capture import fold_key
from ...core.numerics import autocasting
from ...core.run import Run
from ...ops.dropout import dropout
from ...ops.linear import Params
from ...ops.lora import LowRank, drops_out, low_rank_updates
from ...ops.weight_formats import dense_weight
from ..triton.gpus import require_fp8_matmuls
from .vendor import FLOATS


@dataclass(frozen=True)
class _Updates:
    specs: Sequence[LowRank]
    ranks: Sequence[int]
    rows: Sequence[int]
    run: Run
    drops: bool

    def blocks(self, joined: Tensor) -> Iterator[tuple[Tensor, float]]:
        """Each update's block of a matrix [out, all ranks], and its scale."""
        for spec, rows, columns in zip(self.specs, self.rows, joined.split(list(self.ranks), 1), strict=True):
            yield columns.narrow(0, spec.start, rows), spec.scale

    def join(self, factors: Sequence[Tensor], weight: Tensor) -> Tensor:
        """The B matrices as one, each times its scale."""
        is_one_block = list(self.rows) == [len(weight)]
        joined = (weight.new_empty if is_one_block else weight.new_zeros)((len(weight), sum(self.ranks)))
        for factor, (block, scale) in zip(factors, self.blocks(joined), strict=True):
            torch.mul(factor, scale, out=block)
        return joined

    def masks(self, a: Tensor) -> Iterator[tuple[Any, Tensor]]:
        """Each update's dropout as a function, and its rows of the stacked `a`."""
        assert self.run.key is not None
        for spec, factor in zip(self.specs, a.split(list(self.ranks)), strict=True):
            key = fold_key(self.run.key, spec.salt)
            yield partial(dropout, rate=spec.dropout, key=key, first_row=self.run.first_token, run=self.run), factor


def _joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def _forward(x: Tensor, weight: Tensor, updates: _Updates, *factors: Tensor) -> tuple[Tensor, Saved]:
    a, b = _joined(factors[::2]).to(x.dtype), updates.join(factors[1::2], weight)
    thin = _joined([drop(x) @ factor.T for drop, factor in updates.masks(a)], 1) if updates.drops else x @ a.T
    return (x @ weight.T).addmm_(thin, b.T), (x, weight, updates, a, b, thin)


def _backward(saved: Saved, needs: Needs, d_y: Tensor) -> Grads:
    x, weight, updates, a, b, thin = saved
    d_y = d_y.contiguous()
    d_thin, d_x = d_y @ b, d_y @ weight if needs[0] else None
    if updates.drops:  # each mask is drawn again, so that no dropped copy of the input is kept
        d_a = []
        for (drop, factor), columns in zip(updates.masks(a), d_thin.split(list(updates.ranks), 1), strict=True):
            columns = columns.contiguous()
            d_a.append(columns.T @ drop(x))
            if d_x is not None:
                d_x += drop(columns @ factor)
    else:
        d_a = list((d_thin.T @ x).split(list(updates.ranks)))
        if d_x is not None:
            d_x.addmm_(d_thin, a)
    d_b = [block * scale for block, scale in updates.blocks(d_y.T @ thin)]
    return d_x, d_y.T @ x if needs[1] else None, None, *chain.from_iterable(zip(d_a, d_b, strict=True))


def matmul(x: Tensor, params: Params, *, run: Run = Run()) -> Tensor:
    if run.matmul:
        require_fp8_matmuls(x.device)
        return NotImplemented
    updates, drops = low_rank_updates(params), drops_out(params, run)
    specs = [update["spec"] for update in updates]
    # Under `tp`, a rank's masks are columns of wider ones.
    shifted_masks = drops and any(spec.first_column for spec in specs)
    if not updates or not x.numel() or x.dtype not in FLOATS or autocasting(x.device) or shifted_masks:
        return NotImplemented
    rows, ranks = zip(*(update["b"].shape for update in updates), strict=True)
    y = Kernel(_forward, _backward)(
        x.reshape(-1, x.shape[-1]), dense_weight(params, x.dtype, run), _Updates(specs, ranks, rows, run, drops),
        *(update[name] for update in updates for name in "ab"),
    )  # fmt: skip
    return y.view(*x.shape[:-1], -1)


OPERATORS = {"matmul": matmul}
