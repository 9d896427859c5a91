"""The comparison as one HTML page, with no script and nothing to fetch. The template escapes every value."""

from collections.abc import Sequence
from typing import Any

from ..system.pages import render_page
from .comparison import figures, letters, outcomes, verdict
from .prompt import evidence
from .questions import Question

MAX_REGRESSIONS = 200  # on the page; metrics.json lists all
MAX_EVIDENCE = 2000  # characters


def render_report(metrics: dict[str, Any], predictions: Sequence[dict[str, Any]], questions: Sequence[Question]) -> str:
    rows = [entry["row"] for entry in metrics["regressions"][:MAX_REGRESSIONS]]
    return render_page(
        __package__,
        "report.jinja",
        metrics=metrics,
        regressions=[_regression(questions[row], predictions[row]) for row in rows],
        **{part.__name__: part for part in (figures, letters, outcomes, verdict)},
    )


def _regression(question: Question, prediction: dict[str, Any]) -> dict[str, Any]:
    def option(index: int) -> str:
        name, description = question.options[index]
        return f"{name}: {description}" if description else name

    text = evidence(question.case.state)
    gold = prediction["gold"]
    chosen = prediction["adapter"]["prediction"]
    base, adapter = (prediction[name]["probabilities_t1"] for name in ("base", "adapter"))
    more = f" [{len(text) - MAX_EVIDENCE:,} more characters]" if len(text) > MAX_EVIDENCE else ""
    return {
        "where": question.where,
        "evidence": text[:MAX_EVIDENCE] + more,
        "instructions": question.instructions,
        "gold": option(gold),
        "gold_shares": f"base {base[gold]:.0%}, adapter {adapter[gold]:.0%}",
        "chosen": option(chosen),
        "chosen_shares": f"base {base[chosen]:.0%}, adapter {adapter[chosen]:.0%}",
    }
