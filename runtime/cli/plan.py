"""`deltafold plan`: what a run would need, without loading or allocating anything."""

import dataclasses
import json
import re
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ..settings import Settings
from .options import AsJson, takes_settings

if TYPE_CHECKING:
    from ..diagnostics.estimates import Estimate

GIB = 1 << 30
_UNITS = {"": GIB, "g": GIB, "gib": GIB, "gb": 10**9, "mib": 1 << 20, "mb": 10**6}


@takes_settings(dtype="The weights that the model computes with.  [default: bfloat16, unless --device cpu]")
def plan(
    settings: Settings,
    devices: Annotated[
        int | None,
        Option(min=1, max=1 << 16, metavar="N", help="Devices on all hosts.", show_default="--nproc, or the mesh's"),
    ] = None,
    device_memory: Annotated[
        str | None, Option(metavar="GIB", help="Each one's memory, as in 64 or 80GB. With it, a mesh is suggested.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate each rank's memory and traffic, and suggest a mesh. It takes the options of `deltafold train`."""
    import torch

    from ...functional import InputError
    from ...parallel.comm.layout import Layout
    from ..diagnostics.estimates import Estimator
    from ..objectives.on_policy import check_sampler_cache
    from ..system.devices import parse_device
    from ..training.defaults import open_model, with_defaults

    room = _bytes(device_memory)
    parse_device(settings.device)  # refuses an unknown name; the device need not be on this host
    if devices and devices % settings.nproc:
        raise InputError(f"--devices {devices} is not a multiple of --nproc {settings.nproc}, the ranks of each host.")
    layout = Layout.parse(settings.mesh, devices or (settings.nproc if settings.nproc > 1 else None))
    check_sampler_cache(settings, layout.ranks)
    source = open_model(settings, weights=False)
    # No data is read. Without any, the defaults would be those of the small sample run.
    settings = dataclasses.replace(settings, data=settings.data or "data")
    if settings.given("train_encoders", "max_pixels", "video_prompt"):  # the only signs that the data has media
        source = source.with_encoders(source.processor.encoders or ["vision"])
    estimator = Estimator(
        source, with_defaults(settings, source, torch.device("cpu" if settings.device == "cpu" else "meta"))
    )
    report = {"trainable_parameters": estimator.trainable, **_facts(estimator.estimate(layout), room)}
    if room is not None:
        report["suggestion"] = _facts(estimator.suggest(layout.ranks, room), room)
    print(json.dumps(report) if as_json else _text(report))


def _bytes(text: str | None) -> float | None:
    from ...functional import InputError

    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([a-z]*)", text.strip().lower())
    if not match or match[2] not in _UNITS or not float(match[1]):
        raise InputError(f"--device-memory {text!r} is not a size. Write GiB as in 64, or add a unit as in 80GB.")
    return float(match[1]) * _UNITS[match[2]]


def _facts(estimate: "Estimate", room: float | None) -> dict[str, Any]:
    settings = estimate.settings
    options = [f"--mesh {estimate.layout}", *settings.given("remat")]
    if settings.given("sync"):
        options.append(f"--sync {settings.sync}")
    return {
        "mesh": str(estimate.layout),
        "devices": estimate.layout.ranks,
        "options": " ".join(options),
        "step_tokens": estimate.step_tokens,
        "peak_gib": estimate.peak / GIB,
        **({} if room is None else {"fits": estimate.fits(room)}),
        "memory_gib": {name: size / GIB for name, size in estimate.memory.items()},
        "traffic_gib": {name: size / GIB for name, size in estimate.traffic.items()},
    }


def _text(report: dict[str, Any]) -> str:
    from ..diagnostics.estimates import USABLE

    columns = [report, *([report["suggestion"]] if "suggestion" in report else [])]

    def row(label: str, cells: Any) -> str:
        return f"{label:<26}" + "".join(
            f"{cell:>{max(14, len(column['mesh']) + 3)}}" for cell, column in zip(cells, columns, strict=True)
        )

    lines = [
        f"{report['trainable_parameters']:,} parameters train. Ranks: {report['devices']}. Estimates for each:",
        "",
    ]
    if len(columns) > 1:
        lines.append(row("", ["as given", "suggested"]))
    lines += [row("mesh", (column["mesh"] for column in columns))]
    lines += [row("tokens a step", (f"{column['step_tokens']:,}" for column in columns))]
    for key, title in ("memory_gib", "memory at the peak, GiB"), ("traffic_gib", "sent in a step, GiB"):
        lines.append(row(title, (f"{sum(column[key].values()):,.2f}" for column in columns)))
        for name in (name for name in report[key] if any(column[key][name] for column in columns)):
            lines.append(row(f"  {name.replace('_', ' ')}", (f"{column[key][name]:,.2f}" for column in columns)))
    if suggestion := report.get("suggestion"):
        lines += [
            row(f"within {USABLE:.0%} of a device", ("yes" if column["fits"] else "no" for column in columns)),
            "",
        ]
        if suggestion["fits"]:
            lines.append(f"Suggested: {suggestion['options']}")
        else:
            lines.append(f"No mesh fits; the smallest is {suggestion['options']}.")
            lines.append("Use more devices, a shorter --seq-len, --precision lean, or --lora-rank 16.")
    return "\n".join(lines)
