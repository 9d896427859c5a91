"""Every kernel that the Ascend back end launches for real models compiles, at the first attempt, for 910B and A3.

The list is what the back end itself launches, so a new kernel is checked without being named here.
"""

import re
from functools import cache
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch

from deltafold.functional.backends.ascend import delta_net, experts, kernels
from deltafold.functional.backends.ascend import operators as ascend
from support.ascend import compiler
from support.ascend.compiler import TARGETS, hivm_problem
from support.ascend.hazards import ignored_masks, reused_left_operands
from support.ascend.recording import recording
from support.ascend.workloads import generation, train_and_decode, two_blocks

MODELS = ["qwen3.5-0.8b", "qwen3.5-4b", "qwen3.5-27b", "qwen3.5-35b-a3b"]


@cache
def launched(name, dtype):
    with recording(may_decline=dtype == torch.float32) as record:  # the vendor's paged attention takes 16 bits only
        train_and_decode(name, dtype)
    sampled = generation(two_blocks(name), drafts=1, temperature=0.7, top_k=20)
    return list(record.kernels | sampled.kernels)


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
def test_every_launch_compiles(name, dtype, targets):
    variants = launched(name, dtype)
    assert not "\n".join(problem for variant in variants for problem in problems(variant, targets))


def test_the_workloads_reach_every_kernel_of_the_back_end():
    names = {variant.kernel.__name__ for name in MODELS for variant in launched(name, torch.bfloat16)}
    sources = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    looping_over_tasks = re.findall(r"def (\w+)\((?:(?!\ndef ).)*?tl\.program_id", sources, re.DOTALL)
    assert len(looping_over_tasks) > 20 and names >= set(looping_over_tasks)
    assert names >= {"cross_entropy_rows", "overlap_backward", "adamw_step", "dropout_rows"}


def test_the_other_cuda_kernels_compile_too():
    """All but those with an Ascend variant, those for LoRA and the experts' matmuls, and the FP8 one."""
    operators = {}
    for part in ("cuda.pointwise", "cuda.attention", "cuda.experts", "triton.losses", "cuda.decoding"):
        operators |= import_module(f"deltafold.functional.backends.{part}").OPERATORS
    operators |= delta_net.OPERATORS | {"grouped_matmul": experts.grouped_matmul}
    operators = {name: f for name, f in operators.items() if name not in ("grouped_linear", "route", "routed_experts")}
    operators["attention"] = lambda q, k, v, *_, **__: q + (k + v).sum()  # never Triton, and slow on meta
    with (
        mock.patch.object(compiler, "MOST_PROGRAMS", 2**31),
        mock.patch.dict(ascend.OPERATORS, operators, clear=True),
        recording(may_decline=True) as record,
    ):
        train_and_decode(MODELS[-1], torch.bfloat16)
    variants = [variant for variant in record.kernels if "low_rank" not in variant.kernel.fn.__module__]
    by_kernel = {variant.kernel: variant for variant in variants if variant not in launched(MODELS[-1], torch.bfloat16)}
    assert {"rms_norm_backward", "gating_backward", "combine_rows"} <= {kernel.__name__ for kernel in by_kernel}
    assert not {str(variant): problem for variant in by_kernel.values() if (problem := hivm_problem(variant, "910B"))}
