"""The one projection that serves plain, LoRA, FP8 and sharded weights.

Its parameters are a dict:

    weight    [out, in]
    bias      [out], optional
    scale     [out, ceil(in / 128)], where `weight` is FP8
    lora      {projection name: {"a": [r, in], "b": [rows, r], "spec": LowRank}}, where an adapter is attached
    exchange  Around, put there by `parallel`
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core import tree
from ..core.autodiff import observed, transforming
from ..core.dispatch import operator
from ..core.errors import InputError
from ..core.numerics import fold
from ..core.run import Run
from .dropout import dropout
from .fp8 import dequantize

Params = dict[str, Any]


@tree.static
@dataclass(frozen=True)
class LowRank:
    """Adds `scale * b @ a` to the output rows from `start` on. `salt` gives it dropout masks of its own."""

    start: int
    scale: float
    dropout: float = 0.0
    salt: int = 0
    first_column: int = 0  # where this rank's inputs lie among all, for the same masks
    outputs: int | None = None  # of the weight that it was made for. In any other, `start` means something else


@tree.static
@dataclass(frozen=True)
class Around:
    """What a sharded projection does to its input and to its output."""

    before: Callable[[Tensor], Tensor] | None = None
    after: Callable[[Tensor], Tensor] | None = None
    lookup: Callable[[Tensor, Tensor], Tensor] | None = None  # `embed`, for a table whose rows are split


def linear(params: Params, x: Tensor, *, run: Run = Run()) -> Tensor:
    """`x @ weight.T`, with whatever else `params` holds: [..., in] -> [..., out]."""
    around = params.get("exchange", _NOWHERE)
    if around.before is not None:
        x = around.before(x)
    y = (decoding_matmul if run.decoding else product)(x, params, run=run)
    if around.after is not None:
        y = around.after(y)
    return y + params["bias"] if "bias" in params else y


@operator()
def linear_pair(x: Tensor, wide: Params, narrow: Params, *, run: Run = Run()) -> tuple[Tensor, Tensor]:
    """Two projections of `x`, of which the second has few outputs."""
    return linear(wide, x, run=run), linear(narrow, x, run=run)


def then_linear(x: Tensor, then: Params | None, run: Run) -> Tensor:
    """The end of an operator that takes the next projection as `then`, so that its own result need not be kept."""
    return x if then is None else linear(then, x, run=run)


_NOWHERE = Around()
_plain = torch.nn.functional.linear


@operator()
def matmul(x: Tensor, params: Params, *, run: Run = Run()) -> Tensor:
    """`x @ weight.T + sum(scale * dropout(x) @ a.T @ b.T)`, each update in its own output columns."""
    return add_low_rank(_plain(x, dense_weight(params, x.dtype, run)), x, params, run)


def checked_pairs(params: Params) -> Collection[Params]:
    """A projection's LoRA pairs, checked against its weight. Attaching is too early for that: it may see shards."""
    if not (pairs := params.get("lora")):
        return ()
    weight = params["weight"].shape
    for name, pair in pairs.items():
        spec, a, b = pair["spec"], pair["a"].shape, pair["b"].shape
        chained = len(a) == len(b) > 1 and a == (*weight[:-2], b[-1], weight[-1]) and b[:-2] == weight[:-2]
        if not (chained and spec.outputs in (None, weight[-2]) and 0 <= spec.start <= weight[-2] - b[-2]):
            raise InputError(
                f"the adapter of {name} was made for another model: A {tuple(a)} and B {tuple(b)}, from row "
                f"{spec.start} of {spec.outputs or weight[-2]}, do not fit a weight of shape {tuple(weight)}"
            )
    return pairs.values()


def add_low_rank(y: Tensor, x: Tensor, params: Params, run: Run) -> Tensor:
    for pair in checked_pairs(params):
        spec, a, b = pair["spec"], pair["a"].to(x.dtype), pair["b"].to(x.dtype)
        update = _plain(_plain(dropped(x, spec, run), a) * spec.scale, b)
        y = y + torch.nn.functional.pad(update, (spec.start, y.shape[-1] - spec.start - len(b)))
    return y


def product(x: Tensor, params: Params, *, run: Run) -> Tensor:
    """`matmul`, with no dispatch where no back end beats torch: a plain weight, unless it runs eagerly on the CPU."""
    if "lora" in params or "scale" in params or (type(x) is Tensor and x.is_cpu and not observed()):
        return matmul(x, params, run=run)
    return _plain(x, params["weight"])


@operator()
def decoding_matmul(x: Tensor, params: Params, *, run: Run = Run()) -> Tensor:
    """`matmul` without a gradient. With few rows, its time is that of reading the weight."""
    return product(x, params, run=run)


def dense_weight(params: Params, dtype: torch.dtype, run: Run) -> Tensor:
    return dequantize(params["weight"], params["scale"], dtype, run=run) if "scale" in params else params["weight"]


def drops_out(params: Params, run: Run) -> bool:
    return run.key is not None and any(pair["spec"].dropout for pair in params.get("lora", {}).values())


def dropped(x: Tensor, spec: LowRank, run: Run) -> Tensor:
    if not spec.dropout or run.key is None:
        return x
    drop = partial(dropout, rate=spec.dropout, key=fold(run.key, spec.salt), first_row=run.first_token, run=run)
    if skipped := spec.first_column:
        return drop(torch.nn.functional.pad(x, (skipped, 0)))[..., skipped:].contiguous()
    return drop(x)


def embed(params: Params, tokens: Tensor) -> Tensor:
    """The rows of `params["weight"]` [V, D] that `tokens` name."""
    if lookup := params.get("exchange", _NOWHERE).lookup:
        return lookup(params["weight"], tokens)
    check_ids(tokens, len(params["weight"]), "token id")
    return torch.nn.functional.embedding(tokens, params["weight"])


def check_ids(ids: Tensor, vocabulary: int, what: str) -> None:
    """Name an id outside the vocabulary. Only on the CPU: elsewhere, reading the ids would stall the device."""
    if ids.device.type == "cpu" and ids.numel() and not transforming() and (largest := int(ids.max())) >= vocabulary:
        raise InputError(f"{what} {largest} is outside the model's vocabulary of {vocabulary}")
