"""What both encoders are made of: projections with a bias, LayerNorm, and attention inside segments."""

import dataclasses
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ... import functional as F
from ...functional.ops import portable
from ...functional.ops.linear import Params
from ..config import Config


def matrix(config: Config, inputs: int, outputs: int, name: str = "") -> F.Param:
    """An encoder's matrices are never cut by `tp` or `sp`. Only one with a `name` can take LoRA."""
    parts = (F.Part(name, outputs),) if name else ()
    return F.Param((outputs, inputs), ("embed", None), F.normal(config.init_std), parts=parts)


def vector(size: int, value: float = 0.0) -> F.Param:
    return F.Param((size,), (None,), F.constant(value))


def dense_spec(config: Config, inputs: int, outputs: int, name: str = "") -> Params:
    return {"weight": matrix(config, inputs, outputs, name), "bias": vector(outputs)}


def dense_specs(config: Config, **sizes: tuple[int, int]) -> Params:
    """A projection that LoRA can adapt for each name, from its inputs and outputs."""
    return {name: dense_spec(config, *pair, name) for name, pair in sizes.items()}


def norm_spec(size: int) -> Params:
    return {"weight": vector(size, 1.0), "bias": vector(size)}


def table_spec(config: Config, rows: int, size: int) -> Params:
    return {"weight": F.Param((rows, size), ("vocab", "embed"), F.normal(config.init_std))}


def dense(params: Params, x: Tensor, run: F.Run) -> Tensor:
    if params.keys() == {"weight", "bias"}:  # the matmul adds the bias as it writes, which spares a pass
        return torch.nn.functional.linear(x, params["weight"], params["bias"].to(x.dtype))
    return F.linear(params, x, run=run).to(x.dtype)


def layer_norm(params: Params, x: Tensor, eps: float) -> Tensor:
    return portable.layer_norm(x, params["weight"], params["bias"], eps)


def segments(lengths: Sequence[int], device: torch.device, bidirectional: bool = False) -> F.Context:
    """Sequences with no padding between them. Equal ones get a row each, which lets attention use its dense kernels."""
    bounds = list(accumulate(lengths, initial=0))
    rows = len(lengths) if len(set(lengths)) == 1 else 1
    context = F.Context.build(rows, bounds[-1] // rows, bounds, range(len(lengths)))
    return dataclasses.replace(context.to(device), bidirectional=bidirectional)


def from_row(run: F.Run, row: int) -> F.Run:
    """`run` for rows that start at this one of the step's, so that LoRA's dropout is the same for any split."""
    return dataclasses.replace(run, first_token=row)
