"""Linux's two notations for a set of CPUs."""

import re
from collections.abc import Iterable
from itertools import groupby

_RANGE = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")  # Linux has at most 8,192 CPUs


def parse_cpu_list(text: str) -> tuple[int, ...]:
    """`"0-2,8"` -> `(0, 1, 2, 8)`. Raises ValueError on anything else."""
    mask = 0
    for part in text.split(",") if text.strip() else ():
        match = _RANGE.fullmatch(part.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise ValueError(f"{text.strip()!r} is not a CPU list such as '0-23,48-71'")
        mask |= (1 << span.stop) - (1 << span.start)
    return tuple(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1)


def format_cpu_list(cpus: Iterable[int]) -> str:
    """`(0, 1, 2, 8)` -> `"0-2,8"`."""
    runs = [[cpu for _, cpu in run] for _, run in groupby(enumerate(sorted(cpus)), key=lambda at: at[1] - at[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def cpu_mask(cpu: int) -> str:
    """What `smp_affinity` takes for one CPU: 32-bit hexadecimal groups, the highest first."""
    return ",".join([f"{1 << cpu % 32:08x}", *["00000000"] * (cpu // 32)])
