"""LoRA as a transformation of the parameter tree.

An adapter mirrors the parameters, with `{"lora": {name: {"a", "b", "spec"}}}` at each projection that it adapts. Its
only leaves are the A and B matrices, so it is the tree to differentiate and to optimize:

    adapter = lora.init(config, rank=16)
    grad_fn = F.value_and_grad(lambda adapter, batch: loss(config, lora.attach(params, adapter), batch), has_aux=True)
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import functional as F
from ...functional.core.numerics import fold, widen
from ...functional.core.tree import Tree
from ...functional.ops.linear import Params
from ...functional.ops.lora import LowRank, is_adapter_path, low_rank_updates
from ...functional.ops.weight_formats import dense_weight, format_of, with_weight
from .. import transformer
from ..config import Config
from ..projections import map_projections, projections
from .targets import Site, select, sites

__all__ = ["attach", "audit", "init", "merge", "spec", "split"]

MAX_RANK = 4096


def spec(
    config: Config,
    rank: int = 16,
    alpha: float | None = None,
    dropout: float = 0.0,
    targets: str | Sequence[str] = "all-linear",
) -> Params:
    """The abstract adapter: a tree of `F.Param`. Updates are scaled by `alpha / rank`; `alpha` defaults to 2 x rank.

    A target is a scope (`attention`, `language-linear`, `all-linear`, or `experts` for the routed ones), the end of a
    stored module's name such as `q_proj`, a glob, or a regular expression over the whole name. Encoders have the
    scopes `vision`, `time-series` and `encoders`. Another target reaches them only if it spells `visual` or
    `time_series`, or matches nothing else.
    """
    if type(rank) is not int or not 1 <= rank <= MAX_RANK:
        raise F.InputError(f"the LoRA rank must be a whole number from 1 to {MAX_RANK}, not {rank!r}")
    alpha = 2 * rank if alpha is None else alpha
    if not 0 < alpha < math.inf:
        raise F.InputError(f"the LoRA alpha must be a positive number, not {alpha!r}")
    return assemble(config, [(site, pair_spec(site, rank, alpha / rank, dropout)) for site in select(config, targets)])


def init(
    config: Config,
    rank: int = 16,
    alpha: float | None = None,
    dropout: float = 0.0,
    targets: str | Sequence[str] = "all-linear",
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    plan: transformer.Sharding | None = None,
) -> Params:
    """A new adapter, which changes nothing yet: A is random and B is zero. See `spec` for the arguments."""
    abstract = spec(config, rank, alpha, dropout, targets)
    return F.init(abstract, seed, dtype, device) if plan is None else plan.init(abstract, seed, dtype)


def spec_of(config: Config, adapter: Params) -> Params:
    """The abstract form of a whole adapter, such as one that was read from a folder."""
    held, pairs = projections(adapter), []
    for site in sites(config):
        if pair := held.get(site.path, {}).get("lora", {}).get(site.name):
            pairs.append((site, pair_spec(site, pair["a"].shape[-2], pair["spec"].scale, pair["spec"].dropout)))
    return assemble(config, pairs)


def attach(params: Params, adapter: Params) -> Params:
    """Parameters that every model function runs with the adapter. No tensor is copied."""
    base = projections(params)
    for path in projections(adapter):
        if path not in base:
            raise F.InputError(f"the adapter changes {path}, which these parameters do not have")
        if "lora" in base[path]:
            raise F.InputError(f"{path} already has an adapter. Merge it or split it off first.")
    return F.tree.merge(params, adapter)


def split(params: Params) -> tuple[Params, Params]:
    """The inverse of `attach`: `(adapter, base)`. The adapter is `{}` if none is attached."""
    adapter = map_projections(lambda _, held: {"lora": held["lora"]} if "lora" in held else {}, params)
    base = map_projections(lambda _, held: _without_adapter(held), params)
    return _adapted_only(adapter), base


def merge(params: Params) -> Params:
    """Plain parameters that compute what the attached ones do. Quantised weights take the embedding's dtype."""

    def one(path: str, projection: Params) -> Params:
        if "lora" not in projection:
            return projection
        dtype = (params["embed"] if format_of(projection).quantized else projection)["weight"].dtype
        return _without_adapter(with_weight(projection, {"weight": merged_weight(projection).to(dtype)}))

    return map_projections(one, params)


