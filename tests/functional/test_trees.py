from collections import OrderedDict, namedtuple

import pytest
import torch
from torch.utils import _pytree

from deltafold import functional as F
from deltafold.functional.core import params as parameters
from deltafold.functional.ops.lora import LowRank


def nested():
    return {"embed": torch.ones(2), "layers": [{"w": torch.ones(3), "b": torch.ones(1)}, {"w": torch.ones(4)}]}


def test_paths_name_every_leaf_in_order():
    names = ["embed", "layers.0.w", "layers.0.b", "layers.1.w"]
    assert list(F.tree.paths(nested())) == names
    assert F.tree.leaves(F.tree.map_with_path(lambda path, _: path, nested())) == names


def test_trees_are_those_of_torch():
    pair = namedtuple("Pair", "left right")(torch.ones(1), LowRank(0, 1.0))
    whole = {
        "spec": LowRank(4, 2.0),
        3: [pair, LowRank(8, 2.0), None],
        "more": OrderedDict(a=nested(), b=(), c={}, d=5),
    }
    leaves, structure = F.tree.flatten(whole)
    expected, expected_structure = _pytree.tree_flatten(whole)
    for found in leaves, F.tree.leaves_like(structure, whole), F.tree.paths(whole).values():
        assert list(map(id, found)) == list(map(id, expected))
    numbers = range(len(leaves))
    assert F.tree.unflatten(structure, numbers) == _pytree.tree_unflatten(numbers, expected_structure)
    assert list(F.tree.paths(whole))[:3] == ["3.0.left", "3.2", "more.a.embed"]


def test_static_values_must_be_equal_but_need_not_be_the_same_object():
    first = {"x": 1, "spec": LowRank(0, 1.0)}
    assert F.tree.map(max, first, {"x": 2, "spec": LowRank(0, 1.0)}) == {**first, "x": 2}
    for other in LowRank(0, 2.0), None, torch.ones(1):
        with pytest.raises(F.InputError, match="different structures"):
            F.tree.map(max, first, {"x": 2, "spec": other})


def test_map_pairs_leaves_by_key_and_not_by_order():
    assert F.tree.map(lambda a, b: a - b, {"x": 5, "y": [7]}, {"y": [1], "x": 2}) == {"x": 3, "y": [6]}


@pytest.mark.parametrize(
    "other", [{"x": 1}, {"x": 1, "z": [1]}, {"x": 1, "y": [1, 2]}, {"x": 1, "y": 1}, {"x": 1, "y": None}]
)
def test_map_refuses_another_structure(other):
    with pytest.raises(F.InputError, match="different structures"):
        F.tree.map(max, {"x": 1, "y": [1]}, other)


@pytest.mark.parametrize("chosen", [(), ("embed",), ("layers.1.w",), ("layers.0.b", "embed"), F.tree.paths(nested())])
def test_merge_undoes_partition_without_copies(chosen):
    whole = nested()
    first, second = F.tree.partition(lambda path, _: path in chosen, whole)
    assert set(F.tree.paths(first)) == set(chosen)
    assert set(F.tree.paths(second)) == set(F.tree.paths(whole)) - set(chosen)
    assert all(F.tree.leaves(F.tree.map(lambda a, b: a is b, whole, F.tree.merge(first, second))))


def test_partition_looks_inside_tuples():
    first, second = F.tree.partition(lambda path, _: path == "pair.1", {"pair": (1, 2)})
    assert (F.tree.paths(first), F.tree.paths(second)) == ({"pair.1": 2}, {"pair.0": 1})
    assert F.tree.merge(first, second) == {"pair": (1, 2)}


def test_a_partition_can_be_differentiated():
    trained, frozen = F.tree.partition(lambda path, _: path == "layers.1.w", nested())
    grads = torch.func.grad(lambda own: 3 * sum(x.sum() for x in F.tree.leaves(F.tree.merge(own, frozen))))(trained)
    torch.testing.assert_close(F.tree.paths(grads), {"layers.1.w": torch.full((4,), 3.0)})


def test_merge_names_a_leaf_that_both_sides_have():
    with pytest.raises(F.InputError, match=r"layers\.1\.w"):
        F.tree.merge(nested(), {"layers": [{}, {"w": torch.ones(4)}]})


def test_initial_values_depend_on_the_seed_and_the_path_alone():
    leaf = F.Param((30, 20), ("mlp", "embed"), F.normal(2.0))
    both = F.init({"a": leaf, "b": leaf}, seed=1)
    assert torch.equal(both["b"], F.init({"b": leaf}, seed=1)["b"])
    assert not torch.equal(both["a"], both["b"])
    assert not torch.equal(both["a"], F.init({"a": leaf}, seed=2)["a"])
    assert both["a"].std() == pytest.approx(2.0, rel=0.1)
    F.testing.assert_pure(F.init, {"a": leaf})


def test_any_rows_can_be_drawn_alone(monkeypatch):
    monkeypatch.setattr(parameters, "BLOCK_ELEMENTS", 80)
    leaf = F.Param((30, 20), ("mlp", "embed"))
    whole = F.init({"w": leaf})["w"]
    assert len(whole.unique(dim=0)) == 30
    for start, stop in (0, 3), (3, 17), (29, 30), (8, 8):
        assert torch.equal(leaf.draw(0, "w", start, stop), whole[start:stop])


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_pinned_dtype_is_kept(device):
    spec = [F.Param((2,), (None,)), F.Param((2,), (None,), dtype=torch.float32)]
    assert [x.dtype for x in F.init(spec, dtype=torch.bfloat16, device=device)] == [torch.bfloat16, torch.float32]


def test_a_param_must_describe_its_shape():
    with pytest.raises(F.InputError, match="axis name"):
        F.Param((2, 3), ("embed",))
    with pytest.raises(F.InputError, match="do not add up"):
        F.Param((4, 3), ("mlp", "embed"), parts=(F.Part("up", 3),))
