"""Every kernel against its reference on the accelerator, with the launch settings that ship."""

import dataclasses
from functools import cache, partial

import pytest
import torch

from deltafold import functional as F
from deltafold import models
from deltafold.functional.core import dispatch
from deltafold.functional.ops import experts, fp8, losses
from deltafold.functional.testing import operator_calls
from deltafold.models.testing import layer_calls
from support import recurrence, small
from support.adapted import dropout_sample, feed_forward_sample, low_rank_sample, pair_sample, plain_feed_forward_sample
from support.hopper import reached_on_hopper
from support.mixers import gated_delta_net

pytestmark = pytest.mark.device
BF16 = operator_calls.TOLERANCES[torch.bfloat16]
RUNS = F.Run(), F.Run("reference")
NAMES = list(layer_calls.samples("cpu", torch.float32, (2,), 16))


@cache
def sample_calls(device, dtype, dim):
    return layer_calls.samples(device, dtype, (1, 63, 64, 65, 2100), dim)


def assert_matches_reference(sample, tolerance):
    assert {name: error for name, error in operator_calls.errors(sample).items() if not error <= tolerance} == {}


@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 128), (torch.float32, 32)])
@pytest.mark.parametrize("name", NAMES)
def test_operator_matches_reference(device, name, dtype, dim):
    assert_matches_reference(sample_calls(device, dtype, dim)[name], operator_calls.TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("dtype", "heads", "dims", "tolerance"),
    [(torch.bfloat16, (2, 4), (128, 128), BF16), (torch.float32, (1, 3), (32, 48), 1e-4)],
)
def test_delta_rule_matches_the_recurrence(device, dtype, heads, dims, tolerance):
    for case in recurrence.CASES:
        lengths = (1, 63, 64, 65, 2050 if case == "no decay" else 260)
        args = recurrence.inputs(case, lengths, heads, dims, dtype, device)
        recurrence.assert_matches_recurrence(args, "auto", tolerance)


@pytest.mark.parametrize("dims", [(64, 128), (128, 72), (16, 16), (256, 64)])
def test_delta_rule_takes_other_head_sizes(device, dims):
    args = recurrence.inputs("mild decay", (1, 65, 200), (1, 3), dims, torch.bfloat16, device)
    recurrence.assert_matches_recurrence(args, "auto", BF16)


def mixer_inputs(device, context, value_heads, a_log=-3.0, alike=0.0, key_heads=16, key_dim=128):
    def random(*shape):
        return torch.randn(shape, device=device, dtype=torch.bfloat16)

    torch.manual_seed(0)
    tokens, channels = (context.rows, context.length), 2 * key_heads * key_dim + value_heads * 128
    params = {"conv": random(channels, 4) / 2, "dt_bias": random(value_heads), "norm": random(128).float()}
    params["a_log"] = torch.full((value_heads,), a_log, device=device)
    projected = random(*tokens, channels + value_heads * 128).add_(alike * random(channels + value_heads * 128))
    return projected, random(*tokens, 2 * value_heads), params, context, key_dim


@pytest.mark.parametrize("value_heads", [16, 32, 48])
def test_delta_net_at_the_released_sizes(device, value_heads):
    context = F.pack(small.documents((1, 63, 64, 65, 1100)), 1150, device=device).context
    for a_log, alike in (-3.0, 0.0), (-20.0, 0.0), (2.5, 0.0), (-3.0, 2.0):
        assert_matches_reference((gated_delta_net, mixer_inputs(device, context, value_heads, a_log, alike)), BF16)


def test_last_document_is_right_beyond_2_to_the_31_elements(device):
    context = F.pack([[0] * 4099] * 128 + [[0] * 200], device=device).context  # 32 x 128 x 524,872 values
    projected, gates, params, *_ = mixer_inputs(device, context, 32, key_heads=4, key_dim=64)

    def last_document(projected, gates, context):
        inputs = [x.requires_grad_() for x in (projected, gates)]
        out = gated_delta_net(*inputs, params, context, 64)[:, -200:]
        return [out.clone(), *(grad[:, -200:].clone() for grad in torch.autograd.grad(out.square().sum(), inputs))]

    tail = [x[:, -200:].clone() for x in (projected, gates)]
    alone = last_document(*tail, F.pack([[0] * 200], device=device).context)
    F.testing.assert_close(last_document(projected, gates, context), alone, 1e-3)


