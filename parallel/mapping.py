"""One function over many examples or many models, on one device, with `torch.func.vmap`."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..functional import Batch, InputError, pack, tree, unpack
from ..functional.tree import Tree


def stack(members: Sequence[Tree]) -> Tree:
    """Trees of one structure as one tree, whose leaves have a new first axis."""
    if not members:
        raise InputError("stack needs at least one tree")

    def leaf(path: str, *values: Tensor) -> Tensor:
        if len(shapes := {tuple(value.shape) for value in values}) > 1:
            raise InputError(f"cannot stack {path!r}, whose shapes differ: {sorted(shapes)}")
        return torch.stack(values)

    return tree.map_with_path(leaf, *members)


def unstack(stacked: Tree) -> list[Tree]:
    """The inverse of `stack`. The members' leaves are views."""
    return [tree.map(lambda leaf, n=number: leaf[n], stacked) for number in range(_size(stacked))]


def _size(stacked: Tree) -> int:
    sizes = {path: leaf.shape[:1] for path, leaf in tree.paths(stacked).items()}
    if not sizes:
        raise InputError("there are no members: the stacked tree is empty")
    first = next(iter(sizes.values()))
    if odd := [path for path, size in sizes.items() if size != first or not size]:
        raise InputError(f"the first axis of {odd[0]!r} does not count the members. Join them with parallel.stack.")
    return first[0]


def ensemble(f: Callable[..., Tree], mapped: int = 1, chunk: int | None = None) -> Callable[..., Tree]:
    """Run `f` for every member at once. Its first `mapped` arguments and its results are stacked; the rest are shared.

    Whatever `f` closes over, such as a frozen base, is shared too. `chunk` limits how many members run together.
    """

    def over_members(*args: Any, **kwargs: Any) -> Tree:
        _size(args[:mapped])
        return torch.func.vmap(lambda *own: f(*own, *args[mapped:], **kwargs), chunk_size=chunk)(*args[:mapped])

    return over_members


def per_example(f: Callable[..., Tree], chunk: int | None = None) -> Callable[..., Tree]:
    """Make `f(params, batch, ...)` give a result for each document of the batch, stacked in their order.

    Each is what `f` gives for that document alone. Documents of one length share a context, and so run together,
    at most `chunk` at a time. For gradients, pass `F.value_and_grad(loss)`.
    """

    def over_documents(params: Tree, batch: Batch, *args: Any, **kwargs: Any) -> Tree:
        tokens, labels = unpack(batch, batch.tokens), unpack(batch, batch.labels)
        if not tokens:
            raise InputError("this batch is all padding, so it has no examples")
        by_length = defaultdict(list)
        for number, document in enumerate(tokens):
            by_length[len(document)].append(number)

        def alike(length: int, numbers: list[int]) -> Tree:
            blank = pack([[0] * length], device=batch.tokens.device)
            context = dataclasses.replace(blank.context, bidirectional=batch.context.bidirectional)

            def one(tokens: Tensor, labels: Tensor) -> Tree:
                return f(params, Batch(tokens[None], blank.targets, context).with_labels(labels[None]), *args, **kwargs)

            return ensemble(one, 2, chunk)(*(torch.stack([own[n] for n in numbers]) for own in (tokens, labels)))

        results = [alike(*group) for group in by_length.items()]
        if len(results) == 1:
            return results[0]
        order = torch.tensor([number for numbers in by_length.values() for number in numbers]).argsort()
        return tree.map(lambda *groups: torch.cat(groups)[order], *results)

    return over_documents
