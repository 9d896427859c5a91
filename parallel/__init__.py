"""The same pure function on many ranks, or mapped over many examples or models. Knows no model."""

from .comm.mesh import Mesh, mesh
from .fsdp.schedule import Schedule
from .plans import Plan, gather, plan, shard
from .transforms import apply, split, value_and_grad
from .vmap import ensemble, per_example, stack, unstack

__all__ = [
    "Mesh", "Plan", "Schedule", "apply", "ensemble", "gather", "mesh", "per_example", "plan", "shard", "split", "stack",
    "unstack", "value_and_grad",
]  # fmt: skip