def test_losses_over_the_released_vocabulary_in_several_chunks(device):
    torch.manual_seed(0)
    rows, head = torch.randn(9000, 64, device=device).bfloat16(), torch.randn(248320, 64, device=device).bfloat16() / 4
    labels, weights = torch.randint(248320, (9000,), device=device), torch.rand(9000, device=device)
    assert_matches_reference((losses.linear_cross_entropy, (rows, head, labels, weights)), BF16)
    # The overlap's gradient jumps where two probabilities cross, so its logits are made exact in bfloat16.
    student, teacher = (torch.eye(64, device=device).bfloat16()[(labels[:2500] + shift) % 64] for shift in (0, 1))
    assert_matches_reference((losses.linear_overlap, (student, teacher, head * 4)), BF16)


@pytest.mark.parametrize(("width", "vocabulary", "rows"), [(1024, 248320, 1100), (2560, 50000, 700), (72, 50000, 1)])
def test_cross_entropy_of_wide_rows_of_which_a_few_are_extreme(device, width, vocabulary, rows):
    torch.manual_seed(0)
    x, head = (torch.randn(count, width, device=device, dtype=torch.bfloat16) for count in (rows, vocabulary))
    x *= 2 / width**0.5
    x[::1000] *= 8
    labels, weights = torch.randint(vocabulary, (rows,), device=device), torch.rand(rows, device=device)
    with reached_on_hopper(device, "head_exponentials", "score"):
        assert_matches_reference((losses.linear_cross_entropy, (x, head, labels, weights)), BF16)


@pytest.mark.parametrize(("width", "size", "rows"), [(1024, 3584, 4099), (2048, 512, 700), (72, 256, 1)])
def test_plain_feed_forward_network(device, width, size, rows):
    function, (x, *weights) = plain_feed_forward_sample(width, size, rows, torch.bfloat16, device)
    with reached_on_hopper(device, "matmul_swiglu", "backward"):
        assert_matches_reference((function, (x, *weights)), BF16)
    frozen = [operator_calls.values_and_grads(lambda x, run: function(x, *weights, run=run), (x,), run) for run in RUNS]
    F.testing.assert_close(*frozen, BF16)


def test_all_tokens_on_one_expert(device):
    function, (rows, params, weights, spread) = sample_calls(device, torch.bfloat16, 128)["routed_experts"]
    crowded = experts.Dispatch.of(torch.full_like(spread.slots, 5), 8)
    assert_matches_reference((function, (rows, params, weights, crowded)), BF16)


