"""FP8 matmuls: the reference against exact products, the kernels against the reference, and runs that use them."""

import json
import logging
import statistics

import pytest
import torch

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.functional.core.dispatch import say_once
from deltafold.functional.ops import fp8, fp8_matmul
from deltafold.functional.ops.lora import LowRank
from deltafold.functional.testing import assert_close
from deltafold.runtime.cli import main
from deltafold.runtime.training.train_step import Stepper
from support.architectures import architecture
from support.decoding_models import forward_logits, greedy_regret, random_model, words

REFERENCE = F.Run("reference", matmul="float8")


@pytest.fixture
def at_any_width(monkeypatch):
    monkeypatch.setattr(fp8_matmul, "LEAST_GAINFUL_WIDTH", 16)


def sample(device, dtype, rows, outputs, inputs, held="plain", rank=0):
    """Tokens of very different sizes, with an outlier channel, a row of zeros and a weight row of zeros."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    x, dy = (random(rows, width) * random(rows, 1).exp() for width in (inputs, outputs))
    weight = random(outputs, inputs) * random(outputs, 1).exp() / inputs**0.5
    x[:, 3] *= 60
    x[-1], dy[-1], weight[2] = 0, 0, 0
    params = {"weight": weight.to(dtype)}
    if held != "plain":
        params = dict(zip(("weight", "scale"), fp8.quantize(weight, power_of_two=held == "exact"), strict=True))
    if rank:
        half = outputs // 2
        pairs = {name: {"a": random(rank, inputs) / inputs**0.5, "b": random(half, rank) / 4} for name in "pq"}
        params["lora"] = {
            name: F.tree.map(lambda leaf: leaf.to(dtype), pair) | {"spec": LowRank(n * half, 2.0)}
            for n, (name, pair) in enumerate(pairs.items())
        }
    return F.tree.map(lambda leaf: leaf.to(device), (params, x.to(dtype), dy.to(dtype)))


def results(params, x, dy, run):
    frozen, trained = F.tree.partition(lambda path, _: "scale" in params and "lora" not in path, params)
    trained, x = F.tree.map(lambda leaf: leaf.detach().requires_grad_(), (trained, x))
    y = F.linear(F.tree.merge(frozen, trained), x, run=run)
    return [y, *torch.autograd.grad(y, [x, *F.tree.leaves(trained)], dy)]


@pytest.mark.usefixtures("at_any_width")
def test_the_reference_is_the_exact_product_of_operands_with_three_mantissa_bits():
    params, x, dy = sample("cpu", torch.float32, 40, 64, 96)

    def with_three_bits(values):
        mantissa, exponent = torch.frexp(values.double())
        return torch.ldexp((mantissa * 16).round() / 16, exponent)

    weight, inputs, cotangent = map(with_three_bits, (params["weight"], x, dy))
    found = results(params, x, dy, REFERENCE)
    assert_close(found, [inputs @ weight.T, cotangent @ weight, cotangent.T @ inputs], 2e-4)  # underflow is the rest
    with pytest.raises(AssertionError):
        assert_close(found, results(params, x, dy, F.Run("reference")), 1e-2)
    torch.testing.assert_close(F.linear(params, x[7:8], run=REFERENCE), found[0][7:8])


CASES = [("plain", 0), ("exact", 16), ("block", 8), ("plain", 48)]


@pytest.mark.device
@pytest.mark.parametrize(("held", "rank"), CASES)
@pytest.mark.parametrize("shape", [(4099, 4096, 2560), (77, 2064, 9216)])
def test_kernels_match_the_reference(device, shape, held, rank):
    inputs = sample(device, torch.bfloat16, *shape, held, rank)
    if device.type != "cuda" or not has_fp8_matmuls(device):
        with pytest.raises(F.InputError, match="FP8 matmuls need"):
            results(*inputs, F.Run(matmul="float8"))
        return
    wide = F.tree.map(lambda leaf: leaf if leaf.itemsize == 1 else leaf.float(), inputs)
    assert_close(results(*inputs, F.Run(matmul="float8")), results(*wide, REFERENCE), 1e-2)


def has_fp8_matmuls(device):
    from deltafold.functional.backends.triton.gpus import ADA, gpu_of

    return gpu_of(device).capability >= ADA


def test_narrow_projections_stay_as_they_are_and_the_log_says_which(caplog):
    params, x, _ = sample("cpu", torch.float32, 5, 64, 96)
    say_once.cache_clear()
    with caplog.at_level(logging.INFO, "deltafold"):
        assert torch.equal(F.linear(params, x, run=REFERENCE), F.linear(params, x))
    assert "96 inputs and 64 outputs would not gain" in caplog.text


@pytest.mark.usefixtures("at_any_width")
@pytest.mark.parametrize("options", [{}, {"remat": True}, {"lora_rank": 4, "lr": 3e-3}], ids=str)
def test_training_follows_the_precise_loss_and_holds_a_frozen_base_once(options):
    batches = [F.pack([words(4 * step + row, 48) for row in range(4)], 48) for step in range(8)]
    plain, cast = (
        Stepper(models.preset("tiny"), runtime.Settings(steps=8, device="cpu", matmul=matmul, **options))
        for matmul in (None, "float8")
    )
    expected, found = ([stepper.step(batch).wait()["loss"] for batch in batches] for stepper in (plain, cast))
    assert found != expected and found == pytest.approx(expected, rel=0.01)
    in_fp8 = {path.split(".")[-2] for path, leaf in F.tree.paths(cast.params).items() if leaf.dtype == fp8.DTYPE}
    assert in_fp8 == ({"qkvz", "qkv", "out", "gate_up", "down"} if "lora_rank" in options else set())


@pytest.mark.usefixtures("at_any_width")
def test_a_stored_fp8_model_trains_as_it_is(tmp_path):
    runtime.save(runtime.load("tiny"), tmp_path, "float8")
    settings = runtime.Settings(steps=1, device="cpu", matmul="float8", lora_rank=2)
    held = Stepper(runtime.checkpoint.describe(tmp_path, weights=True), settings).weights.frozen["layers"][0]["mlp"]
    stored = runtime.load(tmp_path).params["layers"][0]["mlp"]
    assert F.tree.map(lambda a, b: torch.equal(a.float(), b.float()), held, stored) == F.tree.map(lambda _: True, held)


@pytest.mark.usefixtures("at_any_width")
def test_a_prefill_in_fp8_chooses_as_the_training_forward_does():
    ckpt = random_model()
    done = runtime.generate(ckpt, [words(seed, 20) for seed in range(3)], 1, run=REFERENCE, logprobs=0)
    assert [greedy_regret(ckpt, request, REFERENCE) for request in done] == [0, 0, 0]
    assert done[0].logprobs != runtime.generate(ckpt, [words(0, 20)], 1, logprobs=0)[0].logprobs


@pytest.mark.usefixtures("at_any_width")
@pytest.mark.parametrize(("requests", "in_fp8"), [(32, False), (33, True)])
def test_a_round_of_many_requests_rounds_its_activations_too(requests, in_fp8):
    ckpt = random_model()
    prompts = [[row, *words(row, 5)] for row in range(requests)]  # equal prompts would wait for one another
    done = runtime.generate(ckpt, prompts, 2, run=REFERENCE, logprobs=0, max_batch=requests, stop_tokens=[])
    errors = []
    for request in done:
        logits = forward_logits(ckpt, request.prompt + request.tokens[:1], REFERENCE)[-1]
        errors.append(abs(float(logits.log_softmax(0)[request.tokens[1]]) - request.logprobs[1]))
    # The median is compared, because a float32 rounding error can move an activation to the next FP8 value.
    assert (statistics.median(errors) < 1e-5) == in_fp8


@pytest.mark.usefixtures("at_any_width")
def test_generate_holds_the_weights_in_fp8_and_rounds_the_activations(capfd):
    ckpt, prompts = runtime.load("tiny", "float32", fp8="quantize"), [f"Prompt {number}" for number in range(16)]
    rounded, precise = (
        [request.tokens for request in runtime.generate(ckpt, prompts, 24, temperature=0.3, run=run)]
        for run in (REFERENCE, F.Run("reference"))
    )
    options = "--model tiny --raw --max-new-tokens 24 --temperature 0.3 --json --device cpu --backend reference"
    main(["generate", "--matmul", "float8", *options.split(), *(f"--prompt={prompt}" for prompt in prompts)])
    assert [json.loads(line)["tokens"] for line in capfd.readouterr().out.splitlines()] == rounded != precise


def test_what_is_refused():
    from deltafold.functional.backends.triton.gpus import require_fp8_matmuls

    with architecture(86), pytest.raises(F.InputError, match=r"8\.9 \(Ada\) or above, and meta has 8\.6"):
        require_fp8_matmuls(torch.device("meta"))
    with pytest.raises(F.InputError, match="matmul='int8' is unknown"):
        F.Run(matmul="int8")
