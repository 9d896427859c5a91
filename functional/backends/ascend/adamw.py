"""AdamW on our own kernel. `npu_apply_adam_w` is a legacy graph operator, and takes its scalars from the host."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core.compat import foreach_copy
from ...core.dispatch import REFERENCES, Declined
from ...core.run import Run
from ...ops.adamw import AdamLeaf, AdamStep
from ..triton.kernels import adamw

SMALL_LEAF = 1 << 18  # up to this many values, copying a leaf out and back should cost less than a launch of its own
LEAVES_AT_ONCE = 48  # what one of torch_npu's list copies takes. Their copies need at most 192 MiB


def adamw_update(
    param: Tensor, grad: Tensor, mu: Tensor, nu: Tensor, master: Tensor | None, *settings: Any, run: Run = Run()
) -> None:
    if not all(x is None or x.is_contiguous() for x in (param, mu, nu, master)):
        raise Declined("a leaf is not contiguous")
    adamw.update(param, grad.contiguous(), mu, nu, master, *settings)


def _can_join(leaf: AdamLeaf) -> bool:
    """Stochastic rounding goes by a value's place in its own leaf, so only float32 state may be moved."""
    _, _, *state = tensors = leaf.tensors()
    exact = all(x.dtype == torch.float32 for x in state)
    return exact and 0 < leaf.param.numel() <= SMALL_LEAF and all(x.is_contiguous() for x in tensors)


def _update_joined(leaves: list[AdamLeaf], step: AdamStep) -> None:
    count = 4 if leaves[0].master is None else 5
    columns = [[leaf.tensors()[number].view(-1) for leaf in leaves] for number in range(count)]
    param, grad, mu, nu, *master = joined = [torch.cat(column) for column in columns]
    adamw.update(param, grad, mu, nu, master[0] if master else None, step, leaves[0].decay, 0)
    sizes = [leaf.param.numel() for leaf in leaves]
    for column, values in zip(columns, joined, strict=True):
        if values is not grad:
            foreach_copy(column, values.split(sizes))


def adamw_update_all(scalars: Tensor, leaves: list[AdamLeaf], step: AdamStep, *, run: Run = Run()) -> None:
    """An adapter has hundreds of small leaves. Those that are alike are joined, updated in one launch, and put back."""
    alike, alone = defaultdict(list), []
    for leaf in leaves:
        if _can_join(leaf):
            alike[leaf.param.dtype, leaf.grad.dtype, leaf.master is None, leaf.decay].append(leaf)
        else:
            alone.append(leaf)
    for group in alike.values():
        for first in range(0, len(group), LEAVES_AT_ONCE):
            _update_joined(group[first : first + LEAVES_AT_ONCE], step)
    REFERENCES["adamw_update_all"](scalars, alone, step, run=run)


OPERATORS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (adamw_update, adamw_update_all)}
