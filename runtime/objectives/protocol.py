"""What is learned. The trainer knows batches and losses only through this seam."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from ... import functional as F
from ...functional.core.tree import Tree
from ...models import Config
from ..checkpoint import Source
from ..settings import OBJECTIVES, Settings

Loss = tuple[Tensor, dict[str, Tensor]]


class Data(Protocol):
    """A run's examples. `rows` counts whatever `--batch` counts, over a whole step; batches are on the host."""

    @property
    def fingerprint(self) -> str:
        """A hash of the contents, by which a resumed run notices a change."""

    def describe(self) -> str: ...

    def steps_per_epoch(self, rows: int) -> int: ...

    def batch(self, step: int, *, rows: int, seed: int) -> Any:
        """The whole batch of a step, counted from 0. It depends on these three alone."""

    def in_order(self, rows: int) -> Iterator[Any]:
        """Every example once, for evaluation."""


class Objective(ABC):
    """A micro-batch may be any value that has `.to(device)` and a `.context`."""

    unit = "row"  # what --batch counts

    def __init__(self, settings: Settings, model: Source) -> None:
        """`settings` have their defaults filled in, except the steps."""
        self.settings, self.model = settings, model

    @staticmethod
    @abstractmethod
    def defaults(settings: Settings, config: Config) -> dict[str, Any]:
        """Values for options that were left at None. They come before the trainer's own."""

    @abstractmethod
    def datasets(self) -> tuple[Data, Data | None]:
        """The training data, and the held-out data if there is any."""

    @abstractmethod
    def split(self, batch: Any, parts: int) -> Sequence[Any]:
        """A step's batch as micro-batches, weighted so that their losses add up to the step's."""

    @abstractmethod
    def loss(self, params: Tree, batch: Any, *, run: F.Run) -> Loss:
        """A micro-batch's share of the step's loss, and of each metric."""

    def held_out_loss(self, params: Tree, batch: Any, *, run: F.Run) -> Loss:
        """The same for evaluation. These are logged as `eval_loss` and `eval_NAME`."""
        return self.loss(params, batch, run=run)

    @abstractmethod
    def weight(self, batch: Any) -> float:
        """What a whole batch's loss is a mean over, so that the losses of several batches can be averaged."""

    @abstractmethod
    def scored_tokens(self, batch: Any) -> int:
        """How many of a whole batch's tokens go through the output matrix, for counting FLOPs."""

    def audit(self, shapes: Mapping[str, tuple[int, ...]], frozen: Tree) -> None:  # noqa: B027
        """Raise if the wrong leaves train; `shapes` are theirs, whole. Every rank calls it before the first step."""

    def annotate(self, data: Any, folder: Path) -> None:  # noqa: B027
        """Add files to a checkpoint's or the result's `folder`, about the training `data`. One rank calls it."""

    def finish(self, frozen: Tree, out: Path, result: Path | None, summary: Mapping[str, Any]) -> None:  # noqa: B027
        """Check and add files after the last step. Every rank calls it; `result` is None on those that write nothing.

        `result` is the new `model` or `adapter` folder in `out`, and `summary` is `Result.metrics`.
        """


def objective_class(name: str) -> type[Objective]:
    module, attribute = OBJECTIVES[name]
    return getattr(import_module(f"..{module}", __package__), attribute)
