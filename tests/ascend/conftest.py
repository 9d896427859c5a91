"""These tests need the environment of `.ci/ascend-env`. What it lacks is a skip, or with CI=true a failure."""

import os
import shutil
from importlib.util import find_spec

import pytest

NO_PACKAGES = "no triton-ascend, ascendnpu-ir or torch_npu here: run .ci/ascend-env (Linux, Python 3.10 or 3.11)"
NO_MLIR = "Ascend's IR cannot run on the CPU: apt-get install mlir-19-tools libmlir-19 llvm-19"


def give_up(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


class Unavailable(pytest.File):
    def collect(self):
        yield pytest.Function.from_parent(self, name="unavailable", callobj=lambda: give_up(NO_PACKAGES))


def pytest_pycollect_makemodule(module_path, parent):
    if not all(find_spec(name) for name in ("ascendnpuir", "torch_npu", "triton", "triton.backends.ascend")):
        return Unavailable.from_parent(parent, path=module_path)


def pytest_terminal_summary(terminalreporter):
    reports = str([report.longrepr for report in terminalreporter.stats.get("skipped", [])])
    for reason in (NO_PACKAGES, NO_MLIR):
        if reason[-30:] in reports:
            terminalreporter.write_line(f"ASCEND CHECKS SKIPPED: {reason}", yellow=True, bold=True)


@pytest.fixture
def npu(caplog):
    """Make the CPU act as an NPU: `auto` means the Ascend back end, whose kernels run from Ascend's own IR.

    An operator that falls back to its reference fails the test, unless the test clears the log.
    """
    if not shutil.which("mlir-opt-19"):
        give_up(NO_MLIR)
    from support.ascend.cpu_run import run_on_cpu
    from support.ascend.simulation import acting_as_npu

    with acting_as_npu("cpu", run_on_cpu):
        yield
    assert not [record.message for record in caplog.get_records("call") if record.levelname == "WARNING"]
