"""Our use of torch_npu's operators, through the real wheel's schemas and derivatives, on CPU stand-ins."""

import dataclasses
import subprocess
import sys
from functools import partial

import pytest
import torch

from deltafold import functional as F
from deltafold import models
from deltafold.functional.backends.ascend import vendor
from deltafold.functional.core.dispatch import Declined
from deltafold.functional.ops.experts import Dispatch, routed_experts
from support.ascend.comparison import assert_matches_reference, context_of
from support.ascend.stand_ins import CALLS

pytestmark = pytest.mark.usefixtures("npu")
both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    CALLS.clear()


def randn(*shapes, dtype):
    return [torch.randn(shape).to(dtype) for shape in shapes]


@both_types
def test_swiglu_of_a_slice_with_a_strided_cotangent(dtype):
    assert_matches_reference(lambda x, run: F.swiglu(x[:, 8:72], run=run).T, randn((7, 80), dtype=dtype), dtype)
    assert CALLS == {"npu_swiglu": 1, "npu_swiglu_backward": 1}


@pytest.mark.parametrize("adapted", [False, True])
def test_a_rank_without_tokens(adapted):
    config = models.preset("tiny-moe")
    params = models.init(config)
    params = models.lora.attach(params, models.lora.init(config, targets="all-linear,experts")) if adapted else params
    layer, x = params["layers"][0]["moe"], torch.zeros(0, config.hidden_size)

    def total(layer, x, weights):
        dispatch = Dispatch.of(torch.zeros(0, 2, dtype=torch.int64), config.experts)
        shared = F.swiglu(F.linear(layer["shared"]["gate_up"], x), then=layer["shared"]["down"])
        return (routed_experts(x, layer["experts"], weights, dispatch) + shared).sum()

    value, grads = F.value_and_grad(total)(layer, x, torch.zeros(0, 2))
    assert value == 0 and not any(grad.any() for grad in F.tree.leaves(grads)) and not CALLS


def test_the_stand_ins_refuse_what_the_vendor_excludes():
    for x, excluded in (torch.zeros(0, 32), "empty"), (torch.zeros(4, 64)[:, :32], "strided"):
        with pytest.raises(AssertionError, match=excluded):
            torch.ops.npu.npu_swiglu(x)


def test_picks_are_sorted_and_counted_as_on_other_devices():
    picks = torch.randint(5, (40, 3)) * 2
    order = picks.flatten().argsort(stable=True)
    expected = order, order.argsort().view(40, 3), picks.flatten().bincount(minlength=11)
    torch.testing.assert_close(tuple(Dispatch.of(picks, 11)), expected)


@both_types
@pytest.mark.parametrize(
    ("context", "calls"),
    [
        (context_of([1, 9, 4], [11]), 1),
        (dataclasses.replace(context_of([3, 6]), bidirectional=True), 1),
        (context_of([2] * 1030), 2),
    ],
    ids=["causal", "bidirectional", "more-documents-than-one-call-takes"],
)
def test_packed_attention(dtype, context, calls):
    shapes = [(context.rows, context.length, heads, 16) for heads in (4, 2, 2)]
    assert_matches_reference(partial(F.attention, context=context), randn(*shapes, dtype=dtype), dtype)
    assert {"npu_fusion_attention": calls, "npu_fusion_attention_grad": calls} == CALLS


@pytest.mark.parametrize("bidirectional", [False, True])
def test_attention_with_a_sliding_window(bidirectional):
    context = dataclasses.replace(context_of([9, 4]), bidirectional=bidirectional)
    shapes = [(context.rows, context.length, heads, 16) for heads in (4, 2, 2)]
    attend = partial(F.attention, context=context, window=3)
    assert_matches_reference(attend, randn(*shapes, dtype=torch.float32), torch.float32)
    assert CALLS["npu_fusion_attention"] == 1


@both_types
def test_experts_of_which_some_get_no_token(dtype):
    dispatch = Dispatch.of(torch.tensor([[1, 4], [4, 2], [2, 1], [4, 1], [1, 4]]), 6)

    def experts(x, weights, gate_up, down, run):
        return routed_experts(x, {"gate_up": {"weight": gate_up}, "down": {"weight": down}}, weights, dispatch, run=run)

    assert_matches_reference(experts, randn((5, 24), (5, 2), (6, 32, 24), (6, 24, 16), dtype=dtype), dtype)
    assert CALLS["npu_grouped_matmul"] == 6
    assert CALLS["npu_moe_token_unpermute"] == 2


def test_what_a_release_lacks_is_named():
    with pytest.raises(Declined, match="has no npu_future_operator"):
        vendor.vendor("npu_future_operator")
    with pytest.raises(Declined, match="has no argument future_mode for npu_swiglu"):
        vendor.vendor("npu_swiglu", "dim", "future_mode")


def test_a_missing_operator_falls_back_with_one_line(monkeypatch, caplog):
    monkeypatch.setattr(vendor, "_lack", lambda name, keywords: name)
    for _ in range(2):
        assert_matches_reference(F.swiglu, randn((3, 16), dtype=torch.float32), torch.float32)
    assert not CALLS and len(caplog.records) == 1 and "has no npu_swiglu" in caplog.text
    caplog.clear()


def test_torch_npu_is_not_imported_for_the_cpu():
    script = (
        "import sys; from deltafold import functional as F, models, runtime;"
        "config = models.preset('tiny'); models.loss(config, models.init(config), F.pack([[1, 2, 3, 4]]));"
        "sys.exit('torch_npu' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
