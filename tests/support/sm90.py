"""Compile for an H100 without one. Run in a process where TRITON_INTERPRET is not set.

with compiling() as compiled:
    ...  # call operators on meta tensors with F.Run("triton"); nothing runs
compiled[0].name, .shared, .resources()
"""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from deltafold.functional.backends.triton import launch

TARGET = GPUTarget("cuda", 90, 32)
SHARED_MEMORY = 227 * 1024


@dataclass
class Compiled:
    name: str
    constants: dict
    grid: tuple
    arguments: dict
    binary: object = None

    @property
    def shared(self):
        return self.binary.metadata.shared

    def resources(self):
        """Registers a thread, and bytes spilled to its stack."""
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.binary.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        return tuple(int(re.search(rf"{field}:(\d+)", usage)[1]) for field in ("REG", "STACK"))


def call_without_interpreter(function):
    """Call a test module's function in a process of its own, because Triton chooses its mode once."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    code = "import runpy, sys; sys.path.append(sys.argv[1]); runpy.run_path(sys.argv[2])[sys.argv[3]]()"
    command = [sys.executable, "-c", code, Path(__file__).parents[1], function.__code__.co_filename, function.__name__]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@contextmanager
def compiling(build=True):
    """Yields a list that gains an entry for each launch that a GPU would have to compile anew."""
    backend, seen, compiled = make_backend(TARGET), set(), []

    def submit(kernel, grid, args, constants):
        bound, specialization, options = create_function_from_signature(kernel.signature, kernel.params, backend)(
            *args, **constants
        )
        key = (kernel, str(specialization), str(options))
        if key in seen:
            return
        seen.add(key)
        compiled.append(Compiled(kernel.__name__, constants, grid, bound))
        if build:
            options, signature, folded, attributes = kernel._pack_args(
                backend, constants, bound, specialization, options
            )
            source = ASTSource(kernel, signature, folded, attributes)
            compiled[-1].binary = triton.compile(source, target=TARGET, options=options.__dict__)
            assert compiled[-1].shared <= SHARED_MEMORY, f"{kernel.__name__} needs {compiled[-1].shared} shared bytes"

    with mock.patch.object(launch, "submit", submit):
        yield compiled
