import json
from functools import partial
from unittest import mock

import pytest
import torch

from deltafold import functional as F
from deltafold.functional.core import dispatch
from deltafold.models.testing import layer_calls
from deltafold.parallel.comm.collectives import Group
from deltafold.runtime.diagnostics import checks, collective_checks, doctor
from deltafold.runtime.system import devices
from support.ranks import on_ranks, quick_start

CHECK = "doctor", "--check", "--device", "cpu", "--dtype", "float32"


@pytest.fixture
def tuned(monkeypatch):
    """The table of a back end that serves the CPU here, with small samples."""
    table = {}
    monkeypatch.setattr(dispatch, "implementations", lambda name, device: table if name == "triton" else {})
    monkeypatch.setattr(layer_calls, "samples", partial(layer_calls.samples, lengths=(1, 9), head_dim=8))
    monkeypatch.setattr(checks, "_LENGTHS", (9, 4))
    return table


def test_report_names_every_operator(deltafold, tuned):
    tuned["silu_gate"] = None
    status, out, _ = deltafold("doctor", "--device", "cpu", "--backend", "triton", "--json")
    report = json.loads(out)
    assert status == 0 and report["versions"]["torch"] == torch.__version__
    assert report["operators"] == dict.fromkeys(dispatch.REFERENCES, "reference") | {"silu_gate": "triton"}
    assert deltafold("doctor", "--backend", "tpu")[0] == deltafold(*CHECK, "--dtype", "float8")[0] == 2


def test_a_broken_npu_stack_is_a_note(deltafold, tuned, monkeypatch):
    def count(kind):
        raise F.InputError("torch_npu is installed but does not load")

    monkeypatch.setattr(doctor, "device_count", count)
    monkeypatch.setattr(devices, "device_count", count)
    status, out, _ = deltafold("doctor")
    assert status == 0 and "Note: torch_npu is installed but does not load" in out
    status, out, _ = deltafold("doctor", "--check", "--dtype", "float32", "--json")
    assert (status, json.loads(out)["device"], json.loads(out)["status"]) == (3, "cpu", "not checked")


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_card_s_peak_is_found_by_its_whole_name(monkeypatch, name, tflops):
    monkeypatch.setattr(devices, "device_name", lambda device: name)
    assert devices.peak_flops(torch.device("cpu")) == (tflops and tflops * 1e12)


def checks_of(out):
    return {check["name"]: check for check in json.loads(out)["checks"]}


def test_a_sound_back_end_passes_and_is_timed(deltafold, tuned):
    tuned["rms_norm"] = dispatch.REFERENCES["rms_norm"]
    status, out, _ = deltafold(*CHECK, "--backend", "triton", "--json")
    report, found = json.loads(out), checks_of(out)
    assert (status, report["status"], report["passed"]) == (0, "passed", True)
    assert {"gated_delta_rule", "torch: index_copy", "paged_attention", "training: experts, MTP"} <= found.keys()
    assert (found["rms_norm"]["status"], found["gated_delta_rule"]["status"]) == ("passed", "no kernel")
    assert found["rms_norm"]["milliseconds"] > 0 and found["rms_norm"]["reference_milliseconds"] > 0
    assert report["skipped"] == sum(check["skipped"] for check in found.values()) > 0


def test_an_operator_that_declines_is_not_checked(deltafold, tuned):
    def declining(*args, **keywords):
        raise dispatch.Declined("too narrow")

    tuned["dropout"] = declining
    status, out, _ = deltafold(*CHECK, "--backend", "triton", "--json")
    dropout = checks_of(out)["dropout"]
    assert (status, json.loads(out)["status"], json.loads(out)["passed"]) == (3, "not checked", False)
    assert (dropout["status"], dropout["passed"]) == ("not checked", False) and "too narrow" in dropout["notes"][0]
    status, out, _ = deltafold(*CHECK, "--backend", "triton")
    assert status == 3 and "1 were not checked" in out


def test_one_wrong_token_fails_the_check_of_sampling(deltafold, tuned):
    def one_off(*args, **keywords):
        tokens = dispatch.REFERENCES["draw"](*args, **keywords)
        tokens[0, 0] += 1
        return tokens

    tuned["draw"] = one_off
    status, out, _ = deltafold(*CHECK, "--backend", "triton", "--json")
    assert status == 1 and [name for name, check in checks_of(out).items() if check["status"] == "failed"] == ["draw"]


def test_the_collectives_are_checked_on_ranks(deltafold, monkeypatch):
    monkeypatch.setattr(doctor, "run_checks", lambda *_: [])
    with quick_start():
        status, out, _ = deltafold(*CHECK, "--nproc", 3, "--json")
    found = checks_of(out)
    assert status == 0 and {check["status"] for check in found.values()} == {"passed"}
    assert {"all-gather, int8", "reduce-scatter, bfloat16", "uneven all-to-all, bfloat16"} <= found.keys()
    assert deltafold("doctor", "--nproc", 2)[0] == deltafold(*CHECK, "--nproc", 0)[0] == 2


@on_ranks(2)
def test_a_collective_that_is_wrong_on_one_rank_fails_on_all():
    def losing_a_value(group, x, real=Group.all_reduce):
        total = real(group, x)()
        total.view(-1)[0] += group.index == 1 and x.dtype == torch.bfloat16
        return lambda: total

    with mock.patch.object(Group, "all_reduce", losing_a_value):
        failed = [check for check in collective_checks.check_collectives("cpu") if check.status == "failed"]
    assert [(check.name, check.error, check.notes) for check in failed] == [("all-reduce, bfloat16", 1, ["on rank 1"])]


def test_faults_are_found_and_the_report_goes_on(deltafold, tuned):
    def wrong_gradient(*args, **keywords):
        out = dispatch.REFERENCES["silu_gate"](*args, **keywords)
        return out + 0.1 * (out - out.detach())

    def crashing(*args, **keywords):
        raise RuntimeError("error code 507011")

    def misplaced(*args, **keywords):
        return dispatch.REFERENCES["paged_attention"](*args, **keywords).roll(1, -1)

    tuned |= {"silu_gate": wrong_gradient, "dropout": crashing, "paged_attention": misplaced}
    status, out, _ = deltafold(*CHECK, "--backend", "triton")
    failed = {line[8:36].strip(): line for line in out.splitlines() if line.startswith("  FAIL")}
    assert status == 1 and "error code 507011" in out and "gradient of argument" in failed["silu_gate"]
    assert {"dropout", "training: experts, MTP", "decoding"} <= failed.keys() and "rms_norm" not in failed
