"""Tokenised questions, served as packed batches. Any step's batch follows from the seed alone."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ... import functional as F
from ...functional.batches.batch import IGNORE
from ...functional.batches.media import numbered
from ...functional.batches.packing import MediaLists
from ...functional.batches.padding import pad_rows
from ...functional.core.context import send
from ...models.losses.candidates import UNUSED
from ..data.dataset import hold_out, plural, shuffled
from ..media import Processor
from .prompt import Prompt, decoded
from .questions import Question
from .statistics import target_table

_FILLER = np.zeros(1, np.int32)  # for a rank that has no question, but must take part


def pack_prompts(
    prompts: Sequence[Prompt], media: MediaLists | None, parts: int, bidirectional: bool
) -> list[tuple[slice, F.Batch]]:
    """Prompts in `parts` runs, each with its batch: one row with no padding.

    Tokens are numbered as if all prompts stood end to end, so dropout is the same under every split.
    """
    size = math.ceil(len(prompts) / parts)
    first_token = 0
    packed = []
    for part in range(parts):
        rows = slice(part * size, (part + 1) * size)
        batch = F.pack([prompt.ids for prompt in prompts[rows]] or [_FILLER], media=(media and media[rows]) or None)
        context = replace(batch.context, first_token=first_token, bidirectional=bidirectional)
        packed.append((rows, replace(batch, context=context)))
        first_token += context.length
    items = numbered([batch.media for _, batch in packed])
    return [(rows, replace(batch, media=its_items)) for (rows, batch), its_items in zip(packed, items, strict=True)]


@F.tree.record("batch", "letters", "targets", "weights")
@dataclass(frozen=True, eq=False)
class Packed:
    """A micro-batch: one question a document."""

    batch: F.Batch
    letters: Tensor  # [26]
    targets: Tensor  # [documents, 26]
    weights: Tensor  # [documents]: they sum to 1 over the step

    @property
    def media(self) -> tuple[F.Media, ...]:
        return self.batch.media

    @property
    def context(self) -> F.Context:
        return self.batch.context

    def to(self, device: torch.device | str) -> "Packed":
        return F.tree.map(lambda tensor: send(tensor, device), self)

    def padded(self) -> "Packed":
        """The same questions in a row of one of a few lengths: multiples of 128, and at most four to an octave."""
        context = self.context
        step = max(128, 1 << max(context.length.bit_length() - 3, 0))
        prompts = F.unpack(self.batch, self.batch.tokens)
        unlabelled = [torch.full_like(prompt, IGNORE) for prompt in prompts]
        media = F.unpack(self.batch, self.batch.media)
        batch = F.pack(prompts, math.ceil(context.length / step) * step, unlabelled, media=media)
        placed = replace(batch.context, first_token=context.first_token, bidirectional=context.bidirectional)
        (batch,) = F.pad_batches([replace(batch, context=placed, media=self.batch.media)])
        count = len(batch.context.documents)
        # The questions that fill up weigh nothing, and their zeros make every letter an option.
        return Packed(batch, self.letters, pad_rows(self.targets, count), pad_rows(self.weights, count))


@dataclass(frozen=True)
class QuestionSet:
    """Questions that have targets, with their prompts. It is a run's data, and also one step's share of that."""

    questions: Sequence[Question]
    prompts: Sequence[Prompt]
    letters: Sequence[int]
    bidirectional: bool
    processor: Processor = Processor()  # noqa: RUF009
    media: MediaLists | None = None  # each prompt's decoded images, in a step's share

    def __len__(self) -> int:
        return len(self.questions)

    def take(self, numbers: Sequence[int]) -> "QuestionSet":
        return replace(self, questions=[self.questions[n] for n in numbers], prompts=[self.prompts[n] for n in numbers])

    def _batch(self, numbers: Sequence[int]) -> "QuestionSet":
        taken = self.take(numbers)
        return replace(taken, media=decoded(taken.prompts, self.processor))

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(target_table(self.questions, UNUSED).tobytes())
        for prompt in self.prompts:
            digest.update(len(prompt.ids).to_bytes(4, "little") + prompt.ids.tobytes())
            digest.update("".join(repr(image.identity) for image in prompt.images).encode())
        return digest.hexdigest()

    def describe(self) -> str:
        cases = len({question.case.id for question in self.questions})
        lengths = [len(prompt.ids) for prompt in self.prompts]
        return (
            f"{plural(len(self), 'question')} in {plural(cases, 'case')}, {plural(sum(lengths), 'token')}; "
            f"the longest prompt has {max(lengths):,}"
        )

    def steps_per_epoch(self, rows: int) -> int:
        return math.ceil(len(self) / rows)

    def batch(self, step: int, *, rows: int, seed: int) -> "QuestionSet":
        """The next `rows` questions of one shuffle after another, so every step is full."""
        places = (divmod(place, len(self)) for place in range(step * rows, (step + 1) * rows))
        return self._batch([shuffled(len(self), seed, epoch)[index] for epoch, index in places])

    def in_order(self, rows: int) -> Iterator["QuestionSet"]:
        return (self._batch(range(start, min(start + rows, len(self)))) for start in range(0, len(self), rows))

    def split(self, held_out: float, seed: int) -> tuple["QuestionSet", "QuestionSet"]:
        """Training and held-out questions. The cases on one piece of evidence stay together."""
        states = list(dict.fromkeys(question.case.state_id for question in self.questions))
        held = {states[number] for number in hold_out(len(states), held_out, seed, "case")[1]}
        is_held = np.array([question.case.state_id in held for question in self.questions])
        return self.take(np.flatnonzero(~is_held).tolist()), self.take(np.flatnonzero(is_held).tolist())

    def micro_batches(self, parts: int) -> list[Packed]:
        all_targets = torch.from_numpy(target_table(self.questions, UNUSED)).float()
        batches = []
        for rows, batch in pack_prompts(self.prompts, self.media, parts, self.bidirectional):
            is_filler = not self.prompts[rows]
            targets = all_targets[:1] if is_filler else all_targets[rows]
            weights = torch.full((len(targets),), 0.0 if is_filler else 1 / len(self))
            batches.append(Packed(batch, torch.tensor(self.letters), targets, weights))
        return batches
