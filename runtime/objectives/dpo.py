"""The `dpo` objective: prefer the chosen answer of each pair to the rejected one."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ... import functional as F
from ... import models
from ...functional.batches.batch import IGNORE
from ...functional.core.tree import Tree
from ...models.losses.preference import WITH_REFERENCE
from ..system.progress import progress
from .examples import Examples, HeldOut
from .live_model import LiveModel
from .pairs import Pair, labels_of, read_pairs
from .post_training import Answered, Part, PostTraining, Step, data_ranks, from_all_ranks, own_share
from .protocol import Loss


class DPO(PostTraining):
    unit = "pair"
    post_training_options = ("beta", "preference_loss", "sft_weight", "simpo_margin")

    def defaults(self) -> dict[str, Any]:
        kind = self.settings.preference_loss or "dpo"
        if self.settings.beta == 0:
            raise F.InputError("--beta 0 would learn nothing from preferences. Give a number above 0, such as 0.1.")
        values = {"preference_loss": kind, "beta": 0.1, "sft_weight": float(kind == "orpo")}
        if kind == "simpo":
            values |= {"beta": 2.0, "simpo_margin": 0.5}
        else:
            self.refuse("simpo_margin", f"with --preference-loss {kind}")
        return super().defaults() | self.cautious_rate() | values

    def read(self, data: Any) -> Examples:
        return read_pairs(data, self.model, self.settings.seq_len)

    def begin(self, model: LiveModel, data: Examples, held_out: Examples | None) -> None:
        """Without a base to go back to, score every pair that the run will meet now, and keep no second model."""
        self._scores: dict[Pair, list[Tensor]] = {}
        settings = self.settings
        if settings.preference_loss not in WITH_REFERENCE or self.starts_as_its_base:
            return
        rows = settings.batch * data_ranks(model)
        steps = range(min(settings.steps, data.steps_per_epoch(rows * settings.accumulate)))
        batches = [data.batch(step, rows=rows * settings.accumulate, seed=settings.seed) for step in steps]
        batches += held_out.in_order(rows) if held_out else ()
        with progress("Scoring the reference", len(batches), "batches") as advance:
            for pairs in batches:
                parts = own_share(self._with_reference(pairs, model.shards, model), model)
                own = [side for part in parts for side in F.unpack(part.batch, part.batch.per_token["reference"])]
                sides = from_all_ranks([side.clone() for side in own], model)
                for number, pair in enumerate(pairs):
                    self._scores.setdefault(pair, sides[2 * number : 2 * number + 2])
                advance(1)

    def prepare(self, batch: Sequence[Pair], model: LiveModel) -> Step:
        if self.settings.preference_loss in WITH_REFERENCE and not self._scores:
            return Step(self._with_reference(batch, self.reference(model), model), len(batch))
        return Step(self._parts(batch, model, self._scores), len(batch))

    def _with_reference(self, pairs: Sequence[Pair], shards: Tree, model: LiveModel) -> list[Part]:
        return self.scored(self._parts(pairs, model), "reference", shards, model, held_out=isinstance(pairs, HeldOut))

    def _parts(
        self, pairs: Sequence[Pair], model: LiveModel, scores: dict[Pair, list[Tensor]] | None = None
    ) -> list[Part]:
        sides = [[self._side(pair, side, scores) for side in (0, 1)] for pair in pairs]
        documents = [[side for both in part for side in both] for part in self.by_part(sides, model)]
        parts = self.packed(documents, model)
        chosen_tokens = sum(
            int(labelled.sum()) for part in parts for labelled in F.unpack(part.batch, part.batch.labels != IGNORE)[::2]
        )
        return [Part(part.batch, {}, (len(pairs), chosen_tokens)) for part in parts]

    def _side(self, pair: Pair, side: int, scores: dict[Pair, list[Tensor]] | None) -> Answered:
        document = pair.sides[side]
        labels = labels_of(document)
        per_token: dict[str, Any] = {"reference": scores[pair][side]} if scores else {}
        if self.settings.preference_loss == "orpo":  # whose cross-entropy takes in the prompt, as TRL's does
            per_token["is_answer"], labels = labels != IGNORE, labels if side else document.tokens
        return Answered(document.tokens, labels, document.media, pair.where, per_token, {})

    def loss(self, params: Tree, batch: Part, *, run: F.Run) -> Loss:
        settings: Any = self.settings
        side_data, (pairs, chosen_tokens) = batch.batch.per_token, batch.totals
        needs_reference = settings.preference_loss in WITH_REFERENCE
        return models.preference_loss(
            self.model.config,
            params,
            batch.batch,
            batch.side_data("reference") if needs_reference else None,
            kind=settings.preference_loss,
            beta=settings.beta,
            margin=settings.simpo_margin or 0.0,
            sft_weight=settings.sft_weight,
            is_answer=side_data.get("is_answer"),
            pairs=pairs,
            chosen_tokens=chosen_tokens,
            run=run,
        )
