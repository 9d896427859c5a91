"""Whole models through the Ascend back end: kernels from Ascend's IR, and torch_npu's operators on stand-ins."""

import dataclasses
from functools import partial

import pytest
import torch

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.models.inference import cache as decoding
from deltafold.models.testing import layer_calls
from deltafold.runtime.diagnostics import checks
from support.ascend.stand_ins import CALLS

pytestmark = pytest.mark.usefixtures("npu")
CONFIG = models.preset("tiny-moe")
TWO_BLOCKS = dataclasses.replace(CONFIG, blocks=CONFIG.blocks[2:])
REFERENCE = F.Run("reference")


def documents(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(CONFIG.vocab_size, (length,), generator=generator) for length in lengths]


def lively(config):
    """Parameters with slow decay and weights large enough that every layer matters."""
    torch.manual_seed(0)
    params = F.tree.map(lambda leaf: leaf + 0.03 * torch.randn_like(leaf), models.init(config))
    for path, leaf in F.tree.paths(params).items():
        if path.endswith("a_log"):
            leaf.fill_(-3.0)
    return params


@pytest.mark.parametrize(("mtp_loss", "remat"), [("ce", False), ("tv", True)])
def test_a_training_step_with_mtp(mtp_loss, remat):
    params, batch = lively(CONFIG), F.pack(documents(70, 9, 40), 80)
    optimizer = F.chain(F.clip_by_global_norm(1.0), F.adamw(1e-2, eps=1e-4))

    def step(run):
        loss = partial(models.loss, CONFIG, options=models.LossOptions(mtp_depth=2, mtp_loss=mtp_loss), run=run)
        result, grads = F.value_and_grad(loss, has_aux=True)(params, batch)
        return result, grads, F.step(optimizer, params, grads, optimizer.init(params), run=run)[:2]

    CALLS.clear()
    expected = step(REFERENCE)
    assert not CALLS
    F.testing.assert_close(step(F.Run(remat=remat)), expected, 1e-4)
    assert {"npu_fusion_attention_grad", "npu_grouped_matmul", "npu_moe_token_unpermute"} <= set(CALLS)


@pytest.mark.parametrize(("dropout", "targets"), [(0.0, "all-linear,experts"), (0.2, "all-linear")])
def test_lora_on_every_projection(dropout, targets):
    params, batch = lively(TWO_BLOCKS), F.pack(documents(20, 7))
    adapter = models.lora.init(TWO_BLOCKS, 4, dropout=dropout, targets=targets)
    adapter = F.tree.map(lambda leaf: leaf + 0.05 * torch.randn_like(leaf), adapter)

    def loss(adapter, backend):
        return models.loss(TWO_BLOCKS, models.lora.attach(params, adapter), batch, run=F.Run(backend, key=3))[0]

    F.testing.assert_close(*(F.value_and_grad(loss)(adapter, backend) for backend in ("ascend", "reference")), 1e-4)


def test_torch_func_grad_and_value_and_vmap_of_grad():
    params, batch = lively(TWO_BLOCKS), F.pack(documents(20, 7))
    rows = torch.stack([batch.tokens, F.pack(documents(20, 7, seed=1)).tokens])

    def loss(params, tokens, run=F.Run()):
        own = dataclasses.replace(batch, tokens=tokens).with_labels(tokens)
        return models.loss(TWO_BLOCKS, params, own, run=run)[0]

    expected = [F.value_and_grad(loss)(params, tokens, REFERENCE) for tokens in rows]
    F.testing.assert_close(torch.func.grad_and_value(loss)(params, rows[0])[::-1], expected[0], 1e-4)
    by_example = torch.func.vmap(torch.func.grad(loss), (None, 0))(params, rows)
    F.testing.assert_close(by_example, F.tree.map(lambda *grads: torch.stack(grads), *(g for _, g in expected)), 1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)], ids=str)
def test_prefill_decode_and_rollback(dtype, tolerance, caplog):
    config = dataclasses.replace(CONFIG, experts_per_token=CONFIG.experts)  # so that rounding cannot change the routing
    params = F.tree.map(lambda leaf: leaf.to(dtype), lively(config))

    def logits(run):
        cache = decoding.init_cache(config, params, 3, 256, drafts=3, page_size=128)
        first, cache = decoding.prefill(config, params, cache, documents(125, 1), [2, 0], run=run)
        results = [first]
        for seed, (count, rejected) in enumerate([(4, [1, 3]), (1, [0, 0]), (3, [0, 1])]):
            step, cache = decoding.decode(
                config, params, cache, torch.stack(documents(count, count, seed=seed)), [2, 0], run=run
            )
            cache = decoding.rollback(cache, rejected, [2, 0])
            results.append(step)
        return [*results, decoding.prefill(config, params, cache, documents(5, 2), [2, 0], resume=True, run=run)[0]]

    CALLS.clear()
    F.testing.assert_close(logits(F.Run()), logits(REFERENCE), tolerance)
    if dtype == torch.float32:  # the vendor's paged attention takes 16 bits only
        assert len(caplog.records) == 1 and "paged_attention" in caplog.text
        caplog.clear()
    else:
        assert CALLS["npu_fused_infer_attention_score"] == 5  # one for each pass, however many prompts


def test_the_engine_generates_with_drafts():
    config = dataclasses.replace(TWO_BLOCKS, experts_per_token=CONFIG.experts)
    params = F.tree.map(torch.Tensor.bfloat16, lively(config))
    prompts = [prompt.tolist() for prompt in documents(11, 3)]
    done = runtime.generate(runtime.Checkpoint(config, params), prompts, 5, drafts=2, stop_tokens=[])

    # In bfloat16 a near tie may go either way, so each token is held to the best logit of the reference.
    for prompt, result in zip(prompts, done, strict=True):
        logits = models.logits(config, params, F.pack([prompt + result.tokens]), run=REFERENCE)[0, -6:-1].float()
        assert (logits.amax(1) - logits[range(5), result.tokens]).max() < 0.1 * logits.std()


def test_sampled_tokens_are_those_of_the_reference(caplog):
    model = runtime.Checkpoint(TWO_BLOCKS, lively(TWO_BLOCKS))
    prompts, options = [prompt.tolist() for prompt in documents(11, 3)], {"temperature": 0.9, "top_p": 0.9, "seed": 5}
    ours, expected = (
        [result.tokens for result in runtime.generate(model, prompts, 6, 1, stop_tokens=[], run=run, **options)]
        for run in (F.Run(), REFERENCE)
    )
    assert ours == expected
    assert len(caplog.records) == 1 and "paged_attention" in caplog.text  # which takes 16 bits only
    caplog.clear()


def test_doctor_passes_on_the_stand_ins(monkeypatch):
    monkeypatch.setattr(layer_calls, "samples", partial(layer_calls.samples, lengths=(1, 66), head_dim=32))
    monkeypatch.setattr(checks, "_milliseconds", lambda *_: 0.0)
    monkeypatch.setattr(checks, "_LENGTHS", (9, 4))
    monkeypatch.setattr(checks, "_NEW_TOKENS", 3)
    statuses = {check.name: check for check in checks.run_checks("cpu", "ascend", "bfloat16")}
    assert not [check for check in statuses.values() if check.status in (checks.FAILED, checks.NOT_CHECKED)]
    assert {statuses[name].status for name in ("paged_attention", "draw", "matmul", "decoding")} == {checks.PASSED}
