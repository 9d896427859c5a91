"""What the CPU's operators have in common."""

from collections.abc import Callable
from typing import Any

import torch

from ...core.autodiff import Grads, Kernel, Saved
from ...core.numerics import full_precision


def cpu_kernel(forward: Callable[..., tuple[Any, Saved]], backward: Callable[..., Grads]) -> Kernel:
    """The forward only runs outside autocast. This keeps the backward in the same dtypes, wherever it is called."""

    def outside_autocast(*args: Any) -> Grads:
        with full_precision(torch.device("cpu")):
            return backward(*args)

    return Kernel(forward, outside_autocast)
