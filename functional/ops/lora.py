"""The low-rank updates that an adapter adds to a projection, under its key `lora`:

{projection name: {"a": [rank, in], "b": [rows, rank], "spec": LowRank}}
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.nn.functional import linear, pad

from ..core import tree
from ..core.capture import fold_key
from ..core.errors import InputError
from ..core.run import Run
from .dropout import dropout
from .weight_formats import Params, format_of


@tree.static
@dataclass(frozen=True)
class LowRank:
    """Adds `scale * b @ a` to the output rows from `start` on. `salt` gives it dropout masks of its own."""

    start: int
    scale: float
    dropout: float = 0.0
    salt: int = 0
    first_column: int = 0  # where this rank's inputs lie among all, for the same masks
    outputs: int | None = None  # of the weight that it was made for. In any other, `start` means something else


def is_adapter_path(path: str) -> bool:
    """Whether the leaf at `path` is a LoRA A or B matrix."""
    return ".lora." in f".{path}"


def is_adapted(projection: Params) -> bool:
    return bool(projection.get("lora"))


def low_rank_updates(projection: Params) -> Collection[Params]:
    """A projection's updates, checked against its weight. Attaching is too early for that: it may see shards."""
    if not (updates := projection.get("lora")):
        return ()
    weight = format_of(projection).shape(projection["weight"])
    for name, update in updates.items():
        spec, a, b = update["spec"], update["a"].shape, update["b"].shape
        chained = len(a) == len(b) > 1 and a == (*weight[:-2], b[-1], weight[-1]) and b[:-2] == weight[:-2]
        if not (chained and spec.outputs in (None, weight[-2]) and 0 <= spec.start <= weight[-2] - b[-2]):
            raise InputError(
                f"the adapter of {name} was made for another model: A {tuple(a)} and B {tuple(b)}, from row "
                f"{spec.start} of {spec.outputs or weight[-2]}, do not fit a weight of shape {tuple(weight)}"
            )
    return updates.values()


def add_low_rank(y: Tensor, x: Tensor, projection: Params, run: Run) -> Tensor:
    """`y + sum(scale * dropout(x) @ a.T @ b.T)`, with each update in its own output columns."""
    for update in low_rank_updates(projection):
        spec, a, b = update["spec"], update["a"].to(x.dtype), update["b"].to(x.dtype)
        change = linear(linear(_dropped(x, spec, run), a) * spec.scale, b)
        y = y + pad(change, (spec.start, y.shape[-1] - spec.start - len(b)))
    return y


def drops_out(projection: Params, run: Run) -> bool:
    return run.key is not None and any(update["spec"].dropout for update in projection.get("lora", {}).values())


def _dropped(x: Tensor, spec: LowRank, run: Run) -> Tensor:
    if not spec.dropout or run.key is None:
        return x
    drop = partial(dropout, rate=spec.dropout, key=fold_key(run.key, spec.salt), first_row=run.first_token, run=run)
    if skipped := spec.first_column:
        return drop(pad(x, (skipped, 0)))[..., skipped:].contiguous()
    return drop(x)
