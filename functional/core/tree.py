"""Nested dicts and lists of tensors."""

import dataclasses
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import wraps
from itertools import count
from typing import Any, TypeVar

import torch
from torch import Tensor

from .compat import TREE_NODES, register_tree_node
from .errors import InputError

__all__ = ["flatten", "leaves", "map", "map_with_path", "merge", "partition", "paths", "static", "unflatten"]

Tree = Any
Branch = tuple[type, Any, tuple[Any, ...]]  # a node's type, its keys or fixed data, and its children's structures
Structure = Branch | None  # None is a leaf
_KIND, _FIXED = 0, 1  # places in a Branch
T = TypeVar("T")

# A step walks a thousand leaves a dozen times. torch's own walk would take long enough to leave the GPU idle, so only
# its registry of node types is used, which keeps these trees and those of `torch.func` the same. For the same reason,
# each walk below takes dicts, tensors and static values in line.
_STATIC: set[type] = set()


def _open(node: Tree) -> tuple[Any, Iterable[Tree]] | None:
    """A node's keys or fixed data, and its children. None for a leaf."""
    kind = type(node)
    if kind is dict:
        return tuple(node), node.values()
    if kind is list or kind is tuple or (isinstance(node, tuple) and hasattr(node, "_fields")):
        return None, node
    if kind not in TREE_NODES:
        return None
    children, fixed = TREE_NODES[kind].flatten_fn(node)
    return fixed, children


def _collect(node: Tree, found: list[Any]) -> Structure:
    kind = type(node)
    if (opened := (tuple(node), node.values()) if kind is dict else _open(node)) is None:
        found.append(node)
        return None
    parts: list[Structure] = []
    for child in opened[1]:
        if type(child) is Tensor:
            found.append(child)
            parts.append(None)
        else:
            parts.append((type(child), child, ()) if type(child) in _STATIC else _collect(child, found))
    return kind, opened[0], tuple(parts)


def _build(structure: Structure, supply: Iterator[Any]) -> Tree:
    if structure is None:
        return next(supply)
    kind, fixed, parts = structure
    if kind is dict:
        node = {}
        for index, part in enumerate(parts):
            if part is None:
                node[fixed[index]] = next(supply)
            else:
                node[fixed[index]] = part[_FIXED] if part[_KIND] in _STATIC else _build(part, supply)
        return node
    children = [next(supply) if part is None else _build(part, supply) for part in parts]
    if kind is list:
        return children
    return TREE_NODES[kind].unflatten_fn(children, fixed) if kind in TREE_NODES else kind(*children)


def _match(structure: Structure, node: Tree, found: list[Any]) -> None:
    if structure is None:
        found.append(node)
        return
    kind, fixed, parts = structure
    children = node.values() if type(node) is kind is dict and tuple(node) == fixed else _children_like(structure, node)
    for index, child in enumerate(children):
        if (part := parts[index]) is None:
            found.append(child)
        elif part[_FIXED] is not child or part[_KIND] not in _STATIC:
            _match(part, child, found)


def _children_like(structure: Branch, node: Tree) -> list[Tree]:
    (kind, fixed, parts), opened = structure, _open(node)
    if opened is None or type(node) is not kind:
        raise InputError(f"{_MISMATCH}: one has a {kind.__name__} where the other has a {type(node).__name__}")
    children = list(opened[1])
    if opened[0] != fixed:
        if not isinstance(node, dict) or kind not in (dict, OrderedDict) or set(node) != set(fixed):
            raise InputError(f"{_MISMATCH}: a {kind.__name__} has {fixed} in one and {opened[0]} in the other")
        children = [node[key] for key in fixed]
    if len(children) != len(parts):
        raise InputError(f"{_MISMATCH}: a {kind.__name__} has {len(parts)} items, and its match {len(children)}")
    return children


_MISMATCH = "two trees that must match have different structures"


def flatten(tree: Tree) -> tuple[list[Any], Structure]:
    """The leaves in order, and the structure that `unflatten` puts them back into."""
    found: list[Any] = []
    return found, _collect(tree, found)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Tree:
    supply = iter(list(leaves))
    try:
        tree = _build(structure, supply)
    except StopIteration:
        raise InputError("there are fewer leaves than this structure holds") from None
    if list(supply):
        raise InputError("there are more leaves than this structure holds")
    return tree


def leaves(tree: Tree) -> list[Any]:
    return flatten(tree)[0]


def leaves_like(structure: Structure, tree: Tree) -> list[Any]:
    """The leaves of `tree` in the order of `structure`, whatever the order of its keys."""
    found: list[Any] = []
    _match(structure, tree, found)
    return found


