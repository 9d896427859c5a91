"""Run the linalg that Ascend's front end produces on the CPU, with guard pages round every tensor.

This shows what Ascend's pointer and mask analysis made of a kernel. It shows nothing of HIVM, of the device's
rounding, or of races, since programs run one after another.
"""

import ctypes
import mmap
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

from .compiler import lower

PASSES = """allow-unregistered-dialect convert-elementwise-to-linalg empty-tensor-to-alloc-tensor
    one-shot-bufferize=allow-return-allocs-from-loops convert-linalg-to-loops expand-strided-metadata lower-affine
    convert-scf-to-cf arith-expand=include-bf16 convert-math-to-llvm convert-math-to-libm convert-arith-to-llvm
    finalize-memref-to-llvm convert-func-to-llvm convert-cf-to-llvm convert-index-to-llvm reconcile-unrealized-casts"""
SCALARS = {
    "i1": ("_Bool", ctypes.c_bool),
    "i32": ("int", ctypes.c_int32),
    "u32": ("unsigned", ctypes.c_uint32),
    "i64": ("long", ctypes.c_int64),
    "fp32": ("float", ctypes.c_float),
}
GUARD = 1 << 24  # bytes; wider than any tile's reach

# On-chip buffers come from an arena that each program starts afresh, filled with NaN as the device's hold leftovers.
DRIVER = """
#include <setjmp.h>
#include <signal.h>
#include <string.h>
static char arena[1 << 30] __attribute__((aligned(64))), *top;
static sigjmp_buf trap;
void *__wrap_malloc(size_t size) { top += (size + 63) & ~63ul; return memset(top - ((size + 63) & ~63ul), 0xff, size); }
void __wrap_free(void *buffer) {}
static void on_fault(int signal) { siglongjmp(trap, 1); }
#define MEMREF char *, char *, long, long, long
#define BUFFER(at) at, at, 0, 0, 1
void KERNEL(MEMREF, MEMREF, $types int, int, int, int, int, int);
int launch($parameters int X, int Y, int Z) {
    struct sigaction ours = {.sa_handler = on_fault}, theirs;
    sigaction(SIGSEGV, &ours, &theirs);
    int faulted = sigsetjmp(trap, 1);
    for (int i = 0; !faulted && i < X * Y * Z; i++) {
        top = arena + 4096;  // a lock and a workspace come before the kernel's own arguments
        KERNEL(BUFFER(arena), BUFFER(arena), $arguments X, Y, Z, i % X, i / X % Y, i / X / Y);
    }
    sigaction(SIGSEGV, &theirs, 0);
    return faulted;
}
"""


def run_on_cpu(launch):
    """Run twice, with every storage against the guard below it and then above it, and write the results back."""
    tensors = {name: value for name, value in launch.arguments.items() if isinstance(value, torch.Tensor)}
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors.values()}
    types = dict(launch.variant.types)
    for side in ("start", "end"):
        copies = {address: _Guarded(address, storage.nbytes(), side) for address, storage in storages.items()}
        values = [
            ctypes.c_void_p(
                copies[value.untyped_storage().data_ptr()].address + value.storage_offset() * value.itemsize
            )
            if name in tensors
            else SCALARS[types[name]][1](value)
            for name, value in launch.arguments.items()
        ]
        faulted = _build(launch.variant)(*values, *launch.grid)
        assert not faulted, f"{launch.variant} touches memory outside a tensor (guard at the {side})"
    for address, storage in storages.items():
        ctypes.memmove(address, copies[address].address, storage.nbytes())


class _Guarded:
    """A copy of `size` bytes whose start or end borders on pages that may not be touched."""

    def __init__(self, source, size, side):
        usable = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        self.pages = mmap.mmap(-1, GUARD + usable + GUARD, flags=mmap.MAP_PRIVATE)
        base = ctypes.addressof(ctypes.c_char.from_buffer(self.pages))
        self.address = base + GUARD + (usable - size if side == "end" else 0)
        ctypes.memmove(self.address, source, size)
        for guard in (base, base + GUARD + usable):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(GUARD), 0) == 0


@cache
def _build(variant):
    llvm = Path(shutil.which("mlir-opt-19")).resolve().parents[1]
    runtime = next((llvm / "lib").glob("libmlir_c_runner_utils.so*"))  # for strided copies
    linalg = re.sub(r".*(annotation\.mark|gpu\.barrier).*\n", "", lower(variant).linalg)
    kinds = [kind for name, kind in variant.types if name not in dict(variant.constants)]
    scalars = [None if kind.startswith("*") else SCALARS[kind][0] for kind in kinds]
    driver = (
        DRIVER.replace("KERNEL", variant.kernel.__name__)
        .replace("$types", "".join(f"{scalar or 'MEMREF'}, " for scalar in scalars))
        .replace("$parameters", "".join(f"{scalar or 'char *'} a{i}, " for i, scalar in enumerate(scalars)))
        .replace("$arguments", "".join(f"a{i}, " if scalar else f"BUFFER(a{i}), " for i, scalar in enumerate(scalars)))
    )
    link = ["-Wl,--wrap=malloc,--wrap=free,-Bsymbolic,--no-as-needed", f"-Wl,-rpath,{runtime.parent}", runtime, "-lm"]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "kernel.mlir").write_text(linalg)
        Path(scratch, "driver.c").write_text(driver)
        for command in (
            [llvm / "bin/mlir-opt", "kernel.mlir", *(f"--{name}" for name in PASSES.split()), "-o", "llvm.mlir"],
            [llvm / "bin/mlir-translate", "--mlir-to-llvmir", "llvm.mlir", "-o", "kernel.ll"],
            [llvm / "bin/llc", "-O0", "-filetype=obj", "-relocation-model=pic", "kernel.ll", "-o", "kernel.o"],
            ["gcc", "-shared", "-fPIC", "driver.c", "kernel.o", *link, "-o", "kernel.so"],
        ):
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
            assert done.returncode == 0, f"{variant} does not build for the CPU:\n{done.stderr[:2000]}"
        return ctypes.CDLL(f"{scratch}/kernel.so").launch
