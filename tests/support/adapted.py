"""Projections, most with a low-rank update on every part, as samples for `operator_calls.errors`."""

from dataclasses import replace
from itertools import accumulate

import torch

from deltafold import functional as F
from deltafold import models
from deltafold.functional.core.dispatch import resolve
from deltafold.functional.ops.linear import matmul
from deltafold.functional.ops.lora import LowRank


def feed_forward(x, gate_up, down, *, run):
    return models.MLP.apply(None, {"gate_up": gate_up, "down": down}, x, None, run)


def linear_pair(x, wide, narrow, *, run):
    if resolve(run.backend, x.device.type) != "triton":
        return F.linear(wide, x, run=run), F.linear(narrow, x, run=run)
    from deltafold.functional.backends.cuda.linear_pair import linear_pair

    return linear_pair(x, wide, narrow, run)


def _random(dtype, device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: (torch.randn(shape, generator=generator) / shape[-1] ** 0.5).to(device, dtype)


def _adapted(random, sizes, inputs, rank, scale):
    pairs = {
        f"part{start}": {"a": random(rank, inputs), "b": random(size, rank), "spec": LowRank(start, scale)}
        for size, start in zip(sizes, accumulate(sizes, initial=0), strict=False)
    }
    return {"weight": random(sum(sizes), inputs), "lora": pairs}


def low_rank_sample(sizes, rank, rows, dtype, device):
    random = _random(dtype, device)
    return matmul, (8 * random(rows, 32), _adapted(random, sizes, 32, rank, 2.0))


def dropout_sample(sizes, inputs, rank, rows, dtype, device, first_column=0):
    """With another rate and other masks for each update, and rows that start inside the step."""
    random = _random(dtype, device)
    params = _adapted(random, sizes, inputs, rank, 2.0)
    for number, update in enumerate(params["lora"].values()):
        update["spec"] = replace(update["spec"], dropout=0.4 / (number + 1), salt=number, first_column=first_column)

    def dropped(x, params, *, run):
        return matmul(x, params, run=replace(run, key=11, first_token=1234))

    return dropped, (inputs**0.5 * random(rows, inputs), params)


def feed_forward_sample(size, rank, rows, dtype, device):
    random = _random(dtype, device)
    gate_up, down = _adapted(random, (size, size), 256, rank, 2.0), _adapted(random, (256,), size, rank, 0.5)
    return feed_forward, (16 * random(rows, 256), gate_up, down)


def plain_feed_forward_sample(width, size, rows, dtype, device):
    random = _random(dtype, device)
    weights = {"weight": random(2 * size, width)}, {"weight": random(width, size)}
    return feed_forward, (width**0.5 * random(rows, width), *weights)


def pair_sample(sizes, narrow_sizes, rank, rows, dtype, device):
    random = _random(dtype, device)
    wide, narrow = _adapted(random, sizes, 64, rank, 2.0), _adapted(random, narrow_sizes, 64, rank, 0.5)
    return linear_pair, (8 * random(rows, 64), wide, narrow)
