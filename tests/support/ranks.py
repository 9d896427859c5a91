"""Run a test's function on real ranks. They are forked from a server that has imported torch, so starting is cheap."""

import importlib.util
import inspect
import multiprocessing
import os
import sys
from contextlib import contextmanager
from functools import wraps
from unittest import mock

import torch
import torch.distributed as dist

from deltafold.runtime.system import launch

PRELOADED = [
    "deltafold.runtime.system.launch",
    "deltafold.runtime.training.trainer",
    "torch.fx.experimental.symbolic_shapes",
    "torch.distributed.checkpoint",
    "pytest",
]


@contextmanager
def quick_start():
    """Make `runtime.spawn` fork. Such ranks keep the environment and the output streams that the server began with."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    with mock.patch.object(launch, "START_METHOD", "forkserver"):
        yield


def run_on(nproc, function, *args, **kwargs):
    """Rank 0's result of a module-level function of a test file."""
    call = (inspect.getfile(function), function.__name__, dict(os.environ), args, kwargs)
    with quick_start():
        return launch.spawn(nproc, _call, *call)


def on_ranks(nproc):
    """Make the body of a test run on each of `nproc` ranks."""

    def decorate(test):
        @wraps(test)
        def spawning(**kwargs):
            run_on(nproc, test, **kwargs)

        return spawning

    return decorate


def _call(path, name, environment, args, kwargs):
    os.environ.update(environment)
    torch.set_num_threads(1)
    spec = importlib.util.spec_from_file_location("test_module", path)  # pytest's own name for it is not importable
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return inspect.unwrap(getattr(module, name))(*args, **kwargs)


def from_all(value):
    """Every rank's `value`."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