def audit(trainable: Params) -> dict[str, Any]:
    """What trains: `{"parameters": total, "tensors": {path: size}}`. Raises if it is nothing, or more than an adapter.

    An abstract adapter gives the whole sizes where the real one is sharded.
    """
    sizes = {path: math.prod(leaf.shape) for path, leaf in F.tree.paths(trainable).items()}
    if not sizes:
        raise F.InputError("nothing would train: the adapter is empty")
    if stray := [path for path in sizes if not is_adapter_path(path)]:
        raise F.InputError(f"{stray[0]} would train, but it is not part of an adapter")
    return {"parameters": sum(sizes.values()), "tensors": sizes}


def merged_weight(projection: Params, run: F.Run = F.Run()) -> Tensor:
    """A projection's weight with its scales and updates applied, in at least float32."""
    weight = widen(dense_weight(projection, torch.float32, run))
    for pair in low_rank_updates(projection):
        update = pair["spec"].scale * pair["b"].to(weight.dtype) @ pair["a"].to(weight.dtype)
        start, rows = pair["spec"].start, update.shape[-2]
        weight = weight.slice_scatter(weight.narrow(-2, start, rows) + update, -2, start, start + rows)
    return weight


def pair_spec(site: Site, rank: int, scale: float, dropout: float) -> Params:
    """The abstract A [..., rank, in] and B [..., out, rank] of one site."""
    if not 0 <= dropout < 1:
        raise F.InputError(f"the LoRA dropout must be at least 0 and below 1, not {dropout!r}")
    if dropout and site.routed:
        raise F.InputError("LoRA on routed experts has no dropout, here or in PEFT. Set the dropout to 0.")
    *stack, rows, inputs = site.piece.shape
    *stack_axes, row_axis, input_axis = site.weight.axes
    factor = partial(F.Param, optional=site.weight.optional)
    return {
        "a": factor((*stack, rank, inputs), (*stack_axes, None, input_axis), _kaiming_uniform),
        "b": factor((*stack, rows, rank), (*stack_axes, row_axis, None), F.constant(0.0), parts=site.piece.parts),
        "spec": LowRank(site.piece.box[-2].start, scale, dropout, fold(site.module), outputs=site.weight.shape[-2]),
    }


def assemble(config: Config, pairs: Iterable[tuple[Site, Params]]) -> Params:
    """An adapter from the pair of each site."""
    by_path: dict[str, Params] = {}
    for site, pair in pairs:
        by_path.setdefault(site.path, {"lora": {}})["lora"][site.name] = pair
    return _adapted_only(map_projections(lambda path, _: by_path.get(path, {}), transformer.spec(config)))


def _without_adapter(projection: Params) -> Params:
    return {key: value for key, value in projection.items() if key != "lora"}


def _kaiming_uniform(generator: torch.Generator, shape: tuple[int, ...]) -> Tensor:
    bound = shape[-1] ** -0.5
    return torch.empty(shape, dtype=torch.float32).uniform_(-bound, bound, generator=generator)


def _adapted_only(node: Tree) -> Tree:
    """Drop every branch that leads to no adapter. Lists keep their length, as in `F.tree.partition`."""
    if isinstance(node, list):
        items = [_adapted_only(child) for child in node]
        return items if any(items) else {}
    if not isinstance(node, dict):
        return {}
    if "lora" in node:
        return node
    return {key: kept for key, child in node.items() if (kept := _adapted_only(child))}
