"""What is sampled is what trains: the faults that other trainers shipped, as tests."""

import dataclasses

import pytest
import torch

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.runtime.checkpoint import describe
from deltafold.runtime.objectives.sampler import Budget
from deltafold.runtime.training.given import Given
from deltafold.runtime.training.train_step import Stepper
from support.media import noise, small_multimodal
from support.post_training import PROMPTS, STOPS, samples
from support.runs import assert_identical, leaves, logged


def started(settings):
    """A stepper, and a batch of its prompts."""
    stepper = Stepper(describe(settings.model), dataclasses.replace(settings, out=None), given=Given())
    data, _ = stepper.objective.datasets()
    stepper.objective.begin(stepper.model(), data, None)
    return stepper, data.batch(0, rows=4, seed=0)


def sampled(stepper, tasks):
    (part,) = stepper.objective.prepare(tasks, stepper.model()).parts
    return part.batch


def answers_in(batch):
    return [labels[labels != -100].tolist() for labels in F.unpack(batch, batch.labels)]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("dense", {}),
        ("dense", {"lora_rank": 2, "drafts": 2}),
        ("moe", {"drafts": 1}),
        ("moe", {"lora_rank": 2, "max_batch": 5}),
    ],
)
def test_the_samplers_log_probabilities_are_the_trainers_after_an_update(settings, files, model, options):
    """At a temperature, whatever top-p the model's folder suggests, and with no prefix left from before."""
    stepper, tasks = started(settings("grpo", model=files / model, temperature=0.6, max_new_tokens=12, **options))
    before = sampled(stepper, tasks)
    stepper.step(tasks).wait()
    engine, batch = stepper.objective.sampler.engine, sampled(stepper, tasks)
    assert stepper.objective.sampler.engine is engine

    def gap(batch):
        trainers = models.token_logprobs(stepper.model().config, stepper.params, batch, temperature=0.6)
        return (trainers - batch.per_token["sampled"]).abs().max()

    assert gap(batch) < 1e-4 < 1e-2 < gap(before)
    stepper.objective.sampler.release()
    assert answers_in(sampled(stepper, tasks)) == answers_in(batch)


def test_the_base_exists_once_and_a_group_shares_its_prefill(settings, monkeypatch):
    requests, submit = [], runtime.Engine.submit
    monkeypatch.setattr(
        runtime.Engine, "submit", lambda *args, **kwargs: requests.append(submit(*args, **kwargs)) or requests[-1]
    )
    stepper, tasks = started(settings("grpo", lora_rank=2, beta=0.1))
    stepper.step(tasks).wait()
    base = {leaf.data_ptr() for leaf in F.tree.leaves(stepper.weights.frozen)}
    assert base <= {
        leaf.data_ptr() for leaf in F.tree.leaves(stepper.objective.sampler.engine._open().runner.weights.params)
    }
    assert base == {leaf.data_ptr() for leaf in F.tree.leaves(stepper.objective._reference)}
    assert sum(request.cached_tokens >= len(request.prompt) - 1 for request in requests) == 4 * 2


def test_the_sampled_ids_train_up_to_any_stop_token_and_no_further(settings):
    stepper, tasks = started(settings("grpo", group=8))
    groups, batch = stepper.objective.sampler.sample(tasks, stepper.model()), sampled(stepper, tasks)
    answers, tokenizer = [answer for group in groups for answer in group], stepper.source.tokenizer
    assert answers_in(batch) == [answer.tokens for answer in answers]
    assert any(tokenizer.encode(tokenizer.decode(answer.tokens), False) != answer.tokens for answer in answers)
    assert len({answer.tokens[-1] for answer in answers} & set(STOPS)) > 1
    assert all(set(task.ids) & set(tokenizer.stop_tokens) for task in tasks)
    assert any(answer.is_truncated for answer in answers)
    for answer in answers:
        assert answer.is_truncated == (answer.tokens[-1] not in tokenizer.stop_tokens)
        assert len(answer.tokens) == 6 or not answer.is_truncated


def test_masked_answers_leave_the_divisor(settings):
    stepper, tasks = started(settings("grpo", mask_truncated=True, max_new_tokens=3))
    batch, stops = sampled(stepper, tasks), stepper.source.tokenizer.stop_tokens
    kept = answers_in(batch)
    assert 0 < len(kept) < 12 and all(answer[-1] in stops for answer in kept)
    torch.testing.assert_close(batch.weights.max(), torch.tensor(1 / sum(map(len, kept))))


@pytest.mark.parametrize("loss", ["dapo", "grpo"])
def test_a_step_of_only_masked_answers_is_a_finite_zero(settings, files, caplog, loss):
    plain = files / "moe-plain"
    result = runtime.train(
        settings("grpo", model=plain, mask_truncated=True, max_new_tokens=2, steps=1, policy_loss=loss, beta=0.1)
    )
    assert logged(result.out, "truncated", "loss", "grad_norm") == [(1, 0, 0)]
    assert "every answer is truncated" in caplog.text
    assert_identical(leaves(result.folder), leaves(plain))


def test_a_small_gap_on_each_token_does_not_erase_a_long_answer(files):
    ckpt, batch = runtime.load(files / "dense"), F.pack([list(range(250)) * 2])
    drawn_with = models.token_logprobs(ckpt.config, ckpt.params, batch) + 0.012
    loss, metrics = models.policy_loss(ckpt.config, ckpt.params, batch, torch.ones(1), sampled=drawn_with)
    assert -loss.item() == pytest.approx(0.988, abs=1e-3) and metrics["sampler_gap"] == pytest.approx(0.012, rel=1e-3)


