"""A packed batch, and the weights that make the losses of a step's micro-batches simply add."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..core import tree
from ..core.compat import is_wrapped
from ..core.context import Context, require_unpadded, send
from ..core.errors import InputError
from .media import Media, numbered, places_of, within

IGNORE = -100
MAX_LOOKAHEAD = 32
ID, GROUP = "id", "group"  # the keys of `Batch.per_document` that the library reads
WEIGHTINGS = {"token": 0.0, "sample": 1.0, "sqrt": 0.5}  # a document of n targets weighs each by n ** -power


@tree.record("labels", "weights", "index", "step_tokens", "ahead_mass", "span_mass")
@dataclass(frozen=True, eq=False)
class Targets:
    """What a batch supervises, with the denominators of its whole step."""

    labels: Tensor  # [B, T] int64
    weights: Tensor  # [B, T] float32; they sum to 1 over the step
    index: Tensor  # [n] int64: flat indices of the labels that count
    step_tokens: Tensor  # scalar: the real tokens of the step
    # Denominators for a loss that can reach only some labels, as one that predicts k tokens further ahead does.
    ahead_mass: Tensor  # [MAX_LOOKAHEAD + 1]: the step's weight on labels at an offset above k in their document
    span_mass: Tensor  # [MAX_LOOKAHEAD + 1]: the step's weight on labels whose `run_lengths` are at least k


@tree.record("tokens", "targets", "context", "per_token", "per_document", "media")
@dataclass(frozen=True, eq=False)
class Batch:
    """Packed token ids [B, T] with their labels, weights and context. Make one with `F.pack`.

    `per_token` and `per_document` hold side data by name, such as reference scores or rewards. It follows its tokens
    and documents through every function that takes a batch, as do the `media` that some tokens stand for.
    """

    tokens: Tensor
    targets: Targets
    context: Context
    per_token: dict[str, Tensor] = field(default_factory=dict, kw_only=True)  # each [B, T, ...]
    per_document: dict[str, Tensor] = field(default_factory=dict, kw_only=True)  # each [documents, ...], as `unpack`
    media: tuple[Media, ...] = field(default=(), kw_only=True)  # in the order of their tokens

    def __post_init__(self) -> None:
        self.context.check(self.tokens)
        self.context.check(self.targets.labels)
        if not all(isinstance(item, Media) and item.places is not None for item in self.media):
            raise InputError("a batch's media need their places among its tokens. Give them to F.pack.")
        documents = (len(self.context.documents),)
        for kind, leading in ("per_token", tuple(self.tokens.shape)), ("per_document", documents):
            for name, values in getattr(self, kind).items():
                if not isinstance(values, Tensor) or values.shape[: len(leading)] != leading:
                    given = tuple(values.shape) if isinstance(values, Tensor) else f"a {type(values).__name__}"
                    raise InputError(
                        f"{kind}[{name!r}] must be a tensor whose shape starts with {leading}, not {given}"
                    )
                if values.device != self.tokens.device:
                    raise InputError(f"{kind}[{name!r}] is on {values.device}, but the batch on {self.tokens.device}")

    @property
    def document_ids(self) -> Tensor:
        """[documents]: each one's place in the list that was packed, however the batch has been split since."""
        if ID in self.per_document:
            return self.per_document[ID]
        return torch.arange(len(self.context.documents), device=self.tokens.device)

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
        real = torch.zeros(labels.numel(), dtype=torch.bool, device=labels.device)
        real = real.index_fill(0, self.context.real, True)
        if self.media:  # a placeholder is never a target
            real = real.index_fill(0, places_of(self.media), False)
        predictable = real.view(labels.shape) & (self.context.positions > 0)
        labels = torch.where(predictable, labels.long(), IGNORE)
        if is_wrapped(labels):  # its values are out of reach, so every row that could count is read
            index = self.context.real
        else:
            if (labels[labels != IGNORE] < 0).any():
                raise InputError(f"labels must be token ids, or {IGNORE} to be ignored")
            index = (labels != IGNORE).flatten().nonzero()[:, 0]
        (targets,) = _weigh([(labels, index, self.context)], "token")
        return dataclasses.replace(self, targets=targets, context=dataclasses.replace(self.context, first_token=0))


