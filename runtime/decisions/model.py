"""A model as decisions see it: its prompts, its read-out, what it was trained on, and its letter scores."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ... import functional as F
from ...functional.core.tree import Tree
from ...models.losses.candidates import candidate_logits
from ..checkpoint import Source
from ..checkpoint.peft_reading import fetch_adapter
from ..objectives.protocol import Loss
from ..settings import Settings
from ..system.files import read_json
from ..text import Tokenizer
from ..training.worker import Worker
from . import overlap, prompt
from .batches import MediaLists, pack_prompts
from .prompt import Prompt
from .questions import Question
from .readout import FILE as READOUT_FILE
from .readout import Readout

logger = logging.getLogger("deltafold")

_QUESTIONS_A_PASS = 8


@dataclass(frozen=True)
class DecisionModel:
    """All that can be known, and refused, before any weights are loaded."""

    settings: Settings
    source: Source
    tokenizer: Tokenizer
    adapter: Path | None
    readout_path: Path | None

    @classmethod
    def of(cls, settings: Settings, source: Source, calibration: Path | None = None) -> "DecisionModel":
        """The read-out comes from `calibration`, else from the adapter's folder, else from the model's."""
        if source.tokenizer is None:
            raise F.InputError(f"--model {settings.model} has no tokenizer.json, and decisions need one.")
        adapter = fetch_adapter(settings.adapter) if settings.adapter else source.adapter_folder
        path = calibration or _first_file(READOUT_FILE, adapter, source.folder)
        path = path / READOUT_FILE if path and path.is_dir() else path
        return cls(settings, source, source.tokenizer, adapter, path)

    @cached_property
    def readout(self) -> Readout:
        return Readout.of(self.tokenizer, self.source.config.bidirectional_prompt, self.readout_path)

    @property
    def has_stale_temperatures(self) -> bool:
        """Whether there has been training since they were fitted."""
        if not self.readout.temperatures:
            return False
        runs = self.training_cases.runs
        settings = self.readout.settings
        if "deltafold" in settings:
            return type(fitted_after := settings["deltafold"].get("runs")) is int and fitted_after < runs
        published = _first_file(READOUT_FILE, self.source.folder)  # other trainers copy it into their adapters
        return runs > 0 and published is not None and read_json(published) == settings

    @cached_property
    def training_cases(self) -> overlap.TrainingCases:
        """What the model and its adapter were trained on here. An adapter from elsewhere is a run on unknown cases."""

        def listed(folder: Path | None) -> overlap.TrainingCases:
            path = _first_file(overlap.FILE, folder)
            return overlap.TrainingCases.read(path) if path else overlap.TrainingCases.of([])

        base = listed(self.source.folder)
        return listed(self.adapter) | replace(base, runs=base.runs + (self.adapter is not None))

    def prompts(self, questions: Sequence[Question]) -> list[Prompt]:
        config = self.source.config
        letters = self.readout.letters
        prompts = prompt.encode(
            self.tokenizer, questions, self.settings.seq_len or prompt.MAX_TOKENS, self.source.processor
        )
        if (largest := max(*letters, *(each.ids.max() for each in prompts))) >= config.vocab_size:
            raise F.InputError(
                f"the tokenizer of {self.settings.model} gives the id {largest}, but the model has only "
                f"{config.vocab_size} tokens. Use the tokenizer that came with it."
            )
        if (longest := max(len(each.ids) for each in prompts)) > config.max_positions:
            logger.warning("A prompt of %d tokens is beyond the model's %d positions.", longest, config.max_positions)
        return prompts

    def logits(
        self,
        params: Tree,
        questions: Sequence[Question],
        prompts: Sequence[Prompt],
        worker: Worker,
        advance: Callable[[int], None],
    ) -> np.ndarray:
        """The 26 letters' scores for each question, [n, 26], on every rank. `advance` hears how many more are done."""
        size = (self.settings.batch or _QUESTIONS_A_PASS) * worker.data_ranks
        # Longest first: ranks get even work, and memory runs out at once or not at all.
        order = np.argsort([len(each.ids) for each in prompts], kind="stable")[::-1]
        # One table for all passes. A small tensor kept from each would pin the freed memory around it.
        scores = torch.empty(len(order), len(self.readout.letters), device=worker.device)
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            chosen = [prompts[row] for row in rows]
            media = prompt.decoded(chosen, self.source.processor)
            scores[start : start + size] = self.one_pass(params, chosen, media, worker)
            advance(len(rows))
        logits = scores.cpu().double().numpy()[np.argsort(order)]
        is_finite = np.isfinite(logits).all(1)
        if not is_finite.all():
            where = questions[is_finite.argmin()].where
            raise F.InputError(f"{where}: the model's scores are not finite. Try --dtype float32, or check the weights")
        return logits

    def one_pass(self, params: Tree, prompts: Sequence[Prompt], media: MediaLists | None, worker: Worker) -> Tensor:
        processor = self.source.processor
        config = self.source.with_encoders(params.keys() & processor.encoders.keys()).config
        ((this_rank, batch),) = worker.share(
            pack_prompts(prompts, media, worker.data_ranks, config.bidirectional_prompt)
        )
        letters = torch.tensor(self.readout.letters, device=worker.device)

        def scores_of_this_rank(params: Tree, batch: F.Batch, *, run: F.Run) -> Loss:
            """Zero in the other ranks' rows, so that the sum over ranks is the whole."""
            rows = torch.zeros(len(prompts), len(letters), device=worker.device)
            rows[this_rank] = candidate_logits(config, params, batch, letters, run=run)[: len(prompts[this_rank])]
            return rows, {}

        return worker.value(scores_of_this_rank, params, [batch.to(worker.device)], F.Run(self.settings.backend))[0]


def _first_file(name: str, *folders: Path | None) -> Path | None:
    return next((folder / name for folder in folders if folder and (folder / name).exists()), None)
