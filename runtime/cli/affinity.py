"""`deltafold affinity`: show or export the cores that each local rank would be bound to."""

from pathlib import Path
from typing import Annotated

import typer

from ..training.settings import MAX_NPROC


def affinity(
    device: Annotated[str, typer.Option(help="auto, npu or cuda.")] = "auto",
    nproc: Annotated[
        int | None, typer.Option(min=1, max=MAX_NPROC, help="Local ranks.", show_default="one a device")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Write the plan here, for `train --affinity FILE`.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON alone.")] = False,
) -> None:
    """Show the cores near each accelerator, split among the local ranks. Binds nothing."""
    from ...functional.errors import InputError
    from ..host.affinity import Binding, plan_binding
    from ..host.binding_file import binding_to_json, write_binding
    from ..host.cpu_sets import format_cpu_list
    from ..host.machine import Machine
    from ..host.topology import present_device_type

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
            name, interrupts = f"{kind}:{share.device}", format_cpu_list(share.irq_cpus) or "-"
            print(f"{rank:<6}{name:<9}{share.bus_id or '-':<15}{interrupts:<12}{format_cpu_list(share.cpus) or '-'}")
