import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from deltafold import models
from deltafold.runtime.cli import main
from deltafold.runtime.training import trainer

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_new_hybrid_learns(capsys):
    runpy.run_path(str(EXAMPLES / "new_hybrid.py"), run_name="__main__")
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert first > 5 and last < 1


def test_the_unit_test_example_passes(tmp_path):
    copy = shutil.copy(EXAMPLES / "test_pure_function.py", tmp_path)
    result = subprocess.run([sys.executable, "-m", "pytest", "-q", copy], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


class Parsed(BaseException):
    """Ends the command where training would start."""


@pytest.mark.parametrize("recipe", sorted((EXAMPLES / "recipes").iterdir()), ids=lambda path: path.name)
def test_every_recipe_becomes_settings(recipe, monkeypatch):
    def stop(settings):
        raise Parsed(settings)

    monkeypatch.setattr(trainer, "train", stop)
    with pytest.raises(Parsed) as caught:
        main(["train", str(recipe)])
    (settings,), written = caught.value.args, yaml.safe_load(recipe.read_text())
    assert (settings.model, settings.lr) == (written["model"], float(written["lr"]))
    assert models.preset(settings.model).blocks
