"""Block FP8 as a transformation of the parameter tree."""

import dataclasses
from collections.abc import Collection

import torch

from .. import functional as F
from ..functional.ops import fp8
from ..functional.ops.linear import Params
from . import stored_names, transformer
from .config import Config
from .projections import map_projections, projections

__all__ = ["expand", "quantize"]

DTYPE = torch.float8_e4m3fn
# As in the published FP8 checkpoints: these are small, or read without `F.linear`, or decide routes and decay.
_UNQUANTIZED = {"embed", "head", "gates", "router", "shared_gate", "join"}


def quantizable(path: str) -> bool:
    """Whether the projection at `path` may be held in FP8."""
    return path.rpartition(".")[2] not in _UNQUANTIZED


def spec(config: Config, quantized: Collection[str]) -> Params:
    """The abstract parameters, with the projections at the paths `quantized` in FP8 beside their scales."""

    def with_scale(path: str, projection: Params) -> Params:
        if path not in quantized:
            return projection
        weight = projection["weight"]
        shape = (*weight.shape[:-1], -(-weight.shape[-1] // fp8.BLOCK))
        scale = F.Param(shape, weight.axes, F.constant(1.0), torch.float32, weight.parts)
        return {**projection, "weight": dataclasses.replace(weight, dtype=DTYPE), "scale": scale}

    return map_projections(with_scale, transformer.spec(config))


def quantize(config: Config, params: Params) -> Params:
    """The parameters with their large projections in FP8: a frozen base for LoRA or decoding."""
    abstract = projections(transformer.spec(config))

    def one(path: str, projection: Params) -> Params:
        if "scale" in projection or projection["weight"].ndim < 2 or not quantizable(path):
            return projection
        # Each stored tensor has blocks of its own, so that an export needs no second rounding.
        weight = projection["weight"]
        stored = stored_names.pieces(f"{path}.weight", abstract[path]["weight"])
        values, scales = zip(*(fp8.quantize(weight[piece.slices]) for piece in stored), strict=True)
        codes = torch.cat([part.view(torch.uint8) for part in values], -2)
        return {**projection, "weight": codes.view(DTYPE), "scale": torch.cat(scales, -2)}

    return map_projections(one, params)


def expand(params: Params, dtype: torch.dtype | None = None) -> Params:
    """The parameters with every FP8 weight multiplied out, as `dtype`: by default the embedding's."""

    def one(path: str, projection: Params) -> Params:
        if "scale" not in projection:
            return projection
        weight = fp8.dequantize(projection["weight"], projection["scale"], dtype or params["embed"]["weight"].dtype)
        return {key: value for key, value in projection.items() if key != "scale"} | {"weight": weight}

    return map_projections(one, params)
