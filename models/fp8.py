"""Block FP8 as a transformation of the parameter tree."""

from collections.abc import Collection, Sequence

import torch

from ..functional.core.params import Param
from ..functional.ops import fp8, fp8_matmul
from ..functional.ops.weight_formats import FP8, Params, dense_weight, format_of, with_weight
from . import stored_names, transformer
from .config import Config
from .encoder_configs import is_encoder_path
from .projections import map_projections, projections

__all__ = ["expand", "quantize"]

DTYPE = fp8.DTYPE
# As in the published FP8 checkpoints: these are small, or read without `F.linear`, or decide routes and decay.
_UNQUANTIZED = {"embed", "head", "gates", "router", "shared_gate", "join"}


def quantizable(path: str) -> bool:
    """Whether the projection at `path` may be held in FP8."""
    return path.rpartition(".")[2] not in _UNQUANTIZED and not is_encoder_path(path)


def worth_quantizing(path: str, weight: Param) -> bool:
    """Whether loading or saving as FP8 quantises this weight. One without parts may not be read by `F.linear`."""
    return quantizable(path) and len(weight.shape) > 1 and bool(weight.parts)


def multiplied_in_fp8(path: str, shape: Sequence[int]) -> bool:
    """Whether `Run(matmul="float8")` concerns this projection, and it may be held in FP8."""
    return quantizable(path) and len(shape) == 2 and fp8_matmul.gains(*shape)


def gains_from_matmuls(config: Config) -> bool:
    """Whether `Run(matmul="float8")` concerns any of the model's projections."""
    # Every projection is asked, so that the log names each shape that stays in 16 bits.
    chosen = [multiplied_in_fp8(path, weight.shape) for path, weight in _abstract_weights(config).items()]
    return any(chosen)


def chosen_on_loading(config: Config, for_matmul: bool = False) -> set[str]:
    """The paths of the projections that loading quantises, of a model that is stored in 16 or 32 bits."""
    return {
        path
        for path, weight in _abstract_weights(config).items()
        if worth_quantizing(path, weight) and (not for_matmul or multiplied_in_fp8(path, weight.shape))
    }


def _abstract_weights(config: Config) -> dict[str, Param]:
    return {path: projection["weight"] for path, projection in projections(transformer.spec(config)).items()}


def spec(config: Config, quantized: Collection[str]) -> Params:
    """The abstract parameters, with the projections at the paths `quantized` in FP8 beside their scales."""

    def with_scale(path: str, projection: Params) -> Params:
        return with_weight(projection, FP8.spec(projection["weight"])) if path in quantized else projection

    return map_projections(with_scale, transformer.spec(config))


def quantize(config: Config, params: Params, *, for_matmul: bool = False) -> Params:
    """The parameters with their large projections in FP8: a frozen base for LoRA or decoding.

    `for_matmul` takes only those that `Run(matmul="float8")` multiplies in FP8, with scales that lose nothing there.
    """
    if for_matmul:
        return quantize_as_loading_does(config, params, for_matmul)
    return _quantized(config, params, set(filter(quantizable, projections(params))), power_of_two=False)


def quantize_as_loading_does(config: Config, params: Params, for_matmul: bool = False) -> Params:
    """Like `quantize`, but it never touches a weight without parts, which its layer may read directly."""
    return _quantized(config, params, chosen_on_loading(config, for_matmul), power_of_two=for_matmul)


def _quantized(config: Config, params: Params, paths: Collection[str], power_of_two: bool) -> Params:
    abstract = _abstract_weights(config)

    def one(path: str, projection: Params) -> Params:
        if path not in paths or format_of(projection).quantized or projection["weight"].ndim < 2:
            return projection
        # Each stored tensor has blocks of its own, so that an export needs no second rounding.
        weight = projection["weight"]
        stored = stored_names.pieces(f"{path}.weight", abstract[path])
        codes, scales = zip(*(fp8.quantize(weight[piece.slices], power_of_two) for piece in stored), strict=True)
        joined = torch.cat([part.view(torch.uint8) for part in codes], -2).view(DTYPE)
        return with_weight(projection, {"weight": joined, "scale": torch.cat(scales, -2)})

    return map_projections(one, params)


def expand(params: Params, dtype: torch.dtype | None = None) -> Params:
    """The parameters with every FP8 weight multiplied out, as `dtype`: by default the embedding's."""

    def one(path: str, projection: Params) -> Params:
        if not format_of(projection).quantized:
            return projection
        return with_weight(projection, {"weight": dense_weight(projection, dtype or params["embed"]["weight"].dtype)})

    return map_projections(one, params)
