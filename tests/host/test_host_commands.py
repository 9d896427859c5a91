import json

import pytest
import typer

from deltafold.functional.core.errors import InputError
from deltafold.runtime.cli.host import affinity, irq
from deltafold.runtime.system.host import machine as machine_module
from deltafold.runtime.system.host.cpu_sets import cpu_mask
from support.mock_hosts import INTERLEAVED, TWO_DIES, mock_machine, write_files

UNTOUCHED = "ffffffff,ffffffff"


@pytest.fixture(autouse=True)
def use_host(tmp_path, monkeypatch):
    """The commands only ever see a mock host, so no test can reach this machine's interrupts."""

    def use(dies, **options):
        machine = mock_machine(tmp_path / "host", dies, **options)
        monkeypatch.setattr(machine_module, "Machine", lambda: machine)
        return machine

    use([])
    return use


def changed_masks(machine):
    masks = {number: machine.read(f"proc/irq/{number}/smp_affinity") for number in machine.numbers_in("proc/irq")}
    return {number: mask for number, mask in masks.items() if mask != UNTOUCHED}


def test_masks_come_in_groups_of_32():
    assert [cpu_mask(cpu) for cpu in (0, 31, 32, 68)] == [
        "00000001",
        "80000000",
        "00000001,00000000",
        "00000010,00000000,00000000",
    ]


def test_irq_prints_a_plan_and_changes_nothing(use_host, capsys):
    machine = use_host(INTERLEAVED)
    irq(as_json=True)
    routes = json.loads(capsys.readouterr().out)["routes"]
    assert [route["cpu"] for route in routes[::2]] == [144, 0, 156, 12, 96, 48, 108, 60]
    assert [(route["irq"], route["cpu"]) for route in routes[:4]] == [(2000, 144), (2001, 145), (1900, 0), (1901, 1)]
    irq()
    assert "Nothing was changed" in capsys.readouterr().out
    assert not changed_masks(machine)


def test_irq_applies_an_exported_binding_to_its_own_interrupts_alone(use_host, tmp_path, capsys):
    machine = use_host(TWO_DIES, environ={"ASCEND_RT_VISIBLE_DEVICES": "2,3"})
    affinity(out=tmp_path / "binding.json")
    assert capsys.readouterr().out.splitlines()[2].split() == ["1", "npu:1", "0000:2e:00.0", "20-21", "22-39"]
    irq(binding=tmp_path / "binding.json", apply=True)
    assert changed_masks(machine) == {1800: "00000001", 1801: "00000002", 1700: "00100000", 1701: "00200000"}


def test_irq_reports_what_it_could_not_do(use_host, caplog, capsys):
    machine = use_host(TWO_DIES)
    write_files(machine.root, {"proc/812/comm": "irqbalance"})
    (machine.root / "sys/bus/pci/devices/0000:ab:00.0/msi_irqs/2000").unlink()
    (machine.root / "proc/irq/1900/smp_affinity").unlink()
    (machine.root / "proc/irq/1900").rmdir()
    with pytest.raises(typer.Exit):
        irq(apply=True)
    assert "Bound 5 of 6" in capsys.readouterr().out
    for warning in ("No interrupt binding for npu:0", "Cannot write /proc/irq/1900", "irqbalance is running"):
        assert warning in caplog.text


def test_a_host_without_npus_is_no_error_until_a_file_is_wanted(use_host, tmp_path, capsys):
    use_host([], tables={"": None})
    affinity(device="npu")
    irq()
    assert capsys.readouterr().out.count("found") == 2
    with pytest.raises(InputError, match="nothing to write"):
        affinity(device="npu", out=tmp_path / "binding.json")
