"""The Triton back end, for NVIDIA GPUs."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import triton
from torch import Tensor
from torch.torch_version import TorchVersion

from ...core.dispatch import Declined, say_once
from ...core.errors import InputError
from ..triton.gpus import AMPERE, SHARED_MEMORY, Gpu, gpu_of
from ..triton.variants import CHECKED_RELEASES
from . import attention, decoding, delta_net, experts, losses, mlp, pointwise, projection


def check_support(gpus: set[Gpu], release: str) -> None:
    """Refuse GPUs and Triton releases that the kernels cannot serve, and name those that nobody has checked."""
    if all(gpu.capability < AMPERE for gpu in gpus):
        raise InputError("the triton back end needs an NVIDIA GPU of compute capability 8.0 (Ampere) or above.")
    if TorchVersion(release.partition("+")[0]) < CHECKED_RELEASES[0]:
        raise InputError(f"the triton back end needs Triton {CHECKED_RELEASES[0]} or newer, and this is {release}.")
    unknown = sorted({gpu.capability for gpu in gpus if gpu.capability >= AMPERE} - SHARED_MEMORY.keys())
    unchecked = [f"compute capability {capability / 10}" for capability in unknown]
    if release not in CHECKED_RELEASES:
        unchecked.append(f"Triton {release}")
    if unchecked:
        say_once(
            f"the kernels have not been checked on {' or '.join(unchecked)}. "
            "Run `deltafold doctor --check`, which compares each with its reference."
        )


def _without_float64(implementation: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(implementation)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for arg in (*args, *kwargs.values()):
            if isinstance(arg, Tensor) and arg.dtype == torch.float64:
                raise Declined("its kernels compute in float32, and a tensor is float64")
        return implementation(*args, **kwargs)

    return checked


# The dispatcher imports this module when it first needs the back end. After a refusal, `auto` means the reference.
if torch.cuda.is_available():
    check_support(
        {gpu_of(torch.device("cuda", index)) for index in range(torch.cuda.device_count())}, triton.__version__
    )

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
