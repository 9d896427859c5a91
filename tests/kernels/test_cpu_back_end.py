"""The CPU's hand-written backward passes against the references, and against finite differences."""

import pytest
import torch

from deltafold import functional as F
from deltafold.functional.core import dispatch
from deltafold.functional.testing import operator_calls
from deltafold.models.testing import layer_calls
from support import recurrence

TUNED = sorted(dispatch.implementations("cpu", "cpu"))


def test_it_serves_the_cpu_by_default():
    assert dispatch.resolve("auto", "cpu") == "cpu" and "causal_conv" in TUNED


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [name.replace("l2_norm", "gated_delta_net") for name in TUNED])
def test_results_and_gradients(name, dtype):
    errors = operator_calls.errors(layer_calls.samples("cpu", dtype, (1, 2, 3, 70), 16)[name])
    assert {what: error for what, error in errors.items() if not error <= operator_calls.TOLERANCES[dtype]} == {}


@pytest.mark.parametrize("lengths", [(1,), (2,), (1, 2, 5)])
@pytest.mark.parametrize("width", [1, 4, 6])
def test_convolution_of_documents_shorter_than_its_taps(lengths, width):
    context = F.pack([[0] * length for length in lengths]).context
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(shape, generator=generator).double() for shape in ((1, sum(lengths), 3), (3, width)))
    assert max(operator_calls.errors((F.causal_conv, (x, weight, context))).values()) < 1e-12
    assert torch.autograd.gradcheck(F.causal_conv, (x.requires_grad_(), weight.requires_grad_(), context))


@pytest.mark.parametrize("heads", [(1, 1), (2, 2), (2, 6)])
@pytest.mark.parametrize("lengths", [(1,), (16,), (40, 1, 17, 33)])
def test_delta_rule_is_the_recurrence_in_float64(lengths, heads):
    *tensors, context, initial = recurrence.inputs("mixed decay", lengths, heads, (8, 6))
    args = (*(x.double() for x in tensors), context, initial.double())
    recurrence.assert_matches_recurrence(args, "auto", 1e-11)
    F.testing.assert_pure(operator_calls.values_and_grads, F.gated_delta_rule, args, F.Run())


@pytest.mark.parametrize("used", [0, 1])
def test_delta_rule_with_one_result_unused(used):
    def one(*args, run):
        return F.gated_delta_rule(*args, run=run)[used]

    args = recurrence.inputs("mild decay", (20, 3))
    F.testing.assert_close(*(operator_calls.values_and_grads(one, args, F.Run(name)) for name in ("auto", "reference")))


def test_l2_norm_of_long_short_and_zero_vectors():
    x = torch.randn(3, 5, generator=torch.Generator().manual_seed(0)).double() * torch.tensor([[10], [1e-3], [0]])
    assert max(operator_calls.errors((F.l2_norm, (x,))).values()) < 1e-12


def assert_as_reference(f):
    F.testing.assert_close(f(F.Run()), f(F.Run("reference")), 1e-5)


def small_call(name):
    """An operator's first result as a function of its first argument, with the other arguments frozen."""
    q, *rule = recurrence.inputs("mild decay", (20, 3))
    weight = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
    x, *rest = {
        "causal_conv": (q[:, :, 0], weight, rule[4]),
        "rms_norm": (q, weight[:, 0]),
        "gated_rms_norm": (q, rule[0], weight[:, 0]),
        "gated_delta_rule": (q, *rule),
    }.get(name, (q,))
    return lambda x, run: F.tree.leaves(getattr(F, name.replace("silu_gate", "swiglu"))(x, *rest, run=run))[
        0
    ], x.requires_grad_()


def cotangent(y):
    return torch.randn(y.shape, generator=torch.Generator().manual_seed(1))


DIFFERENTIABLE = [name for name in TUNED if name not in ("adamw_update", "matmul")]


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_result_may_be_changed_in_place(name):
    f, x = small_call(name)
    assert_as_reference(lambda run: torch.autograd.grad(y := f(x, run).mul_(2), x, cotangent(y)))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_autocast_round_only_the_backward_lowers_no_precision(name):
    f, x = small_call(name)
    y = f(x, F.Run())
    expected = torch.autograd.grad(y, x, cotangent(y), retain_graph=True)
    with torch.autocast("cpu"):
        actual = torch.autograd.grad(y, x, cotangent(y))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_frozen_convolution_does_not_keep_its_input():
    f, x = small_call("causal_conv")

    def gradient(run):
        y = f(stream := x.clone(), run)
        return torch.autograd.grad(stream.add_(y), x, cotangent(y))

    assert_as_reference(gradient)


@pytest.mark.parametrize("shape", [(6,), (1, 6), (2, 1, 3, 6)])
@pytest.mark.parametrize("norm", [F.rms_norm, F.gated_rms_norm])
def test_norms_of_any_rank(norm, shape):
    x, gate = cotangent(torch.empty(2, *shape)).double()
    args = (x, gate) if norm is F.gated_rms_norm else (x,)
    assert max(operator_calls.errors((norm, (*args, torch.linspace(1, 2, 6).double()))).values()) < 1e-12


@pytest.mark.parametrize("size", [1e9, 1e18, 1e19])
def test_adamw_clips_a_huge_gradient(size):
    optimizer = F.chain(F.clip_by_global_norm(1e-3), F.adamw(1e-2))
    params, grads = [torch.ones(3)], [size * torch.tensor([1, 0.5, -0.1])]
    assert_as_reference(lambda run: F.step(optimizer, params, grads, optimizer.init(params), run=run)[0])


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize("log_decay", [-1e30, -torch.inf])
def test_total_decay_forgets_the_state_and_has_no_gradient(log_decay, backend):
    args = recurrence.inputs("mild decay", (40, 3))
    args[3][:, 5::16] = log_decay
    recurrence.assert_matches_recurrence(args, backend, 1e-5)
    # A model multiplies this gradient by g, so a tiny one is not enough.
    dg = operator_calls.values_and_grads(F.gated_delta_rule, args, F.Run(backend))["gradient of argument 3"]
    assert not dg[:, 5::16].any()
