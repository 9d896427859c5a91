"""Log-probabilities, penalties, masks, adapters and new weights, against the training forward."""

import dataclasses

import numpy as np
import pytest
import torch

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.runtime.engine.weights import Weights
from support.decoding_models import (
    EXPERTS,
    finish,
    forward_logits,
    greedy_regret,
    perturbed,
    random_model,
    trained_model,
    with_adapter,
    words,
)


@pytest.mark.parametrize("drafts", [0, 3])
def test_log_probabilities_are_the_models_own(drafts):
    ckpt = trained_model()
    with runtime.Engine(ckpt, drafts=drafts, prefill_tokens=50) as engine:
        options = {"temperature": 0.7, "top_k": 5, "presence_penalty": 1.0, "logprobs": 3, "prompt_logprobs": 2}
        requests = [engine.submit(words(0, length), 20, stop="the", **options) for length in (1, 120, 120)]
        finish(engine)
    for request in requests:
        document = request.prompt + request.tokens
        expected = models.token_logprobs(ckpt.config, ckpt.params, F.pack([document]))[0, 1:]
        assert request.prompt_logprobs[0] is None
        torch.testing.assert_close(torch.tensor(request.prompt_logprobs[1:] + request.logprobs), expected)
        tops = [*request.prompt_top_logprobs[1:], *request.top_logprobs]
        assert list(map(len, tops)) == [2] * (len(request.prompt) - 1) + [3] * len(request.tokens)
        for top, row in zip(tops, forward_logits(ckpt, document).log_softmax(-1), strict=False):
            values, tokens = row.topk(len(top))
            assert top == pytest.approx(dict(zip(tokens.tolist(), values.tolist(), strict=True)), abs=1e-4)


@pytest.mark.parametrize("drafts", [0, 3])
def test_greedy_decoding_with_penalties(drafts):
    ckpt, prompt, tokens = trained_model(), words(0, 30), []
    for _ in range(25):
        scores = forward_logits(ckpt, prompt + tokens)[-1]
        for token in set(prompt + tokens):
            scores[token] = scores[token] / 1.1 if scores[token] > 0 else scores[token] * 1.1
            scores[token] -= 0.9 * tokens.count(token) + 1.5 * (token in tokens)
        tokens.append(int(scores.argmax()))
    options = {"repetition_penalty": 1.1, "frequency_penalty": 0.9, "presence_penalty": 1.5, "stop_tokens": []}
    assert runtime.generate(ckpt, [prompt], 25, drafts, **options)[0].tokens == tokens
    assert runtime.generate(ckpt, [prompt], 25, drafts)[0].tokens != tokens


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("drafts", [0, 3])
def test_a_mask_binds_every_token_and_sees_only_sequences_that_it_allowed(drafts, temperature):
    def allowed(tokens):
        return np.arange(272) != ord(" ") if tokens.count(ord(" ")) % 3 == 2 and len(tokens) % 2 else np.ones(272, bool)

    def mask(tokens):
        assert all(allowed(tokens[:place])[token] for place, token in enumerate(tokens))
        return allowed(tokens)

    ckpt = trained_model()
    with runtime.Engine(ckpt, drafts=drafts) as engine:
        masked = [
            engine.submit(words(seed, 9), 40, mask=mask, temperature=temperature, stop_tokens=[]) for seed in range(4)
        ]
        only = engine.submit(words(0, 9), 5, mask=lambda tokens: np.arange(272) == 31 + len(tokens))
        finish(engine)
        later = engine.submit(words(0, 9), 5, presence_penalty=1e-6)
        finish(engine)
    assert (only.tokens, greedy_regret(ckpt, later)) == ([31, 32, 33, 34, 35], 0)
    for request in masked:
        assert request.finish_reason == "length" and mask(request.tokens).any()
        logits = forward_logits(ckpt, request.prompt + request.tokens)[8:-1]
        best = [
            int(row.masked_fill(~torch.tensor(allowed(request.tokens[:n])), -99).argmax())
            for n, row in enumerate(logits)
        ]
        assert temperature or best == request.tokens
    assert not drafts or masked[0].tokens_per_round > 1


