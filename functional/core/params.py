"""Abstract parameters: one tree gives every leaf's shape, axes and initial values."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from . import tree
from .errors import InputError
from .numerics import fold
from .tree import Tree

Initializer = Callable[[torch.Generator, tuple[int, ...]], Tensor]
BLOCK_ELEMENTS = 1 << 20


def normal(std: float) -> Initializer:
    return lambda generator, shape: torch.empty(shape, dtype=torch.float32).normal_(0.0, std, generator=generator)


def constant(value: float) -> Initializer:
    return lambda generator, shape: torch.full(shape, value, dtype=torch.float32)


class Part(NamedTuple):
    """A run of a joined weight's output rows. Neighbours of one name are one projection on disk and for LoRA."""

    name: str
    size: int
    heads: int = 0  # the whole heads in it, which sharding never cuts; 0 if it may be cut anywhere


@dataclass(frozen=True)
class Param:
    """One leaf. `axes` names each dimension: `vocab`, `embed`, `heads`, `mlp`, `experts`, or `None`.

    `dtype` pins a leaf that keeps its precision in a 16-bit model. `parts` divide the last dimension but one. An
    `optional` leaf is one that some batches do not use, so a mesh gathers it for the whole step, not layer by layer.
    """

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    init: Initializer = normal(0.02)  # noqa: RUF009
    dtype: torch.dtype | None = None
    parts: tuple[Part, ...] = ()
    optional: bool = False

    def __post_init__(self) -> None:
        if not self.shape or len(self.shape) != len(self.axes):
            raise InputError(f"a Param needs one axis name for each dimension, not {self.axes} for {self.shape}")
        if min(self.shape) < 1:
            raise InputError(f"a Param with the axes {self.axes} has the empty shape {self.shape}. Set all its sizes.")
        if self.parts and len(self.shape) < 2:
            raise InputError(f"parts divide a matrix's rows, so a Param of shape {self.shape} takes none")
        if self.parts and sum(part.size for part in self.parts) != self.shape[-2]:
            raise InputError(f"the parts {self.parts} do not add up to the output size of {self.shape}")

    def draw(self, seed: int, path: str, start: int, stop: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Initial rows `start` to `stop`, on the CPU. They are the same whichever other rows are drawn."""
        rows = max(1, BLOCK_ELEMENTS // math.prod(self.shape[1:]))
        out = torch.empty((stop - start, *self.shape[1:]), dtype=self.dtype or dtype)

        def fill(first: int) -> None:
            generator = torch.Generator().manual_seed(fold(seed, path, first))
            block = self.init(generator, (min(rows, self.shape[0] - first), *self.shape[1:]))
            low, high = max(first, start), min(first + rows, stop)
            out[low - start : high - start] = block[low - first : high - first]

        firsts = range(start // rows * rows, stop, rows)
        if len(firsts) == 1:
            fill(firsts[0])
        else:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                list(pool.map(fill, firsts))
        return out


def init(spec: Tree, seed: int = 0, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu") -> Tree:
    """Initial values for a tree of `Param`. They depend on the seed and each leaf's path alone, not on the device."""

    def leaf(path: str, param: Param) -> Tensor:
        if torch.device(device).type == "meta":
            return torch.empty(param.shape, dtype=param.dtype or dtype, device="meta")
        return param.draw(seed, path, 0, param.shape[0], dtype).to(device)

    return tree.map_with_path(leaf, spec)
