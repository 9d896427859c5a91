"""Each operator of the Triton back end against its reference, in Triton's interpreter."""

import pytest
import torch

from deltafold import functional as F
from deltafold.functional import backends, samples

SAMPLES = samples.samples("cpu", torch.float32, (4, 11), 16)
ON_TORCH_S_KERNELS = ("attention", "grouped_matmul")  # which need a GPU

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.mark.parametrize("name", [name for name in SAMPLES if name not in ON_TORCH_S_KERNELS])
def test_results_and_gradients(name, backend):
    limit = samples.TOLERANCES[torch.float32]
    assert {what: error for what, error in samples.errors(SAMPLES[name], backend).items() if not error <= limit} == {}


def test_every_training_operator_has_a_sample(backend):
    from deltafold.functional.backends import cuda_decoding

    assert backends.implementations(backend, "cpu").keys() - cuda_decoding.OPERATORS.keys() == SAMPLES.keys()


def test_a_declined_call_says_why_once_and_gives_the_reference_s_result(backend, caplog):
    x, weight = torch.randn(2, 8, dtype=torch.float64), torch.ones(8)
    for _ in range(2):
        assert torch.equal(F.rms_norm(x, weight, run=F.Run(backend)), F.rms_norm(x, weight))
    assert ["rms_norm" in message and "float64" in message for message in caplog.messages] == [True]
    caplog.clear()
