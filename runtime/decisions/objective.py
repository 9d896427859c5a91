"""The `decision` objective: a LoRA adapter learns each question's distribution over its options."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from ... import functional as F
from ...functional.core.tree import Tree
from ...models.losses.candidates import candidate_loss
from ..objectives.datasets import Data
from ..objectives.protocol import Loss, Objective, Replayable
from ..system.files import json_text, write_files
from . import overlap
from .audit import audit_trainable, checksums, require_unchanged
from .batches import Packed, QuestionSet
from .model import DecisionModel
from .prompt import MAX_TOKENS
from .questions import encoders_for, read_questions, supervised

logger = logging.getLogger("deltafold")

VERSION = 1  # of validation.json

_RECIPE = {
    "seq_len": MAX_TOKENS, "batch": 2, "accumulate": 4, "lr": 1e-4, "warmup": 0, "schedule": "constant",
    "save_every": 50, "mtp_depth": 0,
}  # fmt: skip
_RECIPE_STEPS = 120
_RECIPE_ADAPTER = {"lora_rank": 16, "lora_dropout": 0.05, "lora_targets": "attention"}


class Decision(Objective, Replayable):
    unit = "question"

    def defaults(self) -> dict[str, Any]:
        settings = self.settings
        if self.data is None:
            raise F.InputError("--objective decision needs --data. `deltafold records` makes it from a table.")
        if settings.lora_rank == 0 and not settings.adapter:
            raise F.InputError("--lora-rank 0: decisions train an adapter, never the whole model. Leave it out.")
        steps = {} if settings.epochs else {"steps": _RECIPE_STEPS}
        return _RECIPE | steps | ({} if settings.adapter else _RECIPE_ADAPTER)

    @cached_property
    def _decider(self) -> DecisionModel:
        return DecisionModel.of(self.settings, self.model)

    def datasets(self) -> tuple[Data, Data | None]:
        data, held_out = cast(tuple[QuestionSet, QuestionSet | None], super().datasets())
        if held_out is not None:
            self._trained_on(data).check(held_out.questions)
        return data, held_out

    def read(self, data: Any) -> QuestionSet:
        questions = supervised(read_questions(data))
        prompts, letters = self._decider.prompts(questions), self._decider.readout.letters
        return QuestionSet(questions, prompts, letters, self.model.config.bidirectional_prompt, self.model.processor)

    def encoders(self, data: QuestionSet) -> list[str]:
        return encoders_for(data.questions)

    def _trained_on(self, data: QuestionSet) -> overlap.TrainingCases:
        earlier = self._decider.training_cases
        return replace(earlier, runs=earlier.runs + 1) | overlap.TrainingCases.of(data.questions)

    def split(self, batch: QuestionSet, parts: int) -> list[Packed]:
        return batch.micro_batches(parts)

    def padded(self, part: Packed) -> Packed:
        return part.padded()

    def loss(self, params: Tree, batch: Packed, *, run: F.Run) -> Loss:
        return candidate_loss(
            self.model.config, params, batch.batch, batch.letters, batch.targets, batch.weights, run=run
        )

    def weight(self, batch: QuestionSet) -> float:
        return len(batch)

    def audit(self, shapes: Mapping[str, tuple[int, ...]], frozen: Tree) -> None:
        self._trainable, self._checksums = audit_trainable(shapes), checksums(frozen)

    def annotate(self, data: QuestionSet, folder: Path) -> None:
        write_files(folder, {overlap.FILE: self._trained_on(data).to_json()})

    def finish(self, frozen: Tree, out: Path, result: Path | None, summary: Mapping[str, Any]) -> None:
        require_unchanged(self._checksums, frozen)
        logger.info("audit: only the adapter trained; %d frozen tensors are unchanged", len(self._checksums))
        if result is None:
            return
        validation = {
            "version": VERSION,
            "before_loss": summary.get("initial_eval_loss"),
            "after_loss": summary.get("eval_loss"),
            "steps": self.settings.steps,
            "checkpoint": str(result),
            "training_args": asdict(self.settings),
            "trainable": self._trainable,
            "frozen_tensors_unchanged": len(self._checksums),
            "scope": "Mean soft cross-entropy on the held-out targets. For accuracy, use `deltafold compare`.",
        }
        write_files(out, {"validation.json": json_text(validation)})
