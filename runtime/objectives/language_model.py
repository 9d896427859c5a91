"""The `lm` objective: next-token prediction on packed rows, with the MTP heads' and routers' losses."""

from dataclasses import fields
from functools import cached_property
from typing import Any, cast

from ... import functional as F
from ... import models
from ...functional.batches.batch import IGNORE, WEIGHTINGS
from ...functional.core.dispatch import say_once
from ...functional.core.tree import Tree
from ..data import Dataset, prepare
from ..data.dataset import Share
from ..settings import OF_THE_LM_LOSS, Settings
from ..text.attachments import ENCODER_OF
from .datasets import Data
from .protocol import Loss, Objective, Replayable

LOSS_OPTIONS = tuple(option.name for option in fields(models.LossOptions))
_SAMPLE_RUN = {"seq_len": 256, "batch": 4}  # with _SAMPLE_STEPS, under a minute for `tiny` on two cores
_SAMPLE_STEPS = 100


def loss_options(settings: Settings) -> models.LossOptions:
    return models.LossOptions(**{name: getattr(settings, name) for name in LOSS_OPTIONS})


class LanguageModel(Objective, Replayable):
    unit = "row"
    lm_options = OF_THE_LM_LOSS

    def defaults(self) -> dict[str, Any]:
        if self.data is not None:
            return {}
        return _SAMPLE_RUN if self.settings.epochs else {**_SAMPLE_RUN, "steps": _SAMPLE_STEPS}

    @cached_property
    def options(self) -> models.LossOptions:
        return loss_options(self.settings)

    def read(self, data: Any) -> Dataset:
        config, settings = self.model.config, self.settings
        if config.bidirectional_prompt:
            say_once("This model was trained to read prompts both ways, but next-token prediction runs it causally.")
        return prepare(
            data,
            self.model.tokenizer,
            length=settings.seq_len,
            vocab_size=config.vocab_size,
            columns=settings.columns,
            processor=self.model.processor,
        )

    def encoders(self, data: Dataset) -> set[str]:
        return {ENCODER_OF[kind] for kind in data.media_counts}

    def for_rank(self, data: Dataset, *, rank: int, ranks: int) -> Dataset:
        return data.decoding(Share(rank, ranks))

    def datasets(self) -> tuple[Data, Data | None]:
        data, held_out = super().datasets()
        if self.settings.data_weights:
            data = cast(Dataset, data).mix(self.settings.data_weights)
        return data, held_out

    def split(self, batch: F.Batch, parts: int) -> list[F.Batch]:
        if self.settings.weighting != "token":  # which packing has already done
            (batch,) = F.normalize([batch], self.settings.weighting)
        return F.split(batch, parts)

    def padded(self, part: F.Batch) -> F.Batch:
        return F.pad_batches([part])[0]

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
