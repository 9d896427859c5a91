"""Block FP8 as a transformation of the parameter tree."""

from collections.abc import Collection

import torch

from ..functional.ops import fp8
from ..functional.ops.weight_formats import FP8, Params, dense_weight, format_of, with_weight
from . import stored_names, transformer
from .config import Config
from .projections import map_projections, projections

__all__ = ["expand", "quantize"]

DTYPE = fp8.DTYPE
# As in the published FP8 checkpoints: these are small, or read without `F.linear`, or decide routes and decay.
_UNQUANTIZED = {"embed", "head", "gates", "router", "shared_gate", "join"}


def quantizable(path: str) -> bool:
    """Whether the projection at `path` may be held in FP8."""
    return path.rpartition(".")[2] not in _UNQUANTIZED


def spec(config: Config, quantized: Collection[str]) -> Params:
    """The abstract parameters, with the projections at the paths `quantized` in FP8 beside their scales."""

    def with_scale(path: str, projection: Params) -> Params:
        return with_weight(projection, FP8.spec(projection["weight"])) if path in quantized else projection

    return map_projections(with_scale, transformer.spec(config))


def quantize(config: Config, params: Params) -> Params:
    """The parameters with their large projections in FP8: a frozen base for LoRA or decoding."""
    abstract = projections(transformer.spec(config))

    def one(path: str, projection: Params) -> Params:
        if format_of(projection).quantized or projection["weight"].ndim < 2 or not quantizable(path):
            return projection
        # Each stored tensor has blocks of its own, so that an export needs no second rounding.
        weight = projection["weight"]
        stored = stored_names.pieces(f"{path}.weight", abstract[path]["weight"])
        parts = [FP8.encode(weight[piece.slices]) for piece in stored]
        codes = torch.cat([part["weight"].view(torch.uint8) for part in parts], -2).view(DTYPE)
        return with_weight(projection, {"weight": codes, "scale": torch.cat([part["scale"] for part in parts], -2)})

    return map_projections(one, params)


def expand(params: Params, dtype: torch.dtype | None = None) -> Params:
    """The parameters with every FP8 weight multiplied out, as `dtype`: by default the embedding's."""

    def one(path: str, projection: Params) -> Params:
        if not format_of(projection).quantized:
            return projection
        return with_weight(projection, {"weight": dense_weight(projection, dtype or params["embed"]["weight"].dtype)})

    return map_projections(one, params)
