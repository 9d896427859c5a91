"""One AdamW step, in place."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.dispatch import operator
from ..core.numerics import round_stochastically, widen
from ..core.run import Run

MU_KEY, NU_KEY = 0x2545F491, 0x4F6CDD1D  # so that a leaf's weight and moments round independently


class AdamStep(NamedTuple):
    """What all leaves share in one step. The values that change stay on the device, so the host never waits."""

    scalars: Tensor  # [5]: gradient scale, learning rate, both bias corrections, and 1 unless the step is skipped
    key: Tensor  # int32 scalar, for stochastic rounding
    b1: float
    b2: float
    eps: float


class AdamLeaf(NamedTuple):
    param: Tensor
    grad: Tensor
    mu: Tensor
    nu: Tensor
    master: Tensor | None
    decay: float
    salt: int

    def tensors(self) -> tuple[Tensor, ...]:
        """The first five fields. Without a master copy, `param` is its own."""
        return self.param, self.grad, self.mu, self.nu, self.param if self.master is None else self.master


def stored(value: Tensor, dtype: torch.dtype, key: Tensor) -> Tensor:
    """`value` as `dtype`. bfloat16 is rounded stochastically, because small changes would otherwise be lost."""
    return round_stochastically(value, key) if dtype == torch.bfloat16 else value.to(dtype)


def adam_direction(
    grad: Tensor, mu: Tensor, nu: Tensor, corrections: Tensor, b1: float, b2: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The direction of the update and both new moments, in at least float32."""
    mu = torch.add(b1 * widen(mu), grad, alpha=1 - b1)
    nu = torch.addcmul(b2 * widen(nu), grad, grad, value=1 - b2)
    return mu / corrections[0] / ((nu / corrections[1]).sqrt() + eps), mu, nu


@operator()
def adamw_update(
    param: Tensor,
    grad: Tensor,
    mu: Tensor,
    nu: Tensor,
    master: Tensor | None,
    step: AdamStep,
    decay: float,
    salt: int,
    *,
    run: Run = Run(),
) -> None:
    """Overwrite `param`, its moments, and its float32 `master` copy if it has one."""
    scale, rate, corrections, live = step.scalars[0], step.scalars[1], step.scalars[2:4], step.scalars[4] > 0
    key, old = step.key ^ salt, widen(param if master is None else master)
    direction, new_mu, new_nu = adam_direction(widen(grad) * scale, mu, nu, corrections, step.b1, step.b2, step.eps)
    new = old - rate * (direction + decay * old)
    writes = [(mu, stored(new_mu, mu.dtype, key ^ MU_KEY)), (nu, stored(new_nu, nu.dtype, key ^ NU_KEY))]
    writes += (
        [(param, stored(new, param.dtype, key))] if master is None else [(master, new), (param, new.to(param.dtype))]
    )
    for target, value in writes:
        torch.where(live, value, target, out=target)


@operator()
def adamw_update_all(scalars: Tensor, leaves: list[AdamLeaf], step: AdamStep, *, run: Run = Run()) -> None:
    """`adamw_update` for every leaf, so that a back end can take many small ones at once. `scalars` are the step's."""
    for param, grad, mu, nu, master, decay, salt in leaves:
        adamw_update(param, grad, mu, nu, master, step, decay, salt, run=run)
