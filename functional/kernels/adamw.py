"""AdamW for one leaf in one pass: clipping's factor, both moments, decay, and master weights or stochastic rounding."""

import triton
import triton.language as tl
from torch import Tensor

from ..ops.adamw import MU_KEY, NU_KEY, AdamStep
from .launch import launch
from .random_bits import scramble
from .tiling import programs, wide

BLOCK = 1024
MU, NU = tl.constexpr(MU_KEY), tl.constexpr(NU_KEY)


@triton.jit
def _store_rounded(Target, at, live, value, key):
    if Target.dtype.element_ty == tl.bfloat16:
        bits = value.to(tl.int32, bitcast=True) + (scramble(at.to(tl.int32) + key) & 0xFFFF)
        value = (bits & -0x10000).to(tl.float32, bitcast=True)
    tl.store(Target + at, value.to(Target.dtype.element_ty), mask=live)


@triton.jit(do_not_specialize=["salt"])
def adamw_step(
    Param, Grad, Mu, Nu, Master, Scalars, Key, count, salt, b1, b2, new1, new2, eps, decay,
    MASTER: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    scale, rate, key = tl.load(Scalars), tl.load(Scalars + 1), tl.load(Key) ^ salt
    unbias_mu, unbias_nu = 1.0 / tl.load(Scalars + 2), 1.0 / tl.load(Scalars + 3)
    blocks = tl.where(tl.load(Scalars + 4) > 0, tl.cdiv(count, BLOCK), 0)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        at = wide(block) * BLOCK + tl.arange(0, BLOCK)
        live = at < count
        grad = tl.load(Grad + at, mask=live, other=0.0).to(tl.float32) * scale
        mu = b1 * tl.load(Mu + at, mask=live, other=0.0).to(tl.float32) + new1 * grad
        nu = b2 * tl.load(Nu + at, mask=live, other=0.0).to(tl.float32) + new2 * grad * grad
        old = tl.load(Master + at, mask=live, other=0.0).to(tl.float32)
        new = old - rate * (mu * unbias_mu / (tl.sqrt(nu * unbias_nu) + eps) + decay * old)
        _store_rounded(Mu, at, live, mu, key ^ MU)
        _store_rounded(Nu, at, live, nu, key ^ NU)
        _store_rounded(Master, at, live, new, key)
        if MASTER:
            tl.store(Param + at, new.to(Param.dtype.element_ty), mask=live)


def update(
    param: Tensor, grad: Tensor, mu: Tensor, nu: Tensor, master: Tensor | None, step: AdamStep, decay: float, salt: int
) -> None:
    """Every tensor is contiguous."""
    launch(
        adamw_step, (programs(param.numel(), BLOCK),),
        param, grad, mu, nu, param if master is None else master, step.scalars, step.key, param.numel(), salt,
        *(float(value) for value in (step.b1, step.b2, 1 - step.b1, 1 - step.b2, step.eps, decay)),
        MASTER=master is not None, BLOCK=BLOCK,
    )  # fmt: skip
