"""`deltafold doctor`."""

import json
import textwrap
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..system.terminal import printable
from .options import AsJson, Backend, Device

if TYPE_CHECKING:
    from ..diagnostics.checks import Check


def doctor(
    device: Device = "auto",
    backend: Backend = "auto",
    check: Annotated[
        bool, typer.Option("--check", help="Compare each operator with its reference, then train and decode a little.")
    ] = False,
    dtype: Annotated[str, typer.Option(metavar="bfloat16|float32", help="What --check computes in.")] = "bfloat16",
    nproc: Annotated[
        int, typer.Option(metavar="N", help="With --check, also check the collectives among this many local ranks.")
    ] = 1,
    as_json: AsJson = False,
) -> None:
    """Report versions, devices and who serves each operator.

    The report is fit for a bug ticket. With --check, the exit status is 1 if anything fails, and otherwise 3 if
    something could not be checked.
    """
    from ...functional.core.errors import InputError
    from ..diagnostics import checks
    from ..diagnostics import doctor as reports

    if dtype not in ("bfloat16", "float32"):
        raise InputError(f"--dtype {dtype!r} cannot be checked. Use bfloat16 or float32.")
    if as_json:
        report = reports.diagnose(device, backend, dtype, check, nproc=nproc)
        print(json.dumps(report, indent=2), flush=True)
        status = report.get("status")
    else:
        reports.check_nproc(check, nproc, device)
        report, status = reports.survey(device, backend), None
        print(printable(_as_text(report)), flush=True)
        if check:
            print(f"\nChecks on {report['device']} in {dtype}, against the reference in float32 on the CPU")
            results = reports.all_checks(report, device, backend, dtype, nproc)
            status = reports.overall_status(report, _show_each(results))
    if status in (checks.FAILED, checks.NOT_CHECKED):
        raise typer.Exit(1 if status == checks.FAILED else 3)


def _show_each(results: Iterable["Check"]) -> list["Check"]:
    """Print them one at a time, since a fault of the device may end the process."""
    from ..diagnostics.checks import FAILED, NO_KERNEL, NOT_CHECKED, PASSED

    labels = {PASSED: "ok", FAILED: "FAIL", NOT_CHECKED: "????", NO_KERNEL: "skip"}
    reasons = {
        NOT_CHECKED: "not checked, because the back end declined",
        NO_KERNEL: "the back end has no kernel for it",
    }
    shown = []
    for result in results:
        figures = "" if result.error is None else f"{result.error:.1e} of at most {result.limit:.0e}, {result.worst}"
        if result.reference_milliseconds is not None:
            figures += f"; {result.milliseconds:.2f} ms, the reference {result.reference_milliseconds:.2f}"
        details = "".join(f"\n{textwrap.indent(text, ' ' * 8)}" for text in (*result.notes, result.failure) if text)
        line = f"  {labels[result.status]:<6}{result.name:<28}{reasons.get(result.status, figures)}{details}"
        print(printable(line), flush=True)
        shown.append(result)
    counts = Counter(result.status for result in shown)
    print(
        f"\n{counts[PASSED]} checks passed, {counts[FAILED]} failed, {counts[NOT_CHECKED]} were not checked "
        f"and {counts[NO_KERNEL]} were skipped."
    )
    return shown


def _as_text(report: dict[str, Any]) -> str:
    sections = {
        "Versions": {name: version or "not installed" for name, version in report["versions"].items()},
        "Environment": report["environment"],
        "Devices": report["devices"],
        f"Operators on {report['device']}": report["operators"],
    }
    blocks = [
        "\n".join([title, *(f"  {name:<27} {value}" for name, value in rows.items())])
        for title, rows in sections.items()
        if rows
    ]
    return "\n\n".join([*blocks, *(f"Note: {note}" for note in report["notes"])])
