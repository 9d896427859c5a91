"""The same pure function on many ranks, or mapped over many examples or models. Knows no model."""

from .mapping import ensemble, per_example, stack, unstack
from .meshes import Mesh, mesh
from .plans import Plan, gather, plan, shard
from .schedule import Schedule
from .transforms import apply, split, value_and_grad

__all__ = [
    "Mesh", "Plan", "Schedule", "apply", "ensemble", "gather", "mesh", "per_example", "plan", "shard", "split", "stack",
    "unstack", "value_and_grad",
]  # fmt: skip
