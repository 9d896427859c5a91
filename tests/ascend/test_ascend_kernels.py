"""Our Triton kernels, as Ascend's front end lowers them, run on the CPU between guard pages."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from deltafold import functional as F
from deltafold.functional.backends.ascend import adamw
from deltafold.functional.ops.dropout import dropout
from deltafold.functional.ops.losses import linear_overlap
from deltafold.functional.ops.sampling import draw, position_keys
from support.ascend.comparison import assert_matches_reference, context_of
from support.mixers import gated_delta_net

pytestmark = pytest.mark.usefixtures("npu")
both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
RAGGED = context_of([1, 63, 2, 65], [64, 66], [130])  # the last two rows end in padding


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def tokens(context, *shape, dtype=torch.float32):
    return torch.randn(context.rows, context.length, *shape).to(dtype)


@both_types
def test_convolution_of_a_slice(dtype):
    def convolve(wide, weight, run):
        return F.causal_conv(wide[..., 5:155], weight, RAGGED, run=run)

    assert_matches_reference(convolve, [tokens(RAGGED, 160, dtype=dtype), torch.randn(150, 4).to(dtype)], dtype)


@both_types
def test_gated_norm(dtype):
    inputs = [tokens(RAGGED, 4, 40, dtype=dtype), tokens(RAGGED, 4, 40, dtype=dtype), torch.randn(40).to(dtype)]
    assert_matches_reference(F.gated_rms_norm, inputs, dtype)


@both_types
@pytest.mark.parametrize(("offset", "width"), [(0.0, 48), (1.0, 2560)])
def test_rms_norm(dtype, offset, width):
    inputs = [torch.randn(shape).to(dtype) for shape in ((2, 45, width), (2, 45, width), width)]
    assert_matches_reference(partial(F.add_rms_norm, offset=offset), inputs, dtype)
    assert_matches_reference(partial(F.rms_norm, offset=offset), inputs[1:], dtype)


def test_a_small_zero_centred_weight_is_not_rounded_away():
    x, weight = torch.randn(64, 48).bfloat16(), torch.full((48,), 0.003).bfloat16()
    assert torch.equal(*(F.rms_norm(x, weight, offset=1.0, run=F.Run(name)) for name in ("ascend", "reference")))


@both_types
def test_swiglu_with_a_scale_for_each_row(dtype):
    assert_matches_reference(F.swiglu, [torch.randn(19, 600).to(dtype), torch.randn(19).to(dtype)], dtype)


@both_types
@pytest.mark.parametrize("rotated", [8, 32])
def test_norm_and_rotation_of_heads_inside_their_projection(dtype, rotated):
    cos, sin = F.rotary_angles(context_of([4, 35], [39]).positions, rotated, 1e4)

    def rotate(wide, weight, run):
        return F.norm_rope(wide[..., :32], weight, cos, sin, offset=1.0, run=run), F.norm_rope(
            wide, None, cos, sin, run=run
        )

    assert_matches_reference(rotate, [torch.randn(2, 39, 3, 64).to(dtype), torch.randn(32).to(dtype)], dtype)


def rule_inputs(context, heads, dtype, decay, alike=0.0):
    key_heads, value_heads, key_dim, value_dim = heads
    q, k = (F.l2_norm(tokens(context, key_heads, key_dim) + alike).to(dtype) for _ in range(2))
    g, beta = -decay * torch.rand_like(tokens(context, value_heads)), tokens(context, value_heads).add(alike).sigmoid()
    state = torch.randn(len(context.documents), value_heads, key_dim, value_dim)
    return [q, k, tokens(context, value_heads, value_dim, dtype=dtype), g, beta, state]


def rule(context, q, k, v, g, beta, state=None, *, run):
    return F.gated_delta_rule(q, k, v, g, beta, context, state, run=run)


@pytest.mark.parametrize(("decay", "alike"), [(0.0, 0.0), (0.1, 0.0), (8.0, 0.0), (0.01, 3.0)])
def test_delta_rule_with_states_grouped_heads_and_unequal_odd_sizes(decay, alike):
    inputs = rule_inputs(RAGGED, (2, 4, 24, 40), torch.float32, decay, alike)
    assert_matches_reference(partial(rule, RAGGED), inputs, torch.float32)


@pytest.mark.parametrize("decay", [0.05, 3.0])
def test_delta_rule_with_the_shipped_tiles(decay):
    context = context_of([100, 20])
    assert_matches_reference(
        partial(rule, context), rule_inputs(context, (1, 2, 128, 128), torch.bfloat16, decay), torch.bfloat16
    )


@pytest.mark.parametrize("result", [0, 1], ids=["output", "state"])
def test_delta_rule_with_one_result_unused(result):
    context = context_of([70, 3])
    q, *rest, _ = rule_inputs(context, (2, 4, 24, 40), torch.float32, 0.1)

    def one_result(*rest, run):
        return rule(context, q.to(rest[0].dtype), *rest, run=run)[result]

    assert_matches_reference(one_result, rest, torch.float32)


def net(context, key_dim, projected, gates, conv, a_log, dt_bias, norm, *, run):
    params = {"conv": conv, "a_log": a_log, "dt_bias": dt_bias, "norm": norm}
    return gated_delta_net(projected, gates, params, context, key_dim, run=run)


def net_inputs(context, heads, dtype):
    key_heads, value_heads, key_dim, value_dim = heads
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    activations = [tokens(context, channels + value_heads * value_dim), tokens(context, 2 * value_heads)]
    weights = [
        torch.randn(channels, 4) / 2,
        torch.randn(value_heads) - 2,
        torch.randn(value_heads),
        torch.randn(value_dim),
    ]
    return [x.to(dtype) for x in (*activations, *weights)]


@pytest.mark.parametrize(
    ("context", "heads", "dtype"),
    [
        (RAGGED, (2, 4, 24, 40), torch.float32),
        (context_of([100, 20]), (1, 2, 128, 128), torch.bfloat16),  # one key head, as a sequence-parallel rank may have
    ],
)
def test_whole_layer(context, heads, dtype):
    assert_matches_reference(partial(net, context, heads[2]), net_inputs(context, heads, dtype), dtype)


class LargestTorchResult(TorchDispatchMode):
    """The most elements that any torch operator writes, views and allocations aside."""

    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view and not any(word in operator.__name__ for word in ("empty", "view")):
            self.elements = max(self.elements, result.numel())
        return result


def test_no_activation_or_gradient_is_copied_between_the_kernels():
    inputs = [x.requires_grad_() for x in net_inputs(RAGGED, (2, 4, 24, 40), torch.float32)]
    with LargestTorchResult() as largest:
        out = net(RAGGED, 24, *inputs, run=F.Run("ascend"))
        torch.autograd.grad(out, inputs, torch.empty_like(out))
    assert 0 < largest.elements < RAGGED.rows * RAGGED.length * 2 * 24  # less than q, the narrowest of them


VOCABULARY = 4200  # more than one block of a row, and not a whole number of them


@both_types
def test_vocabulary_losses(dtype):
    labels, weights, teacher = torch.tensor([0, 4199, 4096, 7, 7]), torch.rand(5), torch.randn(5, 16).to(dtype)

    def losses(x, head, run):
        return (
            F.linear_cross_entropy(x, head, labels, weights, run=run),
            F.linear_logprobs(x, head, labels, run=run),
            linear_overlap(x, teacher.to(x.dtype), head, run=run),
        )

    assert_matches_reference(losses, [torch.randn(5, 16).to(dtype), (torch.randn(VOCABULARY, 16) / 4).to(dtype)], dtype)


def test_a_label_outside_the_vocabulary_reads_nothing():
    logprobs = F.linear_logprobs(torch.randn(3, 16), torch.randn(VOCABULARY, 16), torch.tensor([-9, 5, 2 * VOCABULARY]))
    assert logprobs.isnan().tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("wrap", "dtype"),
    [(lambda o: o, torch.float32), (F.master_weights, torch.bfloat16), (F.stochastic_rounding, torch.bfloat16)],
    ids=["float32", "mixed", "lean"],
)
def test_adamw_with_clipping_and_a_skipped_step(wrap, dtype, monkeypatch):
    monkeypatch.setattr(adamw, "SMALL_LEAF", 1000)
    optimizer = wrap(F.chain(F.clip_by_global_norm(1.0), F.adamw(1e-2, weight_decay=0.1)))
    start = {"a": torch.randn(9, 33), "b": torch.randn(33), "c": torch.randn(5, 7), "large": torch.randn(40, 30)}
    start = F.tree.map(lambda leaf: leaf.to(dtype), start)
    grads = [F.tree.map(lambda p, s=scale: s * torch.randn_like(p), start) for scale in (1.0, torch.nan, 0.01, 3.0)]

    def trained(backend):
        params, state = start, optimizer.init(start)
        for grad in grads:
            params, state, _ = F.step(optimizer, params, grad, state, run=F.Run(backend))
        return params, state

    F.testing.assert_close(trained("ascend"), trained("reference"), 1e-5)


def test_keys_and_draws_are_those_of_the_reference():
    seeds, positions = torch.tensor([0, 7, 2**31 - 1], dtype=torch.int32), torch.randint(10**6, (3, 4))
    keys, expected = (position_keys(seeds, positions, 3, run=F.Run(name)) for name in ("ascend", "reference"))
    assert torch.equal(keys, expected)
    weights = torch.rand(3, 4, 9001) * (torch.rand(3, 4, 9001) < 0.5)  # more than one span
    assert torch.equal(*(draw(weights, keys[..., 0], run=F.Run(name)) for name in ("ascend", "reference")))


def test_dropout_draws_the_same_mask():
    assert_matches_reference(partial(dropout, rate=0.3, key=77, first_row=5), [torch.randn(9, 300)], torch.float32)


def test_a_head_that_cannot_fit_falls_back_with_one_line(caplog):
    context = context_of([5])
    for _ in range(2):
        assert_matches_reference(
            partial(rule, context), rule_inputs(context, (1, 1, 256, 16), torch.float32, 0.1), torch.float32
        )
    assert len(caplog.records) == 1 and "a head of 256 does not fit" in caplog.text
    caplog.clear()