def map(f: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `f` to the matching leaves of one or more trees of the same structure."""
    first, structure = flatten(tree)
    columns = [leaves_like(structure, other) for other in others]
    return unflatten(structure, [f(*row) for row in zip(first, *columns, strict=True)])


def map_children(f: Callable[[Tree], Tree], node: Tree) -> Tree:
    """Apply `f` to each direct child of a node. A leaf stays as it is."""
    if (opened := _open(node)) is None:
        return node
    children = [f(child) for child in opened[1]]
    return _build((type(node), opened[0], (None,) * len(children)), iter(children))


def paths(tree: Tree) -> dict[str, Any]:
    """Every leaf under its dotted path, such as `layers.0.mlp.down.weight`."""
    return dict(_named(tree, "", []))


def _named(node: Tree, prefix: str, found: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    if type(node) is dict:
        for key, child in node.items():
            if type(child) is Tensor:
                found.append((f"{prefix}{key}", child))
            elif type(child) not in _STATIC:
                _named(child, f"{prefix}{key}.", found)
        return found
    if (opened := _open(node)) is None:
        found.append((prefix[:-1], node))
        return found
    names: Iterable[Any] = node if isinstance(node, dict) else getattr(node, "_fields", count())
    if not isinstance(node, dict | list | tuple) and (with_keys := TREE_NODES[type(node)].flatten_with_keys_fn):
        names = [getattr(key, "name", index) for index, (key, _) in enumerate(with_keys(node)[0])]
    for name, child in zip(names, opened[1], strict=False):
        _named(child, f"{prefix}{name}.", found)
    return found


def map_with_path(f: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Like `map`, with each leaf's dotted path as the first argument."""
    names = iter(_named(tree, "", []))
    return map(lambda *row: f(next(names)[0], *row), tree, *others)


def partition(predicate: Callable[[str, Any], bool], tree: Tree) -> tuple[Tree, Tree]:
    """Split into the leaves for which `predicate(path, leaf)` holds and the rest; `merge` undoes it.

    A dict omits the keys that went to the other side. A list or tuple keeps its length and holds `{}` in their
    place, because `torch.func` refuses `None`.
    """

    def keep(node: Tree, prefix: str, wanted: bool) -> Tree:
        if isinstance(node, dict):
            kept = {key: keep(child, f"{prefix}{key}.", wanted) for key, child in node.items()}
            return {key: child for key, child in kept.items() if not _is_absent(child)}
        if _is_sequence(node):
            names = getattr(node, "_fields", range(len(node)))
            items = [keep(child, f"{prefix}{name}.", wanted) for name, child in zip(names, node, strict=True)]
            return {} if all(_is_absent(item) for item in items) else _sequence_like(node, items)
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
            joined = {**a, **b}
            for key in a:
                if key in b:
                    joined[key] = join(a[key], b[key], f"{prefix}{key}.")
            return joined
        if _is_sequence(a) and type(b) is type(a) and len(a) == len(b):
            names = getattr(a, "_fields", range(len(a)))
            return _sequence_like(a, [join(x, y, f"{prefix}{name}.") for name, x, y in zip(names, a, b, strict=True)])
        raise InputError(f"cannot merge two trees that both have something at {prefix[:-1]!r}")

    return join(first, second, "")


def _is_absent(node: Tree) -> bool:
    return isinstance(node, dict) and not node


def _is_sequence(node: Tree) -> bool:
    return type(node) in (list, tuple) or (isinstance(node, tuple) and hasattr(node, "_fields"))


def _sequence_like(node: Tree, items: list[Tree]) -> Tree:
    return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)


def _register(cls: Any, split: Callable[..., Any], join: Callable[..., Any], child_names: Callable[..., Any]) -> None:
    """Make a class a node of torch's trees, and of JAX's, by which chex's assertions walk them.

    deltafold never imports JAX. It is told of the class when the first instance is made after someone else has.
    """
    register_tree_node(cls, split, join, child_names)
    initialize, known_to_jax = cls.__init__, False

    @wraps(initialize)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal known_to_jax
        if not known_to_jax and not torch.compiler.is_compiling() and "jax.tree_util" in sys.modules:
            known_to_jax = True
            with suppress(ValueError):  # its author may have registered it already
                sys.modules["jax.tree_util"].register_pytree_node(cls, split, lambda fixed, items: join(items, fixed))
        initialize(self, *args, **kwargs)

    if dataclasses.is_dataclass(cls):
        cls.__init__ = __init__  # type: ignore[method-assign, misc]


def static(cls: type[T]) -> type[T]:
    """Class decorator: instances ride along in a tree as structure, with no leaves to map or differentiate."""
    _STATIC.add(cls)
    _register(cls, lambda value: ([], value), lambda _, value: value, lambda _: ())
    return cls


def record(*tensor_fields: str) -> Callable[[type[T]], type[T]]:
    """Class decorator for a frozen dataclass: the named fields are subtrees, and the others are structure.

    A named field that holds `None` is structure too, because `torch.func` would take it for a leaf and refuse it.
    """

    def register(cls: type[T]) -> type[T]:
        fields = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]

        def split(value: T) -> tuple[list[Any], tuple[Any, ...]]:
            present = tuple([name for name in tensor_fields if getattr(value, name) is not None])
            fixed = tuple([(name, getattr(value, name)) for name in fields if name not in present])
            return [getattr(value, name) for name in present], (present, fixed)

        def join(children: Iterable[Any], structure: tuple[Any, ...]) -> T:
            # Transforms rebuild trees around stacked tensors and plain integers, so validation must not run.
            present, fixed = structure
            value = object.__new__(cls)
            vars(value).update([*zip(present, children, strict=True), *fixed])
            return value

        _register(cls, split, join, lambda structure: structure[0])
        return cls

    return register
