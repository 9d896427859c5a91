"""Steer each NPU's queue interrupts to cores beside its rank. This affects the whole host, so no run does it."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass

from .affinity import Binding
from .cpu_sets import cpu_mask
from .machine import Machine

log = logging.getLogger("deltafold")

SUBMISSION, COMPLETION = "sq_send_trigger_irq", "cq_update_irq"


@dataclass(frozen=True)
class Route:
    device: int
    name: str
    irq: int
    cpu: int
    previous_mask: str  # write this back to undo

    @property
    def path(self) -> str:
        return _affinity_path(self.irq)


def _affinity_path(irq: int) -> str:
    return f"proc/irq/{irq}/smp_affinity"


def plan_routes(binding: Binding, machine: Machine) -> list[Route]:
    """Two routes a device. Only reads; a device whose interrupts cannot be found gets a warning."""
    listed = re.findall(rf"^ *(\d+):.*\b{SUBMISSION}", machine.read("proc/interrupts"), re.MULTILINE)
    routes = []
    for share in binding.shares:
        owned = machine.numbers_in(f"sys/bus/pci/devices/{share.bus_id}/msi_irqs")
        # The driver numbers the completion interrupt right after the submission one.
        first = min((irq for irq in map(int, listed) if irq in owned and irq + 1 in owned), default=None)
        cpus = share.irq_cpus or share.cpus[:2]
        if first is None or not cpus:
            reason = "it has no cores" if not cpus else f"/proc/interrupts and sysfs show no {SUBMISSION} of its own"
            log.warning("No interrupt binding for npu:%d: %s.", share.device, reason)
            continue
        for name, irq, cpu in ((SUBMISSION, first, cpus[0]), (COMPLETION, first + 1, cpus[-1])):
            routes.append(Route(share.device, name, irq, cpu, machine.read(_affinity_path(irq))))
    if routes and any(machine.read(f"proc/{pid}/comm") == "irqbalance" for pid in machine.numbers_in("proc")):
        log.warning("irqbalance is running and will move these interrupts again. Stop it, or ban them there.")
    return routes


def apply_routes(routes: Iterable[Route], machine: Machine) -> list[Route]:
    """Write the masks, and return the routes that the host accepted."""
    applied = []
    for route in routes:
        try:
            (machine.root / route.path).write_text(cpu_mask(route.cpu) + "\n")
            applied.append(route)
        except OSError as error:
            log.warning("Cannot write /%s: %s. It takes root, outside any container.", route.path, error.strerror)
    return applied
