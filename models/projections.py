"""Finding and replacing the projections of a parameter tree: the dicts that `F.linear` takes."""

from collections.abc import Callable

from ..functional.core.tree import Tree
from ..functional.ops.linear import Params


def map_projections(f: Callable[[str, Params], Params], params: Tree, prefix: str = "") -> Tree:
    """Replace each projection by `f(path, projection)`, where `path` is like `layers.0.mlp.down`."""
    if isinstance(params, list):
        return [map_projections(f, child, f"{prefix}{index}.") for index, child in enumerate(params)]
    if not isinstance(params, dict):
        return params
    if "weight" in params or "lora" in params:
        return f(prefix[:-1], params)
    return {key: map_projections(f, child, f"{prefix}{key}.") for key, child in params.items()}


def projections(params: Tree) -> dict[str, Params]:
    """Every projection under its path."""
    found: dict[str, Params] = {}
    map_projections(found.setdefault, params)
    return found