def unlabelled(tokens: Tensor, context: Context) -> Batch:
    """A batch that supervises nothing yet."""
    labels = torch.full_like(tokens, IGNORE)
    masses = torch.zeros(MAX_LOOKAHEAD + 1)
    return Batch(tokens, Targets(labels, torch.zeros(tokens.shape), labels[0, :0], masses[0], masses, masses), context)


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
    media = numbered([batch.media for batch in batches])
    return [
        dataclasses.replace(
            batch, targets=weighted, context=dataclasses.replace(batch.context, first_token=start), media=items
        )
        for batch, weighted, start, items in zip(batches, targets, starts, media, strict=False)
    ]


def _weigh(parts: Sequence[tuple[Tensor, Tensor, Context]], by: str) -> list[Targets]:
    for *_, context in parts:
        require_unpadded(context, "weighting labels")
    weights = [_raw_weights(labels, context, WEIGHTINGS[by]) for labels, _, context in parts]
    masses = torch.stack([_masses(weight, context) for weight, (*_, context) in zip(weights, parts, strict=True)])
    masses = masses.sum(0)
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
    # A histogram in fixed point, so that its sums are exact whatever order a device adds in. No weight exceeds 1.
    unit = 2.0 ** (62 - weights.numel().bit_length())
    fixed = (weights.flatten() * unit).long()
    masses = []
    for reach in context.positions - 1, run_lengths(weights, context):
        bins = MAX_LOOKAHEAD - reach.flatten().clamp(max=MAX_LOOKAHEAD).long()  # the furthest first
        masses.append(fixed.new_zeros(MAX_LOOKAHEAD + 2).scatter_add(0, bins, fixed).cumsum(0)[:-1].flip(0))
    return torch.stack(masses).float() / unit


def run_lengths(weights: Tensor, context: Context) -> Tensor:
    """[B, T]: how many labels in a row, up to each token, are supervised and lie beyond a document's second token."""
    column = torch.arange(context.length, device=weights.device)
    breaks = torch.where((weights > 0) & (context.positions > 1), 0, column)
    return column - breaks.cummax(1).values


def split(batch: Batch, parts: int) -> list[Batch]:
    """Cut a batch by rows into equal micro-batches. They keep its weights, so their losses add up to its loss.

    Each takes its own side data, and keeps its `document_ids`. A cut through a group of documents is refused.
    """
    context = batch.context
    if parts < 1 or context.rows % parts:
        raise InputError(f"cannot split {context.rows} rows into {parts} equal micro-batches")
    return [part(batch, number, parts) for number in range(parts)]


def part(batch: Batch, number: int, parts: int) -> Batch:
    """`split(batch, parts)[number]`, without building the others."""
    if parts == 1:
        return batch
    context, device = batch.context, batch.tokens.device
    require_unpadded(context, "F.split")
    row_count = context.rows // parts
    rows = slice(number * row_count, (number + 1) * row_count)
    size = row_count * context.length
    start = number * size

    bounds = np.asarray(context.boundaries)
    segments = np.asarray(context.documents, dtype=np.int64)
    part_of_document = bounds[segments] // size
    if GROUP in batch.per_document:
        _check_groups_stay_together(batch.per_document[GROUP].cpu().numpy(), part_of_document, parts)
    documents = np.flatnonzero(part_of_document == number)
    first, last = np.searchsorted(bounds, [start, start + size])
    built = Context.build(
        row_count, context.length, (bounds[first : last + 1] - start).tolist(), (segments[documents] - first).tolist()
    )
    part_context = dataclasses.replace(
        built.to(device),
        first_token=context.first_token + start,
        bidirectional=context.bidirectional,
        rope=None if context.rope is None else context.rope[..., rows, :].contiguous(),
    )

    index = batch.targets.index.cpu()
    index = send(index[(index >= start) & (index < start + size)] - start, device)
    targets = dataclasses.replace(batch.targets, labels=batch.labels[rows], weights=batch.weights[rows], index=index)
    chosen = send(torch.from_numpy(documents), device)
    return Batch(
        batch.tokens[rows],
        targets,
        part_context,
        per_token={name: values[rows] for name, values in batch.per_token.items()},
        per_document={name: values[chosen] for name, values in {ID: batch.document_ids, **batch.per_document}.items()},
        media=within(batch.media, [(start, start + size)])[0],
    )


def _check_groups_stay_together(groups: np.ndarray, part_of_document: np.ndarray, parts: int) -> None:
    _, firsts, inverse = np.unique(groups, return_index=True, return_inverse=True)
    if (apart := part_of_document != part_of_document[firsts][inverse]).any():
        raise InputError(
            f"splitting this batch into {parts} would separate the documents of group {groups[apart.argmax()]}. "
            "Put each group in one row, as F.pack does, or in rows of one micro-batch."
        )
