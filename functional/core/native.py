"""Each kind of device's own back end."""

from torch import Tensor

NATIVE_BACKENDS = {"cuda": "triton", "npu": "ascend", "cpu": "cpu"}


def on_ascend(x: Tensor) -> bool:
    """For the few lines of plain torch that an NPU needs spelled in another way, whichever back end runs."""
    return NATIVE_BACKENDS.get(x.device.type) == "ascend"