def test_every_fp8_code_converts_exactly(device):
    codes = torch.arange(256, dtype=torch.uint8).view(1, 256)
    got = fp8.dequantize(codes.to(device), torch.ones(1, 2, device=device), torch.bfloat16).cpu()
    torch.testing.assert_close(got, codes.view(torch.float8_e4m3fn).bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("length", [1024, 1100])
def test_attention_on_whole_rows_and_both_ways(device, length):
    torch.manual_seed(0)
    context = F.pack([[0] * length] * 2, length, device=device).context
    qkv = [torch.randn(2, length, heads, 256, device=device).bfloat16() for heads in (8, 2, 2)]
    for both_ways in False, True:
        assert_matches_reference((F.attention, (*qkv, dataclasses.replace(context, bidirectional=both_ways))), BF16)


@pytest.mark.parametrize(("lengths", "row"), [((1, 4100, 700, 2560, 63, 2049), 4900), ((2100,), 2100)])
def test_attention_over_long_and_short_documents(device, lengths, row):
    torch.manual_seed(0)
    context = F.pack([[0] * length for length in lengths], row, device=device).context
    qkv = [torch.randn(context.rows, row, heads, 256, device=device).bfloat16() for heads in (8, 2, 2)]
    assert_matches_reference((F.attention, (*qkv, context)), BF16)


@pytest.mark.parametrize("window", [2, 300])
@pytest.mark.parametrize(("lengths", "row"), [((1024, 1024), 1024), ((1, 63, 700, 1300), 1400)])
def test_attention_with_a_sliding_window(device, lengths, row, window):
    torch.manual_seed(0)
    context = F.pack([[0] * length for length in lengths], row, device=device).context
    qkv = [torch.randn(context.rows, row, heads, 256, device=device).bfloat16() for heads in (8, 2, 2)]
    for both_ways in False, True:
        sample = partial(F.attention, window=window), (*qkv, dataclasses.replace(context, bidirectional=both_ways))
        with dispatch.recording() as calls:
            assert_matches_reference(sample, BF16)
        assert calls.served == {"attention"}


@pytest.mark.parametrize("experts", [0, 4])
def test_model_gradients_under_every_transform(device, experts):
    config = small.hybrid(experts, mtp_heads=1)
    params, batch = small.lively(config, device=device), F.pack(small.documents((70, 9, 130)), 140, device=device)

    def loss(params, tokens, run=F.Run()):
        return models.loss(config, params, dataclasses.replace(batch, tokens=tokens), run=run)[0]

    tokens = torch.stack([batch.tokens, batch.tokens.flip(1)])
    expected = [F.value_and_grad(partial(loss, run=F.Run("reference")))(params, row)[1] for row in tokens]
    F.testing.assert_close(F.value_and_grad(loss)(params, tokens[0], F.Run(remat=True))[1], expected[0])
    F.testing.assert_close(torch.func.grad(loss)(params, tokens[0]), expected[0])
    mapped = torch.func.vmap(torch.func.grad(loss), (None, 0))(params, tokens)
    F.testing.assert_close(mapped, F.tree.map(lambda *leaves: torch.stack(leaves), *expected))


@pytest.mark.parametrize("vocabulary", [30000, 30001])  # inside the head's matmul on Hopper, and apart
def test_cross_entropy_when_labels_are_very_unlikely(device, vocabulary):
    torch.manual_seed(0)
    rows = torch.eye(64, device=device).bfloat16()  # so that the logits are exact
    head = (torch.randn(vocabulary, 64, device=device) * torch.logspace(0, 2.5, 64, device=device)).bfloat16()
    labels = torch.randint(vocabulary, (64,), device=device)
    assert_matches_reference((losses.linear_cross_entropy, (rows, head, labels, torch.rand(64, device=device))), BF16)


@pytest.mark.parametrize(
    ("sizes", "rank", "rows"), [((2560,), 16, 4099), ((2048, 256, 256), 16, 1), ((512, 768), 24, 700)]
)
def test_low_rank_updates_that_fill_a_joined_projection(device, sizes, rank, rows):
    assert_matches_reference(low_rank_sample(sizes, rank, rows, torch.bfloat16, device), BF16)


@pytest.mark.parametrize(("size", "rank", "rows"), [(9216, 16, 4099), (512, 16, 1), (192, 5, 700)])
def test_low_rank_updates_inside_the_feed_forward_network(device, size, rank, rows):
    assert_matches_reference(feed_forward_sample(size, rank, rows, torch.bfloat16, device), BF16)


@pytest.mark.parametrize(("sizes", "rank", "rows"), [((8192, 4096), 16, 4099), ((512, 256), 5, 700), ((256,), 8, 1)])
def test_a_wide_and_a_narrow_projection_with_and_without_adapters(device, sizes, rank, rows):
    function, (x, *projections) = pair_sample(sizes, (32, 32), rank, rows, torch.bfloat16, device)
    assert_matches_reference((function, (x, *projections)), BF16)
    assert_matches_reference((function, (x, *({"weight": own["weight"]} for own in projections))), BF16)


@pytest.mark.parametrize("build", [partial(feed_forward_sample, 512), partial(pair_sample, (512, 256), (32, 32))])
def test_fused_adapters_run_under_autocast(device, build):
    sample = build(8, 70, torch.bfloat16, device)
    with torch.autocast(device.type, torch.bfloat16):
        got = operator_calls.values_and_grads(*sample, F.Run())
    F.testing.assert_close(got, operator_calls.values_and_grads(*sample, F.Run()), BF16)


@pytest.mark.parametrize(("inputs", "rank", "rows"), [(2560, 64, 4100), (9216, 16, 700), (72, 5, 1), (1024, 128, 333)])
def test_adapters_with_dropout(device, inputs, rank, rows):
    assert_matches_reference(dropout_sample((512, 256), inputs, rank, rows, torch.bfloat16, device, rank), BF16)
