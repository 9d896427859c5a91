"""What this machine has, which implementation serves each operator, and the report of whether they are right."""

import logging
import os
import platform
import shutil
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from ... import __version__
from ... import functional as F
from ...functional.core import dispatch
from ..settings import checked_number
from ..system import launch
from ..system.devices import choose_device, device_count, device_module, device_name
from .checks import FAILED, NO_KERNEL, NOT_CHECKED, PASSED, Check, run_checks
from .collective_checks import check_collectives

_PACKAGES = ("torch", "triton", "torch_npu", "triton-ascend", "numpy", "safetensors", "tokenizers", "huggingface_hub")
_CANN_PACKAGES = ("pybind11", "attrs", "cffi", "cython", "decorator", "protobuf", "psutil", "scipy", "sympy")
_NPU_PROGRAMS = ("npu-smi", "bishengir-compile", "bisheng", "g++", "clang++")
_VARIABLE_PREFIXES = (
    *("CUDA_VISIBLE_", "NCCL_", "PYTORCH_", "TRITON_", "GLOO_", "OMP_NUM_", "CPU_AFFINITY_"),
    *("ASCEND_", "HCCL_", "ACLNN_", "TASK_QUEUE_", "MULTI_STREAM_"),
)


def diagnose(
    device: str = "auto", backend: str = "auto", dtype: str = "bfloat16", check: bool = False, *, nproc: int = 1
) -> dict[str, Any]:
    """What `deltafold doctor --json` prints.

    Args:
        device: The one to describe and check.
        backend: The back end whose operators are checked.
        dtype: What the checks compute in: bfloat16 or float32.
        check: Whether to add `checks`, and their overall `status`: "passed", "failed" or "not checked".
        nproc: The ranks to start for checking the collectives. Ranks that torchrun started are used as they are.
    """
    check_nproc(check, nproc, device)
    report = survey(device, backend)
    if not check:
        return report
    results = list(all_checks(report, device, backend, dtype, nproc))
    status = overall_status(report, results)
    checks = [
        asdict(result)
        | {"passed": result.status in (PASSED, NO_KERNEL), "skipped": result.status in (NOT_CHECKED, NO_KERNEL)}
        for result in results
    ]
    summary = {"status": status, "passed": status == PASSED, "skipped": sum(check["skipped"] for check in checks)}
    return {**report, "dtype": dtype, "checks": checks, **summary}


def check_nproc(check: bool, nproc: int, device: str) -> None:
    """Refuse a number of ranks that has nothing to check, or that this host cannot start."""
    if nproc == 1:
        return
    if not check:
        raise F.InputError("--nproc starts ranks to check their collectives. Add --check.")
    launch.must_start(checked_number("--nproc", nproc, int, least=1), None, device)


def all_checks(report: dict[str, Any], device: str, backend: str, dtype: str, nproc: int) -> Iterator[Check]:
    """Those of the surveyed device, which is the CPU if `auto` met a broken stack; then those of the ranks' devices."""
    yield from run_checks(report["device"], backend, dtype)
    if launch.rank_count(nproc) == 1:
        return
    try:
        started = launch.were_started()
        yield from check_collectives(device) if started else launch.spawn(nproc, check_collectives, device)
    except Exception:
        yield Check("the ranks' mesh", 0.0, failure=traceback.format_exc(-4).rstrip())


def overall_status(report: dict[str, Any], results: Iterable[Check]) -> str:
    """A note in the `report` says that a device or a part of its back end did not load, which is then not checked."""
    statuses = {result.status for result in results}
    if FAILED in statuses:
        return FAILED
    return NOT_CHECKED if NOT_CHECKED in statuses or report["notes"] else PASSED


def survey(device_choice: str, backend: str) -> dict[str, Any]:
    """Versions, devices and operators. A broken accelerator stack is reported here, not raised."""
    F.Run(backend)
    with _collected_warnings() as notes:
        devices = [name for kind in ("npu", "cuda") for name in _devices(kind, notes)]
        device = choose_device("cpu" if device_choice == "auto" and notes else device_choice)
        if backend == "auto" and (lack := dispatch.native_lack(device.type)):
            notes.append(lack)
            backend = "reference"
        served_by = dispatch.resolve(backend, device.type)
        tuned = dispatch.implementations(served_by, device.type)
    return {
        "versions": {
            "deltafold": __version__,
            "python": platform.python_version(),
            "system": platform.platform(),
            **{name: _version(name) for name in _PACKAGES},
            "cuda": torch.version.cuda,
            **(_npu_stack() if _version("torch_npu") else {}),
        },
        "environment": {
            name: value for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLE_PREFIXES)
        },
        "devices": {**dict(devices), "cpu": device_name(torch.device("cpu"))},
        "device": str(device),
        "backend": served_by,
        "operators": {name: served_by if name in tuned else "reference" for name in sorted(dispatch.REFERENCES)},
        "notes": notes,
    }


def _npu_stack() -> dict[str, str | None]:
    """CANN's folder, whose name has its version, and the packages and programs that it and triton-ascend need."""
    home = os.environ.get("ASCEND_HOME_PATH")
    packages = {name: _version(name) for name in _CANN_PACKAGES}
    programs = {name: shutil.which(name) for name in _NPU_PROGRAMS}
    return {"CANN": home and str(Path(home).resolve()), **packages, **programs}


def _devices(kind: str, notes: list[str]) -> list[tuple[str, str]]:
    try:
        found = [torch.device(kind, index) for index in range(device_count(kind))]
        sizes = [device_module(device).get_device_properties(device).total_memory for device in found]
    except (F.InputError, RuntimeError) as error:
        notes.append(str(error))
        return []
    return [(str(d), f"{device_name(d)}, {size / 2**30:.0f} GiB") for d, size in zip(found, sizes, strict=True)]


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@contextmanager
def _collected_warnings() -> Iterator[list[str]]:
    """Take the log's warnings into the report, such as those of a back end that loads only in part."""
    notes: list[str] = []

    def divert(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            notes.append(record.getMessage())
        return False

    dispatch.log.addFilter(divert)
    try:
        yield notes
    finally:
        dispatch.log.removeFilter(divert)
