"""Tests of the kernels that only Hopper runs."""

from contextlib import contextmanager
from importlib import import_module
from unittest import mock

import pytest

from deltafold.functional.backends.triton.gpus import HOPPER, gpu_of


@contextmanager
def reached_on_hopper(device, module, function):
    """Skips the test on other devices. On Hopper it records the calls of a kernel's launcher, and expects some."""
    if device.type != "cuda" or gpu_of(device).capability != HOPPER:
        pytest.skip("these kernels run only on an H100 or H200")
    kernels = import_module(f"deltafold.functional.backends.cuda.kernels.{module}")
    with mock.patch.object(kernels, function, wraps=getattr(kernels, function)) as kernel:
        yield kernel
    assert kernel.called
