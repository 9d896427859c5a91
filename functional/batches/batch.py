"""A packed batch, and the weights that make the losses of a step's micro-batches simply add."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..core import tree
from ..core.autodiff import is_wrapped
from ..core.context import Context, send
from ..core.errors import InputError

IGNORE = -100
MAX_LOOKAHEAD = 32
WEIGHTINGS = {"token": 0.0, "sample": 1.0, "sqrt": 0.5}  # a document of n targets weighs each by n ** -power


@tree.record("labels", "weights", "index", "step_tokens", "ahead_mass", "span_mass")
@dataclass(frozen=True, eq=False)
class Targets:
    """What a batch supervises, with the denominators of its whole step."""

    labels: Tensor  # [B, T] int64
    weights: Tensor  # [B, T] float32; they sum to 1 over the step
    index: Tensor  # [n] int64: flat indices of the labels that count
    step_tokens: Tensor  # scalar: the real tokens of the step
    ahead_mass: Tensor  # [MAX_LOOKAHEAD + 1]: the step's weight that a prediction k tokens further ahead can reach
    span_mass: Tensor  # [MAX_LOOKAHEAD + 1]: the same for labels that end a run of k such labels


@tree.record("tokens", "targets", "context")
@dataclass(frozen=True, eq=False)
class Batch:
    """Packed token ids [B, T] with their labels, weights and context. Make one with `F.pack`."""

    tokens: Tensor
    targets: Targets
    context: Context

    def __post_init__(self) -> None:
        self.context.check(self.tokens)
        self.context.check(self.targets.labels)

    @property
    def labels(self) -> Tensor:
        """[B, T], lined up with the tokens: `labels[b, t]` is predicted from the tokens before `t`; -100 is ignored."""
        return self.targets.labels

    @property
    def weights(self) -> Tensor:
        """[B, T]: each label's share of the step's loss."""
        return self.targets.weights

    def to(self, device: torch.device | str) -> "Batch":
        return tree.map(lambda tensor: send(tensor, device), self)

    def with_labels(self, labels: Tensor) -> "Batch":
        """The same tokens with other labels [B, T], weighted by token as a step of their own. Works under `vmap`."""
        self.context.check(labels)
        if labels.is_floating_point():
            raise InputError(f"labels must be integer token ids, not {labels.dtype}")
        real = torch.zeros(labels.numel(), dtype=torch.bool, device=labels.device).index_fill(
            0, self.context.real, True
        )
        predictable = real.view(labels.shape) & (self.context.positions > 0)
        labels = torch.where(predictable, labels.long(), IGNORE)
        if is_wrapped(labels):  # its values are out of reach, so every row that could count is read
            index = self.context.real
        else:
            if (labels[labels != IGNORE] < 0).any():
                raise InputError(f"labels must be token ids, or {IGNORE} to be ignored")
            index = (labels != IGNORE).flatten().nonzero()[:, 0]
        (targets,) = _weigh([(labels, index, self.context)], "token")
        return Batch(self.tokens, targets, dataclasses.replace(self.context, first_token=0))


def unlabelled(tokens: Tensor, context: Context) -> Batch:
    """A batch that supervises nothing yet."""
    nothing, masses = torch.full_like(tokens, IGNORE), torch.zeros(MAX_LOOKAHEAD + 1)
    return Batch(
        tokens, Targets(nothing, torch.zeros(tokens.shape), nothing[0, :0], masses[0], masses, masses), context
    )


def normalize(batches: Sequence[Batch], by: str = "token") -> list[Batch]:
    """Weight the micro-batches of one optimizer step together, so that their losses and gradients add up to its mean.

    `by="token"` gives every label the same weight, `"sample"` every document, and `"sqrt"` weighs a document by the
    square root of its number of labels.
    """
    if by not in WEIGHTINGS:
        raise InputError(f"cannot weight by {by!r}. Choose one of: {', '.join(WEIGHTINGS)}.")
    if not batches:
        raise InputError("normalize needs at least one batch")
    targets = _weigh([(batch.labels, batch.targets.index, batch.context) for batch in batches], by)
    starts = np.cumsum([0, *(batch.tokens.numel() for batch in batches)]).tolist()
    return [
        Batch(batch.tokens, weighted, dataclasses.replace(batch.context, first_token=start))
        for batch, weighted, start in zip(batches, targets, starts, strict=False)
    ]


def _weigh(parts: Sequence[tuple[Tensor, Tensor, Context]], by: str) -> list[Targets]:
    weights = [_raw_weights(labels, context, WEIGHTINGS[by]) for labels, _, context in parts]
    masses = torch.stack([_masses(weight, context) for weight, (*_, context) in zip(weights, parts, strict=True)]).sum(
        0
    )
    total = masses[0, 0].clamp(min=1e-30)
    ahead, span = masses / total
    tokens = torch.full((), sum(len(context.real) for *_, context in parts), dtype=torch.float32, device=total.device)
    return [
        Targets(labels, weight / total, index, tokens, ahead, span)
        for weight, (labels, index, _) in zip(weights, parts, strict=True)
    ]


def _raw_weights(labels: Tensor, context: Context, power: float) -> Tensor:
    counted = (labels != IGNORE).float()
    if not power:
        return counted
    segment = (context.positions == 0).flatten().cumsum(0) - 1
    counts = counted.new_zeros(len(context.boundaries)).index_add(0, segment, counted.flatten())
    return counted / counts[segment].view_as(counted).clamp(min=1) ** power


def _masses(weights: Tensor, context: Context) -> Tensor:
    """[2, MAX_LOOKAHEAD + 1]: the weight at positions beyond k, and the weight that ends runs of k such labels."""
    depths = torch.arange(MAX_LOOKAHEAD + 1, device=weights.device)[:, None]
    reach = torch.stack([context.positions.flatten() - 1, run_lengths(weights, context).flatten()])
    return (weights.flatten() * (reach[:, None] >= depths)).sum(-1)


def run_lengths(weights: Tensor, context: Context) -> Tensor:
    """[B, T]: how many labels in a row, up to each token, are supervised and lie beyond a document's second token."""
    column = torch.arange(context.length, device=weights.device)
    breaks = torch.where((weights > 0) & (context.positions > 1), 0, column)
    return column - breaks.cummax(1).values


def split(batch: Batch, parts: int) -> list[Batch]:
    """Cut a batch by rows into equal micro-batches. They keep its weights, so their losses add up to its loss."""
    context = batch.context
    if parts < 1 or context.rows % parts:
        raise InputError(f"cannot split {context.rows} rows into {parts} equal micro-batches")
    return [part(batch, number, parts) for number in range(parts)]


def part(batch: Batch, number: int, parts: int) -> Batch:
    """`split(batch, parts)[number]`, without building the others."""
    if parts == 1:
        return batch
    context = batch.context
    device, rows = batch.tokens.device, context.rows // parts
    size, bounds, host = rows * context.length, np.asarray(context.boundaries), batch.to("cpu")
    start, own = number * size, slice(number * rows, (number + 1) * rows)
    first, last = np.searchsorted(bounds, [start, start + size])
    documents = [segment - first for segment in context.documents if first <= segment < last]
    piece = dataclasses.replace(
        Context.build(rows, context.length, (bounds[first : last + 1] - start).tolist(), documents),
        first_token=context.first_token + start,
        bidirectional=context.bidirectional,
    )
    index = host.targets.index
    index = index[(index >= start) & (index < start + size)] - start
    targets = dataclasses.replace(host.targets, labels=host.labels[own], weights=host.weights[own], index=index)
    return Batch(host.tokens[own], targets, piece).to(device)
