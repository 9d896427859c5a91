"""The `distill` objective: the model answers prompts, and learns a teacher's distribution at each of its own tokens."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ... import functional as F
from ... import models
from ...functional.core.tree import Tree
from ..checkpoint import Source, describe, load
from ..checkpoint.source import fingerprint
from ..checkpoint.trained import folder_fingerprint
from .examples import Examples
from .live_model import LiveModel
from .on_policy import SAMPLING_OPTIONS, OnPolicy
from .post_training import Part, Step
from .prompts import Task
from .protocol import Loss


class Distill(OnPolicy):
    post_training_options = (*SAMPLING_OPTIONS, "teacher", "teacher_adapter", "divergence")

    def defaults(self) -> dict[str, Any]:
        if self.settings.teacher is None:
            raise F.InputError("--objective distill needs --teacher, a model with the same vocabulary.")
        return super().defaults() | {"group": 1, "divergence": "reverse"}

    @cached_property
    def _source(self) -> Source:
        said = f"--teacher {self.settings.teacher}"
        try:
            teacher = describe(str(self.settings.teacher), adapter=self.settings.teacher_adapter)
        except F.InputError as error:
            raise F.InputError(f"{said}: {error}") from None
        theirs, ours = teacher.config.vocab_size, self.model.config.vocab_size
        if theirs != ours:
            raise F.InputError(f"{said} has another vocabulary: {theirs:,} tokens, where the model has {ours:,}.")
        tokenizer, other = self.model.tokenizer, teacher.tokenizer
        if tokenizer and other and not tokenizer.has_vocabulary_of(other):
            raise F.InputError(f"{said} has another vocabulary: its tokenizer gives the same ids to other tokens.")
        return teacher

    def fingerprints(self) -> dict[str, Any]:
        adapter = self._source.adapter_folder
        return {"teacher": fingerprint(self._source), "teacher_adapter": adapter and folder_fingerprint(adapter)}

    def read(self, data: Any) -> Examples:
        tasks = super().read(data)
        if lacking := sorted(tasks.encoders - self._source.processor.encoders.keys()):
            raise F.InputError(
                f"--teacher {self.settings.teacher} has no {lacking[0]} encoder, which the prompts need."
            )
        return tasks

    def begin(self, model: LiveModel, data: Any, held_out: Any) -> None:
        needed = {name for examples in (data, held_out) if examples is not None for name in examples.encoders}
        settings, device = self.settings, model.shards["norm"].device
        teacher = load(
            str(settings.teacher), settings.dtype, device, settings.teacher_adapter, seed=settings.seed, encoders=needed
        )
        self._teacher = teacher.config, {key: value for key, value in teacher.params.items() if key != "mtp"}

    def prepare(self, batch: Sequence[Task], model: LiveModel) -> Step:
        groups = self.sampler.sample(batch, model)
        self.keep_samples(batch, groups, model)
        documents = [
            [self.document(task, answer, {}) for answer in group] for task, group in zip(batch, groups, strict=True)
        ]
        return Step(self.parts(batch, groups, documents, model, {}), len(batch))

    def loss(self, params: Tree, batch: Part, *, run: F.Run) -> Loss:
        settings: Any = self.settings
        options = {"kind": settings.divergence, "temperature": settings.temperature, "run": run}
        return models.distillation_loss(
            self.model.config, params, batch.batch, *self._teacher, **options
        ), batch.figures
