import io
import sys

import huggingface_hub
import pytest
from huggingface_hub.utils import are_progress_bars_disabled

from deltafold.runtime.checkpoint import hub


@pytest.mark.parametrize(("terminal", "cached"), [(False, False), (True, False), (True, True)])
def test_only_a_terminal_gets_bars_and_only_for_missing_weights(tmp_path, monkeypatch, caplog, terminal, cached):
    def fetch(repository, **options):
        shown.append(not are_progress_bars_disabled())
        return tmp_path

    shown, stream, allowed = [], io.StringIO(), not are_progress_bars_disabled()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", fetch)
    if cached:
        (tmp_path / "model.safetensors").touch()
    with caplog.at_level("INFO", "deltafold"):
        hub.download_weights("owner/name", hub.locate("owner/name", "a model"))
    assert shown == [False, allowed and terminal and not cached]
    assert ("downloading the weights of owner/name" in caplog.text) != cached
    assert are_progress_bars_disabled() != allowed
