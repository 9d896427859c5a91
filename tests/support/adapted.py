"""A joined projection with a low-rank update on every part, as a sample for `functional.samples.errors`."""

from itertools import accumulate

import torch

from deltafold.functional.ops.linear import LowRank, matmul


def low_rank_sample(sizes, rank, rows, dtype, device):
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return (torch.randn(shape, generator=generator) / 4).to(device, dtype)

    pairs = {
        f"part{start}": {"a": random(rank, 32), "b": random(size, rank), "spec": LowRank(start, 2.0)}
        for size, start in zip(sizes, accumulate(sizes, initial=0), strict=False)
    }
    return matmul, (random(rows, 32), {"weight": random(sum(sizes), 32), "lora": pairs})
