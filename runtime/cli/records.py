"""`deltafold records`: turn a table of texts and labels into decision records."""

import json
import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from .options import AsJson

logger = logging.getLogger("deltafold")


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
    """Turn a table of texts and labels, and a question, into decision records."""
    from ...functional.errors import InputError
    from ..data.files import named_format
    from ..decisions.stored import json_lines, require_new, write_files
    from ..decisions.table import hold_out, records_from_table

    if out is None and held_out is not None:
        raise InputError("--held-out makes two files, so it needs --out.")
    if out is not None and (named_format(out) not in (None, "json") or out.suffix.lower() == ".gz"):
        raise InputError(f"--out {out}: records are written as plain JSON Lines. Give a name that ends in .jsonl.")
    paths = [] if out is None else [out] if held_out is None else [out, out.parent / f"{out.stem}.held-out.jsonl"]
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
