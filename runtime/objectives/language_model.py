"""The `lm` objective: next-token prediction on packed rows, with the prediction heads' and routers' losses."""

from dataclasses import fields
from functools import cached_property
from typing import Any

from ... import functional as F
from ... import models
from ...functional.batches.batch import IGNORE, WEIGHTINGS
from ...functional.core.dispatch import say_once
from ...functional.core.tree import Tree
from ..data import Dataset, prepare
from ..settings import Paths, Settings
from .protocol import Loss, Objective

LOSS_OPTIONS = tuple(option.name for option in fields(models.LossOptions))
_SAMPLE_RUN = {"seq_len": 256, "batch": 4}  # with _SAMPLE_STEPS, under a minute for `tiny` on two cores
_SAMPLE_STEPS = 100


class LanguageModel(Objective):
    @staticmethod
    def defaults(settings: Settings, config: models.Config) -> dict[str, Any]:
        if settings.data is not None:
            return {}
        return _SAMPLE_RUN if settings.epochs else {**_SAMPLE_RUN, "steps": _SAMPLE_STEPS}

    @cached_property
    def options(self) -> models.LossOptions:
        return models.LossOptions(**{name: getattr(self.settings, name) for name in LOSS_OPTIONS})

    def datasets(self) -> tuple[Dataset, Dataset | None]:
        settings, data = self.settings, self.read(self.settings.data)
        if settings.eval_split:
            return data.split(settings.eval_split, settings.seed)
        return data, None if settings.eval_data is None else self.read(settings.eval_data)

    def read(self, files: Paths | None) -> Dataset:
        length, columns, vocabulary = self.settings.seq_len, self.settings.columns, self.model.config.vocab_size
        assert length is not None
        if self.model.config.bidirectional_prompt:
            say_once("This model was trained to read prompts both ways, but next-token prediction runs it causally.")
        return prepare(files, self.model.tokenizer, length=length, vocab_size=vocabulary, columns=columns)

    def split(self, batch: F.Batch, parts: int) -> list[F.Batch]:
        if self.settings.weighting != "token":  # which packing has already done
            (batch,) = F.normalize([batch], self.settings.weighting)
        return F.split(batch, parts)

    def loss(self, params: Tree, batch: F.Batch, *, run: F.Run) -> Loss:
        return models.loss(self.model.config, params, batch, options=self.options, run=run)

    def held_out_loss(self, params: Tree, batch: F.Batch, *, run: F.Run) -> Loss:
        """The cross-entropy alone, so that it compares across runs, and the heads' losses beside it."""
        _, metrics = self.loss(params, batch, run=run)
        return metrics["ce"], {name: value for name, value in metrics.items() if name.startswith("mtp")}

    def weight(self, batch: F.Batch) -> float:
        power = 1 - WEIGHTINGS[self.settings.weighting]
        counts = (int(counted.sum()) for counted in F.unpack(batch, batch.labels != IGNORE))
        return sum(count**power for count in counts if count)

    def scored_tokens(self, batch: F.Batch) -> int:
        return len(batch.targets.index)
