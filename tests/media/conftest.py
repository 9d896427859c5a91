import pytest

from deltafold import runtime
from support.media import small_multimodal


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    runtime.save(small_multimodal(), folder := tmp_path_factory.mktemp("dense"))
    return folder


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    runtime.save(small_multimodal("tiny-moe"), folder := tmp_path_factory.mktemp("moe"))
    return folder
