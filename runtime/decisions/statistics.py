"""Two models' scores on the same questions, and how sure their difference is. Shares no code with the training loss."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from .questions import LETTERS, Question

BINS = 10
DRAWS = 2000


def log_probabilities(logits: np.ndarray, questions: Sequence[Question]) -> np.ndarray:
    """The log-softmax of `logits` [n, 26] over each question's own options, in float64. Other letters get -inf."""
    counts = np.array([len(question.options) for question in questions])
    scores = np.where(np.arange(len(LETTERS)) < counts[:, None], logits.astype(np.float64), -np.inf)
    scores -= scores.max(1, keepdims=True)
    return scores - np.log(np.exp(scores).sum(1, keepdims=True))


def target_table(questions: Sequence[Question], unused: float = 0.0) -> np.ndarray:
    """The questions' targets as [n, 26], with `unused` for the letters beyond their options."""
    table = np.full((len(questions), len(LETTERS)), unused)
    for row, question in zip(table, questions, strict=True):
        row[: len(question.options)] = question.target
    return table


def soft_cross_entropy(log_p: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return -(targets * np.where(targets > 0, log_p, 0.0)).sum(1)


def mcnemar(only_first: int, only_second: int) -> float:
    """The exact two-sided p-value, from the questions that just one of two models gets right."""
    count = only_first + only_second
    term = 1  # count choose taken
    tail = 0
    for taken in range(min(only_first, only_second) + 1):
        tail += term
        term = term * (count - taken) // (taken + 1)
    return min(1.0, 2 * tail / 2**count)


def bootstrap(differences: np.ndarray, cases: Sequence[str]) -> np.ndarray:
    """95% percentile intervals [k, 2] for the means of `differences` [n, k]. Whole cases are drawn, not questions."""
    numbers = {case: number for number, case in enumerate(dict.fromkeys(cases))}
    sums = np.zeros((len(numbers), differences.shape[1] + 1))
    np.add.at(sums, [numbers[case] for case in cases], np.column_stack([differences, np.ones(len(cases))]))
    bits = np.random.PCG64(0)  # its raw stream is the one that NumPy keeps from version to version
    totals = np.array([sums[bits.random_raw(len(sums)) % np.uint64(len(sums))].sum(0) for _ in range(DRAWS)])
    return np.percentile(totals[:, :-1] / totals[:, -1:], [2.5, 97.5], axis=0).T


def reliability(confidence: np.ndarray, right: np.ndarray) -> list[dict[str, float]]:
    """Accuracy against mean top probability, for each bin `(j/10, (j+1)/10]` that holds a question."""
    bins = np.searchsorted(np.arange(1, BINS) / BINS, confidence)
    return [
        {
            "up_to": (number + 1) / BINS,
            "questions": int((bins == number).sum()),
            "confidence": float(confidence[bins == number].mean()),
            "accuracy": float(right[bins == number].mean()),
        }
        for number in np.unique(bins).tolist()
    ]


class Scores:
    """One model's results, question by question."""

    def __init__(self, logits: np.ndarray, questions: Sequence[Question]) -> None:
        log_p = log_probabilities(logits, questions)
        targets = target_table(questions)
        gold = np.eye(len(LETTERS))[np.array([question.gold for question in questions])]
        self.letters = LETTERS[: max(len(question.options) for question in questions)]
        self.probabilities = np.exp(log_p)
        self.prediction = log_p.argmax(1)
        self.right = self.prediction == gold.argmax(1)
        self.nll = soft_cross_entropy(log_p, gold)
        self.brier = np.square(self.probabilities - gold).sum(1)
        self.soft_ce = soft_cross_entropy(log_p, targets)
        self.kl = self.soft_ce - soft_cross_entropy(np.log(np.where(targets > 0, targets, 1.0)), targets)
        self.total_variation = np.abs(self.probabilities - targets).sum(1) / 2

    def summary(self) -> dict[str, Any]:
        bins = reliability(self.probabilities.max(1), self.right)
        counts = Counter(self.prediction.tolist())
        return {
            "correct": int(self.right.sum()),
            "total": len(self.right),
            "accuracy": float(self.right.mean()),
            "mean_soft_ce": float(self.soft_ce.mean()),
            "nll": float(self.nll.mean()),
            "brier": float(self.brier.mean()),
            "ece": sum(b["questions"] * abs(b["accuracy"] - b["confidence"]) for b in bins) / len(self.right),
            "kl": float(self.kl.mean()),
            "total_variation": float(self.total_variation.mean()),
            "letter_counts": {letter: counts[index] for index, letter in enumerate(self.letters)},
            "reliability": bins,
        }


def paired(questions: Sequence[Question], base_logits: np.ndarray, adapter_logits: np.ndarray) -> dict[str, Any]:
    """Both models' figures, what guessing would score, and the tests of adapter minus base."""
    base, adapter = Scores(base_logits, questions), Scores(adapter_logits, questions)
    cases = [question.case.id for question in questions]
    outcomes = Counter(zip(base.right.tolist(), adapter.right.tolist(), strict=True))
    gains = {
        "accuracy": adapter.right.astype(float) - base.right,
        "nll": adapter.nll - base.nll,
        "brier": adapter.brier - base.brier,
    }
    intervals = bootstrap(np.column_stack(list(gains.values())), cases).tolist()
    shifts = np.abs(adapter.probabilities - base.probabilities).max(1)
    sizes = [len(question.options) for question in questions]
    chance = sum(1 / size for size in sizes) / len(sizes)
    return {
        "questions": len(questions),
        "cases": len(set(cases)),
        "results": {"base": base.summary(), "adapter": adapter.summary()},
        "chance": {"accuracy": chance, "nll": sum(map(math.log, sizes)) / len(sizes), "brier": 1 - chance},
        "accuracy_gain_percentage_points": 100 * float(gains["accuracy"].mean()),
        "table": {
            "both_right": outcomes[True, True],
            "only_base": outcomes[True, False],
            "only_adapter": outcomes[False, True],
            "both_wrong": outcomes[False, False],
        },
        "mcnemar": {
            "p_value": mcnemar(outcomes[True, False], outcomes[False, True]),
            "questions_independent": len(set(cases)) == len(cases),
        },
        "bootstrap": {
            name: {"difference": float(gain.mean()), "low": low, "high": high}
            for (name, gain), (low, high) in zip(gains.items(), intervals, strict=True)
        },
        "agreement": float((base.prediction == adapter.prediction).mean()),
        "probability_shift": {"mean": float(shifts.mean()), "max": float(shifts.max())},
    }


def rows_by_type(questions: Sequence[Question]) -> dict[str, list[int]]:
    rows: dict[str, list[int]] = {}
    for row, question in enumerate(questions):
        rows.setdefault(question.type, []).append(row)
    return rows
