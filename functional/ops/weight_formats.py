"""How a projection's weight is held: as plain numbers, or quantised, with further leaves beside it.

A projection names its format in the static entry `"format"`. Two formats need no entry, so that their trees hold
nothing but tensors: a weight alone is plain, and a weight with a `scale` is block FP8.
"""

import dataclasses
import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..core import tree
from ..core.errors import InputError
from ..core.params import Param, constant
from ..core.run import Run
from . import fp8

Params = dict[str, Any]

_BY_SIDE_LEAF: dict[str, "WeightFormat"] = {}


class WeightFormat:
    """Plain weights, and the base of every other format. Make one instance of each, with `register`."""

    quantized: ClassVar[bool] = False  # such a weight is frozen: it has no gradient, and keeps its dtype
    side_leaves: ClassVar[tuple[str, ...]] = ()  # the leaves beside `weight`. They have the same rows
    input_block: ClassVar[int] = 1  # the inputs that share a column of the side leaves, which a cut must respect

    def shape(self, weight: Tensor) -> tuple[int, ...]:
        """[..., out, in] of the matrix that `weight` stands for. A packed format has fewer columns than inputs."""
        return weight.shape

    def spec(self, weight: Param) -> Params:
        """The abstract entries that hold a `weight` in this format."""
        return {"weight": weight}

    def stored_names(self, name: str) -> dict[str, str]:
        """The name of each leaf in a checkpoint, given that of the weight."""
        return {"weight": name}

    def encode(self, weight: Tensor) -> Params:
        """The entries that hold the matrix `weight` [..., out, in] in this format."""
        return {"weight": weight}

    def decode(self, weight: Tensor, *side: Tensor, dtype: torch.dtype, run: Run) -> Tensor:
        """The matrix [..., out, in]. A quantised one comes as `dtype`."""
        return weight


def register(kind: type[WeightFormat]) -> WeightFormat:
    """The instance of a format. Its side leaves are from then on known by their names, which must be new."""
    if taken := _BY_SIDE_LEAF.keys() & set(kind.side_leaves):
        raise InputError(f"another weight format already has the leaf {min(taken)!r}")
    instance = tree.static(kind)()
    _BY_SIDE_LEAF.update(dict.fromkeys(kind.side_leaves, instance))
    return instance


class BlockFp8(WeightFormat):
    """E4M3 codes [out, in], and a float32 `scale` [out, ceil(in / 128)]."""

    quantized = True
    side_leaves = ("scale",)
    input_block = fp8.BLOCK

    def spec(self, weight: Param) -> Params:
        shape = (*weight.shape[:-1], math.ceil(weight.shape[-1] / fp8.BLOCK))
        scale = Param(shape, weight.axes, constant(1.0), torch.float32, weight.parts)
        return {"weight": dataclasses.replace(weight, dtype=fp8.DTYPE), "scale": scale}

    def stored_names(self, name: str) -> dict[str, str]:
        return {"weight": name, "scale": f"{name}_scale_inv"}  # despite the suffix, codes are multiplied by it

    def encode(self, weight: Tensor) -> Params:
        codes, scale = fp8.quantize(weight)
        return {"weight": codes, "scale": scale}

    def decode(self, weight: Tensor, *side: Tensor, dtype: torch.dtype, run: Run) -> Tensor:
        (scale,) = side
        return fp8.dequantize(weight, scale, dtype, run=run)


PLAIN = register(WeightFormat)
FP8 = register(BlockFp8)


def format_of(projection: Params) -> WeightFormat:
    """The format of a projection, whether its leaves are tensors or abstract."""
    if "format" in projection:
        return projection["format"]
    if "scale" not in projection:
        return PLAIN
    weight = projection["weight"]
    if isinstance(weight, Tensor) and weight.dtype != fp8.DTYPE:
        raise InputError(
            f"a weight with a scale must hold {fp8.DTYPE} codes, not {weight.dtype}. "
            "Quantise with models.fp8.quantize, and leave such weights out when you cast a tree."
        )
    return FP8


def weight_entries(projection: Params) -> Params:
    """The entries that hold the weight, without a bias, an adapter or anything else."""
    keys = ("format", "weight", *format_of(projection).side_leaves)
    return {key: projection[key] for key in keys if key in projection}


def with_weight(projection: Params, entries: Params) -> Params:
    """The projection with `entries` in place of those that held its weight."""
    replaced = weight_entries(projection).keys() - entries.keys()
    return {key: value for key, value in projection.items() if key not in replaced} | entries


def dense_weight(projection: Params, dtype: torch.dtype, run: Run = Run()) -> Tensor:
    """A projection's matrix [..., out, in]. A quantised one is multiplied out as `dtype`."""
    held_as = format_of(projection)
    return held_as.decode(
        projection["weight"], *[projection[name] for name in held_as.side_leaves], dtype=dtype, run=run
    )


def side_leaf(path: str) -> tuple[WeightFormat, str] | None:
    """If the leaf at `path` is named like a side leaf, its format and the path of the weight that it would follow."""
    owner, _, name = path.rpartition(".")
    return (_BY_SIDE_LEAF[name], f"{owner}.weight") if owner and name in _BY_SIDE_LEAF else None


def quantized_leaves(params: tree.Tree) -> set[str]:
    """The paths of all quantised weights in a tree, and of their side leaves."""
    paths = tree.paths(params)
    pairs = [(path, found[1]) for path in paths if (found := side_leaf(path)) and found[1] in paths]
    return {path for pair in pairs for path in pair}
