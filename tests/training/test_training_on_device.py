import dataclasses

import pytest

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.runtime.training.train_step import Stepper
from support.oracles import random_documents
from support.runs import logged, refusing_to_wait, stop_after

pytestmark = pytest.mark.device


@pytest.mark.parametrize("options", [{}, {"precision": "lean"}, {"lora_rank": 8, "dtype": "float8"}])
def test_a_resumed_run_follows_the_cpu(settings, device, options):
    common = {"model": "tiny-moe", "steps": 12, "seq_len": 128, "lr": 1e-3, "eval_split": 2, **options}
    run = settings(**common, device=str(device))
    runtime.train(run, on_step=stop_after(5))
    result, expected = runtime.train(dataclasses.replace(run, resume=True)), runtime.train(settings(**common))
    assert logged(result.out, "loss") == pytest.approx(logged(expected.out, "loss"), rel=2e-2)
    assert result.metrics["eval_loss"] < result.metrics["initial_eval_loss"]
    assert all(seconds > 0 for seconds in logged(result.out, "seconds"))


@pytest.mark.parametrize("preset", ["tiny", "tiny-moe"])
def test_a_step_never_waits_for_the_device(device, preset):
    if device.type != "cuda":
        pytest.skip("only CUDA can report a synchronisation")
    stepper = Stepper(models.preset(preset), runtime.Settings(steps=2, lr=0, accumulate=2, device=str(device)))
    stepper.step(F.pack(random_documents(100, 90, 20), 128)).wait()
    batch = F.pack(random_documents(70, 110, 9, 31), 128)
    with refusing_to_wait(device):
        reading = stepper.step(batch)
    assert 5 < reading.wait()["ce"] < 6


def test_doctor_passes(device):
    report = runtime.diagnose(str(device), check=True)
    assert report["backend"] != "reference"
    assert [check for check in report["checks"] if check["status"] != "passed"] == []
