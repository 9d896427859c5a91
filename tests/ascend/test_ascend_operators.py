"""What training and decoding would ask of an NPU: which operators, in which types, how many, and with what waits."""

import sys
import weakref
from functools import cache
from pathlib import Path

import pytest
import torch
import torch_npu
import yaml
from torch.utils._python_dispatch import TorchDispatchMode

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.functional.core.numerics import scramble
from deltafold.functional.optim.step_info import NPU_NORM_BYTES
from deltafold.parallel.comm.collectives import Group
from deltafold.parallel.comm.layout import Layout
from deltafold.runtime.diagnostics.estimates import Estimator
from deltafold.runtime.training.defaults import open_model, with_defaults
from support.ascend import recording as recording_module
from support.ascend import workloads
from support.ascend.recording import on_device, recording
from support.ascend.workloads import META, TRAINING, WAITING


def read_table():
    """Each operator's types, and the name under which torch_npu must have it."""
    lines = Path(recording_module.__file__).with_name("native_operators.txt").read_text().splitlines()
    rows = [line.split(" | ") for line in lines if line and not line.startswith("#")]
    return {names.split()[0]: (set(dtypes.split()), names.split()[-1].rpartition("::")[2]) for names, dtypes, _ in rows}


NATIVE = read_table()


@cache
def registry(release):
    """A wheel's own list of its operators, each with whether it exists only as a legacy graph operator."""
    folder = Path(sys.prefix, "oldest/torch_npu") if release == "oldest" else Path(torch_npu.__file__).parent
    listed = yaml.safe_load((folder / "csrc/aten/npu_native_functions_by_codegen.yaml").read_text())
    entries = [{"func": x} if isinstance(x, str) else x for x in (*listed["supported"], *listed["custom"])]
    return {entry["func"].partition("(")[0]: entry.get("impl_ns") == "acl_op" for entry in entries}


@cache
def recorded(name):
    return (TRAINING | WAITING)[name]()


def not_native(record):
    unknown = {name: dtypes - NATIVE.get(name, (set(),))[0] for name, dtypes in record.dtypes.items()}
    return {name: dtypes for name, dtypes in unknown.items() if dtypes}


@pytest.mark.parametrize("name", TRAINING | WAITING)
def test_every_operator_is_known_to_be_native(name):
    assert not not_native(recorded(name)), "look these up, and add them to native_operators.txt"


def test_a_new_operator_and_a_new_type_are_noticed():
    with recording() as record:
        x = torch.ones(4, dtype=torch.int32, device=META)
        (x >> 1).sort()
    assert not_native(record) == {"aten::__rshift__.Scalar": {"int32"}, "aten::sort": {"int32"}}


@pytest.mark.parametrize("release", ["oldest", "newest"])
def test_the_table_holds_no_legacy_graph_operator(release):
    assert registry("oldest")["__rshift__.Scalar"] and registry("oldest")["npu_apply_adam_w"]
    served = [served_as for name, (_, served_as) in NATIVE.items() if not name.startswith("hccl::")]
    assert not [name for name in served if all(registry(release).get(one, True) for one in name.split("/"))]


@pytest.mark.parametrize("settings", [{"lora_rank": 4, "lora_dropout": 0.1}, {"precision": "lean"}], ids=str)
def test_the_reference_back_end_reaches_no_legacy_graph_operator_either(settings):
    config, batch = workloads.two_blocks("tiny"), workloads.packed(70, 9, row=80)
    record = workloads.training_step(config, batch, backend="reference", **settings)
    assert not [name for name in record.dtypes if registry("oldest").get(name.partition("::")[2])]


def test_hashing_without_shifts_gives_the_same_bits(request):
    counters = torch.cat([torch.randint(-(2**31), 2**31, (9999,)), torch.tensor([-(2**31), -1, 0, 2**31 - 1])]).int()
    expected = scramble(counters)
    request.getfixturevalue("npu")
    assert torch.equal(scramble(counters), expected)


@pytest.mark.parametrize("name", TRAINING)
def test_a_training_step_never_waits_for_the_device(name):
    assert recorded(name).waits == 0


def test_launches_of_the_4b():
    config = models.preset("qwen3.5-4b")
    assert workloads.lora_step(config).launches.total() <= 3500
    assert workloads.token(config).launches.total() <= 470


class Allocations(TorchDispatchMode):
    """`live` is the bytes of the storages that were made inside and still exist; `peak` is the most so far."""

    def __init__(self):
        super().__init__()
        self.live, self.peak, self._counted = 0, 0, weakref.WeakSet()

    def _change(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self._counted |= {x.untyped_storage() for x in on_device([args, kwargs])}
        result = operator(*args, **kwargs or {})
        if "norm" in operator.__name__:  # torch_npu holds a float32 copy of all its inputs meanwhile
            copies = 4 * sum(x.numel() for x in on_device(args) if x.dtype != torch.float32)
            self._change(copies)
            self._change(-copies)
        for storage in (x.untyped_storage() for x in on_device(result)):
            if storage not in self._counted:
                self._counted.add(storage)
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result


def test_the_gradient_norm_takes_bounded_memory():
    grads = workloads.checkpoint(models.preset("qwen3.5-4b")).params
    with recording(), Allocations() as memory:
        F.global_norm(grads)
    assert NPU_NORM_BYTES / 2 < memory.peak < NPU_NORM_BYTES + 4096


def test_the_gradient_norm_in_pieces_is_the_whole_one(npu, monkeypatch):
    monkeypatch.setattr("deltafold.functional.optim.step_info.NPU_NORM_BYTES", 600)
    grads = [torch.randn(shape).bfloat16() for shape in (3, (30, 11), 0, 99, 2, 7)] + [torch.randn(5)]
    expected = torch.cat([x.double().flatten() for x in grads]).norm()
    assert float(F.global_norm(grads)) == pytest.approx(float(expected), rel=1e-6)


def planned(device, **options):
    settings = runtime.Settings(data="data", device=device, mtp_depth=0, **options)
    source = open_model(settings, weights=False)
    return Estimator(source, with_defaults(settings, source, META)).estimate(Layout.parse(None, 1))


@pytest.mark.parametrize("name", ["qwen3.5-4b", "qwen3.5-35b-a3b"])
def test_the_plan_counts_the_activations_that_this_back_end_keeps(name):
    config = models.preset(name)
    params = F.tree.map(torch.Tensor.requires_grad_, workloads.checkpoint(config).params)
    batch = workloads.packed(8192, 8192, row=8192).to(META)
    with recording(), Allocations() as memory:
        hidden = models.hidden(config, params, batch)  # noqa: F841 (it holds what the backward needs)
        kept = memory.live
    plan = planned("npu", model=name, seq_len=8192, batch=2)
    assert plan.memory["activations"] == pytest.approx(kept, rel=0.1)


@pytest.mark.parametrize(("size", "warns"), [(2, False), (3, True), (7, True), (8, False)])
def test_a_group_size_that_hccl_excludes_is_named(size, warns, caplog, monkeypatch):
    monkeypatch.setattr(Group, "_start", lambda group, collective, out, *inputs: lambda: out)
    with recording():
        Group(None, size, 0, False).all_reduce(torch.ones(4, device=META))
        assert not caplog.text
        Group(None, size, 0, False).all_gather(torch.ones(4, device=META))
    assert (f"among {size} ranks" in caplog.text) == warns
