"""Make kernels for another GPU within one process."""

import os
from contextlib import contextmanager
from unittest import mock

from deltafold.functional.backends.cuda.kernels import delta_rule, delta_tiles, dependent_launch, hopper_matmul
from deltafold.functional.backends.triton.gpus import gpu_of


def _forget_the_gpu():
    for cached in (
        gpu_of,
        delta_rule._kind,
        delta_tiles._layout,
        dependent_launch.takes_hopper_ptx,
        hopper_matmul.dtypes_served,
    ):
        cached.cache_clear()


@contextmanager
def architecture(capability):
    """As if the process had started with Triton's override set to `capability`, or for None, without it."""
    try:
        with mock.patch.dict(os.environ, TRITON_OVERRIDE_ARCH=f"sm{capability}" if capability else ""):
            _forget_the_gpu()
            yield
    finally:
        _forget_the_gpu()
