from functools import partial

import pytest

from support.runs import command


@pytest.fixture
def deltafold(capsys, tmp_path, monkeypatch):
    """Runs a command line in this process, in an empty folder."""
    monkeypatch.setenv("DELTAFOLD_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return partial(command, capsys)
