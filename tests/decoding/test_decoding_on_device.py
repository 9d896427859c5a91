"""The engine on an accelerator: kernels, graphs and memory together."""

import gc

import pytest
import torch

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.functional.ops import fp8_matmul
from support.decoding_models import (
    EXPERTS,
    finish,
    greedy_regret,
    in_fp8,
    moved,
    perturbed,
    random_model,
    trained_model,
    with_adapter,
    words,
)
from support.hopper import reached_on_hopper

pytestmark = pytest.mark.device
REFERENCE = F.Run("reference")


def mixed_load(ckpt, **options):
    """Five requests that join and leave the batch at different times. Two of them sample."""
    with runtime.Engine(ckpt, max_batch=5, cache_tokens=400, page_size=16, prefill_tokens=70, **options) as engine:
        settings = [{}, {"temperature": 1.0, "seed": 3}, {}, {"temperature": 0.8, "top_k": 9, "top_p": 0.9}, {}]
        requests = [
            engine.submit(words(row, length), 12 + 5 * row, stop_tokens=[], **sampling)
            for row, (length, sampling) in enumerate(zip([63, 5, 127, 64, 200], settings, strict=True))
        ]
        finish(engine)
    return requests


@pytest.mark.parametrize("drafts", [0, 3])
def test_graph_replay_equals_eager_and_the_training_forward(device, drafts):
    host = trained_model()
    replayed, eager = (mixed_load(moved(host, device), drafts=drafts, graphs=graphs) for graphs in (True, False))
    assert [request.tokens for request in replayed] == [request.tokens for request in eager]
    assert [request.tokens for request in replayed] == [request.tokens for request in mixed_load(host, drafts=drafts)]
    assert all(greedy_regret(host, request) == 0 for request in replayed[::2])
    assert not drafts or 1 < replayed[-1].tokens_per_round < drafts + 1


@pytest.mark.usefixtures("fp8_on_device")
def test_experts_with_an_adapter_in_fp8(device):
    host = with_adapter(in_fp8(random_model(**EXPERTS)))
    requests = mixed_load(moved(host, device), drafts=3)
    assert all(greedy_regret(host, request) == 0 for request in requests[::2])


@pytest.mark.usefixtures("fp8_on_device")
def test_a_step_reads_only_the_chosen_experts(device):
    """Expanding all FP8 experts gives the same tokens, at many times the cost."""
    if device.type != "cuda":
        pytest.skip("only the Triton back end multiplies by FP8 weights")
    ckpt = moved(in_fp8(random_model(**{**EXPERTS, "experts": 256, "expert_size": 256})), device, torch.bfloat16)
    module, weight = torch.get_device_module(device), ckpt.params["layers"][0]["moe"]["experts"]["gate_up"]["weight"]
    with runtime.Engine(ckpt, graphs=False) as engine:
        engine.submit(words(0, 20), stop_tokens=[])
        engine.step()
        module.reset_peak_memory_stats()
        engine.step()
        assert module.max_memory_allocated() - module.memory_allocated() < weight.numel() / 4


def test_27b_heads_in_fp8_packed_with_drafts_and_cancelling(device):
    sizes = {"heads": 24, "kv_heads": 4, "head_dim": 256, "rotary_dim": 64, "hidden_size": 512, "mlp_size": 1024}
    deltas = {"delta_key_heads": 16, "delta_value_heads": 48, "delta_key_dim": 128, "delta_value_dim": 128}
    host = in_fp8(random_model(**sizes, **deltas))
    with runtime.Engine(moved(host, device, torch.bfloat16), drafts=2, max_batch=4, prefill_tokens=700) as engine:
        requests = [engine.submit(words(length, length), 24, stop_tokens=[]) for length in (63, 127, 1023)]
        for _ in range(5):
            engine.step()
        engine.cancel(requests[1])
        requests[1] = engine.submit(requests[1].prompt, 24, stop_tokens=[])
        finish(engine)
    # Logits spread by about 0.8, so a wrong token would fall short by about 2, and a near-tie by rounding alone.
    assert max(greedy_regret(moved(host, device), request, REFERENCE) for request in requests) < 0.05


