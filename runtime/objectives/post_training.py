"""What `dpo`, `grpo` and `distill` share: micro-batches of whole examples, and scores without gradients."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ... import functional as F
from ... import models, parallel
from ...functional.core.context import send
from ...functional.core.tree import Tree, record
from ...models.layers.moe import unrouted
from ...parallel.transforms import rank_share
from ..media import Item
from ..settings import flag
from .examples import Examples
from .live_model import LiveModel
from .protocol import Objective, read_or_refuse

T = TypeVar("T")


class Answered(NamedTuple):
    """A prompt and an answer, as one document."""

    tokens: np.ndarray
    labels: np.ndarray
    items: Sequence[Item]
    where: str
    per_token: Mapping[str, Any]
    per_document: Mapping[str, float]


@record("batch", "figures")
@dataclass(frozen=True, eq=False)
class Part:
    """A micro-batch: one row without padding, of whole pairs or groups."""

    batch: F.Batch
    figures: dict[str, Tensor]  # metrics that the host knows. The step's first part has them, and the others zeros
    totals: tuple[int, ...]  # the step's denominators

    @property
    def context(self) -> F.Context:
        return self.batch.context

    def to(self, device: torch.device | str) -> "Part":
        return F.tree.map(lambda tensor: send(tensor, device), self)

    def side_data(self, name: str) -> Tensor:
        """`batch.per_token[name]`. A part that has no documents has none, and needs only zeros."""
        return self.batch.per_token[name] if self.context.documents else torch.zeros_like(self.batch.weights)

    def with_side_data(self, **per_token: Tensor) -> "Part":
        return dataclasses.replace(
            self, batch=dataclasses.replace(self.batch, per_token=self.batch.per_token | per_token)
        )


class Step(NamedTuple):
    """A prepared batch."""

    parts: list[Part]  # of all ranks
    weight: float


def data_ranks(model: LiveModel) -> int:
    return 1 if model.plan is None else model.plan.mesh.data.size


def own_share(values: Sequence[Any], model: LiveModel) -> Sequence[Any]:
    """Of one value for each micro-batch of a step, this rank's."""
    return values if model.plan is None else rank_share(values, model.plan.mesh.data.size, model.plan.mesh.data.index)


def from_all_ranks(own: list[Any], model: LiveModel) -> list[Any]:
    """The data ranks' lists, joined in order. Of the ranks that share a batch, the first speaks for all."""
    if model.plan is None:
        return own
    mesh = model.plan.mesh
    return [value for values in mesh.from_all([] if mesh.batch.index else own) for value in values]


def on_first_rank(action: Callable[[], T], model: LiveModel) -> T:
    """Every rank gets the result of `action`, or its error."""
    return action() if model.plan is None else model.plan.mesh.on_first(action)


def evenly(values: Sequence[Any], count: int) -> list[Sequence[Any]]:
    """`count` runs of nearly equal length. The last ones may be empty."""
    return [[values[index] for index in run] for run in np.array_split(np.arange(len(values)), count)]


