"""Every kernel that the Ascend back end launches for real models compiles, at the first attempt, for 910B and A3.

The list is what the back end itself launches, so a new kernel is checked without being named here.
"""

from functools import cache
from unittest import mock

import pytest
import torch

from deltafold.functional.backends import ascend, ascend_attention, ascend_experts, ascend_layers
from support.ascend.compiler import TARGETS, hivm_problem
from support.ascend.hazards import ignored_masks, reused_left_operands
from support.ascend.simulation import acting_as_npu
from support.ascend.workloads import train_and_decode

MODELS = ["qwen3.5-0.8b", "qwen3.5-4b", "qwen3.5-27b", "qwen3.5-35b-a3b"]


@cache
def launched(name, dtype):
    # torch_npu's operators launch no Triton kernel, and most have no derivative or no lengths on meta tensors.
    vendor = ascend_attention.OPERATORS | ascend_experts.OPERATORS | ascend_layers.OPERATORS
    operators = {name: f for name, f in ascend.OPERATORS.items() if f is not vendor.get(name)}
    operators |= {"grouped_matmul": vendor["grouped_matmul"], "paged_attention": lambda q, *_, **__: q}
    variants = {}
    with (
        mock.patch.dict(ascend.OPERATORS, operators, clear=True),
        mock.patch.object(ascend_layers, "adamw_update"),
        acting_as_npu("meta", lambda launch: variants.setdefault(launch.variant)),
    ):
        train_and_decode(name, dtype)
    return list(variants)


@cache
def problems(variant):
    found = [f"on {target} it {problem}" for target in TARGETS if (problem := hivm_problem(variant, target))]
    if count := ignored_masks(variant):
        found.append(f"{count} of its masks protect no memory")
    if count := reused_left_operands(variant):
        found.append(f"{count} left operands are read after their dot")
    return [f"{variant}: {problem}" for problem in found]


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.bfloat16) for name in MODELS), (MODELS[1], torch.float32)], ids=str
)
def test_every_launch_compiles(name, dtype, caplog):
    variants = launched(name, dtype)
    assert not caplog.records, "an operator fell back to its reference"
    assert not "\n".join(problem for variant in variants for problem in problems(variant))


def test_the_workload_reaches_every_kind_of_kernel():
    names = {variant.kernel.__name__ for variant in launched(MODELS[0], torch.bfloat16)}
    assert names >= {"conv_input_grads", "delta_key_grads", "gated_norm_backward", "step_recur"}
    assert names >= {"cross_entropy_rows", "overlap_backward", "adamw_step", "dropout_rows"}
