"""What a script can give `train` beside its settings: checks of it, and descriptions by which a resume knows it."""

import dataclasses
import inspect
import reprlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor

from ... import functional as F
from ... import models
from ...functional.optim.protocol import Update
from ...models.config import takes
from ..checkpoint import Checkpoint, Source
from ..objectives.protocol import Objective, bound, checked_objective, named_objective
from ..settings import Settings
from ..system.user_code import import_code

Trainable = Callable[[str, Tensor], bool]
_EXAMPLES = {
    "loss": "lambda config, params, batch: models.loss(config, params, batch)",
    "on_step": "lambda metrics: print(metrics)",
    "optimizer": "lambda rate: F.adamw(rate)",
    "trainable": "lambda path, leaf: leaf.ndim > 1",
}
_REPLACED_SETTINGS = {
    "optimizer": ("optimizer", "weight_decay", "beta1", "beta2", "eps"),
    "data": ("data", "data_weights"),
    "objective": ("objective",),
}
_LOSS_KEYWORDS = ((), ("run",), ("options",), ("run", "options"))
_SCALARS = (bool, int, float, str)


@dataclass(frozen=True)
class Given:
    """The arguments of `runtime.train`, which documents them."""

    loss: Callable[..., Any] | None = None
    on_step: Callable[..., bool | None] | None = None
    model: models.Config | Checkpoint | None = None
    optimizer: Callable[[Any], F.Optimizer] | None = None
    trainable: Trainable | None = None
    data: Any = None
    objective: Objective | type[Objective] | None = None

    def check(self, settings: Settings) -> None:
        """Refuse what can be seen to be wrong before anything is read or written."""
        if not isinstance(settings, Settings):
            raise F.InputError(f"`settings` must be a runtime.Settings, not {type(settings).__name__}.")
        for name, counts in {"loss": (3,), "on_step": (1, 2), "optimizer": (1,), "trainable": (2,)}.items():
            function = getattr(self, name)
            keywords = _LOSS_KEYWORDS if name == "loss" else ((),)
            fits = any(takes(function, count, *words) for count in counts for words in keywords)
            if function is not None and not fits:
                raise F.InputError(f"`{name}` must be a function like `{_EXAMPLES[name]}`, not {_shown(function)}.")
        import_code(settings.imports or ())
        if self.objective is not None:
            checked_objective(self.objective, "`objective`")
        replaced = _REPLACED_SETTINGS | {"model": () if settings.resume else ("model", "revision")}
        for name, fields in replaced.items():
            for field in fields:
                if getattr(self, name) is not None and settings.given(field):
                    raise F.InputError(f"`{name}` takes the place of `Settings.{field}`. Leave out one of the two.")

    @property
    def shows_model(self) -> bool:
        """Whether `on_step` needs a second argument. One that merely could take it, as `print` can, does not get it."""
        return self.on_step is not None and not takes(self.on_step, 1)

    @property
    def defines_run(self) -> bool:
        """Whether the run cannot be continued without the script."""
        return any(
            value is not None for value in (self.loss, self.optimizer, self.trainable, self.data, self.objective)
        )

    def objective_for(self, settings: Settings, model: Source) -> Objective:
        if self.objective is None:
            return bound(named_objective(settings.objective), settings, model, self.data)
        return bound(checked_objective(self.objective, "`objective`"), settings, model, self.data)


def describe_objective(objective: Objective) -> str | None:
    """Its class and its own settings, or None for one that has none and comes with deltafold."""
    if dataclasses.is_dataclass(objective):
        return _stable(objective)
    return None if type(objective).__module__.startswith("deltafold.") else name_of(objective)


def describe_optimizer(optimizer: F.Optimizer) -> str:
    """The numbers and words that its update holds, in attributes or closures. The trainer's schedule is opaque."""
    seen = set()

    def settings_of(node: Any) -> Iterator[str]:
        if id(node) in seen:
            return
        seen.add(id(node))
        for name, value in _members(node).items():
            if isinstance(value, _SCALARS):
                yield from () if name.startswith("_") else [f"{name}={value!r}"]
            elif isinstance(value, dict | list | tuple):  # of further optimizers. Their other items may be a log
                for item in value.values() if isinstance(value, dict) else value:
                    yield from settings_of(item)
            else:
                yield from settings_of(value)

    return f"one with {', '.join(settings_of(optimizer[1])) or 'no settings'}"


def _members(node: Any) -> dict[str, Any]:
    if isinstance(node, partial):
        return {"function": node.func, **{str(place): value for place, value in enumerate(node.args)}, **node.keywords}
    if inspect.isfunction(node):
        return dict(inspect.getclosurevars(node).nonlocals)
    return vars(node) if isinstance(node, Update) else {}


def _stable(value: Any) -> str:
    """Like `repr`, but with no address in it, so that it is the same in every process."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, partial):  # not its arguments, which may be a service's address or key
        return _stable(value.func)
    if isinstance(value, set | frozenset):
        return f"[{', '.join(sorted(map(_stable, value)))}]"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_stable, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_stable(key)}: {_stable(item)}" for key, item in value.items()) + "}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (f"{field.name}={_stable(getattr(value, field.name))}" for field in dataclasses.fields(value))
        return f"{type(value).__name__}({', '.join(fields)})"
    return str(value) if isinstance(value, PurePath | Enum) else name_of(value)


def name_of(value: object) -> str:
    return getattr(value, "__name__", type(value).__name__)


def _shown(value: Any) -> str:
    if inspect.isfunction(value):
        return f"one that takes {inspect.signature(value)}"
    return "an optimizer that is already made" if isinstance(value, F.Optimizer) else reprlib.repr(value)
