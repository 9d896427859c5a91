"""The layers that blocks are made of. Each is a formula of public operators, which you can copy and change."""

from .attention import ATTENTION
from .delta_net import DELTA_NET
from .mlp import MLP
from .moe import MOE

__all__ = ["ATTENTION", "DELTA_NET", "MLP", "MOE"]
