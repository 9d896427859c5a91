"""How a model runs: the back end, recomputation, randomness, and the points where ranks exchange data."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .context import Context
from .errors import InputError

BACKENDS = ("auto", "reference", "triton", "ascend")


class Exchange:
    """The points where a sharded model talks to other ranks. On one device each does nothing."""

    def at(self, context: Context) -> "Exchange":
        """This exchange for the tokens of one batch."""
        return self

    def unsplit(self) -> "Exchange":
        """This exchange for a layer that gets all of the batch's tokens on every rank."""
        return self

    @property
    def waits_for_device(self) -> bool:
        """Whether the host reads values during a forward pass, which then cannot be captured in a graph."""
        return False

    def fetch(self, params: Any) -> Any:
        """A subtree of the parameters, whole, for use outside `scan`."""
        return params

    def heads(self, count: int) -> int:
        """How many of a layer's `count` heads this rank computes."""
        return count

    def own_tokens(self, x: Tensor) -> Tensor:
        """This rank's tokens of `x` [B, T, ...]."""
        return x

    def all_tokens(self, x: Tensor, context: Context) -> Tensor:
        """The inverse of `own_tokens`: every rank's tokens, as [B, T, ...]."""
        return x

    def real_tokens(self, context: Context) -> Tensor:
        """Flat indices of the real tokens among this rank's."""
        return context.real

    def first_token(self, context: Context) -> Any:
        """Where this rank's first token lies in the whole step: an integer, or after `F.pad_batches` a tensor."""
        return context.first_token if context.padding is None else context.padding.first_token

    def own_rows(self, index: Tensor) -> Tensor:
        """This rank's share of the rows that a loss reads."""
        return index

    def sum_rows(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks among which `own_rows` divides the rows."""
        return x

    def sum_tokens(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks among which `own_tokens` divides the tokens."""
        return x

    def sum_features(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks that hold different heads and MLP columns."""
        return x

    def sum_batches(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks that hold different batches."""
        return x

    def experts(self, compute: Callable[..., Tensor], rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """`compute(rows, weights, counts)` wherever the experts live. `rows` [n, D] are sorted by expert."""
        return compute(rows, weights, counts)


@dataclass(frozen=True)
class Run:
    """Everything besides parameters and data that a model function needs.

    `backend` is `auto`, `reference`, `triton` or `ascend`. `remat` recomputes each layer in the backward. `key` turns
    dropout on, and should differ from step to step. With `matmul="float8"`, the products of large projections
    run in FP8. The other fields are filled in by models and by `parallel`.
    """

    backend: str = "auto"
    remat: bool = False
    key: int | None = None
    matmul: str | None = field(default=None, kw_only=True)
    first_token: int = field(default=0, kw_only=True)
    decoding: bool = field(default=False, kw_only=True)  # a hint to back ends: no gradients, and mostly few rows
    adapters: Tensor | None = field(default=None, kw_only=True, compare=False, repr=False)  # each token's, in decoding
    exchange: Exchange = field(default=Exchange(), kw_only=True)
    scan: Callable[..., Any] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise InputError(f"backend {self.backend!r} is unknown. Choose one of: {', '.join(BACKENDS)}.")
        if self.matmul not in (None, "float8"):
            raise InputError(f"matmul={self.matmul!r} is unknown. It is 'float8', or None for the parameters' dtype.")

    def precise(self) -> "Run":
        """This run for a projection that stays in the parameters' dtype, such as a router or the LM head."""
        return self if self.matmul is None else dataclasses.replace(self, matmul=None)

    def at(self, context: Context) -> "Run":
        """This run for one batch. Dropout is tied to the tokens' places in the step, so every split gives the same."""
        exchange = self.exchange.at(context)
        return dataclasses.replace(self, first_token=exchange.first_token(context), exchange=exchange)
