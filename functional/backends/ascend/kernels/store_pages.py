"""New keys and values go into their pages, in one launch that also looks the pages up."""

import triton
import triton.language as tl
from torch import Tensor

from ....ops.cache_place import CachePlace
from .addressing import launch_tasks, padded

WIDEST_BLOCK = 4096


@triton.jit(do_not_specialize=["table_stride", "tasks"])
def store_tokens(
    K, V, Keys, Values, Table, Slots, Positions, k_stride, v_stride, table_stride, tasks,
    PAGE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        token, position = tl.cast(task, tl.int64), tl.load(Positions + task).to(tl.int64)
        page = tl.load(Table + tl.load(Slots + task).to(tl.int64) * table_stride + position // PAGE).to(tl.int64)
        cell = (page * PAGE + position % PAGE) * WIDTH
        for first in range(0, WIDTH, BLOCK):
            at = first + tl.arange(0, BLOCK)
            tl.store(Keys + cell + at, tl.load(K + token * k_stride + at, mask=at < WIDTH), mask=at < WIDTH)
            tl.store(Values + cell + at, tl.load(V + token * v_stride + at, mask=at < WIDTH), mask=at < WIDTH)


def store(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, place: CachePlace) -> None:
    """`k` and `v` are rows [N, Hkv * D] with a stride. The pages are contiguous."""
    (tokens, width), table = k.shape, place.table.contiguous()
    launch_tasks(
        store_tokens, tokens, k, v, keys, values, table, place.token_slots.contiguous(), place.positions.contiguous(),
        k.stride(0), v.stride(0), table.stride(0), tokens,
        PAGE=keys.shape[1], WIDTH=width, BLOCK=min(padded(width), WIDEST_BLOCK),
    )  # fmt: skip
