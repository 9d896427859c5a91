"""Compile for a GPU without one. Run in a process where TRITON_INTERPRET is not set.

with compiling(86) as compiled:
    ...  # call operators on meta tensors with F.Run("triton"); nothing runs
compiled[0].name, .shared, .resources()
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from deltafold.functional.backends.triton import launch
from deltafold.functional.backends.triton.gpus import HOPPER
from support.architectures import architecture


def target(capability):
    return GPUTarget("cuda", capability, 32)


@dataclass
class Compiled:
    name: str
    constants: dict
    grid: tuple
    arguments: dict
    build: Callable

    @cached_property
    def binary(self):
        return self.build()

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


def call_without_interpreter(function, *args):
    """Call a test module's function in a process of its own, because Triton chooses its mode once."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    code = f"import runpy, sys; sys.path.append(sys.argv[1]); runpy.run_path(sys.argv[2])[sys.argv[3]](*{args!r})"
    command = [sys.executable, "-c", code, Path(__file__).parents[1], function.__code__.co_filename, function.__name__]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@contextmanager
def compiling(capability=HOPPER):
    """Yields a list that gains an entry for each launch that the GPU would have to compile anew.

    An entry is compiled when its `binary` is first read.
    """
    backend, binders, seen, compiled = make_backend(target(capability)), {}, set(), []

    def submit(kernel, grid, args, constants):
        if kernel not in binders:
            binders[kernel] = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, options = binders[kernel](*args, **constants)
        key = (kernel, str(specialization), str(options))
        if key in seen:
            return
        seen.add(key)
        options, *parts = kernel._pack_args(backend, constants, bound, specialization, options)
        build = partial(triton.compile, ASTSource(kernel, *parts), target=backend.target, options=options.__dict__)
        compiled.append(Compiled(kernel.__name__, constants, grid, bound, build))

    with architecture(capability), mock.patch.object(launch, "submit", submit):
        yield compiled
