import importlib
import json
import os
import pickle
from functools import partial

import pytest
import torch
import xxhash

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.runtime.checkpoint import state as saved_states
from deltafold.runtime.checkpoint import torch_checkpointer
from deltafold.runtime.system import checksums
from deltafold.runtime.system.files import NewerVersion
from support.model_folders import read_settings
from support.runs import assert_identical


def test_round_trip_keeps_structure_dtypes_and_plain_values():
    tensors = {
        "layers": [{}, {"w": torch.randn(3, 2).bfloat16().T}],
        "a.b": (torch.tensor(7, dtype=torch.int32), torch.zeros(0, 4)),
        3: torch.tensor([True, False]),
    }
    plain = {"step": 4, "name": "é", "rate": 0.5, "nothing": None}
    runtime.save_state("state", {"tensors": tensors, "plain": plain})
    loaded = runtime.load_state("state")
    assert_identical(loaded["tensors"], tensors)
    assert F.tree.flatten(loaded["tensors"])[1] == F.tree.flatten(tensors)[1] and loaded["plain"] == plain
    assert runtime.load_state("state", into={"plain": dict.fromkeys(plain)}) == {"plain": plain}


def test_into_fills_in_place_and_must_match():
    saved, blank = (models.lora.init(models.preset("tiny"), 1, targets="o_proj", seed=seed) for seed in (0, 1))
    runtime.save_state("state", {"adapter": saved, "x": torch.ones(2)})
    runtime.load_state("state", into={"adapter": blank})
    assert_identical(F.tree.paths(blank), F.tree.paths(saved))
    for into, message in [
        (None, "holds a LowRank"),
        ({"x": torch.ones(3)}, r"'x' is torch.float32 \[2\]"),
        ({"x": torch.ones(2).half()}, "but torch.float16"),
        ({"y": torch.ones(2)}, "'y' is in the tree to fill but not in state"),
        ({"adapter": {}}, "is in state but not in the tree to fill"),
    ]:
        with pytest.raises(F.InputError, match=message):
            runtime.load_state("state", into)


def test_only_a_saved_state_is_replaced(tmp_path):
    for value in 1.0, 2.0:
        runtime.save_state("state", {"x": torch.tensor(value)})
    assert runtime.load_state("state")["x"] == 2 and os.listdir() == ["state"]
    os.rename("state", ".state.replaced")  # as a crash between the two renames leaves it
    assert runtime.load_state("state")["x"] == 2
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine.txt").write_text("keep")
    with pytest.raises(F.InputError, match="holds no saved state"):
        runtime.save_state("notes", {"x": torch.ones(1)})
    with pytest.raises(F.InputError, match="cannot save 'f', a builtin"):
        runtime.save_state("other", {"f": print})
    with pytest.raises(F.InputError, match="cannot write"):
        runtime.save_state("notes/mine.txt/state", {"x": torch.ones(1)})


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def as_first_released(state):
    """Take the checksums out of a saved state, and make it agree with its files' present sizes."""
    manifest = {key: value for key, value in read_settings(state, "state.json").items() if "checksum" not in key}
    manifest["bytes"] = {name: (state / name).stat().st_size for name in manifest["bytes"]}
    (state / "state.json").write_text(json.dumps(manifest))


class SavesAFile:
    def __reduce__(self):
        return torch.save, (0, "ran")


@pytest.mark.parametrize(
    ("payload", "message"),
    [(MakesAFolder(), "mkdir, which is not part of a checkpoint's index"), (SavesAFile(), "metadata is damaged")],
)
def test_the_index_cannot_run_code(tmp_path, payload, message):
    runtime.save_state("state", {"x": torch.ones(2)})
    (tmp_path / "state/.metadata").write_bytes(pickle.dumps(payload))
    as_first_released(tmp_path / "state")
    with pytest.raises(F.InputError, match=message):
        runtime.load_state("state")
    assert not (tmp_path / "ran").exists()


def test_the_index_cannot_point_outside_its_folder(tmp_path):
    runtime.save_state("state", {"x": torch.ones(2)})
    index = tmp_path / "state/.metadata"
    index.write_bytes(index.read_bytes().replace(b"__0_0.distcp", b"../x0.distcp"))
    as_first_released(tmp_path / "state")
    with pytest.raises(F.InputError, match="not one of the saved files"):
        runtime.load_state("state")


def test_renames_inside_the_checkpointer_fail_neither_a_save_nor_a_load(tmp_path, monkeypatch, request):
    from torch.distributed.checkpoint import filesystem, metadata, planner_helpers

    state = {"x": torch.randn(3, 2).bfloat16()}
    runtime.save_state("before", state)
    renamed = [
        (filesystem, "_StorageInfo"),
        (metadata, "_MEM_FORMAT_ENCODING"),
        (torch.serialization, "_get_layout"),
    ]
    for module, name in renamed:  # pickles now give the new name
        monkeypatch.setattr(module, f"{name}2", getattr(module, name), raising=False)
        request.addfinalizer(partial(setattr, getattr(module, name), "__qualname__", name))
        getattr(module, name).__qualname__ = f"{name}2"
    with monkeypatch.context() as patch:
        patch.delattr(planner_helpers, "create_read_items_for_chunk_list")
        importlib.reload(torch_checkpointer)
        runtime.save_state("after", state)
    assert all(f"{name}2".encode() in (tmp_path / "after/.metadata").read_bytes() for _, name in renamed)

    for module, name in renamed:
        monkeypatch.delattr(module, name)
    for folder in "before", "after":
        assert_identical(runtime.load_state(folder), state)


