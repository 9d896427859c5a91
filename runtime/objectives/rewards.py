"""Calls reward functions that were written for TRL or for verl, and checks what they return."""

import asyncio
import copy
import inspect
import math
import reprlib
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from ...functional import InputError
from ..system.user_code import named_in_code
from .prompts import Task

_LOGGING = ("trainer_state", "log_metric", "log_extra")
_LARGEST = 1e38  # metrics are float32


class Completion(NamedTuple):
    task: Task
    text: str | None
    ids: list[int]


class Judgement(NamedTuple):
    scores: dict[str, list[float | None]]  # by function, for each completion
    metrics: dict[str, float]  # what the functions asked to have logged
    extras: dict[str, list[Any]]  # likewise, for each completion


def name_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def reward_named(name: str) -> Any:
    said = f"--reward {name}"
    if not all(name.rpartition(":")):
        raise InputError(f"{said} must be FILE.py:FUNCTION or MODULE:FUNCTION.")
    return named_in_code(name, said)


class Rewards:
    def __init__(self, functions: Sequence[Any]) -> None:
        self.functions: dict[str, Callable[..., Any]] = {}
        for function in functions:
            if not callable(function) or isinstance(function, type):
                raise InputError(f"a reward must be a function, or an object that can be called, not {function!r}.")
            name = name_of(function)
            try:
                _parameters(function)
            except ValueError:
                raise InputError(
                    f"the reward {name} does not say which arguments it takes. Wrap it in a function."
                ) from None
            self.functions[f"{name}_{len(self.functions) + 1}" if name in self.functions else name] = function
        self._loop: asyncio.AbstractEventLoop | None = None  # one for the run, since a client may be bound to it

    def check_columns(self, task: Task) -> None:
        """Refuse a function that needs an argument which neither the trainer nor the data gives."""
        for name, function in self.functions.items():
            given = _verl_arguments(task, "") if _is_verl(function) else _trl_arguments([Completion(task, "", [])], {})
            for needed, parameter in _parameters(function).items():
                is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
                if is_named and parameter.default is parameter.empty and needed not in (*given, *_LOGGING):
                    raise InputError(
                        f"the reward {name} needs `{needed}`, which is no column of the data. "
                        f"It can have: {', '.join(given)}."
                    )

    def judge(self, completions: Sequence[Completion], group: int, step: int, steps: int) -> Judgement:
        """Every function's scores. `step` counts the steps that are done."""
        metrics: dict[str, list[float]] = defaultdict(list)
        extras: dict[str, list[Any]] = defaultdict(list)
        helpers = {
            "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
            "log_metric": lambda name, value: metrics[str(name)].append(float(value)),
            "log_extra": lambda column, values: extras[str(column)].extend(values),
        }
        scores = {}
        for name, function in self.functions.items():
            call = partial(self._call, function, helpers=helpers)
            try:
                returned = call(completions)
            except Exception as error:
                where = _culprit(call, completions, group)
                raise InputError(f"the reward {name} raised {_described(error)} on {where}.") from error
            scores[name] = _checked(name, returned, completions)
            if wrong := [column for column, values in extras.items() if len(values) != len(completions)]:
                raise InputError(f"the reward {name} must give log_extra one {wrong[0]!r} for each answer.")
        return Judgement(scores, {name: sum(values) / len(values) for name, values in metrics.items()}, dict(extras))

    def _call(self, function: Callable[..., Any], completions: Sequence[Completion], helpers: Mapping[str, Any]) -> Any:
        if not _is_verl(function):
            return self._awaited([_with_wanted(function, _trl_arguments(completions, helpers))])[0]
        results = self._awaited([_with_wanted(function, _verl_arguments(task, text)) for task, text, _ in completions])
        for result in results:
            for key, value in result.items() if isinstance(result, Mapping) else ():
                if key != "score" and isinstance(value, int | float):
                    helpers["log_metric"](key, value)
        return [result.get("score", result) if isinstance(result, Mapping) else result for result in results]

    def _awaited(self, results: list[Any]) -> list[Any]:
        if not any(map(inspect.isawaitable, results)):
            return results

        async def together() -> list[Any]:
            return list(await asyncio.gather(*results))

        self._loop = self._loop or asyncio.new_event_loop()
        with ThreadPoolExecutor(1) as thread:  # in a notebook, this thread has a running loop already
            return thread.submit(self._loop.run_until_complete, together()).result()

    def close(self) -> None:
        if self._loop is not None:
            self._loop.close()
        self._loop = None


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _is_verl(function: Callable[..., Any]) -> bool:
    return "solution_str" in _parameters(function)


def _with_wanted(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    parameters = _parameters(function)
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return function(**{name: value for name, value in arguments.items() if takes_all or name in parameters})


def _trl_arguments(completions: Sequence[Completion], helpers: Mapping[str, Any]) -> dict[str, Any]:
    """Copies, so that a function which changes its arguments cannot change the data or what trains."""
    tasks = [completion.task for completion in completions]
    return {
        **copy.deepcopy({name: [task.columns[name] for task in tasks] for name in tasks[0].columns}),
        "prompts": [copy.deepcopy(task.prompt) for task in tasks],
        "completions": [
            [{"role": "assistant", "content": text}] if isinstance(task.prompt, list) else text
            for task, text, _ in completions
        ],
        "completion_ids": [list(completion.ids) for completion in completions],
        **helpers,
    }


def _verl_arguments(task: Task, text: str | None) -> dict[str, Any]:
    columns = copy.deepcopy(task.columns)
    holder = rule if isinstance(rule := columns.get("reward_model"), dict) else columns
    return {
        "data_source": columns.get("data_source"),
        "solution_str": text,
        **({"ground_truth": holder["ground_truth"]} if "ground_truth" in holder else {}),
        "extra_info": columns.get("extra_info") or {},
    }


def _culprit(call: Callable[[Sequence[Completion]], Any], completions: Sequence[Completion], group: int) -> str:
    """A function sees a whole step at once, so the record that it failed on is found by asking about each alone."""
    for first in range(0, len(completions), group):
        try:
            call(completions[first : first + group])
        except Exception:
            return completions[first].task.where
    return f"the step that starts with {completions[0].task.where}, but on none of its records alone"


def _described(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} (at {frame.filename}:{frame.lineno})"


def _checked(name: str, returned: Any, completions: Sequence[Completion]) -> list[float | None]:
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(values, list | tuple) or len(values) != len(completions):
        found = f"{len(values)} values" if isinstance(values, list | tuple) else reprlib.repr(values)
        raise InputError(
            f"the reward {name} returned {found} for the {len(completions)} answers of the step that starts with "
            f"{completions[0].task.where}. It must return a list with a number for each."
        )
    scores = []
    for value, completion in zip(values, completions, strict=True):
        try:
            score = None if value is None else math.nan if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            score = math.nan
        if score is not None and not abs(score) < _LARGEST:
            raise InputError(
                f"the reward {name} returned {reprlib.repr(value)} for the answer {reprlib.repr(completion.text)} to "
                f"{completion.task.where}. It must be a finite number, or None if the function does not apply."
            )
        scores.append(score)
    return scores
