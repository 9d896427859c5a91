"""The checks themselves: each must catch the mistake that it is there for."""

import subprocess
import warnings

import pytest
import torch
import triton
import triton.language as tl

from deltafold.functional.backends.triton.launch import launch
from support.ascend.compiler import hivm_problem, intercepted, rerun_after_a_crash
from support.ascend.hazards import ignored_masks, reused_left_operands


@triton.jit
def delayed(X, Y, count, lag, SAFE: tl.constexpr, BLOCK: tl.constexpr):
    for start in range(0, count, BLOCK):
        t = start + tl.arange(0, BLOCK)
        inside = (t >= lag) & (t < count) if SAFE else (t - lag >= 0) & (t < count)
        tl.store(Y + t, tl.exp(tl.load(X + (t - lag), mask=inside, other=0.0)), mask=t < count)


@triton.jit
def products(A, B, count, CASE: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    a, b = tl.load(A + at), tl.load(B + at)
    if CASE == "once":
        b = tl.dot(tl.dot(a, b), b)
    elif CASE == "again":
        b = tl.dot(a, b) * a
    elif CASE == "through a view":
        b = tl.dot(tl.trans(a), b) * a
    else:
        for _ in range(count):
            b = tl.dot(a + 0.0, b)  # the compiler moves this copy out of the loop
    tl.store(B + at, b)


def variant_of(kernel, *args, grid=(1,), **constants):
    launches = []
    with intercepted(launches.append):
        launch(kernel, grid, *args, **constants)
    return launches[0].variant


def delay_arguments():
    return torch.arange(40.0) / 40, torch.empty(40), 40, 3


def test_a_guard_page_catches_a_mask_that_ascend_ignores(npu):
    x, y, *_ = arguments = delay_arguments()
    launch(delayed, (1,), *arguments, SAFE=True, BLOCK=64)
    torch.testing.assert_close(y, torch.nn.functional.pad(x, (3, -3)).exp())
    with pytest.raises(AssertionError, match="touches memory outside a tensor"):
        launch(delayed, (1,), *arguments, SAFE=False, BLOCK=64)


@pytest.mark.parametrize(("safe", "count"), [(True, 0), (False, 1)])
def test_such_a_mask_is_also_seen_without_running(safe, count):
    assert ignored_masks(variant_of(delayed, *delay_arguments(), SAFE=safe, BLOCK=64)) == count


@pytest.mark.parametrize(("case", "count"), [("once", 0), ("again", 1), ("through a view", 1), ("in a loop", 1)])
def test_a_reused_left_operand_is_seen(case, count):
    assert reused_left_operands(variant_of(products, *torch.empty(2, 16, 16), 5, CASE=case)) == count


@pytest.mark.parametrize(("block", "problem"), [(4096, "None"), (32768, "retry"), (65536, "overflows ub")])
def test_overflow_and_retry_are_told_from_success(block, problem):
    assert problem in str(hivm_problem(variant_of(delayed, *delay_arguments(), SAFE=True, BLOCK=block), "910B"))


@pytest.mark.parametrize(
    ("script", "status", "runs"),
    [("[ $(wc -l < runs) = 2 ] || kill -KILL $$", 0, 2), ("kill -KILL $$", -9, 2), ("exit 1", 1, 1)],
    ids=["one crash", "two crashes", "a rejection"],
)
def test_only_a_single_crash_of_the_tool_is_forgiven(tmp_path, script, status, runs):
    command = ["sh", "-c", f"echo >> runs; {script}"]
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            ended = rerun_after_a_crash(subprocess.run, command, cwd=tmp_path, check=True)
        except subprocess.CalledProcessError as error:
            ended = error
    assert (ended.returncode, (tmp_path / "runs").read_text().count("\n"), len(warned)) == (status, runs, runs - 1)


def test_a_launch_that_ascend_would_refuse_is_refused():
    with pytest.raises(AssertionError, match="grid"):
        variant_of(delayed, *delay_arguments(), grid=(256, 256), SAFE=True, BLOCK=64)
    with pytest.raises(TypeError, match="cache_results"):
        variant_of(delayed, *delay_arguments(), SAFE=True, BLOCK=64, cache_results=True, num_warps=4)
