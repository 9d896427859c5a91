"""Made-up Ascend hosts: a /proc and /sys in a folder, and an npu-smi that prints tables in the real tool's formats.

Everything here is synthetic. The layouts follow published output, except /proc/interrupts, of which none is public.
"""

from dataclasses import dataclass

from deltafold.runtime.system.host.machine import Machine


@dataclass(frozen=True)
class Die:
    card: int
    die: int
    bus_id: str
    cpus: str


def cards(*cpu_lists):
    return [Die(card, 0, f"0000:{0xD1 - 16 * card:02X}:00.0", cpus) for card, cpus in enumerate(cpu_lists)]


PAIRED = cards("144-167", "144-167", "96-119", "96-119", "0-23", "0-23", "48-71", "48-71")
INTERLEAVED = cards("144-167", "0-23", "144-167", "0-23", "96-119", "48-71", "96-119", "48-71")
TWO_DIES = [
    Die(0, 0, "0000:AB:00.0", "80-119"),
    Die(0, 1, "0000:AD:00.0", "80-119"),
    Die(1, 0, "0000:2C:00.0", "0-39"),
    Die(1, 1, "0000:2E:00.0", "0-39"),
]


def info_table(dies):
    rule = "+" + "=" * 27 + "+" + "=" * 15 + "+" + "=" * 52 + "+ "
    lines = [
        "| npu-smi 25.0.1                   Version: 25.0.1                                               | ",
        "| NPU   Name                | Health        | Power(W)    Temp(C)           Hugepages-Usage(page)| ",
        "| Chip  Phy-ID              | Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)        | ",
        rule,
    ]
    for number, die in enumerate(dies):
        power, physical = "-" if die.die else "95.5", number if dies[-1].die else ""
        lines += [
            f"| {die.card:<6}910B3               | OK            | {power:<12}41                0    / 0            | ",
            f"| {die.die:<6}{physical:<20}| {die.bus_id:<14}| 0           0    / 0          31007/ 65536         | ",
            rule,
        ]
    lines += ["| NPU     Chip              | Process id    | Process name             | Process memory(MB)      | "]
    lines += [
        f"| {card}       0                 | 4711          | python                   | 900 | " for card in (0, 1)
    ]
    return "\n".join(lines) + "\n"


def map_table(dies):
    rows = [("NPU ID", "Chip ID", "Chip Logic ID", "Chip Phy-ID", "Chip Name"), (-1, 0, "-", "-", "Mcu")]
    for number, die in enumerate(dies):
        rows += [(die.card, die.die, number, number, "Ascend 910B3"), (die.card, 2, "-", "-", "Mcu")]
    return "".join("\t" + "".join(f"{cell:<31}" for cell in row).rstrip() + "\n" for row in rows)


def topology_table(dies, indent="\t   "):
    lines = [indent + "".join(f"NPU{die.card:<8}" for die in dies) + "CPU Affinity"]
    for die in dies:
        links = "".join(f"{'X' if other is die else 'HCCS':<11}" for other in dies)
        lines.append(f"NPU{die.card:<8}{links}{die.cpus}")
    return "\n".join(lines) + "\n\nLegend:\n\n  X    = Self\n"


def first_irq(dies, die):
    """Not in card order, as on a real host."""
    return 2000 - 100 * dies.index(die)


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


def mock_machine(root, dies, *, sysfs=True, tables=None, allowed=range(192), environ=None):
    """`tables` replaces npu-smi's answers by their options; None there is a failure of the tool."""
    files = {"sys/devices/system/node/online": "0-7", "sys/devices/system/cpu/online": "0-191"}
    interrupts = ["           CPU0       CPU1", "  11:        907         12     GICv3  30 Level     arch_timer"]
    for die in dies:
        folder, irq = f"sys/bus/pci/devices/{die.bus_id.lower()}", first_irq(dies, die)
        files |= {
            f"{folder}/numa_node": "3" if sysfs else "-1",
            f"{folder}/local_cpulist": die.cpus if sysfs else "0-191",
        }
        for number, name in enumerate(["devdrv_load_irq", "sq_send_trigger_irq", "cq_update_irq"], irq - 1):
            files |= {f"{folder}/msi_irqs/{number}": "msix", f"proc/irq/{number}/smp_affinity": "ffffffff,ffffffff"}
            interrupts.append(f"{number:>4}:          0          5   ITS-MSI 1048{number} Edge      {name}")
    write_files(root, {**files, "proc/interrupts": "\n".join(interrupts)})

    answers = {"": info_table(dies), "-m": map_table(dies), "-t topo": topology_table(dies), **(tables or {})}
    return Machine(root, lambda *command: answers.get(" ".join(command[2:])), environ or {}, frozenset(allowed))
