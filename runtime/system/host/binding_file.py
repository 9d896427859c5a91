"""A binding as JSON, to inspect, edit and hand to `deltafold train --affinity` or `deltafold irq --binding`."""

import json
import os
from pathlib import Path
from typing import Any

from ....functional.core.errors import InputError
from ...settings import MAX_NPROC
from ..files import check_version, read_json, write_files
from .affinity import Binding, Share
from .cpu_sets import format_cpu_list, parse_cpu_list
from .topology import BUS_ID

FORMAT = "deltafold-affinity"
VERSION = 1
MAX_BYTES = 1 << 20
_CURE = "Write a new one with `deltafold affinity --out FILE`."


def binding_to_json(binding: Binding) -> str:
    ranks = [
        {
            "device": share.device,
            "bus_id": share.bus_id,
            "cpus": format_cpu_list(share.cpus),
            "irq_cpus": format_cpu_list(share.irq_cpus),
        }
        for share in binding.shares
    ]
    return json.dumps(
        {"format": FORMAT, "version": VERSION, "device_type": binding.device_type, "ranks": ranks}, indent=2
    )


def write_binding(binding: Binding, path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} exists and may hold your edits. Remove it, or choose another --out.")
    write_files(path.parent, {path.name: binding_to_json(binding) + "\n"})


def read_binding(path: Path) -> Binding:
    try:
        stored = read_json(path, MAX_BYTES)
    except InputError as error:
        raise InputError(f"Cannot read the CPU binding: {error}. {_CURE}") from None
    if stored.get("format") != FORMAT:
        raise InputError(f"{path} is not a CPU binding. {_CURE}")
    check_version(stored, path, VERSION)
    if stored.get("device_type") not in ("npu", "cuda") or not isinstance(stored.get("ranks"), list):
        raise InputError(f'{path} needs a "device_type" of "npu" or "cuda", and a list of "ranks". {_CURE}')
    if len(stored["ranks"]) > MAX_NPROC:
        raise InputError(f"{path} lists more than {MAX_NPROC} ranks. {_CURE}")

    shares = []
    for rank, entry in enumerate(stored["ranks"]):
        try:
            shares.append(_share(entry))
        except ValueError as error:
            raise InputError(f"{path}, rank {rank}: {error}.") from None
    return Binding(stored["device_type"], tuple(shares))


def _share(entry: Any) -> Share:
    keys = ["device", "bus_id", "cpus", "irq_cpus"]
    if not isinstance(entry, dict) or set(entry) != set(keys):
        raise ValueError(f"expected the keys {keys}, found {entry!r}")
    device, bus_id, *cpu_lists = (entry[key] for key in keys)
    if type(device) is not int or device < 0:
        raise ValueError(f"the device {device!r} is not an index such as 0")
    if bus_id is not None and not BUS_ID.fullmatch(str(bus_id)):
        raise ValueError(f"the bus id {bus_id!r} is neither null nor a PCI address such as '0000:c1:00.0'")
    return Share(device, bus_id and bus_id.lower(), *(parse_cpu_list(str(cpus)) for cpus in cpu_lists))
