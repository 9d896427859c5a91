"""What is reused, how much of it, and that nothing stale is."""

import dataclasses

import pytest
import torch

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.models.families.llama import llama
from deltafold.runtime.engine.runner import Runner
from support.decoding_models import finish, greedy_regret, perturbed, random_model, trained_model, with_adapter, words


def answer(engine, prompt, count=6, **options):
    request = engine.submit(prompt, count, stop_tokens=[], **options)
    finish(engine)
    return request


@pytest.fixture
def prefilled(monkeypatch):
    """The number of tokens of each prefill."""
    counts, prefill = [], Runner.prefill
    counted = lambda self, chunks: counts.append(sum(c.stop - c.start for c in chunks)) or prefill(self, chunks)  # noqa: E731
    monkeypatch.setattr(Runner, "prefill", counted)
    return counts


@pytest.mark.parametrize("drafts", [0, 2])
def test_a_prompt_a_longer_one_and_the_first_again(drafts):
    ckpt, short = trained_model(), words(0, 480)
    engine = runtime.Engine(ckpt, drafts=drafts)
    requests = [answer(engine, prompt, 12) for prompt in (short, short + words(1, 100), short)]
    assert [request.cached_tokens for request in requests] == [0, 448, 448]
    assert [greedy_regret(ckpt, request) for request in requests] == [0, 0, 0]
    assert requests[0].rounds == requests[2].rounds  # the MTP head's cache is right too


def test_questions_after_one_system_prompt_hit_from_the_third_on():
    engine = runtime.Engine(trained_model())
    requests = [answer(engine, [*words(0, 300), number, *words(number, 60)]) for number in range(5)]
    assert [request.cached_tokens for request in requests] == [0, 0, 256, 256, 256]
    assert all(greedy_regret(trained_model(), request) == 0 for request in requests)


def test_questions_that_come_together_share_all_that_they_have_in_common():
    done = runtime.generate(trained_model(), [[*words(0, 300), number, *words(number, 60)] for number in range(5)], 6)
    assert [request.cached_tokens for request in done] == [0, 300, 300, 300, 300]
    assert all(greedy_regret(trained_model(), request) == 0 for request in done)


@pytest.mark.parametrize("page_size", [64, 128])
@pytest.mark.parametrize("think", [True, False])
def test_each_later_turn_computes_little_that_an_earlier_prompt_held(think, page_size):
    ckpt, chat, earlier = random_model(), [], []
    engine = runtime.Engine(ckpt, drafts=1, page_size=page_size)
    for turn in range(4):
        chat.append({"role": "user", "content": bytes(words(turn, 150 + 7 * turn)).decode()})
        prompt = ckpt.tokenizer.encode_chat(chat, add_generation_prompt=True, enable_thinking=think)
        request = answer(engine, prompt, 2)
        held = next((n for n, pair in enumerate(zip(earlier, prompt, strict=False)) if pair[0] != pair[1]), 0)
        assert not turn or held - 32 <= request.cached_tokens <= held < len(earlier)
        assert greedy_regret(ckpt, request) == 0
        chat.append({"role": "assistant", "content": "So it is.", "reasoning_content": "Let me see."})
        earlier = prompt


@pytest.mark.parametrize("length", [3, 64, 150])
def test_samples_of_one_prompt_share_one_prefill(prefilled, length):
    ckpt, prompts = trained_model(), [words(0, length), words(5, length)]
    done = runtime.generate(ckpt, prompts, 8, drafts=2, temperature=1.0, seed=3, n=4)
    assert sum(prefilled) == 2 * (length + 3)
    assert [request.cached_tokens for request in done] == [0, *[length - 1] * 3] * 2
    apart = [runtime.generate(ckpt, [prompts[n // 4]], 8, drafts=2, temperature=1.0, seed=3 + n)[0] for n in range(8)]
    assert [request.tokens for request in done] == [request.tokens for request in apart]
    assert len({tuple(request.tokens) for request in done}) > 4


def test_without_recurrent_layers_any_whole_page_is_reused():
    config = llama(2, 16, vocab_size=272, hidden_size=32, heads=2, kv_heads=1, mlp_size=32)
    ckpt = runtime.Checkpoint(config, perturbed(models.init(config)))
    engine = runtime.Engine(ckpt, page_size=16)
    requests = [answer(engine, prompt) for prompt in (words(0, 96), words(0, 40), words(0, 96))]
    assert [request.cached_tokens for request in requests] == [0, 32, 80]
    assert all(greedy_regret(ckpt, request) == 0 for request in requests)


def test_the_oldest_prefix_is_evicted_first():
    engine = runtime.Engine(trained_model(), max_batch=1, cache_tokens=400, page_size=16)
    first, second, third = ([number, *words(number, 150)] for number in range(3))
    hits = [answer(engine, prompt).cached_tokens for prompt in (first, second, first, third, first, second)]
    assert hits == [0, 0, 119, 0, 119, 0]


def test_a_salt_or_the_switch_keeps_prefixes_apart():
    engine, prompt = runtime.Engine(trained_model()), words(0, 100)
    assert [answer(engine, prompt, cache_salt=salt).cached_tokens for salt in ("a", "b", None, "a")] == [0, 0, 0, 68]
    engine = runtime.Engine(trained_model(), prefix_cache=False)
    assert [answer(engine, prompt).cached_tokens for _ in range(2)] == [0, 0]


def step_in_place(engine, params):
    optimizer = F.sgd(0.05)
    F.step(optimizer, params, F.tree.map(torch.ones_like, params), optimizer.init(params), donate=True)


CHANGES = {
    "a donating step": step_in_place,
    "one row": lambda engine, params: params["embed"]["weight"][ord("e")].mul_(3),
    "behind torch's back": lambda engine, params: params["layers"][0]["mlp"]["down"]["weight"].data.mul_(2),
    "an adapter's leaf": lambda engine, params: params["layers"][0]["mlp"]["down"]["lora"]["down_proj"]["b"].mul_(9),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_prefix_outlives_an_update_in_place(change):
    ckpt, prompt = with_adapter(random_model()), words(0, 100)
    engine = runtime.Engine(ckpt)
    answer(engine, prompt)
    CHANGES[change](engine, ckpt.params)
    after, again = answer(engine, prompt, logprobs=0), answer(engine, prompt)
    assert (after.cached_tokens, again.cached_tokens) == (0, 68)
    assert after.logprobs == pytest.approx(
        runtime.generate(ckpt, [prompt], 6, stop_tokens=[], logprobs=0)[0].logprobs, abs=1e-5
    )


def test_another_adapter_under_the_same_name_gives_the_cold_result():
    ckpt, prompt = random_model(), words(0, 100)
    first, second = (perturbed(models.lora.init(ckpt.config, rank), rank) for rank in (2, 4))
    engine = runtime.Engine(ckpt, adapters={"a": first})
    before = answer(engine, prompt, adapter="a")
    assert answer(engine, prompt).cached_tokens == 0
    engine.set_adapter("a", second)
    after = answer(engine, prompt, adapter="a")
    assert (after.cached_tokens, after.tokens != before.tokens) == (0, True)
    assert greedy_regret(dataclasses.replace(ckpt, params=models.lora.attach(ckpt.params, second)), after) == 0