@pytest.mark.parametrize(("quantized", "matmul"), [(False, None), (True, None), (True, "float8")])
def test_graphs_of_many_requests_on_hoppers_split_matmul(device, monkeypatch, quantized, matmul):
    monkeypatch.setattr(fp8_matmul, "LEAST_GAINFUL_WIDTH", 256)
    host = random_model(hidden_size=512, mlp_size=1024)
    host = in_fp8(host) if quantized else host
    prompts, run = [words(row, 20) for row in range(40)], F.Run(matmul=matmul)
    with reached_on_hopper(device, "split_matmul", "split_matmul") as kernel:
        monkeypatch.setattr("deltafold.functional.backends.cuda.kernels.split_matmul.LEAST_WEIGHTS", 1 << 18)
        done = runtime.generate(moved(host, device, torch.bfloat16), prompts, 8, max_batch=40, stop_tokens=[], run=run)
    in_rounds = {call.kwargs.get("rounded", False) for call in kernel.call_args_list if len(call.args[0]) == 40}
    assert in_rounds == {matmul is not None}
    # The reference, in bfloat16, falls short by up to 0.09 on these 320 tokens. A wrong token would by about 2.
    assert max(greedy_regret(moved(host, device), request, REFERENCE) for request in done) < 0.2


def test_an_engine_gives_back_its_memory_and_leaves_the_device_alone(device):
    ckpt, module = moved(trained_model(), device), torch.get_device_module(device)
    mixed_load(ckpt, drafts=3)  # libraries keep the workspaces that they first allocate
    gc.collect()
    gc.disable()
    try:
        before = module.memory_allocated(), module.current_device(), module.current_stream()
        engine = runtime.Engine(ckpt, drafts=3, page_size=16)
        engine.submit(words(0, 20), 30)
        engine.step(), engine.step()
        assert module.memory_allocated() > before[0]
        del engine
        assert (module.memory_allocated(), module.current_device(), module.current_stream()) == before
    finally:
        gc.enable()


def every_option(ckpt, adapters, warm=False, **options):
    """Requests that share prefixes and give way to each other, with every kind of setting. Then new weights."""
    settings = [
        {"temperature": 1.0, "seed": 1, "logprobs": 0},
        {"adapter": "a", "presence_penalty": 1.5, "logprobs": 3},
        {"temperature": 0.9, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.2},
        {"prompt_logprobs": 2},
        {"mask": lambda tokens: [token % 3 > 0 for token in range(272)] if len(tokens) % 2 else None},
        {},
    ]
    sizes = {"max_batch": 4, "cache_tokens": 330, "page_size": 16, "prefill_tokens": 150}
    with runtime.Engine(ckpt, adapters=adapters, **sizes, **options) as engine:
        if warm:
            engine.warm_up()
        graphs = dict(engine._steps.runner.graphs)
        requests = []
        for _ in range(2):
            for row, each in enumerate(settings):
                requests.append(engine.submit(words(0, 100) + words(row, 3 + 9 * row), 70, stop_tokens=[], **each))
            finish(engine)
            engine.set_params(ckpt.params)
            engine.set_adapter("a", F.tree.map(lambda leaf: 1.5 * leaf, adapters["a"]))
        assert not warm or engine._steps.runner.graphs == graphs
    assert any(request.cached_tokens for request in requests)
    return requests


@pytest.mark.parametrize("drafts", [0, 2])
def test_every_option_gives_what_it_gives_on_the_cpu_and_needs_no_graph_after_warming_up(device, drafts):
    host = trained_model()
    adapters = {"a": perturbed(models.lora.init(host.config, rank=4, alpha=1), seed=1)}
    found, expected = (
        every_option(moved(host, device), adapters, True, drafts=drafts),
        every_option(host, adapters, drafts=drafts),
    )
    assert [request.tokens for request in found] == [request.tokens for request in expected]
    for request, on_cpu in zip(found, expected, strict=True):
        scores = [each.logprobs + each.prompt_logprobs[1:] for each in (request, on_cpu)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-3)
