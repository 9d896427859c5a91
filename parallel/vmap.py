"""One function over many examples or many models, on one device, with `torch.func.vmap`."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..functional import Batch, InputError, pack, tree, unpack
from ..functional.batches.batch import ID
from ..functional.core.context import require_unpadded
from ..functional.core.tree import Tree


def stack(members: Sequence[Tree]) -> Tree:
    """Trees of one structure as one tree, whose leaves have a new first axis."""
    if isinstance(members, dict) or not (members := list(members)):
        raise InputError("stack needs a list of at least one tree")

    def leaf(path: str, *values: Tensor) -> Tensor:
        _check_tensors((path, value) for value in values)
        if len(shapes := {tuple(value.shape) for value in values}) > 1:
            raise InputError(f"cannot stack {path!r}, whose shapes differ: {sorted(shapes)}")
        if len(dtypes := {str(value.dtype) for value in values}) > 1:
            raise InputError(f"cannot stack {path!r}, whose dtypes differ: {sorted(dtypes)}")
        return torch.stack(values)

    return tree.map_with_path(leaf, *members)


def _check_tensors(leaves: Iterable[tuple[str, Any]]) -> None:
    for path, leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise InputError(f"what differs between members must be a tensor, but {path!r} is {leaf!r}")


def unstack(stacked: Tree) -> list[Tree]:
    """The inverse of `stack`. The members' leaves are views."""
    return [tree.map(lambda leaf, n=number: leaf[n], stacked) for number in range(_size(stacked))]


def _size(stacked: Tree) -> int:
    leaves = tree.paths(stacked)
    _check_tensors(leaves.items())
    sizes = {path: leaf.shape[:1] for path, leaf in leaves.items()}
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

    if chunk is not None and chunk < 1:
        raise InputError(f"chunk must be at least 1, or None for all at once, not {chunk}")

    def over_members(*args: Any, **kwargs: Any) -> Tree:
        if not 1 <= mapped <= len(args):
            raise InputError(f"mapped={mapped} must count from 1 to the {len(args)} positional arguments of this call")
        _size(args[:mapped])
        return torch.func.vmap(lambda *member: f(*member, *args[mapped:], **kwargs), chunk_size=chunk)(*args[:mapped])

    return over_members


def per_example(f: Callable[..., Tree], chunk: int | None = None) -> Callable[..., Tree]:
    """Make `f(params, batch, ...)` give a result for each document of the batch, stacked in their order.

    Each is what `f` gives for that document alone. Documents of one length share a context, and so run together,
    at most `chunk` at a time; one with media runs by itself. For gradients, pass `F.value_and_grad(loss)`.
    """

    def over_documents(params: Tree, batch: Batch, *args: Any, **kwargs: Any) -> Tree:
        require_unpadded(batch.context, "parallel.per_example")
        if not batch.context.documents:
            raise InputError("this batch is all padding, so it has no examples")
        columns = {"tokens": batch.tokens, "labels": batch.labels, "per_token": batch.per_token}
        if (rope := batch.context.rope) is not None:
            columns["rope"] = rope.movedim(0, -1) if rope.ndim == 3 else rope
        documents = unpack(batch, columns)
        per_document = {ID: batch.document_ids, **batch.per_document}
        media, by_shape = unpack(batch, batch.media), defaultdict(list)
        for number, document in enumerate(documents):
            document["per_document"] = {name: values[number] for name, values in per_document.items()}
            by_shape[len(document["tokens"]), number if media[number] else None].append(number)

        def alike(numbers: list[int]) -> Tree:
            blank = pack([[0] * len(documents[numbers[0]]["tokens"])], device=batch.tokens.device)

            def one(document: Tree) -> Tree:
                row = tree.map(lambda values: values[None], document)
                if (rope := row.get("rope")) is not None and rope.ndim == 3:
                    rope = rope.movedim(-1, 0)
                context = dataclasses.replace(blank.context, bidirectional=batch.context.bidirectional, rope=rope)
                side_data = {name: row[name] for name in ("per_token", "per_document")}
                alone = Batch(row["tokens"], blank.targets, context, **side_data, media=media[numbers[0]])
                return f(params, alone.with_labels(row["labels"]), *args, **kwargs)

            return ensemble(one, 1, chunk)(stack([documents[number] for number in numbers]))

        results = [alike(numbers) for numbers in by_shape.values()]
        if len(results) == 1:
            return results[0]
        order = torch.tensor([number for numbers in by_shape.values() for number in numbers]).argsort()
        return tree.map_with_path(lambda path, *groups: _joined(path, groups)[order], *results)

    return over_documents


def _joined(path: str, groups: Sequence[Tensor]) -> Tensor:
    if len({group.shape[1:] for group in groups}) > 1:
        raise InputError(
            f"cannot stack the result{f' {path!r}' if path else ''}, whose shape depends on the document's length. "
            "Reduce it over the tokens; or run the whole batch, and cut it into documents with F.unpack."
        )
    return torch.cat(tuple(groups))
