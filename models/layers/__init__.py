"""The layers that blocks are made of."""

from .dense import ATTENTION, DELTA_NET, MLP
from .moe import MOE

__all__ = ["ATTENTION", "DELTA_NET", "MLP", "MOE"]
