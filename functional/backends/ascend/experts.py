"""Routed experts on torch_npu's operators."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...core.autodiff import Grads, Kernel, Needs, Saved
from ...core.dispatch import Declined
from ...core.run import Run
from ...ops.experts import Dispatch
from .vendor import require_dtype, vendor

MOST_GROUPS, WIDEST_MATRIX = 1024, 65535
MOST_ROWS, MOST_PICKS = (1 << 24) - 2, 512
BY_ROWS, BY_INNER_AXIS = 0, 2  # the operator's `group_type`


def _require_routable(x: Tensor, dispatch: Dispatch) -> None:
    vendor("npu_moe_token_unpermute")
    require_dtype(x)
    if dispatch.slots.numel() > MOST_ROWS or dispatch.slots.shape[1] > MOST_PICKS:
        raise Declined(f"torch_npu cannot route {tuple(dispatch.slots.shape)} picks")


def _copy_to_picks(x: Tensor, order: Tensor, slots: Tensor) -> Tensor:
    # npu_moe_token_permute would sort the picks a second time, and dividing int64 is left to the slow AI CPU.
    return x.index_select(0, order.int() // slots.shape[1])


def _sum_picks(rows: Tensor, order: Tensor, slots: Tensor) -> Tensor:
    # The rows are weighted already, but only the weights' shape tells the operator how many to add.
    return torch.ops.npu.npu_moe_token_unpermute(rows.contiguous(), slots.flatten().int(), rows.new_ones(slots.shape))


def _with_transpose(apply: Callable[..., Tensor], transpose: Callable[..., Tensor]) -> Kernel:
    return Kernel(lambda x, *at: (apply(x, *at), at), lambda at, needs, d_y: (transpose(d_y, *at),))


def permute(x: Tensor, dispatch: Dispatch, *, run: Run = Run()) -> Tensor:
    _require_routable(x, dispatch)
    if not len(x):  # under `sp`, a rank may have nothing but padding
        return x.clone()
    return _with_transpose(_copy_to_picks, _sum_picks)(x, dispatch.order, dispatch.slots)


def combine(rows: Tensor, dispatch: Dispatch, *, run: Run = Run()) -> Tensor:
    _require_routable(rows, dispatch)
    if not len(rows):
        return rows.clone()
    return _with_transpose(_sum_picks, _copy_to_picks)(rows, dispatch.order, dispatch.slots)


def grouped_matmul(rows: Tensor, weight: Tensor, counts: Tensor, *, run: Run = Run()) -> Tensor:
    vendor("npu_grouped_matmul", "group_type", "group_list_type")
    require_dtype(rows, weight)
    if len(weight) > MOST_GROUPS or max(weight.shape[1:]) > WIDEST_MATRIX:
        raise Declined(f"npu_grouped_matmul cannot take experts of shape {tuple(weight.shape)}")
    if not len(rows):  # on a mesh, a rank's experts may get no token
        return rows @ weight[0].T
    return Kernel(_forward, _backward)(rows, weight, counts)


def _multiply(left: Tensor, right: Tensor, counts: Tensor, grouping: int) -> Tensor:
    (product,) = torch.ops.npu.npu_grouped_matmul(
        [left], [right], group_list=counts.long(), split_item=3, group_type=grouping, group_list_type=1
    )
    return product


def _forward(rows: Tensor, weight: Tensor, counts: Tensor) -> tuple[Tensor, Saved]:
    rows, weight = rows.contiguous(), weight.contiguous()
    return _multiply(rows, weight.mT, counts, BY_ROWS), (rows, weight, counts)


def _backward(saved: Saved, needs: Needs, d_y: Tensor) -> Grads:
    (rows, weight, counts), d_y = saved, d_y.contiguous()
    d_rows = _multiply(d_y, weight, counts, BY_ROWS) if needs[0] else None
    if not needs[1]:
        return d_rows, None
    # The vendor does not say what an expert without rows gets.
    d_weight = _multiply(d_y.T, rows, counts, BY_INNER_AXIS).view(weight.shape)
    return d_rows, d_weight.masked_fill_((counts == 0)[:, None, None], 0.0)


OPERATORS = {f.__name__: f for f in (permute, combine, grouped_matmul)}
