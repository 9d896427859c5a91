"""`deltafold irq`: plan, and on request apply, the binding of the NPUs' interrupts."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ..training.settings import MAX_NPROC


def irq(
    nproc: Annotated[
        int | None, typer.Option(min=1, max=MAX_NPROC, help="Local ranks.", show_default="one a device")
    ] = None,
    binding: Annotated[Path | None, typer.Option(help="Follow this file from `deltafold affinity --out`.")] = None,
    apply: Annotated[bool, typer.Option("--apply", help="Change the host. Needs root; lasts until reboot.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON alone.")] = False,
) -> None:
    """Show which core should serve each NPU's interrupts. Changes nothing without --apply."""
    from ...functional.errors import InputError
    from ..host.affinity import plan_binding
    from ..host.binding_file import read_binding
    from ..host.cpu_sets import cpu_mask
    from ..host.irq import apply_routes, plan_routes
    from ..host.machine import Machine

    if binding and nproc:
        raise InputError(f"--binding {binding} already fixes the ranks. Leave out --nproc.")
    machine = Machine()
    cores = read_binding(binding) if binding else plan_binding("npu", range(nproc) if nproc else None, machine)
    if cores.device_type != "npu":
        raise InputError(f"--binding {binding} is for {cores.device_type}. Only an NPU's interrupts can be bound.")
    routes = plan_routes(cores, machine)
    applied = apply_routes(routes, machine) if apply else []

    if as_json:
        rows = [{**asdict(route), "mask": cpu_mask(route.cpu), "applied": route in applied} for route in routes]
        print(json.dumps({"routes": rows}, indent=2))
    elif not routes:
        print("No NPU interrupts were found. Nothing was changed.")
    else:
        print(f"{'device':<8}{'interrupt':<21}{'number':<8}{'core':<6}previous mask")
        for route in routes:
            print(f"npu:{route.device:<4}{route.name:<21}{route.irq:<8}{route.cpu:<6}{route.previous_mask or '-'}")
        print(f"Bound {len(applied)} of {len(routes)}." if apply else "Nothing was changed. Add --apply, as root.")
    if apply and not 0 < len(applied) == 2 * len(cores.shares):
        raise typer.Exit(1)
