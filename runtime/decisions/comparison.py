"""Base against adapter: the contents of metrics.json and predictions.jsonl, and their figures as rows of text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.dataset import plural
from .questions import Question
from .statistics import Scores, paired, rows_by_type

VERSION = 1
SCOPE = "Hard gold labels, temperature 1, no letter bias; the same prompts with the adapter off and on."

Table = list[list[str]]  # the first row is the heading


def comparison(
    questions: Sequence[Question], base: np.ndarray, adapter: np.ndarray
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The metrics and a prediction for each question, from both models' letter scores [n, 26]."""
    scores = {"base": Scores(base, questions), "adapter": Scores(adapter, questions)}
    predictions = [
        {
            "case_id": question.case.id,
            "question_id": question.key,
            "gold": question.gold,
            **{
                name: {"prediction": int(model.prediction[row]), "probabilities_t1": model.probabilities[row].tolist()}
                for name, model in scores.items()
            },
        }
        for row, question in enumerate(questions)
    ]
    lost = np.flatnonzero(scores["base"].right & ~scores["adapter"].right).tolist()
    lost.sort(key=lambda row: -scores["adapter"].nll[row])
    regressions = [{"row": row, "case_id": questions[row].case.id, "question_id": questions[row].key} for row in lost]
    by_type = {
        kind: paired([questions[row] for row in rows], base[rows], adapter[rows])
        for kind, rows in rows_by_type(questions).items()
    }
    overall = paired(questions, base, adapter)
    return {"version": VERSION, **overall, "by_type": by_type, "regressions": regressions, "scope": SCOPE}, predictions


def figures(metrics: dict[str, Any]) -> Table:
    """Each figure for guessing, base and adapter, with the change and its interval."""
    rows = [["", "chance", "base", "adapter", "change", "95% interval"]]
    columns = [metrics["chance"], metrics["results"]["base"], metrics["results"]["adapter"]]
    for name, title, form in ("accuracy", "Accuracy", ".1%"), ("nll", "NLL", ".3f"), ("brier", "Brier", ".3f"):
        change, low, high = (
            format(metrics["bootstrap"][name][key], "+" + form) for key in ("difference", "low", "high")
        )
        rows.append([title, *(format(column[name], form) for column in columns), change, f"{low} to {high}"])
    base, adapter = (column["ece"] for column in columns[1:])
    return [*rows, ["ECE", "", f"{base:.3f}", f"{adapter:.3f}", f"{adapter - base:+.3f}", ""]]


def outcomes(metrics: dict[str, Any]) -> Table:
    table = {name: f"{count:,}" for name, count in metrics["table"].items()}
    return [
        ["", "adapter right", "adapter wrong"],
        ["base right", table["both_right"], table["only_base"]],
        ["base wrong", table["only_adapter"], table["both_wrong"]],
    ]


def letters(metrics: dict[str, Any]) -> Table:
    counts = {name: result["letter_counts"] for name, result in metrics["results"].items()}
    return [
        ["Answers", *counts["base"]],
        *([name, *map(str, by_letter.values())] for name, by_letter in counts.items()),
    ]


def verdict(metrics: dict[str, Any]) -> str:
    """A difference counts only when the interval and the exact test agree: on few cases the interval is too narrow."""
    interval = metrics["bootstrap"]["accuracy"]
    test = metrics["mcnemar"]
    if test["p_value"] < 0.05 and interval["low"] > 0:
        finding = "The adapter is more accurate than the base"
    elif test["p_value"] < 0.05 and interval["high"] < 0:
        finding = "The adapter is less accurate than the base"
    else:
        finding = "These cases show no clear difference in accuracy"
    p = "p < 1e-300" if test["p_value"] < 1e-300 else f"p = {test['p_value']:.3g}"
    caveat = " That test takes questions as independent, but some share a case; the interval allows for that."
    return (
        f"{finding}: {metrics['accuracy_gain_percentage_points']:+.1f} points on "
        f"{plural(metrics['questions'], 'question')} (exact McNemar {p})."
        f"{'' if test['questions_independent'] else caveat}"
    )
