import errno
import os

import pytest

from deltafold.functional.core.errors import InputError
from deltafold.runtime.system.host import bound_to_device
from deltafold.runtime.system.host.affinity import Binding, Share, plan_binding
from deltafold.runtime.system.host.binding_file import write_binding
from support.mock_hosts import PAIRED, mock_machine, write_files

EVERY_CPU = set(range(192))


@pytest.fixture
def threads(tmp_path, monkeypatch):
    """A mock scheduler: thread id -> its CPUs. Thread 8 had been pinned by someone else."""
    masks = {7: EVERY_CPU, 8: {5}}
    write_files(tmp_path, {f"proc/self/task/{thread}/comm": "python" for thread in masks})
    monkeypatch.setattr(os, "sched_getaffinity", lambda thread: masks[thread or 7], raising=False)
    monkeypatch.setattr(os, "sched_setaffinity", lambda thread, cpus: masks.update({thread: set(cpus)}), raising=False)
    return masks


def test_every_thread_is_bound_and_restored_even_after_an_error(tmp_path, threads):
    with pytest.raises(KeyboardInterrupt), bound_to_device("npu", 1, 8, machine=mock_machine(tmp_path, PAIRED)) as cpus:
        assert threads[7] == threads[8] == set(cpus) == set(range(158, 168))
        threads[9] = threads[7]
        write_files(tmp_path, {"proc/self/task/9/comm": "acl_thread"})
        raise KeyboardInterrupt
    assert threads == {7: EVERY_CPU, 8: {5}, 9: EVERY_CPU}


def test_a_lone_rank_follows_its_device(tmp_path, threads):
    with bound_to_device("npu", 0, 1, device_index=6, machine=mock_machine(tmp_path, PAIRED)):
        assert threads[7] == set(range(50, 72))


@pytest.mark.parametrize(
    ("device_type", "affinity", "environ"),
    [("cpu", "auto", {}), ("npu", "off", {}), ("npu", "auto", {"CPU_AFFINITY_CONF": "2"})],
)
def test_when_nothing_is_bound(tmp_path, threads, caplog, device_type, affinity, environ):
    machine = mock_machine(tmp_path, PAIRED, environ=environ)
    with bound_to_device(device_type, 0, 1, affinity=affinity, machine=machine) as cpus:
        assert cpus == () and threads == {7: EVERY_CPU, 8: {5}}
    assert ("torch_npu binds its own threads" in caplog.text) == bool(environ)


def test_a_refusal_is_a_warning(tmp_path, threads, monkeypatch, caplog):
    def refuse(thread, cpus):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "sched_setaffinity", refuse)
    with bound_to_device("npu", 0, 8, machine=mock_machine(tmp_path, PAIRED)) as cpus:
        assert cpus == ()
    assert "refused cores 146-155 (Operation not permitted)" in caplog.text


def test_a_file_overrides_the_plan_within_the_allowed_set(tmp_path, threads, caplog):
    machine, path = mock_machine(tmp_path, PAIRED), tmp_path / "binding.json"
    write_binding(Binding("npu", (Share(0, None, (1, 2)), Share(1, None, (3, 4, 500)))), path)
    with bound_to_device("npu", 1, 2, affinity=path, machine=machine):
        assert threads[7] == {3, 4}
    assert "names cores 500" in caplog.text
    with (
        pytest.raises(InputError, match="no cores for npu:2"),
        bound_to_device("npu", 0, 3, affinity=path, machine=machine),
    ):
        pass


@pytest.mark.parametrize(("visible", "warns"), [("", False), ("4,5", True), ("unknown", False)])
def test_a_file_that_was_written_for_other_devices_gives_a_warning(tmp_path, threads, caplog, visible, warns):
    write_binding(plan_binding("npu", None, mock_machine(tmp_path, PAIRED)), tmp_path / "binding.json")
    machine = mock_machine(tmp_path, PAIRED, environ={"ASCEND_RT_VISIBLE_DEVICES": visible})
    with bound_to_device("npu", 0, 2, affinity=tmp_path / "binding.json", machine=machine):
        assert threads[7] == set(range(146, 156))
    assert ("Now it is the one at 0000:91:00.0" in caplog.text) == warns


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="Linux only")
def test_the_real_scheduler_binds_and_restores_this_process(tmp_path):
    before = os.sched_getaffinity(0)
    write_binding(Binding("npu", (Share(0, None, (max(before),)),)), tmp_path / "binding.json")
    with bound_to_device("npu", 0, 1, affinity=tmp_path / "binding.json"):
        assert all(os.sched_getaffinity(int(thread)) == {max(before)} for thread in os.listdir("/proc/self/task"))
    assert os.sched_getaffinity(0) == before
