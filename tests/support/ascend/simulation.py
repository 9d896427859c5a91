"""Send one kind of device through the Ascend back end."""

from contextlib import contextmanager
from unittest import mock

from deltafold.functional.core import dispatch

from . import stand_ins  # noqa: F401  (registers them)
from .compiler import intercepted


@contextmanager
def acting_as_npu(device_type, handle_launch):
    def forget():
        for cached in (dispatch.resolve, dispatch.implementations, dispatch.say_once):
            cached.cache_clear()

    forget()
    try:
        with mock.patch.dict(dispatch.NATIVE_BACKENDS, {device_type: "ascend"}), intercepted(handle_launch):
            yield
    finally:
        forget()
