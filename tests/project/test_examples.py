import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from deltafold.runtime.cli import main
from deltafold.runtime.training import trainer

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_new_hybrid_learns(capsys):
    runpy.run_path(str(EXAMPLES / "new_hybrid.py"), run_name="__main__")
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert first > 5 and last < 1


def test_the_examples_own_tests_pass(tmp_path):
    copies = [shutil.copy(EXAMPLES / name, tmp_path) for name in ("test_pure_function.py", "own_layers.py")]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *copies], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout


def test_own_layers_train_on_two_ranks_are_killed_and_resumed_and_answer(tmp_path):
    script, run = EXAMPLES / "own_layers.py", tmp_path / "run"
    with subprocess.Popen([sys.executable, script, run], stderr=subprocess.DEVNULL, start_new_session=True) as first:
        while first.poll() is None and not list(run.glob("checkpoints/step-*0")):
            time.sleep(0.05)
        os.killpg(first.pid, signal.SIGKILL)
    assert not (run / "model").exists()
    resumed = subprocess.run([sys.executable, script, run, "--resume"], capture_output=True, text=True)
    assert resumed.returncode == 0 and "Resum" in resumed.stderr.title(), resumed.stderr

    generate = [
        sys.executable,
        "-m",
        "deltafold",
        "generate",
        "--model",
        run / "model",
        "--prompt",
        "Capital of Kenya?",
    ]
    refused = subprocess.run(generate, capture_output=True, text=True)
    assert refused.returncode == 2 and "gru" in refused.stderr and "--import" in refused.stderr
    answered = subprocess.run([*generate, "--import", script], capture_output=True, text=True)
    assert answered.stdout.strip() == "Nairobi", answered.stderr


class Parsed(BaseException):
    """Ends the command where training would start."""


@pytest.mark.parametrize("recipe", sorted((EXAMPLES / "recipes").iterdir()), ids=lambda path: path.name)
def test_every_recipe_becomes_settings(recipe, monkeypatch, capsys):
    def stop(settings):
        raise Parsed(settings)

    monkeypatch.setattr(trainer, "train", stop)
    with pytest.raises(Parsed) as caught:
        main(["train", str(recipe)])
    (settings,), written = caught.value.args, yaml.safe_load(recipe.read_text())
    assert (settings.model, settings.lr) == (written["model"], float(written["lr"]))
    main(["plan", str(recipe), "--json"])  # which checks the options against the model, as training would
    assert json.loads(capsys.readouterr().out)["trainable_parameters"] > 0


def test_the_digits_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["digits.py", str(tmp_path / "digits"), "--steps", "1"])
    runpy.run_path(str(EXAMPLES / "digits.py"), run_name="__main__")
    assert " of 360 right" in capsys.readouterr().out


def test_the_power_demand_example_learns_a_plain_rule(tmp_path, monkeypatch, capsys):
    for part, count in ("TRAIN", 8), ("TEST", 4):  # demand rises through the day in one season, and falls in the other
        days = (
            ",".join(str((-1) ** n * hour ** (1 + n / 20)) for hour in range(24)) + f":{1 + n % 2}"
            for n in range(count)
        )
        (tmp_path / f"ItalyPowerDemand_{part}.ts").write_text("\n".join(["@data", *days]))
    options = "--data", str(tmp_path), "--steps", "100", "--batch", "2"
    monkeypatch.setattr(sys, "argv", ["power_demand.py", str(tmp_path / "run"), *options])
    runpy.run_path(str(EXAMPLES / "power_demand.py"), run_name="__main__")
    assert "4 of 4 right" in capsys.readouterr().out
