"""Finds addresses that wrap in 32 bits, from a compiled kernel's Triton IR and the arguments of its launch.

Every integer gets an upper bound on its size. One of type i32 whose bound reaches 2 ** 31 may have wrapped, and so may
all that is computed from it. A hash may do that; an address may not.
"""

import math
import re

_VALUE = r"%[\w.#-]+"
_BOUNDS = {
    "arith.addi": sum,
    "arith.muli": math.prod,
    "arith.remsi": min,
    "arith.minsi": min,
    "arith.divsi": lambda bounds: bounds[0] // max(bounds[1], 1),
}


def wrapping_addresses(compiled, largest_loaded):
    """The IR's lines that offset a pointer by such a value. Integers in memory are at most `largest_loaded`."""
    bounds = {f"%{name}": abs(value) for name, value in compiled.arguments.items() if isinstance(value, int)}
    grid, wrapped, faults = dict(zip("xyz", (*compiled.grid, 1, 1), strict=False)), set(), []
    for line in compiled.binary.asm["ttir"].splitlines():
        line = line.split(" loc(")[0].strip()
        if loop := re.search(rf"scf\.for ({_VALUE}) = {_VALUE} to ({_VALUE})", line):
            bounds[loop[1]] = bounds.get(loop[2], 0)
        if not (match := re.fullmatch(rf"({_VALUE}) = (\S+) (.*)", line)):
            continue
        result, operation, rest = match.groups()
        operands = re.findall(_VALUE, rest)
        if operation == "arith.constant":
            bound = int(number[1]) if (number := re.match(r"(?:dense<)?-?(\d+)>? :", rest)) else 0
        elif operation == "tt.make_range":
            bound = int(re.search(r"end = (\d+)", rest)[1])
        elif operation in ("tt.get_program_id", "tt.get_num_programs"):
            bound = grid[rest[0]]
        elif operation == "tt.load":
            bound, operands = largest_loaded, []
        elif operation in ("tt.addptr", "arith.cmpi"):
            if operation == "tt.addptr" and operands[1] in wrapped:
                faults.append(line)
            bound, operands = 1, []
        else:
            bound = _BOUNDS.get(operation, max)([bounds.get(operand, 0) for operand in operands] or [0])
        bounds[result] = bound
        wrapped.discard(result)  # sibling regions reuse names
        if wrapped.intersection(operands) or (bound >= 2**31 and rest.rstrip(">").endswith("i32")):
            wrapped.add(result)
    return faults
