import json
from functools import partial

import pytest
import torch

from deltafold import functional as F
from deltafold.functional.core import dispatch
from deltafold.functional.testing import operator_calls
from deltafold.runtime.diagnostics import doctor

CHECK = "doctor", "--check", "--device", "cpu", "--dtype", "float32"


@pytest.fixture
def tuned(monkeypatch):
    """The table of a back end that serves the CPU here, with small samples."""
    table = {}
    monkeypatch.setattr(dispatch, "implementations", lambda name, device: table if name == "triton" else {})
    monkeypatch.setattr(operator_calls, "samples", partial(operator_calls.samples, lengths=(1, 9), head_dim=8))
    monkeypatch.setattr(doctor, "_LENGTHS", (9, 4))
    return table


def test_report_names_every_operator(deltafold, tuned):
    tuned["swiglu"] = None
    status, out, _ = deltafold("doctor", "--device", "cpu", "--backend", "triton", "--json")
    report = json.loads(out)
    assert status == 0 and report["versions"]["torch"] == torch.__version__
    assert report["operators"] == dict.fromkeys(dispatch.REFERENCES, "reference") | {"swiglu": "triton"}
    assert deltafold("doctor", "--backend", "tpu")[0] == deltafold(*CHECK, "--dtype", "float8")[0] == 2


def test_a_broken_npu_stack_is_a_note(deltafold, monkeypatch):
    def count(kind):
        raise F.InputError("torch_npu is installed but does not load")

    monkeypatch.setattr(doctor, "device_count", count)
    status, out, _ = deltafold("doctor")
    assert status == 0 and "Note: torch_npu is installed but does not load" in out


def test_a_sound_back_end_passes_and_a_declined_operator_is_noted(deltafold, tuned):
    def declining(*args, **keywords):
        raise dispatch.Declined("too narrow")

    tuned["dropout"] = declining
    status, out, _ = deltafold(*CHECK, "--backend", "triton", "--json")
    checks = {check["name"]: check for check in json.loads(out)["checks"]}
    assert status == 0 and json.loads(out)["passed"] and "too narrow" in checks["dropout"]["notes"][0]
    assert {"gated_delta_rule", "training: experts, MTP", "decoding"} <= checks.keys()


def test_faults_are_found_and_the_report_goes_on(deltafold, tuned):
    def wrong_gradient(*args, **keywords):
        out = dispatch.REFERENCES["swiglu"](*args, **keywords)
        return out + 0.1 * (out - out.detach())

    def crashing(*args, **keywords):
        raise RuntimeError("error code 507011")

    def misplaced(*args, **keywords):
        return dispatch.REFERENCES["paged_attention"](*args, **keywords).roll(1, -1)

    tuned |= {"swiglu": wrong_gradient, "dropout": crashing, "paged_attention": misplaced}
    status, out, _ = deltafold(*CHECK, "--backend", "triton")
    failed = {line[8:36].strip(): line for line in out.splitlines() if line.startswith("  FAIL")}
    assert status == 1 and "error code 507011" in out and "gradient of argument" in failed["swiglu"]
    assert {"dropout", "training: experts, MTP", "decoding"} <= failed.keys() and "rms_norm" not in failed
