"""Hopper's matmuls with a fused last step. The interpreter has no bfloat16, so they run in float32 here."""

from unittest import mock

import pytest
import torch

from deltafold import functional as F
from deltafold.functional.testing import operator_calls
from support.adapted import plain_feed_forward_sample

pytestmark = [
    pytest.mark.parametrize("backend", ["triton"], indirect=True),
    pytest.mark.filterwarnings("ignore:overflow encountered", "ignore:invalid value encountered"),
]


@pytest.fixture
def kernels(backend, monkeypatch):
    """Records the calls of both."""
    from deltafold.functional.backends.cuda.kernels import head_exponentials, hopper_matmul, matmul_swiglu

    monkeypatch.setattr(hopper_matmul, "dtypes_served", lambda device: (torch.float32,))
    recorder = mock.Mock(score=mock.Mock(wraps=head_exponentials.score), swiglu=mock.Mock(wraps=matmul_swiglu.forward))
    monkeypatch.setattr(head_exponentials, "score", recorder.score)
    monkeypatch.setattr(matmul_swiglu, "forward", recorder.swiglu)
    return recorder


def assert_matches_reference(function, args, backend):
    errors = operator_calls.errors((function, args), backend)
    assert {
        name: error for name, error in errors.items() if not error <= operator_calls.TOLERANCES[torch.float32]
    } == {}


def head_inputs(rows, width=72, vocabulary=520):
    generator = torch.Generator().manual_seed(0)
    x, head = torch.randn(rows, width, generator=generator), torch.randn(vocabulary, width, generator=generator) / 4
    return x, head, torch.randint(vocabulary, (rows,), generator=generator), torch.rand(rows, generator=generator)


def shifted(x):
    """The same values, at an address that the copy engine refuses."""
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


LAYOUTS = {"shifted": shifted, "transposed": lambda x: x.T.contiguous().T}


@pytest.mark.parametrize(
    ("rows", "width", "vocabulary", "fused"),
    [(1, 4, 4, True), (130, 72, 520, True), (300, 64, 512, True), (9, 72, 521, False), (9, 70, 520, False)],
)
def test_cross_entropy(kernels, backend, rows, width, vocabulary, fused):
    assert_matches_reference(F.linear_cross_entropy, head_inputs(rows, width, vocabulary), backend)
    assert kernels.score.called == fused


@pytest.mark.parametrize("offset", [0.0, -400.0])
def test_labels_far_below_the_likeliest_token(kernels, backend, offset):
    x, head, labels, weights = head_inputs(300)
    x[[3, 299]] *= 30  # the middle tile of rows needs no second pass
    x[:, 0], head[:, 0] = 1.0, offset
    logits = x @ head.T
    assert (logits.amax(1) - logits[range(300), labels])[[3, 299]].min() > 90  # whose exponential overflows
    expected, got = (
        operator_calls.values_and_grads(F.linear_cross_entropy, (x, head, labels, weights), F.Run(name))
        for name in ("reference", backend)
    )
    for found in expected, got:
        found["gradient of argument 0"][:, 0] = 0  # zero but for rounding, which the offset multiplies
    F.testing.assert_close(got, expected)
    assert kernels.score.called


def test_a_certain_label_keeps_the_digits_of_its_gradient(kernels, backend):
    x, head, labels, weights = head_inputs(5)
    x = head[labels] * 7
    wide = (x.double(), head.double(), labels, weights.double())
    expected = operator_calls.values_and_grads(F.linear_cross_entropy, wide, F.Run("reference"))
    got = operator_calls.values_and_grads(F.linear_cross_entropy, (x, head, labels, weights), F.Run(backend))
    assert 1e-11 < expected["result 0"] < 1e-5  # too small for float32 to take from 1, but not for the oracle
    assert F.testing.relative_error(got["gradient of argument 1"], expected["gradient of argument 1"]) < 1e-4


@pytest.mark.parametrize("label", [-1, 520, 2**32 + 3])
def test_a_label_outside_the_vocabulary_spoils_only_its_row(kernels, backend, label):
    x, head, labels, _ = head_inputs(3)
    expected = F.linear_logprobs(x, head, labels)
    labels[1] = label
    logprobs, _, d_logits = kernels.score(x, head, labels)
    torch.testing.assert_close(logprobs, expected.index_fill(0, torch.tensor(1), torch.nan), equal_nan=True)
    assert d_logits[[0, 2]].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
def test_labels_of_other_types_write_nothing_past_the_last_row(kernels, backend, dtype):
    x, head, labels, _ = head_inputs(5)
    labels, room, new_empty = labels % 256, torch.zeros(64, len(head)), torch.Tensor.new_empty

    def in_room(like, shape, **options):
        return room[:5] if shape == (5, len(head)) else new_empty(like, shape, **options)

    with mock.patch.object(torch.Tensor, "new_empty", in_room):
        logprobs, *_ = kernels.score(x, head, labels.to(dtype))
    torch.testing.assert_close(logprobs, F.linear_logprobs(x, head, labels))
    assert room[:5].all() and not room[5:].any()


@pytest.mark.parametrize(
    ("width", "size", "rows", "fused"),
    [(72, 512, 300, True), (4, 256, 1, True), (70, 256, 9, False), (8, 128, 9, False)],
)
def test_feed_forward(kernels, backend, width, size, rows, fused):
    assert_matches_reference(*plain_feed_forward_sample(width, size, rows, torch.float32, "cpu"), backend)
    assert kernels.swiglu.called == fused


@pytest.mark.parametrize("trained", range(3))
def test_feed_forward_with_one_trained_argument(kernels, backend, trained):
    function, args = plain_feed_forward_sample(8, 256, 9, torch.float32, "cpu")
    assert_matches_reference(
        lambda own, run: function(*args[:trained], own, *args[trained + 1 :], run=run), (args[trained],), backend
    )
    assert kernels.swiglu.called


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout(kernels, backend, layout):
    function, args = plain_feed_forward_sample(8, 256, 9, torch.float32, "cpu")
    assert_matches_reference(lambda *args, run: function(*args, run=run).sum(0), F.tree.map(layout, args), backend)
    x, head, labels, weights = head_inputs(9)
    assert_matches_reference(F.linear_cross_entropy, (layout(x), layout(head), labels, weights), backend)
    assert kernels.swiglu.called and kernels.score.called


def test_misshapen_weights_never_reach_the_kernels(kernels, backend):
    function, (x, gate_up, down) = plain_feed_forward_sample(8, 256, 9, torch.float32, "cpu")
    for args in (x[:, :4], gate_up, down), (x, {"weight": gate_up["weight"][:256]}, down):
        with pytest.raises(RuntimeError):
            function(*args, run=F.Run(backend))
    x, head, labels, weights = head_inputs(9)
    with pytest.raises(RuntimeError):
        F.linear_cross_entropy(x[:, :64].requires_grad_(), head, labels, weights, run=F.Run(backend))
    assert not kernels.swiglu.called and not kernels.score.called
