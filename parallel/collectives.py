"""Differentiable collectives. Each is a linear map of all ranks' tensors, and its backward is that map's transpose."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .groups import Group

Map = Callable[..., Any]


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, apply: Map, transpose: Map, *tensors: Tensor) -> Any:
        ctx.transpose = transpose
        return apply(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.transpose(*cotangents)
        return None, None, *(grads if isinstance(grads, tuple) else (grads,))


def all_reduce(group: Group, x: Tensor) -> Tensor:
    def total(x: Tensor) -> Tensor:
        return group.all_reduce(x.clone(memory_format=torch.contiguous_format))()

    return x if group.size == 1 else _Linear.apply(total, total, x)


def all_gather(group: Group, x: Tensor) -> Tensor:
    """[...] -> [ranks, ...]."""
    if group.size == 1:
        return x[None]
    return _Linear.apply(lambda x: group.all_gather(x)(), lambda dy: group.reduce_scatter(dy)(), x)


def all_to_all(group: Group, x: Tensor) -> Tensor:
    """Send `x[r]` to rank r, and stack what arrives: [ranks, ...] -> [ranks, ...]."""

    def swap(x: Tensor) -> Tensor:
        return group.all_to_all(x)()

    return _Linear.apply(swap, swap, x)


def deal(
    group: Group, send: Sequence[int], receive: Sequence[int], meanwhile: Callable[[], None], *tensors: Tensor
) -> tuple[Tensor, ...]:
    """An uneven all-to-all of each tensor's rows. `meanwhile` runs while they travel, in the backward too."""

    def between(send: Sequence[int], receive: Sequence[int]) -> Map:
        def move(*tensors: Tensor) -> tuple[Tensor, ...]:
            arrivals = [group.all_to_all(tensor, send, receive) for tensor in tensors]
            meanwhile()
            return tuple(wait() for wait in arrivals)

        return move

    return _Linear.apply(between(send, receive), between(receive, send), *tensors)


def reorder(x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """`x[order]` for a permutation, whose backward is then a gather as well."""
    return _Linear.apply(lambda x: x.index_select(0, order), lambda dy: dy.index_select(0, inverse), x)
