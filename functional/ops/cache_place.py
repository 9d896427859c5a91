"""Where the new tokens of a prefill or of a decoding step belong in a cache."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..core.context import Context
from .rope import rotary_angles

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class CachePlace:
    """New tokens [B, T] for n sequences, each of which owns one slot of the cache. It serves one pass of all layers.

    A prefill packs its sequences into one row, which `context` describes. A step has a row for each, and no context.
    """

    slots: Tensor  # [n]
    starts: Tensor  # [n]: how many tokens each sequence already has in the cache
    bounds: Tensor  # [n + 1] int32: where each sequence's new tokens begin in the flattened batch, and the total
    token_slots: Tensor  # [B, T]
    positions: Tensor  # [B, T]: each token's offset in its sequence
    rotary_positions: Tensor  # [B, T] or [3, B, T]
    rotation: tuple[int, float, torch.dtype]  # the model's rotary channels, their base, and its dtype
    table: Tensor  # [all slots, pages a sequence] int32 or int64: position p lies in page `table[slot, p // page size]`
    unapplied: Tensor  # [all slots]: accepted tokens that are still in the recurrent layers' logs, not in their states
    context: Context | None = None
    continues: bool = True  # False if the host knows that every sequence starts here
    _shared: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def longest(self) -> int:
        """The most new tokens of any one sequence."""
        return self.positions.shape[1] if self.context is None else max(self.context.lengths)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, which the layers of this pass share."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def rotary_angles(self, dim: int, theta: float) -> tuple[Tensor, Tensor]:
        """`F.rotary_angles` of the new tokens."""
        dtype = self.rotation[2]
        return self.once(("angles", dim, theta), lambda: rotary_angles(self.rotary_positions, dim, theta, dtype=dtype))

    @property
    def cos(self) -> Tensor:
        return self.rotary_angles(*self.rotation[:2])[0]

    @property
    def sin(self) -> Tensor:
        return self.rotary_angles(*self.rotation[:2])[1]
