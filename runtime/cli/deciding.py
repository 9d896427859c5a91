"""What `decide`, `compare` and `calibrate` share: their options, and tables of text."""

from collections.abc import Callable, Sequence
from typing import Annotated

from typer import Option

from ..terminal import is_first_rank, printable
from ..training.settings import DECIDING
from .from_settings import takes_settings

TrainData = Annotated[
    list[str] | None,
    Option(metavar="PATH", help="The training records, to refuse an overlap. Adapters trained here list their own."),
]


def takes_decision_settings(data: str, out: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return takes_settings(
        DECIDING,
        adapter="A PEFT LoRA folder, or a LoRA run's checkpoints/step-N.",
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
    cells = [[printable(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
