"""The `grpo` objective: sample a group of answers to each prompt, and move towards those with higher rewards."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import functional as F
from ... import models
from ...functional.core.tree import Tree
from ...models.layers.moe import ROUTES
from ...models.losses.policy import CLIPS, spread_of
from .examples import Examples, HeldOut
from .live_model import LiveModel
from .on_policy import SAMPLES, SAMPLING_OPTIONS, OnPolicy
from .post_training import Answered, Part, Step, on_first_rank
from .prompts import Task
from .protocol import Loss, StepRefused
from .rewards import Completion, Judgement, Rewards, reward_named
from .sampler import Answer

log = logging.getLogger("deltafold")

_IDLE_STEPS = 3  # in a row with no advantage, before a run says so
_REMINDER_STEPS = 50


@dataclass
class GRPO(OnPolicy):
    """`--objective grpo`, for reward functions that are Python objects. Its other options are in `Settings`.

    Pass it as in `runtime.train(settings, objective=runtime.GRPO([accuracy, brevity]))`.
    """

    rewards: Callable[..., Any] | Sequence[Callable[..., Any]] = ()

    replays_routes = True
    post_training_options = (
        *(*SAMPLING_OPTIONS, "reward", "reward_weights", "policy_loss", "beta", "scale_rewards", "updates"),
        *("clip_low", "clip_high", "mask_truncated", "max_correction"),
    )
    _idle_steps = 0

    def defaults(self) -> dict[str, Any]:
        settings, count = self.settings, len(self._rewards.functions)
        kind = settings.policy_loss or "dapo"
        if settings.group == 1:
            raise F.InputError("--group 1 gives no answer anything to be compared with. Use 2 or more.")
        if settings.reward_weights and len(settings.reward_weights) != count:
            raise F.InputError(f"--reward-weights needs one number for each reward function, so {count} in all.")
        if settings.max_correction and settings.max_correction < 1:
            raise F.InputError("--max-correction must be at least 1, or 0 to correct nothing.")
        values = {
            "group": 8, "policy_loss": kind, "beta": 0.0, "updates": 1, "max_correction": 2.0,
            "scale_rewards": "none" if kind == "dr_grpo" else "group",
        }  # fmt: skip
        if kind == "cispo":
            self.refuse("clip_low", "with --policy-loss cispo")
        return super().defaults() | self.cautious_rate() | values

    @cached_property
    def _rewards(self) -> Rewards:
        given = list(self.rewards) if isinstance(self.rewards, list | tuple) else [self.rewards]
        functions = [*given, *map(reward_named, self.settings.reward or ())]
        if not functions:
            raise F.InputError("grpo needs a reward. Give --reward FILE.py:FUNCTION, or runtime.GRPO([function]).")
        return Rewards(functions)

    def fingerprints(self) -> dict[str, str]:
        """Only their names, so that a run can go on once a function that failed has been repaired."""
        names = [name.rpartition(":")[2] for name in self.settings.reward or ()]
        return {"reward": ", ".join(names)} if names else {}

    def read(self, data: Any) -> Examples:
        tasks = super().read(data)
        self._rewards.check_columns(tasks.values[0])
        return tasks

    def begin(self, model: LiveModel, data: Any, held_out: Any) -> None:
        settings = self.settings
        if settings.updates == 1 and (given := settings.given("clip_low", "clip_high")):
            log.warning("%s has no effect with --updates 1, where every ratio is 1.", given[0])
        self._reference = self.reference(model) if settings.beta else None

    def prepare(self, batch: Sequence[Task], model: LiveModel) -> Step:
        settings: Any = self.settings
        groups = self.sampler.sample(batch, model)
        judgement = self._judged(batch, groups, model)
        scores = torch.tensor(
            [[math.nan if score is None else score for score in each] for each in judgement.scores.values()],
            dtype=torch.float64,
        )
        weighted = scores * torch.tensor(settings.reward_weights or [1.0], dtype=torch.float64)[:, None]
        rewards = torch.where(scores.isnan().all(0), math.nan, weighted.nansum(0)).view(len(batch), -1)
        advantages = models.group_advantages(rewards, settings.scale_rewards)
        self.keep_samples(batch, groups, model, _by_answer(judgement, rewards, advantages))

        means = dict(zip(judgement.scores, scores.nanmean(1).tolist(), strict=True))  # NaN if it applied to no answer
        figures = {
            **{f"reward/{name}": value for name, value in judgement.metrics.items()},
            **{f"reward/{name}": mean for name, mean in means.items() if not math.isnan(mean)},
            "reward": rewards.nanmean().nan_to_num().item(),
            "reward_std": spread_of(rewards).mean().item(),
            "equal_groups": (advantages == 0).all(1).double().mean().item(),
        }
        if isinstance(batch, HeldOut):  # only the figures are wanted
            return Step(self.parts(batch, groups, [[]] * len(batch), model, figures), len(batch))
        self._watch_for_idling(figures["equal_groups"] == 1, model.step + 1)

        documents = [
            [
                self._document(task, answer, advantage)
                for answer, advantage in zip(group, row, strict=True)
                if not (settings.mask_truncated and answer.is_truncated)
            ]
            for task, group, row in zip(batch, groups, advantages.tolist(), strict=True)
        ]
        if not any(documents):
            log.warning("Step %d trains nothing: every answer is truncated. Raise --max-new-tokens.", model.step + 1)
        parts = self.parts(batch, groups, documents, model, figures)
        if settings.updates > 1:
            parts = self.scored(parts, "old", model.shards, model, settings.temperature, replay=True)
        if settings.beta:
            parts = self.scored(parts, "reference", self._reference, model, settings.temperature)
        return Step(parts, len(batch))

    def _judged(self, tasks: Sequence[Task], groups: Sequence[Sequence[Answer]], model: LiveModel) -> Judgement:
        """One rank asks, so that all agree even on rewards that do not repeat."""

        def judge() -> Judgement:
            completions = [
                Completion(task, self.text_of(task, answer), answer.tokens)
                for task, group in zip(tasks, groups, strict=True)
                for answer in group
            ]
            return self._rewards.judge(completions, len(groups[0]), model.step, self.settings.steps)

        try:
            return on_first_rank(judge, model)
        except F.InputError as error:
            raise StepRefused(str(error)) from error.__cause__

    def _watch_for_idling(self, is_idle: bool, step: int) -> None:
        self._idle_steps = count = self._idle_steps + 1 if is_idle else 0
        is_whole_short_run = count == self.settings.steps and count < _IDLE_STEPS
        if count % _REMINDER_STEPS == _IDLE_STEPS or is_whole_short_run:
            log.warning(
                "This run is learning nothing: since step %d, the answers of every group have had equal rewards. "
                "Read %s, and check the reward, --max-new-tokens and --temperature.",
                *(step - count + 1, SAMPLES),
            )

    def _document(self, task: Task, answer: Answer, advantage: float) -> Answered:
        per_token: dict[str, Any] = {"sampled": np.array([0.0] * len(task.ids) + answer.logprobs, np.float32)}
        if answer.routes is not None:  # the last token was never read, and predicts nothing
            per_token[ROUTES] = torch.cat([answer.routes, answer.routes[-1:]])
        return self.document(task, answer, per_token, advantage=advantage)

    def loss(self, params: Tree, batch: Part, *, run: F.Run) -> Loss:
        settings: Any = self.settings
        low, high = CLIPS[settings.policy_loss]
        loss, metrics = models.policy_loss(
            self.model.config,
            params,
            batch.batch,
            batch.batch.per_document.get("advantage", batch.batch.weights[0, :0]),
            kind=settings.policy_loss,
            temperature=settings.temperature,
            old=batch.side_data("old") if settings.updates > 1 else None,
            clip=(_or(settings.clip_low, low), _or(settings.clip_high, high)),
            reference=batch.side_data("reference") if settings.beta else None,
            beta=settings.beta,
            sampled=batch.side_data("sampled"),
            max_correction=settings.max_correction,
            max_new_tokens=settings.max_new_tokens,
            answers=batch.totals[0],
            run=run,
        )
        return loss, batch.figures | metrics

    def held_out_loss(self, params: Tree, batch: Part, *, run: F.Run) -> Loss:
        """Minus the mean reward, so that `best/` is the model that earns most. The loss's own value says nothing."""
        return -batch.figures["reward"], batch.figures

    def finish(self, frozen: Tree, out: Path, result: Path | None, summary: Mapping[str, Any]) -> None:
        super().finish(frozen, out, result, summary)
        self._rewards.close()


def _or(value: float | None, usual: float) -> float:
    return usual if value is None else value


def _by_answer(judgement: Judgement, rewards: Tensor, advantages: Tensor) -> list[dict[str, Any]]:
    totals = [None if math.isnan(reward) else reward for reward in rewards.flatten().tolist()]
    return [
        {
            "reward": total,
            "advantage": advantage,
            "rewards": {name: scores[number] for name, scores in judgement.scores.items()},
            **({"extra": {name: each[number] for name, each in judgement.extras.items()}} if judgement.extras else {}),
        }
        for number, (total, advantage) in enumerate(zip(totals, advantages.flatten().tolist(), strict=True))
    ]
