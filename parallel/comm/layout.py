"""The sizes of a mesh, and which ranks work together. Arithmetic only: no process is needed."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from ...functional import InputError

AXES = ("dp", "fsdp", "sp", "tp", "ep")
MOST_RANKS = 1 << 20


class Span(NamedTuple):
    """Groups of `size` ranks that lie `stride` apart. Every group that a mesh needs has this form."""

    size: int
    stride: int

    def index(self, rank: int) -> int:  # type: ignore[override]
        return rank // self.stride % self.size

    def groups(self, ranks: int) -> list[list[int]]:
        firsts = [rank for rank in range(ranks) if self.index(rank) == 0]
        return [list(range(first, first + self.size * self.stride, self.stride)) for first in firsts]


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


@dataclass(frozen=True)
class Layout:
    """Ranks form a `dp x fsdp x sp x tp` grid, with `tp` neighbours next to each other. `ep` adds no ranks."""

    dp: int = 1
    fsdp: int = 1
    sp: int = 1
    tp: int = 1
    ep: int = 1

    def __post_init__(self) -> None:
        for axis, size in dataclasses.asdict(self).items():
            if size < 1:
                raise InputError(f"the mesh axis {axis} must be at least 1, not {size}")
        if self.dp * self.fsdp * self.sp * self.tp > MOST_RANKS:
            raise InputError(f"the mesh {self} has more than {MOST_RANKS:,} ranks. Use smaller sizes.")
        if self.ep not in (sizes := self.expert_sizes()):
            raise InputError(
                f"ep={self.ep} does not fit the mesh {self}: ep adds no ranks, but spreads the experts over those of "
                f"dp, fsdp and sp. Here it can be one of {sizes}; for more, raise fsdp, as in "
                f"fsdp={self.ep},ep={self.ep}."
            )

    @classmethod
    def parse(cls, text: str | None, ranks: int | None = None) -> "Layout":
        """Read `fsdp=4,sp=2`. If `fsdp` is not given, it takes the `ranks` that the other axes leave."""
        if not isinstance(text, str | None):
            raise InputError(f"a mesh is written as text, like 'fsdp=4,sp=2', and not as {text!r}")
        sizes: dict[str, int] = {}
        for item in filter(None, (item.strip() for item in (text or "").split(","))):
            axis, _, size = (word.strip() for word in item.partition("="))
            readable = size.isdecimal() and len(size) < 16
            if axis not in AXES or axis in sizes or not readable or not int(size):
                raise InputError(
                    f"cannot read {item!r} in the mesh {text!r}. Write it like fsdp=4,sp=2, with a positive size for "
                    f"any of {', '.join(AXES)}, each at most once."
                )
            sizes[axis] = int(size)
        if ranks is not None:
            others = sizes.get("dp", 1) * sizes.get("sp", 1) * sizes.get("tp", 1)
            needed = others * sizes.setdefault("fsdp", max(1, ranks // others))
            if needed != ranks:
                fitting = f"set fsdp={ranks // others}" if ranks % others == 0 else f"use sizes from {divisors(ranks)}"
                raise InputError(
                    f"the mesh {text!r} needs {needed} ranks (dp x fsdp x sp x tp), but there are {ranks}. "
                    f"Start {needed} ranks, or {fitting}."
                )
        return cls(**sizes)

    def __str__(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in dataclasses.asdict(self).items() if size > 1) or "fsdp=1"

    def expert_sizes(self) -> list[int]:
        """The values that `ep` can take beside the other axes."""
        shards = self.fsdp * self.sp
        return [size for size in divisors(self.dp * shards) if shards % size == 0 or size % shards == 0]

    @property
    def ranks(self) -> int:
        return self.dp * self.fsdp * self.sp * self.tp

    @property
    def tensor(self) -> Span:
        """Ranks that hold the same tokens and different heads."""
        return Span(self.tp, 1)

    @property
    def sequence(self) -> Span:
        """Ranks that hold different tokens of one batch."""
        return Span(self.sp, self.tp)

    @property
    def batch(self) -> Span:
        """Ranks that work on one batch."""
        return Span(self.sp * self.tp, 1)

    @property
    def data(self) -> Span:
        """Ranks that hold different batches."""
        return Span(self.dp * self.fsdp, self.sp * self.tp)

    @property
    def experts(self) -> Span:
        """Ranks that hold different experts."""
        return Span(self.ep, self.tp)
