"""What is learned. The trainer knows data, batches and losses only through this seam."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

from torch import Tensor

from ... import functional as F
from ... import parallel
from ...functional.core.tree import Tree
from ..checkpoint import Source
from ..settings import OBJECTIVES, OF_POST_TRAINING, OF_THE_LM_LOSS, Resolved, Settings
from ..system.user_code import named_in_code
from .datasets import Data, PlainRecords
from .live_model import LiveModel

T = TypeVar("T")
Loss = tuple[Tensor, dict[str, Tensor]]


class StepRefused(F.InputError):
    """Raised on every rank before a step changes anything. The steps so far are sound, so the trainer saves them."""


def read_or_refuse(read: Callable[[], T], mesh: parallel.Mesh | None) -> T:
    """The result of `read()`. If it raises `InputError` on any rank of `mesh`, every rank raises `StepRefused`.

    Each rank decodes only its own media, so only one may meet a damaged file, but all must join in the checkpoint.
    """
    error = None
    try:
        value = read()
    except F.InputError as caught:
        error = caught
    if mesh is not None and mesh.largest(int(error is not None)):
        error = F.InputError(next(filter(None, mesh.from_all(error and str(error)))))
    if error is not None:
        raise StepRefused(str(error)) from error.__cause__
    return value


class Objective(ABC):
    """Subclass it as a dataclass, whose fields are the objective's own settings. Only `loss` must be defined.

    A step goes `read(...).batch(step)`, `prepare`, `split`, `loss`. The trainer works on a copy of the objective, on
    which it sets three attributes:

    - `settings`: the run's `Settings`.
    - `model`: its `config`, `tokenizer` and `processor`.
    - `data`: the training files, or the records that were given in Python.
    """

    unit: ClassVar[str] = "record"  # what --batch counts
    lm_options: ClassVar[tuple[str, ...]] = ()  # those of `OF_THE_LM_LOSS` that it heeds; the others are refused
    post_training_options: ClassVar[tuple[str, ...]] = ()  # likewise for `OF_POST_TRAINING`

    if TYPE_CHECKING:
        settings: Resolved
        model: Source
        data: Any

    def defaults(self) -> dict[str, Any]:
        """Values for the `settings` that were left at None, which come before the trainer's own."""
        return {}

    def read(self, data: Any) -> Data:
        """The examples in files or records. By default, a batch is a list of records as they were parsed."""
        if data is None:
            raise F.InputError(f"the objective {type(self).__name__} needs records. Give --data, or in Python `data`.")
        return PlainRecords.read(data)

    def datasets(self) -> tuple[Data, Data | None]:
        """The training data, and the held-out data if there is any."""
        settings = self.settings
        data: Any = self.read(self.data)
        if settings.eval_split:
            return data.split(settings.eval_split, settings.seed)
        return data, None if settings.eval_data is None else self.read(settings.eval_data)

    def encoders(self, data: Any) -> Collection[str]:
        """Which of `vision` and `time_series` the model needs for `data`. No other is loaded."""
        return self.model.processor.encoders if self.settings.train_encoders else self.model.config.encoders

    def for_rank(self, data: Any, *, rank: int, ranks: int) -> Data:
        """`data` for one data rank, which may skip work on examples that `split` gives to the others."""
        return data

    def fingerprints(self) -> dict[str, str]:
        """By setting, what stands behind a name that may be spelled differently when the run is resumed."""
        return {}

    def begin(self, model: LiveModel, data: Any, held_out: Any) -> None:  # noqa: B027
        """See the `model` as it is before step 1, even in a resumed run. Every rank calls it."""

    def prepare(self, batch: Any, model: LiveModel) -> Any:
        """Turn a whole batch of the data into what `split` takes. It may score or sample with the current `model`.

        It runs on the main thread of every rank, just before the step, and also for held-out batches. It must depend
        on its arguments alone, so that all ranks agree and a resumed run repeats it.
        """
        return batch

    def split(self, batch: Any, parts: int) -> Sequence[Any]:
        """A prepared batch as micro-batches, each with `.to(device)` and `.context`, whose losses add up."""
        if not isinstance(batch, F.Batch):
            name = type(self).__name__
            raise F.InputError(
                f"{name}.prepare gave a {type(batch).__name__}. Return an F.Batch from it, or define {name}.split."
            )
        if batch.context.rows % parts:
            raise F.InputError(
                f"{type(self).__name__}.prepare gave {batch.context.rows} rows, which do not divide into {parts} "
                "micro-batches. Define `split`, and fill the batch up there with empty rows, as F.pack_rows can."
            )
        return F.split(batch, parts)

    @abstractmethod
    def loss(self, params: Tree, batch: Any, *, run: F.Run) -> Loss:
        """A micro-batch's share of the step's loss, and of each metric."""

    def held_out_loss(self, params: Tree, batch: Any, *, run: F.Run) -> Loss:
        """The same for evaluation. These are logged as `eval_loss` and `eval_NAME`."""
        return self.loss(params, batch, run=run)

    def weight(self, batch: Any) -> float:
        """What a prepared batch's loss is a mean over, so that held-out batches can be averaged."""
        return self.scored_tokens(batch) if isinstance(batch, F.Batch) else 1

    def scored_tokens(self, batch: Any) -> int:
        """How many of a prepared batch's tokens go through the LM head, for counting FLOPs."""
        return len(batch.targets.index) if isinstance(batch, F.Batch) else 0

    def audit(self, shapes: Mapping[str, tuple[int, ...]], frozen: Tree) -> None:  # noqa: B027
        """Raise if the wrong leaves train; `shapes` are theirs, whole. Every rank calls it before the first step."""

    def annotate(self, data: Any, folder: Path) -> None:  # noqa: B027
        """Add files to a checkpoint's or a result's `folder`, about the training `data`. One rank calls it."""

    def finish(self, frozen: Tree, out: Path, result: Path | None, summary: Mapping[str, Any]) -> None:  # noqa: B027
        """Check and add files after the last step. Every rank calls it.

        Args:
            frozen: this rank's leaves that did not train.
            out: the run's folder.
            result: the new `model` or `adapter` folder in it, or None on the ranks that write nothing.
            summary: the last step's metrics.
        """


