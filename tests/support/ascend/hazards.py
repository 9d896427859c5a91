"""Two mistakes that Ascend's compiler accepts and that leave the CPU's values right, found by reading the Triton IR."""

import re
import subprocess

from triton.backends.ascend.utils import _get_triton_adapter_opt_path

from .compiler import lower, rerun_after_a_crash


def ignored_masks(variant):
    """How many masks Ascend cannot turn into a bounded copy. It then reads, or rewrites, the whole tile."""
    before = lower(variant).ttir
    command = [_get_triton_adapter_opt_path(), "--discrete-mask-access-conversion"]
    after = rerun_after_a_crash(
        subprocess.run, command, input=before, capture_output=True, text=True, check=True
    ).stdout
    masked = re.compile(r"tt\.load %[\w#]+, %|tt\.store %[\w#]+, %[\w#]+, %")
    on_tiles = [line for line in after.splitlines() if " : tensor<" in line]  # a scalar's mask never protects
    return len(masked.findall(before)) - len(masked.findall("\n".join(on_tiles)))


def reused_left_operands(variant):
    """How many dots have a left operand that is read again, though on the device the dot may have overwritten it."""
    lines = lower(variant).ttir.splitlines()
    return sum(_read_again(lines, at) for at, line in enumerate(lines) if "= tt.dot " in line)


def _read_again(lines, dot):
    name = re.search(r"tt\.dot (%[\w#]+)", lines[dot])[1]
    while True:
        definition = re.compile(rf"{re.escape(name.split('#')[0])}(:\d+)? = |{re.escape(name)}: ")
        defined = max(at for at in range(dot) if definition.search(lines[at]))
        depth, use = _depth(lines[defined]), re.compile(rf"{re.escape(name)}\b")
        # A loop's own arguments live in its body; any other value lives to the end of the block that defines it.
        depth += not lines[defined].lstrip().startswith(name.split("#")[0])
        end = next(at for at in range(dot, len(lines)) if _depth(lines[at]) < depth)
        in_later_loop = any(
            re.search(r"scf\.(for|while)", lines[at])
            and all(_depth(x) > _depth(lines[at]) for x in lines[at + 1 : dot + 1])
            for at in range(defined + 1, dot)
        )
        if in_later_loop or any(use.search(line) for line in lines[dot + 1 : end]):
            return True
        if not (view := re.search(r"= tt\.(?:trans|reshape) (%[\w#]+)", lines[defined])):
            return False
        name = view[1]  # a view may share its source's buffer


def _depth(line):
    return len(line) - len(line.lstrip())
