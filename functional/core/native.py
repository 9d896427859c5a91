"""Each kind of device's own back end."""

from torch import Tensor

NATIVE_BACKENDS = {"cuda": "triton", "npu": "ascend", "cpu": "cpu"}


def on_ascend(x: Tensor) -> bool:
    """Whether `x` is on an NPU, where a few lines of plain torch need other operators on any back end."""
    return NATIVE_BACKENDS.get(x.device.type) == "ascend"
