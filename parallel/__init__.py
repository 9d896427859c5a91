"""The same pure function on many ranks, or mapped over many examples or models. Knows no model."""

from .meshes import Mesh, mesh
from .plans import Plan, gather, plan, shard
from .schedule import Schedule
from .transforms import apply, split, value_and_grad

__all__ = ["Mesh", "Plan", "Schedule", "apply", "gather", "mesh", "plan", "shard", "split", "value_and_grad"]
