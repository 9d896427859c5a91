"""Sampling against transformers' filters, and its frequencies against the distribution that it should keep."""

import pytest
import torch

from deltafold import functional as F
from deltafold import models
from deltafold.functional.ops.sampling import (
    DRAFT,
    Adjustments,
    Sampling,
    adjusted_logits,
    distribution,
    reject_drafts,
    sample,
)
from deltafold.models.inference import cache as decoding
from deltafold.models.inference import speculative
from deltafold.models.inference.choosing import Chooser
from support.decoding_models import random_model


def settings(count, temperature, top_k=1 << 20, top_p=1.0, min_p=0.0):
    rest = (torch.full((count,), value) for value in (temperature, top_k, top_p, min_p))
    return Sampling(torch.arange(count, dtype=torch.int32), *rest)


def assert_frequencies(samples, probabilities):
    """Every count lies within 4.5 standard deviations, and nothing impossible is drawn."""
    counts, expected = torch.bincount(samples, minlength=len(probabilities)), len(samples) * probabilities
    assert ((counts - expected).abs() <= 4.5 * (expected * (1 - probabilities)).sqrt() + (expected > 0)).all()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(0.7, 50, 1.0, 0), (1.5, 5, 1.0, 0), (1.0, 50, 0.6, 0), (2.0, 9, 0.8, 0.4), (1.0, 50, 1.0, 0.1)],
)
def test_filters_match_transformers(temperature, top_k, top_p, min_p):
    from transformers.generation import logits_process as filters

    logits = expected = 2 * torch.randn(6, 50, generator=torch.Generator().manual_seed(0))
    for f in (
        filters.TemperatureLogitsWarper(temperature),
        filters.TopKLogitsWarper(top_k),
        filters.TopPLogitsWarper(top_p),
        filters.MinPLogitsWarper(min_p),
    ):
        expected = f(None, expected)
    sampling = settings(6, temperature, top_k, top_p, min_p)
    torch.testing.assert_close(distribution(logits[:, None], sampling).probabilities()[:, 0], expected.softmax(-1))
    if top_k < 12 or top_p == 1:
        among_few = distribution(logits[:, None], sampling._replace(candidates=12)).probabilities()
        torch.testing.assert_close(among_few[:, 0], expected.softmax(-1))


@pytest.mark.parametrize("temperature", [0.0, 1e-38])
def test_the_coldest_temperatures_are_greedy(temperature):
    probabilities = distribution(
        torch.tensor([[[30.0, 31.0, -5.0]]]), settings(1, temperature, 3, 1e-9)
    ).probabilities()
    assert probabilities.flatten().tolist() == [0, 1, 0]


def test_penalties_count_the_drafts_before_each_place():
    from transformers import RepetitionPenaltyLogitsProcessor

    logits, drafts = torch.randn(1, 3, 40, generator=torch.Generator().manual_seed(0)), [7, 9]
    prompt, generated = [1, 2, 7], [2, 3, 3]
    counts = 2 * torch.bincount(torch.tensor(generated), minlength=40) + torch.bincount(
        torch.tensor(prompt), minlength=40
    )
    masks = torch.full((1, 3, 2), -1, dtype=torch.int32)
    masks[0, 2, 1] = ~(1 << 3)
    penalties = torch.tensor([[1.3], [1.5], [0.25]])
    adjustments = Adjustments(torch.tensor([0]), *penalties, counts[None].int(), masks)
    for place, scores in enumerate(adjusted_logits(logits, adjustments, torch.tensor([drafts]), 0)[0]):
        answer = generated + drafts[:place]
        expected = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([prompt + answer]), logits[:, place].clone())[0]
        for token in set(answer):
            expected[token] -= 1.5 + 0.25 * answer.count(token)
        expected[35] = -torch.inf if place == 2 else expected[35]
        torch.testing.assert_close(scores, expected)


def test_rejection_keeps_the_distribution_and_accepts_the_overlap():
    count, keys = 20000, settings(20000, 1.0).keys(torch.arange(3).expand(20000, 3))
    p = torch.tensor([[0.5, 0.3, 0.2, 0.0], [0.1, 0.1, 0.4, 0.4], [0.7, 0.0, 0.1, 0.2]])
    q = torch.tensor([[0.2, 0.2, 0.3, 0.3], [0.5, 0.0, 0.25, 0.25]])
    wanted, proposed = (distribution(x.log().expand(count, -1, -1), settings(count, 1.0)) for x in (p, q))
    tokens, accepted = reject_drafts(wanted, proposed, sample(keys[:, :2, DRAFT], proposed), keys)
    assert_frequencies(accepted, torch.tensor([0.4, 0.6 * 0.4, 0.6 * 0.6]))
    for place in range(3):
        assert_frequencies(tokens[accepted >= place, place], p[place])


@pytest.mark.parametrize("drafts", [0, 2])
def test_whole_sequences_follow_the_model(drafts):
    """Over several rounds too, where a position's random keys serve a second time after a rejection."""
    ckpt, count, run = random_model(vocab_size=3), 3000, F.Run()
    config, params, sampling = ckpt.config, ckpt.params, settings(count, 0.8)
    cache = models.init_cache(config, params, count, 12, drafts=drafts, page_size=16)
    cache, slots = speculative.with_generation(config, params, cache, run), torch.arange(count)
    speculative.read_prompts(
        config, params, cache, decoding.Pieces.of([[1]], [0], [0]), torch.tensor([2]), Chooser(run)
    )
    cache = {**F.tree.map(lambda x: x[:1].expand_as(x).clone(), cache), "table": cache["table"]}
    rounds = torch.cat(
        [speculative.advance(config, params, cache, slots, Chooser(run, sampling)).tokens for _ in range(3)], 1
    )
    samples = torch.stack([row[row >= 0][:3] for row in rounds]) @ torch.tensor([9, 3, 1])

    endings = torch.cartesian_prod(*[torch.arange(3)] * 3)
    logits = models.logits(config, params, F.pack([[1, 2, *ending] for ending in endings.tolist()], 5))
    assert_frequencies(samples, (logits[:, 1:4] / 0.8).softmax(-1).gather(2, endings[..., None]).prod(1)[:, 0])
