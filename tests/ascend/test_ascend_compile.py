"""Every kernel that the Ascend back end launches for real models compiles, at the first attempt, for 910B and A3.

The list is what the back end itself launches, so a new kernel is checked without being named here.
"""

from functools import cache
from importlib import import_module
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from deltafold import functional as F
from deltafold.functional.backends.ascend import attention, delta_net, experts, pointwise
from deltafold.functional.backends.ascend import operators as ascend
from support.ascend import compiler
from support.ascend.compiler import TARGETS, hivm_problem
from support.ascend.hazards import ignored_masks, reused_left_operands
from support.ascend.simulation import acting_as_npu
from support.ascend.workloads import train_and_decode

MODELS = ["qwen3.5-0.8b", "qwen3.5-4b", "qwen3.5-27b", "qwen3.5-35b-a3b"]


def launches_of(operators, name, dtype):
    variants = {}
    operators = operators | {"attention": lambda q, k, v, *_, **__: q + (k + v).sum()}  # never Triton, and slow on meta
    with (
        mock.patch.dict(ascend.OPERATORS, operators, clear=True),
        mock.patch.object(pointwise, "adamw_update"),
        acting_as_npu("meta", lambda launch: variants.setdefault(launch.variant)),
    ):
        train_and_decode(name, dtype)
    return list(variants)


@cache
def launched(name, dtype):
    # torch_npu's operators launch no Triton kernel, and most have no derivative or no lengths on meta tensors.
    vendor = attention.OPERATORS | experts.OPERATORS | pointwise.OPERATORS
    operators = {name: f for name, f in ascend.OPERATORS.items() if f is not vendor.get(name)}
    operators |= {"grouped_matmul": vendor["grouped_matmul"], "paged_attention": lambda q, *_, **__: q}
    return launches_of(operators, name, dtype)


@cache
def problems(variant, targets):
    found = [f"on {target} it {problem}" for target in targets if (problem := hivm_problem(variant, target))]
    if count := ignored_masks(variant):
        found.append(f"{count} of its masks protect no memory")
    if count := reused_left_operands(variant):
        found.append(f"{count} left operands are read after their dot")
    return [f"{variant}: {problem}" for problem in found]


@pytest.mark.parametrize(
    ("name", "dtype", "targets"),
    [*((name, torch.bfloat16, tuple(TARGETS)) for name in MODELS), (MODELS[0], torch.float32, ("910B",))],
    ids=[*MODELS, "float32"],
)
def test_every_launch_compiles(name, dtype, targets, caplog):
    variants = launched(name, dtype)
    assert not caplog.records, "an operator fell back to its reference"
    assert not "\n".join(problem for variant in variants for problem in problems(variant, targets))


def test_the_workload_reaches_every_kind_of_kernel():
    names = {variant.kernel.__name__ for variant in launched(MODELS[0], torch.bfloat16)}
    assert names >= {"conv_input_grads", "delta_key_grads", "gated_norm_backward", "step_recur"}
    assert names >= {"cross_entropy_rows", "overlap_backward", "adamw_step", "dropout_rows"}


class Dtypes(TorchDispatchMode):
    """The types of all results on the device."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.seen |= {x.dtype for x in F.tree.leaves(result) if isinstance(x, torch.Tensor) and x.is_meta}
        return result


def test_nothing_on_the_device_is_float64():
    with Dtypes() as dtypes:
        launched("tiny-moe", torch.bfloat16)
    assert torch.float32 in dtypes.seen and torch.float64 not in dtypes.seen


def test_the_other_cuda_kernels_compile_too():
    """All but those with an Ascend variant, the experts' matmuls, and the FP8 one, which uses Hopper's instructions."""
    operators = {}
    for part in ("cuda.pointwise", "cuda.attention", "cuda.experts", "triton.losses", "cuda.decoding"):
        operators |= import_module(f"deltafold.functional.backends.{part}").OPERATORS
    operators |= delta_net.OPERATORS | {"grouped_matmul": experts.grouped_matmul}
    operators = {name: f for name, f in operators.items() if name not in ("grouped_linear", "route", "routed_experts")}
    with mock.patch.object(compiler, "MOST_PROGRAMS", 2**31):
        variants = launches_of(operators, MODELS[-1], torch.bfloat16)
    by_kernel = {variant.kernel: variant for variant in variants if variant not in launched(MODELS[-1], torch.bfloat16)}
    assert {"rms_norm_backward", "gating_backward", "combine_rows"} <= {kernel.__name__ for kernel in by_kernel}
    assert not {str(variant): problem for variant in by_kernel.values() if (problem := hivm_problem(variant, "910B"))}
