"""`deltafold doctor`."""

import json
import textwrap
from collections import Counter
from typing import Annotated, Any

import typer

from ..system.terminal import printable
from .options import AsJson, Backend, Device


def doctor(
    device: Device = "auto",
    backend: Backend = "auto",
    check: Annotated[
        bool, typer.Option("--check", help="Compare each operator with its reference, then train and decode a little.")
    ] = False,
    dtype: Annotated[str, typer.Option(metavar="bfloat16|float32", help="What --check computes in.")] = "bfloat16",
    as_json: AsJson = False,
) -> None:
    """Report versions, devices and who serves each operator.

    The report is fit for a bug ticket. With --check, the exit status is 1 if anything fails.
    """
    from ...functional.core.errors import InputError
    from ..diagnostics.doctor import diagnose, run_checks

    if dtype not in ("bfloat16", "float32"):
        raise InputError(f"--dtype {dtype!r} cannot be checked. Use bfloat16 or float32.")
    report = diagnose(device, backend, dtype, check and as_json)
    print(json.dumps(report, indent=2) if as_json else printable(_as_text(report)), flush=True)
    passed = report.get("passed", True)
    if check and not as_json:
        print(f"\nChecks on {report['device']} in {dtype}, against the reference in float32")
        outcomes: Counter[str] = Counter()
        for result in run_checks(report["device"], backend, dtype):  # one at a time: a device fault may end the process
            figures = (
                "" if result.error is None else f"{result.error:.1e} of at most {result.limit:.0e}, {result.worst}"
            )
            details = "".join(f"\n{textwrap.indent(text, ' ' * 8)}" for text in (*result.notes, result.failure) if text)
            outcome = "skip" if result.skipped else "ok" if result.passed else "FAIL"
            shown = "the back end did not serve it" if result.skipped else figures
            print(printable(f"  {outcome:<6}{result.name:<28}{shown}{details}"), flush=True)
            outcomes[outcome] += 1
        print(f"\n{outcomes['ok']} checks passed, {outcomes['FAIL']} failed and {outcomes['skip']} were skipped.")
        passed = not outcomes["FAIL"]
    if not passed:
        raise typer.Exit(1)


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
