import json
from itertools import count

import pytest

from deltafold import runtime
from support.post_training import PAIRS, PROMPTS, REWARDS, talkative_model


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("post-training")
    for name, records in ("pairs", PAIRS), ("prompts", PROMPTS):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    for name, preset, seed in ("dense", "tiny", 5), ("moe", "tiny-moe", 5), ("teacher", "tiny", 6):
        talkative_model(folder / name, preset, seed)
    return folder


@pytest.fixture
def settings(tmp_path, files):
    """Makes the settings of a short run of an objective, each time in a new folder."""
    numbers = count()
    sampling = {"data": files / "prompts.jsonl", "max_new_tokens": 6}
    own = {
        "dpo": {"data": files / "pairs.jsonl"},
        "grpo": {**sampling, "group": 3, "reward": f"{REWARDS}:even_share"},
        "distill": {**sampling, "teacher": files / "teacher"},
    }

    def make(objective, /, **changes):
        usual = {"model": files / "dense", "objective": objective, "batch": 4, "steps": 2, "device": "cpu"}
        # A large epsilon keeps Adam from turning the rounding of a gradient near zero into a whole step.
        usual |= {"lr": 1e-2, "eps": 1e-3, "warmup": 0, "out": tmp_path / f"run{next(numbers)}"}
        return runtime.Settings(**usual | own[objective] | changes)

    return make
