"""Each decoding kernel against its reference: small in Triton's interpreter, and at the released sizes on a device."""

import dataclasses
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
from torch.torch_version import TorchVersion

from deltafold import functional as F
from deltafold import models
from deltafold.functional.core import dispatch
from deltafold.functional.ops import fp8, fp8_matmul
from deltafold.functional.ops.cached_recurrence import current_state, entries_kept
from deltafold.functional.ops.experts import grouped_linear, route
from deltafold.functional.ops.sampling import (
    Adjustments,
    Sampling,
    adjusted_logits,
    best_and_normalizer,
    distribution,
    position_keys,
    sample,
)
from deltafold.functional.testing import assert_close
from deltafold.models.config import CacheSizes
from deltafold.models.inference.cache import Pieces, place_prefill, place_step
from deltafold.models.inference.layer_caches import allocate
from support.hopper import reached_on_hopper

DECODING_MODULE = "ascend.delta_net" if hasattr(torch, "npu") else "cuda.decoding"
REFERENCE = F.Run("reference")
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
interpreted = pytest.mark.skipif(torch.accelerator.is_available(), reason="the interpreter is off beside a device")


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def tuned(device):
    return F.Run("triton" if torch.device(device).type == "cpu" else "auto", decoding=True)


def wide(values):
    return F.tree.map(
        lambda x: x.to(torch.float32, copy=True) if torch.is_tensor(x) and x.is_floating_point() else x, values
    )


@contextmanager
def without_projections():
    """A projection's parameters are then the columns of `x` that it gives, so that only the kernels between round."""
    with ExitStack() as patches:
        for module in "deltafold.functional", f"deltafold.functional.backends.{DECODING_MODULE}":
            patches.enter_context(mock.patch(f"{module}.linear", lambda columns, x, run: x[..., columns]))
        yield


def placed(config, table, page, dtype, starts, counts):
    """A step if `counts` is a number, else a prefill. Sequences take the slots in reverse."""
    cache = {
        "table": table,
        **{name: table.new_zeros(len(table), dtype=torch.int64) for name in ("unapplied", "logged")},
    }
    cache["sizes"] = CacheSizes(len(table), table.numel(), page, 0, dtype)
    slots = list(range(len(starts)))[::-1]
    if isinstance(counts, int):
        slots, starts = (torch.tensor(x, device=table.device) for x in (slots, starts))
        return place_step(config, cache, slots, starts, counts)
    return place_prefill(config, cache, Pieces.of([[0] * count for count in counts], slots, starts).to(table.device))


