"""The one projection that serves plain, LoRA, quantised and sharded weights.

Its parameters are a dict:

    weight    [out, in], with whatever else its format needs, such as FP8's `scale`; see `weight_formats.py`
    bias      [out], optional
    lora      low-rank updates, where an adapter is attached; see `lora.py`
    stacked   in an engine, all its adapters' updates in one pair of matrices
    exchange  Around, put there by `parallel`
"""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache

import torch
from torch import Tensor

from ..core import tree
from ..core.compat import transforming
from ..core.dispatch import log, operator
from ..core.errors import InputError
from ..core.run import Run
from . import fp8_matmul
from .lora import LowRank, add_low_rank
from .weight_formats import Params, dense_weight

# Pickled adapters look for LowRank here.
__all__ = ["Around", "LowRank", "Params", "check_ids", "embed", "linear", "matmul"]


@tree.static
@dataclass(frozen=True)
class Around:
    """What a sharded projection does to its input and to its output."""

    before: Callable[[Tensor], Tensor] | None = None
    after: Callable[[Tensor], Tensor] | None = None
    lookup: Callable[[Tensor, Tensor], Tensor] | None = None  # `embed`, for an embedding whose rows are split


_NOWHERE = Around()
_KEYS = {"weight", "scale", "format", "bias", "lora", "stacked", "exchange"}


def linear(params: Params, x: Tensor, *, run: Run = Run()) -> Tensor:
    """`x @ weight.T`, with whatever else `params` holds: [..., in] -> [..., out]."""
    # No back end beats torch on a plain weight, and compilers can follow this path.
    if len(params) == 1 and not (run.decoding or run.matmul):
        return torch.nn.functional.linear(x, params["weight"])
    if not params.keys() <= _KEYS:
        _warn_of_misspelt(tuple(params))
    around = params.get("exchange", _NOWHERE)
    if around.before is not None:
        x = around.before(x)
    y = matmul(x, params, run=run)
    if "stacked" in params:
        y = _add_stacked(y, x, params["stacked"], run)
    if around.after is not None:
        y = around.after(y)
    return y + params["bias"] if "bias" in params else y


def _add_stacked(y: Tensor, x: Tensor, stacked: Params, run: Run) -> Tensor:
    """Add `x @ a.T @ b.T` to `y` in place. A token uses only the ranks whose `owners` entry is its own adapter."""
    thin = matmul(x, {"weight": stacked["a"]}, run=run.precise())
    if run.adapters is not None:
        by_token = thin.view(run.adapters.numel(), -1, thin.shape[-1])
        thin = torch.where(run.adapters.view(-1, 1, 1) == stacked["owners"], by_token, 0.0)
    return y.reshape(-1, y.shape[-1]).addmm_(thin.view(-1, thin.shape[-1]), stacked["b"].T).view(y.shape)


@cache
def _warn_of_misspelt(keys: tuple[str, ...]) -> None:
    """A layer may keep other leaves beside a weight, so only a near miss is taken for a mistake."""
    for key in set(keys) - _KEYS:
        if close := get_close_matches(str(key), _KEYS - set(keys), 1, 0.75):
            log.warning("F.linear ignores the key %r of a projection. Did you mean %r?", key, close[0])


@operator()
def matmul(x: Tensor, params: Params, *, run: Run = Run()) -> Tensor:
    """`x @ weight.T + sum(scale * dropout(x) @ a.T @ b.T)`, each update in its own output columns."""
    weight = dense_weight(params, x.dtype, run)
    product = fp8_matmul.product if run.matmul and fp8_matmul.gains(*weight.shape) else torch.nn.functional.linear
    return add_low_rank(product(x, weight), x, params, run)


def embed(params: Params, tokens: Tensor) -> Tensor:
    """The rows of `params["weight"]` [V, D] that `tokens` name."""
    if lookup := params.get("exchange", _NOWHERE).lookup:
        return lookup(params["weight"], tokens)
    check_ids(tokens, len(params["weight"]), "token id")
    return torch.nn.functional.embedding(tokens, params["weight"])


def check_ids(ids: Tensor, vocabulary: int, what: str) -> None:
    """Name an id outside the vocabulary. Only on the CPU: elsewhere, reading the ids would stall the device."""
    readable = ids.device.type == "cpu" and ids.numel() and not (transforming() or torch.compiler.is_compiling())
    if readable and (largest := int(ids.max())) >= vocabulary:
        raise InputError(f"{what} {largest} is outside the model's vocabulary of {vocabulary}")
