"""The CPU back end: plain torch, with backward passes written by hand.

The references of these operators spend their time on temporaries. These versions work in place on a few buffers.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from ...core.compat import transforming
from . import delta_rule, pointwise


def _outside_transforms(tuned: Callable[..., Any]) -> Callable[..., Any]:
    """`vmap` batches the reference and would loop over `tuned`, whose in-place matmuls autocast does not reach."""

    @wraps(tuned)
    def either(*args: Any, **kwargs: Any) -> Any:
        plain = not transforming() and not torch.is_autocast_enabled("cpu")
        return tuned(*args, **kwargs) if plain else NotImplemented

    return either


_TUNED: tuple[Callable[..., Any], ...] = (*pointwise.TUNED, delta_rule.gated_delta_rule)
OPERATORS = {tuned.__name__: _outside_transforms(tuned) for tuned in _TUNED}
