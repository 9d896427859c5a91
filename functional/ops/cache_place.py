"""Where the new tokens of a prefill or of a decoding step belong in a cache."""

from dataclasses import dataclass

from torch import Tensor

from ..core.context import Context


@dataclass(frozen=True, eq=False)
class CachePlace:
    """New tokens [B, T] for n sequences, each of which owns one slot of the cache. Every layer reads the same one.

    A prefill packs its sequences into one row, which `context` describes. A step has a row for each, and no context.
    """

    slots: Tensor  # [n]
    starts: Tensor  # [n]: how many tokens each sequence already has in the cache
    bounds: Tensor  # [n + 1] int32: where each sequence's new tokens begin in the flattened batch, and the total
    token_slots: Tensor  # [B, T]
    positions: Tensor  # [B, T]
    cos: Tensor  # [B, T, rotary_dim / 2]
    sin: Tensor
    table: Tensor  # [all slots, pages a sequence] int32 or int64: position p lies in page `table[slot, p // page size]`
    unapplied: Tensor  # [all slots]: accepted tokens that are still in the recurrent layers' logs, not in their states
    context: Context | None = None
    edges: Tensor | None = None  # a prefill's flat indices whose convolution reaches the cache; None if all start at 0

    @property
    def longest(self) -> int:
        """The most new tokens of any one sequence."""
        return self.positions.shape[1] if self.context is None else max(self.context.lengths)