class Replayable(ABC):
    """An objective whose loss reads nothing on the host that could change, so that a graph may replay it."""

    @abstractmethod
    def padded(self, part: Any) -> Any:
        """A micro-batch from `split` in one of a few shapes, with the same loss."""


def bound(objective: Objective, settings: Settings, model: Source, records: Any = None) -> Objective:
    """The copy of `objective` that a run uses. It may be a frozen dataclass."""
    unheeded = [name for name in OF_THE_LM_LOSS if name not in objective.lm_options]
    unheeded += [name for name in OF_POST_TRAINING if name not in objective.post_training_options]
    if given := settings.given(*(name for name in unheeded if name != "mtp_depth" or settings.mtp_depth)):
        kind, cure = type(objective), "Leave it out."
        if settings.objective != "lm":
            said = f"--objective {settings.objective}"
        elif f"{kind.__module__}:{kind.__name__}" == OBJECTIVES["lm"]:  # the default, so --objective may be forgotten
            said, cure = "the objective lm", "Choose dpo, grpo or distill with --objective, or leave it out."
        else:
            said = f"the objective {kind.__name__}"
        raise F.InputError(f"{given[0]} has no effect with {said}. {cure}")
    objective = copy.copy(objective)
    vars(objective).update(settings=cast(Resolved, settings), model=model, data=records or settings.data)
    return objective


def named_objective(name: str) -> Objective:
    """What `--objective` names: one that comes with deltafold, or `FILE_OR_MODULE:NAME`."""
    said = f"--objective {name}"
    if name in OBJECTIVES:  # only a user's module may put the working directory on the import path
        where, _, attribute = OBJECTIVES[name].partition(":")
        return checked_objective(getattr(import_module(where), attribute), said)
    return checked_objective(named_in_code(name, said), said)


def checked_objective(value: Any, said: str) -> Objective:
    """`value` as an objective. A class stands for its instance with the default settings."""
    if isinstance(value, type) and issubclass(value, Objective):
        try:
            value = value()
        except TypeError as error:
            raise F.InputError(f"{said} cannot be made as it is: {error}") from None
    if not isinstance(value, Objective):
        raise F.InputError(f"{said} must be a runtime.Objective, or a subclass of it, not {type(value).__name__}.")
    if taken := sorted(vars(value).keys() & {"settings", "model", "data"}):
        raise F.InputError(f"{said} has a field called {taken[0]!r}, which the trainer sets. Rename it.")
    return value
