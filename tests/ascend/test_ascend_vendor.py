"""Our use of torch_npu's operators, through the real wheel's schemas and derivatives, on CPU stand-ins."""

import dataclasses
import subprocess
import sys
from functools import partial

import pytest
import torch

from deltafold import functional as F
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
@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_rms_norm(dtype, offset):
    assert_matches_reference(
        partial(F.add_rms_norm, offset=offset), randn((2, 5, 48), (2, 5, 48), 48, dtype=dtype), dtype
    )
    assert CALLS == {"npu_rms_norm": 1, "npu_rms_norm_backward": 1}


def test_a_small_zero_centred_weight_is_not_rounded_away():
    x, weight = torch.randn(64, 48).bfloat16(), torch.full((48,), 0.003).bfloat16()
    assert torch.equal(*(F.rms_norm(x, weight, offset=1.0, run=F.Run(name)) for name in ("ascend", "reference")))


@both_types
def test_swiglu(dtype):
    assert_matches_reference(F.swiglu, randn((7, 48), 7, dtype=dtype), dtype)
    assert CALLS == {"npu_swiglu": 1, "npu_swiglu_backward": 1}


@both_types
@pytest.mark.parametrize("turned", [8, 32])
def test_norm_and_rotation(dtype, turned):
    cos, sin = F.rotary_angles(context_of([4, 5], [9]).positions, turned, 1e4)
    assert_matches_reference(
        partial(F.norm_rope, cos=cos, sin=sin, offset=1.0), randn((2, 9, 3, 32), 32, dtype=dtype), dtype
    )
    assert CALLS["npu_rotary_mul"] == CALLS["npu_rotary_mul_backward"] == 1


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
    assert CALLS["npu_moe_token_permute_grad_v2"] == CALLS["npu_moe_token_unpermute_grad_v2"] == 1


@pytest.mark.parametrize(
    ("wrap", "dtype"),
    [(lambda o: o, torch.float32), (F.master_weights, torch.bfloat16), (F.stochastic_rounding, torch.bfloat16)],
    ids=["float32", "mixed", "lean"],
)
def test_adamw_with_clipping_and_a_skipped_step(wrap, dtype):
    optimizer = wrap(F.chain(F.clip_by_global_norm(1.0), F.adamw(1e-2, weight_decay=0.1)))
    start = dict(zip("ab", randn((9, 33), 33, dtype=dtype), strict=True))
    grads = [F.tree.map(lambda p, s=scale: s * torch.randn_like(p), start) for scale in (1.0, torch.nan, 0.01, 3.0)]

    def trained(backend):
        params, state = start, optimizer.init(start)
        for grad in grads:
            params, state, _ = F.step(optimizer, params, grad, state, run=F.Run(backend))
        return params, state

    F.testing.assert_close(trained("ascend"), trained("reference"), 1e-5)
    assert CALLS["npu_apply_adam_w"] == (0 if wrap is F.stochastic_rounding else 6)


def test_what_a_release_lacks_is_named():
    with pytest.raises(Declined, match="has no npu_future_operator"):
        vendor.vendor("npu_future_operator")
    with pytest.raises(Declined, match="has no argument future_mode for npu_swiglu"):
        vendor.vendor("npu_swiglu", "dim", "future_mode")


def test_a_missing_operator_falls_back_with_one_line(monkeypatch, caplog):
    monkeypatch.setattr(vendor, "_lack", lambda name, keywords: name)
    for _ in range(2):
        assert_matches_reference(F.swiglu, randn((3, 8), dtype=torch.float32), torch.float32)
    assert not CALLS and len(caplog.records) == 1 and "has no npu_swiglu" in caplog.text
    caplog.clear()


def test_torch_npu_is_not_imported_for_the_cpu():
    script = (
        "import sys; from deltafold import functional as F, models, runtime;"
        "config = models.preset('tiny'); models.loss(config, models.init(config), F.pack([[1, 2, 3, 4]]));"
        "sys.exit('torch_npu' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
