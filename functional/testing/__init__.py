"""Checks for pure functions: the ones that deltafold's own layers are held to."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..batches.batch import Batch
from ..batches.packing import Ids, pack, unpack
from ..core import tree
from ..core.tree import Tree

__all__ = ["assert_causal", "assert_close", "assert_packing_invariant", "assert_pure", "check_grads"]


def _tensors(values: Tree) -> dict[str, Tensor]:
    return {path: leaf for path, leaf in tree.paths(values).items() if isinstance(leaf, Tensor)}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """`|actual - expected| / |expected|` in the L2 norm; the plain distance where `expected` is all zeros."""
    actual, expected = (x.detach().cpu().double() for x in (actual, expected))
    return float((actual - expected).norm() / (expected.norm() or 1.0))


def assert_close(actual: Tree, expected: Tree, tolerance: float = 1e-4) -> None:
    """Every leaf has the expected shape and a relative L2 error of at most `tolerance`. NaN never passes."""
    got, wanted = _tensors(actual), _tensors(expected)
    if got.keys() != wanted.keys():
        raise AssertionError(f"the trees differ in the leaves {sorted(got.keys() ^ wanted.keys())}")
    if not wanted:
        raise AssertionError("there are no tensors to compare")
    faults = []
    for path, leaf in wanted.items():
        if got[path].shape != leaf.shape:
            faults.append(f"{path or 'value'}: shape {tuple(got[path].shape)}, expected {tuple(leaf.shape)}")
        elif not (error := relative_error(got[path], leaf)) <= tolerance:
            faults.append(f"{path or 'value'}: relative error {error:.2e}, allowed {tolerance:.0e}")
    if faults:
        raise AssertionError("\n".join(faults))


def check_grads(f: Callable[..., Tree], *args: Tree, tolerance: float = 1e-5, seed: int = 0) -> None:
    """The gradient of `f(*args)` matches central differences in float64, along a random direction for each leaf."""
    generator = torch.Generator().manual_seed(seed)

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator, dtype=torch.float64).to(like.device)

    paths, (leaves, structure) = list(tree.paths(args)), tree.flatten(args)
    point = {i: x.detach().double() for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.is_floating_point()}
    if not point:
        raise AssertionError("there is no floating-point argument to differentiate")

    def outputs(values: dict[int, Tensor]) -> list[Tensor]:
        result = f(*tree.unflatten(structure, [values.get(i, leaf) for i, leaf in enumerate(leaves)]))
        return [out for out in _tensors(result).values() if out.is_floating_point()]

    cotangents = [noise(out) for out in outputs(point)]

    def projected(values: dict[int, Tensor]) -> Tensor:
        return torch.stack([(out * dy).sum() for out, dy in zip(outputs(values), cotangents, strict=True)]).sum()

    grads, step = torch.func.grad(projected)(point), 1e-6
    for i, value in point.items():
        direction = noise(value)
        ahead, behind = (projected({**point, i: value + sign * step * direction}) for sign in (1, -1))
        measured, claimed = float(ahead - behind) / (2 * step), float((grads[i] * direction).sum())
        rounding = 1e-14 * max(abs(float(ahead)), 1.0) / step
        if not abs(measured - claimed) <= tolerance * max(abs(measured), float(grads[i].norm())) + rounding:
            raise AssertionError(
                f"argument {paths[i]}: the gradient gives {claimed:.8g}, differences give {measured:.8g}"
            )


def assert_pure(f: Callable[..., Tree], *args: Tree, **kwargs: Any) -> None:
    """`f` leaves its arguments and torch's global generator alone, and gives the same result twice."""

    def snapshot(values: Tree) -> dict[str, Any]:
        return {path: x.detach().clone() if isinstance(x, Tensor) else x for path, x in tree.paths(values).items()}

    def changes(old: dict[str, Any], values: Tree) -> list[str]:
        new = tree.paths(values)
        return sorted(old.keys() ^ new.keys()) or [path for path in old if not _identical(old[path], new[path])]

    before, generator = snapshot((args, kwargs)), torch.get_rng_state()
    first = snapshot(f(*args, **kwargs))
    if changed := changes(before, (args, kwargs)):
        raise AssertionError(f"the function changed its arguments at {[path[2:] for path in changed]}")
    if not torch.equal(generator, torch.get_rng_state()):
        raise AssertionError("the function drew from torch's global generator; pass randomness as an argument")
    if changed := changes(first, f(*args, **kwargs)):
        raise AssertionError(f"a second call gave a different result at {changed}")


def _identical(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and a.dtype == b.dtype and bool(((a == b) | ((a != a) & (b != b))).all())
    return a is b or bool(a == b)


def assert_packing_invariant(
    f: Callable[[Batch], Tensor],
    documents: Sequence[Ids],
    tolerance: float = 1e-4,
    device: torch.device | str | None = None,
) -> None:
    """`f(batch)` [B, T, ...] gives each document what it gets alone, both in one row and in padded rows."""
    alone = [f(pack([document], device=device))[0] for document in documents]
    for length in None, max(len(document) for document in documents) + 3:
        batch = pack(documents, length, device=device)
        assert_close({"document": unpack(batch, f(batch))}, {"document": alone}, tolerance)


def assert_causal(
    f: Callable[[Batch], Tensor], document: Ids, tolerance: float = 1e-5, device: torch.device | str | None = None
) -> None:
    """No token's result depends on a later token.

    Args:
        f: From a batch to a tensor [B, T, ...], such as `partial(models.logits, config, params)`.
        document: Token ids, not all the same. Each of its tails in turn is replaced by other ids from it.
        tolerance: The relative L2 error by which the results before that tail may change.
        device: Where the batches go.
    """
    ids = [int(token) for token in document]
    known = sorted(set(ids))
    if len(known) < 2:
        raise AssertionError("the document needs at least two different token ids")
    other = dict(zip(known, [*known[1:], known[0]], strict=True))
    expected = f(pack([ids], device=device))[0]
    for first in range(1, len(ids)):
        changed = f(pack([ids[:first] + [other[token] for token in ids[first:]]], device=device))[0]
        if not (error := relative_error(changed[:first], expected[:first])) <= tolerance:
            raise AssertionError(
                f"changing the tokens from position {first} on changed the results before it, by a relative {error:.2e}"
            )
