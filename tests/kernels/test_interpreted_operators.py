"""Each operator of the Triton back end against its reference, in Triton's interpreter."""

from unittest import mock

import pytest
import torch

from deltafold import functional as F
from deltafold.functional import backends, samples
from deltafold.functional.ops.linear import LowRank
from support.adapted import low_rank_sample

SAMPLES = samples.samples("cpu", torch.float32, (4, 11), 16)
ON_TORCH_S_KERNELS = ("attention", "grouped_matmul")  # which need a GPU

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.mark.parametrize("name", [name for name in SAMPLES if name not in ON_TORCH_S_KERNELS])
def test_results_and_gradients(name, backend):
    limit = samples.TOLERANCES[torch.float32]
    assert {what: error for what, error in samples.errors(SAMPLES[name], backend).items() if not error <= limit} == {}


@pytest.mark.parametrize("leading", [(), (0,), (3,), (2, 1, 2, 3)])
def test_operators_on_the_last_axis_take_any_leading_axes(leading, backend):
    x, other, weight = torch.randn(*leading, 16), torch.randn(*leading, 16), torch.randn(16)
    pair = {"a": torch.randn(4, 16), "b": torch.randn(32, 4), "spec": LowRank(0, 2.0)}
    for function, *args in [
        (F.rms_norm, x, weight),
        (F.add_rms_norm, x, other, weight),
        (F.gated_rms_norm, x, other, weight),
        (F.linear, {"weight": torch.randn(32, 16), "lora": {"up_proj": pair}}, x),
    ]:
        runs = F.Run(backend), F.Run("reference")
        F.testing.assert_close(*(samples.values_and_grads(function, tuple(args), run) for run in runs))


def test_every_training_operator_has_a_sample(backend):
    from deltafold.functional.backends import cuda_decoding

    assert backends.implementations(backend, "cpu").keys() - cuda_decoding.OPERATORS.keys() == SAMPLES.keys()


def test_a_declined_call_says_why_once_and_gives_the_reference_s_result(backend, caplog):
    x, weight = torch.randn(2, 8, dtype=torch.float64), torch.ones(8)
    for _ in range(2):
        assert torch.equal(F.rms_norm(x, weight, run=F.Run(backend)), F.rms_norm(x, weight, run=F.Run("reference")))
    assert ["rms_norm" in message and "float64" in message for message in caplog.messages] == [True]
    caplog.clear()


@pytest.mark.parametrize("name", ["linear_logprobs", "linear_cross_entropy", "linear_overlap"])
def test_losses_in_several_chunks(name, backend, monkeypatch):
    function, args = SAMPLES[name]
    expected = samples.values_and_grads(function, args, F.Run("reference"))
    monkeypatch.setattr("deltafold.functional.ops.losses.CHUNK_LOGITS", 16 * len(max(args, key=len)))
    monkeypatch.setattr("deltafold.functional.backends.cuda_losses.MOST_ROWS", 16)
    for chunked in "reference", backend:
        F.testing.assert_close(samples.values_and_grads(function, args, F.Run(chunked)), expected)


def test_the_kernels_of_adapters_that_fill_a_16_bit_projection(backend):
    from deltafold.functional.kernels import low_rank

    sample = low_rank_sample((2 * low_rank.COLUMNS, low_rank.COLUMNS), 4, 70, torch.float16, "cpu")
    with mock.patch.object(low_rank, "backward", wraps=low_rank.backward) as kernel:
        errors = samples.errors(sample, backend)
    assert kernel.called and all(error <= samples.TOLERANCES[torch.float16] for error in errors.values()), errors
