"""The CPU's hand-written backward passes against the references, and against finite differences."""

import pytest
import torch

from deltafold import functional as F
from deltafold.functional import backends, samples
from support import recurrence

TUNED = sorted(backends.implementations("cpu", "cpu"))


def test_it_serves_the_cpu_by_default():
    assert backends.resolve("auto", "cpu") == "cpu" and "causal_conv" in TUNED


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [name.replace("l2_norm", "gated_delta_net") for name in TUNED])
def test_results_and_gradients(name, dtype):
    errors = samples.errors(samples.samples("cpu", dtype, (1, 2, 3, 70), 16)[name])
    assert {what: error for what, error in errors.items() if not error <= samples.TOLERANCES[dtype]} == {}


@pytest.mark.parametrize("lengths", [(1,), (2,), (1, 2, 5)])
@pytest.mark.parametrize("width", [1, 4, 6])
def test_convolution_of_documents_shorter_than_its_taps(lengths, width):
    context = F.pack([[0] * length for length in lengths]).context
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(shape, generator=generator).double() for shape in ((1, sum(lengths), 3), (3, width)))
    assert max(samples.errors((F.causal_conv, (x, weight, context))).values()) < 1e-12
    assert torch.autograd.gradcheck(F.causal_conv, (x.requires_grad_(), weight.requires_grad_(), context))


@pytest.mark.parametrize("heads", [(1, 1), (2, 2), (2, 6)])
@pytest.mark.parametrize("lengths", [(1,), (16,), (40, 1, 17, 33)])
def test_delta_rule_is_the_recurrence_in_float64(lengths, heads):
    *tensors, context, initial = recurrence.inputs("mixed decay", lengths, heads, (8, 6))
    args = (*(x.double() for x in tensors), context, initial.double())
    recurrence.assert_matches_recurrence(args, "auto", 1e-11)
    F.testing.assert_pure(samples.values_and_grads, F.gated_delta_rule, args, F.Run())


@pytest.mark.parametrize("used", [0, 1])
def test_delta_rule_with_one_result_unused(used):
    def one(*args, run):
        return F.gated_delta_rule(*args, run=run)[used]

    args = recurrence.inputs("mild decay", (20, 3))
    F.testing.assert_close(*(samples.values_and_grads(one, args, F.Run(name)) for name in ("auto", "reference")))


def test_l2_norm_of_long_short_and_zero_vectors():
    x = torch.randn(3, 5, generator=torch.Generator().manual_seed(0)).double() * torch.tensor([[10], [1e-3], [0]])
    assert max(samples.errors((F.l2_norm, (x,))).values()) < 1e-12
