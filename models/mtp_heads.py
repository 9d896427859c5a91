"""Giving a model more multi-token prediction heads."""

import torch

from .. import functional as F
from ..functional.ops.linear import Params
from .config import Config
from .decoder import Sharding, spec


def add_mtp(
    config: Config, params: Params, heads: int = 1, seed: int = 0, plan: Sharding | None = None
) -> tuple[Config, Params]:
    """The model with at least `heads` prediction heads. New ones copy its last head, or are random if it has none.

    A `plan` must cover the new heads: make it from `config.with_mtp_heads(heads)`.
    """
    own = params.get("mtp", [])
    if heads <= len(own):
        return config, params
    config, embedding = config.with_mtp_heads(heads), params["embed"]["weight"]
    if own:
        return config, {**params, "mtp": own + [F.tree.map(torch.clone, own[-1]) for _ in range(heads - len(own))]}
    abstract, dtype = {"mtp": spec(config)["mtp"]}, embedding.dtype
    new = F.init(abstract, seed, dtype, embedding.device) if plan is None else plan.init(abstract, seed, dtype)
    return config, {**params, **new}
