import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from deltafold.functional.core.errors import InputError
from deltafold.runtime.system.host.affinity import Binding, Share, plan_binding
from deltafold.runtime.system.host.binding_file import read_binding, write_binding
from deltafold.runtime.system.host.cpu_sets import format_cpu_list, parse_cpu_list
from support.mock_hosts import INTERLEAVED, PAIRED, TWO_DIES, Die, cards, mock_machine, topology_table, write_files

FIXTURE = Path(__file__).parents[1] / "fixtures" / "affinity-v1.json"


def cores(machine, devices=None, device_type="npu"):
    """Each rank's whole share, interrupt cores included."""
    return [format_cpu_list(s.cpus + s.irq_cpus) for s in plan_binding(device_type, devices, machine).shares]


@pytest.mark.parametrize("sysfs", [True, False], ids=["sysfs", "topology-table"])
@pytest.mark.parametrize(
    ("dies", "expected"),
    [
        (PAIRED, ["144-155", "156-167", "96-107", "108-119", "0-11", "12-23", "48-59", "60-71"]),
        (INTERLEAVED, ["144-155", "0-11", "156-167", "12-23", "96-107", "48-59", "108-119", "60-71"]),
        (TWO_DIES, ["80-99", "100-119", "0-19", "20-39"]),
    ],
)
def test_ranks_split_the_cores_of_their_own_node(tmp_path, caplog, dies, expected, sysfs):
    tables = {"-t topo": None if sysfs else topology_table(dies, indent="" if dies is INTERLEAVED else "\t   ")}
    assert cores(mock_machine(tmp_path, dies, sysfs=sysfs, tables=tables)) == expected
    assert not caplog.records


def test_a_rank_without_a_neighbour_gets_the_whole_node_less_two_interrupt_cores(tmp_path):
    binding = plan_binding("npu", [2], mock_machine(tmp_path, PAIRED))
    assert binding.shares == (Share(2, "0000:b1:00.0", tuple(range(98, 120)), (96, 97)),)


def test_visible_devices_are_renumbered(tmp_path):
    machine = mock_machine(tmp_path, TWO_DIES, environ={"ASCEND_RT_VISIBLE_DEVICES": "1,2,3"})
    assert cores(machine) == ["80-119", "0-19", "20-39"]


@pytest.mark.parametrize("tables", [{}, {"-m": None}, {"-m": "NPU ID   Chip ID   Chip Name\n4   0   Ascend950\n"}])
def test_a_container_numbers_its_cards_from_zero(tmp_path, tables):
    assert cores(mock_machine(tmp_path, PAIRED[5:7], tables=tables)) == ["0-23", "48-71"]


def test_the_board_table_supplies_a_missing_bus_id(tmp_path):
    board = "\tNPU ID                 : 1\n\tPCIe Bus Info          : 0000:2E:00.0\n\tChip Count   : 2\n"
    tables = {"": None, "-t topo": None, "-t board -i 1 -c 1": board}
    assert cores(mock_machine(tmp_path, TWO_DIES, tables=tables), [3]) == ["0-39"]


def test_a_chip_without_pci_on_a_host_without_numa_gets_every_core(tmp_path, caplog):
    machine = mock_machine(tmp_path, [Die(0, 0, "NA", "")], tables={"-t topo": None}, allowed=range(4))
    write_files(tmp_path, {"sys/devices/system/node/online": "0"})
    assert plan_binding("npu", None, machine).shares == (Share(0, None, (0, 1, 2, 3)),)
    assert not caplog.records


def test_only_allowed_cores_are_given(tmp_path, caplog):
    machine = mock_machine(tmp_path, PAIRED, allowed=[*range(150, 158), 100, 101, 102, 103])
    assert cores(machine, range(5)) == ["150-153", "154-157", "100-103", "100-103", ""]
    assert "npu:4: its cores are 0-23, and this process may use 100-103,150-157" in caplog.text


def test_hardware_threads_of_a_core_stay_with_one_rank(tmp_path):
    machine = mock_machine(tmp_path, cards("0-5,48-53", "0-5,48-53"))
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    write_files(tmp_path, {siblings.format(cpu + half): f"{cpu},{cpu + 48}" for cpu in range(6) for half in (0, 48)})
    assert cores(machine) == ["0-2,48-50", "3-5,51-53"]


def test_gpus_are_found_through_sysfs(tmp_path, monkeypatch):
    gpus = [SimpleNamespace(pci_domain_id=0, pci_bus_id=bus, pci_device_id=0) for bus in (0x91, 0xD1, 0xC1)]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    shares = plan_binding("cuda", None, mock_machine(tmp_path, PAIRED)).shares
    assert [format_cpu_list(share.cpus) for share in shares] == ["0-23", "144-155", "156-167"]


@pytest.mark.parametrize(
    ("trouble", "warning"),
    [
        ({"tables": {"": None, "-m": None}}, "npu-smi is missing or failed"),
        ({"tables": {"": "dcmi module initialize failed", "-m": ""}}, "unknown format"),
        ({"tables": {"-t topo": "NPU0  X  23-0"}, "sysfs": False}, "does not tell which cores"),
        ({"environ": {"ASCEND_RT_VISIBLE_DEVICES": "0,9"}}, "ASCEND_RT_VISIBLE_DEVICES is '0,9'"),
    ],
)
def test_a_silent_host_gives_a_warning_and_no_cores(tmp_path, caplog, trouble, warning):
    assert cores(mock_machine(tmp_path, PAIRED, **trouble), [0, 1]) == ["", ""]
    assert warning in caplog.text


def test_cpu_lists_round_trip():
    assert parse_cpu_list("8,0-2, 10-11\n") == (0, 1, 2, 8, 10, 11)
    assert format_cpu_list([11, 10, 8, 2, 1, 0]) == "0-2,8,10-11"


def test_a_binding_is_read_back_and_never_overwritten(tmp_path):
    binding, path = plan_binding("npu", None, mock_machine(tmp_path, INTERLEAVED)), tmp_path / "binding.json"
    write_binding(binding, path)
    with pytest.raises(InputError, match="exists"):
        write_binding(Binding("npu", ()), path)
    assert read_binding(path) == binding


def test_version_1_stays_readable():
    first = Share(0, "0000:d1:00.0", tuple(range(146, 156)), (144, 145))
    assert read_binding(FIXTURE) == Binding("npu", (first, Share(1, None, ())))


@pytest.mark.parametrize(
    ("top", "rank", "message"),
    [
        ({"version": 2}, {}, "has version 2"),
        ({"format": "other"}, {}, "is not a CPU binding"),
        ({"device_type": "tpu"}, {}, "device_type"),
        ({}, {"cpus": "9-3"}, "rank 0: '9-3' is not a CPU list"),
        ({}, {"cpu": "1"}, "rank 0: expected the keys"),
        ({}, {"device": "0"}, "rank 0: the device '0'"),
        ({}, {"bus_id": "../x"}, "rank 0: the bus id"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, top, rank, message):
    stored = json.loads(FIXTURE.read_text()) | top
    stored["ranks"][0] |= rank
    (tmp_path / "bad.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=f"bad.json.*{message}"):
        read_binding(tmp_path / "bad.json")
