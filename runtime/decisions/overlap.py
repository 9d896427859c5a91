"""Which cases an adapter was trained on, so that none of them is used to judge it."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...functional.core.errors import InputError
from ..system.files import check_version, read_json
from .questions import Question

logger = logging.getLogger("deltafold")

FILE = "training_cases.json"
VERSION = 1

_MAX_BYTES = 1 << 30  # about eight million cases


@dataclass(frozen=True)
class TrainingCases:
    """Hashes of cases and of their evidence, each with the place where it was seen."""

    cases: dict[str, str]
    states: dict[str, str]
    runs: int = 0  # the training runs behind the weights, which dates a calibration

    @classmethod
    def of(cls, questions: Sequence[Question]) -> "TrainingCases":
        cases = [question.case for question in questions]
        return cls({case.id: case.where for case in cases}, {case.state_id: case.where for case in cases})

    @classmethod
    def read(cls, path: Path) -> "TrainingCases":
        stored = read_json(path, _MAX_BYTES)
        check_version(stored, path, VERSION)
        columns = [stored.get(name) for name in ("cases", "states")]
        if not all(isinstance(column, list) and all(isinstance(item, str) for item in column) for column in columns):
            raise InputError(f"{path} is damaged: 'cases' and 'states' must be lists of hashes. Copy it again")
        if type(runs := stored.get("runs", 1)) is not int:
            raise InputError(f"{path} is damaged: 'runs' must be a whole number. Copy it again")
        return cls(dict.fromkeys(stored["cases"], str(path)), dict.fromkeys(stored["states"], str(path)), runs)

    def __or__(self, other: "TrainingCases") -> "TrainingCases":
        return TrainingCases(self.cases | other.cases, self.states | other.states, max(self.runs, other.runs))

    def to_json(self) -> str:
        hashes = {"cases": sorted(self.cases), "states": sorted(self.states)}
        return json.dumps({"version": VERSION, "runs": self.runs, **hashes}) + "\n"

    def check(self, questions: Sequence[Question]) -> int:
        """Refuse a case that was trained on. Returns the number that share only their evidence with one."""
        cases = {question.case.id: question.case for question in questions}.values()
        if repeated := [case for case in cases if case.id in self.cases]:
            raise InputError(
                f"{repeated[0].where}: this case is also a training case ({self.cases[repeated[0].id]}). Training and "
                f"evaluation overlap in {len(repeated)} of {len(cases)} cases: keep each on one side only"
            )
        similar = [case for case in cases if case.state_id in self.states]
        if similar:
            logger.warning(
                "Cases whose evidence was trained on under another question: %d (first: %s; see %s).",
                *(len(similar), similar[0].where, self.states[similar[0].state_id]),
            )
        return len(similar)
