"""Hold a rank on the cores near its accelerator for the length of a run."""

import logging
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ....functional.core.errors import InputError
from .affinity import plan_binding
from .binding_file import read_binding
from .cpu_sets import format_cpu_list
from .machine import Machine
from .topology import UnknownTopology, locate_devices

log = logging.getLogger("deltafold")


@contextmanager
def bound_to_device(
    device_type: str,
    local_rank: int,
    local_world_size: int,
    *,
    device_index: int | None = None,
    affinity: str | Path = "auto",
    machine: Machine | None = None,
) -> Iterator[tuple[int, ...]]:
    """Bind every thread of this process, yield the cores (none if it stays unbound), and restore on exit.

    `affinity` is "auto", "off", or a file from `deltafold affinity --out`. Rank r uses device r, unless a lone rank
    names its `device_index`. Whatever the host withholds gives a warning; only a bad file raises.
    """
    machine = machine or Machine()
    lone_device = device_index if local_world_size == 1 else None
    devices = list(range(local_world_size)) if lone_device is None else [lone_device]
    cpus: tuple[int, ...] = ()
    if affinity not in ("auto", "off"):
        cpus = _stored_cpus(Path(affinity), device_type, devices, local_rank, machine)
    if device_type == "npu" and machine.environ.get("CPU_AFFINITY_CONF", "0") not in ("", "0") and affinity != "off":
        log.warning("No CPU binding by deltafold: CPU_AFFINITY_CONF is set, so torch_npu binds its own threads.")
        cpus = ()
    elif affinity == "auto" and device_type in ("npu", "cuda"):
        cpus = plan_binding(device_type, devices, machine).shares[local_rank].cpus

    if not cpus:
        yield ()
        return
    with _threads_on(cpus, machine) as bound:
        if bound and set(cpus) != machine.allowed:
            log.info("%s:%d runs on cores %s", device_type, devices[local_rank], format_cpu_list(cpus))
        yield cpus if bound else ()


def _stored_cpus(path: Path, device_type: str, devices: list[int], rank: int, machine: Machine) -> tuple[int, ...]:
    binding = read_binding(path)
    stored = {share.device: share for share in binding.shares if binding.device_type == device_type}
    for device in devices:  # all of them, so that every rank stops together
        if device not in stored:
            raise InputError(
                f"{path} has no cores for {device_type}:{device}. Write it again on this host with "
                "`deltafold affinity --out FILE`, or use --affinity auto."
            )
    share = stored[devices[rank]]
    if share.bus_id and (actual := _bus_id(device_type, share.device, machine)) not in (None, share.bus_id):
        log.warning(
            "%s was written when %s:%d was the device at %s. Now it is the one at %s, so its cores may be far away. "
            "Write the file again with the devices that this run sees.",
            *(path, device_type, share.device, share.bus_id, actual),
        )
    cpus = set(share.cpus)
    if denied := cpus - machine.allowed:
        log.warning("%s names cores %s, which this process may not use.", path, format_cpu_list(denied))
    return tuple(sorted(cpus - denied))


def _bus_id(device_type: str, device: int, machine: Machine) -> str | None:
    try:
        return locate_devices(device_type, machine)[device].bus_id
    except (UnknownTopology, IndexError):
        return None


@contextmanager
def _threads_on(cpus: Collection[int], machine: Machine) -> Iterator[bool]:
    """Affinity belongs to threads, and the device's runtime has started its own by now, so each one is moved."""
    import torch

    if not hasattr(os, "sched_setaffinity"):
        log.warning("No CPU binding: this operating system does not offer it.")
        yield False
        return

    def threads() -> list[int]:
        return machine.numbers_in("proc/self/task") or [0]

    caller = os.sched_getaffinity(0)
    pool_size = torch.get_num_threads()
    before = {}
    try:
        bound = True
        try:
            for thread in threads():
                with suppress(ProcessLookupError):  # it has just ended
                    before[thread] = os.sched_getaffinity(thread)
                    os.sched_setaffinity(thread, cpus)
            torch.set_num_threads(min(pool_size, len(cpus)))
        except OSError as error:
            log.warning("No CPU binding: the host refused cores %s (%s).", format_cpu_list(cpus), error.strerror)
            bound = False
        yield bound
    finally:
        for thread in threads():
            with suppress(OSError):
                os.sched_setaffinity(thread, before.get(thread, caller))  # newer threads inherited our binding
        torch.set_num_threads(pool_size)
