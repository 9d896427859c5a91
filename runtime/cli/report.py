"""`deltafold report`."""

import json
import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import AsJson

log = logging.getLogger("deltafold")


def report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="A run's folder, or its metrics.jsonl.")],
    out: Annotated[
        str, Option(metavar="FILE", help="The page. An earlier report there is replaced, and no other file.")
    ] = "report.html",
    as_json: AsJson = False,
) -> None:
    """Draw the curves of one or more training runs on one HTML page."""
    from ..diagnostics.run_report import write_report

    write_report([Path(run) for run in runs], Path(out))
    log.info("Wrote %s.", out)
    if as_json:
        print(json.dumps({"out": out}))
