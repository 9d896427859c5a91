import os
import socket
from datetime import timedelta
from unittest import mock

import pytest

from deltafold import runtime
from deltafold.parallel.comm.collectives import Group
from deltafold.parallel.comm.mesh import Mesh
from deltafold.parallel.comm.network import set_network_defaults
from deltafold.runtime.system import devices
from deltafold.runtime.training import train_step
from support.ranks import on_ranks

HALF_AN_HOUR = timedelta(minutes=30)


@pytest.fixture(autouse=True)
def host(monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: list(enumerate(["lo", "eth0", "eth1", "bond0"], 1)))
    with mock.patch.dict(os.environ):
        for name in [name for name in os.environ if name.startswith(("GLOO_", "HCCL_", "NCCL_"))]:
            del os.environ[name]
        yield


@pytest.mark.parametrize(("device", "variable"), [("npu", "HCCL_SOCKET_IFNAME"), ("cuda", "NCCL_SOCKET_IFNAME")])
@pytest.mark.parametrize(
    ("choice", "expected"),
    [("eth1", "eth1"), ("=ib0,eth0", "eth0"), ("bond", "bond0"), ("=bond", None), ("eth", None), ("^lo", None)],
)
def test_gloo_takes_the_interface_that_is_named_for_certain(device, variable, choice, expected):
    os.environ[variable] = choice
    set_network_defaults(device, HALF_AN_HOUR)
    assert os.environ.get("GLOO_SOCKET_IFNAME") == expected


@pytest.mark.parametrize(("minutes", "seconds"), [(30, "1800"), (1, "120"), (600, "7200")])
def test_hccl_waits_as_long_as_the_mesh_within_its_range(minutes, seconds):
    set_network_defaults("npu", timedelta(minutes=minutes))
    assert os.environ["HCCL_CONNECT_TIMEOUT"] == seconds


def test_the_users_values_stay(monkeypatch):
    given = {"HCCL_CONNECT_TIMEOUT": "600", "HCCL_SOCKET_IFNAME": "eth0", "GLOO_SOCKET_IFNAME": "eth1"}
    os.environ.update(given, TASK_QUEUE_ENABLE="0")
    set_network_defaults("npu", HALF_AN_HOUR)
    monkeypatch.setattr(devices, "device_count", lambda kind: 0)
    with pytest.raises(ValueError, match="no npu device"):
        devices.choose_device("npu")
    assert given.items() <= os.environ.items()
    assert (os.environ["TASK_QUEUE_ENABLE"], os.environ["ACLNN_CACHE_LIMIT"]) == ("0", "100000")


@on_ranks(2)
def test_ranks_meet_on_the_host_between_loading_and_their_first_collective(tmp_path):
    events = []

    def noting(owner, name):
        real = getattr(owner, name)
        return mock.patch.object(
            owner, name, lambda *args, **keywords: (events.append(name), real(*args, **keywords))[1]
        )

    with noting(train_step, "load_weights"), noting(Mesh, "host_barrier"), noting(Group, "_start"):
        runtime.train(runtime.Settings(steps=1, seq_len=16, batch=1, out=tmp_path / "run", device="cpu"))
    assert events[:2] == ["load_weights", "host_barrier"] and "_start" in events
