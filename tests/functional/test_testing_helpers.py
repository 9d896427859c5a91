"""Each check of `F.testing` passes a sound function, and catches a planted fault."""

import pytest
import torch

from deltafold import functional as F

X = torch.linspace(-1, 2, 6)
DOCUMENTS = [[1, 2, 3], [4, 5, 6, 7, 8], [9]]


@pytest.mark.parametrize(
    ("actual", "message"),
    [
        ({"x": X * 1.001}, "x: relative error"),
        ({"x": X.log().exp()}, "x: relative error nan"),
        ({"x": X[None]}, "shape"),
        ({"x": X, "y": X}, "differ in the leaves"),
    ],
)
def test_assert_close(actual, message):
    F.testing.assert_close({"x": X * 1.00001}, {"x": X})
    with pytest.raises(AssertionError, match=message):
        F.testing.assert_close(actual, {"x": X})


def test_assert_close_needs_something_to_compare():
    with pytest.raises(AssertionError, match="no tensors"):
        F.testing.assert_close({}, {})


def product(factor):
    return F.Kernel(lambda a, b: (a * b, (a, b)), lambda saved, needs, dy: (dy * saved[1], factor * dy * saved[0]))


@pytest.mark.parametrize("faulty", [product(1.01), product(-1), product(torch.nan), lambda a, b: a * b.detach()])
def test_check_grads(faulty):
    F.testing.check_grads(lambda params, ids: product(1)(*params.values())[ids], {"a": X, "b": X}, X.long())
    with pytest.raises(AssertionError, match=r"argument 0\.b"):
        F.testing.check_grads(lambda params: faulty(params["a"], params["b"]), {"a": X, "b": X.cos()})


def counting():
    calls = []
    return lambda params: calls.append(1) or params["x"] * len(calls)


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (lambda params: params["x"].add_(1), r"changed its arguments at \['0.x'\]"),
        (lambda params: params.pop("x"), "changed its arguments"),
        (lambda params: params.update(cache=1), "changed its arguments"),
        (lambda params: torch.dropout(params["x"], 0.5, True), "global generator"),
        (counting(), "second call"),
    ],
)
def test_assert_pure(faulty, message):
    F.testing.assert_pure(lambda params, scale: params["x"].log() * scale, {"x": X}, scale=2)
    with torch.random.fork_rng(devices=[]), pytest.raises(AssertionError, match=message):
        F.testing.assert_pure(faulty, {"x": X.clone()})


@pytest.mark.parametrize(
    "faulty",
    [
        lambda batch: batch.tokens.cumsum(1),  # a state that runs on into the next document
        lambda batch: batch.tokens + torch.arange(batch.context.length),  # positions that do not restart
        lambda batch: batch.tokens * len(batch.tokens),  # right in one row only
    ],
)
def test_assert_packing_invariant(faulty):
    F.testing.assert_packing_invariant(lambda batch: batch.tokens + batch.context.positions, DOCUMENTS)
    with pytest.raises(AssertionError, match="document"):
        F.testing.assert_packing_invariant(faulty, DOCUMENTS)