class PostTraining(Objective):
    def defaults(self) -> dict[str, Any]:
        settings = self.settings
        if self.data is None:
            raise F.InputError(f"this objective needs {self.unit}s. Give --data, or in Python `data`.")
        return {"batch": 1, "accumulate": 8} if settings.batch is None and settings.accumulate is None else {}

    def cautious_rate(self) -> dict[str, float]:
        """Rewards and preferences ruin a trained model at the rates that suit text."""
        if self.model.folder is None:
            return {}
        return {"lr": 1e-5 if self.settings.lora_rank or self.settings.adapter else 1e-6}

    def refuse(self, name: str, because: str) -> None:
        if self.settings.given(name):
            raise F.InputError(f"{flag(name)} has no effect {because}. Leave it out.")

    def encoders(self, data: Examples) -> set[str]:
        return data.encoders

    def for_rank(self, data: Examples, *, rank: int, ranks: int) -> Examples:
        return dataclasses.replace(data, micro_steps=self.settings.accumulate)

    def split(self, batch: Step, parts: int) -> list[Part]:
        """`prepare` has made them, since it scores them. Held-out batches have as many as a step."""
        return batch.parts

    def weight(self, batch: Step) -> float:
        return batch.weight

    def scored_tokens(self, batch: Step) -> int:
        return sum(len(part.batch.targets.index) for part in batch.parts)

    def audit(self, shapes: Mapping[str, tuple[int, ...]], frozen: Tree) -> None:
        self._trained = set(shapes)

    @property
    def starts_as_its_base(self) -> bool:
        """A new adapter changes nothing, so the model without it is the model at the start."""
        return bool(self.settings.lora_rank)

    def reference(self, model: LiveModel) -> Tree:
        """This rank's part of the model as it is at the start. Only what will change is copied."""
        if self.starts_as_its_base:
            return models.lora.split(model.shards)[1]
        return F.tree.map_with_path(lambda path, leaf: leaf.clone() if path in self._trained else leaf, model.shards)

    def by_part(self, values: Sequence[Any], model: LiveModel) -> list[Sequence[Any]]:
        """`values`, one for each example of a step, divided among the micro-batches of all ranks."""
        return evenly(values, data_ranks(model) * self.settings.accumulate)

    def packed(
        self,
        documents: Sequence[Sequence[Answered]],
        model: LiveModel,
        totals: tuple[int, ...] = (),
        figures: Mapping[str, float] | None = None,
    ) -> list[Part]:
        """A part for each list of `documents`. Their labels are weighted by token over all of them.

        `totals` and `figures` are the whole step's, as `Part` describes them.
        """
        own = own_share(range(len(documents)), model)
        batches = read_or_refuse(
            lambda: F.normalize([self._batch(part, number in own) for number, part in enumerate(documents)]),
            None if model.plan is None else model.plan.mesh,
        )
        known = {name: torch.tensor(float(value)) for name, value in (figures or {}).items()}
        zeros = {name: torch.zeros(()) for name in known}
        return [Part(batch, zeros if number else known, totals) for number, batch in enumerate(batches)]

    def _batch(self, documents: Sequence[Answered], is_own: bool) -> F.Batch:
        if not documents:
            return F.pack_rows([[]], 2)
        distinct = {id(document.items): (document.items, document.where, is_own) for document in documents}
        decoded = self.model.processor.decode_each(list(distinct.values()))  # once for all the answers to a prompt
        media = dict(zip(distinct, decoded or (), strict=False))
        return F.pack(
            [document.tokens for document in documents],
            labels=[document.labels for document in documents],
            per_token={name: [each.per_token[name] for each in documents] for name in documents[0].per_token},
            per_document={name: [each.per_document[name] for each in documents] for name in documents[0].per_document},
            media=[media[id(document.items)] for document in documents] if media else None,
        )

    def scored(
        self,
        parts: list[Part],
        name: str,
        shards: Tree,
        model: LiveModel,
        temperature: float = 1.0,
        replay: bool = False,
        held_out: bool = False,
    ) -> list[Part]:
        """`parts`, of which this rank's now have the log-probabilities that `shards` give as `per_token[name]`.

        They use the same matmuls as the log-probabilities that they will be compared with: those of `--matmul` in a
        training step, and never FP8 for `held_out` data. With `replay`, tokens go to the sampler's experts.
        """
        run = F.Run(self.settings.backend, matmul=None if held_out else self.settings.matmul)
        score: Callable[..., Tensor] = partial(models.token_logprobs, self.model.config, temperature=temperature)
        score = score if model.plan is None else parallel.apply(score, model.plan)
        parts = list(parts)
        for number in own_share(range(len(parts)), model):
            part = parts[number].to(shards["norm"].device)
            batch = part.batch if replay else unrouted(part.batch)
            with torch.no_grad():
                logprobs = score(shards, batch, run=run)
            parts[number] = parts[number].with_side_data(**{name: logprobs.cpu()})
        return parts
