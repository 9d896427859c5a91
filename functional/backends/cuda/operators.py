"""The Triton back end, for NVIDIA GPUs."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ...core.dispatch import Declined
from . import attention, decoding, delta_net, experts, losses, mlp, pointwise, projection


def _without_float64(implementation: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(implementation)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for arg in (*args, *kwargs.values()):
            if isinstance(arg, Tensor) and arg.dtype == torch.float64:
                raise Declined("its kernels compute in float32, and a tensor is float64")
        return implementation(*args, **kwargs)

    return checked


_PARTS = (
    pointwise,
    projection,
    delta_net,
    attention,
    experts,
    mlp,
    losses,
    decoding,
)
OPERATORS = {name: _without_float64(function) for part in _PARTS for name, function in part.OPERATORS.items()}