@pytest.mark.parametrize("remat", [False, True])
def test_the_samplers_routing_is_replayed_and_the_router_still_learns(settings, files, remat):
    stepper, tasks = started(settings("grpo", model=files / "moe"))
    batch, config, params = sampled(stepper, tasks), stepper.model().config, stepper.params
    routes, moved = (
        batch.per_token["routes"],
        F.tree.map_with_path(lambda path, x: -x if "router" in path else x, params),
    )

    def load_and_grads(batch):
        (_, metrics), grads = F.value_and_grad(
            lambda p: models.loss(config, p, batch, run=F.Run(remat=remat)), has_aux=True
        )(moved)
        return metrics["expert_load"] * routes[:, :, 0].numel(), grads

    wanted = torch.stack([layer.flatten().bincount(minlength=config.experts) for layer in routes.unbind(2)]).float()
    load, grads = load_and_grads(batch)
    torch.testing.assert_close(load, wanted)
    assert grads["layers"][0]["moe"]["router"]["weight"].norm() > 1e-3
    assert not torch.allclose(load_and_grads(dataclasses.replace(batch, per_token={}))[0], wanted)
    with pytest.raises(F.InputError, match="the experts of each layer"):
        models.loss(config, params, dataclasses.replace(batch, per_token={"routes": routes[:, :, :1]}))


def test_rewards_rise_and_a_teacher_passes_that_on(settings):
    common = {"lora_rank": 8, "max_new_tokens": 2, "batch": 2, "schedule": "constant", "steps": 20, "eps": 1e-8}
    teacher = runtime.train(settings("grpo", group=16, eval_split=2, sampler_cache="release", **common))
    assert teacher.metrics["initial_eval_loss"] > -0.65 and teacher.metrics["eval_loss"] < -0.85
    assert teacher.metrics["eval_reward"] == -teacher.metrics["eval_loss"]
    assert len(samples(teacher.out)) == 20 * 2 * 16
    taught_by = {"teacher": teacher.settings.model, "teacher_adapter": teacher.folder}
    student = runtime.train(settings("distill", group=4, eval_split=2, **taught_by, **common))
    assert student.metrics["eval_loss"] < student.metrics["initial_eval_loss"] / 2


def test_several_updates_share_a_steps_answers_and_its_rate(settings):
    once, thrice = (runtime.train(settings("grpo", updates=count, steps=3, lr=0.03)) for count in (1, 3))
    assert logged(thrice.out, "lr") == pytest.approx(logged(once.out, "lr"))
    assert samples(thrice.out)[:12] == samples(once.out)[:12] and len(samples(thrice.out)) == 36
    assert min(logged(thrice.out, "clipped")) > 0 == max(logged(once.out, "clipped"))


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_the_reference_of_an_adapter_that_trains_further_is_that_adapter(settings, objective):
    first = runtime.train(settings(objective, lora_rank=2, beta=0.1))
    second = runtime.train(settings(objective, adapter=first.folder, beta=0.1))
    start, later = logged(second.out, "margin" if objective == "dpo" else "kl")
    assert start == pytest.approx(0, abs=1e-6) and abs(later) > 1e-4


def test_the_engine_stays_only_where_an_update_is_known_to_fit():
    budget = Budget()
    assert not budget.fits(100, peak=30, room=1000)
    budget.starts(100, held=10)
    assert budget.fits(100, peak=40, room=35) and not budget.fits(200, peak=40, room=35)
    budget.starts(90, held=30)  # with the engine, which must not be taken for the update's own memory
    assert budget.fits(100, peak=57, room=35)


@pytest.mark.parametrize("objective", ["dpo", "grpo", "distill"])
def test_an_image_in_a_prompt_counts(settings, tmp_path, objective):
    image = pytest.importorskip("PIL.Image")
    ckpt = small_multimodal()
    runtime.save(ckpt, tmp_path / "model")
    runtime.save(dataclasses.replace(ckpt, params=F.tree.map(lambda x: 1.1 * x, ckpt.params)), tmp_path / "teacher")
    options = {"model": tmp_path / "model", "data": None, "steps": 1, "batch": 3, "lora_rank": 2, "max_pixels": 4096}
    options |= {"teacher": tmp_path / "teacher"} if objective == "distill" else {}

    def trained(seed, **changes):
        asked = {"prompt": "<image>What?", "images": [image.fromarray(noise(64, 64, seed=seed))]}
        sides = {"chosen": "Noise", "rejected": "A cat"} if objective == "dpo" else {}
        records = [asked | sides, asked | sides, {"prompt": PROMPTS[0]["prompt"]} | sides]
        return runtime.train(settings(objective, **options | changes), data=records).metrics

    first, split, other = trained(0), trained(0, batch=1, accumulate=3), trained(1)
    assert split["grad_norm"] == pytest.approx(first["grad_norm"], rel=1e-4)
    assert other["grad_norm"] != pytest.approx(first["grad_norm"], rel=1e-3)
    # The sampler never draws a placeholder, and a random model gives those about 1% of its probability.
    assert first.get("sampler_gap", 0) < 0.05
