"""Take a Triton launch through Ascend's compiler: Python -> Triton IR -> linalg -> HIVM with its buffers placed.

The last step, to a device binary, needs CANN. These functions use triton-ascend's internals, at the pinned version.
"""

import importlib.util
import math
import re
import subprocess
import tempfile
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, mangle_type

from deltafold.functional.backends.triton import launch

TARGETS = {"910B": "Ascend910B3", "A3": "Ascend910_9382"}
MOST_PROGRAMS = 65535


@dataclass(frozen=True)
class Variant:
    """What the compiler sees of a launch. Launches that agree on it share one binary."""

    kernel: JITFunction
    types: tuple[tuple[str, str], ...]
    constants: tuple[tuple[str, object], ...]  # declared ones, None, and integers equal to 1

    def __str__(self):
        return f"{self.kernel.__name__}({', '.join(f'{name}={value}' for name, value in self.constants)})"


@dataclass(frozen=True)
class Launch:
    variant: Variant
    grid: tuple[int, int, int]
    arguments: dict[str, object]  # those that are passed at run time


@dataclass(frozen=True)
class Lowered:
    ttir: str
    linalg: str


@contextmanager
def intercepted(handle):
    """Give every Triton launch to `handle` instead of a device."""

    def submit(kernel, grid, args, keywords):
        # A keyword that the kernel does not declare, such as num_warps or cache_results, is a TypeError here.
        bound = kernel.signature.bind(*args, **keywords)
        bound.apply_defaults()
        values = bound.arguments
        ones = _backend().get_attrs_descriptor(kernel.params, list(values.values())).get_constants()
        fixed = [p.name for p in kernel.params if p.is_constexpr or p.num in ones or values[p.name] is None]
        types = {p.name: p.annotation_type or _type_of(values[p.name]) for p in kernel.params if not p.is_constexpr}
        variant = Variant(kernel, tuple(types.items()), tuple((name, values[name]) for name in fixed))
        sizes = (*grid, 1, 1)[:3]
        assert 0 < math.prod(sizes) <= MOST_PROGRAMS, f"{variant} is launched on a grid of {sizes}"
        handle(Launch(variant, sizes, {name: value for name, value in values.items() if name not in fixed}))

    with mock.patch.object(launch, "submit", submit):
        yield


def _type_of(value):
    return "*i8" if value is None else mangle_type(value)


@cache
def _backend():
    return make_backend(GPUTarget("npu", TARGETS["910B"], 0))  # the front end is the same for every target


def rerun_after_a_crash(run_tool, *args, **keywords):
    """triton-adapter-opt can die of SIGSEGV on IR that it accepts at other times, for a cause that is not known. So it
    gets a second run after a crash. A rejection, or a second crash, is raised."""
    try:
        return run_tool(*args, **keywords)
    except subprocess.CalledProcessError as error:
        if error.returncode > 0:
            raise
        warnings.warn(f"{error} It is run again.", stacklevel=2)
    return run_tool(*args, **keywords)


@cache
def lower(variant):
    backend, stages, context = _backend(), {}, ir.context()
    options = backend.parse_options({})
    backend.add_stages(stages, options)
    ir.load_dialects(context)
    source = ASTSource(variant.kernel, dict(variant.types), dict(variant.constants))
    metadata = {"target": backend.target, **vars(options)}
    module = stages["ttir"](source.make_ir(options, backend.get_codegen_implementation(), {}, context), metadata)
    try:
        return Lowered(str(module), rerun_after_a_crash(stages["ttadapter"], module, metadata))
    except subprocess.CalledProcessError as error:
        said = [line for line in error.stderr.decode().splitlines() if not re.search("warning:|note:", line)]
        raise AssertionError(f"Ascend's front end rejects {variant}: {' '.join(said)[:1000]}") from None


def hivm_problem(variant, target):
    """Why the kernel does not reach HIVM at the first attempt; None if it does."""
    tool = Path(importlib.util.find_spec("ascendnpuir").origin).parent / "bin" / "bishengir-compile"
    passes = ["auto-multi-buffer", "auto-bind-sub-block", "hfusion-compile", "hivm-compile", "triton-kernel-compile"]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "kernel.mlir").write_text(re.sub(r', mix_mode = "\w+"', "", lower(variant).linalg))
        command = [tool, "kernel.mlir", f"--target={TARGETS[target]}", "--save-temps=stages", "-o", "kernel"]
        command += [f"--enable-{name}=true" for name in passes]
        # Without CANN's last tool the exit status is always a failure; the saved module tells.
        log = subprocess.run(command, cwd=scratch, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
        reached = Path(scratch, "stages", "module.hivm.opt.mlir").exists()
    if reached:
        return "fits only after a retry with optimisations switched off" if "retrying" in log else None
    if full := re.search(r"(\w+) overflow, requires (\d+) bits while (\d+) bits", log):
        return f"overflows {full[1]}: {int(full[2]) // 8192} KiB of {int(full[3]) // 8192}"
    return "does not compile: " + "; ".join(dict.fromkeys(re.findall(r"error: (.*)", log)) or [log])[:1000]
