"""Collectives on one group of ranks, and their differentiable forms.

A `Group` starts a collective at once, and returns a function that waits for its result. Each differentiable collective
is a linear map of all ranks' tensors, and its backward is that map's transpose.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function

from ...functional.core.dispatch import say_once
from ...functional.core.native import on_ascend

Pending = Callable[[], Tensor]
_SIZES_THAT_HCCL_EXCLUDES = (3, 5, 6, 7)

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass(frozen=True)
class Group:
    """`index` is this rank's place among `size`. `on_host` marks gloo, which is given host tensors only."""

    handle: Any
    size: int
    index: int
    on_host: bool

    def _start(self, collective: Callable[..., Any], out: Tensor, *inputs: Tensor, **options: Any) -> Pending:
        staged = out
        if self.on_host and out.device.type != "cpu":
            staged = torch.empty_like(out, device="cpu") if inputs else out.cpu()
            inputs = tuple(tensor.cpu() for tensor in inputs)
        work = collective(staged, *inputs, group=self.handle, async_op=True, **options)

        def wait() -> Tensor:
            work.wait()
            return out if staged is out else out.copy_(staged)

        return wait

    def _warn_of_excluded_size(self, x: Tensor) -> None:
        if self.size in _SIZES_THAT_HCCL_EXCLUDES and on_ascend(x) and not self.on_host:
            say_once(
                f"torch_npu lists all-gather and reduce-scatter among {self.size} ranks as unsupported. Try them with "
                f"`deltafold doctor --check --nproc {self.size}`, or give fsdp, sp and tp 2, 4, 8 or more ranks."
            )

    def all_reduce(self, x: Tensor) -> Pending:
        """Overwrite the contiguous `x` with its sum over the ranks."""
        return self._start(dist.all_reduce, x) if self.size > 1 else lambda: x

    def broadcast(self, x: Tensor, source: int) -> Pending:
        """Overwrite the contiguous `x` with that of the mesh's rank `source`."""
        return self._start(dist.broadcast, x, src=source) if self.size > 1 else lambda: x

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Pending:
        """Every rank's `x`, stacked: [size, ...]. `x` may be this rank's row of `out`."""
        self._warn_of_excluded_size(x)
        stacked = x.new_empty(self.size, *x.shape) if out is None else out
        wait = self._start(_all_gather, stacked.view(-1), x.reshape(-1))
        return lambda: wait().view(stacked.shape)

    def reduce_scatter(self, x: Tensor) -> Pending:
        """The sum over the ranks of their `x[index]`, for `x` [size, ...]."""
        if self.on_host:  # gloo would all-reduce the whole of x, which moves twice the bytes
            received = self.all_to_all(x)
            return lambda: _sum_rows(received())
        self._warn_of_excluded_size(x)
        shape = x.shape[1:]
        wait = self._start(_reduce_scatter, x.new_empty(shape.numel()), x.reshape(-1))
        return lambda: wait().view(shape)

    def all_to_all(self, x: Tensor, send: Sequence[int] | None = None, receive: Sequence[int] | None = None) -> Pending:
        """Scatter the rows of `x` to the ranks, evenly or in runs of `send`, and take theirs in runs of `receive`."""
        out = x.new_empty(len(x) if receive is None else sum(receive), *x.shape[1:])
        return self._start(
            dist.all_to_all_single, out, x.contiguous(), output_split_sizes=receive, input_split_sizes=send
        )


def _sum_rows(x: Tensor) -> Tensor:
    return x[0] + x[1] if len(x) == 2 else x.sum(0)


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


def uneven_all_to_all(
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
