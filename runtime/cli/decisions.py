"""The commands for decision models: `decide`, `compare`, `calibrate` and `records`."""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..settings import DECIDING, Settings
from ..system.terminal import is_first_rank, printable
from .options import AsJson, takes_settings

logger = logging.getLogger("deltafold")

_SHOWN_OPTIONS = 4

TrainData = Annotated[
    list[str] | None,
    Option(metavar="PATH", help="The training records, to refuse an overlap. Adapters trained here list their own."),
]


def takes_decision_settings(data: str, out: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return takes_settings(
        DECIDING,
        data=f"{data}  [required]",
        chat_template="A Jinja file to use in place of the model's template.",
        seq_len="Refuse a prompt of more tokens.  [default: 8192]",
        batch="Questions for each rank and pass.  [default: 8]",
        seed="Decides a preset's random weights.",
        out=out,
    )


def show(*blocks: str | Sequence[Sequence[str]]) -> None:
    """Print texts and tables, from the first rank alone. A table's cells stay on their line."""
    if is_first_rank():
        print("\n\n".join(block if isinstance(block, str) else _table(block) for block in blocks))


def _table(rows: Sequence[Sequence[str]]) -> str:
    """Not a rich.table, which takes most of a millisecond for each row, and `decide` has a row for each question."""
    from rich.cells import cell_len, set_cell_size

    cells = [[printable(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in cells)


@takes_decision_settings(
    data="Decision records; labels are not needed.", out="A new file for the answers, one on each line."
)
def decide(
    settings: Settings,
    calibration: Annotated[
        Path | None,
        Option(metavar="PATH", help="A decision_config.json.", show_default="the adapter's, else the model's"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Answer the questions of decision records. Each option gets a probability."""
    from ..decisions import evaluation

    answers = evaluation.decide(settings, calibration)
    if as_json:
        show("\n".join(map(json.dumps, answers)))
    elif settings.out is None:
        show([["record", "question", "answer", "confidence", "probabilities"], *map(_row, answers)])


def _row(answer: dict[str, Any]) -> list[str]:
    ranked = sorted(answer["probabilities"].items(), key=lambda pair: -pair[1])
    shares = [f"{name} {share:.1%}" for name, share in ranked[:_SHOWN_OPTIONS]]
    if len(ranked) > _SHOWN_OPTIONS:
        shares.append("...")
    chosen = answer["answer"] + (f" (mean {answer['score']:.2f})" if "score" in answer else "")
    return [
        Path(answer["source"]).name,
        answer["question_id"],
        chosen,
        f"{answer['confidence']:.2f}",
        ", ".join(shares),
    ]


@takes_decision_settings(
    data="Decision records with gold labels, none of them trained on.",
    out="A new folder for metrics.json, predictions.jsonl and report.html.  [default: one under runs/]",
)
def compare(settings: Settings, train_data: TrainData = None, as_json: AsJson = False) -> None:
    """Find out whether an adapter decides better than its base model."""
    from ..decisions import evaluation
    from ..decisions.comparison import figures, letters, outcomes, verdict

    metrics = evaluation.compare(settings, train_data or ())
    if as_json:
        show(json.dumps(metrics))
    else:
        show(*(part(metrics) for part in (figures, outcomes, letters, verdict)))


@takes_decision_settings(
    data="Decision records with targets or gold labels, none of them trained on.",
    out="The folder for decision_config.json.  [default: the adapter's]",
)
def calibrate(settings: Settings, train_data: TrainData = None, as_json: AsJson = False) -> None:
    """Refit the temperatures that `decide` uses. No answer changes, only how sure it is."""
    from ..decisions import evaluation

    fitted = evaluation.calibrate(settings, train_data or ())
    if as_json:
        show(json.dumps(fitted))
        return
    counts = fitted["questions_by_type"]
    temperatures = fitted["temperature_by_type"]
    show(
        [
            ["type", "questions", "temperature"],
            *([kind, f"{counts[kind]:,}", f"{temperatures[kind]:.3f}"] for kind in counts),
        ],
        f"Mean soft cross-entropy: {fitted['before_loss']:.4f} before, {fitted['after_loss']:.4f} after.",
    )


def records(
    data: Annotated[list[str], Option(metavar="PATH", help="A table: CSV, TSV, JSON Lines or Parquet.")],
    question: Annotated[str, Option(metavar="TEXT", help="What the model is asked about each text.")],
    kind: Annotated[str, Option("--type", metavar="NAME", help="choice, noul (yes or no) or score.")] = "choice",
    option: Annotated[
        list[str] | None,
        Option(metavar="LABEL[=MEANING]", help="Repeat it for each option, in order.", show_default="labels, sorted"),
    ] = None,
    text_column: Annotated[str | None, Option(metavar="NAME", help="The evidence.", show_default="text")] = None,
    label_column: Annotated[str | None, Option(metavar="NAME", help="The answer.", show_default="label")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="A new file.", show_default="standard output")] = None,
    held_out: Annotated[
        float | None, Option(metavar="SHARE", help="Put this share aside, in NAME.held-out.jsonl beside --out.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Turn a table into decision records. It needs texts, labels and a question."""
    from ...functional.core.errors import InputError
    from ..data.files import named_format
    from ..decisions.table import hold_out, records_from_table
    from ..system.files import json_lines, require_new, write_files

    if out is None and held_out is not None:
        raise InputError("--held-out makes two files, so it needs --out.")
    if out is not None and (named_format(out) not in (None, "json") or out.suffix.lower() == ".gz"):
        raise InputError(f"--out {out}: records are written as plain JSON Lines. Give a name that ends in .jsonl.")
    paths = [] if out is None else [out]
    if out is not None and held_out is not None:
        paths.append(out.parent / f"{out.stem}.held-out.jsonl")
    for path in paths:
        require_new(path)
    made = records_from_table(
        data, question, kind=kind, options=option or (), text_column=text_column, label_column=label_column
    )
    if out is None:
        print(json_lines(made, ascii_only=True), end="")
        return
    parts = dict(zip(paths, [made] if held_out is None else hold_out(made, held_out), strict=True))
    write_files(out.parent, {path.name: json_lines(part) for path, part in parts.items()})
    for path, part in parts.items():
        logger.info("Wrote %s records to %s.", f"{len(part):,}", path)
    if as_json:
        print(json.dumps({"records": {str(path): len(part) for path, part in parts.items()}}))
