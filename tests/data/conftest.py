import pytest

from deltafold.runtime.checkpoint import hub


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache of tokenised data for each test."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("DELTAFOLD_CACHE", str(folder))
    return folder / "data"


@pytest.fixture(scope="session")
def smol_folder():
    """A real tokenizer, with a template that knows no tools."""
    return str(hub.locate("HuggingFaceTB/SmolLM2-135M-Instruct", "a model"))
