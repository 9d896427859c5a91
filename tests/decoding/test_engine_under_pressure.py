"""A seeded property test: whatever else happens in an engine, a request gets what it gets alone in a fresh one."""

import dataclasses
import random
from collections import Counter
from functools import cache

import pytest

from deltafold import models, runtime
from support.decoding_models import finish, perturbed, trained_model, words

SIZES = {"max_batch": 4, "cache_tokens": 260, "page_size": 16, "prefill_tokens": 37}


@cache
def versions():
    """Two sets of weights, and two adapters of different ranks and targets."""
    ckpt = trained_model()
    other = {**ckpt.params, "layers": [ckpt.params["layers"][0], perturbed(ckpt.params["layers"][1], 3)]}
    kinds = {"wide": (4, "all-linear"), "thin": (2, "in_proj_a,v_proj,mtp.*.down_proj")}
    adapters = {
        name: perturbed(models.lora.init(ckpt.config, rank, alpha=0.5, targets=targets), rank)
        for name, (rank, targets) in kinds.items()
    }
    return [ckpt, dataclasses.replace(ckpt, params=other)], adapters


def only_even_after_odd(tokens):
    return [token % 2 == 0 for token in range(272)] if tokens and tokens[-1] % 2 else None


def random_job(draw):
    start = words(draw.randrange(2), draw.choice([0, 16, 70, 70, 70]))
    job = {
        "prompt": start + words(draw.randrange(3), draw.choice([1, 1, 15, 40])),
        "max_new_tokens": draw.randint(1, 50),
    }
    options = [
        {
            "temperature": 1.2,
            "seed": draw.randrange(3),
            **draw.choice([{}, {"top_k": 6, "top_p": 0.9}, {"min_p": 0.1}]),
        },
        {"adapter": draw.choice(["wide", "thin"])},
        {"stop": draw.choice(["r ", "the"])},
        draw.choice([{"presence_penalty": 1.5}, {"frequency_penalty": 0.7, "repetition_penalty": 1.2}]),
        draw.choice([{"logprobs": 2}, {"prompt_logprobs": 1, "logprobs": 0}, {"mask": only_even_after_odd}]),
    ]
    for option in options:
        job |= option if draw.random() < 0.3 else {}
    return job | {"stop_tokens": []}


def alone(job, version, drafts):
    ckpts, adapters = versions()
    ckpt, job = ckpts[version], dict(job)
    if name := job.pop("adapter", None):
        ckpt = dataclasses.replace(ckpt, params=models.lora.attach(ckpt.params, adapters[name]))
    with runtime.Engine(ckpt, drafts=drafts, max_batch=1, cache_tokens=200, prefix_cache=False) as engine:
        request = engine.submit(**job)
        finish(engine)
    return request


def assert_each_page_and_slot_has_one_owner(engine, pages, slots):
    scheduler, prefixes = engine._scheduler, engine._scheduler.prefixes
    nodes = list(prefixes._roots.values())
    for node in nodes:
        nodes += [*node.children.values(), *node.snapshots.values()]
    running = scheduler.running.values()
    private = [page for slot in running for page in slot.pages[len(slot.shared) :]]
    assert sorted(private + prefixes.free_pages + [n.page for n in nodes if n.page is not None]) == list(range(pages))
    snapshots = [node.slot for node in nodes if node.slot is not None]
    assert sorted(prefixes.free_slots + snapshots + [slot.index for slot in running]) == list(range(slots))
    assert Counter(node for slot in running for node in slot.shared) == {n: n.users for n in nodes if n.users}


@pytest.mark.parametrize(
    ("drafts", "looks_ahead", "seed"), [(0, False, 0), (0, True, 1), (1, True, 2), (2, False, 4), (4, True, 9)]
)
def test_each_request_gets_what_it_gets_alone(drafts, looks_ahead, seed):
    (ckpts, adapters), draw = versions(), random.Random(seed)
    engine = runtime.Engine(ckpts[0], drafts=drafts, adapters=adapters, **SIZES)
    engine._steps.looks_ahead = looks_ahead  # as on a GPU
    pages, slots = engine.free_pages, len(engine._scheduler.prefixes.free_slots)
    jobs, submitted, version, weights_of, seen = [random_job(draw) for _ in range(30)], {}, 0, {}, Counter()
    jobs += draw.sample(jobs, 6)
    draw.shuffle(jobs)
    while jobs or engine.busy:
        while jobs and engine.load["waiting"] < 4 and draw.random() < 0.4:
            job = jobs.pop()
            submitted[engine.submit(**job)] = job
        live = [request for request in submitted if request.finish_reason is None]
        if live and draw.random() < 0.03:
            engine.cancel(victim := draw.choice(live))
            engine.cancel(victim)
        if len(jobs) < 18 - 9 * seen["changes"]:
            version, seen["changes"] = 1 - version, seen["changes"] + 1
            engine.set_params(ckpts[version].params)
        before = engine.load["preemptions"]
        for request in engine.step():
            weights_of.setdefault(request, {}).setdefault(seen["changes"], []).append(len(request.tokens))
        seen["preempted"] += engine.load["preemptions"] - before
        assert_each_page_and_slot_has_one_owner(engine, pages, slots)
    assert engine.free_pages == pages
    assert seen["preempted"] and any(request.cached_tokens for request in submitted)

    for request, periods in weights_of.items():
        (first, counts), *later = periods.items()
        job, count = submitted[request], counts[-1]
        expected = alone(job, first % 2, drafts)
        assert request.tokens[:count] == expected.tokens[:count], job
        assert request.logprobs[:count] == pytest.approx(expected.logprobs[:count], abs=1e-4)
        assert request.prompt_logprobs == pytest.approx(expected.prompt_logprobs, abs=1e-4)
        if not later and request.finish_reason != "cancelled":
            assert (request.tokens, request.finish_reason) == (expected.tokens, expected.finish_reason)
        elif later and job.keys() <= {"prompt", "max_new_tokens", "stop_tokens", "adapter"}:
            period, (*_, end) = later[0]
            continued = job | {"prompt": job["prompt"] + request.tokens[:count], "max_new_tokens": end - count}
            assert request.tokens[count:end] == alone(continued, period % 2, drafts).tokens


def test_a_large_limit_on_new_tokens_does_not_hold_up_the_batch():
    engine = runtime.Engine(trained_model(), max_batch=4, cache_tokens=256, page_size=16)
    requests = [engine.submit(words(seed, 5), 250, stop_tokens=[]) for seed in range(4)]
    engine.step()
    assert [len(request.tokens) for request in requests] == [1] * 4
