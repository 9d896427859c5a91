"""AdamW in one pass: clipping's factor, both moments, decay, and master weights or stochastic rounding."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ....core.context import send
from ....ops.adamw import MU_KEY, NU_KEY, AdamLeaf, AdamStep
from ..launch import INTERPRETED, launch
from ..tiling import programs, wide
from .random_bits import scramble

BLOCK = 1024
PROGRAMS_A_SMALL_LEAF = 1 if INTERPRETED else 32
MU, NU = tl.constexpr(MU_KEY), tl.constexpr(NU_KEY)


@triton.jit
def _store_rounded(Target, at, live, value, key):
    if Target.dtype.element_ty == tl.bfloat16:
        bits = value.to(tl.int32, bitcast=True) + (scramble(at.to(tl.int32) + key) & 0xFFFF)
        value = tl.where(value == value, (bits & -0x10000).to(tl.float32, bitcast=True), value)  # NaN stays NaN
    tl.store(Target + at, value.to(Target.dtype.element_ty), mask=live)


@triton.jit(do_not_specialize=["salt"])
def adamw_step(
    Param, Grad, Mu, Nu, Master, Scalars, Key, count, salt, decay, b1, b2, new1, new2, eps,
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


@triton.jit
def _pointer(Row, column: tl.constexpr, Like):
    return tl.load(Row + column).to(Like.dtype)


@triton.jit
def adamw_step_table(
    Param, Grad, Mu, Nu, Master, Scalars, Key, Table, b1, b2, new1, new2, eps, MASTER: tl.constexpr, BLOCK: tl.constexpr
):
    """`adamw_step` for the leaf in each row of `Table`. The first five arguments only lend their types."""
    Row = Table + tl.program_id(1) * 8
    adamw_step(
        _pointer(Row, 0, Param), _pointer(Row, 1, Grad), _pointer(Row, 2, Mu), _pointer(Row, 3, Nu),
        _pointer(Row, 4, Master), Scalars, Key, tl.load(Row + 5).to(tl.int32), tl.load(Row + 6).to(tl.int32),
        tl.load(Row + 7).to(tl.float64, bitcast=True).to(tl.float32), b1, b2, new1, new2, eps, MASTER, BLOCK,
    )  # fmt: skip


def _betas(step: AdamStep) -> list[float]:
    return [float(value) for value in (step.b1, step.b2, 1 - step.b1, 1 - step.b2, step.eps)]


def update(
    param: Tensor, grad: Tensor, mu: Tensor, nu: Tensor, master: Tensor | None, step: AdamStep, decay: float, salt: int
) -> None:
    """Every tensor is contiguous."""
    launch(
        adamw_step, (programs(param.numel(), BLOCK),),
        param, grad, mu, nu, param if master is None else master, step.scalars, step.key, param.numel(), salt,
        float(decay), *_betas(step), MASTER=master is not None, BLOCK=BLOCK,
    )  # fmt: skip


def update_together(leaves: list[AdamLeaf], step: AdamStep) -> None:
    """One launch for small, contiguous leaves that are alike in their dtypes."""
    rows = np.array(
        [(*map(Tensor.data_ptr, leaf.tensors()), leaf.param.numel(), leaf.salt, 0) for leaf in leaves], np.int64
    )
    rows.view(np.float64)[:, -1] = [leaf.decay for leaf in leaves]
    table = send(torch.from_numpy(rows), step.key.device)
    launch(
        adamw_step_table, (PROGRAMS_A_SMALL_LEAF, len(leaves)),
        *leaves[0].tensors(), step.scalars, step.key, table, *_betas(step),
        MASTER=leaves[0].master is not None, BLOCK=BLOCK,
    )  # fmt: skip
