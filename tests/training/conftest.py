from itertools import count

import pytest

from deltafold import runtime
from support.runs import phrases, small_model


@pytest.fixture(autouse=True)
def _own_cache_and_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DELTAFOLD_CACHE", str(tmp_path_factory.getbasetemp() / "training-cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    return small_model(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    return small_model(tmp_path_factory.mktemp("moe"), "tiny-moe")


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    return phrases(tmp_path_factory.mktemp("texts") / "texts.jsonl")


@pytest.fixture
def settings(tmp_path, dense, texts):
    """Makes the settings of a short run, each time in a new folder."""
    numbers = count()

    def make(**changes):
        usual = {"model": dense, "data": texts, "seq_len": 40, "batch": 2, "steps": 3, "lr": 3e-3, "device": "cpu"}
        return runtime.Settings(**usual | {"out": tmp_path / f"run{next(numbers)}"} | changes)

    return make
