"""The way to torch_npu's operators. Releases differ in which ones they have, and in their arguments."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch_npu
from torch import Tensor

from ...core.autodiff import as_node
from ...core.compat import argument_names, transforming
from ...core.context import Context
from ...core.dispatch import Declined

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def vendor(name: str, *keywords: str) -> Callable[..., Any]:
    """The operator `name`. Declines unless the installed release has it, with these arguments."""
    if lack := _lack(name, keywords):
        raise Declined(f"torch_npu {torch_npu.__version__} has no {lack}")
    return getattr(torch.ops.npu, name)


@cache
def _lack(name: str, keywords: tuple[str, ...]) -> str | None:
    operator = getattr(torch.ops.npu, name, None)
    if operator is None:
        return name
    known = argument_names(operator)
    return next((f"argument {keyword} for {name}" for keyword in keywords if keyword not in known), None)


def require_dtype(*tensors: Tensor, among: tuple[torch.dtype, ...] = FLOATS) -> None:
    """Decline unless the tensors share a type that the device computes in."""
    dtypes = sorted({str(tensor.dtype) for tensor in tensors})
    if len(dtypes) > 1 or tensors[0].dtype not in among:
        raise Declined(f"it takes one of {', '.join(map(str, among))}, and got {' with '.join(dtypes)}")


def require_host_lengths(context: Context) -> None:
    if context.padding is not None:
        raise Declined("it takes no batch from F.pad_batches, which only graphs on NVIDIA GPUs need")


def looped(f: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`f(*tensors)` on the vendor's own derivatives. Its operators have no vmap rule, so under vmap `f` is a loop."""
    result: Tensor = as_node(f, *tensors) if transforming() else f(*tensors)
    return result
