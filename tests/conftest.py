import os
from importlib.util import find_spec

import pytest
import torch

ACCELERATOR = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
if ACCELERATOR is None and not (find_spec("triton") and find_spec("triton.backends.ascend")):
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when a kernel is defined


@pytest.fixture(scope="session")
def device():
    """The GPU or NPU, for tests marked `device`."""
    if ACCELERATOR is None:
        pytest.fail("tests marked 'device' need a GPU or an NPU")
    return torch.device(ACCELERATOR.type, torch.accelerator.current_device_index())


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps the tests' tokenised data out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DELTAFOLD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
