"""The one projection that serves plain, LoRA, quantised and sharded weights.

Its parameters are a dict:

    weight    [out, in], with whatever else its format needs, such as FP8's `scale`; see `weight_formats.py`
    bias      [out], optional
    lora      low-rank updates, where an adapter is attached; see `lora.py`
    exchange  Around, put there by `parallel`
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core import tree
from ..core.compat import transforming
from ..core.dispatch import operator
from ..core.errors import InputError
from ..core.run import Run
from .lora import LowRank, add_low_rank, is_adapted
from .weight_formats import Params, dense_weight, format_of

__all__ = [
    "Around",
    "LowRank",
    "Params",
    "check_ids",
    "embed",
    "linear",
    "matmul",
]  # pickled adapters look for LowRank here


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


def product(x: Tensor, params: Params, *, run: Run) -> Tensor:
    """`matmul`, with no dispatch for a plain weight, where no back end beats torch."""
    if is_adapted(params) or format_of(params).quantized:
        return matmul(x, params, run=run)
    return _plain(x, params["weight"])


@operator()
def decoding_matmul(x: Tensor, params: Params, *, run: Run = Run()) -> Tensor:
    """`matmul` without a gradient. With few rows, its time is that of reading the weight."""
    return product(x, params, run=run)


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
