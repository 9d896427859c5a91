"""What lets a step be captured in a CUDA graph although the host has a part in it: constants, and dropout's keys."""

from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .numerics import fold

MOST_KEYS = 1 << 14


@cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, because cuBLAS keeps a workspace for every stream that it has ever seen."""
    return torch.cuda.Stream(device)


@dataclass
class Constants:
    """The host's tensors that a function sent to the device while it was captured.

    A captured copy would read the host's memory again at each replay, long after it was freed. So each tensor gets
    device memory outside the graph, which is filled once the capture has ended.
    """

    stream: Any  # the one that was current before the capture
    pairs: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def add(self, tensor: Tensor, device: torch.device | str) -> Tensor:
        with torch.cuda.stream(self.stream):
            self.pairs.append((torch.empty_like(tensor, device=device), tensor.clone()))
        return self.pairs[-1][0]

    def fill(self) -> None:
        for on_device, on_host in self.pairs:
            on_device.copy_(on_host.pin_memory(), non_blocking=True)


constants: ContextVar[Constants | None] = ContextVar("constants", default=None)


@dataclass(frozen=True, eq=False)
class DeviceKey:
    """Stands for `Run.key` in a graph. What is folded from it lies in a table, which is refilled for each replay."""

    table: Tensor  # [MOST_KEYS] int32
    places: dict[tuple[int, int], int] = field(default_factory=dict)  # by what was added to the key, and the salt
    added: int = 0

    def __add__(self, number: int) -> "DeviceKey":
        return replace(self, added=self.added + number)

    def __repr__(self) -> str:
        # Hashing its text, or seeding a generator with it, would give every replay the same bits.
        raise RuntimeError("it reads run.key on the host")

    def fold(self, salt: int) -> Tensor:
        return self.table[self.places.setdefault((self.added, salt), len(self.places))]

    def refill(self, key: int) -> None:
        if self.places:
            values = torch.tensor([fold(key + added, salt) for added, salt in self.places], dtype=torch.int32)
            self.table[: len(values)].copy_(values.pin_memory() if self.table.is_cuda else values, non_blocking=True)


def fold_key(key: int | DeviceKey, salt: int) -> int | Tensor:
    """The key of one use of randomness in a step."""
    return key.fold(salt) if isinstance(key, DeviceKey) else fold(key, salt)
