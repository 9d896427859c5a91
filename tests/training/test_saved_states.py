import os
import pickle

import pytest
import torch

from deltafold import functional as F
from deltafold import models, runtime
from support.model_folders import edit_settings, read_settings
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


def test_the_index_cannot_run_code(tmp_path):
    runtime.save_state("state", {"x": torch.ones(2)})
    state, index = tmp_path / "state", pickle.dumps(MakesAFolder())
    (state / ".metadata").write_bytes(index)
    sizes = read_settings(state, "state.json")["bytes"] | {".metadata": len(index)}
    edit_settings(state, "state.json", bytes=sizes)
    with pytest.raises(F.InputError, match="mkdir, which is not part of a checkpoint's index"):
        runtime.load_state(state)
    assert not (tmp_path / "ran").exists()


def test_damage_is_named(tmp_path):
    runtime.save_state("state", {"x": torch.ones(2)})
    (shard,) = tmp_path.glob("state/*.distcp")
    shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(F.InputError, match="state is damaged"):
        runtime.load_state("state")
    shard.unlink()
    with pytest.raises(F.InputError, match=f"{shard.name} is missing"):
        runtime.load_state("state")
    with pytest.raises(F.InputError, match="nowhere is not a whole saved state"):
        runtime.load_state("nowhere")
