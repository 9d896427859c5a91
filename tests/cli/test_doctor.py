import json
from functools import partial

import pytest
import torch

from deltafold import functional as F
from deltafold.functional.core import dispatch
from deltafold.models.testing import layer_calls
from deltafold.runtime.diagnostics import doctor

CHECK = "doctor", "--check", "--device", "cpu", "--dtype", "float32"


@pytest.fixture
def tuned(monkeypatch):
    """The table of a back end that serves the CPU here, with small samples."""
    table = {}
    monkeypatch.setattr(dispatch, "implementations", lambda name, device: table if name == "triton" else {})
    monkeypatch.setattr(layer_calls, "samples", partial(layer_calls.samples, lengths=(1, 9), head_dim=8))
    monkeypatch.setattr(doctor, "_LENGTHS", (9, 4))
    return table


def test_report_names_every_operator(deltafold, tuned):
    tuned["silu_gate"] = None
    status, out, _ = deltafold("doctor", "--device", "cpu", "--backend", "triton", "--json")
    report = json.loads(out)
    assert status == 0 and report["versions"]["torch"] == torch.__version__
    assert report["operators"] == dict.fromkeys(dispatch.REFERENCES, "reference") | {"silu_gate": "triton"}
    assert deltafold("doctor", "--backend", "tpu")[0] == deltafold(*CHECK, "--dtype", "float8")[0] == 2


def test_a_broken_npu_stack_is_a_note(deltafold, monkeypatch):
    def count(kind):
        raise F.InputError("torch_npu is installed but does not load")

    monkeypatch.setattr(doctor, "device_count", count)
    status, out, _ = deltafold("doctor")
    assert status == 0 and "Note: torch_npu is installed but does not load" in out


def test_a_sound_back_end_passes_and_a_declined_operator_is_skipped(deltafold, tuned):
    def declining(*args, **keywords):
        raise dispatch.Declined("too narrow")

    tuned |= {"dropout": declining, "rms_norm": dispatch.REFERENCES["rms_norm"]}
    status, out, _ = deltafold(*CHECK, "--backend", "triton", "--json")
    checks = {check["name"]: check for check in json.loads(out)["checks"]}
    assert status == 0 and json.loads(out)["passed"] and "too narrow" in checks["dropout"]["notes"][0]
    assert {"gated_delta_rule", "training: experts, MTP", "decoding"} <= checks.keys()
    assert checks["dropout"]["skipped"] and checks["gated_delta_rule"]["skipped"] and not checks["rms_norm"]["skipped"]
    assert json.loads(out)["skipped"] == sum(check["skipped"] for check in checks.values())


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
