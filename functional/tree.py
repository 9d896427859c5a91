"""Nested dicts and lists of tensors. The only module that touches torch's private pytree API."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch.utils import _pytree

from .errors import InputError

__all__ = ["flatten", "leaves", "map", "map_with_path", "merge", "partition", "paths", "static", "unflatten"]

Tree = Any
Structure = _pytree.TreeSpec
T = TypeVar("T")


def flatten(tree: Tree) -> tuple[list[Any], Structure]:
    """The leaves in order, and the structure that `unflatten` puts them back into."""
    return _pytree.tree_flatten(tree)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Tree:
    return _pytree.tree_unflatten(leaves, structure)


def leaves(tree: Tree) -> list[Any]:
    return _pytree.tree_leaves(tree)


def leaves_like(structure: Structure, tree: Tree) -> list[Any]:
    """The leaves of `tree` in the order of `structure`, whatever the order of its keys."""
    try:
        return structure.flatten_up_to(tree)
    except ValueError as error:
        raise InputError(f"two trees that must match have different structures: {error}") from None


def map(f: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `f` to the matching leaves of one or more trees of the same structure."""
    first, structure = flatten(tree)
    columns = [leaves_like(structure, other) for other in others]
    return unflatten(structure, [f(*row) for row in zip(first, *columns, strict=True)])


def paths(tree: Tree) -> dict[str, Any]:
    """Every leaf under its dotted path, such as `layers.0.mlp.down.weight`."""

    def word(key: Any) -> str:
        return str(next(getattr(key, field) for field in ("key", "idx", "name") if hasattr(key, field)))

    return {".".join(word(key) for key in keys): leaf for keys, leaf in _pytree.tree_flatten_with_path(tree)[0]}


def map_with_path(f: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Like `map`, with each leaf's dotted path as the first argument."""
    return map(f, unflatten(flatten(tree)[1], paths(tree)), tree, *others)


def partition(predicate: Callable[[str, Any], bool], tree: Tree) -> tuple[Tree, Tree]:
    """Split into the leaves for which `predicate(path, leaf)` holds and the rest; `merge` undoes it.

    A dict omits the keys that went to the other side. A list keeps its length and holds `{}` in their place,
    because `torch.func` refuses `None`.
    """

    def keep(node: Tree, prefix: str, wanted: bool) -> Tree:
        if isinstance(node, dict):
            kept = {key: keep(child, f"{prefix}{key}.", wanted) for key, child in node.items()}
            return {key: child for key, child in kept.items() if not _is_absent(child)}
        if isinstance(node, list):
            items = [keep(child, f"{prefix}{index}.", wanted) for index, child in enumerate(node)]
            return {} if all(_is_absent(item) for item in items) else items
        if not leaves(node):
            return {} if wanted else node
        return node if bool(predicate(prefix[:-1], node)) == wanted else {}

    return keep(tree, "", True), keep(tree, "", False)


def merge(first: Tree, second: Tree) -> Tree:
    """Join two trees that hold different leaves. No tensor is copied."""

    def join(a: Tree, b: Tree, prefix: str) -> Tree:
        if _is_absent(a) or _is_absent(b):
            return b if _is_absent(a) else a
        if isinstance(a, dict) and isinstance(b, dict):
            return {key: join(a.get(key, {}), b.get(key, {}), f"{prefix}{key}.") for key in {**a, **b}}
        if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
            return [join(x, y, f"{prefix}{index}.") for index, (x, y) in enumerate(zip(a, b, strict=True))]
        raise InputError(f"cannot merge two trees that both have something at {prefix[:-1]!r}")

    return join(first, second, "")


def _is_absent(node: Tree) -> bool:
    return isinstance(node, dict) and not node


def static(cls: type[T]) -> type[T]:
    """Class decorator: instances ride along in a tree as structure, with no leaves to map or differentiate."""
    _pytree.register_pytree_node(
        cls, lambda value: ([], value), lambda _, value: value, flatten_with_keys_fn=lambda value: ([], value)
    )
    return cls


def record(*tensor_fields: str) -> Callable[[type[T]], type[T]]:
    """Class decorator for a frozen dataclass: the named fields are subtrees, and the others are structure."""

    def register(cls: type[T]) -> type[T]:
        fixed = [field.name for field in dataclasses.fields(cls) if field.name not in tensor_fields]  # type: ignore[arg-type]

        def split(value: T) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(value, name) for name in tensor_fields], tuple(getattr(value, name) for name in fixed)

        def split_with_keys(value: T) -> tuple[list[Any], tuple[Any, ...]]:
            children, rest = split(value)
            return [
                (_pytree.GetAttrKey(name), child) for name, child in zip(tensor_fields, children, strict=True)
            ], rest

        def join(children: Iterable[Any], rest: tuple[Any, ...]) -> T:
            # Transforms rebuild trees around stacked tensors and plain integers, so validation must not run.
            value = object.__new__(cls)
            vars(value).update(zip((*tensor_fields, *fixed), (*children, *rest), strict=True))
            return value

        _pytree.register_pytree_node(cls, split, join, flatten_with_keys_fn=split_with_keys)
        return cls

    return register
