"""The code that GPUs other than Hopper get, in Triton's interpreter and on any GPU, and what unknown ones are told."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from deltafold import functional as F
from deltafold.functional.backends.triton.gpus import Gpu, gpu_of
from deltafold.functional.core import dispatch
from deltafold.functional.ops import experts
from deltafold.functional.testing import operator_calls
from deltafold.runtime.system.devices import choose_dtype
from support import recurrence

pytest.importorskip("triton")

from deltafold.functional.backends.cuda import attention
from deltafold.functional.backends.cuda.operators import check_support
from deltafold.functional.backends.triton.launch import fitted
from support.architectures import architecture

CUDA, META = torch.device("cuda", 0), torch.device("meta")
interpreted = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.fixture
def install(monkeypatch):
    """Pretend that the GPU is one of this compute capability and shared memory."""

    def install(major, minor, shared_memory):
        found = SimpleNamespace(major=major, minor=minor, shared_memory_per_block_optin=shared_memory)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
        gpu_of.cache_clear()

    with architecture(None):
        yield install


def test_triton_s_override_decides_the_capability_and_lowers_the_shared_memory(install):
    install(9, 0, 232448)
    assert gpu_of(CUDA) == (90, 232448)
    with architecture(86):
        assert gpu_of(CUDA) == (86, 101376)
    install(8, 9, 101376)
    with architecture(80):
        assert gpu_of(CUDA) == (80, 101376)


def test_the_default_dtype_is_one_that_the_gpu_has(install):
    install(7, 5, 65536)
    assert (choose_dtype(None, CUDA), choose_dtype("float16", CUDA)) == (torch.float32, torch.float16)
    install(8, 0, 166912)
    assert choose_dtype(None, CUDA) == torch.bfloat16


@pytest.mark.parametrize(
    ("capabilities", "release", "message"),
    [([75, 70], "3.6.0", "Ampere"), ([0], "3.6.0", "NVIDIA"), ([90], "3.5.1", "3.5.1")],
)
def test_old_gpus_and_old_releases_are_refused(capabilities, release, message):
    with pytest.raises(F.InputError, match=message):
        check_support({Gpu(capability, 0) for capability in capabilities}, release)


def test_unchecked_gpus_and_releases_are_named_once(caplog):
    dispatch.say_once.cache_clear()
    check_support({Gpu(75, 0), Gpu(120, 0)}, "3.6.0")
    assert caplog.messages == []
    for _ in range(2):
        check_support({Gpu(121, 0)}, "3.10.0+git1")
    assert ["capability 12.1 or Triton 3.10.0+git1" in message for message in caplog.messages] == [True]


def test_a_launch_that_does_not_fit_loses_stages_and_then_declines(caplog):
    def warmup(x, grid, STAGES, TILE):
        return SimpleNamespace(metadata=SimpleNamespace(shared=STAGES * TILE))

    dispatch.say_once.cache_clear()
    kernel, args = SimpleNamespace(warmup=warmup, __name__="scan"), (torch.empty(1, device=META),)
    with architecture(89):
        assert fitted(kernel, args, {"STAGES": 3, "TILE": 33792})["STAGES"] == 3
        assert caplog.messages == []
        assert fitted(kernel, args, {"STAGES": 3, "TILE": 33793}) == {"STAGES": 2, "TILE": 33793}
        assert ["scan runs with 2 of its 3 stages" in message for message in caplog.messages] == [True]
        with pytest.raises(dispatch.Declined, match="scan needs 101,377 bytes"):
            fitted(kernel, args, {"STAGES": 3, "TILE": 101377})
    with architecture(75), pytest.raises(dispatch.Declined, match="older than Ampere"):
        fitted(kernel, args, {"STAGES": 1, "TILE": 1})


@interpreted
@pytest.mark.parametrize(("lengths", "dims"), [((1, 65), (16, 16)), ((70,), (24, 40))])
def test_the_delta_rule_through_pointers(backend, lengths, dims):
    with architecture(86):
        recurrence.assert_matches_recurrence(recurrence.inputs("mild decay", lengths, dims=dims), backend, 1e-4)


def assert_empty_segments_change_nothing(args, run):
    """A context that ends in two segments and three chunks without tokens, against the same without them."""

    def repeating_its_end(bounds, times):
        return torch.cat([bounds, bounds[-1:].expand(times)])

    context = args[5]
    padded = dataclasses.replace(
        context,
        boundaries=context.boundaries + context.boundaries[-1:] * 2,
        cu_seqlens=repeating_its_end(context.cu_seqlens, 2),
        first_chunks=repeating_its_end(context.first_chunks, 2),
        chunk_bounds=repeating_its_end(context.chunk_bounds, 3),
    )
    got, expected = (
        operator_calls.values_and_grads(F.gated_delta_rule, (*args[:5], chosen, args[6]), run)
        for chosen in (padded, context)
    )
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@interpreted
@pytest.mark.parametrize("capability", [80, 90])
def test_empty_segments_and_chunks(backend, capability):
    with architecture(capability):
        assert_empty_segments_change_nothing(recurrence.inputs("mild decay", (5,), (1, 1), (16, 16)), F.Run(backend))


@pytest.mark.device
def test_empty_segments_and_chunks_on_the_device(device):
    if device.type != "cuda":
        pytest.skip("contexts are padded for CUDA graphs")
    args = recurrence.inputs("mild decay", (1, 65, 200), (2, 4), (128, 128), torch.bfloat16, device)
    assert_empty_segments_change_nothing(args, F.Run())


def grouped_sample(counts, outputs, inputs, dtype, device):
    torch.manual_seed(0)
    rows, weight = torch.randn(sum(counts), inputs), torch.randn(len(counts), outputs, inputs)
    return experts.grouped_matmul, (rows.to(device, dtype), weight.to(device, dtype), torch.tensor(counts).to(device))


def assert_grouped_matmul_is_right(sample, backend):
    with dispatch.recording() as calls:
        errors = operator_calls.errors(sample, backend)
    assert calls.served == {"grouped_matmul"}
    assert all(error <= operator_calls.TOLERANCES[sample[1][0].dtype] for error in errors.values()), errors
    d_weight = operator_calls.values_and_grads(*sample, F.Run(backend))["gradient of argument 1"]
    assert not d_weight[sample[1][2] == 0].any()


@interpreted
@pytest.mark.parametrize(
    ("counts", "outputs", "inputs", "dtype"),
    [
        ((0, 129, 0, 0, 128, 1, 0), 136, 72, torch.float16),
        ((1, 1, 1), 5, 136, torch.float16),
        ((65,), 72, 40, torch.float32),
    ],
)
def test_the_grouped_matmul(backend, counts, outputs, inputs, dtype):
    assert_grouped_matmul_is_right(grouped_sample(counts, outputs, inputs, dtype, "cpu"), backend)


@interpreted
def test_the_grouped_matmul_refuses_weights_of_another_shape(backend):
    function, (rows, weight, counts) = grouped_sample((2, 1), 8, 16, torch.float32, "cpu")
    for wrong in weight[:1], weight[..., :8], weight.half():
        with pytest.raises(F.InputError, match="do not fit"):
            function(rows, wrong, counts, run=F.Run(backend))


@pytest.mark.device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("outputs", "inputs"), [(1024, 2048), (136, 72), (5, 512)])
def test_the_grouped_matmul_on_the_device(device, outputs, inputs, dtype):
    if device.type != "cuda":
        pytest.skip("an NPU has the vendor's")
    assert_grouped_matmul_is_right(
        grouped_sample((0, 129, 0, 0, 128, 1, 700, 0), outputs, inputs, dtype, device), "auto"
    )


@pytest.mark.device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_graph_of_the_grouped_matmul_follows_new_counts(device, dtype):
    if device.type != "cuda":
        pytest.skip("needs CUDA graphs")
    function, (rows, weight, counts) = grouped_sample((300, 0, 5, 95), 136, 72, dtype, device)

    def both_ways(run):
        inputs = [x.detach().requires_grad_() for x in (rows, weight)]
        out = function(*inputs, counts, run=run)
        return out.detach(), *torch.autograd.grad(out, inputs, out.detach())

    both_ways(F.Run())  # compiles
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = both_ways(F.Run())
    counts.copy_(torch.tensor([0, 130, 270, 0]))
    graph.replay()
    F.testing.assert_close(replayed, both_ways(F.Run("reference")), operator_calls.TOLERANCES[dtype])


def test_long_documents_are_attended_apart_and_padded_to_few_lengths(monkeypatch):
    def packed_attention(q, k, v, bounds, longest, reach):
        context = F.pack([[0] * length for length in bounds.diff().tolist()]).context
        assert (longest, reach) == (max(context.lengths), (-1, 0))
        return F.attention(q[None], k[None], v[None], context, run=F.Run("reference"))[0]

    def by_document(q, k, v, context, run):
        return attention._by_document(q, k, v, context)

    assert len({attention.padded_length(length) for length in range(2048, 131073)}) < 80
    assert all(1 <= attention.padded_length(length) / length <= 1.0625 for length in range(8192, 131073))
    for name, value in {"LONG_DOCUMENT": 20, "PADDED_MULTIPLE": 8, "packed_attention": packed_attention}.items():
        monkeypatch.setattr(attention, name, value)
    context = F.pack_rows([[[0] * 3, [0] * 21, [0] * 19], [[0] * 24, [0] * 1]], 47).context
    args = *(torch.randn(2, 47, heads, 8) for heads in (4, 2, 2)), context
    got, expected = (operator_calls.values_and_grads(f, args, F.Run("reference")) for f in (by_document, F.attention))
    F.testing.assert_close(got, expected, 1e-5)
