"""A remembered variant of a kernel serves only the launches that Triton itself would give it."""

from itertools import product

import pytest
import torch

triton = pytest.importorskip("triton")
pytest.importorskip("triton.tools.tensor_descriptor")

import triton.language as tl  # noqa: E402
from triton.compiler import make_backend  # noqa: E402
from triton.runtime.jit import JITFunction, create_function_from_signature  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

from deltafold.functional.backends.triton.launch import launch  # noqa: E402
from deltafold.functional.backends.triton.variants import CHECKED_RELEASES, Variants, rules_hold_for  # noqa: E402
from support import gpu_compiler  # noqa: E402


def gather(X, Y, count, stride, SHIFT: tl.constexpr, BLOCK: tl.constexpr = 256, FACTOR: tl.constexpr = 1):
    at = tl.arange(0, BLOCK)
    tl.store(Y + at, tl.load(X + at * stride, mask=at < count) * FACTOR + SHIFT, mask=at < count)


def as_asked(kernel, args, constants):
    return constants


class Recorded(JITFunction):
    """Runs nothing. Notes each launch's arguments, and the specialization of the variant that it was given."""

    def __init__(self):
        super().__init__(gather, do_not_specialize=["count"])
        self.bind = create_function_from_signature(self.signature, self.params, make_backend(gpu_compiler.target(90)))
        self.launches, self.searches = [], 0

    def run(self, *args, grid, warmup, **constants):
        bound, *variant = self.bind(*args, **constants)
        self.searches += 1
        compiled = Variant(self.launches, variant)
        compiled[(*grid, 1, 1)[:3]](*bound.values())
        return compiled


class Variant:
    def __init__(self, launches, variant):
        self.launches, self.variant = launches, variant

    def __getitem__(self, grid):
        return lambda *args: self.launches.append((grid, list(map(id, args)), str(self.variant)))


def test_every_launch_gets_the_variant_and_the_arguments_that_triton_gives_it():
    x = torch.zeros(64, 64)
    tensors = [x, x[1:], x[0, 1:], x[0, 2:], x.bfloat16(), x.bfloat16()[0, 4:], None]
    tensors += [TensorDescriptor.from_tensor(y, block) for y in (x, x.half()) for block in ([16, 16], [16, 32])]
    counts = [0, 1, 16, 17, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**63, 1.0, True]
    strides = [1, 16, 17, 2**31, 1.0, True]
    constants = [{}, {"BLOCK": 64}, {"FACTOR": 64}, {"FACTOR": 64.0}, {"FACTOR": 2, "BLOCK": 64}, {"num_warps": 2}]
    remembering, searching = Recorded(), Recorded()
    variants = Variants(remembering, as_asked)
    calls = list(product(tensors, counts, strides, (3, 4), constants))
    for number, (tensor, count, stride, shift, named) in enumerate(calls * 2):
        grid, args = (number + 1, 2, 3)[: 1 + number % 3], (x, tensor, count, stride, shift)
        variants.launch(grid, args, named)
        searching[grid](*args, **named)
    assert remembering.launches == searching.launches
    assert remembering.searches < len(calls)


def test_new_tensors_and_counts_need_no_new_search():
    variants = Variants(kernel := Recorded(), as_asked)
    for count in range(1, 100):
        variants.launch((count,), (torch.zeros(count), torch.zeros(count), count, 1), {"SHIFT": 0})
    assert (kernel.searches, len(kernel.launches)) == (1, 99)


@pytest.mark.device
def test_repeated_launches_follow_alignment_and_values(device):
    if device.type != "cuda":
        pytest.skip("variants are remembered on CUDA")
    kernel, x = triton.jit(gather, do_not_specialize=["count"]), torch.arange(1024.0, device=device)
    for offset, count, stride, factor in list(product((0, 1, 4), (256, 1, 77), (1, 3), (1, 2))) * 2:
        y = torch.zeros_like(x)
        launch(kernel, (1,), x[offset:], y[offset:], count, stride, 5, FACTOR=factor)
        assert torch.equal(y[offset:][:count], x[offset::stride][:count] * factor + 5)
        assert y.count_nonzero() == count
    with pytest.raises(ValueError, match="cpu tensor"):
        launch(kernel, (1,), x, y.cpu(), 256, 1, 5, FACTOR=1)


def test_the_rules_are_used_only_on_the_release_that_this_file_checks():
    assert (triton.__version__,) == CHECKED_RELEASES
    assert rules_hold_for(triton.__version__) and not any(
        map(rules_hold_for, ["3.5.1", "3.6.1", "3.7.0", "3.6.0+git1"])
    )