def test_damage_is_named(tmp_path):
    runtime.save_state("state", {"x": torch.ones(2)})
    (shard,) = tmp_path.glob("state/*.distcp")
    shard.write_bytes(shard.read_bytes().replace(torch.ones(2).numpy().tobytes(), bytes(8)))
    with pytest.raises(F.InputError, match=f"state is damaged: .*{shard.name}"):
        runtime.load_state("state", {"x": torch.zeros(2)})
    shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(F.InputError, match=f"state is damaged: .*{shard.name}"):  # not what torch makes of zeros
        runtime.load_state("state")
    as_first_released(tmp_path / "state")
    with pytest.raises(F.InputError, match="state is damaged"):
        runtime.load_state("state")
    shard.unlink()
    with pytest.raises(F.InputError, match=f"{shard.name} is missing"):
        runtime.load_state("state")
    with pytest.raises(F.InputError, match="nowhere is not a whole saved state"):
        runtime.load_state("nowhere")


def test_a_part_of_a_state_is_checked_wherever_it_lies_and_the_rest_is_not_read(tmp_path, monkeypatch):
    for module in checksums, saved_states:
        monkeypatch.setattr(module, "BLOCK_BYTES", 4096)
    state = {"params": torch.randn(5000), "optimizer": torch.randn(5000)}
    runtime.save_state("state", state)
    (shard,) = tmp_path.glob("state/*.distcp")
    sound = shard.read_bytes()
    for name, other in ("params", "optimizer"), ("optimizer", "params"):
        for position in 0, 2500, 4999:
            start = sound.index(state[name].numpy().tobytes()) + 4 * position
            shard.write_bytes(sound[:start] + bytes(4) + sound[start + 4 :])
            with pytest.raises(F.InputError, match=shard.name):
                runtime.load_state("state", {name: torch.zeros(5000)})
            if position == 2500:
                assert torch.equal(runtime.load_state("state", {other: torch.zeros(5000)})[other], state[other])


def test_a_newer_version_is_told_from_a_damaged_digit(tmp_path):
    runtime.save_state("state", {"step": 1})
    manifest = read_settings(tmp_path / "state", "state.json") | {"version": 3}
    (tmp_path / "state/state.json").write_text(json.dumps(manifest))
    with pytest.raises(F.InputError, match=r"state\.json is damaged.*It says version 3") as refusal:
        runtime.load_state("state")
    assert not isinstance(refusal.value, NewerVersion)
    del manifest["checksum"]
    for newer in manifest, checksums.with_checksum(manifest):
        (tmp_path / "state/state.json").write_text(json.dumps(newer))
        with pytest.raises(NewerVersion, match=r"has version 3.*Upgrade"):
            runtime.load_state("state")


def test_no_changed_byte_of_the_manifest_changes_what_is_loaded(tmp_path):
    state = {"x": [torch.ones(2)], "step": 12, "rate": 0.25, "name": "run"}
    runtime.save_state("state", state)
    path = tmp_path / "state/state.json"
    sound = path.read_bytes()
    for position, byte in enumerate(sound):
        path.write_bytes(sound[:position] + bytes([byte ^ 1]) + sound[position + 1 :])
        with pytest.raises(F.InputError, match=r"state\.json"):
            runtime.load_state("state")


def test_files_beside_a_state_are_their_owners_to_change(tmp_path):
    runtime.save_state("state", {"step": 1}, beside=lambda folder: (folder / "notes.txt").write_text("one"))
    (tmp_path / "state/notes.txt").write_text("two")
    assert runtime.load_state("state") == {"step": 1}


def test_keys_that_spell_the_same_path_are_refused():
    for state in {"a.b": 1, "a": {"b": 2}}, {"a/b": [1], "a": {"b": [2, 3]}}:
        with pytest.raises(F.InputError, match="Rename the keys"):
            runtime.save_state("state", state)


def test_a_checksum_covers_every_block_and_is_not_remembered_past_a_write(tmp_path, monkeypatch):
    content = bytearray(checksums.BLOCK_BYTES + 5)
    path = tmp_path / "file"
    monkeypatch.setattr(checksums.time, "time_ns", lambda: 2**62)  # so that the file counts as at rest
    seen = set()
    for position in 0, checksums.BLOCK_BYTES - 1, checksums.BLOCK_BYTES, -1:
        content[position] = 1
        path.write_bytes(content)
        blocks = content[: checksums.BLOCK_BYTES], content[checksums.BLOCK_BYTES :]
        expected = xxhash.xxh3_128_hexdigest(b"".join(map(xxhash.xxh3_128_digest, blocks)))
        os.utime(path, ns=(position + 1, position + 1))
        assert checksums.file_checksums([path]) == [expected]
        seen.add(expected)
    assert len(seen) == 4
