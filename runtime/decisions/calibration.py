"""Temperatures that make a model's probabilities fit held-out targets. They never change which option wins."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from .questions import MAX_OPTIONS, Question
from .readout import Readout
from .statistics import log_probabilities, rows_by_type, soft_cross_entropy, target_table

logger = logging.getLogger("deltafold")

TEMPERATURES = np.geomspace(0.2, 5.0, 801)
ENOUGH = 200  # questions, for a type to get a temperature of its own


def fit(readout: Readout, logits: np.ndarray, questions: Sequence[Question]) -> dict[str, Any]:
    """`temperature_by_type` of least mean soft cross-entropy on `logits` [n, 26], and that loss before and after."""
    targets = target_table(questions)
    rows = rows_by_type(questions)
    log_p = log_probabilities(logits + np.array(readout.bias), questions)

    def losses(temperature: float | np.ndarray) -> np.ndarray:
        scaled = log_p / temperature
        return soft_cross_entropy(scaled - np.log(np.exp(scaled).sum(1, keepdims=True)), targets)

    def mean_loss(by_type: dict[str, float]) -> float:
        return float(losses(np.array([[by_type.get(question.type, 1.0)] for question in questions])).mean())

    totals = np.array([[loss[of_type].sum() for of_type in rows.values()] for loss in map(losses, TEMPERATURES)])
    fitted = dict.fromkeys(MAX_OPTIONS, float(TEMPERATURES[totals.sum(1).argmin()]))
    for (kind, of_type), column in zip(rows.items(), totals.T, strict=True):
        if len(of_type) >= ENOUGH:
            fitted[kind] = float(TEMPERATURES[column.argmin()])
    if len(questions) < ENOUGH:
        logger.warning("%d questions give a rough temperature. Use %d or more of each type.", len(questions), ENOUGH)
    if any(fitted[kind] in TEMPERATURES[[0, -1]] for kind in rows):
        logger.warning("A temperature is at the end of its range, 0.2 to 5: the answers are all right, or poor.")
    return {
        "temperature_by_type": fitted,
        "questions_by_type": {kind: len(rows.get(kind, ())) for kind in MAX_OPTIONS},
        "before_loss": mean_loss(readout.temperatures),
        "after_loss": mean_loss(fitted),
    }
