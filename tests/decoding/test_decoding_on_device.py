"""The engine on an accelerator: kernels, graphs and memory together."""

import gc

import pytest
import torch

from deltafold import functional as F
from deltafold import runtime
from support.decoding_models import (
    EXPERTS,
    finish,
    greedy_regret,
    in_fp8,
    moved,
    random_model,
    trained_model,
    with_adapter,
    words,
)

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
