"""Parsers for `npu-smi`. Its tables differ between generations; what is not understood is left out of the result."""

import re
from contextlib import suppress

from .cpu_sets import parse_cpu_list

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