@pytest.mark.parametrize(
    ("mask", "error"),
    [
        (lambda tokens: 1 / (3 - len(tokens)) and None, "division by zero"),
        (lambda tokens: [False] * 272, "allows no token"),
        (lambda tokens: np.array([0] * 8 + [1 << 16], np.int32), "allows no token"),  # only one past the vocabulary
        (lambda tokens: [1, 2], "272 booleans"),
    ],
)
def test_a_mask_that_fails_ends_its_request_alone(mask, error):
    with runtime.Engine(trained_model(), drafts=2) as engine:
        good, bad = engine.submit("a river", 12), engine.submit("the silt", 12, mask=mask)
        finish(engine)
    assert (bad.finish_reason, error in str(bad.error)) == ("error", True)
    assert (len(good.tokens), greedy_regret(trained_model(), good)) == (12, 0)


@pytest.mark.parametrize("experts", [{}, EXPERTS], ids=["dense", "moe"])
def test_a_batch_of_mixed_adapters_equals_each_alone(tmp_path, experts):
    base = random_model(**experts)
    ckpts = {None: with_adapter(base)}
    for name, rank, targets in ("gates", 2, "in_proj_a,in_proj_b"), ("all", 20, "all-linear"):
        adapter = perturbed(models.lora.init(base.config, rank, targets=targets), rank)
        ckpts[name] = dataclasses.replace(base, params=models.lora.attach(base.params, adapter))
    runtime.save_adapter(ckpts["gates"], tmp_path)
    adapters = {"gates": tmp_path, "all": models.lora.split(ckpts["all"].params)[0]}
    with runtime.Engine(ckpts[None], drafts=2, adapters=adapters) as engine:
        requests = {name: engine.submit(words(0, 40), 8, adapter=name, logprobs=0, stop_tokens=[]) for name in ckpts}
        finish(engine)
    for name, request in requests.items():
        expected = models.token_logprobs(base.config, ckpts[name].params, F.pack([request.prompt + request.tokens]))
        torch.testing.assert_close(torch.tensor(request.logprobs), expected[0, 40:])
    assert len({request.logprobs[0] for request in requests.values()}) == 3


def test_adapters_that_cannot_be_served_are_refused():
    ckpt = random_model(**EXPERTS)
    for adapter, message in (
        (models.lora.init(ckpt.config, targets="experts"), "routed experts"),
        (models.lora.init(random_model(hidden_size=16, **EXPERTS).config), "another model"),
        (models.lora.init(random_model().config), "no LoRA of a projection"),
        (F.tree.paths(models.lora.init(ckpt.config)), "not a tree such as"),
        (7, "a tree, or"),
    ):
        with pytest.raises(F.InputError, match=message):
            runtime.Engine(ckpt, adapters={"a": adapter})
    with pytest.raises(F.InputError, match="same shapes"):
        runtime.Engine(ckpt).set_params(random_model().params)


def test_addresses_stay_for_graphs_and_the_callers_tensors_are_never_written():
    first = with_adapter(random_model()).params
    kept, second, third = (F.tree.map(lambda leaf, n=n: leaf * n, first) for n in (1, 2, 3))
    weights = Weights(first, {}, fixed=True)
    new_adapter = models.lora.attach(models.lora.split(first)[1], models.lora.split(second)[0])
    assert [weights.replace(params) for params in (new_adapter, second, third, first)] == [False, True, False, False]
    torch.testing.assert_close(
        F.tree.leaves([first, weights.params]), F.tree.leaves([kept, Weights(kept, {}, False).params])
    )
    torch.testing.assert_close(F.tree.leaves(second), [2 * leaf for leaf in F.tree.leaves(kept)])


def test_a_cache_sized_from_the_free_memory_serves_after_warming_up():
    ckpt = trained_model()
    with runtime.Engine(ckpt, drafts=2, max_batch=2, cache_tokens="auto") as engine:
        engine.warm_up()
        request = engine.submit(words(0, 70), 9)
        finish(engine)
    assert (engine.cache_tokens > 4096, greedy_regret(ckpt, request)) == (True, 0)
