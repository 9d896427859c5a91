"""Split the cores near each accelerator among the ranks of one host."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from .cpu_sets import format_cpu_list
from .machine import Machine
from .topology import Place, UnknownTopology, locate_devices

log = logging.getLogger("deltafold")

# A rank keeps three threads busy: Python, the runtime's dispatcher and its collector. On fewer cores than that,
# neighbours do better to share theirs.
FEWEST_CPUS = 3
NPU_INTERRUPTS = 2  # submission and completion


@dataclass(frozen=True)
class Share:
    """What one local rank gets."""

    device: int
    bus_id: str | None
    cpus: tuple[int, ...]  # empty: the rank stays unbound
    irq_cpus: tuple[int, ...] = ()  # kept free for the device's interrupts


@dataclass(frozen=True)
class Binding:
    device_type: str
    shares: tuple[Share, ...]  # by local rank


def plan_binding(device_type: str, devices: Sequence[int] | None, machine: Machine) -> Binding:
    """Plan for ranks that use `devices`, in rank order (None: one rank a visible device). Warns, and never fails."""
    try:
        located = dict(enumerate(locate_devices(device_type, machine)))
    except UnknownTopology as reason:
        log.warning("No CPU binding: %s.", reason)
        return Binding(device_type, tuple(Share(device, None, ()) for device in devices or ()))

    devices = list(located) if devices is None else devices
    places = [located.get(device, Place(None, ())) for device in devices]
    pools = [machine.allowed.intersection(place.cpus) for place in places]
    shares = []
    for rank, (device, place, pool) in enumerate(zip(devices, places, pools, strict=True)):
        if not pool:
            log.warning("No CPU binding for %s:%d: %s.", device_type, device, _why_no_cpus(place, machine))
        cpus = _split(pool, pools.count(pool), machine)[pools[:rank].count(pool)]
        shared = len(cpus) == len(pool) and pools.count(pool) > 1
        spare = device_type == "npu" and not shared and len(cpus) >= FEWEST_CPUS + NPU_INTERRUPTS
        reserved = NPU_INTERRUPTS if spare else 0
        shares.append(Share(device, place.bus_id, tuple(sorted(cpus[reserved:])), tuple(sorted(cpus[:reserved]))))
    return Binding(device_type, tuple(shares))


def _split(pool: frozenset[int], ranks: int, machine: Machine) -> list[list[int]]:
    """Cut the pool between physical cores, so that two ranks never hold hardware threads of the same one."""
    threads: dict[tuple[int, ...], list[int]] = {}
    for cpu in sorted(pool):
        core = machine.read_cpus(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or (cpu,)
        threads.setdefault(core, []).append(cpu)
    cores = list(threads.values())
    parts = [
        [cpu for core in cores[len(cores) * rank // ranks : len(cores) * (rank + 1) // ranks] for cpu in core]
        for rank in range(ranks)
    ]
    return parts if min(map(len, parts)) >= FEWEST_CPUS else [sorted(pool)] * ranks


def _why_no_cpus(place: Place, machine: Machine) -> str:
    if not place.cpus:
        return "the host does not tell which cores are near it"
    return f"its cores are {format_cpu_list(place.cpus)}, and this process may use {format_cpu_list(machine.allowed)}"
