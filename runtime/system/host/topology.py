"""Where each visible accelerator sits: its PCI address and the CPUs of its NUMA node.

The tables of `npu-smi` differ between generations, so what is not understood in them is left out of the result.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .cpu_sets import parse_cpu_list
from .machine import Machine

Chip = tuple[int, int]  # card, and die on that card

BUS_ID = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", re.IGNORECASE)


def parse_info(text: str) -> dict[Chip, str | None]:
    """`npu-smi info` -> each chip's PCI address as sysfs spells it, or None for a chip that has none."""
    devices = text.partition("Process id")[0]
    rows = re.findall(r"^\| *(\d{1,9})[^|\n]*\|([^|\n]*)\|", devices, re.MULTILINE)
    # A chip takes two rows: card and health, then die and bus id.
    return {(int(card), int(die)): _bus_id(bus) for (card, _), (die, bus) in zip(rows[::2], rows[1::2], strict=False)}


def parse_map(text: str) -> dict[Chip, int]:
    """`npu-smi info -m` -> each chip's logical id, which is the number that torch_npu knows it by."""
    header, *rows = [re.split(r"\s{2,}|\t", line.strip()) for line in text.strip().splitlines()] or [[]]
    ids = {}
    for row in rows:
        cells = dict(zip(header, row, strict=False))
        card, die, logical = (cells.get(name, "") for name in ("NPU ID", "Chip ID", "Chip Logic ID"))
        if all(re.fullmatch(r"\d{1,9}", cell) for cell in (card, die, logical)):  # management units have dashes
            ids[int(card), int(die)] = int(logical)
    return ids


def parse_topology(text: str) -> dict[int, tuple[int, ...]]:
    """`npu-smi info -t topo` -> the CPUs near each card."""
    near = {}
    for card, cpus in re.findall(r"^ *NPU(\d{1,9})[ \t].*[ \t](\d[\d,-]*)[ \t]*$", text, re.MULTILINE):
        with suppress(ValueError):
            near[int(card)] = parse_cpu_list(cpus)
    return near


def parse_board(text: str) -> str | None:
    """`npu-smi info -t board -i CARD -c DIE` -> the chip's PCI address."""
    line = re.search(r"PCIe Bus Info *:(.*)", text)
    return _bus_id(line[1]) if line else None


def _bus_id(cell: str) -> str | None:
    return cell.strip().lower() if BUS_ID.fullmatch(cell.strip()) else None


class UnknownTopology(Exception):
    """The host does not tell where its devices are. Callers warn and go on."""


@dataclass(frozen=True)
class Place:
    bus_id: str | None
    cpus: tuple[int, ...]  # empty when unknown


def present_device_type(machine: Machine) -> str:
    """Found without starting a device, so that it also works for root, who may have no torch_npu."""
    if machine.run("npu-smi", "info") is not None:
        return "npu"
    import torch

    return "cuda" if torch.cuda.device_count() else "cpu"


def locate_devices(device_type: str, machine: Machine) -> list[Place]:
    """One place a visible device, in torch's order."""
    if device_type == "npu":
        return _locate_npus(machine)
    if device_type == "cuda":
        return [Place(bus_id, _local_cpus(bus_id, machine) or _only_node(machine)) for bus_id in _gpu_bus_ids()]
    raise UnknownTopology(f"a {device_type} device has no cores of its own")


def _locate_npus(machine: Machine) -> list[Place]:
    def ask(*options: str) -> str:
        return machine.run("npu-smi", "info", *options) or ""

    info = ask()
    bus_ids, logical_ids = parse_info(info), parse_map(ask("-m"))
    if not bus_ids and not logical_ids:
        raise UnknownTopology("npu-smi's output has an unknown format" if info else "npu-smi is missing or failed")
    chips = {number: chip for chip, number in logical_ids.items()} or dict(enumerate(sorted(bus_ids)))

    near_card = parse_topology(ask("-t", "topo"))
    places = []
    for card, die in _visible(chips, machine):
        bus_id = bus_ids.get((card, die)) or parse_board(ask("-t", "board", "-i", str(card), "-c", str(die)))
        places.append(Place(bus_id, _local_cpus(bus_id, machine) or near_card.get(card) or _only_node(machine)))
    return places


def _visible(chips: dict[int, Chip], machine: Machine) -> list[Chip]:
    chosen = machine.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    if not chosen:
        return [chips[number] for number in sorted(chips)]
    try:
        return [chips[int(number)] for number in chosen.split(",")]
    except (KeyError, ValueError):
        raise UnknownTopology(
            f"ASCEND_RT_VISIBLE_DEVICES is {chosen!r}, but npu-smi lists the devices {sorted(chips)}"
        ) from None


def _gpu_bus_ids() -> list[str | None]:
    import torch

    devices: list[Any] = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return [
        f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        if hasattr(gpu, "pci_bus_id")
        else None
        for gpu in devices
    ]


def _local_cpus(bus_id: str | None, machine: Machine) -> tuple[int, ...]:
    # Where the node is -1 the kernel does not know, and local_cpulist names every CPU.
    if bus_id and machine.read(f"sys/bus/pci/devices/{bus_id}/numa_node").isdecimal():
        return machine.read_cpus(f"sys/bus/pci/devices/{bus_id}/local_cpulist")
    return ()


def _only_node(machine: Machine) -> tuple[int, ...]:
    """On a host without NUMA, such as most virtual machines, every CPU is near."""
    has_numa = machine.read("sys/devices/system/node/online") not in ("0", "")
    return () if has_numa else machine.read_cpus("sys/devices/system/cpu/online")