def check_attention(
    device, dtype, dim, group, starts, counts, page=16, index=torch.int32, qwen=True, unused=0, window=0
):
    """Pages are shuffled, come after `unused` others, and hold NaN wherever no token has been written."""
    config = models.preset(
        "tiny",
        heads=2 * group,
        head_dim=dim,
        rotary_dim=dim // 4 if qwen else dim,
        attention_gate=qwen,
        attention_window=window,
    )
    width = -(-(max(starts) + (counts if isinstance(counts, int) else max(counts))) // page)
    table = torch.randperm(len(starts) * width, device=device).view(-1, width).to(index)
    place = placed(config, table, page, dtype, starts, counts)
    pages = torch.full((2, table.numel(), page, 2, dim), torch.nan, dtype=dtype, device=device)
    for slot, start in zip(place.slots, starts, strict=True):
        earlier = torch.arange(start, device=device)
        pages[:, table[slot, earlier // page].long(), earlier % page] = torch.randn(2, start, 2, dim).to(pages)
    projected = torch.randn(*place.positions.shape, (2 * group * (1 + qwen) + 4) * dim).to(pages)
    params = {name: torch.randn(dim).to(pages) * 0.3 for name in ("q_norm", "k_norm") if qwen}

    params |= {"qkv": slice(None), "out": slice(None)}

    @without_projections()
    def attend(projected, params, pages, place, run):
        out = models.ATTENTION.step(config, params, projected, {"keys": pages[0], "values": pages[1]}, place, run)
        return out, pages[:, -table.numel() :].nan_to_num(9.0)

    expected = attend(*wide([projected, params, pages]), place, REFERENCE)
    pool = pages.new_empty(2, unused + table.numel(), *pages.shape[2:])
    pool[:, unused:] = pages
    actual = attend(projected, params, pool, dataclasses.replace(place, table=table + unused), tuned(device))
    assert_close(actual, expected, TOLERANCE[dtype])


@interpreted
@pytest.mark.parametrize(
    ("dtype", "dim", "group", "starts", "counts", "options"),
    [
        (torch.float32, 24, 3, [0, 15, 47], 2, {"index": torch.int64}),
        (torch.float32, 16, 1, [0, 17], [19, 3], {"qwen": False}),
        (torch.float16, 16, 6, [0, 30], [2, 12], {"page": 32}),
        (torch.float32, 16, 1, [7 * row % 40 for row in range(17)], 1, {"qwen": False}),
        (torch.float32, 16, 2, [0, 15, 70], 3, {"window": 20}),
        (torch.float32, 16, 1, [0, 40], [37, 20], {"window": 5}),
    ],
)
def test_interpreted_attention(dtype, dim, group, starts, counts, options):
    check_attention("cpu", dtype, dim, group, starts, counts, **options)


@pytest.mark.device
@pytest.mark.parametrize(
    ("dtype", "dim", "group", "options"),
    [
        (torch.bfloat16, 256, 6, {"page": 64}),
        (torch.float16, 256, 4, {"page": 16, "index": torch.int64}),
        (torch.bfloat16, 128, 8, {"page": 32, "index": torch.int64}),
        (torch.float16, 64, 3, {"page": 256, "qwen": False}),
        (torch.bfloat16, 256, 4, {"page": 64, "window": 100}),
    ],
)
@pytest.mark.parametrize(
    ("starts", "counts"),
    [
        ([0, 62, 63, 1023, 20000], 3),
        ([37 * row % 700 for row in range(70)], 1),
        ([0, 0, 100, 5000], [1, 2023, 65, 1130]),
        ([5000, 0, 127], [33, 2, 1]),
    ],
    ids=["step", "step of many", "prefill", "short prefill"],
)
def test_attention(device, dtype, dim, group, options, starts, counts):
    check_attention(device, dtype, dim, group, starts, counts, **options)


@pytest.mark.device
def test_attention_in_pages_beyond_32_bit_offsets(device):
    check_attention(device, torch.bfloat16, 256, 6, [700, 64], 3, page=64, unused=2**31 // (64 * 2 * 256))


def check_recurrent(device, dtype, key_heads, heads, key_dim, value_dim, drafts, rounds):
    """Each round is (tokens, accepted for each sequence), and continues from the kernel's own cache.

    Two prefills follow the rounds: one with tokens in the logs, and one without.
    """
    sizes = {
        "delta_key_heads": key_heads,
        "delta_value_heads": heads,
        "delta_key_dim": key_dim,
        "delta_value_dim": value_dim,
    }
    config, count = models.preset("tiny", **sizes), len(rounds[0][1])
    channels = 2 * key_heads * key_dim + heads * value_dim
    params = {
        "conv": torch.randn(channels, 4).to(device, dtype) / 2,
        "a_log": torch.randn(heads, device=device) - 3,
        "dt_bias": torch.randn(heads).to(device, dtype),
        "norm": torch.randn(value_dim, device=device),
    }
    width = channels + heads * value_dim
    params |= {"qkvz": slice(width), "gates": slice(width, None), "out": slice(None), "input_norm": params["norm"]}
    empty = allocate(config, models.DELTA_NET, params, CacheSizes(count + 1, 0, 16, drafts, dtype), REFERENCE)
    cache = F.tree.map(torch.rand_like, empty)

    @without_projections()
    def assert_same_outputs(place, tolerance):
        x = torch.randn(*place.positions.shape, width + 2 * heads).to(device, dtype)
        expected = models.DELTA_NET.step(config, *wide([params, x]), expected_cache, place, REFERENCE)
        assert_close(models.DELTA_NET.step(config, params, x, cache, place, tuned(device)), expected, tolerance)

    expected_cache, starts = wide(cache), [1 + 6 * row for row in range(count)]
    table = torch.zeros(count + 1, 1, dtype=torch.int32, device=device)
    entries = cache["log_decays"].shape[2]
    logged = (entries - 3 * torch.arange(count + 1, device=device)) % (entries + 1)  # so that some logs are full
    cache["log_decays"].neg_(), expected_cache["log_decays"].neg_()
    for tokens, accepted in rounds:
        place = dataclasses.replace(placed(config, table, 16, dtype, starts, tokens), logged=logged)
        assert_same_outputs(place, TOLERANCE[dtype])
        logged[place.slots] = entries_kept(logged[place.slots], tokens, entries) + 1 + torch.tensor(accepted).to(device)
        starts = [start + kept + 1 for start, kept in zip(starts, accepted, strict=True)]
        every = torch.arange(count + 1, device=device)
        assert_close(*([current_state(c, every, logged), c["window"]] for c in (cache, expected_cache)), 1e-5)

    counts = [[35, 2, 1, 16][row % 4] for row in range(count)]
    place = placed(config, table, 4096, dtype, [starts[0], 0, *starts[2:]], counts)
    assert_same_outputs(dataclasses.replace(place, logged=logged), TOLERANCE[dtype])
    assert_close(cache["window"], expected_cache["window"], 0)

    # The engine's prefills find the logs empty. A sequence that starts here must not read what its slot held.
    for held in cache, expected_cache:
        held["state"][place.slots[1]] = torch.nan
    unused = cache["state"][count].clone()
    with dispatch.recording() as calls:
        assert_same_outputs(place, TOLERANCE[dtype])
    assert_close(cache["state"], expected_cache["state"], TOLERANCE[dtype])
    assert torch.equal(cache["state"][count], unused)
    assert "prefill_delta_rule" in calls.served or DECODING_MODULE != "cuda.decoding"


@interpreted
def test_interpreted_recurrent_step():
    check_recurrent("cpu", torch.float32, 1, 2, 12, 36, 2, [(3, [2, 0]), (2, [0, 1]), (1, [0, 0])])


@pytest.mark.device
@pytest.mark.parametrize(("dtype", "heads", "drafts"), [(torch.bfloat16, 32, 0), (torch.float16, 48, 4)])
def test_recurrent_step(device, dtype, heads, drafts):
    rounds = [(tokens, [(row + turn) % tokens for row in range(20)]) for turn, tokens in enumerate([drafts + 1, 1] * 3)]
    check_recurrent(device, dtype, 16, heads, 128, 128, drafts, rounds)


def weight_of(device, dtype, shape, quantized):
    """Parameters of a projection whose blocks differ widely in size, and the weight that they stand for."""
    weight = torch.randn(shape, device=device) * torch.linspace(0.01, 0.2, shape[-1], device=device)
    if not quantized:
        return {"weight": weight.to(dtype)}, weight.to(dtype).double()
    values, scale = fp8.quantize(weight)
    scale = scale * (1 + torch.rand_like(scale))
    return {"weight": values, "scale": scale}, fp8.dequantize(values, scale, torch.float64, run=REFERENCE)


def check_matmul(device, dtype, quantized, rows, outputs, inputs):
    params, weight = weight_of(device, dtype, (outputs, inputs), quantized)
    x = torch.randn(1, rows, inputs).to(device, dtype)
    assert_close(F.linear(params, x, run=tuned(device)), x.double() @ weight.T, TOLERANCE[dtype] / 2)


def check_experts(device, dtype, quantized, counts, outputs, inputs):
    params, weight = weight_of(device, dtype, (len(counts), outputs, inputs), quantized)
    x = torch.randn(sum(counts), inputs).to(device, dtype)
    expected = torch.cat([rows.double() @ expert.T for rows, expert in zip(x.split(counts), weight, strict=True)])
    actual = grouped_linear(x, params, torch.tensor(counts, device=device), run=tuned(device))
    assert_close(actual, expected, TOLERANCE[dtype] / 2)


def check_every_fp8_value(device, dtype):
    codes = torch.arange(256, device=device).to(torch.uint8)
    weight = torch.where(codes & 0x7F == 0x7F, 0, codes).view(torch.float8_e4m3fn).view(16, 16)
    params = {"weight": weight, "scale": torch.ones(16, 1, device=device)}
    assert torch.equal(F.linear(params, torch.eye(16).to(device, dtype), run=tuned(device)), weight.T.to(dtype))


@interpreted
@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_interpreted_matmul(dtype, quantized):
    check_matmul("cpu", dtype, quantized, 3, 37, 700)
    check_matmul("cpu", dtype, quantized, 35, 40, 200)
    check_experts("cpu", dtype, quantized, [0, 18, 0, 1, 2], 20, 130)
    check_experts("cpu", dtype, quantized, [17, 0, 33, 1], 70, 130)
    check_every_fp8_value("cpu", dtype)


@pytest.mark.device
@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.usefixtures("fp8_on_device")
def test_matmul(device, dtype, quantized):
    for rows, outputs, inputs in (
        (1, 12288, 2560),
        (3, 2560, 9216),
        (16, 96, 5120),
        (70, 5120, 6144),
        (30, 9216, 256),
        (100, 9250, 640),
        (5, 37, 700),
    ):
        check_matmul(device, dtype, quantized, rows, outputs, inputs)
    check_experts(device, dtype, quantized, [0, 40, 0, 1, 2, 8, 9] + [0, 1] * 20, 1024, 2048)
    check_experts(device, dtype, quantized, [0, 3, 1] * 5, 1024, 2048)
    check_experts(device, dtype, quantized, [700, 0, 65, 1500], 2048, 512)
    check_every_fp8_value(device, dtype)


@pytest.fixture
def split_matmul(device):
    with reached_on_hopper(device, "split_matmul", "split_matmul") as kernel:
        yield kernel


def uneven_tokens(device, rows, inputs):
    """Tokens of very different sizes, with an outlier channel and a row of zeros."""
    x = torch.randn(rows, inputs, device=device) * (4 * torch.randn(rows, 1, device=device)).exp()
    x[:, 3] *= 60
    x[-1] = 0
    return x.bfloat16()


def assert_each_row_close(actual, expected, tolerance):
    assert ((actual - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


@pytest.mark.device
@pytest.mark.parametrize("quantized", [False, True])
def test_matmul_for_many_requests(device, split_matmul, quantized):
    shapes = [(17, 18432, 2560), (32, 2560, 9216), (33, 12288, 2560), (64, 2560, 4096), (192, 2560, 9216)]
    shapes += [(47, 3333, 2576), *([(128, 18432, 2560), (256, 2560, 4096)] if quantized else [])]
    for rows, outputs, inputs in shapes:
        params, weight = weight_of(device, torch.bfloat16, (outputs, inputs), quantized)
        x = uneven_tokens(device, rows, inputs)
        found = F.linear(params, x, run=tuned(device))
        assert_each_row_close(found, x.double() @ weight.T, TOLERANCE[torch.bfloat16] / 2)
        x[1] = torch.nan
        spoiled = F.linear(params, x, run=tuned(device))
        assert spoiled[1].isnan().all() and torch.equal(spoiled[2:], found[2:])
    assert split_matmul.call_count == 2 * len(shapes)


@pytest.mark.device
def test_fp8_matmuls_in_decoding_round_the_tokens_and_take_the_weight_as_it_is(device, split_matmul):
    shapes = [(2, 2560, 9216), (64, 12288, 2560), (100, 2560, 4096), (256, 18432, 2560), (4099, 2064, 2576)]
    for_cublas = [(4096, 18432, 2560), (1027, 2064, 2688)]
    for rows, outputs, inputs in shapes + for_cublas:
        params, weight = weight_of(device, torch.bfloat16, (outputs, inputs), True)
        x = uneven_tokens(device, rows, inputs)
        found = F.linear(params, x, run=dataclasses.replace(tuned(device), matmul="float8"))
        assert_each_row_close(found, fp8_matmul.rounded(x.double()) @ weight.T, TOLERANCE[torch.bfloat16] / 2)
    assert split_matmul.call_count == len(shapes) + len(for_cublas) * (TorchVersion(torch.version.cuda) < "12.9")


@interpreted
@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(20, 50, 1552), (70, 100, 272)])
def test_interpreted_matmul_for_many_requests(monkeypatch, rows, outputs, inputs, quantized):
    from deltafold.functional.backends.cuda.kernels import float8
    from deltafold.functional.backends.cuda.kernels.split_matmul import split_matmul

    def two_terms(x, **_):
        scales = fp8.power_of_two_scale(x.abs().amax(1))
        first = (x / scales[:, None]).to(fp8.DTYPE).float()
        return torch.cat([first, x / scales[:, None] - first]).to(fp8.DTYPE), scales

    monkeypatch.setattr(float8, "cast_rows", two_terms)  # the interpreter rounds to FP8 wrongly
    params, weight = weight_of("cpu", torch.float32, (outputs, inputs), quantized)
    x = uneven_tokens("cpu", rows, inputs).float()
    codes, scales = two_terms(x)
    read = (codes[:rows].double() + codes[rows:].double()) * scales[:, None] if quantized else x.double()
    assert_each_row_close(split_matmul(x, *params.values()), read @ weight.T, TOLERANCE[torch.float32])


def check_dispatch(device, tokens, experts, picks):
    logits = torch.randn(tokens, experts, device=device)
    for normalize in True, False:
        assert_close(*(route(logits, picks, normalize, run=run) for run in (tuned(device), REFERENCE)), 1e-6)
    logits[0] = torch.nan
    dispatch = route(logits, picks, run=tuned(device)).dispatch
    assert dispatch.order.sort().values.tolist() == list(range(tokens * picks))


@interpreted
def test_interpreted_dispatch():
    check_dispatch("cpu", 5, 6, 3)


@pytest.mark.device
def test_dispatch(device):
    for tokens in 1, 3, 32, 250:
        check_dispatch(device, tokens, 256, 8)


def check_sampling(device, dtype, vocabulary, spreads):
    """Rows of every kind of cut, with ties from rounding, and with most or no tokens forbidden."""
    cuts = [(20, 0.8, 0), (vocabulary, 1, 0), (1, 1, 0), (vocabulary, 0.9, 0), (700, 1, 0.01), (3, 1e-9, 0)]
    rows, run = len(cuts) * len(spreads), tuned(device)
    spread = torch.tensor(spreads).repeat_interleave(len(cuts))[:, None, None]
    logits = (spread * torch.randn(rows, 2, vocabulary)).to(dtype)
    top_k, top_p, min_p = (torch.tensor(column * len(spreads)) for column in zip(*cuts, strict=True))
    seeds, slots = torch.randint(2**31, (rows,), dtype=torch.int32), torch.randperm(rows)
    masks = torch.randint(-(2**31), 2**31, (rows, 2, -(-vocabulary // 32)), dtype=torch.int32)
    masks[::3], masks[1::5, :, 1:] = -1, 0
    penalties = (torch.tensor([1.0, 0.0, 0.0])[:, None] + torch.rand(3, rows) * (slots % 2)).unbind()
    inputs = (
        logits,
        Sampling(seeds, torch.linspace(0.5, 1.5, rows), top_k, top_p, min_p),
        Adjustments(slots, *penalties, torch.randint(5, (rows, vocabulary), dtype=torch.int32), masks),
        torch.randint(vocabulary, (rows, 1)),
        torch.randint(262144, (rows, 2)),
    )

    def results(logits, sampling, adjustments, drafts, positions, run):
        keys = position_keys(sampling.seed, positions, 3, run=run)
        scores = adjusted_logits(logits, adjustments, drafts, 0, run=run)
        plain, adjusted = (distribution(each, sampling, run=run) for each in (logits, scores))
        tokens = [sample(keys[..., 0], plain, run=run), sample(keys[..., 1], adjusted, plain, run=run)]
        best, normalizers = best_and_normalizer(logits, run=run)
        return [keys, best, *tokens], [
            normalizers,
            scores.clamp(min=-99),
            plain.probabilities(),
            adjusted.probabilities(),
        ]

    on_device = F.tree.map(lambda leaf: leaf.to(device) if torch.is_tensor(leaf) else leaf, inputs)
    (exact, close), expected = F.tree.map(torch.Tensor.cpu, results(*on_device, run)), results(*inputs, REFERENCE)
    assert [x.tolist() for x in exact] == [x.tolist() for x in expected[0]]
    assert_close(close, expected[1], 1e-4)
    broken = logits[:2].to(device).index_fill(2, torch.tensor([5], device=device), torch.nan)
    best, normalizers = best_and_normalizer(broken, run=run)
    cut = distribution(broken, Sampling(*(field[:2] for field in on_device[1][:5])), run=run)
    assert normalizers.isnan().all()
    assert max(best.max(), sample(exact[0][:2, :, 0].to(device), cut, run=run).max()) < vocabulary


@interpreted
def test_interpreted_sampling(monkeypatch):
    from deltafold.functional.backends.cuda.kernels import sampling

    monkeypatch.setattr(sampling, "LANES", 256)  # so that lanes hold several of the best tokens
    check_sampling("cpu", torch.float16, 2500, [3.0])


@pytest.mark.device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_sampling(device, dtype):
    check_sampling(device, dtype, 248320, [3.0, 6.0, 12.0])
