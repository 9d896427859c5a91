"""Seeded fuzzing: no output of npu-smi stops a run, and any binding file is read or refused by name."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from deltafold.functional.core.errors import InputError
from deltafold.runtime.system.host.affinity import plan_binding
from deltafold.runtime.system.host.binding_file import binding_to_json, read_binding
from support.damage import damaged
from support.mock_hosts import cards, info_table, map_table, mock_machine, topology_table

FIXTURE = Path(__file__).parents[1] / "fixtures" / "affinity-v1.json"
SPLINTERS = ["", "²", "٣", "9" * 5000, "NPU", "null", "true", "  ", *'\0\r\n\t|-,:"[]{} 019']


@pytest.mark.parametrize(("options", "table"), [("", info_table), ("-m", map_table), ("-t topo", topology_table)])
def test_any_output_of_npu_smi_gives_allowed_cores_or_none(tmp_path, options, table):
    dies, allowed = cards("0-5", "6-11"), set(range(10))
    machine, outcomes = mock_machine(tmp_path, dies, sysfs=False, allowed=allowed), set()
    for text in damaged(table(dies), SPLINTERS):

        def run(*command, text=text):
            return text if " ".join(command[2:]) == options else machine.run(*command)

        shares = plan_binding("npu", [0, 1], replace(machine, run=run)).shares
        assert [share.device for share in shares] == [0, 1]
        assert all({*share.cpus, *share.irq_cpus} <= allowed for share in shares)
        outcomes.add(shares)
    assert len(outcomes) > 1


def test_any_binding_is_refused_or_written_back_the_same(tmp_path):
    path, outcomes = tmp_path / "cores.json", set()
    for text in damaged(FIXTURE.read_text(), SPLINTERS):
        path.write_text(text, encoding="utf-8")
        try:
            binding = read_binding(path)
        except InputError as error:
            assert path.name in str(error)
            outcomes.add("refused")
        else:
            path.write_text(binding_to_json(binding))
            assert read_binding(path) == binding
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_binding_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "cores.json").write_text(FIXTURE.read_text(), encoding=encoding, newline="\r\n")
    assert read_binding(tmp_path / "cores.json") == read_binding(FIXTURE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"npu"', "[" * 99999, "levels deep"),
        ('"npu"', json.dumps("n" * (1 << 20)), "larger than 1 MiB"),
        ('"ranks": [', '"ranks": [' + "{}," * 256, "more than 256 ranks"),
        ('"cpus": ""', '"cpus": "", "cpus": "3"', "two different values"),
        ('"device": 1', '"device": true', "not an index"),
        ("146-155", "0-99999", "not a CPU list"),
    ],
    ids=lambda value: value[:20],
)
def test_a_binding_beyond_the_limits_is_refused(tmp_path, old, new, message):
    (tmp_path / "cores.json").write_text(FIXTURE.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        read_binding(tmp_path / "cores.json")
