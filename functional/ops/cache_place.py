"""Where the new tokens of a prefill or of a decoding step belong in a cache."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..core.context import Context
from .rope import RopeScaling, rotary_angles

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
    unapplied: Tensor  # [all slots]: the tokens of each one's last step, after its first, that were accepted
    context: Context | None = None
    continues: bool = True  # False if the host knows that every sequence starts here
    rope_scaling: RopeScaling | None = None  # the model's
    logged: Tensor | None = None  # [all slots]: tokens in the delta rule's logs. None in a prefill that finds all empty
    _shared: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def longest(self) -> int:
        """The most new tokens that any one sequence may have, as far as the host knows."""
        if self.context is None or self.context.padding is not None:
            return self.positions.shape[1]
        return max(self.context.lengths)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, which the layers of this pass share."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def cells(self, page_size: int) -> tuple[Tensor, Tensor]:
        """The page [B, T] of each new token, and its place in that page."""

        def cells() -> tuple[Tensor, Tensor]:
            return self.table[self.token_slots, self.positions // page_size].long(), self.positions % page_size

        return self.once(("cells", page_size), cells)

    def rotary_angles(self, dim: int, theta: float, scaling: RopeScaling | None = None) -> tuple[Tensor, Tensor]:
        """`F.rotary_angles` of the new tokens."""
        angles = partial(rotary_angles, self.rotary_positions, dim, theta, dtype=self.rotation[2], scaling=scaling)
        return self.once(("angles", dim, theta, scaling), angles)

    @property
    def cos(self) -> Tensor:
        return self.rotary_angles(*self.rotation[:2], self.rope_scaling)[0]

    @property
    def sin(self) -> Tensor:
        return self.rotary_angles(*self.rotation[:2], self.rope_scaling)[1]
