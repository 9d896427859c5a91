"""For inference, the embedding and the LM head stay split over `tp`: these hooks look tokens up and join the logits."""

from functools import partial

import torch
from torch import Tensor

from ...functional.core.tree import Tree
from ...functional.ops.linear import Around, Params, check_ids
from ..comm.collectives import Group, all_gather, all_reduce
from .exchange import MeshExchange


def split_table(group: Group, rows: Tensor) -> Params:
    """The table for `F.embed` and `F.linear` of which this rank holds an equal run of `rows`."""
    return {"weight": rows, "exchange": Around(after=partial(_join_logits, group), lookup=partial(_look_up, group))}


def whole_table(exchange: MeshExchange, params: Tree) -> Tree:
    """`fetch` for local parameters, of which only a split vocabulary is not ready for every use."""
    if isinstance(params, dict) and params.get("exchange", Around()).lookup is not None:
        return {"weight": all_gather(exchange.mesh.tensor, params["weight"]).flatten(0, 1)}
    return params


def _join_logits(group: Group, logits: Tensor) -> Tensor:
    return all_gather(group, logits).movedim(0, -2).flatten(-2)


def _look_up(group: Group, weight: Tensor, tokens: Tensor) -> Tensor:
    check_ids(tokens, len(weight) * group.size, "token id")
    rows = tokens - group.index * len(weight)
    held = rows.clamp(0, len(weight) - 1)
    return all_reduce(group, torch.where((held == rows)[..., None], torch.nn.functional.embedding(held, weight), 0.0))
