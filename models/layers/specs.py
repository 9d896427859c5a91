"""The abstract leaves that several layers have."""

from ... import functional as F
from ...functional.ops.linear import Params
from ..config import Config


def projection(config: Config, inputs: int, axes: tuple[str | None, str | None], *parts: F.Part) -> Params:
    """The spec of one `F.linear`, which joins the projections `parts` that read the same input."""
    shape = (sum(part.size for part in parts), inputs)
    return {"weight": F.Param(shape, axes, F.normal(config.init_std), parts=parts)}


def norm_weight(config: Config, size: int, axis: str | None = "embed") -> F.Param:
    return F.Param((size,), (axis,), F.constant(1.0 - config.norm_offset))
