"""`deltafold decide`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..training.settings import Settings
from .deciding import show, takes_decision_settings
from .options import AsJson

_SHOWN_OPTIONS = 4


@takes_decision_settings(
    data="Decision records; labels are not needed.", out="A new file for the answers, a line each."
)
def decide(
    settings: Settings,
    calibration: Annotated[
        Path | None,
        Option(metavar="PATH", help="A decision_config.json.", show_default="the adapter's, else the model's"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Answer each question of decision records, with a probability for each option."""
    from ..decisions import evaluation

    answers = evaluation.decide(settings, calibration)
    if as_json:
        show("\n".join(map(json.dumps, answers)))
    elif settings.out is None:
        show([["record", "question", "answer", "confidence", "probabilities"], *map(_row, answers)])


def _row(answer: dict[str, Any]) -> list[str]:
    ranked = sorted(answer["probabilities"].items(), key=lambda pair: -pair[1])
    shares = [f"{name} {share:.1%}" for name, share in ranked[:_SHOWN_OPTIONS]] + ["..."] * bool(
        ranked[_SHOWN_OPTIONS:]
    )
    chosen = answer["answer"] + (f" (mean {answer['score']:.2f})" if "score" in answer else "")
    return [
        Path(answer["source"]).name,
        answer["question_id"],
        chosen,
        f"{answer['confidence']:.2f}",
        ", ".join(shares),
    ]
