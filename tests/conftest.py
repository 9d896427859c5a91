import gc
import os
from importlib.metadata import distributions
from importlib.util import find_spec

import pytest
import torch

ACCELERATOR = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
if ACCELERATOR is None and not any(distributions(name="triton_ascend")):
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before Triton is imported, since its own functions read it too


def pytest_ignore_collect(collection_path, config):
    """A machine that runs only the device tests need not have the oracles that other files import."""
    if config.option.markexpr == "device" and collection_path.match("test_*.py"):
        return "mark.device" not in collection_path.read_text(encoding="utf-8") or None
    return None


@pytest.fixture(scope="session")
def device():
    """The GPU or NPU, for tests marked `device`."""
    if ACCELERATOR is None:
        pytest.fail("tests marked 'device' need a GPU or an NPU")
    return torch.device(ACCELERATOR.type, torch.accelerator.current_device_index())


@pytest.fixture(autouse=True)
def _return_device_memory(request):
    """Several tests need most of the card, and other processes may be waiting for it."""
    yield
    if request.node.get_closest_marker("device") and ACCELERATOR is not None:
        gc.collect()
        torch.get_device_module(ACCELERATOR).empty_cache()


@pytest.fixture
def fp8_on_device(device):
    if device.type == "npu":
        pytest.skip("an NPU holds no FP8 tensors: such weights are expanded on load")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps the tests' tokenised data out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DELTAFOLD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["reference", "triton"])
def backend(request, caplog):
    """Each back end that runs on the CPU. Falling back to the reference fails the test, unless the call needs a GPU."""
    from deltafold.functional.core.dispatch import say_once

    if request.param == "triton" and not (os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton")):
        pytest.skip("needs Triton's interpreter: hide the accelerator, as `make test` does")
    say_once.cache_clear()
    yield request.param
    assert not [note for note in caplog.get_records("call") if "declined" in note.message and "GPU" not in note.message]
