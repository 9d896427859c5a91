"""The CPU's hand-written backward passes against the references, and against finite differences."""

import pytest
import torch

from deltafold import functional as F
from deltafold.functional import backends, samples

TUNED = sorted(backends.implementations("cpu", "cpu"))


def test_it_serves_the_cpu_by_default():
    assert backends.resolve("auto", "cpu") == "cpu" and "causal_conv" in TUNED


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [*TUNED, "gated_delta_net"])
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
