"""`deltafold affinity` and `deltafold irq`: the cores and the interrupts that serve each local rank."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ..settings import MAX_NPROC
from .options import AsJson


def affinity(
    device: Annotated[str, typer.Option(help="auto, npu or cuda.")] = "auto",
    nproc: Annotated[
        int | None, typer.Option(min=1, max=MAX_NPROC, help="Local ranks.", show_default="one a device")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the plan here, for `train --affinity FILE`.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the cores near each accelerator. They are split among the local ranks, and nothing is bound."""
    from ...functional.core.errors import InputError
    from ..system.host.affinity import Binding, plan_binding
    from ..system.host.binding_file import binding_to_json, write_binding
    from ..system.host.cpu_sets import format_cpu_list
    from ..system.host.machine import Machine
    from ..system.host.topology import present_device_type

    if device not in ("auto", "npu", "cuda"):
        raise InputError(f"--device {device!r} has no cores of its own. Use auto, npu or cuda.")
    machine = Machine()
    kind = present_device_type(machine) if device == "auto" else device
    binding = Binding(kind, ()) if kind == "cpu" else plan_binding(kind, range(nproc) if nproc else None, machine)
    found = any(share.cpus for share in binding.shares)
    if out is not None:
        if not found:
            raise InputError(f"--out {out}: no accelerator with known cores was found, so there is nothing to write.")
        write_binding(binding, out)

    if as_json:
        print(binding_to_json(binding))
    elif not found:
        print("No accelerator with known cores was found. Runs on this host stay unbound.")
    else:
        print(f"{'rank':<6}{'device':<9}{'PCI address':<15}{'interrupts':<12}cores")
        for rank, share in enumerate(binding.shares):
            name = f"{kind}:{share.device}"
            interrupts = format_cpu_list(share.irq_cpus) or "-"
            print(f"{rank:<6}{name:<9}{share.bus_id or '-':<15}{interrupts:<12}{format_cpu_list(share.cpus) or '-'}")


def irq(
    nproc: Annotated[
        int | None, typer.Option(min=1, max=MAX_NPROC, help="Local ranks.", show_default="one a device")
    ] = None,
    binding: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Follow this file from `deltafold affinity --out`.")
    ] = None,
    apply: Annotated[bool, typer.Option("--apply", help="Change the host. Needs root; lasts until reboot.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show which core should serve each NPU's interrupts. Changes nothing without --apply."""
    from ...functional.core.errors import InputError
    from ..system.host.affinity import NPU_INTERRUPTS, plan_binding
    from ..system.host.binding_file import read_binding
    from ..system.host.cpu_sets import cpu_mask
    from ..system.host.irq import apply_routes, plan_routes
    from ..system.host.machine import Machine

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
    if apply and (not applied or len(applied) != NPU_INTERRUPTS * len(cores.shares)):
        raise typer.Exit(1)
