"""Each operator of the Triton back end against its reference, in Triton's interpreter."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from deltafold import functional as F
from deltafold.functional.core import dispatch
from deltafold.functional.ops import fp8
from deltafold.functional.ops.lora import LowRank
from deltafold.functional.testing import operator_calls
from deltafold.models.testing import layer_calls
from support.adapted import dropout_sample, feed_forward_sample, low_rank_sample

SAMPLES = layer_calls.samples("cpu", torch.float32, (4, 11), 16)
ON_TORCH_S_KERNELS = ("attention", "grouped_matmul")  # which need a GPU

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.mark.parametrize("name", [name for name in SAMPLES if name not in ON_TORCH_S_KERNELS])
def test_results_and_gradients(name, backend):
    limit = operator_calls.TOLERANCES[torch.float32]
    assert {
        what: error for what, error in operator_calls.errors(SAMPLES[name], backend).items() if not error <= limit
    } == {}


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
        F.testing.assert_close(*(operator_calls.values_and_grads(function, tuple(args), run) for run in runs))


def test_every_training_operator_has_a_sample(backend):
    from deltafold.functional.backends.cuda import decoding

    for_decoding = {*decoding.OPERATORS, "prefill_delta_rule"}
    assert dispatch.implementations(backend, "cpu").keys() - for_decoding == SAMPLES.keys()


def test_a_declined_call_says_why_once_and_gives_the_reference_s_result(backend, caplog):
    x, weight = torch.randn(2, 8, dtype=torch.float64), torch.ones(8)
    for _ in range(2):
        assert torch.equal(F.rms_norm(x, weight, run=F.Run(backend)), F.rms_norm(x, weight, run=F.Run("reference")))
    assert ["rms_norm" in message and "float64" in message for message in caplog.messages] == [True]
    caplog.clear()


@pytest.mark.parametrize("name", ["linear_logprobs", "linear_cross_entropy", "linear_overlap"])
def test_losses_in_several_chunks(name, backend, monkeypatch):
    function, args = SAMPLES[name]
    expected = operator_calls.values_and_grads(function, args, F.Run("reference"))
    monkeypatch.setattr("deltafold.functional.ops.losses.CHUNK_LOGITS", 16 * len(max(args, key=len)))
    monkeypatch.setattr("deltafold.functional.backends.triton.losses.MOST_ROWS", 16)
    for chunked in "reference", backend:
        F.testing.assert_close(operator_calls.values_and_grads(function, args, F.Run(chunked)), expected)


def test_the_kernels_of_adapters_that_fill_a_16_bit_projection(backend):
    from deltafold.functional.backends.cuda.kernels import low_rank

    sample = low_rank_sample((2 * low_rank.COLUMNS, low_rank.COLUMNS), 4, 70, torch.float16, "cpu")
    with mock.patch.object(low_rank, "backward", wraps=low_rank.backward) as kernel:
        errors = operator_calls.errors(sample, backend)
    assert kernel.called and all(error <= operator_calls.TOLERANCES[torch.float16] for error in errors.values()), errors


@pytest.mark.parametrize(("inputs", "rank", "rows", "first_column"), [(72, 5, 300, 0), (130, 20, 3, 64)])
def test_the_kernels_of_adapters_with_dropout(backend, inputs, rank, rows, first_column):
    from deltafold.functional.backends.cuda.kernels import low_rank_dropout

    sample = dropout_sample((24, 8), inputs, rank, rows, torch.float16, "cpu", first_column)
    with mock.patch.object(low_rank_dropout, "factor_grad", wraps=low_rank_dropout.factor_grad) as kernel:
        errors = operator_calls.errors(sample, backend)
    assert kernel.called and all(error <= operator_calls.TOLERANCES[torch.float16] for error in errors.values()), errors


def only_up(gate_up, down):
    del gate_up["lora"]["part0"]


def unequal_scales(gate_up, down):
    gate_up["lora"]["part0"]["spec"] = LowRank(0, 0.25)


def up_before_gate(gate_up, down):
    gate_up["lora"] = dict(reversed(gate_up["lora"].items()))


def lower_rank_down(gate_up, down):
    pair = down["lora"]["part0"]
    pair |= {"a": pair["a"][:2], "b": pair["b"][:, :2]}


def with_bias(gate_up, down):
    gate_up["bias"] = gate_up["weight"][:, 0].clone()


def strided_factors(gate_up, down):
    for pair in (*gate_up["lora"].values(), *down["lora"].values()):
        pair |= {name: pair[name].T.contiguous().T for name in "ab"}


def float32_factors(gate_up, down):
    for pair in (*gate_up["lora"].values(), *down["lora"].values()):
        pair |= {name: pair[name].float() for name in "ab"}


def fp8_weights(gate_up, down):
    for own in gate_up, down:
        codes, scale = fp8.quantize(own["weight"])
        own |= {"weight": codes, "scale": scale}


@pytest.mark.parametrize(
    ("change", "fused"),
    [(change, True) for change in (None, strided_factors, float32_factors, fp8_weights)]
    + [(change, False) for change in (only_up, unequal_scales, up_before_gate, lower_rank_down, with_bias)],
)
def test_an_adapted_feed_forward_network_is_fused_only_where_that_is_right(backend, change, fused):
    from deltafold.functional.backends.cuda.kernels import low_rank_swiglu

    function, (x, *projections) = feed_forward_sample(128, 5, 9 if change else 300, torch.float16, "cpu")
    if change:
        change(*projections)
    trained, frozen = projections, {}
    if change is fp8_weights:
        trained, frozen = F.tree.partition(lambda path, _: ".lora." in path, projections)
    with mock.patch.object(low_rank_swiglu, "backward", wraps=low_rank_swiglu.backward) as kernel:
        sample = (lambda x, own, run: function(x, *F.tree.merge(own, frozen), run=run), (x, trained))
        errors = operator_calls.errors(sample, backend)
    assert kernel.called == fused
    assert all(error <= operator_calls.TOLERANCES[torch.float16] for error in errors.values()), errors


def test_an_adapted_feed_forward_network_keeps_its_dropout(backend):
    function, (x, gate_up, down) = feed_forward_sample(64, 4, 9, torch.float16, "cpu")
    pair = down["lora"]["part0"]
    pair["spec"] = replace(pair["spec"], dropout=0.5)
    got, expected, whole = (
        function(x, gate_up, down, run=F.Run(name, key=key))
        for name, key in ((backend, 1), ("reference", 1), (backend, None))
    )
    assert F.testing.relative_error(got, expected) < operator_calls.TOLERANCES[torch.float16]
    assert F.testing.relative_error(got, whole) > 0.1


@pytest.mark.parametrize("path", ["0.weight", "0.lora.part0.a", "0.lora.part64.b", "1.lora.part0.a"])
def test_a_misshapen_feed_forward_network_never_reaches_the_fused_kernel(backend, path):
    from deltafold.functional.backends.cuda.kernels import low_rank_swiglu

    function, (x, *projections) = feed_forward_sample(64, 4, 9, torch.float16, "cpu")
    doubled = F.tree.map_with_path(lambda own, leaf: leaf.repeat(2, 1) if own == path else leaf, projections)
    error = F.InputError if "lora" in path else RuntimeError
    with mock.patch.object(low_rank_swiglu, "forward") as kernel, pytest.raises(error):
        function(x, *doubled, run=F.Run(backend))
    assert not kernel.called


def test_a_missed_fusion_is_logged_once(backend, caplog):
    function, (x, gate_up, down) = feed_forward_sample(64, 4, 9, torch.float16, "cpu")
    with caplog.at_level("INFO", "deltafold"):
        function(x, gate_up, down, run=F.Run(backend))
        assert caplog.messages == []
        with_bias(gate_up, down)
        for _ in range(2):
            function(x, gate_up, down, run=F.Run(backend))
    assert caplog.messages == ["the MLP's SwiGLU runs unfused (a projection has a bias)"]


def test_a_second_operator_of_one_name_is_refused(backend):
    def rms_norm(x, *, run):
        return x

    with pytest.raises(F.InputError, match="already defines"):
        dispatch.operator()(rms_norm)
