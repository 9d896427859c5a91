"""Let `--nproc` and `runtime.spawn` start NCCL ranks that all use the first GPU.

NCCL refuses two ranks on one device of one host. So each rank claims a host of its own, and they talk through sockets
on the loopback interface. Streams, the order of collectives and graph capture are as on several GPUs; the speed is not.
"""

import faulthandler
import os
import sys
import time
from contextlib import contextmanager
from unittest import mock

import torch

from deltafold.runtime.system import launch
from support.ranks import quick_start

LOOPBACK_ONLY = {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}


@contextmanager
def ranks_on_one_card(seconds):
    """A rank that still runs `seconds` from now prints its threads' stacks and exits, which stops the others too."""
    deadline = time.time() + seconds
    real_spawn = launch.spawn

    def spawn(nproc, function, *args):
        return real_spawn(nproc, _as_a_host_of_its_own, dict(os.environ), deadline, function, args)

    with quick_start(), mock.patch.object(launch, "spawn", spawn), _enough_devices():
        yield


def _enough_devices():
    return mock.patch.object(launch, "device_count", lambda kind: sys.maxsize)


def _as_a_host_of_its_own(environment, deadline, function, args):
    faulthandler.dump_traceback_later(max(deadline - time.time(), 0.1), exit=True, file=sys.__stderr__)
    os.environ.update(environment | LOOPBACK_ONLY, NCCL_HOSTID=f"host-{os.environ['RANK']}", LOCAL_RANK="0")
    torch.set_num_threads(1)
    with _enough_devices():
        return function(*args)
